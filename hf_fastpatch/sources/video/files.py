"""Opens a video file, a decoder or an animation as a `Movie`, without decoding it."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ...plan.pictures import Size
from ...plan.plans import Frame
from ..locations import FetchUrl, Location, is_locatable, locate, utf8_name
from . import animations
from .decoder import explaining_errors, is_decoder, no_decoder, opened, torchcodec_decoders
from .streams import Stream, as_numbers, frames_in_turn


class MissingVideo(FileNotFoundError, TypeError):
    """transformers raises a TypeError for this."""


class Movie(NamedTuple):
    """An opened video, whose frames are decoded only when they are loaded."""

    name: str
    length: int  # in frames
    fps: float
    seconds: float
    size: Size
    backend: str
    frames: Callable[[Sequence[int]], list[Frame]]  # at the given indices


def is_video_file(value: object) -> bool:
    return is_locatable(value) or is_decoder(value) or animations.is_animation(value)


def locate_video(source: object, fetch_url: FetchUrl) -> Location | None:
    """Find a video's file. An opened decoder has none, and an opened animation may have none."""
    if is_decoder(source):
        return None
    if isinstance(source, Image.Image):
        return animations.file_of(source)
    file = locate(source, fetch_url)
    if isinstance(file.content, str) and not os.path.isfile(file.content):
        raise MissingVideo(
            f"there is no video file {file.name}; give a regular file's path, a URL or its bytes"
        )
    return file


@contextmanager
def as_path(file: Location) -> Iterator[str]:
    """A path to the file, which is a temporary one if we hold only its bytes."""
    if isinstance(file.content, str):
        with utf8_name(file.content) as name:
            yield name
        return
    with tempfile.TemporaryDirectory(prefix="hf-fastpatch-") as folder:
        (path := Path(folder, "video")).write_bytes(file.content)
        yield os.fspath(path)


def _by_torchcodec(file: Location, decoder: Any, threads: int, is_users: bool) -> Movie:
    about, no_frames = decoder.metadata, decoder.get_frames_in_range(0, 0).data
    stream = Stream(file, about.num_frames, no_frames, threads)
    setattr(stream, "users_decoder" if is_users else "decoder", decoder)
    facts = about.num_frames, about.average_fps, about.duration_seconds, (about.height, about.width)
    return Movie(file.name, *facts, "torchcodec", stream.frames)


def _by_pillow(name: str, animation: Image.Image) -> Movie:
    times, size = animations.seconds_of_each_frame(animation), animation.size[::-1]
    pictures, seconds = partial(animations.pictures_of, animation), round(sum(times), 6)

    def frames(indices: Sequence[int]) -> list[Frame]:
        numbers = [range(len(times))[number] for number in as_numbers(indices)]
        return frames_in_turn(name, size, pictures, numbers)

    return Movie(name, len(times), len(times) / seconds, seconds, size, "pillow", frames)


def open_movie(source: Any, file: Location | None, threads: int) -> Movie:
    """Open `source`, for which `locate_video` has returned `file`.

    Pillow reads the animations that torchcodec cannot, such as WebP.
    """
    if file is None:
        if not is_decoder(source):
            return _by_pillow(animations.name_of(source), source)
        name = getattr(source.metadata, "path", None) or "of an opened decoder"
        return _by_torchcodec(Location(name, ""), source, threads, is_users=True)
    try:
        if (decoders := torchcodec_decoders()) is None:
            raise ImportError(f"cannot read the video {file.name}: {no_decoder()}")
        with explaining_errors(file):
            decoder = opened(decoders.VideoDecoder, file, num_ffmpeg_threads=threads)
            return _by_torchcodec(file, decoder, threads, is_users=False)
    except (ImportError, RuntimeError, ValueError):
        if animation := animations.open_animation(file):
            return _by_pillow(file.name, animation)
        raise


def probe_file() -> Location:
    """A video of six frames of noise, for probes."""
    frames = np.random.default_rng(0).integers(0, 256, (6, 36, 32), np.uint8)
    body = b"".join(b"FRAME\n" + frame.tobytes() for frame in frames)
    return Location("a probe", b"YUV4MPEG2 W32 H24 F2:1 Ip A1:1 C420jpeg\n" + body)
