"""A frame: a picture whose shape is known before its pixels are loaded."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

Array: TypeAlias = NDArray[Any] | torch.Tensor
# A loaded RGB Pillow image, or a (channel, row, column) array with any strides.
Picture: TypeAlias = Image.Image | Array
Size: TypeAlias = tuple[int, int]  # height, width

CPU = torch.device("cpu")


@dataclass(slots=True)
class Frame:
    name: str
    size: Size
    load: Callable[[], Picture]
    channels: int = 3
    dtype: torch.dtype = torch.uint8
    device: torch.device = CPU
    slow_to_load: bool = False
    requires_grad: bool = False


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


def to_eight_bits(image: Image.Image) -> Image.Image:
    """Keep the high byte of 16-bit grey, which Pillow's own conversion clips to white."""
    if not image.mode.startswith("I;16"):
        return image
    samples = np.asarray(image)
    grey = Image.fromarray((samples >> 8).astype(np.uint8))
    if (clear := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray((samples != clear) * np.uint8(255)))
    return grey
