"""The Triton kernel. Sizes and strides come from a table, so new ones compile nothing."""

from typing import NamedTuple

import triton
import triton.language as tl

# What the kernel's source pixels are, and so what it does before it writes them.
BYTES = tl.constexpr(0)  # uint8 at its final size
RESIZE_BYTES = tl.constexpr(1)  # uint8, resized here with the CPU's integer arithmetic
ROUND_FLOATS = tl.constexpr(2)  # uint8 that torch has resized as float32
FLOATS = tl.constexpr(3)  # float32 at its final size

TILE_ROWS, TILE_COLUMNS = 32, 64
# The source pixels that one matrix product takes.
SOURCE_ROWS, SOURCE_COLUMNS = tl.constexpr(64), tl.constexpr(32)


class Entry(NamedTuple):
    """One frame's row of the table. Strides and offsets count elements."""

    address: int
    channel_stride: int
    row_stride: int
    pixel_stride: int
    out_offset: int
    repeats: int
    height: int  # after resizing
    width: int
    across: int  # where each axis lies among the taps
    down: int


class AxisHead(NamedTuple):
    """The start of an axis. Each output's first input follows, then its bias, then its weights.

    An output's weights end in a 0. Each is negated and written as two signed bytes, which span
    -32896 to 32639. The bias holds the rounding, and makes up for pixels that are 128 too low.
    """

    inputs: int
    outputs: int
    taps: int
    precision: int


def _positions(fields: tuple[str, ...]) -> list[tl.constexpr]:
    """Each field's position, and then their number."""
    return [tl.constexpr(position) for position in range(len(fields) + 1)]


(
    _ADDRESS,
    _CHANNEL_STRIDE,
    _ROW_STRIDE,
    _PIXEL_STRIDE,
    _OUT_OFFSET,
    _REPEATS,
    _HEIGHT,
    _WIDTH,
    _ACROSS,
    _DOWN,
    _ENTRY_LENGTH,
) = _positions(Entry._fields)
_INPUTS, _OUTPUTS, _TAPS, _PRECISION, _HEAD_LENGTH = _positions(AxisHead._fields)


@triton.jit
def _reach(axis: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first input that a run of outputs reads, and the last."""
    last = tl.minimum(first + COUNT, tl.load(axis + _OUTPUTS)) - 1
    stop = tl.load(axis + _HEAD_LENGTH + last) + tl.load(axis + _TAPS)
    return tl.load(axis + _HEAD_LENGTH + first), tl.minimum(stop, tl.load(axis + _INPUTS)) - 1


@triton.jit
def _weights(axis: tl.tensor, outputs: tl.tensor, inputs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A part of the matrix that resizes an axis, as its high bytes and its low bytes."""
    taps = tl.load(axis + _TAPS)
    first = axis + _HEAD_LENGTH + 2 * tl.load(axis + _OUTPUTS)
    tap = inputs[None, :] - tl.load(axis + _HEAD_LENGTH + outputs)[:, None]
    # Unsigned, so that an input on either side of the taps finds the 0.
    tap = tl.minimum(tap.to(tl.uint32), taps.to(tl.uint32)).to(tl.int32)
    weights = tl.load(first + (outputs[:, None] * (taps + 1) + tap))
    return (weights >> 8).to(tl.int8), weights.to(tl.int8)


@triton.jit
def _to_pixels(axis: tl.tensor, outputs: tl.tensor, sums: tl.tensor) -> tl.tensor:
    bias = tl.load(axis + _HEAD_LENGTH + tl.load(axis + _OUTPUTS) + outputs)
    pixels = (bias - sums) >> tl.load(axis + _PRECISION)
    return tl.minimum(tl.maximum(pixels, -128), 127)


@triton.jit
def _resize_tile(
    entry: tl.tensor,
    taps: tl.tensor,
    source: tl.tensor,
    tile_top: tl.tensor,
    tile_left: tl.tensor,
    ys: tl.tensor,
    xs: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Both passes are exact products of signed bytes, so a pixel here is its value less 128."""
    row_stride, pixel_stride = tl.load(entry + _ROW_STRIDE), tl.load(entry + _PIXEL_STRIDE)
    across, down = taps + tl.load(entry + _ACROSS), taps + tl.load(entry + _DOWN)
    top, last_row = _reach(down, tile_top, ROWS)
    left, last_column = _reach(across, tile_left, COLUMNS)

    # Results are (column, row), because a product can pass on its left side in registers.
    sums = tl.zeros((COLUMNS, ROWS), tl.int32)
    while top <= last_row:
        rows = top + tl.arange(0, SOURCE_ROWS)
        by_row = source + tl.minimum(rows, last_row) * row_stride
        high = tl.zeros((COLUMNS, SOURCE_ROWS), tl.int32)
        low = tl.zeros((COLUMNS, SOURCE_ROWS), tl.int32)
        x = left
        while x <= last_column:
            columns = x + tl.arange(0, SOURCE_COLUMNS)
            by_column = tl.minimum(columns, last_column) * pixel_stride
            pixels = tl.load(by_row[:, None] + by_column[None, :])
            centred = tl.trans((pixels ^ 128).to(tl.int8))
            high_across, low_across = _weights(across, xs, columns)
            high = tl.dot(high_across, centred, high, out_dtype=tl.int32)
            low = tl.dot(low_across, centred, low, out_dtype=tl.int32)
            x += SOURCE_COLUMNS
        lines = _to_pixels(across, xs[:, None], high * 256 + low).to(tl.int8)
        high_down, low_down = _weights(down, ys, rows)
        sums += tl.dot(lines, tl.trans(high_down), out_dtype=tl.int32) * 256
        sums = tl.dot(lines, tl.trans(low_down), sums, out_dtype=tl.int32)
        top += SOURCE_ROWS
    return tl.trans(_to_pixels(down, ys[None, :], sums)) + 128


@triton.jit
def _float_bits(value: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    bits = value.to(tl.int32, bitcast=True)
    if ELEMENT == "float16":
        bits = value.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
    elif ELEMENT == "bfloat16":
        bits = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
    return bits


# A caller's `out` may start anywhere, and must not need a variant that the self-check has not run.
@triton.jit(do_not_specialize_on_alignment=["out"])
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
    entry, channel = table + tl.program_id(1) // 3 * _ENTRY_LENGTH, tl.program_id(1) % 3
    height, width = tl.load(entry + _HEIGHT).to(tl.int32), tl.load(entry + _WIDTH).to(tl.int32)
    tiles_across = (width + COLUMNS - 1) // COLUMNS
    tile_top = tl.program_id(0) // tiles_across * ROWS
    if tile_top < height:
        ys = tile_top + tl.arange(0, ROWS)
        tile_left = tl.program_id(0) % tiles_across * COLUMNS
        xs = tile_left + tl.arange(0, COLUMNS)
        # Past an edge, a tile works out the last pixel again, and writes the same bits to it.
        ys, xs = tl.minimum(ys, height - 1), tl.minimum(xs, width - 1)

        if MODE <= RESIZE_BYTES:
            source = tl.load(entry + _ADDRESS).to(tl.pointer_type(tl.uint8))
        else:
            source = tl.load(entry + _ADDRESS).to(tl.pointer_type(tl.float32))
        source += channel * tl.load(entry + _CHANNEL_STRIDE)
        if MODE == RESIZE_BYTES:
            pixels = _resize_tile(entry, taps, source, tile_top, tile_left, ys, xs, ROWS, COLUMNS)
        else:
            lines = source + ys * tl.load(entry + _ROW_STRIDE)
            pixels = tl.load(lines[:, None] + (xs * tl.load(entry + _PIXEL_STRIDE))[None, :])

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
        y, x = ys.to(tl.uint32), xs.to(tl.uint32)  # unsigned division is the cheaper
        by_y = (y // PATCH // MERGE).to(tl.int64) * (width // PATCH) + y // PATCH % MERGE
        by_x = x // PATCH // MERGE * MERGE * MERGE + x // PATCH % MERGE
        target = out + tl.load(entry + _OUT_OFFSET) + channel * TEMPORAL * area
        target += (by_y * MERGE * columns + y % PATCH * PATCH)[:, None]
        target += (by_x.to(tl.int64) * columns + x % PATCH)[None, :]
        repeats = tl.load(entry + _REPEATS)
        for t in tl.static_range(TEMPORAL):
            tl.store(target + t * area, bits.to(out.dtype.element_ty), mask=t < repeats)
