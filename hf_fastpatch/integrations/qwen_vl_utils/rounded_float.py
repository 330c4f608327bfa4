"""torchvision's first resize API on uint8: to float32, bicubic, clamp, round."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from ...common.probes import first_use
from ...engines.engine import Forced, forced
from ...engines.native.core import core, instruction_set
from ...engines.native.float_axes import float_resize
from ...engines.native.variants import TELLING_SIZES, Variant, candidates
from ...engines.outputs import allocate
from ...engines.portable import as_tensor
from ...engines.threads import checking, parallel_map
from ...plan.pictures import Picture, Size, size_of, whole
from ...plan.plans import CPU, Frame
from ...report.messages import say_once
from ...sources.arrays import plain
from ...sources.views import tensor_view, view_of


def _by_torch(picture: Picture, size: Size) -> torch.Tensor:
    floats = as_tensor(plain(picture), CPU)[None, :3].float()
    resized = torch.nn.functional.interpolate(floats, size, mode="bicubic", antialias=True)
    return resized[0].clamp_(0, 255).round_()


def _by_kernel(isa: str, variant: Variant, picture: Picture, out: NDArray[np.float32]) -> None:
    size, resized = size_of(picture), size_of(out)
    resize, _ = float_resize(isa, variant, "bicubic", size, resized, whole(resized), divisor=1)
    core.write_rows(view_of(picture), resize, 0, out)


def _matches_torch(isa: str, variant: Variant) -> bool:
    """Compared before rounding, which would hide a different order of summation."""
    random = np.random.default_rng(0)
    unchanged = np.array([[1, 0, 1]] * 3, np.float32)
    for size, resized in TELLING_SIZES:
        pixels = random.integers(0, 256, (3, *size), np.uint8)
        floats = torch.from_numpy(pixels)[None].float()
        expected = torch.nn.functional.interpolate(floats, resized, mode="bicubic", antialias=True)
        actual = np.empty((3, *resized), np.float32)
        resize, _ = float_resize(isa, variant, "bicubic", size, resized, whole(resized), divisor=1)
        arguments = resized, (0, resized[0]), "float32", unchanged, actual, False
        core.write_planes(view_of(pixels), resize, *arguments)
        if not np.array_equal(actual, expected[0].numpy()):
            return False
    return True


@cache
def _checked_kernel(wanted: Forced) -> tuple[str, Variant] | None:
    if (isa := instruction_set(wanted)) is None:
        return None
    with first_use, checking():
        for variant in candidates("torch", "bicubic", floats=True):
            if variant.fused_from and _matches_torch(isa, variant):
                return isa, variant
    say_once("the kernel lacks this build's float arithmetic, so torch resizes video frames.")
    return None


def levels_engine() -> str:
    """The engine that `resize_to_levels` uses."""
    return "native" if _checked_kernel(forced()) else "portable"


def resize_to_levels(frames: Sequence[Frame], size: Size) -> torch.Tensor:
    """The uint8 frames, loaded one at a time, as float32 (frame, channel, row, column)."""
    out = allocate((len(frames), 3 * size[0] * size[1]), torch.float32, CPU).view(-1, 3, *size)
    kernel, planes = _checked_kernel(forced()), tensor_view(out)

    def resize(index: int) -> None:
        picture = frames[index].load()
        if kernel:
            _by_kernel(*kernel, picture, planes[index])
        else:
            out[index] = _by_torch(picture, size)

    threads = torch.get_num_threads() if kernel and not frames[0].in_order else 1
    parallel_map(resize, range(len(frames)), threads)
    return out
