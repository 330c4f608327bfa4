"""Turns whatever a user passes as a picture into a frame, under upstream's colour policy."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers.image_utils import infer_channel_dimension_format

from ..pictures import Array, Picture
from ..plan import Frame
from ..sources.arrays import array_frame
from ..sources.files import FileImage
from ..sources.images import to_eight_bits
from . import compat


@dataclass(frozen=True, slots=True)
class Reading:
    """How one call's pictures are to be read."""

    upstream: Any  # the image class whose colour policy applies
    convert_rgb: bool
    data_format: str | None
    normalizes_rgb: bool = True
    video: bool = False


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | torch.Tensor)


def is_url(value: object) -> bool:
    return isinstance(value, str) and value.startswith(("http://", "https://"))


def channels_first(name: str, array: Array, reading: Reading) -> Array:
    if array.ndim == 2:
        return array[None]
    if array.ndim != 3:
        raise ValueError(f"{name} has shape {tuple(array.shape)}; a picture has 2 or 3 dimensions")
    first, _, last = array.shape
    data_format = reading.data_format
    if first == 1 and last > 4:  # grey, whatever layout was declared for the rest of the batch
        data_format = "channels_first"
    elif data_format is None:
        sees_alpha = 4 in (first, last) and not reading.video and compat.converts_rgba_arrays()
        known = (1, 3) if {first, last} & {1, 3} and not sees_alpha else (1, 3, 4)
        if first not in known and last not in known:
            raise ValueError(
                f"{name} has shape {tuple(array.shape)}, and neither its first nor its last "
                "dimension is 1, 3 or 4 channels; reshape it, or pass input_data_format"
            )
        data_format = infer_channel_dimension_format(array, num_channels=known)
    if data_format != "channels_last":
        return array
    return array.permute(2, 0, 1) if isinstance(array, torch.Tensor) else array.transpose(2, 0, 1)


def _rgba_to_rgb(upstream: Any, pixels: Array) -> Picture:
    if compat.converts_rgba_arrays():
        return compat.upstream_rgba_to_rgb(upstream, pixels)
    if pixels.dtype not in (np.uint8, torch.uint8):
        return pixels[:3]
    on_host = pixels.cpu().numpy() if isinstance(pixels, torch.Tensor) else pixels
    return compat.to_rgb(Image.fromarray(on_host.transpose(1, 2, 0)))


def _read_array(name: str, array: Array, reading: Reading) -> Frame:
    pixels = channels_first(name, array, reading)
    # Where upstream has a result of its own for 1 or 4 channels, they are left for it to handle.
    if reading.convert_rgb and len(pixels) == 1 and reading.normalizes_rgb:
        shape = (3, *pixels.shape[1:])
        pixels = (
            pixels.expand(shape)
            if isinstance(pixels, torch.Tensor)
            else np.broadcast_to(pixels, shape)
        )
    frame = array_frame(name, pixels)
    means_rgb = reading.data_format is None or (reading.normalizes_rgb and not reading.video)
    if reading.convert_rgb and len(pixels) == 4 and means_rgb:
        frame.channels, frame.load = 3, partial(_rgba_to_rgb, reading.upstream, pixels)
    return frame


def _load_pillow(name: str, image: Image.Image) -> None:
    try:
        image.load()
    except (AssertionError, AttributeError, OSError, SyntaxError, ValueError) as error:
        where = f"{name} ({filename})" if (filename := getattr(image, "filename", "")) else name
        raise OSError(
            f"cannot read {where}: {error!r}. Its file must be complete, and still open."
        ) from error


def _read_pillow(name: str, image: Image.Image, reading: Reading) -> Frame:
    if isinstance(image, FileImage) and image.pending:
        decode = partial(image.decode, image.size)
        return Frame(f"{name} ({image.name})", image.size[::-1], decode, slow_to_load=True)
    _load_pillow(name, image)
    size = image.height, image.width
    if image.mode == "RGB" and not (reading.convert_rgb and "transparency" in image.info):
        return Frame(name, size, lambda: image)
    if reading.convert_rgb:
        return Frame(name, size, lambda: compat.to_rgb(to_eight_bits(image)), slow_to_load=True)
    return array_frame(name, np.atleast_3d(np.array(to_eight_bits(image))).transpose(2, 0, 1))


def read_frame(name: str, picture: Any, reading: Reading) -> Frame:
    if isinstance(picture, Image.Image):
        frame = _read_pillow(name, picture, reading)
    else:
        frame = _read_array(name, picture, reading)
    if 0 in frame.size:
        height, width = frame.size
        raise ValueError(
            f"{frame.name} is {height}x{width} (height x width) and has no pixels; "
            "check the crop that made it, or leave it out"
        )
    return frame


def digestible(picture: Any) -> Any:
    """The picture in a form that upstream's own code reads rightly."""
    if isinstance(picture, Image.Image):
        picture.load()
        return to_eight_bits(picture)
    if isinstance(picture, np.ndarray) and min(picture.strides, default=0) < 0:
        return picture.copy()
    return picture
