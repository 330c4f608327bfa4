"""Upstream's resize and normalisation, bound to one call's settings."""

import inspect
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from ...engines.portable import as_tensor
from ...plan.pictures import Pixels, Size, size_of
from ...plan.plans import CPU
from ...sources.arrays import as_image
from .. import compat
from ..overrides import BadSetting, ClassState

_NO_SUCH_FILTER = (KeyError, NotImplementedError, RuntimeError, TypeError, ValueError)


@dataclass(frozen=True, eq=False)
class _Steps:
    """Equal settings share one instance, through `steps_for`, so identity is the cache key."""

    state: ClassState = field(repr=False)
    instance: Any = field(repr=False)  # a bare one: these steps read no settings from it
    resample: Any
    scale: float | None
    mean: Any  # None when not normalising
    std: Any

    @cached_property
    def filter(self) -> str:
        if isinstance(self.resample, int):
            return Image.Resampling(self.resample).name.lower()
        return str(getattr(self.resample, "value", self.resample)).lower()

    def affine(self) -> NDArray[np.float32]:
        constants = np.array([[1, 0, 1]] * 3, np.float32)
        if self.mean is not None:
            unscale = 1.0 if self.scale is None else 1.0 / self.scale
            for column, values in ((1, self.mean), (2, self.std)):
                # Upstream passes through the default dtype only to fold the scale in.
                dtype = torch.float32 if self.scale is None else None
                folded = torch.as_tensor(values, dtype=dtype, device=CPU) * unscale
                constants[:, column] = folded.float().numpy()
        elif self.scale is not None:
            constants[:, 0] = self.scale
        return constants


class TorchSteps(_Steps):
    library: Literal["torch"] = "torch"

    @cached_property
    def filter(self) -> str:
        """The one that upstream applies on the CPU. Some versions answer Lanczos with bicubic."""
        if (named := super().filter) != "lanczos":
            return named
        stripes = torch.tensor([[[[64, 64, 192, 192] * 4] * 4] * 3], dtype=torch.uint8, device=CPU)
        bicubic = torch.nn.functional.interpolate(stripes, (4, 11), mode="bicubic", antialias=True)
        try:
            return "bicubic" if self.resize(stripes, (4, 11), CPU).equal(bicubic) else named
        except _NO_SUCH_FILTER:  # `check_filter` reports it, if a picture needs resizing
            return named

    def resize(self, pixels: Pixels, size: Size, device: torch.device) -> torch.Tensor:
        pixels = as_tensor(pixels, device)
        if tuple(pixels.shape[-2:]) != size:
            pixels = compat.resize_tensor(self.instance, pixels, size, self.resample)
        return pixels[..., :3, :, :]

    def normalize(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.instance.rescale_and_normalize(
            pixels, self.scale is not None, self.scale, self.mean is not None, self.mean, self.std
        )


class PillowSteps(_Steps):
    library: Literal["pillow"] = "pillow"

    def resize(self, pixels: Pixels, size: Size, device: torch.device) -> torch.Tensor:
        if size_of(pixels) != size:
            # Pillow's own, even where `enable` has put our kernel in its place.
            resize = inspect.unwrap(Image.Image.resize)
            pixels = resize(as_image(pixels), size[::-1], Image.Resampling[self.filter.upper()])
        return as_tensor(pixels, device)[:3]

    def normalize(self, pixels: torch.Tensor) -> torch.Tensor:
        values, first = pixels.numpy(), {"input_data_format": "channels_first"}
        if self.scale is not None:
            values = self.instance.rescale(values, self.scale, **first)
        if self.mean is not None:
            values = self.instance.normalize(values, self.mean, self.std, **first)
        return torch.from_numpy(values)


@lru_cache(maxsize=64)
def _shared(
    state: ClassState, types: object, resample: Any, *constants: Any
) -> TorchSteps | PillowSteps:
    if isinstance(resample, int):
        Image.Resampling(resample)  # raises for a number that is no filter's
    ops = PillowSteps if compat.uses_pillow(state.upstream) else TorchSteps
    return ops(state, compat.bare(state.upstream), resample, *constants)


def _hashable(values: Any) -> Any:
    plain = values.tolist() if isinstance(values, np.ndarray) else values
    return tuple(plain) if isinstance(plain, list) else plain


def steps_for(
    state: ClassState, resample: Any, scale: float | None = None, mean: Any = None, std: Any = None
) -> TorchSteps | PillowSteps:
    constants = scale, _hashable(mean), _hashable(std)
    # Upstream rounds equal constants differently if they are NumPy's, or by the default dtype.
    numbers = (n for c in constants for n in (c if isinstance(c, tuple) else [c]))
    return _shared(state, (torch.get_default_dtype(), *map(type, numbers)), resample, *constants)


@lru_cache(maxsize=64)
def with_filter(ops: TorchSteps | PillowSteps, resample: Any) -> TorchSteps | PillowSteps:
    return steps_for(ops.state, resample, ops.scale, ops.mean, ops.std)


@lru_cache(maxsize=64)
def result_dtype(ops: TorchSteps | PillowSteps, input_dtype: torch.dtype) -> torch.dtype:
    for name, values in (("image_mean", ops.mean), ("image_std", ops.std)):
        if np.shape(values) not in ((), (1,), (3,)):
            raise BadSetting(f"{name}={values} must be one value, or one for each of RGB")
    return ops.normalize(torch.zeros((3, 1, 1), dtype=input_dtype, device=CPU)).dtype


@lru_cache(maxsize=64)
def check_filter(ops: TorchSteps | PillowSteps) -> None:
    if ops.filter in ("bilinear", "bicubic"):
        return
    try:
        ops.resize(np.zeros((3, 2, 2), np.uint8), (3, 3), CPU)
    except _NO_SUCH_FILTER as error:
        raise BadSetting(
            f"resample={ops.filter} is not a filter that this version of {ops.library} "
            "can resize with; use resample=PIL.Image.Resampling.BICUBIC or BILINEAR"
        ) from error
