"""The dry run: upstream's own code, on blank pictures that have no channels and so no values.

It costs next to nothing. Its result gives the output's shape and every other output, and its trace
gives the sizes, so that we need not restate upstream's rules. A class that cuts tiles gets
placeholders instead, which also show where each tile goes.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache, partial, partialmethod
from itertools import filterfalse
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torchvision.transforms.v2.functional import center_crop

from ...common.wrapping import Function, Overlay, copy_of, rebound, unpatched
from ...plan.pictures import Array, Size
from ...plan.plans import CPU
from ...scope import run_in_scope
from .. import compat
from ..call import Call, Keywords, SubProcessor, Unsupported
from ..class_state import ClassState
from ..families import is_of_a_model
from .placeholders import (
    INPUT,
    KeepingPlaceholders,
    Operation,
    latest_mark,
    normalised,
    placeholder,
    traced,
)
from .settings import Settings

_LOADING = ("fetch_images", "process_image", "_process_image", "convert_to_rgb")


def blank(
    call: Call, settings: Settings, size: Size, *leading: int, device: torch.device = CPU
) -> Array:
    is_tensor = settings.ops.library == "torch"
    if call.state.family.tiled:
        return placeholder((*leading, 3, *size), INPUT, is_tensor)
    if not is_tensor:
        return np.empty((*leading, 0, *size), np.uint8)
    return torch.empty((*leading, 0, *size), dtype=torch.uint8, device=device)


def plain_args(call: Call, count: int) -> tuple[object, ...]:
    """The positional arguments that the class passes on for `count` images and nothing else."""
    if call.state.family.positional == "counts":
        return ([1] * count,) * len(call.args)
    return (None,) * len(call.args)


def _resize(image: Array, size: Any, resample: object = None, **kwargs: object) -> Array:
    if not kwargs.get("antialias", True) or kwargs.get("reducing_gap"):
        raise Unsupported("it resizes without full antialiasing")
    height, width = (size.height, size.width) if hasattr(size, "height") else size
    filter = kwargs.get("interpolation", resample)
    return traced("resize", image, (int(height), int(width)), filter)


def _crop(crop: Function, /, image: Array, *args: object, **kwargs: object) -> Array:
    """Upstream crops memory that is never touched, and the view's address gives the corner."""
    plane = np.empty((1, *image.shape[-2:]), np.uint8)
    is_tensor = isinstance(image, torch.Tensor)
    kept = crop(torch.from_numpy(plane) if is_tensor else plane, *args, **kwargs)
    offset = (kept.data_ptr() if is_tensor else kept.ctypes.data) - plane.ctypes.data
    if not 0 <= offset < plane.size or 0 in kept.shape:
        raise Unsupported("the crop is larger than the picture")
    if kept.shape == plane.shape:
        return image
    return traced("crop", image, tuple(kept.shape[1:]), divmod(offset, plane.shape[2]))


def _crop_method(self: SubProcessor, crop: Function, /, *args: Any, **kwargs: Any) -> Array:
    return _crop(partial(crop, self), *args, **kwargs)


def _scale(name: str, /, *args: Array, **kwargs: Any) -> Array:
    image = args[0] if args else kwargs["image" if "image" in kwargs else "images"]
    image = traced(name, image)
    return normalised(image) if image.shape[-3] else image


def _with_channels(
    self: SubProcessor, resize: Function, /, image: Array, *args: object, **kwargs: object
) -> Array:
    """A model's own `resize` may look for the channels, so it gets three that take no memory."""
    shape, is_tensor = (*image.shape[:-3], 3, *image.shape[-2:]), isinstance(image, torch.Tensor)
    resized = resize(self, placeholder(shape, latest_mark(), is_tensor), *args, **kwargs)
    return resized[..., :0, :, :] if is_tensor else np.empty(resized[..., :0, :, :].shape, np.uint8)


class _PaddingWithoutValues(torch.overrides.TorchFunctionMode):
    """Older releases of torch refuse to pad a tensor that has a dimension of 0."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.nn.functional.pad or args[0].numel():
            return func(*args, **(kwargs or {}))
        shape = list(args[0].shape)
        for index, amount in enumerate(args[1]):
            shape[-1 - index // 2] += amount
        return args[0].new_empty(shape)


try:
    torch.nn.functional.pad(torch.empty((1, 0), device="cpu"), (0, 0, 0, 1))
    _padding_blanks: Callable[[], Any] = nullcontext
except RuntimeError:
    _padding_blanks = _PaddingWithoutValues


def _stand_ins_for(owner: type) -> Keywords:
    """Our tracing functions, under the names by which the class's module knows the real ones."""
    module = vars(sys.modules[owner.__module__])
    functions = {"resize": _resize, "center_crop": partial(_crop, center_crop)}
    overlays = {name: Overlay(module[name], **functions) for name in module.keys() & {"tvF", "F"}}
    return {"resize": _resize, "np_resize": _resize, **overlays}


@lru_cache(maxsize=64)
def _tracing_class(cls: type, state: ClassState) -> type:
    """A subclass in which the model's own methods run, over basic operations that only trace."""
    upstream, backend = state.upstream, compat.backend_of(state.upstream)
    basics: Keywords = {"resize": lambda _, *args, **kwargs: _resize(*args, **kwargs)}
    if state.family.planar:  # the back end's `resize` works out the size
        basics["resize"] = rebound(unpatched(backend.resize), **_stand_ins_for(backend))
        basics["center_crop"] = partialmethod(_crop_method, backend.center_crop)
    base = type("TracingBase", (next(filterfalse(is_of_a_model, upstream.__mro__)),), basics)

    stand_ins = {**_stand_ins_for(upstream), backend.__name__: base}
    methods: Keywords = {
        name: rebound(method, **stand_ins)
        for name in vars(upstream)
        if isinstance(method := unpatched(vars(upstream)[name]), FunctionType)
        and stand_ins.keys() & method.__code__.co_names
    }
    methods |= dict.fromkeys(_LOADING, lambda _, image, *args, **kwargs: image)
    for name in ("rescale", "normalize", "rescale_and_normalize"):
        methods[name] = staticmethod(partial(_scale, name.rpartition("_")[2]))
    tracing: Any = type(cls.__name__, (cls, base), methods)
    if state.family.planar and not state.family.tiled and tracing.resize is not basics["resize"]:
        tracing.resize = partialmethod(_with_channels, tracing.resize)
    return tracing


def dry_run(
    call: Call, settings: Settings, blanks: list[Any], args: tuple[object, ...] = ()
) -> tuple[Any, list[Operation]]:
    """Upstream's result for the blanks, in which the pixel values are empty, and the trace."""
    state, arguments, trace = call.state, settings.arguments, list[Operation]()
    copy = copy_of(call.processor, _tracing_class(type(call.processor), state))
    if not state.family.planar:  # rescaling is on because that is where the canvas is seen
        arguments = {
            **arguments,
            "do_rescale": True,
            "do_convert_rgb": False,
            "return_tensors": None,
        }
    if state.family.tiled and "disable_grouping" in arguments:  # which changes no result
        arguments = {**arguments, "disable_grouping": True}
    if compat.goes_image_by_image(state.upstream):
        run = partial(compat.preprocess_one, copy, blanks[0], arguments)
    elif state.family.planar and not state.family.is_video:
        run = partial(copy._preprocess_image_like_inputs, blanks, *args, **arguments)
    else:
        run = partial(copy._preprocess, blanks, **arguments)
    with KeepingPlaceholders() if state.family.tiled else _padding_blanks():
        return run_in_scope(run, bypass=True, steps=None, trace=trace), trace
