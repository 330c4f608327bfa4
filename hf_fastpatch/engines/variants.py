"""The ways in which builds of torch and Pillow resize. The self-check finds the installed one."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..plan import Steps
from ..sources.frames import Size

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


def candidates(steps: Steps, dtype: torch.dtype) -> tuple[Variant, ...]:
    if steps.arithmetic == "pillow":
        return _PILLOW
    if dtype == torch.float32:
        return _FLOAT
    # On some processors, and more of them in older releases, torchvision takes this through floats.
    return (PLAIN, _UNFUSED) if steps.filter == "bilinear" else (PLAIN,)
