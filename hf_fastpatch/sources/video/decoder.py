"""torchcodec, which is optional: finding it, opening a file with it, and saying why it cannot."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from typing import Any

import torch

from ...common.probes import first_use
from ...report.messages import has_said, say_once
from ..locations import Location
from ..paths import utf8_name, why_no_media

# Each of these releases of torch needs a torchcodec of its own. Later ones take the newest.
_FITTING = {"2.7": "0.5", "2.8": "0.7", "2.9": "0.9", "2.10": "0.10"}
_WITH_ALPHA = re.compile(r"yuva|rgba|bgra|argb|abgr|gbrap|ya\d|ayuv|vuya")


def no_decoder() -> str:
    release = _FITTING.get(".".join(torch.__version__.split(".")[:2]))
    requirement = f"torchcodec=={release}.*" if release else "torchcodec>=0.12"
    return (
        f'torchcodec is missing, or cannot load FFmpeg. Run: pip install "{requirement}", which '
        f"fits torch {torch.__version__}, and install FFmpeg's shared libraries"
    )


@cache
def torchcodec_decoders() -> Any:
    """That module, or None where it cannot decode video."""
    with first_use:
        try:
            decoders = import_module("torchcodec.decoders")
        except (ImportError, OSError, RuntimeError):
            return None
        ffmpeg = getattr(import_module("torchcodec"), "ffmpeg_major_version", True)
        return decoders if ffmpeg else None


def reads_packets() -> bool:
    """Release 0.17 has classes of the same names as 1.0, which behave in other ways."""
    return bool(torchcodec_decoders()) and import_module("torchcodec").__version__.startswith("1.")


def is_decoder(value: object) -> bool:
    """Such as a row of a `datasets` Video column."""
    return hasattr(value, "get_frames_at") and hasattr(value, "metadata")


def opened(kind: Any, file: Location, **options: Any) -> Any:
    """One of torchcodec's readers. It would copy bytes, so those go as a file object."""
    if isinstance(file.content, bytes):
        return kind(io.BytesIO(file.content), **options)
    with utf8_name(file.content) as name:
        return kind(name, **options)


@contextmanager
def demuxing(file: Location, **options: Any) -> Iterator[Any]:
    """A demuxer and its streams refer to each other, which would keep the file open afterwards."""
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


def _has_sound_alone(file: Location, error: Exception) -> bool:
    with suppress(Exception):
        return "video stream" in str(error) and bool(
            opened(torchcodec_decoders().AudioDecoder, file)
        )
    return False


@contextmanager
def naming(file: Location) -> Iterator[None]:
    """Gives the decoder's errors the file's name, and a cause that it does not tell."""
    try:
        yield
    except (RuntimeError, ValueError, IndexError) as error:
        cause = _cause(file)
        if not cause and _has_sound_alone(file, error):
            cause = "it has sound and no video; pass it as audio, or leave it out"
        cause = cause or f"{error}; check that the file is whole, or convert it with ffmpeg"
        raise type(error)(f"cannot decode the video {file.name}: {cause}") from error


def _has_alpha_beside_its_pictures(file: Location) -> bool:
    """As WebM stores it."""
    with suppress(Exception), demuxing(file) as demuxer:
        return "Matroska BlockAdditional" in next(demuxer).side_data
    return False


def tell_of_alpha(file: Location, metadata: Any) -> None:
    # FFmpeg gives every GIF an alpha channel, and puts its transparency on white.
    if has_said("video alpha") or metadata.codec == "gif":
        return
    if _WITH_ALPHA.match(getattr(metadata, "pixel_format", None) or "") or (
        metadata.codec in ("vp8", "vp9") and _has_alpha_beside_its_pictures(file)
    ):
        say_once(
            f"the video {file.name} has an alpha channel. Its transparency is dropped, as upstream "
            "drops it. To have it on white, pass its frames as RGBA images.",
            topic="video alpha",
        )
