"""A plan: everything that an engine needs to know about one call."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from .sources.frames import Frame, Picture, Size

# 128 GiB of float32; 768 frames of 4K video at full size are 19 billion values.
MAX_OUTPUT_VALUES = 2**35


class Steps(Protocol):
    """Upstream's own steps for one call's settings: the truth that the engines reproduce."""

    @property
    def arithmetic(self) -> Literal["torch", "pillow"]: ...

    @property
    def filter(self) -> str: ...

    def resize(self, picture: Picture, size: Size, device: torch.device) -> torch.Tensor: ...

    def normalize(self, pixels: torch.Tensor) -> torch.Tensor: ...

    def affine(self) -> NDArray[np.float32]:
        """Each channel's (scale, mean, deviation), where a value is (x * scale - mean) / dev."""

    def __hash__(self) -> int: ...


class Layout(NamedTuple):
    patch: int
    merge: int
    temporal: int

    @property
    def block(self) -> int:
        """The side, in pixels, of one token's square, and the height of a band."""
        return self.patch * self.merge

    @property
    def columns(self) -> int:
        return 3 * self.temporal * self.patch**2


@dataclass(slots=True)
class Clip:
    """A video, or an image as a video of one frame."""

    frames: Sequence[Frame]
    resized: Size

    @property
    def size(self) -> Size:
        return self.frames[0].size

    def grid(self, layout: Layout) -> tuple[int, int, int]:
        height, width = self.resized
        return (
            -(-len(self.frames) // layout.temporal),
            height // layout.patch,
            width // layout.patch,
        )


class Slab(NamedTuple):
    """The frames of one temporal patch, of which the last repeats, and their output rows."""

    frames: Sequence[Frame]
    resized: Size
    rows: slice


@dataclass(slots=True)
class Plan:
    clips: Sequence[Clip]
    layout: Layout
    steps: Steps
    output_dtype: torch.dtype
    device: torch.device
    cpu_exact: bool = False

    @property
    def input_dtype(self) -> torch.dtype:
        return self.clips[0].frames[0].dtype

    @property
    def resizes(self) -> bool:
        return any(clip.size != clip.resized for clip in self.clips)

    @property
    def shape(self) -> tuple[int, int]:
        grids = (clip.grid(self.layout) for clip in self.clips)
        return sum(t * h * w for t, h, w in grids), self.layout.columns

    def slabs(self) -> Iterator[Slab]:
        row, temporal = 0, self.layout.temporal
        for clip in self.clips:
            _, height, width = clip.grid(self.layout)
            for first in range(0, len(clip.frames), temporal):
                rows = slice(row, row := row + height * width)
                yield Slab(clip.frames[first : first + temporal], clip.resized, rows)
