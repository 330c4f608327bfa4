"""Upstream's `fetch_videos` for one file, with frames that are decoded when they are loaded."""

import io
from collections.abc import Callable
from typing import Any

from transformers import video_utils
from transformers.image_utils import ChannelDimension, infer_channel_dimension_format

from ..plan import Frame
from ..rebinding import rebound
from ..sources.arrays import array_frame
from ..sources.video_files import NO_DECODER, Video, locate_video, streaming, torchcodec_decoders
from .overrides import is_foreign


def _fetch(fetch_videos: Any, name: str, content: str | bytes, sampler: Any) -> tuple[Any, Any]:
    readers = video_utils.VIDEO_DECODERS
    reader = streaming(readers["torchcodec"], name)
    if isinstance(content, bytes):
        return reader(io.BytesIO(content), sampler or video_utils.default_sample_indices_fn)
    if hasattr(fetch_videos, "__func__"):
        load = rebound(video_utils.load_video, VIDEO_DECODERS={**readers, "torchcodec": reader})
        if fetch_videos.__func__.__globals__.get("load_video") is video_utils.load_video:
            fetch = rebound(fetch_videos.__func__, load_video=load)
            return fetch(fetch_videos.__self__, content, sample_indices_fn=sampler)
    return fetch_videos(content, sample_indices_fn=sampler)


def read_video(
    fetch_videos: Callable[..., Any], source: Any, sample_indices_fn: Callable[..., Any] | None
) -> tuple[list[Frame], Any]:
    """The sampled frames and the `VideoMetadata` of anything that `is_locatable`.

    `fetch_videos` is the processor's bound method. Where it does not use upstream's torchcodec
    reader, its frames are decoded at once.
    """
    # Someone's own `fetch_videos` may know kinds of name that we do not.
    as_given = isinstance(source, str) and is_foreign(fetch_videos)
    name, content = (source, source) if as_given else locate_video(source)
    has_decoder = torchcodec_decoders() is not None
    if isinstance(content, bytes) and not has_decoder:
        raise ImportError(f"cannot read the video {name}: {NO_DECODER}")
    try:
        video, metadata = _fetch(fetch_videos, name, content, sample_indices_fn)
    except (AttributeError, ImportError, OSError, RuntimeError) as error:
        # Which of these upstream raises depends on its version, and on what is missing.
        if has_decoder or not any(word in str(error) for word in ("torchcodec", "read_video")):
            raise
        raise type(error)(f"cannot read the video {name}: {NO_DECODER}") from error
    if isinstance(video, Video):
        return video.frames, metadata
    if len(video) and infer_channel_dimension_format(video) == ChannelDimension.LAST:
        video = video.swapaxes(1, 3).swapaxes(2, 3)
    return [array_frame(f"{name}, frame {i}", frame) for i, frame in enumerate(video)], metadata
