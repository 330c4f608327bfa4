"""A plan: everything that an engine needs to know about one call."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from .pictures import Picture, Pixels, Region, Size, whole

CPU = torch.device("cpu")
# 128 GiB of float32; 768 frames of 4K video at full size are 19 billion values.
MAX_OUTPUT_VALUES = 2**35
# The most frames in one video, after sampling. That is nearly ten hours at 30 frames a second.
MAX_FRAMES = 2**20


@dataclass(slots=True)
class Frame:
    """An image or a video's frame, whose shape is known before its pixels are loaded."""

    name: str
    size: Size
    load: Callable[[], Picture]
    channels: int = 3
    dtype: torch.dtype = torch.uint8
    device: torch.device = CPU
    slow_to_load: bool = False  # worth loading on several threads
    in_order: bool = False  # comes from a stream, which is quickest read from front to back
    requires_grad: bool = False


class ReferenceOps(Protocol):
    """Upstream's own resize and normalisation for one call, which every engine must match."""

    @property
    def library(self) -> Literal["torch", "pillow"]:
        """The library whose arithmetic upstream resizes with."""

    @property
    def filter(self) -> str: ...

    def resize(self, pixels: Pixels, size: Size, device: torch.device) -> torch.Tensor: ...

    def normalize(self, pixels: torch.Tensor) -> torch.Tensor: ...

    def affine(self) -> NDArray[np.float32]:
        """Each channel's (scale, mean, deviation), where a value is (x * scale - mean) / dev."""

    def __hash__(self) -> int: ...


class Layout(NamedTuple):
    """The order of the output. A row is a patch, and a block is `merge` by `merge` patches."""

    patch: int
    merge: int
    temporal: int
    channels_last: bool = False  # a row is (y, x, channel), and not (channel, frame, y, x)
    # There are no patches: each frame is three planes of its canvas. The other numbers are then 1,
    # so a frame takes as many rows of three values as its canvas has pixels.
    planar: bool = False

    @property
    def block(self) -> int:
        """The side of a block in pixels. A row of blocks is called a band."""
        return self.patch * self.merge

    @property
    def columns(self) -> int:
        return 3 * self.temporal * self.patch**2


PLANES = Layout(1, 1, 1, planar=True)


class Window(NamedTuple):
    """The rectangle that a crop keeps."""

    top: int
    left: int
    height: int
    width: int


class Geometry(NamedTuple):
    """Where a frame's pixels go."""

    resized: Size
    canvas: Size  # the size after padding with zero bytes, on the right and below, to whole blocks
    spare_rows: int = 0  # output rows of zeros after each temporal patch
    # For a planar layout, the part of the resized picture that is kept. It goes to the top left of
    # the canvas, and the rest of the canvas is filled with 0.0 after normalisation.
    window: Window | None = None

    @property
    def kept(self) -> Region:
        if self.window is None:
            return whole(self.resized)
        top, left, height, width = self.window
        return range(top, top + height), range(left, left + width)


@dataclass(slots=True)
class Clip:
    """A video, or an image as a video of one frame."""

    frames: Sequence[Frame]
    geometry: Geometry

    @property
    def size(self) -> Size:
        return self.frames[0].size

    def grid(self, layout: Layout) -> tuple[int, int, int]:
        height, width = self.geometry.canvas
        return (
            -(-len(self.frames) // layout.temporal),
            height // layout.patch,
            width // layout.patch,
        )

    def rows(self, layout: Layout) -> int:
        time, height, width = self.grid(layout)
        return time * (height * width + self.geometry.spare_rows)


class Slab(NamedTuple):
    """The frames of one temporal patch, and their output rows. If too few, the last repeats."""

    frames: Sequence[Frame]
    geometry: Geometry
    rows: slice  # without the spare ones


@dataclass(slots=True)
class Plan:
    clips: Sequence[Clip]
    layout: Layout
    ops: ReferenceOps
    output_dtype: torch.dtype
    device: torch.device
    cpu_exact: bool = False  # on any device, the output must have the bits that the CPU gives
    is_read_next: bool = False  # the output is another plan's input, so it should stay in the cache

    @property
    def input_dtype(self) -> torch.dtype:
        return self.clips[0].frames[0].dtype

    @property
    def resizes(self) -> bool:
        return any(clip.size != clip.geometry.resized for clip in self.clips)

    @property
    def shape(self) -> tuple[int, int]:
        return sum(clip.rows(self.layout) for clip in self.clips), self.layout.columns

    def slabs(self) -> Iterator[Slab]:
        row, temporal = 0, self.layout.temporal
        for clip in self.clips:
            _, height, width = clip.grid(self.layout)
            for first in range(0, len(clip.frames), temporal):
                rows = slice(row, row + height * width)
                yield Slab(clip.frames[first : first + temporal], clip.geometry, rows)
                row = rows.stop + clip.geometry.spare_rows
