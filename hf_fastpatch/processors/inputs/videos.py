"""Opens whatever a user passes as videos, and picks their frames with upstream's sampler."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import video_utils

from ...common.wrapping import is_replaced
from ...engines.portable import as_tensor
from ...plan.pictures import Array
from ...plan.plans import MAX_FRAMES, Frame
from ...report.counting import note_difference
from ...report.messages import say_once
from ...report.switches import is_strict
from ...sources.arrays import is_array, plain
from ...sources.locations import is_locatable, locate
from ...sources.video import animations
from ...sources.video.decoder import is_decoder
from ...sources.video.files import as_path, locate_video
from ...sources.video.streams import as_numbers
from .. import compat
from ..call import Call, InvalidInput, Keywords, SubProcessor
from . import images
from .frames import ReadSettings, read_frame, with_divisor
from .messages import listed
from .video_files import Sampler, download_video, is_left_to, read_video

# In chat messages, lists stand for the batch, a conversation, and then one video's frames.
_DEPTH_OF_FRAME_FILES = 2


class FrameFiles(list[Any]):
    """A video whose frames were given as files."""


class Unstacked(list[Any]):
    """The frames of one array."""

    def __init__(self, whole: Array) -> None:
        super().__init__(whole)
        self.whole = whole


class VideoBatch(list[str]):
    """Videos that are opened already. A full processor sees only names, which it counts."""

    def __init__(self, videos: list[Any]) -> None:
        # An Omni processor also opens the files, for their sound.
        super().__init__(str(v) if isinstance(v, (str, os.PathLike)) else "video" for v in videos)
        self.videos = videos


def _is_animation(value: Any) -> bool:
    return animations.is_animation(value) and not is_strict()


def _is_frame(value: Any) -> bool:
    return isinstance(value, Image.Image) or (is_array(value) and value.ndim <= 3)


def _videos_in(value: Any, depth: int, open_frame: Callable[[object], object]) -> list[Any]:
    """`depth` is the number of lists that `value` is nested in."""
    if is_array(value := listed(value)) and value.ndim == 4:
        if len(value) == 0:
            raise ValueError(f"a video of shape {tuple(value.shape)} has no frames")
        return [Unstacked(value)]
    if _is_animation(value):
        note_difference(animations.name_of(value), ["several frames"], "transformers")
        return [value]
    if _is_frame(value):
        return [[value]]
    if is_decoder(value):
        return [value]
    if is_locatable(value):
        # A stream may be readable only once.
        return [locate(value, download_video).content if hasattr(value, "read") else value]
    if not (isinstance(value, (list, tuple)) or is_array(value)):
        raise ValueError(f"videos holds a {type(value).__name__}; give frames, arrays or files")
    items = list(value)
    frames = sum(map(_is_frame, items))
    # Iterating over an animation gives one object again and again, which is not several videos.
    are_animations = all(map(_is_animation, items)) and len(set(map(id, items))) == len(items)
    if items and frames == len(items) and not are_animations:
        return [items]
    files = sum(map(is_locatable, items))
    if files and frames + files == len(items) and (frames or depth >= _DEPTH_OF_FRAME_FILES):
        return [FrameFiles(open_frame(item) if is_locatable(item) else item for item in items)]
    return [video for item in items for video in _videos_in(item, depth + 1, open_frame)]


def batch_videos(processor: SubProcessor, videos: object) -> list[Any]:
    """A flat batch, in which each video is a list of frames, or the file that it was given as."""

    def open_frame(source: object) -> object:
        is_theirs = isinstance(source, str) and is_replaced(processor.fetch_images)
        return processor.fetch_images(source) if is_theirs else images.opened(processor, source)

    if isinstance(videos, VideoBatch):
        return videos.videos
    if not (batch := _videos_in(videos, 0, open_frame)):
        raise ValueError("videos is an empty list; give at least one, or pass videos=None")
    return batch


def _is_channels_last_tensor(video: object) -> bool:
    whole = video.whole if isinstance(video, Unstacked) else None
    return isinstance(whole, torch.Tensor) and whole.shape[3] == 3 and whole.shape[1] > 4


def open_inputs(call: Call, inputs: object) -> list[Any]:
    videos = batch_videos(call.processor, inputs)
    if compat.VERSION < (5, 0) and any(map(_is_channels_last_tensor, videos)):
        say_once(
            "transformers 4.57 takes the rows of a channels-last video tensor for its channels. "
            "We read it as 5.x does, and so the result differs."
        )
    # Without a count or a frame rate to go by, sampling would drop most of the files.
    guided = call.kwargs.get("num_frames") or call.kwargs.get("video_metadata")
    for index, video in enumerate(
        videos if call.setting("do_sample_frames") and not guided else ()
    ):
        if isinstance(video, FrameFiles):
            raise ValueError(
                f"video {index} is {len(video)} frame files, which have no frame rate to sample "
                "by. Pass do_sample_frames=False to use them all, or give num_frames or "
                "video_metadata."
            )
    return videos


def _read_frames(index: int, video: list[Any], how: ReadSettings) -> list[Frame]:
    return [read_frame(f"video {index}, frame {i}", f, how) for i, f in enumerate(video)]


def _metadata_source(video: object, frames: list[Frame] | None) -> object:
    """What upstream would take a video's default metadata from. Of files it knows no size."""
    if frames is None:
        return [""]
    if isinstance(video, FrameFiles):
        return [""] * len(frames)
    return np.broadcast_to(np.uint8(0), (len(frames), 3, *frames[0].size))


def _check_count(count: object) -> None:
    if isinstance(count, (int, float)) and count > MAX_FRAMES:
        raise ValueError(
            f"{count:,} frames of one video are past the output's limit of {MAX_FRAMES:,}; "
            "lower num_frames or fps"
        )


def _within_limit(call: Call, sampler: Sampler) -> Sampler:
    _check_count(call.setting("num_frames"))

    def sample(**arguments: Any) -> Any:
        _check_count(len(indices := sampler(**arguments)))
        return indices

    return sample


def _chosen(index: int, frames: list[Frame], metadata: "video_utils.VideoMetadata") -> list[Frame]:
    try:
        return [frames[int(number)] for number in as_numbers(metadata.frames_indices)]
    except IndexError:
        raise IndexError(
            f"video {index} has {len(frames)} frames, and its metadata says "
            f"{metadata.total_num_frames}. If they are sampled already, pass "
            "do_sample_frames=False."
        ) from None


def sample_frames(
    call: Call, given_metadata: object, sampler: Sampler | None
) -> tuple[list[list[Frame]], Any]:
    """Each video's chosen frames, and the metadata."""
    videos, sampler = call.inputs, sampler and _within_limit(call, sampler)
    how = ReadSettings.of(call, sum(len(v) for v in videos if isinstance(v, FrameFiles)))
    whole = [_read_frames(i, v, how) if isinstance(v, list) else None for i, v in enumerate(videos)]
    stand_ins = list(map(_metadata_source, videos, whole))
    metadata, clips = list(video_utils.make_batched_metadata(stand_ins, given_metadata)), []
    for index, frames in enumerate(whole):
        if frames is None:
            frames, metadata[index] = read_video(
                call.processor.fetch_videos, videos[index], sampler, is_alone=len(videos) == 1
            )
            frames = [with_divisor(frame, call.options) for frame in frames]
        elif sampler:
            metadata[index].frames_indices = sampler(metadata=metadata[index])
            frames = _chosen(index, frames, metadata[index])
        if not frames:
            raise InvalidInput(
                f"video {index} is so short that no frame of it was sampled; pass "
                "do_sample_frames=False to use every frame"
            )
        clips.append(frames)
    return clips, metadata if any(whole) else tuple(metadata)


def _stacked(frames: list[Frame]) -> torch.Tensor:
    return torch.stack([as_tensor(plain(f.load()), f.device)[: f.channels] for f in frames])


def _as_array(call: Call, index: int, video: list[Any]) -> torch.Tensor:
    whole, how = video.whole if isinstance(video, Unstacked) else None, ReadSettings.of(call)
    is_channels_first = isinstance(whole, torch.Tensor) and whole.shape[1] == 3
    if is_channels_first and how.data_format != "channels_last" and not call.options.input_divisor:
        return torch.as_tensor(whole)
    return _stacked(_read_frames(index, video, how))


def to_upstream_input(call: Call, kwargs: Keywords, files: ExitStack) -> tuple[list[Any], Keywords]:
    """The opened videos in a form that upstream reads, and any methods to replace for them.

    Upstream takes arrays alone or paths alone. For any other batch, we decode the frames for it.
    """

    def decode(
        _: object, video_metadata: object, sample_indices_fn: Sampler | None, **__: object
    ) -> object:
        clips, metadata = sample_frames(call, video_metadata, sample_indices_fn)
        return [*map(_stacked, clips)], metadata

    videos, fetch = call.inputs, call.processor.fetch_videos
    if not any(is_left_to(fetch, video) for video in videos):
        kwargs["input_data_format"] = "channels_first"  # as we stack frames, and decoders give them
    if all(isinstance(video, list) for video in videos):
        return [_as_array(call, *numbered) for numbered in enumerate(videos)], {}
    paths = []
    for video in videos if not call.options.input_divisor else ():
        if is_left_to(fetch, video):
            paths.append(video)
        elif not isinstance(video, list) and (file := locate_video(video, download_video)):
            paths.append(files.enter_context(as_path(file)))
    return (
        (paths, {})
        if len(paths) == len(videos)
        else (videos, {"_decode_and_sample_videos": decode})
    )
