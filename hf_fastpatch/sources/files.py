"""Image files, measured from their headers and decoded only when their turn comes."""

import base64
import io
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from PIL import ExifTags, Image

from .images import to_eight_bits

_UPRIGHTING = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)


class MisjudgedSize(Exception):
    """A file's picture is not the size that its header promised, so the plan must be redone."""


def _orientation(image: Image.Image) -> int:
    # ImageOps.exif_transpose also rewrites the tags, which fails on many cameras' malformed ones.
    # The base class's getexif, unlike the PNG plugin's, does not decode the pixels.
    if image.format != "TIFF":  # Pillow turns these upright itself
        with suppress(SyntaxError, struct.error):
            return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    return 1


def _path_or_bytes(source: str | os.PathLike[str]) -> str | bytes:
    if isinstance(source, str) and not os.path.exists(source):
        if source.startswith("data:"):
            return base64.decodebytes(source.partition(",")[2].encode())
        # A dot or a space marks a mistyped path; no image is as short as 32 characters of base64.
        if len(source) > 32 and not any(mark in source for mark in ". \\"):
            return base64.decodebytes(source.encode())
    return os.path.abspath(source)


class FileImage(Image.Image):
    """A file's or base64 string's first frame, upright, in 8-bit RGB.

    It is a Pillow image so that it passes transformers' checks between `fetch_images` and
    `preprocess`. Using it as one loads it; our engines call `decode`, and drop the pixels after.
    """

    pending = False

    def __init__(
        self, source: str | os.PathLike[str], to_rgb: Callable[[Image.Image], Image.Image]
    ) -> None:
        super().__init__()
        text = os.fspath(source)
        self.name = text if len(text) <= 120 or os.path.exists(text) else f"{text[:60]}..."
        self._to_rgb = to_rgb
        with self._naming_errors():
            self._source = _path_or_bytes(source)
            with self._open() as header:
                self._size = header.size[::-1] if _orientation(header) in _SIDEWAYS else header.size
        self._mode = "RGB"
        self.pending = True

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # Pillow's plugins raise many types
            kind = type(error) if getattr(error, "errno", None) else OSError
            cause = getattr(error, "strerror", None) or str(error)
            raise kind(
                f"cannot read {self.name}: {cause}. Give the path, URL or base64 of a complete "
                "image file that Pillow opens."
            ) from error

    def _open(self) -> Image.Image:
        source = self._source
        return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)

    def settle(self) -> Image.Image:
        """Decode, and correct the size: a PNG may hold its orientation after its pixels."""
        with self._naming_errors(), self._open() as image:
            image.load()
            turn = _UPRIGHTING.get(_orientation(image))
            if image.format == "PPM" and image.mode == "I":  # how Pillow opens 16-bit PGM
                image = image.convert("I;16")
            picture = self._to_rgb(to_eight_bits(image if turn is None else image.transpose(turn)))
        self._size = picture.size
        return picture

    def decode(self, planned_size: tuple[int, int]) -> Image.Image:
        picture = self.settle()
        if picture.size != planned_size:
            raise MisjudgedSize(self.name)
        return picture

    def load(self) -> Any:
        if self.pending:
            self.im = self.settle().im
            self.pending = False
        return super().load()
