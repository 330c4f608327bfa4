"""The types of a picture, which is the pixels of an image or of one frame of a video.

This module needs no torch, so that a program which uses only Pillow does not load it.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np
from numpy.typing import NDArray
from PIL import Image

if TYPE_CHECKING:
    import torch

Size: TypeAlias = tuple[int, int]  # height, width
Region: TypeAlias = tuple[range, range]  # rows, columns
Array: TypeAlias = Union[NDArray[Any], "torch.Tensor"]
# A loaded RGB Pillow image, or a (channel, row, column) array with any strides.
Pixels: TypeAlias = Image.Image | Array

SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height


@dataclass(frozen=True, slots=True)
class Stored:
    """Bytes as they are stored, which must still be turned, blended or scaled.

    The native kernel does that as it reads them. Other code calls `sources.arrays.plain` first.
    """

    pixels: Pixels
    orientation: int = 1  # as EXIF numbers it
    # With a blend table the pixels have alpha too, and a value becomes blend[alpha, value].
    blend: NDArray[np.uint8] | None = None
    divisor: float = 0  # if not 0, the picture is float32: each byte divided by this
    cpu_exact: bool = False  # on any device, the division must round as the CPU's does
    factor: float = 0  # in place of a divisor: each byte times this, in float32


Picture: TypeAlias = Pixels | Stored


def whole(size: Size) -> Region:
    return range(size[0]), range(size[1])


def size_of(picture: Picture) -> Size:
    if isinstance(picture, Stored):
        height, width = size_of(picture.pixels)
        return (width, height) if picture.orientation in SIDEWAYS else (height, width)
    if isinstance(picture, Image.Image):
        return picture.height, picture.width
    return picture.shape[1], picture.shape[2]
