"""The resampling weights of one axis.

A tap is one input pixel, with its weight, in the sum that gives an output pixel.
"""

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
