"""Upstream's strides, learnt from what it makes of a miniature of the input.

They matter, since a later sum takes its order from them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from ...common.equality import identical
from ...plan.pictures import Array
from ...report.counting import note_failed_check
from ...sources.kept_memory import SMALLEST_POOLED, kept_array
from ...sources.views import tensor_view

# A miniature's sides are different primes, so a stride's factors tell which sides it spans.
_LEADING, _PICTURE = (2, 5, 7), (3, 23, 29)
RESIZED = 17, 37
SIDES = range(16, 1 << 15)


def pixels_of(value: object, dtype: type = np.uint8) -> NDArray[Any] | None:
    """A view of a plain array of that type, or of a plain tensor of bytes on the CPU."""
    if type(value) is np.ndarray:
        return value if value.dtype == dtype else None
    if type(value) is torch.Tensor and value.dtype == torch.uint8 and dtype is np.uint8:
        try:
            return tensor_view(value) if value.is_cpu and value.data_ptr() else None
        except RuntimeError:  # it has no memory of its own, as under vmap
            return None
    return None


def is_large(value: object, fewest_pixels: int) -> bool:
    """Whether it is (..., 3, rows, columns), with pictures large enough to repay our set-up."""
    shape: Sequence[int] = getattr(value, "shape", ())
    return (
        3 <= len(shape) <= 3 + len(_LEADING)
        and shape[-2] * shape[-1] >= fewest_pixels
        and shape[-3] == 3
        and shape[-2] in SIDES
        and shape[-1] in SIDES
        and 0 not in shape
    )


class InputStrides(NamedTuple):
    """The shape and the strides, in elements, of a miniature."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def miniature(self, dtype: type = np.uint8) -> NDArray[Any]:
        extent = max(side * stride for side, stride in zip(*self, strict=True))
        memory: NDArray[Any] = np.random.default_rng(0).uniform(0, 256, extent).astype(dtype)
        return as_strided(memory, self.shape, [memory.itemsize * s for s in self.strides])


def input_strides(pixels: NDArray[Any]) -> InputStrides | None:
    """It has the same order of axes in memory, and gaps in the same places. None for overlaps."""
    leading = (1 if side == 1 else p for side, p in zip(pixels.shape[:-3], _LEADING, strict=False))
    shape, strides = (*leading, *_PICTURE), [0] * pixels.ndim
    extent, small_extent = pixels.itemsize, 1
    for stride, side, axis in sorted(zip(pixels.strides, pixels.shape, range(6), strict=False)):
        if stride < extent:
            return None
        strides[axis] = small_extent + (stride > extent)
        extent, small_extent = stride * side, strides[axis] * shape[axis]
    return InputStrides(shape, tuple(strides))


def _strides(array: Array) -> tuple[int, ...]:
    if isinstance(array, np.ndarray):
        return tuple(stride // array.itemsize for stride in array.strides)
    return array.stride()


def _values(array: Array) -> NDArray[Any]:
    return array if isinstance(array, np.ndarray) else array.numpy()


def new_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    if math.prod(shape) * dtype.itemsize >= SMALLEST_POOLED:
        return kept_array(shape, dtype.str)
    return np.empty(shape, dtype)


class OutputStrides(NamedTuple):
    """How upstream lays out a result, of any size."""

    spans: tuple[tuple[int, ...], ...]  # for each axis, those whose sides multiply to its stride
    interleaved: bool  # channels are innermost, and otherwise planes
    dtype: np.dtype[Any]
    is_tensor: bool

    def filled(self, shape: Sequence[int], write: Callable[[NDArray[Any]], object]) -> Array:
        """`write` is given (picture, 3, row, column), or (picture, row, column, 3)."""
        memory, size = new_array((math.prod(shape),), self.dtype), shape[-2:]
        write(memory.reshape((-1, *size, 3) if self.interleaved else (-1, 3, *size)))
        strides = [math.prod([shape[axis] for axis in span]) for span in self.spans]
        array = np.ndarray(shape, self.dtype, memory, 0, [s * memory.itemsize for s in strides])
        return torch.from_numpy(array) if self.is_tensor else array


def output_strides(result: Array, source: object = None) -> OutputStrides | None:
    """None unless it is dense, one picture after another, and shares no memory with `source`."""
    if type(result) not in (np.ndarray, torch.Tensor):
        return None
    values, strides = _values(result), _strides(result)
    if values.dtype not in (np.uint8, np.float32) or not values.flags.writeable:
        return None
    if isinstance(source, np.ndarray) and np.may_share_memory(values, source):
        return None
    interleaved = np.moveaxis(values, -3, -1).flags.c_contiguous
    sides = list(enumerate(values.shape))
    spans = tuple(tuple(axis for axis, side in sides if s % side == 0) for s in strides)
    products = tuple(math.prod(values.shape[axis] for axis in span) for span in spans)
    if products != strides or not (interleaved or values.flags.c_contiguous):
        return None
    return OutputStrides(spans, interleaved, values.dtype, isinstance(result, torch.Tensor))


def matches(step: str, actual: Array, expected: Array) -> bool:
    """A step's self-check, on a miniature."""
    if not (is_same := identical(actual, expected) and _strides(actual) == _strides(expected)):
        note_failed_check(f"our {step} failed its self-check, so transformers' own runs.")
    return is_same


def pictures_in(pixels: NDArray[Any]) -> list[NDArray[Any]]:
    if pixels.ndim == 3:
        return [pixels]
    return [picture for part in pixels for picture in pictures_in(part)]
