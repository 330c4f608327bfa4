"""NumPy views of the memory of tensors and Pillow images."""

import ctypes
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from .frames import Picture, Size


class _Borrowed:
    """Memory that stays valid for as long as `owner` lives."""

    def __init__(self, owner: object, address: int, **layout: Any) -> None:
        self.owner = owner
        self.__array_interface__ = {"version": 3, "data": (address, False), **layout}


class _ArrowArray(ctypes.Structure):
    """The leading fields of ArrowArray, from the Arrow C data interface."""


_ArrowArray._fields_ = [
    ("length", ctypes.c_int64),
    ("null_count", ctypes.c_int64),
    ("offset", ctypes.c_int64),
    ("n_buffers", ctypes.c_int64),
    ("n_children", ctypes.c_int64),
    ("buffers", ctypes.POINTER(ctypes.c_void_p)),
    ("children", ctypes.POINTER(ctypes.POINTER(_ArrowArray))),
]
_arrow_array_in = ctypes.PYFUNCTYPE(ctypes.POINTER(_ArrowArray), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def tensor_view(tensor: torch.Tensor) -> NDArray[Any]:
    """Unlike `Tensor.numpy`, this leaves the caller's storage resizable."""
    if not tensor.is_cpu or tensor.is_neg():
        tensor = tensor.cpu().resolve_neg()
    itemsize = tensor.element_size()
    borrowed = _Borrowed(
        tensor,
        tensor.data_ptr(),
        shape=tuple(tensor.shape),
        strides=tuple(stride * itemsize for stride in tensor.stride()),
        typestr="=f4" if tensor.dtype == torch.float32 else f"=u{itemsize}",
    )
    return np.asarray(borrowed)


def _exported(image: Image.Image) -> NDArray[np.uint8] | None:
    # Before Pillow 13, exporting memory that Pillow does not own can crash or misread.
    if image.readonly:
        return None
    try:
        _, capsule = image.__arrow_c_array__()
    except ValueError:  # Pillow keeps an image of over 16 MB in several blocks
        return None
    width, height = image.size
    pixels = _arrow_array_in(capsule, b"arrow_array").contents
    values = pixels.children[0].contents if pixels.n_children == 1 else None
    if values is None or values.length != 4 * height * width or pixels.offset or values.offset:
        return None
    layout = {"shape": (3, height, width), "strides": (1, 4 * width, 4), "typestr": "|u1"}
    return np.asarray(_Borrowed(capsule, values.buffers[1], **layout))


def whole_view(picture: Picture) -> NDArray[Any] | None:
    """The picture in place, or None where it has to be read through `rows_view`."""
    if isinstance(picture, Image.Image):
        return _exported(picture)
    return tensor_view(picture) if isinstance(picture, torch.Tensor) else picture


def rows_view(picture: Picture, top: int, bottom: int) -> NDArray[Any]:
    """Some rows of the picture; of a Pillow image, a copy of those rows alone."""
    if not isinstance(picture, Image.Image):
        rows = picture[:, top:bottom]
        return tensor_view(rows) if isinstance(rows, torch.Tensor) else rows
    strip = picture.crop((0, top, picture.width, bottom))
    view = _exported(strip)
    return np.asarray(strip).transpose(2, 0, 1) if view is None else view


def size_of(picture: Picture) -> Size:
    if isinstance(picture, Image.Image):
        return picture.height, picture.width
    return picture.shape[1], picture.shape[2]
