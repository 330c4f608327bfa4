"""What an image file's header says of its picture."""

import io
import struct
from contextlib import suppress

from PIL import ExifTags, Image

from . import png
from .images import has_transparency

Image.init()  # Pillow would otherwise import its plugins in the middle of a call

_XMP_KEYS = ("xmp", "XML:com.adobe.xmp")
_SUBFILE_TYPE, _REDUCED_OR_MASK = 254, 0b101


def open_header(content: bytes) -> tuple[bytes, Image.Image]:
    """The bytes to decode, and the image with its pixels not yet read."""
    if content.startswith(png.SIGNATURE):
        try:
            tidy = png.with_metadata_first(content)
            return tidy, Image.open(io.BytesIO(tidy))
        except (OSError, ValueError):  # Pillow refuses text and profiles that unpack to over 1 MB
            content = png.with_metadata_first(content, keep_text=False)
    return content, Image.open(io.BytesIO(content))


def orientation(header: Image.Image, by_xmp: bool) -> int:
    if header.format == "TIFF":  # Pillow turns these upright itself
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


def traits(header: Image.Image, content: bytes, turned: bool) -> list[str]:
    """Whatever about a file some version of upstream misreads."""
    deep = header.mode.startswith("I") or (header.format == "PNG" and png.has_sixteen_bits(content))
    found = {
        "transparency": has_transparency(header),
        "an EXIF orientation": turned,
        "more than 8 bits": deep,
        "several frames": header.format != "TIFF" and getattr(header, "is_animated", False),
    }
    return [trait for trait, present in found.items() if present]
