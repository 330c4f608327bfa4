"""The resize that qwen-vl-utils applies to video frames, on our kernel.

torchvision's v1 API converts the bytes to float32, resizes those, and then clamps and rounds them.
"""

from collections.abc import Sequence

import numpy as np
import torch

from ...common.equality import identical
from ...common.probes import probed
from ...common.threads import parallel_map
from ...engines.engine import forced
from ...engines.native.axes import Resize
from ...engines.native.core import core, instruction_set
from ...engines.native.engine import is_worth_streaming
from ...engines.native.float_axes import float_resize
from ...engines.native.variants import PROBE_SIZES, Variant, candidates
from ...engines.outputs import allocate
from ...engines.portable import as_tensor
from ...plan.pictures import Picture, Size, size_of, whole
from ...plan.plans import CPU, Frame
from ...sources.arrays import plain
from ...sources.views import tensor_view, view_of


def _resized_by_torch(picture: Picture, size: Size) -> torch.Tensor:
    floats = as_tensor(plain(picture), CPU)[None, :3].float()
    return torch.nn.functional.interpolate(floats, size, mode="bicubic", antialias=True)[0]


def _kernel_resize(isa: str, variant: Variant, picture: Picture, size: Size) -> Resize:
    return float_resize(isa, variant, "bicubic", size_of(picture), size, whole(size), divisor=1)[0]


def _matches_torch(isa: str, variant: Variant) -> bool:
    """Compare the values before rounding, which would hide a different order of summation."""
    random = np.random.default_rng(0)
    unchanged = np.array([[1, 0, 1]] * 3, np.float32)
    for size, resized in PROBE_SIZES:
        pixels = random.integers(0, 256, (3, *size), np.uint8)
        actual = np.empty((3, *resized), np.float32)
        arguments = resized, (0, resized[0]), "float32", unchanged, actual, False
        core.write_planes(
            view_of(pixels), _kernel_resize(isa, variant, pixels, resized), *arguments
        )
        if not identical(actual, _resized_by_torch(pixels, resized).numpy()):
            return False
    return True


@probed("the kernel lacks this build's float arithmetic, so torch resizes video frames.")
def _matching_variant(isa: str) -> Variant | None:
    variants = candidates("torch", "bicubic", floats=True)
    return next((v for v in variants if v.fused_from and _matches_torch(isa, v)), None)


def checked_kernel() -> tuple[str, Variant] | None:
    """The instruction set and the variant to resize with. None if torch has to resize."""
    isa = instruction_set(forced())
    return (isa, variant) if isa and (variant := _matching_variant(isa)) else None


def resize_and_round(frames: Sequence[Frame], size: Size) -> torch.Tensor:
    """Load uint8 frames one at a time, and resize them to float32 (frame, channel, row, column)."""
    out = allocate((len(frames), 3 * size[0] * size[1]), torch.float32, CPU).view(-1, 3, *size)
    kernel, planes = checked_kernel(), tensor_view(out)

    def resize(index: int) -> None:
        picture = frames[index].load()
        if kernel:
            how = _kernel_resize(*kernel, picture, size)
            core.write_rows(view_of(picture), how, 0, planes[index], is_worth_streaming(out))
        else:
            out[index] = _resized_by_torch(picture, size).clamp_(0, 255).round_()

    threads = torch.get_num_threads() if kernel and not frames[0].in_order else 1
    parallel_map(resize, range(len(frames)), threads)
    return out
