"""The one reader of image files. It measures them at once, and decodes them in their turn."""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ..once import first_use
from ..pictures import SIDEWAYS, Stored, size_of
from ..plan import Frame
from . import image_headers, png
from .arrays import as_image, plain
from .differences import has_told_of_difference, is_strict, tell_of_difference
from .image_errors import (
    BadImageData,
    ForbiddenImage,
    MissingImage,
    OversizedImage,
    UnreadableImage,
)
from .images import hides_colour, on_white, white_blend
from .locations import FetchUrl, is_url, locate
from .views import view_of

_ADVICE = "Give the path, URL, base64 or bytes of a complete image file."
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"mif1", b"msf1")
# Decoders of these formats differ in their pixels, so upstream's own comes first.
_LOOSELY_SPECIFIED = ("AVIF", "HEIF")
_LARGEST_COMPARED = 1 << 24  # pixels


class Loader(NamedTuple):
    """How the code that we stand in for reads files."""

    name: str
    fetch_url: FetchUrl
    decode: Callable[[bytes], Any]  # a Pillow image, or a channels-first tensor


@cache
def _turns_by_xmp(loader: Loader) -> bool:
    file = io.BytesIO()
    Image.new("RGB", (2, 1)).save(file, "JPEG", xmp=b'<x tiff:Orientation="6"/>')
    return size_of(_upstreams(loader, file.getvalue())) == (2, 1)


def _upstreams(loader: Loader, content: bytes) -> Any:
    """What upstream's loader gives, or None if it refuses."""
    with first_use, suppress(Exception):  # it imports its decoder when it needs one
        return loader.decode(content)
    return None


def _pixels(picture: Any) -> Any:
    if isinstance(picture, torch.Tensor):
        return picture.numpy()
    return np.hstack(view_of(plain(picture)).parts)


_read_alike: set[object] = set()


class FileImage(Image.Image):
    """A file's first frame: upright, in 8-bit RGB, with transparency on white.

    It is a Pillow image so that it passes transformers' checks between `fetch_images` and
    `preprocess`. Using it as one loads it. Our engines take its `frame`, and drop the pixels after.
    """

    pending = False

    def __init__(self, name: str, content: bytes, loader: Loader) -> None:
        super().__init__()
        self.name, self._original, self._loader = name, content, loader
        self._content, header = image_headers.open_header(content)
        self.pages = image_headers.pages(header) if header.format == "TIFF" else [0]
        header.seek(self.pages[0])
        by_xmp = image_headers.has_xmp(header) and _turns_by_xmp(loader)
        self._orientation = image_headers.orientation(header, by_xmp)
        self.traits = image_headers.traits(header, self._content, self._orientation != 1)
        self.file_format, self.file_mode, self.file_info = header.format, header.mode, header.info
        self._size = header.size[::-1] if self._orientation in SIDEWAYS else header.size
        self._mode, self.pending = "RGB", True

    def _decode(self, threads: int) -> Stored:
        image: Image.Image = Image.open(io.BytesIO(self._content))
        # The faster decoder holds the GIL, so Pillow overtakes it on three threads.
        quick = image.format == "PNG" and threads < 3
        if quick and (pixels := png.decode_plain(self._content, image)) is not None:
            return Stored(pixels, self._orientation, white_blend() if len(pixels) == 4 else None)
        image.seek(self.pages[0])
        image.load()
        if image.format == "PPM" and image.mode == "I":  # how Pillow opens 16-bit PGM
            image = image.convert("I;16")
        return on_white(image, self._orientation)

    def _tell_if_upstream_differs(self, picture: Stored) -> None:
        """Upstream decodes one file of each kind too, until one of them differs."""
        kind = self._loader, self.file_format, self.file_mode, *self.traits
        if not self.traits or kind in _read_alike or has_told_of_difference():
            return
        if picture.blend is None or self.width * self.height <= _LARGEST_COMPARED:
            theirs = _upstreams(self._loader, self._original)
            if theirs is None or np.array_equal(_pixels(theirs), _pixels(picture)):
                _read_alike.add(kind)
                return
        tell_of_difference(self.name, self.traits, self._loader.name)

    def decode(self, threads: int = 1) -> Stored:
        """`threads` is the number that are decoding files at this time."""
        try:
            picture = self._decode(threads)
            if size_of(picture) != (self.height, self.width):
                raise ValueError("its pixels are not of the size that its header gives")
        except MemoryError:
            raise
        except Exception as error:  # Pillow's plugins raise many types
            raise UnreadableImage(f"cannot read {self.name}: {error}. {_ADVICE}") from error
        if picture.blend is not None and not hides_colour(picture.pixels):
            picture = replace(picture, blend=None)
            self.traits = [trait for trait in self.traits if trait != "transparency"]
        self._tell_if_upstream_differs(picture)
        return picture

    def frame(self, name: str, files: int) -> Frame:
        """`files` is the number of them in the call."""
        load = partial(self.decode, min(files, torch.get_num_threads()))
        return Frame(name, (self.height, self.width), load, slow_to_load=True)

    def load(self) -> Any:
        if self.pending:
            self.im = as_image(self.decode()).im
            self.pending = False
        return super().load()


def _read(name: str, path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except (OSError, ValueError) as error:
        kinds: Any = {FileNotFoundError: MissingImage, PermissionError: ForbiddenImage}
        cause = getattr(error, "strerror", error)
        raise kinds.get(type(error), UnreadableImage)(
            f"cannot read {name}: {cause}. {_ADVICE}"
        ) from error


def _why_unreadable(name: str, content: bytes, error: Exception) -> str:
    if content[4:8] == b"ftyp" and content[8:12] in _HEIF_BRANDS:
        return (
            f"cannot read {name}: it is a HEIC file, and no decoder for those is installed. Run "
            "`pip install pillow-heif`, and call `pillow_heif.register_heif_opener()` first."
        )
    unknown = isinstance(error, Image.UnidentifiedImageError)
    return (
        f"cannot read {name}: {'it is in no known image format' if unknown else error}. {_ADVICE}"
    )


def open_image(source: Any, loader: Loader) -> Any:
    """A `FileImage` of anything that `is_locatable`, with the bytes that the file holds now.

    Where upstream's loader has to decode the file, its own result is returned.
    """
    name, content = locate(source, loader.fetch_url)
    is_text = isinstance(content, bytes) and isinstance(source, str) and not is_url(source)
    content = content if isinstance(content, bytes) else _read(name, content)
    try:
        image = FileImage(name, content, loader)
    except Image.DecompressionBombError as error:
        raise OversizedImage(
            f"cannot read {name}: it has over {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels, "
            "the limit of Pillow's guard against a decompression bomb. If you trust the file, "
            "raise PIL.Image.MAX_IMAGE_PIXELS, or set it to None."
        ) from error
    except Exception as error:  # Pillow's plugins raise many types
        if (theirs := _upstreams(loader, content)) is not None:
            return theirs
        kind = BadImageData if is_text else UnreadableImage
        raise kind(_why_unreadable(name, content, error)) from error

    is_special = bool(image.traits) or len(image.pages) > 1
    theirs_first = is_strict() if is_special else image.file_format in _LOOSELY_SPECIFIED
    if theirs_first and (theirs := _upstreams(loader, content)) is not None:
        return theirs
    if len(image.pages) > 1:
        raise BadImageData(
            f"{name} is a TIFF of {len(image.pages)} pages, and an image is one picture. Pass its "
            "pages: [page.copy() for page in PIL.ImageSequence.Iterator(PIL.Image.open(path))]"
        )
    return image
