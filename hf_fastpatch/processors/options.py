"""The call options that upstream does not have."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ..common.comparing import INSTANCE_OPTIONS as INSTANCE_OPTIONS
from ..common.wrapping import Function
from ..plan.pictures import Array
from ..scope import current_scope
from ..sources.pillow_memory import blocks_of
from .families import LOCAL_VALUES_KEY

_OUTPUT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Options(NamedTuple):
    output_dtype: torch.dtype | None = None
    cpu_exact: bool = False
    input_divisor: float | None = None
    out: Array | None = None


def take_options(processor: object, kwargs: dict[str, Any]) -> Options:
    """Our options, from the call or else from the processor. They are removed from `kwargs`."""
    dtype, cpu_exact, divisor = [
        getattr(processor, name, None) if (value := kwargs.pop(name, None)) is None else value
        for name in INSTANCE_OPTIONS
    ]
    if isinstance(dtype, str):
        dtype = getattr(torch, dtype.removeprefix("torch."), dtype)
    if dtype is not None and dtype not in _OUTPUT_DTYPES:
        raise ValueError(f"output_dtype must be one of {_OUTPUT_DTYPES}, not {dtype!r}")
    if divisor is not None and not (isinstance(divisor, (int, float)) and 1 <= divisor < 2**24):
        raise ValueError(f"input_divisor must be a number from 1 up, such as 255, not {divisor!r}")
    is_unscaled = kwargs.get("do_rescale") is False and kwargs.get("do_normalize") is False
    if dtype and is_unscaled and not torch.compiler.is_compiling() and current_scope().keeps_uint8:
        dtype = None
    return Options(dtype, bool(cpu_exact), divisor, kwargs.pop("out", None))


def to_dict(original: Function, processor: object, /) -> dict[str, Any]:
    """The wrapper of `to_dict`. Our options are never saved, as upstream could not load them."""
    saved = {k: v for k, v in original(processor).items() if k not in INSTANCE_OPTIONS}
    # An export that was loaded without trust names remote code, which is not saved with it.
    if "auto_map" in saved:
        entries = saved["auto_map"].items()
        saved["auto_map"] = {
            k: v for k, v in entries if not str(v).startswith("fastpatch.FastPatch")
        }
        if entries and not saved["auto_map"]:
            del saved["auto_map"]
    return saved


def divided(inputs: object, options: Options) -> object:
    """Inputs that we have not read, divided as `input_divisor` asks."""
    if not (divisor := options.input_divisor):
        return inputs
    if isinstance(inputs, (list, tuple)):
        return [divided(item, options) for item in inputs]
    if not isinstance(inputs, torch.Tensor):
        raise ValueError(
            "under torch.compile, and where a class reads its own inputs, input_divisor takes only "
            "tensors"
        )
    if inputs.dtype != torch.uint8:
        return inputs
    # A GPU multiplies by the reciprocal of a plain number, where the CPU divides.
    return inputs.float() / (
        inputs.new_tensor(divisor, dtype=torch.float32) if options.cpu_exact else divisor
    )


def leaves(value: object) -> list[Any]:
    """The items of nested lists, in one flat list."""
    if isinstance(value, (list, tuple)):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def checked_out(
    out: object, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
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


def _addresses(value: object) -> range:
    """From the lowest byte that it occupies to the highest."""
    if isinstance(value, Image.Image) and value.readonly and value.mode in ("RGB", "RGBA", "RGBX"):
        value = next(iter(blocks_of(value) or ()), None)  # it may have been made from an array
    if isinstance(value, torch.Tensor) and not value.is_meta:
        first, strides = value.data_ptr(), [step * value.itemsize for step in value.stride()]
    elif isinstance(value, np.ndarray):
        first, strides = value.ctypes.data, list(value.strides)
    else:
        return range(0)
    reaches = [(side - 1) * stride for side, stride in zip(value.shape, strides, strict=True)]
    low, high = (sum(bound(reach, 0) for reach in reaches) for bound in (min, max))
    return range(first + low, first + high + value.itemsize)


def refuse_overlap(out: Array, pictures: Iterable[object]) -> None:
    written = _addresses(out)
    for read in map(_addresses, pictures):
        if read.start < written.stop and written.start < read.stop:
            raise ValueError(
                "out= shares memory with the input, which would be overwritten before it is read; "
                "give it a buffer of its own"
            )


def as_returned(values: torch.Tensor, as_array: bool) -> Array:
    if not as_array:
        return values
    if values.dtype == torch.bfloat16:
        raise ValueError('NumPy has no bfloat16; pass return_tensors="pt"')
    return values.numpy()


def with_own_storage(piece: torch.Tensor) -> torch.Tensor:
    """The same memory in a storage of its own, so that its pickle does not hold the whole batch."""
    is_whole = piece.nbytes >= piece.untyped_storage().nbytes()
    return piece.detach() if is_whole else torch.from_dlpack(piece)


def _converted(options: Options, values: Any, device: Any = None) -> Any:
    as_list = isinstance(values, list)
    if as_list and options.out is None:  # its pictures may differ in size
        return [_converted(options, item, device) for item in values]
    as_array = isinstance(values[0] if as_list else values, np.ndarray)
    tensor = torch.stack([*map(torch.as_tensor, values)]) if as_list else torch.as_tensor(values)
    tensor = tensor.to(device=device, dtype=options.output_dtype)
    if options.out is not None:
        tensor = checked_out(options.out, tensor.shape, tensor.dtype, tensor.device).copy_(tensor)
    returned = as_returned(tensor, as_array)
    return list(returned) if as_list else returned


def apply_options(options: Options, result: Any, device: torch.device | str | None = None) -> Any:
    """A result of upstream's own code, with its pixel values as the options ask for them."""
    if device is not None or options.output_dtype is not None or options.out is not None:
        # `out` can take only one tensor, so DeepSeek-OCR's tiles are converted by themselves.
        if LOCAL_VALUES_KEY in result:
            tiles = result[LOCAL_VALUES_KEY]
            result[LOCAL_VALUES_KEY] = _converted(options._replace(out=None), tiles, device)
        for key in ("pixel_values", "pixel_values_videos"):
            if key in result:
                result[key] = _converted(options, result[key], device)
    return result
