"""Reads the frames of animations, such as GIFs, with Pillow."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeGuard

from PIL import Image

from ...plan.pictures import Picture
from ..images.modes import on_white
from ..locations import Location, locate

# Other formats use several frames for pages, or for a photo's preview.
_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
_UNSTATED_MILLISECONDS = 100  # as FFmpeg and browsers show a frame that has no time


def is_animation(value: Any) -> TypeGuard[Image.Image]:
    animated = isinstance(value, Image.Image) and getattr(value, "is_animated", False)
    return animated and value.format in _FORMATS


def name_of(animation: Image.Image) -> str:
    return os.fsdecode(getattr(animation, "filename", "")) or "an opened animation"


def file_of(animation: Image.Image) -> Location | None:
    """Its file, if known. Pillow keeps a GIF or a PNG open, but only the name of any other."""
    with suppress(AttributeError, OSError, ValueError):
        return Location(name_of(animation), locate(animation._fp, str.encode).content)  # type: ignore[attr-defined]
    path = os.fsdecode(getattr(animation, "filename", ""))
    return Location(path, os.path.abspath(path)) if os.path.isfile(path) else None


def open_animation(file: Location) -> Image.Image | None:
    with suppress(Exception):  # Pillow's plugins raise many types
        content = file.content
        source = io.BytesIO(content) if isinstance(content, bytes) else content
        if is_animation(image := Image.open(source, formats=_FORMATS)):
            return image
    return None


def _seek_each(animation: Image.Image, indices: Iterable[int]) -> Iterator[Image.Image]:
    position = animation.tell()
    try:
        for index in indices:
            animation.seek(index)
            animation.load()
            yield animation
    finally:
        animation.seek(position)


def seconds_of_each_frame(animation: Image.Image) -> list[float]:
    frames = _seek_each(animation, range(animation.n_frames))  # type: ignore[attr-defined]
    return [(frame.info.get("duration") or _UNSTATED_MILLISECONDS) / 1000 for frame in frames]


def pictures_of(animation: Image.Image, indices: list[int]) -> Iterator[Picture]:
    return (on_white(frame.copy()) for frame in _seek_each(animation, indices))
