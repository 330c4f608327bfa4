"""Rescaling and normalising. For bytes, the values are upstream's own, from its run on 0..255."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from ...common.caching import frozen
from ...common.wrapping import Function, home_of, is_intact, unpatched
from ...plan.pictures import Array
from ..fused.reference import LibraryOps
from .strides import (
    OutputStrides,
    input_strides,
    is_large,
    matches,
    output_strides,
    pictures_in,
    pixels_of,
)
from .writing import Writer, counted, probe_step, steps_are_on, writer_for

Write: TypeAlias = Callable[[list[NDArray[Any]], NDArray[Any]], None]
Constants: TypeAlias = tuple[NDArray[np.float32], NDArray[np.float32]]  # means and deviations

_FEWEST_PIXELS = 200 * 200
_FEWEST_IN_PLANES = 3 * 1000 * 1000  # values in all: torch is as quick on planes that stay in cache
_VALUES_AT_ONCE = 1 << 16  # they stay in cache between the two operations
_PARAMETERS = ("images", "do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
_CALLED = ("_fuse_mean_std_and_rescale_factor", "rescale", "normalize")


def _by_rows(constants: Constants, pictures: list[NDArray[Any]], out: NDArray[Any]) -> None:
    """Upstream's inner loop covers one pixel's three channels, and this one covers a row."""
    _, height, width, _ = out.shape
    mean, deviation = (np.tile(values, width) for values in constants)
    step = max(1, _VALUES_AT_ONCE // (3 * width))
    with np.errstate(all="ignore"):
        for picture, pixels in zip(pictures, out, strict=True):
            source, rows = (
                picture.transpose(1, 2, 0).reshape(height, -1),
                pixels.reshape(height, -1),
            )
            for top in range(0, height, step):
                part = rows[top : top + step]
                part[:] = source[top : top + step]
                part -= mean
                part /= deviation


def _as_if_planes(writer: Writer, pictures: list[NDArray[Any]], out: NDArray[Any]) -> None:
    """Where all channels have one table, it does not matter which of them a byte is in."""
    shape = pictures[0].shape
    dense = [np.ascontiguousarray(p.transpose(1, 2, 0)).reshape(shape) for p in pictures]
    writer.planes(dense, out.reshape(-1, *shape))


def _for_bytes(
    theirs: Callable[[NDArray[Any]], Array], form: OutputStrides, constants: Callable[[], Constants]
) -> Write | None:
    ramp = np.tile(np.arange(256, dtype=np.uint8), (3, 1, 1))
    table = np.asarray(theirs(ramp.copy()))
    if not form.interleaved or table[0].tobytes() == table[1].tobytes() == table[2].tobytes():
        if (writer := writer_for(LibraryOps(table=table.tobytes()))) is None:
            return None
        return partial(_as_if_planes, writer) if form.interleaved else writer.planes
    write, ours = partial(_by_rows, constants()), np.empty((1, 1, 256, 3), np.float32)
    write([ramp], ours)
    return write if ours[0].transpose(2, 0, 1).tobytes() == table.tobytes() else None


def _three(values: Any) -> NDArray[np.float32]:
    return np.broadcast_to(np.array(values, np.float32), 3)


def _is_worth_it(image: Any) -> bool:
    is_few = type(image) is torch.Tensor and image.numel() < _FEWEST_IN_PLANES
    if is_few and (image.is_contiguous() or image.stride(-1) == 1):
        return False
    return is_large(image, _FEWEST_PIXELS)


def _mapped(
    original: Function,
    processor: object,
    given: dict[str, Any],
    name: str,
    constants: Callable[[], Constants],
    dtype: type = np.uint8,
) -> Array | None:
    """Upstream's result for the arguments `given`, where the one of that name holds the pixels."""
    if (pixels := pixels_of(image := given.get(name), dtype)) is None:
        return None
    is_tensor = isinstance(image, torch.Tensor)
    if (kind := input_strides(pixels)) is None or not is_intact(original):
        return None
    try:
        settings = frozen({key: value for key, value in given.items() if key != name})
    except TypeError:
        return None

    def theirs(pixels: NDArray[Any]) -> Any:
        return original(
            processor, **{**given, name: torch.from_numpy(pixels) if is_tensor else pixels}
        )

    def written(form: OutputStrides, write: Write, pixels: NDArray[Any]) -> Array:
        return form.filled(pixels.shape, partial(write, pictures_in(pixels)))

    def probe() -> tuple[OutputStrides, Write] | None:
        small = kind.miniature(dtype)
        expected = theirs(small)
        form = output_strides(expected, small)
        if not form or form.dtype != np.float32 or tuple(expected.shape) != small.shape:
            return None
        if dtype is np.uint8:
            write = _for_bytes(theirs, form, constants)
        else:
            write = partial(_by_rows, constants()) if form.interleaved else None
        if not write:
            return None
        is_right = matches("normalisation", written(form, write, small), expected)
        return (form, write) if is_right else None

    found = probe_step((original, is_tensor, dtype, kind, settings), probe)
    return counted("normalisation", written(*found, pixels)) if found else None


def _named(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Empty for a call that does not fit the names."""
    given = dict(zip(names, args, strict=False), **kwargs)
    return given if len(given) == len(args) + len(kwargs) else {}


def _keeps_shared_steps(original: Function, processor: object) -> bool:
    """A class's own `normalize` need not treat each value by itself, even one of transformers'."""
    methods = (getattr(type(processor), name, None) for name in _CALLED)
    is_own = vars(processor).keys().isdisjoint(_CALLED)
    return is_own and all(home_of(unpatched(method)) == home_of(original) for method in methods)


def rescale_and_normalize(
    original: Function, processor: object, /, *args: Any, **kwargs: Any
) -> Any:
    if not (steps_are_on() and _is_worth_it(args[0] if args else kwargs.get("images"))):
        return original(processor, *args, **kwargs)
    given = _named(_PARAMETERS, args, kwargs)

    def constants() -> Constants:
        unscale = np.float32(1 / given["rescale_factor"] if given["do_rescale"] else 1)
        return _three(given["image_mean"]) * unscale, _three(given["image_std"]) * unscale

    if _keeps_shared_steps(original, processor):
        result = _mapped(original, processor, given, "images", constants)
        if result is not None:
            return result
    return original(processor, *args, **kwargs)


def _of_arrays(
    names: tuple[str, ...],
    dtype: type,
    original: Function,
    processor: object,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not (steps_are_on() and _is_worth_it(args[0] if args else kwargs.get("image"))):
        return original(processor, *args, **kwargs)
    given = _named(names, args, kwargs)

    def constants() -> Constants:
        return _three(given["mean"]), _three(given["std"])

    result = _mapped(original, processor, given, "image", constants, dtype)
    return original(processor, *args, **kwargs) if result is None else result


# The Pillow back end takes the two steps one after the other.
rescale: Function = partial(_of_arrays, ("image", "scale"), np.uint8)
normalize: Function = partial(_of_arrays, ("image", "mean", "std"), np.float32)
