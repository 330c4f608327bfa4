"""The fixed-point resampling weights of one axis, exactly as torch and Pillow compute them.

A tap is one input pixel, with its weight, in the sum that gives an output pixel.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

RADIUS = {"bilinear": 1, "bicubic": 2, "lanczos": 3}
Span = tuple[float, float]  # the part of an axis that is resampled, from edge to edge


class Taps(NamedTuple):
    """Output i is the sum, over k < counts[i], of weights[i, k] * input[starts[i] + k]."""

    starts: NDArray[np.int32]
    counts: NDArray[np.int32]
    weights: NDArray[Any]
    precision: int  # fractional bits of integer weights

    def only(self, outputs: range) -> tuple["Taps", range]:
        """The taps of some outputs, renumbered from 0, and the range of inputs that they read."""
        kept = slice(outputs.start, outputs.stop)
        starts, counts = self.starts[kept], self.counts[kept]
        read = range(starts[0], starts[-1] + counts[-1])
        return Taps(starts - starts[0], counts, self.weights[kept], self.precision), read


def identity_taps(size: int, one: np.generic, precision: int) -> Taps:
    start = np.arange(size, dtype=np.int32)
    return Taps(start, np.ones(size, np.int32), np.full((size, 1), one), precision)


@cache
def _sine() -> Callable[[NDArray[np.float64]], NDArray[np.float64]]:
    """The C library's sine, which torch and Pillow use. Some builds of NumPy have their own.

    This is not a probe, because helper threads call it while a probe waits for them.
    """
    one_by_one = np.vectorize(math.sin, otypes=[np.float64])
    angles = np.linspace(0, 3 * math.pi, 4096)
    return np.sin if np.array_equal(np.sin(angles), one_by_one(angles)) else one_by_one


def _sinc(x: NDArray[np.float64]) -> NDArray[np.float64]:
    angles = np.maximum(x * math.pi, 1e-20)  # so small an angle is its own sine, which gives 1
    return _sine()(angles) / angles


def _filter_values(filter: str, x: NDArray[np.float64]) -> NDArray[np.float64]:
    if filter == "bilinear":
        return np.maximum(1.0 - x, 0.0)
    if filter == "lanczos":
        return _sinc(x) * _sinc(x / 3.0) * (x < 3.0)
    # The Keys cubic with a = -0.5. Its outer piece is exactly 0 at x = 2.
    x = np.minimum(x, 2.0)
    inner = (1.5 * x - 2.5) * x * x + 1.0
    outer = (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5
    return np.where(x < 1.0, inner, outer)


def integer_taps(
    library: str, filter: str, inputs: int, outputs: int, span: Span | None = None
) -> Taps:
    """Fixed-point taps for uint8. Every operation's order matters to the last bit."""
    if inputs == outputs and span is None:
        return identity_taps(inputs, np.int32(1 << 14), 14)
    first, length = 0.0, float(inputs)
    if span is not None:  # Pillow subtracts a box's edges in single precision
        first, length = span[0], float(np.float32(span[1]) - np.float32(span[0]))
    scale = length / outputs
    stretch = max(scale, 1.0)
    support = RADIUS[filter] * stretch
    centre = first + scale * np.arange(0.5, outputs)
    start = np.maximum((centre - support + 0.5).astype(np.int32), 0)
    count = np.minimum((centre + support + 0.5).astype(np.int32), inputs) - start

    # Taps run down the first axis: NumPy then adds them in order, and its inner loops are long.
    tap = np.arange(count.max(), dtype=np.float64)[:, None]
    weights = _filter_values(filter, np.abs((tap + start - centre + 0.5) * (1.0 / stretch)))
    weights *= tap < count
    weights /= weights.sum(axis=0) if outputs > 1 else weights.cumsum()[-1]

    precision = 22
    if library == "torch":
        largest = float(weights.max())
        precision = next((p for p in range(22) if 0.5 + largest * 2 ** (p + 1) >= 2**15), 22)
    weights *= 1 << precision
    weights += np.copysign(0.5, weights)
    return Taps(start, count, weights.T.astype(np.int32, order="C"), precision)
