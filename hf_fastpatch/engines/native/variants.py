"""The ways in which builds of torch and Pillow differ as they resize.

The self-check tries each variant, to find the one that matches the installed build.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...plan.pictures import Size

Counts = NDArray[np.int32]


class Variant(NamedTuple):
    # Whether the vertical pass comes first, given the sizes before and after resizing.
    vertical_first: Callable[[Size, Size], bool] = lambda size, resized: False
    # Given each output's number of float taps, the first tap that is added by fused multiply-add.
    fused_from: Callable[[Counts], Counts] | None = None
    torch_resizes: bool = False  # torch does the resize, and the kernel does the rest


def _shrinks_mostly_in_height(size: Size, resized: Size) -> bool:
    return size[0] - resized[0] > max(0, 2 * (size[1] - resized[1]))


def _is_a_shrinking_sliver(size: Size, resized: Size) -> bool:
    return size[0] > 100 * size[1] and resized[0] < size[0]


# These shrink and enlarge each axis, and their numbers of taps leave every remainder modulo four.
PROBE_SIZES: list[tuple[Size, Size]] = [
    ((41, 67), (12, 20)),
    ((13, 19), (20, 28)),
    ((30, 11), (12, 24)),
    ((17, 93), (24, 8)),
]
# These lie on both sides of each threshold at which Pillow changes the order of its passes.
PILLOW_PROBE_SIZES: list[tuple[Size, Size]] = [
    *PROBE_SIZES,
    ((41, 30), (20, 20)),
    ((40, 30), (20, 20)),
    ((19, 12), (20, 20)),
    ((801, 8), (800, 4)),
    ((800, 8), (796, 4)),
]

PLAIN = Variant()
_TORCH_RESIZES = Variant(torch_resizes=True)
_PILLOW = (
    Variant(vertical_first=_shrinks_mostly_in_height),  # Pillow 13
    Variant(vertical_first=_is_a_shrinking_sliver),  # later releases of Pillow 12
    PLAIN,
)
_FLOAT = (
    Variant(fused_from=lambda count: 1 + (count - 1) // 4 * 4),  # AVX2 and AVX-512 builds
    Variant(fused_from=lambda count: 1 + (count - 1) // 8 * 8),  # Arm with 256-bit SVE
    Variant(fused_from=lambda count: count),  # torch's default capability
    Variant(fused_from=np.ones_like),
    _TORCH_RESIZES,
)


def candidates(library: str, filter: str, floats: bool) -> tuple[Variant, ...]:
    if library == "pillow":
        return _PILLOW
    if floats:
        return _FLOAT
    # On some CPUs, torchvision converts bytes to floats for a bilinear resize.
    return (PLAIN, _TORCH_RESIZES) if filter == "bilinear" else (PLAIN,)
