"""Reads an image file's header: its size, its orientation, and what upstream would misread."""

import io
import struct
from collections.abc import Callable
from contextlib import suppress

from PIL import ExifTags, Image

from . import png
from .modes import has_deep_colour, has_transparency

Image.init()  # Pillow would otherwise import its plugins in the middle of a call

_XMP_KEYS = ("xmp", "XML:com.adobe.xmp")
_ORIENTATION_KEYS = ("exif", "Raw profile type exif", *_XMP_KEYS)
_SUBFILE_TYPE, _REDUCED_OR_MASK = 254, 0b101
_PILLOWS_DEFAULT_GUARD = (1 << 30) // 4 // 3
_POSTSCRIPT = (b"%!PS", b"\xc5\xd0\xd3\xc6")

MOST_PIXELS = 1 << 28  # where upstream's loader has no limit
DEEP, PARTIAL_FRAME = "more than 8 bits", "a frame that does not match its canvas"


class TooManyPixels(Image.DecompressionBombError):
    """The image exceeds our own limit, `MOST_PIXELS`, and not Pillow's."""


class StartsProgram(Exception):
    """Pillow would run Ghostscript on the file."""


def _open_unguarded(content: bytes) -> Image.Image | None:
    """Open without `Image.open`, whose limit on pixels can only be lifted for all threads."""
    for name in ("JPEG", "PNG", "WEBP"):
        factory, accepts = Image.OPEN.get(name, (None, None))
        if factory and accepts and accepts(content[:16]) is True:
            with suppress(SyntaxError, IndexError, TypeError, struct.error):
                return factory(io.BytesIO(content), "")
    return None


def open_lazily(content: bytes, may_be_huge: Callable[[], bool]) -> Image.Image:
    """The image with its pixels not yet read. `may_be_huge` lifts Pillow's default guard."""
    if content.startswith(_POSTSCRIPT):
        raise StartsProgram
    if Image.MAX_IMAGE_PIXELS == _PILLOWS_DEFAULT_GUARD and (header := _open_unguarded(content)):
        pixels = header.width * header.height
        if pixels <= _PILLOWS_DEFAULT_GUARD or may_be_huge():
            if pixels > MOST_PIXELS:
                raise TooManyPixels
            return header
    header = Image.open(io.BytesIO(content))
    if header.format == "IPTC":  # it wraps a file of any other format
        raise StartsProgram
    return header


def open_header(content: bytes, may_be_huge: Callable[[], bool]) -> tuple[bytes, Image.Image]:
    """The bytes to decode, and the image with its pixels not yet read."""
    if content.startswith(png.SIGNATURE):
        try:
            tidy = png.with_metadata_first(content)
            return tidy, open_lazily(tidy, may_be_huge)
        except (OSError, ValueError):  # Pillow refuses text and profiles that unpack to over 1 MB
            content = png.with_metadata_first(content, keep_text=False)
    return content, open_lazily(content, may_be_huge)


def orientation(header: Image.Image, by_xmp: bool) -> int:
    if header.format == "TIFF":  # Pillow turns these upright itself
        return 1
    if header.info.keys().isdisjoint(_ORIENTATION_KEYS):
        return 1
    # A blank image reads the tags without decoding pixels, as the PNG plugin would.
    tags = Image.Image()
    tags.info = {k: v for k, v in header.info.items() if by_xmp or k not in _XMP_KEYS}
    with suppress(SyntaxError, ValueError, struct.error):
        value = tags.getexif().get(ExifTags.Base.Orientation, 1)
        if value in range(2, 9):
            return int(value)
    return 1


def has_xmp(header: Image.Image) -> bool:
    return any(key in header.info for key in _XMP_KEYS)


def pages(header: Image.Image) -> list[int]:
    """The numbers of a TIFF's frames that are neither thumbnails nor levels of a pyramid."""
    sizes = {}
    for number in range(getattr(header, "n_frames", 1)):
        header.seek(number)
        if not header.tag_v2.get(_SUBFILE_TYPE, 0) & _REDUCED_OR_MASK:  # type: ignore[attr-defined]
            sizes[number] = header.size
    width, height = max(sizes.values(), default=header.size)

    def is_smaller_copy(across: int, down: int) -> bool:
        same_shape = abs(across * height - down * width) <= width + height
        return same_shape and across <= (width + 1) // 2 and across < width

    return [number for number, size in sizes.items() if not is_smaller_copy(*size)] or [0]


def _has_partial_frame(header: Image.Image, content: bytes) -> bool:
    """Decoders fill the rest of a GIF's canvas with different colours."""
    if header.format != "GIF":
        return False
    canvas = (0, 0, *struct.unpack_from("<HH", content, 6))
    return any(tile.extents != canvas for tile in getattr(header, "tile", ()))


def traits(header: Image.Image, content: bytes, turned: bool) -> list[str]:
    """The features of a file that some version of upstream misreads, in words."""
    found = {
        "transparency": has_transparency(header),
        "an EXIF orientation": turned,
        DEEP: header.mode.startswith("I") or has_deep_colour(header),
        PARTIAL_FRAME: _has_partial_frame(header, content),
        "several frames": header.format != "TIFF" and getattr(header, "is_animated", False),
    }
    return [trait for trait, present in found.items() if present]
