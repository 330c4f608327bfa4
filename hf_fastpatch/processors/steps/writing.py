"""The engines, for one step at a time."""

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torchvision.transforms.v2 import InterpolationMode, functional

from ...engines.choice import Choice, choose
from ...engines.native.axes import byte_resize, in_pass_order
from ...engines.native.core import core
from ...engines.native.engine import NativeEngine
from ...engines.portable import as_tensor
from ...engines.threads import parallel_map
from ...plan.pictures import Pixels, Size, size_of
from ...plan.plans import CPU, Clip, Frame, Geometry, Layout, Plan
from ...sources.arrays import as_image
from ...sources.views import view_of

_PLANES = Layout(1, 1, 1, planar=True)
_ROWS_AT_ONCE = 128  # they stay in cache until they are packed


@dataclass(frozen=True)
class Work:
    """A plan's steps: a resize, or a table of each channel's values, or neither."""

    library: Literal["torch", "pillow"] = "torch"
    filter: str = "bicubic"
    table: bytes | None = None  # of float32

    def resize(self, pixels: Pixels, size: Size, device: torch.device) -> torch.Tensor:
        if size_of(pixels) == size:
            return as_tensor(pixels, device)[:3]
        if self.library == "torch":
            mode = InterpolationMode(self.filter)
            return functional.resize(as_tensor(pixels, device)[:3], size, mode)
        resize, filter = inspect.unwrap(Image.Image.resize), Image.Resampling[self.filter.upper()]
        return as_tensor(resize(as_image(pixels), size[::-1], filter), device)[:3]

    def normalize(self, pixels: torch.Tensor) -> torch.Tensor:
        if self.table is None:
            return pixels
        table = np.frombuffer(self.table, np.float32).reshape(3, 256)
        return torch.from_numpy(table[np.arange(3)[:, None, None], pixels.numpy()])

    def affine(self) -> NDArray[np.float32]:
        raise NotImplementedError("these steps read bytes alone")


def _frame(picture: Pixels) -> Frame:
    return Frame("picture", size_of(picture), lambda: picture)


def _plan(work: Work, pictures: Sequence[Pixels], size: Size) -> Plan:
    clip = Clip([_frame(picture) for picture in pictures], Geometry(size, size))
    return Plan([clip], _PLANES, work, torch.float32 if work.table else torch.uint8, CPU)


@dataclass(frozen=True)
class Writer:
    work: Work
    engine: NativeEngine

    def planes(self, pictures: Sequence[Pixels], out: NDArray[Any]) -> None:
        """`out` is (picture, 3, row, column), and has the size that is wanted."""
        plan = _plan(self.work, pictures, (out.shape[2], out.shape[3]))
        self.engine.write(plan, torch.from_numpy(out.reshape(-1, 3)))

    def pixels(self, pictures: Sequence[Pixels], out: NDArray[np.uint8]) -> None:
        """`out` is (picture, row, column, 3), and has the size that is wanted."""
        size, work, isa = (out.shape[1], out.shape[2]), self.work, self.engine.isa

        def write(index: int) -> None:
            picture = in_pass_order(isa, self.engine.variant, work.filter, pictures[index], size)
            resize = byte_resize(isa, work.library, work.filter, size_of(picture), size)
            view, wide = view_of(picture), np.empty((_ROWS_AT_ONCE, size[1], 4), np.uint8)
            for top in range(0, size[0], _ROWS_AT_ONCE):
                block = wide[: size[0] - top].transpose(2, 0, 1)
                core.write_rows(view, resize, top, block)
                pack([block], out[index, top:])

        parallel_map(write, range(len(pictures)), torch.get_num_threads())


def writer_for(work: Work, resizes: bool = False) -> Writer | None:
    """None unless the kernel itself does all of the work, and has passed its self-check."""
    plan = _plan(work, [np.zeros((3, 4, 4), np.uint8)], (2, 2) if resizes else (4, 4))
    choice: Choice = choose(plan)
    if isinstance(choice.engine, NativeEngine) and not choice.engine.variant.torch_resizes:
        return Writer(work, choice.engine)
    return None


def pack(blocks: Iterable[NDArray[np.uint8]], out: NDArray[np.uint8]) -> None:
    """Runs of rows, each (4, rows, width), into the contiguous (row, column, 3) array `out`."""
    top = 0
    for block in blocks:
        pixels = block.transpose(1, 2, 0)
        height, width, _ = pixels.shape
        rows = out[top : top + height]
        # Whole words go three bytes apart, so each covers the spare byte of the one before. That
        # is ten times as quick as copying bytes. A row's last word would reach beyond it.
        words = np.ndarray((height, width - 1), np.uint32, rows.data, 0, (3 * width, 3))
        words[:] = pixels[:, :-1].view(np.uint32)[..., 0]
        rows[:, -1] = pixels[:, -1, :3]
        top += height
