"""Has Pillow load a plain PNG through our faster decoder."""

import io
from functools import cache
from time import perf_counter
from typing import TYPE_CHECKING, Any

from ..common.probes import first_use
from ..common.wrapping import Function
from ..report.counting import note
from ..report.switches import is_strict

if TYPE_CHECKING:
    from PIL.PngImagePlugin import PngImageFile

_SMALLEST_AREA = 128 * 128  # below it, Pillow finishes in the time that we take to look


def _content(image: "PngImageFile") -> bytes | None:
    """Other kinds of file object may fetch or count what is read from them."""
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


@cache
def _modules() -> tuple[Any, Any]:
    """They load NumPy, which a program that meets only small pictures is spared."""
    with first_use:
        from ..sources.images import png
        from ..sources.images import png as quick_png
    return png, quick_png


def _fill(image: "PngImageFile") -> bool:
    png, quick_png = _modules()
    content = _content(image) if quick_png.is_plain(image) else None
    if not (content and content.startswith(png.SIGNATURE) and png.is_intact(content)):
        return False
    if png.offset_of_rows(content) != image.tile[0].offset:  # it is not the file's first image
        return False
    if (pixels := quick_png.decode_plain(content, image)) is None:
        return False
    # A bare image on the same pixels, whose `frombytes` does not start loading the file again.
    image._new(image.im).frombytes(pixels.data)
    return True


def load_prepare(pillows: Function, image: "PngImageFile", /) -> None:
    """Pillow has now made room for the pixels. If we fill that, it decodes the first row alone.

    It then reads the rest of the file as always, for its text and its errors.
    """
    pillows(image)
    whole = (0, 0, *image.size)
    is_ordinary = [tile[:2] for tile in image.tile] == [("zip", whole)]
    if image.width * image.height < _SMALLEST_AREA or not is_ordinary or is_strict():
        return
    start = perf_counter()
    if _fill(image):
        image.tile = [image.tile[0]._replace(extents=(0, 0, image.width, 1))]
        note("PNG loading", "kornia-rs", None, 1, perf_counter() - start)
