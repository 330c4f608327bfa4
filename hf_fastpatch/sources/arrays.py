"""Makes frames of arrays and tensors, and converts any picture to plain pixels."""

from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..plan.pictures import Array, Picture, Pixels, Stored
from ..plan.plans import Frame
from .views import view_of

_BLENDED_AT_ONCE = 1 << 18  # pixels


def is_array(value: object) -> bool:
    return isinstance(value, (np.ndarray, torch.Tensor))


@cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def array_frame(name: str, array: Array) -> Frame:
    channels, height, width = array.shape
    frame = Frame(name, (height, width), lambda: array, channels)
    if isinstance(array, torch.Tensor):
        frame.dtype, frame.device = array.dtype, array.device
        frame.requires_grad = array.requires_grad and torch.is_grad_enabled()
    else:
        try:
            frame.dtype = _torch_dtype(array.dtype)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{name} holds {array.dtype} values; convert it to uint8 or float32"
            ) from error
    return frame


def _upright_and_opaque(picture: Stored) -> Pixels:
    if picture.orientation == 1 and picture.blend is None:
        pixels = picture.pixels
        if isinstance(pixels, Image.Image):
            return pixels if pixels.mode == "RGB" else pixels.convert("RGB")
        return (
            pixels[:3] if len(pixels) == 4 and not (picture.divisor or picture.factor) else pixels
        )
    parts, side_by_side, blend = view_of(picture)
    joined = np.concatenate([part.transpose(1, 2, 0) for part in parts], int(side_by_side))
    if blend is not None:
        for rows in np.array_split(joined, 1 + joined[..., 0].size // _BLENDED_AT_ONCE):
            rows[..., :3] = blend[rows[..., 3:], rows[..., :3]]
    return joined[..., :3].transpose(2, 0, 1)


def plain(picture: Picture) -> Pixels:
    """Turn, blend and scale a `Stored` picture. The native engine does that in its kernel."""
    if not isinstance(picture, Stored):
        return picture
    pixels = _upright_and_opaque(picture)
    if not (picture.divisor or picture.factor):
        return pixels
    if isinstance(pixels, torch.Tensor):
        if picture.factor:
            return pixels.float() * picture.factor
        if picture.cpu_exact:  # CUDA would multiply by a Python number's reciprocal
            return pixels.float() / pixels.new_full((), picture.divisor, dtype=torch.float32)
        return pixels.float() / picture.divisor
    if isinstance(pixels, Image.Image):
        pixels = np.asarray(pixels).transpose(2, 0, 1)
    if picture.factor:
        return pixels.astype(np.float32) * np.float32(picture.factor)
    return pixels.astype(np.float32) / np.float32(picture.divisor)


def as_image(picture: Picture) -> Image.Image:
    pixels = plain(picture)
    if isinstance(pixels, Image.Image):
        return pixels
    return Image.fromarray(view_of(pixels).parts[0].transpose(1, 2, 0))
