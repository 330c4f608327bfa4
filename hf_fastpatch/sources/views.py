"""Presents a picture to the kernels as NumPy views of its own memory."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..plan.pictures import SIDEWAYS, Picture, Pixels, Region, Stored
from .pillow_memory import Borrowed, blocks_of

if TYPE_CHECKING:
    import torch

# The EXIF orientations that flip each axis.
_BOTTOM_UP, _RIGHT_TO_LEFT = (3, 4, 6, 7), (2, 3, 7, 8)


class View(NamedTuple):
    """An upright picture in (channel, row, column) parts. The C++ core takes it as it is."""

    parts: tuple[NDArray[Any], ...]
    side_by_side: bool = False  # otherwise, one below another
    blend: NDArray[np.uint8] | None = None

    def cropped(self, region: Region) -> "View":
        (rows, columns), parts, top, left = region, [], 0, 0
        for part in self.parts:
            down = slice(max(rows.start - top, 0), max(rows.stop - top, 0))
            across = slice(max(columns.start - left, 0), max(columns.stop - left, 0))
            if (kept := part[:, down, across]).size:
                parts.append(kept)
            if self.side_by_side:
                left += part.shape[2]
            else:
                top += part.shape[1]
        return View(tuple(parts), self.side_by_side, self.blend)


def tensor_view(tensor: "torch.Tensor") -> NDArray[Any]:
    """A NumPy view of a tensor. Unlike `Tensor.numpy`, it leaves the storage resizable."""
    if not tensor.is_cpu or tensor.is_neg():
        tensor = tensor.cpu().resolve_neg()
    itemsize = tensor.element_size()
    borrowed = Borrowed(
        tensor,
        tensor.data_ptr(),
        shape=tuple(tensor.shape),
        strides=tuple([stride * itemsize for stride in tensor.stride()]),
        typestr="=f4" if itemsize == 4 and tensor.is_floating_point() else f"=u{itemsize}",
    )
    return np.asarray(borrowed)


def _parts(pixels: Pixels, channels: int) -> list[NDArray[Any]]:
    if isinstance(pixels, Image.Image):
        blocks = blocks_of(pixels) or [np.asarray(pixels).transpose(2, 0, 1)]
        return [block[:channels] for block in blocks]
    return [(pixels if isinstance(pixels, np.ndarray) else tensor_view(pixels))[:channels]]


def view_of(picture: Picture) -> View:
    if not isinstance(picture, Stored):
        return View(tuple(_parts(picture, 3)))
    parts = _parts(picture.pixels, 3 if picture.blend is None else 4)
    if picture.orientation in _BOTTOM_UP:
        parts = [part[:, ::-1] for part in reversed(parts)]
    if picture.orientation in _RIGHT_TO_LEFT:
        parts = [part[:, :, ::-1] for part in parts]
    if sideways := picture.orientation in SIDEWAYS:
        parts = [part.transpose(0, 2, 1) for part in parts]
    return View(tuple(parts), sideways, picture.blend)
