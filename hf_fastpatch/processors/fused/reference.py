"""The reference resize and normalisation, which every engine has to reproduce to the bit."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torchvision.transforms.v2 import InterpolationMode, functional

from ...common.wrapping import new_without_init
from ...engines.portable import as_tensor
from ...plan.pictures import Pixels, Size, size_of
from ...plan.plans import CPU
from ...scope import upstream_only
from ...sources.arrays import as_image
from .. import compat
from ..call import InvalidSetting
from ..class_state import ClassState

_NO_SUCH_FILTER = (KeyError, NotImplementedError, RuntimeError, TypeError, ValueError)


@dataclass(frozen=True)
class LibraryOps:
    """A resize by torchvision or Pillow, and an optional table of each channel's values."""

    library: Literal["torch", "pillow"] = "torch"
    filter: str = "bicubic"
    table: bytes | None = None  # 3 x 256 values of float32

    def _resize_tensor(self, pixels: torch.Tensor, size: Size) -> torch.Tensor:
        return functional.resize(pixels, size, InterpolationMode(self.filter))

    def resize(self, pixels: Pixels, size: Size, device: torch.device) -> torch.Tensor:
        if tuple(getattr(pixels, "shape", ())[-2:] or size_of(pixels)) != size:
            if self.library == "torch":
                pixels = self._resize_tensor(as_tensor(pixels, device), size)
            else:
                image, filter = as_image(pixels), Image.Resampling[self.filter.upper()]
                pixels = upstream_only(lambda: image.resize(size[::-1], filter))
        return as_tensor(pixels, device)[..., :3, :, :]

    def normalize(self, pixels: torch.Tensor) -> torch.Tensor:
        if self.table is None:
            return pixels
        table = np.frombuffer(self.table, np.float32).reshape(3, 256)
        return torch.from_numpy(table[np.arange(3)[:, None, None], pixels.numpy()])

    def affine(self) -> NDArray[np.float32]:
        raise NotImplementedError("a table serves only bytes")


@dataclass(frozen=True, eq=False)
class ProcessorOps(LibraryOps):
    """A processor's own methods, with one call's settings. `ops_for` makes them."""

    state: Any = field(default=None, repr=False)
    instance: Any = field(default=None, repr=False)  # has no settings, as these methods read none
    resample: Any = None
    scale: float | None = None  # None when not rescaling
    mean: Any = None  # None when not normalising
    std: Any = None

    # Equal settings share one instance, so the engines' caches can go by identity.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def _resize_tensor(self, pixels: torch.Tensor, size: Size) -> torch.Tensor:
        return compat.resize_tensor(self.instance, pixels, size, self.resample)

    def normalize(self, pixels: torch.Tensor) -> torch.Tensor:
        rescales, normalises = self.scale is not None, self.mean is not None
        if self.library == "torch":
            settings = rescales, self.scale, normalises, self.mean, self.std
            return self.instance.rescale_and_normalize(pixels, *settings)
        values, layout = pixels.numpy(), {"input_data_format": "channels_first"}
        if rescales:
            values = self.instance.rescale(values, self.scale, **layout)
        if normalises:
            values = self.instance.normalize(values, self.mean, self.std, **layout)
        return torch.from_numpy(values)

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


def _resizes_bicubically(instance: object, resample: object) -> bool:
    """Some versions answer a request for Lanczos with bicubic."""
    stripes = torch.tensor([[[[64, 64, 192, 192] * 4] * 4] * 3], dtype=torch.uint8, device=CPU)
    bicubic = torch.nn.functional.interpolate(stripes, (4, 11), mode="bicubic", antialias=True)
    try:
        return compat.resize_tensor(instance, stripes, (4, 11), resample).equal(bicubic)
    except _NO_SUCH_FILTER:  # `check_filter` reports it, if a picture needs resizing
        return False


@lru_cache(maxsize=64)
def _shared_ops(state: ClassState, types: object, resample: Any, *constants: Any) -> ProcessorOps:
    instance, is_pillows = new_without_init(state.upstream), compat.uses_pillow(state.upstream)
    named = Image.Resampling(resample).name if isinstance(resample, int) else resample
    filter = str(getattr(named, "value", named)).lower()
    if filter == "lanczos" and not is_pillows and _resizes_bicubically(instance, resample):
        filter = "bicubic"
    library: Any = "pillow" if is_pillows else "torch"
    return ProcessorOps(library, filter, None, state, instance, resample, *constants)


def _hashable(values: Any) -> Any:
    plain = values.tolist() if isinstance(values, np.ndarray) else values
    return tuple(plain) if isinstance(plain, list) else plain


def ops_for(
    state: ClassState, resample: Any, scale: float | None = None, mean: Any = None, std: Any = None
) -> ProcessorOps:
    constants = scale, _hashable(mean), _hashable(std)
    # Upstream rounds equal constants differently if they are NumPy's, or by the default dtype.
    numbers = (n for c in constants for n in (c if isinstance(c, tuple) else [c]))
    return _shared_ops(
        state, (torch.get_default_dtype(), *map(type, numbers)), resample, *constants
    )


@lru_cache(maxsize=64)
def with_filter_and_scale(ops: ProcessorOps, resample: object, scale: float | None) -> ProcessorOps:
    return ops_for(ops.state, resample, scale, ops.mean, ops.std)


@lru_cache(maxsize=64)
def result_dtype(ops: ProcessorOps, input_dtype: torch.dtype) -> torch.dtype:
    for name, values in (("image_mean", ops.mean), ("image_std", ops.std)):
        if np.shape(values) not in ((), (1,), (3,)):
            raise InvalidSetting(f"{name}={values} must be one value, or one for each of RGB")
    return ops.normalize(torch.zeros((3, 1, 1), dtype=input_dtype, device=CPU)).dtype


@lru_cache(maxsize=64)
def check_filter(ops: ProcessorOps) -> None:
    if ops.filter in ("bilinear", "bicubic"):
        return
    try:
        ops.resize(np.zeros((3, 2, 2), np.uint8), (3, 3), CPU)
    except _NO_SUCH_FILTER as error:
        raise InvalidSetting(
            f"resample={ops.filter} is not a filter that this version of {ops.library} "
            "can resize with; use resample=PIL.Image.Resampling.BICUBIC or BILINEAR"
        ) from error
