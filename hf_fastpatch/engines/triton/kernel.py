"""The Triton kernel. Sizes and strides come from a table, so new ones compile nothing."""

from typing import NamedTuple

import triton
import triton.language as tl

# What the kernel's source pixels are, and so what it does before it writes them.
BYTES = tl.constexpr(0)  # uint8 at its final size
RESIZE_BYTES = tl.constexpr(1)  # uint8, resized here with the CPU's integer arithmetic
ROUND_FLOATS = tl.constexpr(2)  # uint8 that torch has resized as float32
FLOATS = tl.constexpr(3)  # float32 at its final size

TILE_ROWS, TILE_COLUMNS = 16, 32


class Entry(NamedTuple):
    """One frame's row of the table. Strides and offsets count elements."""

    address: int
    channel_stride: int
    row_stride: int
    pixel_stride: int
    height: int  # after resizing
    width: int
    out_offset: int
    repeats: int
    # For each axis: where its starts, counts and tap-major weights lie, and their precision.
    across: int = 0
    across_precision: int = 0
    down: int = 0
    down_precision: int = 0


_ENTRY_FIELDS = tl.constexpr(len(Entry._fields))


@triton.jit
def _to_pixels(sums: tl.tensor, precision: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum((sums + (1 << (precision - 1))) >> precision, 0), 255)


@triton.jit
def _resize_tile(
    entry: tl.tensor,
    taps: tl.tensor,
    source: tl.tensor,
    ys: tl.tensor,
    xs: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    row_stride, pixel_stride = tl.load(entry + 2), tl.load(entry + 3)
    height, width = tl.load(entry + 4), tl.load(entry + 5)
    across, across_precision = taps + tl.load(entry + 8), tl.load(entry + 9).to(tl.int32)
    down, down_precision = taps + tl.load(entry + 10), tl.load(entry + 11).to(tl.int32)
    x_start, x_count = tl.load(across + xs), tl.load(across + width + xs)
    y_start, y_count = tl.load(down + ys), tl.load(down + height + ys)
    top, bottom, most = tl.min(y_start), tl.max(y_start + y_count), tl.max(x_count)

    total = tl.zeros((ROWS, COLUMNS), tl.int32)
    while top < bottom:
        rows = top + tl.arange(0, ROWS)
        first = source + rows[:, None] * row_stride + x_start[None, :] * pixel_stride
        lines = tl.zeros((ROWS, COLUMNS), tl.int32)
        k = most * 0
        while k < most:
            wanted = (rows < bottom)[:, None] & (k < x_count)[None, :]
            pixels = tl.load(first + k * pixel_stride, mask=wanted, other=0).to(tl.int32)
            lines += pixels * tl.load(across + (2 + k) * width + xs)[None, :]
            k += 1
        tap = rows[None, :] - y_start[:, None]
        used = (tap >= 0) & (tap < y_count[:, None])
        weights = tl.load(down + (2 + tap) * height + ys[:, None], mask=used, other=0)
        total += tl.sum(weights[:, :, None] * _to_pixels(lines, across_precision)[None, :, :], 1)
        top += ROWS
    return _to_pixels(total, down_precision)


@triton.jit
def _float_bits(value: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    bits = value.to(tl.int32, bitcast=True)
    if ELEMENT == "float16":
        bits = value.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
    elif ELEMENT == "bfloat16":
        bits = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
    return bits


@triton.jit
def write_tiles(
    table: tl.tensor,
    taps: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    MODE: tl.constexpr,
    ELEMENT: tl.constexpr,
    PATCH: tl.constexpr,
    MERGE: tl.constexpr,
    TEMPORAL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program writes one tile of one frame's channel, as integers of the output's width."""
    entry, channel = table + tl.program_id(1) // 3 * _ENTRY_FIELDS, tl.program_id(1) % 3
    height, width = tl.load(entry + 4).to(tl.int32), tl.load(entry + 5).to(tl.int32)
    tiles_across = (width + COLUMNS - 1) // COLUMNS
    tile_top = tl.program_id(0) // tiles_across * ROWS
    if tile_top < height:
        ys = tile_top + tl.arange(0, ROWS)
        xs = tl.program_id(0) % tiles_across * COLUMNS + tl.arange(0, COLUMNS)
        inside = (ys < height)[:, None] & (xs < width)[None, :]
        ys, xs = tl.minimum(ys, height - 1), tl.minimum(xs, width - 1)

        if MODE <= RESIZE_BYTES:
            source = tl.load(entry).to(tl.pointer_type(tl.uint8))
        else:
            source = tl.load(entry).to(tl.pointer_type(tl.float32))
        source += channel * tl.load(entry + 1)
        if MODE == RESIZE_BYTES:
            pixels = _resize_tile(entry, taps, source, ys, xs, ROWS, COLUMNS)
        else:
            offsets = ys[:, None] * tl.load(entry + 2) + xs[None, :] * tl.load(entry + 3)
            pixels = tl.load(source + offsets)

        if MODE == FLOATS:
            scale = tl.load(values + 3 * channel).to(tl.float32, bitcast=True)
            mean = tl.load(values + 3 * channel + 1).to(tl.float32, bitcast=True)
            deviation = tl.load(values + 3 * channel + 2).to(tl.float32, bitcast=True)
            bits = _float_bits(tl.math.div_rn(pixels * scale - mean, deviation), ELEMENT)
        else:
            if MODE == ROUND_FLOATS:
                # Adding 2**23 rounds to nearest even and leaves the integer in the low bits.
                shifted = tl.minimum(tl.maximum(pixels, 0.0), 255.0) + 8388608.0
                keys = shifted.to(tl.int32, bitcast=True) & 255
            else:
                keys = pixels.to(tl.int32)
            bits = tl.load(values + 256 * channel + keys)

        area: tl.constexpr = PATCH * PATCH
        columns: tl.constexpr = 3 * TEMPORAL * area
        patch_y, patch_x = (ys // PATCH).to(tl.int64), (xs // PATCH).to(tl.int64)
        by_y = (patch_y // MERGE * (width // PATCH) + patch_y % MERGE) * MERGE * columns
        by_x = (patch_x // MERGE * MERGE * MERGE + patch_x % MERGE) * columns
        target = out + tl.load(entry + 6) + channel * TEMPORAL * area
        target += (by_y + ys % PATCH * PATCH)[:, None] + (by_x + xs % PATCH)[None, :]
        repeats = tl.load(entry + 7)
        for t in tl.static_range(TEMPORAL):
            tl.store(target + t * area, bits.to(out.dtype.element_ty), mask=inside & (t < repeats))
