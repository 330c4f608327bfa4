"""What the image and the video processors share: options, output, overrides and saving."""

import copy
from typing import Any, ClassVar

import numpy as np
import torch
from transformers.feature_extraction_utils import BatchFeature

from ..engines.threads import parallel_map
from ..ops.plans import run as execute
from ..plan import CPU
from ..sources.files import FileImage, MisjudgedSize
from . import compat
from .planning import Call, Options

INSTANCE_OPTIONS = ("output_dtype", "cpu_exact")
_OUTPUT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Upstream's methods that the fused pass stands in for.
_REPLACED_STEPS = {
    "resize",
    "rescale",
    "normalize",
    "rescale_and_normalize",
    "patchify",
    "convert_to_rgb",
    "process_image",
    "_process_image",
    "_fuse_mean_std_and_rescale_factor",
    "_prepare_images_structure",
    "_prepare_image_like_inputs",
    "_preprocess_image_like_inputs",
    "_decode_and_sample_videos",
    "_prepare_input_videos",
    "_preprocess",
}


def _checked_out(
    out: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    if isinstance(out, np.ndarray) and out.flags.writeable and out.flags.c_contiguous:
        out = torch.from_numpy(out)
    if not isinstance(out, torch.Tensor) or not out.is_contiguous() or out.requires_grad:
        raise ValueError("out= must be a contiguous, writable tensor or array without gradients")
    if (tuple(out.shape), out.dtype, out.device) != (tuple(shape), dtype, device):
        raise ValueError(
            f"out= must be {dtype} of shape {tuple(shape)} on {device}, but it is {out.dtype} of "
            f"shape {tuple(out.shape)} on {out.device}. Slice a larger buffer to the rows needed, "
            "and set output_dtype= for a 16-bit one."
        )
    return out


def _on_cpu(value: Any) -> Any:
    if isinstance(value, list):
        return [_on_cpu(item) for item in value]
    return value.cpu() if isinstance(value, torch.Tensor) else value


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, list):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value]


def settle_sizes(inputs: list[Any]) -> None:
    """Decode each file once, keeping only its true size."""
    files = [item for item in _leaves(inputs) if isinstance(item, FileImage) and item.pending]
    parallel_map(lambda file: file.settle().size, files, torch.get_num_threads())


class FastPatchMixin:
    """Goes before one of upstream's classes. It keeps no state on the instance but the options."""

    output_dtype: torch.dtype | None = None
    cpu_exact: bool | None = None

    _upstream: ClassVar[Any]
    _ours: ClassVar[type]
    _values_key: ClassVar[str]
    _grid_key: ClassVar[str]
    _type_key: ClassVar[str]
    _returns_numpy: ClassVar[bool] = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Upstream writes min_pixels and max_pixels into the caller's dict, or into the class's.
        size = kwargs.get("size") or getattr(type(self), "size", None)
        if size is not None:
            kwargs["size"] = copy.copy(size)
        super().__init__(*args, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        """Upstream's dict, so that a saved checkpoint never depends on hf_fastpatch."""
        saved: dict[str, Any] = self._upstream.to_dict(self)
        for option in INSTANCE_OPTIONS:
            saved.pop(option, None)
        if self._is_ours():
            saved[self._type_key] = compat.saved_type_name(self._upstream, self._type_key)
        return saved

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "_upstream" in vars(cls):
            cls._ours = cls

    def _is_ours(self) -> bool:
        """True of our four classes, and of their namesakes in a Hub export."""
        return type(self).__name__ == self._ours.__name__

    def _later_classes(self) -> list[type]:
        """Those that a subclass has added to ours."""
        if type(self) is self._ours:
            return []
        return [cls for cls in type(self).__mro__ if cls not in self._ours.__mro__]

    def _gather(self, inputs: Any) -> list[Any]:
        """The call's images, or its videos, as a flat list."""
        raise NotImplementedError

    def _plan(self, inputs: list[Any], options: Options, kwargs: dict[str, Any]) -> Call:
        raise NotImplementedError

    def _for_upstream(
        self, inputs: list[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The inputs and keywords in a form that upstream's own code reads rightly."""
        raise NotImplementedError

    def _take_options(self, kwargs: dict[str, Any]) -> Options:
        dtype, cpu_exact = (
            getattr(self, name) if (value := kwargs.pop(name, None)) is None else value
            for name in INSTANCE_OPTIONS
        )
        if isinstance(dtype, str):
            dtype = getattr(torch, dtype.removeprefix("torch."), dtype)
        if dtype is not None and dtype not in _OUTPUT_DTYPES:
            raise ValueError(f"output_dtype must be one of {_OUTPUT_DTYPES}, not {dtype!r}")
        resample = kwargs.get("resample", getattr(self, "resample", None))
        if isinstance(resample, int) and not 0 <= resample <= 5:
            raise ValueError(f"resample={resample} is not a filter; use a PIL.Image.Resampling")
        return Options(dtype, bool(cpu_exact))

    def _overridden_step(self) -> str | None:
        for owner in (self, *self._later_classes()):
            if overridden := vars(owner).keys() & _REPLACED_STEPS:
                return min(overridden)
        return None

    def _decide(self, inputs: list[Any], options: Options, kwargs: dict[str, Any]) -> Call:
        if step := self._overridden_step():
            return Call(reason=f"{type(self).__name__} overrides {step}")
        return self._plan(inputs, options, kwargs)

    def _run(self, inputs: Any, kwargs: dict[str, Any]) -> BatchFeature:
        out = kwargs.pop("out", None)
        options = self._take_options(kwargs)
        inputs = self._gather(inputs)
        try:
            return self._run_gathered(inputs, options, out, kwargs)
        except MisjudgedSize:
            settle_sizes(inputs)
            return self._run_gathered(inputs, options, out, kwargs)

    def _run_gathered(
        self, inputs: list[Any], options: Options, out: Any, kwargs: dict[str, Any]
    ) -> BatchFeature:
        call = self._decide(inputs, options, kwargs)
        if (plan := call.plan) is None:
            return self._run_upstream(inputs, options, out, kwargs)
        if out is not None:
            out = _checked_out(out, plan.shape, plan.output_dtype, plan.device)
        values = execute(plan, out)
        grids = torch.tensor([clip.grid(plan.layout) for clip in plan.clips])
        data = {
            self._values_key: self._as_returned(values, call.return_tensors),
            self._grid_key: self._as_returned(grids, call.return_tensors),
        }
        result = BatchFeature(data, None if call.return_tensors == "pt" else call.return_tensors)
        result.data.update(call.extras)
        return result

    def _as_returned(self, tensor: torch.Tensor, return_tensors: Any) -> Any:
        if return_tensors == "pt" or (return_tensors is None and not self._returns_numpy):
            return tensor
        if tensor.dtype == torch.bfloat16:
            raise ValueError('NumPy has no bfloat16; pass return_tensors="pt"')
        return tensor.numpy()

    def _run_upstream(
        self, inputs: list[Any], options: Options, out: Any, kwargs: dict[str, Any]
    ) -> BatchFeature:
        inputs, kwargs = self._for_upstream(inputs, kwargs)
        device = None
        if options.cpu_exact and not self._returns_numpy:
            first = _leaves(inputs)[0]
            device = kwargs.get("device", getattr(self, "device", None))
            if device is None:
                device = first.device if isinstance(first, torch.Tensor) else CPU
            inputs, kwargs = _on_cpu(inputs), {**kwargs, "device": "cpu"}
        result = self._upstream.preprocess(self, inputs, **kwargs)
        if device is None and options.output_dtype is None and out is None:
            return result
        given = result[self._values_key]
        values = torch.as_tensor(given).to(device=device, dtype=options.output_dtype)
        if out is not None:
            values = _checked_out(out, values.shape, values.dtype, values.device).copy_(values)
        as_given = "pt" if isinstance(given, torch.Tensor) else "np"
        result[self._values_key] = self._as_returned(values, as_given)
        return result
