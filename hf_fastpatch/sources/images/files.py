"""Opens image files. It reads their sizes at once, and decodes their pixels when needed."""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageFile

from ...common.caching import Cache
from ...common.equality import identical
from ...common.probes import probed, run_isolated
from ...plan.pictures import SIDEWAYS, Picture, Pixels, Stored, size_of
from ...plan.plans import Frame
from ...report.counting import note_difference
from ...report.switches import is_off, is_strict
from ..arrays import as_image, plain
from ..errors import BadImageData, ForbiddenImage, MissingImage, OversizedImage, UnreadableImage
from ..locations import FetchUrl, is_url, locate, read_regular_file, why_no_media
from ..views import view_of
from . import headers, jpeg, modes, png
from .headers import DEEP, PARTIAL_FRAME
from .lazy import LazyImage

_ADVICE = "Give the path, URL, base64 or bytes of a complete image file."
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"mif1", b"msf1")
# Decoders of these formats give different pixels, so upstream's decoder is tried first.
_LOOSELY_SPECIFIED = ("AVIF", "HEIF")
_BYTES_IN_SIXTEEN = "8-bit values stored in 16 bits"
_LARGEST_COMPARED = 1 << 24  # pixels


class Loader(NamedTuple):
    """How the original code, in transformers or qwen-vl-utils, downloads and decodes a file."""

    name: str
    fetch_url: FetchUrl
    decode: Callable[[bytes], Any]  # gives a Pillow image, or a channels-first tensor

    def gives_tensors(self) -> bool:
        """Whether it decodes to tensors. It then avoids Pillow, and Pillow's limit on pixels."""
        return bool(_gives_tensors(self))


@probed()
def _turns_by_xmp(loader: Loader) -> bool:
    """Whether the loader obeys an orientation in XMP metadata, as well as one in EXIF."""
    Image.new("RGB", (2, 1)).save(file := io.BytesIO(), "JPEG", xmp=b'<x tiff:Orientation="6"/>')
    return size_of(loader.decode(file.getvalue())) == (2, 1)


@probed()
def _gives_tensors(loader: Loader) -> bool:
    Image.new("RGB", (1, 1)).save(file := io.BytesIO(), "JPEG")
    return isinstance(loader.decode(file.getvalue()), torch.Tensor)


def _decoded_by_upstream(loader: Loader, content: bytes) -> Pixels | None:
    """What upstream's loader gives, or None if it raises an error."""
    with suppress(Exception):
        return run_isolated(partial(loader.decode, content))  # it may import its decoder
    return None


def _as_array(picture: Picture) -> NDArray[Any]:
    if isinstance(picture, torch.Tensor):  # it may have other than three channels
        return picture.numpy()
    return np.hstack(view_of(plain(picture)).parts)


# The kinds of file that upstream has been seen to read as we do.
_read_alike: Cache[bool | None] = Cache(256)


class FileImage(LazyImage):
    """A file's first frame: upright, in 8-bit RGB, with transparency on white.

    It is a Pillow image so that it passes transformers' checks between `fetch_images` and
    `preprocess`. Using it as one loads it. Our engines call `frame`, which keeps no pixels.
    """

    _in_low_bytes = False

    def __init__(self, name: str, content: bytes, loader: Loader) -> None:
        self.name, self._original, self._loader = name, content, loader
        self._content, header = headers.open_header(content, loader.gives_tensors)
        self.pages = headers.pages(header) if header.format == "TIFF" else [0]
        header.seek(self.pages[0])
        by_xmp = bool(headers.has_xmp(header) and _turns_by_xmp(loader))
        self._orientation = headers.orientation(header, by_xmp)
        self.traits = headers.traits(header, self._content, self._orientation != 1)
        self.file_format, self.file_mode = header.format, header.mode
        self.file_info, self.unscaled = header.info.copy(), modes.unscaled_kind(header)
        # Other formats are opened again, as their headers hold a decoder's memory, or have been
        # moved through their frames.
        self._unread = [header] if header.format in ("JPEG", "PNG") else []
        size = header.size[::-1] if self._orientation in SIDEWAYS else header.size
        super().__init__(size, {}, lambda image: as_image(image.decode(for_kernel=False)))

    def _open(self) -> Image.Image:
        with suppress(IndexError):
            return self._unread.pop()
        image = headers.open_lazily(self._content, self._loader.gives_tensors)
        image.seek(self.pages[0])
        return image

    def _decode_quickly(
        self, image: Image.Image, may_stall: bool = False
    ) -> NDArray[np.uint8] | None:
        """Decode a PNG with kornia-rs, as (channel, row, column). None if it cannot."""
        if (pixels := png.decode_plain(self._content, image, may_stall)) is None:
            return None
        planes = pixels.transpose(2, 0, 1)
        return np.broadcast_to(planes, (3, *planes.shape[1:])) if len(planes) == 1 else planes

    def _decode_png(self, image: Image.Image, threads: int) -> Any:
        """Try both decoders, because each tolerates some faults that the other does not."""
        # The faster decoder holds the GIL, so Pillow overtakes it on three threads.
        if threads < 3 and (pixels := self._decode_quickly(image)) is not None:
            return pixels
        try:
            image.load()
        except (OSError, SyntaxError, ValueError):
            if (pixels := self._decode_quickly(image, may_stall=True)) is None:
                raise
            return pixels
        return image

    def _decode(self, threads: int, for_kernel: bool) -> Stored:
        image = self._open()
        deep_colour = DEEP in self.traits and modes.has_deep_colour(image)
        if image.format == "PNG":
            pixels = self._decode_png(image, threads)
            if pixels is not image:
                blend = modes.white_blend() if len(pixels) == 4 else None
                return Stored(pixels, self._orientation, blend)
            if not (ImageFile.LOAD_TRUNCATED_IMAGES or png.has_all_rows(self._content, image)):
                if (
                    is_strict()
                    and (theirs := _decoded_by_upstream(self._loader, self._original)) is not None
                ):
                    return Stored(theirs)
                raise ValueError("it is truncated or damaged, and some of its rows are lost")
        if for_kernel and (pixels := jpeg.decode_into_kept_memory(image)) is not None:
            return Stored(pixels, self._orientation)
        image.load()
        if image.format == "PPM" and image.mode == "I":  # how Pillow opens 16-bit PGM
            image = image.convert("I;16")
        low = modes.colour_in_low_bytes(self.name, image, self._open) if deep_colour else None
        if low or (image.mode.startswith("I;16") and modes.fits_in_bytes(image)):
            self._in_low_bytes = True
        return modes.on_white(low or image, self._orientation, self.name)

    def holds_bytes(self) -> bool:
        """Whether a file of floats or of signed or 32-bit integers holds values from 0 to 255."""
        with suppress(OSError, ValueError):
            return modes.is_plainly_bytes(self._open())
        return False

    def _upstream_agrees(self, picture: Stored) -> bool | None:
        """None if upstream refuses the file, which says nothing of other files of its kind."""
        if picture.blend is not None and self.width * self.height > _LARGEST_COMPARED:
            return False
        theirs = _decoded_by_upstream(self._loader, self._original)
        return None if theirs is None else identical(_as_array(picture), _as_array(theirs))

    def _tell_if_upstream_differs(self, picture: Stored) -> None:
        """Have upstream decode one file of each kind too, to find out whether we differ."""
        if not self.traits:
            return
        traits = [_BYTES_IN_SIXTEEN if t == DEEP and self._in_low_bytes else t for t in self.traits]
        agrees = _read_alike.get(
            (self._loader, self.file_format, self.file_mode, *traits),
            partial(self._upstream_agrees, picture),
            # With a partial frame, the answer depends on each file's palette.
            keep=lambda agrees: agrees is not None and PARTIAL_FRAME not in traits,
        )
        if agrees is False:
            note_difference(self.name, traits, self._loader.name)

    def decode(self, threads: int = 1, for_kernel: bool = True) -> Stored:
        """Decode the file. `threads` is the number of threads that are decoding files now."""
        try:
            picture = self._decode(threads, for_kernel)
            if size_of(picture) != (self.height, self.width):
                raise ValueError("its pixels are not of the size that its header gives")
        except MemoryError:
            raise
        except Exception as error:  # Pillow's plugins raise many types
            raise UnreadableImage(f"cannot read {self.name}: {error}. {_ADVICE}") from error
        if picture.blend is not None and not modes.hides_colour(picture.pixels):
            picture = replace(picture, blend=None)
            self.traits = [trait for trait in self.traits if trait != "transparency"]
        self._tell_if_upstream_differs(picture)
        return picture

    def frame(self, name: str, files: int) -> Frame:
        """A frame that decodes the file. `files` is the number of files in the call."""
        load = partial(self.decode, min(files, torch.get_num_threads()))
        return Frame(name, (self.height, self.width), load, slow_to_load=True)


def _read(name: str, path: str) -> bytes:
    try:
        return read_regular_file(path)
    except (OSError, ValueError) as error:
        kinds: dict[type, type[Exception]] = {
            FileNotFoundError: MissingImage,
            PermissionError: ForbiddenImage,
        }
        cause = getattr(error, "strerror", None) or error
        raise kinds.get(type(error), UnreadableImage)(
            f"cannot read {name}: {cause}. {_ADVICE}"
        ) from error


def _why_unreadable(name: str, content: bytes, error: Exception) -> str:
    if cause := why_no_media(content):
        return f"cannot read {name}: {cause}."
    if content[4:8] == b"ftyp" and content[8:12] in _HEIF_BRANDS:
        return (
            f"cannot read {name}: it is a HEIC file, and no decoder for those is installed. Run "
            "`pip install pillow-heif`, and call `pillow_heif.register_heif_opener()` first."
        )
    unknown = isinstance(error, Image.UnidentifiedImageError)
    return (
        f"cannot read {name}: {'it is in no known image format' if unknown else error}. {_ADVICE}"
    )


def _why_oversized(name: str, error: Exception) -> str:
    if isinstance(error, headers.TooManyPixels):
        limit = f"{headers.MOST_PIXELS:,} pixels, the limit"
    else:
        limit = f"{2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels, the limit of Pillow's guard"
    return (
        f"cannot read {name}: it has over {limit} against a decompression bomb. If you trust the "
        "file, set PIL.Image.MAX_IMAGE_PIXELS to its number of pixels, or to None."
    )


def _is_left_to_upstream(image: FileImage) -> bool:
    if is_off():
        return True
    if image.unscaled:
        return is_strict() or (len(image.pages) == 1 and image.holds_bytes())
    if image.traits == [PARTIAL_FRAME]:
        return True
    is_special = bool(image.traits) or len(image.pages) > 1
    return is_strict() if is_special else image.file_format in _LOOSELY_SPECIFIED


def open_image(source: object, loader: Loader) -> Any:
    """Read the file that `source` names, and return it as a `FileImage` that is not yet decoded.

    Where upstream's loader has to decode the file, its own result is returned.
    """
    name, content = locate(source, loader.fetch_url)
    is_text = isinstance(content, bytes) and isinstance(source, str) and not is_url(source)
    content = content if isinstance(content, bytes) else _read(name, content)
    refusal = BadImageData if is_text else UnreadableImage
    try:
        image = FileImage(name, content, loader)
    except Image.DecompressionBombError as error:
        raise OversizedImage(_why_oversized(name, error)) from error
    except headers.StartsProgram:
        raise UnreadableImage(
            f"cannot read {name}: it is PostScript, or an IPTC file that can hold it, and reading "
            "that runs a program. If you trust the file, convert it to PNG first."
        ) from None
    except Exception as error:  # Pillow's plugins raise many types
        if (theirs := _decoded_by_upstream(loader, content)) is not None:
            return theirs
        raise refusal(_why_unreadable(name, content, error)) from error

    if (
        _is_left_to_upstream(image)
        and (theirs := _decoded_by_upstream(loader, content)) is not None
    ):
        return theirs
    if len(image.pages) > 1:
        raise BadImageData(
            f"{name} is a TIFF of {len(image.pages)} pages, and an image is one picture. Pass its "
            "pages: [page.copy() for page in PIL.ImageSequence.Iterator(PIL.Image.open(path))]"
        )
    if image.unscaled:
        signed = ".view('int8')" if image.file_mode == "L" else ""  # Pillow drops the sign
        raise UnreadableImage(
            f"cannot read {name}: it holds {image.unscaled} values, and does not say which are "
            "black and white. Choose those, and pass `PIL.Image.fromarray(numpy.interp("
            f"numpy.asarray(PIL.Image.open(path)){signed}, (black, white), (0, 255))"
            ".astype('uint8'))`."
        )
    return image
