"""Upstream's `fetch_videos` for one file, with frames that are decoded when they are loaded.

Upstream opens the file and makes its metadata. Our sampler notes the frames that the real one
chooses and asks for none, and we then decode those ourselves.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import torch
from transformers import video_utils

from ...common.equality import identical
from ...common.probes import probed
from ...common.wrapping import Function, is_replaced, new_without_init
from ...plan.plans import Frame
from ...report.counting import note_failed_check
from ...sources.downloads import LARGEST_VIDEO
from ...sources.locations import Location, is_url
from ...sources.video.decoder import is_decoder, no_decoder, torchcodec_decoders
from ...sources.video.files import Movie, as_path, locate_video, open_movie, probe_file
from ...sources.video.streams import Stream, decoded_frames
from ..compat import download

FetchVideos = Callable[..., tuple[Any, Any]]
Sampler = Callable[..., Any]
download_video = partial(download, largest=LARGEST_VIDEO)
_ALL_CORES = 0  # as upstream gives FFmpeg its threads


def every_frame(metadata: Any, **_: Any) -> Any:
    return np.arange(metadata.total_num_frames)


def _whole(
    fetch: FetchVideos, name: str, path: str, sampler: Sampler | None
) -> tuple[list[Frame], Any]:
    video, metadata = fetch(path, sample_indices_fn=sampler)
    if len(video) and video.shape[1] not in (1, 3):
        video = video.swapaxes(1, 3).swapaxes(2, 3)
    return decoded_frames(name, video), metadata


def _streamed(
    fetch: FetchVideos, file: Location, path: str, sampler: Sampler | None, is_alone: bool
) -> tuple[list[Frame], Any]:
    chosen, decoders = [], list[Any]()

    def note(**arguments: Any) -> Any:
        # Opening the file again would make a short clip slower than upstream. In a batch we do,
        # since each decoder that waits holds its threads.
        if is_alone:
            decoders.extend(filter(is_decoder, sys._getframe(1).f_locals.values()))
        chosen.append((sampler or every_frame)(**arguments))
        return np.empty(0, np.int64)

    no_frames, metadata = fetch(path, sample_indices_fn=note)
    (metadata.frames_indices,) = chosen
    stream = Stream(file, metadata.total_num_frames, no_frames, _ALL_CORES, *decoders[:1])
    return stream.frames(metadata.frames_indices), metadata


@probed()
def _streaming_conforms(fetch_videos: Function, cls: type, *readers: object) -> bool:
    """The `readers` are there so that a change to one of them is checked anew."""
    fetch, file = partial(fetch_videos, new_without_init(cls)), probe_file()
    with as_path(file) as path:
        ours, our_metadata = _streamed(fetch, file, path, None, is_alone=True)
        pictures: list[Any] = [frame.load() for frame in ours]
        return identical((torch.stack(pictures), our_metadata), fetch(path, sample_indices_fn=None))


def _can_stream(fetch: Any) -> bool:
    if not torchcodec_decoders() or is_replaced(fetch):
        return False
    load = fetch.__func__.__globals__.get("load_video")
    readers = load, getattr(video_utils, "VIDEO_DECODERS", {}).get("torchcodec")
    owner: Any = type(fetch.__self__)
    if not any(map(is_replaced, readers)) and _streaming_conforms(fetch.__func__, owner, *readers):
        return True
    note_failed_check("we cannot match how transformers reads video, so videos are decoded whole.")
    return False


def _of_movie(movie: Movie, sampler: Sampler | None) -> tuple[list[Frame], Any]:
    """For what upstream cannot open."""
    height, width = movie.size
    facts = movie.length, movie.fps, width, height, movie.seconds, movie.backend
    metadata = video_utils.VideoMetadata(*facts)
    metadata.frames_indices = (sampler or every_frame)(metadata=metadata)
    return movie.frames(metadata.frames_indices), metadata


def is_left_to(fetch: FetchVideos, source: Any) -> bool:
    """Someone's own reader may know names that we do not, and upstream's knows YouTube's."""
    on_youtube = is_url(source) and urlsplit(source).netloc.removeprefix("www.") == "youtube.com"
    return on_youtube or (isinstance(source, str) and is_replaced(fetch))


def read_video(
    fetch: FetchVideos, source: Any, sampler: Sampler | None, is_alone: bool = True
) -> tuple[list[Frame], Any]:
    """The sampled frames and the `VideoMetadata` of anything that `is_video_file`.

    `fetch` is the processor's bound `fetch_videos`. Where it does not use upstream's torchcodec
    reader, its frames are decoded at once.
    """
    if is_left_to(fetch, source):
        return _whole(fetch, source, source, sampler)
    if file := locate_video(source, download_video):
        try:
            with as_path(file) as path:
                if _can_stream(fetch):  # a temporary file is gone before it is decoded
                    return _streamed(fetch, file, path, sampler, is_alone and path == file.content)
                return _whole(fetch, file.name, path, sampler)
        except (AttributeError, ImportError, OSError, RuntimeError, ValueError) as error:
            return _of_movie(_after_failure(source, file, error), sampler)
    return _of_movie(open_movie(source, None, _ALL_CORES), sampler)


def _after_failure(source: Any, file: Location, error: Exception) -> Movie:
    """An animation that Pillow reads. For any other file, the error that says most is raised."""
    try:
        movie = open_movie(source, file, _ALL_CORES)
    except ImportError:
        # Which type upstream raises depends on its version, and on what is missing.
        if any(word in str(error) for word in ("torchcodec", "read_video")):
            raise type(error)(f"cannot read the video {file.name}: {no_decoder()}") from error
        raise error from None
    if movie.backend != "pillow":  # the file opens, so it was not the cause
        raise error
    return movie
