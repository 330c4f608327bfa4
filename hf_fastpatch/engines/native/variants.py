"""The ways in which builds of torch and Pillow resize. The self-check finds the installed one."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...plan.pictures import Size

Counts = NDArray[np.int32]


class Variant(NamedTuple):
    vertical_first: Callable[[Size, Size], bool] = lambda size, resized: False
    # From each output's number of float taps, the first that is added by fused multiply-add.
    fused_from: Callable[[Counts], Counts] | None = None
    torch_resizes: bool = False


def _shrinks_mostly_in_height(size: Size, resized: Size) -> bool:
    return size[0] - resized[0] > max(0, 2 * (size[1] - resized[1]))


def _is_a_shrinking_sliver(size: Size, resized: Size) -> bool:
    return size[0] > 100 * size[1] and resized[0] < size[0]


# Down and up on each axis, with every remainder of four in the number of taps.
TELLING_SIZES: list[tuple[Size, Size]] = [
    ((41, 67), (12, 20)),
    ((13, 19), (20, 28)),
    ((30, 11), (12, 24)),
    ((17, 93), (24, 8)),
]
# Either side of each boundary of the rules by which Pillow orders its passes.
TELLING_PILLOW_SIZES: list[tuple[Size, Size]] = [
    *TELLING_SIZES,
    ((41, 30), (20, 20)),
    ((40, 30), (20, 20)),
    ((19, 12), (20, 20)),
    ((801, 8), (800, 4)),
    ((800, 8), (796, 4)),
]

PLAIN = Variant()
_UNFUSED = Variant(torch_resizes=True)
_PILLOW = (
    Variant(vertical_first=_shrinks_mostly_in_height),  # Pillow 13
    Variant(vertical_first=_is_a_shrinking_sliver),  # later releases of Pillow 12
    PLAIN,
)
_FLOAT = (
    Variant(fused_from=lambda count: 1 + (count - 1) // 4 * 4),  # AVX2 and AVX-512 builds
    Variant(fused_from=lambda count: count),  # torch's default capability
    Variant(fused_from=np.ones_like),
    _UNFUSED,
)


def candidates(library: str, filter: str, floats: bool) -> tuple[Variant, ...]:
    if library == "pillow":
        return _PILLOW
    if floats:
        return _FLOAT
    # On some processors, and more of them in older releases, torchvision takes this through floats.
    return (PLAIN, _UNFUSED) if filter == "bilinear" else (PLAIN,)
