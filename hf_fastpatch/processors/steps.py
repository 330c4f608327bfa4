"""Upstream's resize and normalisation, bound to one call's settings."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from ..engines.portable.patches import as_tensor
from ..pictures import Pixels as Picture
from ..pictures import Size, size_of
from ..plan import CPU
from . import compat


@dataclass(frozen=True, eq=False)
class _Steps:
    """Equal settings share one instance, through `steps_for`, so identity is the cache key."""

    upstream: Any = field(repr=False)  # a bare instance: its steps read no settings from it
    resample: Any
    scale: float | None
    mean: Any  # None when not normalising
    std: Any

    @property
    def filter(self) -> str:
        if isinstance(self.resample, int):
            return Image.Resampling(self.resample).name.lower()
        return str(getattr(self.resample, "value", self.resample))

    def affine(self) -> NDArray[np.float32]:
        constants = np.array([[1, 0, 1]] * 3, np.float32)
        if self.mean is not None:
            unscale = 1.0 if self.scale is None else 1.0 / self.scale
            for column, values in ((1, self.mean), (2, self.std)):
                constants[:, column] = (torch.as_tensor(values, device=CPU) * unscale).numpy()
        elif self.scale is not None:
            constants[:, 0] = self.scale
        return constants


class TorchSteps(_Steps):
    library: Literal["torch"] = "torch"

    def resize(self, picture: Picture, size: Size, device: torch.device) -> torch.Tensor:
        pixels = as_tensor(picture, device)
        if tuple(pixels.shape[-2:]) != size:
            target = compat.SizeDict(height=size[0], width=size[1])
            pixels = compat.TorchBackend.resize(self.upstream, pixels, target, self.resample)
        return pixels[..., :3, :, :]

    def normalize(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.upstream.rescale_and_normalize(
            pixels, self.scale is not None, self.scale, self.mean is not None, self.mean, self.std
        )


class PillowSteps(_Steps):
    library: Literal["pillow"] = "pillow"

    def resize(self, picture: Picture, size: Size, device: torch.device) -> torch.Tensor:
        if size_of(picture) != size:
            if not isinstance(picture, Image.Image):
                picture = Image.fromarray(np.asarray(picture).transpose(1, 2, 0))
            picture = picture.resize(size[::-1], Image.Resampling[self.filter.upper()])
        return as_tensor(picture, device)[:3]

    def normalize(self, pixels: torch.Tensor) -> torch.Tensor:
        values, first = pixels.numpy(), {"input_data_format": "channels_first"}
        if self.scale is not None:
            values = self.upstream.rescale(values, self.scale, **first)
        if self.mean is not None:
            values = self.upstream.normalize(values, self.mean, self.std, **first)
        result = torch.from_numpy(values)
        return result.float() if compat.pil_output_is_always_float() else result


@lru_cache(maxsize=64)
def _shared(pillow: bool, types: object, *settings: Any) -> TorchSteps | PillowSteps:
    if pillow:
        return PillowSteps(object.__new__(compat.ImageProcessorPil), *settings)
    return TorchSteps(object.__new__(compat.ImageProcessor), *settings)


def _hashable(values: Any) -> Any:
    plain = values.tolist() if isinstance(values, np.ndarray) else values
    return tuple(plain) if isinstance(plain, list) else plain


def steps_for(
    pillow: bool, resample: Any, scale: float | None = None, mean: Any = None, std: Any = None
) -> TorchSteps | PillowSteps:
    constants = scale, _hashable(mean), _hashable(std)
    # Upstream rounds equal constants differently if they are NumPy's, or by the default dtype.
    numbers = (n for c in constants for n in (c if isinstance(c, tuple) else [c]))
    return _shared(pillow, (torch.get_default_dtype(), *map(type, numbers)), resample, *constants)


@lru_cache(maxsize=64)
def result_dtype(steps: TorchSteps | PillowSteps, input_dtype: torch.dtype) -> torch.dtype:
    for name, values in (("image_mean", steps.mean), ("image_std", steps.std)):
        if np.shape(values) not in ((), (1,), (3,)):
            raise ValueError(f"{name}={values} must be one value, or one for each of RGB")
    return steps.normalize(torch.zeros((3, 1, 1), dtype=input_dtype, device=CPU)).dtype


@lru_cache(maxsize=64)
def check_filter(steps: TorchSteps | PillowSteps) -> None:
    try:
        steps.resize(np.zeros((3, 2, 2), np.uint8), (3, 3), CPU)
    except (KeyError, NotImplementedError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"resample={steps.filter} is not a filter that this version of {steps.library} "
            "can resize with; use resample=PIL.Image.Resampling.BICUBIC or BILINEAR"
        ) from error
