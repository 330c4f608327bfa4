"""Wrappers of Pillow's `Image.resize` and of its PNG loading.

They import NumPy and the kernel only when they meet an image that is large enough to gain by them.
"""

import io
from collections.abc import Sequence
from importlib import import_module
from time import perf_counter
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..common.comparing import compared, never
from ..common.probes import probed
from ..common.wrapping import Function
from ..report.counting import note
from ..report.switches import is_off, is_strict

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.PngImagePlugin import PngImageFile

_FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # as `Image.Resampling` numbers them
# Pillow resizes a small or thin image in the time that we take to compute the weights.
# For RGBA, Pillow converts to RGBa and calls `resize` again. We speed up that second call.
_SMALLEST_SQUARE = {"RGB": 256, "RGBa": 768, "L": 768}
_SIDES = range(16, 1 << 15)
_SMALLEST_PNG_AREA = 128 * 128  # Pillow decodes a smaller file in the time that we take to check it


def _is_sequence_of(values: Any, count: int, *types: type) -> bool:
    is_sequence = type(values) in (tuple, list)
    return is_sequence and len(values) == count and all(type(value) in types for value in values)


def _kernel_is_faster(image: "Image", size: Sequence[int], box: Sequence[float]) -> bool:
    """Also false for a box that Pillow refuses, or for which it only copies the pixels."""
    left, top, right, bottom = box
    width, height = right - left, bottom - top
    return (
        image.mode in _SMALLEST_SQUARE
        and width * height >= _SMALLEST_SQUARE[image.mode] ** 2
        and min(width, height) >= _SMALLEST_SQUARE[image.mode] / 2
        and all(side in _SIDES for side in image.size)
        and min(left, top, image.width - right, image.height - bottom) >= 0
        # The kernel reads whole rows, where Pillow reads the box alone.
        and 2 * width >= image.width
        and 2 * height >= image.height
        and (abs(width - size[0]) > 0.01 or abs(height - size[1]) > 0.01)
    )


def _supported_arguments(
    image: "Image",
    /,
    size: Any = None,
    resample: Any = None,
    box: Any = None,
    reducing_gap: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The size, filter, box and gap of a call that the kernel should take. False for any other."""
    if image.width * image.height < _SMALLEST_SQUARE["RGB"] ** 2 or args or kwargs:
        return None
    resample = 3 if resample is None else resample
    # As in Pillow, the size is from before loading, which can change it.
    box = (0, 0, *image.size) if box is None else box
    return (
        isinstance(resample, int)
        and resample in _FILTERS
        and _is_sequence_of(size, 2, int)
        and all(side in _SIDES for side in size)
        and _is_sequence_of(box, 4, int, float)
        and _kernel_is_faster(image, size, box)
        and (reducing_gap is None or (type(reducing_gap) in (int, float) and reducing_gap >= 1))
        and not is_off()
        and (size, resample, tuple(box), reducing_gap)
    )


def _reduced(
    image: "Image", size: tuple[int, int], resample: Any, box: Any, gap: float
) -> tuple["Image", Any]:
    """The image and the box after Pillow has averaged it down by whole factors."""
    factors: Any = tuple(max(1, int((box[i + 2] - box[i]) / size[i] / gap)) for i in (0, 1))
    if factors == (1, 1):
        return image, box
    region = image._get_safe_box(size, resample, box)
    # A few file formats hide the method behind a number of the same name.
    reduce = image.reduce if callable(image.reduce) else image._new(image.im).reduce
    edges = tuple((edge - region[i % 2]) / factors[i % 2] for i, edge in enumerate(box))
    return reduce(factors, box=region), edges


def _resize_route(self: "Image", *args: object, **kwargs: object) -> str | None:
    return "Image.resize" if _supported_arguments(self, *args, **kwargs) else None


@compared(_resize_route)
def resize(original: Function, /, self: "Image", *args: Any, **kwargs: Any) -> "Image":
    if not (arguments := _supported_arguments(self, *args, **kwargs)):
        return original(self, *args, **kwargs)
    from ..engines.native.pillow_resize import resize_in_mode

    size, resample, box, gap = arguments
    before_loading = self.mode, self.size
    self.load()
    image, ours, start = self, None, perf_counter()
    if (self.im.mode, self.im.size) == before_loading:
        if gap is not None:
            (image, box), gap = _reduced(self, size, resample, box, gap), None
        if image is not self and not _kernel_is_faster(image, size, box):
            return original(image, size, resample, box)
        part = None if box == (0, 0, *image.size) else box
        ours = resize_in_mode(image, (size[1], size[0]), _FILTERS[resample], part)
    result = image._new(ours.im) if ours else original(image, size, resample, box, gap)
    engine, reason = ("native", None) if ours else ("upstream", "the native engine cannot run")
    note("Image.resize", engine, reason, 1, perf_counter() - start)
    return result


def _png_bytes(image: "PngImageFile") -> bytes | None:
    """The file's bytes. None for an unusual file object, since reading it may have effects."""
    file = image.fp
    if type(file) is io.BytesIO:
        return file.getvalue()
    if type(file) is not io.BufferedReader:
        return None
    # What follows a PNG's end, or is far larger than its pixels, is not worth reading.
    if file.seek(0, io.SEEK_END) > 8 * image.width * image.height:
        return None
    file.seek(0)
    return file.read()


@probed()
def _png_module() -> ModuleType:
    return import_module("..sources.images.png", __package__)


def _decode_png(image: "PngImageFile") -> bool:
    """Decode into the image's memory with the faster decoder, and return whether that worked."""
    png: Any = _png_module()
    content = _png_bytes(image) if png and png.is_plain(image) else None
    if not (content and content.startswith(png.SIGNATURE) and png.is_undamaged(content)):
        return False
    if png.offset_of_rows(content) != image.tile[0].offset:  # it is not the file's first image
        return False
    if (pixels := png.decode_plain(content, image)) is None:
        return False
    # Write through a plain image on the same memory, as `image` would start loading again.
    image._new(image.im).frombytes(pixels.data)
    return True


@compared(never)
def load_prepare(original: Function, image: "PngImageFile", /) -> None:
    """Let Pillow allocate the pixels, and then fill them with the faster decoder.

    Pillow is left to decode only the first row. It still reads the rest of the file, so its text
    and its errors are as usual.
    """
    original(image)
    whole = (0, 0, *image.size)
    is_ordinary = [tile[:2] for tile in image.tile] == [("zip", whole)]
    if image.width * image.height < _SMALLEST_PNG_AREA or not is_ordinary or is_strict():
        return
    start = perf_counter()
    if _decode_png(image):
        image.tile = [image.tile[0]._replace(extents=(0, 0, image.width, 1))]
        note("PNG loading", "kornia-rs", None, 1, perf_counter() - start)


def _load_route(image: "PngImageFile", /) -> str | None:
    is_unread = image.format == "PNG" and image.tile
    return "PNG loading" if is_unread and image.width * image.height >= _SMALLEST_PNG_AREA else None


@compared(_load_route, lambda _, image: image)
def load(original: Function, image: "PngImageFile", /) -> object:
    """Patched only for a comparison, as `load_prepare` runs in the middle of this call."""
    return original(image)
