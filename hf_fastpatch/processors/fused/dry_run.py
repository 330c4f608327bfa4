"""Upstream's `_preprocess` on a picture with no channels, and so with no values.

It costs next to nothing, and gives the sizes, the output's shape and every other output, so that we
need not restate upstream's rules.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import filterfalse
from types import FunctionType
from typing import Any

import numpy as np
import torch

from ...common.wrapping import Overlay, rebound, unpatched
from ...plan.pictures import Size
from .. import compat
from ..call import Keywords, SubProcessor
from ..families import is_of_a_model
from ..overrides import ClassState


@dataclass(slots=True)
class DryRun:
    resized: Size
    canvas: Size | None = None
    resample: Any = None  # None if nothing was resized
    result: Any = None  # upstream's BatchFeature, whose values have a dimension of 0


_dry_run: ContextVar[DryRun] = ContextVar("dry_run")


def _note_resize(image: Any, size: Any, resample: Any = None, **kwargs: Any) -> Any:
    run = _dry_run.get()
    resized = (size.height, size.width) if hasattr(size, "height") else size
    run.resized, run.resample = (
        (int(resized[0]), int(resized[1])),
        kwargs.get("interpolation", resample),
    )
    shape = (*image.shape[:-2], *run.resized)
    return image.new_empty(shape) if isinstance(image, torch.Tensor) else np.empty(shape, np.uint8)


def _resize_method(self: Any, image: Any, size: Any, *args: Any, **kwargs: Any) -> Any:
    return _note_resize(image, size, *args, **kwargs)


def _note_canvas(self: Any, *args: Any, **kwargs: Any) -> Any:
    image: Any = args[0] if args else kwargs.get("image", kwargs.get("images"))
    _dry_run.get().canvas = image.shape[-2], image.shape[-1]
    return image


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
    padding_blanks: Callable[[], Any] = nullcontext
except RuntimeError:
    padding_blanks = _PaddingWithoutValues


def stand_ins_for(owner: type, functions: Keywords) -> Keywords:
    """For torchvision's functions and the resize of arrays, as a class's module names them."""
    module = vars(sys.modules[owner.__module__])
    overlays = {name: Overlay(module[name], **functions) for name in module.keys() & {"tvF", "F"}}
    return {**dict.fromkeys(("resize", "np_resize"), functions["resize"]), **overlays}


def runner_class(
    cls: type, upstream: type, functions: Keywords, beneath: Keywords, above: Keywords
) -> type:
    """A subclass, with methods that go under the model's own and methods that replace them."""
    base = type("DryBase", (next(filterfalse(is_of_a_model, upstream.__mro__)),), beneath)
    stand_ins = {**stand_ins_for(upstream, functions), compat.backend_of(upstream).__name__: base}
    methods = {
        name: rebound(method, **stand_ins)
        for name in vars(upstream)
        if isinstance(method := unpatched(vars(upstream)[name]), FunctionType)
        and stand_ins.keys() & method.__code__.co_names
    }
    return type(cls.__name__, (cls, base), {**methods, **above})


def _dry_runner(cls: type, upstream: type) -> type:
    scaling = dict.fromkeys(("rescale", "normalize", "rescale_and_normalize"), _note_canvas)
    return runner_class(
        cls, upstream, {"resize": _note_resize}, {"resize": _resize_method}, scaling
    )


def dry_run(
    processor: SubProcessor,
    state: ClassState,
    arguments: Keywords,
    shape: tuple[int, ...],
    device: torch.device,
) -> DryRun:
    """`shape` is (0, height, width); for a video, the number of frames comes first."""
    state.dry_runner = state.dry_runner or _dry_runner(type(processor), state.upstream)
    runner = compat.copy_of(state.dry_runner, **vars(processor))
    # Rescaling is on because that step is where the canvas is seen.
    arguments = {**arguments, "do_rescale": True, "do_convert_rgb": False}
    token = _dry_run.set(run := DryRun((shape[-2], shape[-1])))
    try:
        if compat.goes_image_by_image(state.upstream):
            run.result = compat.preprocess_one(runner, np.empty(shape, np.uint8), arguments)
            return run
        empty = torch.empty(shape, dtype=torch.uint8, device=device)
        pictures = [empty.numpy() if compat.uses_pillow(state.upstream) else empty]
        with padding_blanks():
            run.result = runner._preprocess(pictures, **{**arguments, "return_tensors": None})
        return run
    finally:
        _dry_run.reset(token)
