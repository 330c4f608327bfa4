"""Lets upstream batch and sample videos without copying their pixels.

Upstream stacks frames as it batches them, and gathers them as it samples. So it is handed tiny
videos whose only pixel is each frame's number, and the real frames are looked up afterwards.
"""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from transformers.video_utils import make_batched_videos

from .inputs import is_array


def numbered(first: int, count: int) -> NDArray[np.int64]:
    return np.arange(first, first + count).reshape(count, 1, 1, 1).repeat(2, axis=3)


def look_up(numbers: NDArray[np.int64], frames: Sequence[Any]) -> list[Any]:
    return [frames[number] for number in numbers[:, 0, 0, 0].tolist()]


def batch_videos(videos: Any) -> list[Any]:
    """Each video as a list of frames or of frame paths, or as a video file's name."""
    frames: list[Any] = []

    def stand_in(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, list | tuple) or (is_array(value) and value.ndim == 5):
            if len(value) == 0:
                raise ValueError("videos holds an empty list; give every video at least one frame")
            return [stand_in(item) for item in value]
        if is_array(value) and value.ndim == 4:
            if len(value) == 0:
                raise ValueError(f"a video of shape {tuple(value.shape)} has no frames")
            frames.extend(value)
            return numbered(len(frames) - len(value), len(value))
        if is_array(value) or isinstance(value, Image.Image):
            frames.append(value)
            return numbered(len(frames) - 1, 1)[0]
        if not isinstance(value, str):
            raise ValueError(f"videos holds a {type(value).__name__}; give frames, arrays or paths")
        return value

    def real(value: Any) -> Any:
        if isinstance(value, str):
            return value
        return (
            frames[value.flat[0]] if is_array(value) and value.ndim == 3 else list(map(real, value))
        )

    return real(make_batched_videos(stand_in(videos)))
