"""What the C++ core must compute, in plain NumPy. Pictures are (channel, row, column)."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Axis(NamedTuple):
    """The arguments of `make_axis`, without the last."""

    inputs: int
    starts: Array
    counts: Array
    weights: Array
    precision: int
    fused_from: Array | None


def _fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    product = a.astype(np.float64) * b
    total = product + c
    share = total - product
    error = (product - (total - share)) + (c - share)
    # Rounding to odd first keeps the second rounding from being a double one.
    inexact = (error != 0) & (total.view(np.int64) % 2 == 0)
    return np.where(inexact, np.nextafter(total, np.copysign(np.inf, error)), total).astype("f4")


def _resized_rows(pixels: Array, axis: Axis) -> Array:
    taps = np.arange(axis.counts.max())
    windows = pixels[..., np.minimum(axis.starts[:, None] + taps, axis.inputs - 1)]
    if axis.fused_from is None:
        weights = axis.weights[:, taps] * (taps < axis.counts[:, None])
        sums = (windows * weights).sum(-1, np.int32) + (1 << axis.precision - 1)
        return (sums >> axis.precision).clip(0, 255).astype(np.uint8)
    sums = windows[..., 0] * axis.weights[:, 0]
    for k in taps[1:]:
        values, weights = windows[..., k], axis.weights[:, k]
        fused = _fused_multiply_add(values, weights, sums)
        added = np.where(k < axis.fused_from, sums + values * weights, fused)
        sums = np.where(k < axis.counts, added, sums)
    return sums


def resized(
    frame: tuple[tuple[Array, ...], bool, Array | None],
    axes: list[Axis],
    divisor: float,
    factor: float,
) -> Array:
    """`axes` is empty, or the horizontal one and the vertical one."""
    parts, side_by_side, blend = frame
    pixels = np.concatenate(parts, 2 if side_by_side else 1)
    if blend is not None:
        pixels = blend.reshape(256, 256)[pixels[3], pixels[:3]]
    if divisor:
        pixels = pixels.astype(np.float32) / np.float32(divisor)
    if factor:
        pixels = pixels.astype(np.float32) * np.float32(factor)
    for axis in axes:
        pixels = _resized_rows(pixels, axis).swapaxes(1, 2)
    return pixels


def finished(pixels: Array, element: str, values: Array) -> Array:
    """Each pixel as an output element."""
    if pixels.dtype == np.uint8:
        if element == "uint8":
            return pixels
        table = values.view("u4" if element == "float32" else "u2").reshape(3, 256)
        return table[np.arange(3)[:, None, None], pixels]
    scale, mean, deviation = values.reshape(3, 3).T[..., None, None]
    floats = (pixels * scale - mean) / deviation
    if element == "bfloat16":
        bits = floats.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    with np.errstate(over="ignore"):
        return floats.astype(element)


def bands(frames: list[Array], patch: int, merge: int, temporal: int, channels_last: bool) -> Array:
    """The patches of canvases that are whole numbers of blocks, with one row for each band."""
    video = np.stack(frames + frames[-1:] * (temporal - len(frames)))
    count = video.shape[2] // (patch * merge)
    squares = video.reshape(temporal, 3, count, merge, patch, -1, merge, patch)
    within = (0, 4, 7, 1) if channels_last else (1, 0, 4, 7)
    return squares.transpose(2, 5, 3, 6, *within).reshape(count, -1)


def rows(pixels: Array) -> Array:
    if pixels.dtype == np.uint8:
        return np.concatenate([pixels, np.zeros_like(pixels[:1])])
    return np.abs(pixels.clip(0, 255).round())
