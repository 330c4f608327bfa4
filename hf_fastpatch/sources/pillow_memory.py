"""NumPy views of the memory of grey, RGB and RGBA Pillow images.

Pillow's Arrow export refuses images over 16 MB and hides the padding between rows, so this reads
the row pointers behind `Image.getim`, which is what Pillow gives to C extensions.
"""

import ctypes
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import Image

_ADDRESS = np.dtype(np.intp).str
_Addresses = ctypes.POINTER(ctypes.c_ssize_t)


class Borrowed:
    """Memory for `np.asarray`, which stays valid for as long as `owner` lives."""

    def __init__(self, owner: object, address: int, **layout: Any) -> None:
        self.owner, self.address = owner, address
        self.__array_interface__ = {"version": 3, "data": (address, False), **layout}


class _ImagingStruct(ctypes.Structure):
    """The leading fields of Pillow's C structure for an image."""

    _fields_ = (
        ("mode", ctypes.c_char * 7 if PIL.__version__.startswith("11.") else ctypes.c_int),
        *((name, ctypes.c_int) for name in ("type", "depth", "bands", "width", "height")),
        *((name, ctypes.c_void_p) for name in ("palette", "rows8", "rows32", "rows")),
        *((name, ctypes.c_void_p) for name in ("block", "blocks")),
        *((name, ctypes.c_int) for name in ("pixel_bytes", "row_bytes")),
    )


_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _views(image: Image.Image) -> list[NDArray[np.uint8]] | None:
    header = _ImagingStruct.from_address(_address_in(image.getim(), b"Pillow Imaging"))
    width, height = image.size
    # No pointer is followed unless every field around it is what it has to be.
    found = header.bands, header.width, header.height, header.pixel_bytes, header.row_bytes
    depth, ours, others = 4, header.rows32, header.rows8
    if image.mode == "L":
        depth, ours, others = 1, others, ours
    expected = len(image.mode), width, height, depth, depth * width
    if found != expected or others or not header.rows or header.rows != ours:
        return None
    rows = ctypes.cast(header.rows, _Addresses)
    stride = rows[1] - rows[0] if height > 1 else depth * width
    # The list of blocks holds an address and a size for each, and ends with 0.
    one_block = not header.blocks or not ctypes.cast(header.blocks, _Addresses)[2]
    breaks = []
    if not one_block or rows[height - 1] != rows[0] + (height - 1) * stride:
        gaps = np.diff(np.asarray(Borrowed(image, header.rows, shape=(height,), typestr=_ADDRESS)))
        breaks = [row + 1 for row in np.flatnonzero(gaps != stride).tolist()]
    layout, owner = {"strides": (1, stride, depth), "typestr": "|u1"}, image.im
    return [
        np.asarray(Borrowed(owner, rows[top], shape=(depth, bottom - top, width), **layout))
        for top, bottom in pairwise([0, *breaks, height])
    ]


@cache
def _layout_is_known() -> bool:
    """This is not a probe, because helper threads call it while a probe waits for them."""
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    try:
        views = _views(Image.fromarray(pixels).copy())
    except (AttributeError, ValueError):
        return False
    return views is not None and np.array_equal(np.hstack(views), pixels.transpose(2, 0, 1))


def blocks_of(image: Image.Image) -> list[NDArray[np.uint8]] | None:
    """Views of the blocks of memory that hold the image, from the top, each (4, rows, width).

    A grey image has one channel in place of four. Returns None if this version of Pillow stores
    images in a way that we do not know.
    """
    return _views(image) if _layout_is_known() else None


def grey_as_planes(image: Image.Image) -> NDArray[np.uint8]:
    """A loaded image of mode L or 1 as three planes that share its memory, where they can."""
    image = image if image.mode == "L" else image.convert("L")
    blocks = blocks_of(image) or []
    plane = blocks[0] if len(blocks) == 1 else np.hstack(blocks) if blocks else np.asarray(image)
    return np.broadcast_to(plane, (3, image.height, image.width))
