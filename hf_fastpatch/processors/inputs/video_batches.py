"""Sorts whatever a user passes as videos into a flat batch, without copying any pixels."""

import os
from collections.abc import Callable
from typing import Any

from PIL import Image

from ...plan.pictures import Array
from ...report.differences import is_strict, tell_of_difference
from ...sources.arrays import is_array
from ...sources.locations import is_locatable, locate
from ...sources.video import animations
from ...sources.video.decoder import is_decoder
from .messages import listed
from .video_files import download_video

# In chat messages, lists stand for the batch, a conversation, and then one video's frames.
_DEPTH_OF_FRAME_FILES = 2


class FrameFiles(list[Any]):
    """A video whose frames were given as files."""


class Unstacked(list[Any]):
    """The frames of one array."""

    def __init__(self, whole: Array) -> None:
        super().__init__(whole)
        self.whole = whole


class Batch(list[str]):
    """Videos that are sorted already. A full processor sees only names, which it counts."""

    def __init__(self, videos: list[Any]) -> None:
        # An Omni processor also opens the files, for their sound.
        super().__init__(str(v) if isinstance(v, (str, os.PathLike)) else "video" for v in videos)
        self.videos = videos


def _is_animation(value: Any) -> bool:
    return animations.is_animation(value) and not is_strict()


def _is_frame(value: Any) -> bool:
    return isinstance(value, Image.Image) or (is_array(value) and value.ndim <= 3)


def _sorted(value: Any, depth: int, open_frame: Callable[[Any], Any]) -> list[Any]:
    if is_array(value := listed(value)) and value.ndim == 4:
        if len(value) == 0:
            raise ValueError(f"a video of shape {tuple(value.shape)} has no frames")
        return [Unstacked(value)]
    if _is_animation(value):
        tell_of_difference(animations.name_of(value), ["several frames"], "transformers")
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
    apart = all(map(_is_animation, items)) and len(set(map(id, items))) == len(items)
    if items and frames == len(items) and not apart:
        return [items]
    files = sum(map(is_locatable, items))
    if files and frames + files == len(items) and (frames or depth >= _DEPTH_OF_FRAME_FILES):
        return [FrameFiles(open_frame(item) if is_locatable(item) else item for item in items)]
    return [video for item in items for video in _sorted(item, depth + 1, open_frame)]


def batch_videos(videos: Any, open_frame: Callable[[Any], Any]) -> list[Any]:
    """Each video as a list of frames, or as the video file that it was given as."""
    if isinstance(videos, Batch):
        return videos.videos
    if not (batch := _sorted(videos, 0, open_frame)):
        raise ValueError("videos is an empty list; give at least one, or pass videos=None")
    return batch
