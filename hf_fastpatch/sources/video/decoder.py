"""Imports torchcodec, which is optional, opens files with it, and explains its errors."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from ...common.probes import probed
from ...report.messages import has_said, say_once
from ..locations import Location, utf8_name, why_no_media

# Each of these releases of torch needs a torchcodec of its own. Later ones take the newest.
_TORCHCODEC_FOR_TORCH = {"2.6": "0.2", "2.7": "0.5", "2.8": "0.7", "2.9": "0.9", "2.10": "0.10"}
_WITH_ALPHA = re.compile(r"yuva|rgba|bgra|argb|abgr|gbrap|ya\d|ayuv|vuya")


def no_decoder() -> str:
    """The advice for a user who lacks a working torchcodec."""
    release = _TORCHCODEC_FOR_TORCH.get(".".join(torch.__version__.split(".")[:2]))
    requirement = f"torchcodec=={release}.*" if release else "torchcodec>=0.12"
    return (
        f'torchcodec is missing, or cannot load FFmpeg. Run: pip install "{requirement}", which '
        f"fits torch {torch.__version__}, and install FFmpeg's shared libraries"
    )


def _import_decoders() -> ModuleType | None:
    with suppress(ImportError, OSError, RuntimeError):
        decoders = import_module("torchcodec.decoders")
        if getattr(import_module("torchcodec"), "ffmpeg_major_version", True):
            return decoders
    return None


# Returns the module `torchcodec.decoders`, or None if it cannot decode video.
torchcodec_decoders: Callable[[], Any] = probed()(_import_decoders)


def reads_packets() -> bool:
    """Whether torchcodec has 1.x's packet API. In 0.17 the same names behave differently."""
    return bool(torchcodec_decoders()) and import_module("torchcodec").__version__.startswith("1.")


def is_decoder(value: object) -> bool:
    """Whether it is an opened video decoder, such as a row of a `datasets` Video column."""
    return hasattr(value, "get_frames_at") and hasattr(value, "metadata")


def opened(kind: Any, file: Location, **options: Any) -> Any:
    """Open the file with a torchcodec class. Bytes go as a file object, which it does not copy."""
    if isinstance(file.content, bytes):
        takes_only_bytes = import_module("torchcodec").__version__.startswith("0.2.")
        return kind(file.content if takes_only_bytes else io.BytesIO(file.content), **options)
    with utf8_name(file.content) as name:
        return kind(name, **options)


@contextmanager
def open_demuxer(file: Location, **options: Any) -> Iterator[Any]:
    """Open a demuxer, and afterwards break its reference cycle, which keeps the file open."""
    demuxer = opened(torchcodec_decoders().Demuxer, file, **options)
    try:
        yield demuxer
    finally:
        demuxer.streams = ()


def _cause(file: Location) -> str | None:
    with suppress(OSError):
        content = file.content
        with io.BytesIO(content) if isinstance(content, bytes) else open(content, "rb") as stream:
            if cause := why_no_media(stream.read(64)):
                return cause
    return None


def _has_only_sound(file: Location, error: Exception) -> bool:
    with suppress(Exception):
        return "video stream" in str(error) and bool(
            opened(torchcodec_decoders().AudioDecoder, file)
        )
    return False


@contextmanager
def explaining_errors(file: Location) -> Iterator[None]:
    """Add the file's name, and the cause if we can find it, to the decoder's errors."""
    try:
        yield
    except (RuntimeError, ValueError, IndexError) as error:
        cause = _cause(file)
        if not cause and _has_only_sound(file, error):
            cause = "it has sound and no video; pass it as audio, or leave it out"
        cause = cause or f"{error}; check that the file is whole, or convert it with ffmpeg"
        raise type(error)(f"cannot decode the video {file.name}: {cause}") from error


def _has_alpha_as_side_data(file: Location) -> bool:
    """Whether packets carry an alpha channel as side data, which is how WebM stores it."""
    with suppress(Exception), open_demuxer(file) as demuxer:
        return "Matroska BlockAdditional" in next(demuxer).side_data
    return False


def warn_of_alpha(file: Location, metadata: Any) -> None:
    # FFmpeg gives every GIF an alpha channel, and puts its transparency on white.
    if has_said("video alpha") or metadata.codec == "gif":
        return
    if _WITH_ALPHA.match(getattr(metadata, "pixel_format", None) or "") or (
        metadata.codec in ("vp8", "vp9") and _has_alpha_as_side_data(file)
    ):
        say_once(
            f"the video {file.name} has an alpha channel. Its transparency is dropped, as upstream "
            "drops it. To have it on white, pass its frames as RGBA images.",
            topic="video alpha",
        )
