"""Placeholders: the pictures of a dry run that has to find out where each picture ends up.

A placeholder has a picture's whole shape, but its rows and columns have a stride of 0, so it holds
one number: the mark of the operation that made it. Upstream's code slices, stacks and pads these as
it would pixels, and the marks in its result then say which picture fills each place.
"""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from ...common.wrapping import Function
from ...plan.pictures import Array, Size
from ...scope import current_scope
from ..call import Unsupported

INPUT, LAST_MARK = 1, 127  # 0 marks a place that upstream leaves empty
NORMALISED = 128  # added to a mark
_LARGE = 1 << 12  # values in a tensor of zeros, from which on it is a canvas or a mask


class Operation(NamedTuple):
    """One entry of a trace: something that upstream's code has done to a picture."""

    name: Literal["resize", "crop", "pad", "rescale", "normalize"]
    source: int  # the mark of that picture
    before: Size
    after: Size
    detail: Any = None  # a resize's filter, or the top left corner of a crop or in a pad's canvas
    colour: tuple[int, ...] = (0,)  # of a pad


def mark_of_result(position: int) -> int:
    """The mark of the picture that the trace's operation at this position makes."""
    return min(INPUT + 1 + position, LAST_MARK)


def latest_mark() -> int:
    """A picture without channels holds no mark, and is taken for the latest result."""
    return mark_of_result(len(current_scope().trace or ()) - 1)


def is_placeholder(array: object) -> bool:
    if isinstance(array, torch.Tensor):
        return array.stride()[-2:] == (0, 0)
    return isinstance(array, np.ndarray) and array.strides[-2:] == (0, 0)


def _spread(numbers: torch.Tensor, size: Size | torch.Size) -> torch.Tensor:
    return numbers.as_strided((*numbers.shape[:-2], *size), (*numbers.stride()[:-2], 0, 0))


def placeholder(shape: tuple[int, ...], mark: int, is_tensor: bool) -> Array:
    array = np.ndarray(shape, np.uint8, bytearray([mark]), 0, [0] * len(shape))
    return torch.from_numpy(array) if is_tensor else array


def mark_of(picture: Array) -> int:
    if isinstance(picture, np.ndarray):
        return int(picture.flat[0])
    return int(picture.as_strided((), ()))


def normalised(pictures: Array) -> Array:
    """The same placeholders, which may have several marks, with `NORMALISED` added."""
    shape, is_tensor = tuple(pictures.shape), isinstance(pictures, torch.Tensor)
    strides = pictures.strides if isinstance(pictures, np.ndarray) else pictures.stride()
    if not any(stride for stride, side in zip(strides, shape, strict=True) if side > 1):
        return placeholder(shape, mark_of(pictures) | NORMALISED, is_tensor)
    numbers = pictures[tuple(slice(None if stride else 1) for stride in strides)] | NORMALISED
    return (
        np.broadcast_to(numbers, shape)
        if isinstance(numbers, np.ndarray)
        else numbers.expand(shape)
    )


def traced(name: Any, picture: Array, after: Size | None = None, detail: object = None) -> Array:
    """Adds an operation to the trace, and returns a stand-in for the picture that it gives."""
    trace, is_tensor = current_scope().trace, isinstance(picture, torch.Tensor)
    assert trace is not None
    *leading, height, width = picture.shape
    has_mark, before = 0 not in leading, (height, width)
    source = mark_of(picture) if has_mark else latest_mark()
    trace.append(Operation(name, source, before, after or before, detail))
    if after in (None, before):
        return picture  # it may be a tile, which keeps the mark of its whole picture
    shape = (*leading, *(after or before))
    if has_mark:
        return placeholder(shape, latest_mark(), is_tensor)
    return (
        picture.new_empty(shape) if isinstance(picture, torch.Tensor) else np.empty(shape, np.uint8)
    )


def _join(join: Function, tensors: Any, dim: int = 0, **kwargs: object) -> Any:
    if kwargs or not (len(tensors) and all(map(is_placeholder, tensors))):
        return join(tensors, dim, **kwargs)
    sizes = {tensor.shape[-2:] for tensor in tensors}
    joined = join([tensor[..., :1, :1] for tensor in tensors], dim)
    if len(sizes) > 1 or joined.shape[-2:] != (1, 1):
        raise RuntimeError("pictures of several sizes are joined, or they are set side by side")
    return _spread(joined, *sizes)


def _zeros(zeros: Function, *shape: Any, **kwargs: Any) -> Any:
    size = kwargs.pop("size", None) or (shape[0] if len(shape) == 1 else shape)
    if isinstance(size, int) or len(size) < 2 or math.prod(size[-2:]) < _LARGE:
        return zeros(size, **kwargs)
    return _spread(zeros((*size[:-2], 1, 1), **kwargs), size[-2:])


def _zeros_like(zeros_like: Function, tensor: torch.Tensor, **kwargs: Any) -> Any:
    if not is_placeholder(tensor) or math.prod(tensor.shape[-2:]) < _LARGE:
        return zeros_like(tensor, **kwargs)
    return _spread(zeros_like(tensor[..., :1, :1], **kwargs), tensor.shape[-2:])


def _pad(pad: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if not is_placeholder(tensor):
        return pad(tensor, *args, **kwargs)
    given = {**dict(zip(("pad", "mode", "value"), args, strict=False)), **kwargs}
    left, right, top, bottom, *leading = list(given["pad"]) + [0] * (4 - len(given["pad"]))
    if given.get("mode", "constant") != "constant" or given.get("value") or min(given["pad"]) < 0:
        raise Unsupported("it pads with something other than zeros")
    size = tensor.shape[-2] + top + bottom, tensor.shape[-1] + left + right
    if size != tensor.shape[-2:] and mark_of(tensor) < NORMALISED and not any(leading):
        return traced("pad", tensor, size, (top, left))
    if top or left or (size != tensor.shape[-2:] and mark_of(tensor) < NORMALISED):
        raise Unsupported("it pads in a way of its own")
    return _spread(pad(tensor[..., :1, :1], (0, 0, 0, 0, *leading)), size)


def _assign(assign: Function, target: torch.Tensor, index: Any, value: Any) -> None:
    if not is_placeholder(target):
        return assign(target, index, value)
    if is_placeholder(value) and target[index].shape[-2:] == target.shape[-2:]:
        return assign(target[..., :1, :1], index, value[..., :1, :1])
    if isinstance(value, int) and not target.is_floating_point() and target.dtype != torch.uint8:
        return None  # a mask is filled in, which the job does later
    trace, position = current_scope().trace or [], mark_of(target) - INPUT - 1
    is_padded = 0 <= position < len(trace) and trace[position].name == "pad"
    if getattr(value, "shape", None) != (3, 1, 1) or not (
        is_padded or mark_of(target) == LAST_MARK
    ):
        raise Unsupported("it draws on a picture")
    # This is how torchvision gives a colour to the margins that it has just added.
    trace[position] = trace[position]._replace(colour=tuple(value.flatten().tolist()))
    return None


def _contiguous(contiguous: Function, tensor: torch.Tensor, **kwargs: object) -> Any:
    return tensor if is_placeholder(tensor) else contiguous(tensor, **kwargs)


_COPYING: dict[str, Function] = {
    **dict.fromkeys(("cat", "stack"), _join),
    "zeros": _zeros,
    "zeros_like": _zeros_like,
    "pad": _pad,
    "__setitem__": _assign,
    "contiguous": _contiguous,
}


class KeepingPlaceholders(torch.overrides.TorchFunctionMode):
    """Runs the torch functions that would copy a placeholder on its marks alone."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if stand_in := _COPYING.get(func.__name__):
            return stand_in(func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))
