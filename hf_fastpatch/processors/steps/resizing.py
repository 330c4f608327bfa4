"""The resize of bytes, for tensors and for the Pillow back end's arrays."""

from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from ...common.wrapping import Function, is_intact, is_replaced, rebound
from ...plan.pictures import Array, Size
from ..fused.reference import LibraryOps
from .strides import (
    RESIZED,
    SIDES,
    OutputStrides,
    input_strides,
    is_large,
    matches,
    output_strides,
    pictures_in,
    pixels_of,
)
from .writing import Writer, counted, probe_step, steps_are_on, writer_for

_FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # as `Image.Resampling` numbers them
# A size that is new costs us its taps, which fewer pixels, before and after, do not repay.
_FEWEST_PIXELS = 440 * 440
_FEWEST_FOR_PILLOW = 200 * 200  # its own resize is the slower one


def _written(writer: Writer, form: OutputStrides, pixels: NDArray[np.uint8], size: Size) -> Array:
    write = writer.pixels if form.interleaved else writer.planes
    return form.filled((*pixels.shape[:-2], *size), partial(write, pictures_in(pixels)))


def _side(value: Any) -> int:
    """Some classes work a size out with NumPy or torch. 0 for what is not a whole number."""
    if type(value) is torch.Tensor and value.dtype == torch.int64 and value.ndim == 0:
        return int(value)
    return int(value) if type(value) in (int, np.int64) else 0


def _area(size: Any) -> int:
    return _side(size[0]) * _side(size[1]) if type(size) in (tuple, list) and len(size) == 2 else 0


def _resized(
    theirs: Function,
    kwargs: dict[str, Any],
    library: Literal["torch", "pillow"],
    filter: Any,
    image: object,
) -> Array | None:
    """Of upstream's `kwargs`, the caller has made sure that only the size and the filter vary."""
    size: Any = kwargs.get("size")
    filter = _FILTERS.get(filter) if isinstance(filter, int) else getattr(filter, "value", filter)
    if filter not in _FILTERS.values() or type(size) not in (tuple, list) or len(size) != 2:
        return None
    size = _side(size[0]), _side(size[1])
    if not all(side in SIDES for side in size):
        return None
    pixels = pixels_of(image)
    if pixels is None or pixels.shape[-2:] == size:
        return None
    if (kind := input_strides(pixels)) is None:
        return None

    def probe() -> tuple[Writer, OutputStrides] | None:
        small = kind.miniature()
        given = torch.from_numpy(small) if library == "torch" else small
        expected = theirs(given, **{**kwargs, "size": RESIZED})
        writer, form = (
            writer_for(LibraryOps(library, filter), resizes=True),
            output_strides(expected, small),
        )
        if not (writer and form):
            return None
        is_right = matches("resize", _written(writer, form, small, RESIZED), expected)
        return (writer, form) if is_right else None

    found = probe_step((theirs, filter, kind), probe)
    return counted("resize", _written(*found, pixels, size)) if found else None


def resize_tensor(theirs: Function, image: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The wrapper of torchvision's resize of a plain tensor."""
    if steps_are_on() and not args and is_large(image, _FEWEST_PIXELS - _area(kwargs.get("size"))):
        rest = {name: value for name, value in kwargs.items() if name != "size"}
        filter = rest.pop("interpolation", None)
        is_plain = rest == {"max_size": None, "antialias": True}
        if is_plain and (result := _resized(theirs, kwargs, "torch", filter, image)) is not None:
            return result
    return theirs(image, *args, **kwargs)


def _resize_array(theirs: Function, image: Any, /, *args: Any, **kwargs: Any) -> Any:
    rest = {name: value for name, value in kwargs.items() if name != "size"}
    filter = rest.pop("resample", None)
    first = dict.fromkeys(("data_format", "input_data_format"), "channels_first")
    is_plain = not args and isinstance(filter, int) and rest == {"reducing_gap": None, **first}
    if is_plain and (result := _resized(theirs, kwargs, "pillow", filter, image)) is not None:
        return result
    return theirs(image, *args, **kwargs)


def resize_array(original: Function, processor: object, /, *args: Any, **kwargs: Any) -> Any:
    """The wrapper of the Pillow back end's `resize`, which still works out the size."""
    image = args[0] if args else kwargs.get("image")
    if steps_are_on() and type(image) is np.ndarray and is_large(image, _FEWEST_FOR_PILLOW):
        theirs = getattr(original, "__globals__", {}).get("np_resize")
        if theirs and is_intact(theirs) and not is_replaced(Image.Image.resize, "PIL"):
            original = rebound(original, np_resize=partial(_resize_array, theirs))
    return original(processor, *args, **kwargs)
