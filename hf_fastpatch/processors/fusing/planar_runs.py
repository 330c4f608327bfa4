"""Dry runs of a class that cuts no patches.

A run on one picture tells how it is resized and cropped. A run on the batch then gives the padding,
the stacking and every other output.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torchvision.transforms.v2.functional import center_crop

from ...attaching import Step, unpatched
from ...plan.pictures import Array, Size
from ...plan.plans import CPU, Window
from ...rebinding import rebound
from .. import compat
from ..calls import Keywords, Part
from ..guards.overrides import Declined
from .dry_run import padding_blanks, runner_class, stand_ins_for
from .settings import Settings

_READING = ("fetch_images", "process_image", "_process_image", "convert_to_rgb")
_OUT_OF_ORDER = "it does more than resize once, crop and normalise"


@dataclass(slots=True)
class Course:
    """What upstream does to a picture of one size."""

    resized: Size
    resample: Any = None  # None if it is not resized
    window: Window | None = None
    rescales_first: bool = False  # and so resizes floats
    is_normalised: bool = False
    has_other_outputs: bool = False

    @property
    def kept(self) -> Size:
        return self.window[2:] if self.window else self.resized

    def follow(self, image: Array) -> None:
        if tuple(image.shape[-2:]) != self.kept:
            raise Declined(_OUT_OF_ORDER)


_course: ContextVar[Course | None] = ContextVar("course")  # None in the run on a batch


def _blank_like(image: Array, size: Size) -> Array:
    shape = (*image.shape[:-3], 0, *size)
    return image.new_empty(shape) if isinstance(image, torch.Tensor) else np.empty(shape, np.uint8)


def _note_resize(image: Array, size: Size, resample: Any = None, **kwargs: Any) -> Array:
    resized = int(size[0]), int(size[1])
    if course := _course.get():
        course.follow(image)
        if course.resample is not None or course.window or course.is_normalised:
            raise Declined(_OUT_OF_ORDER)
        if not kwargs.get("antialias", True) or kwargs.get("reducing_gap"):
            raise Declined("it resizes without full antialiasing")
        course.resized, course.resample = resized, kwargs.get("interpolation", resample)
        if course.resample is None or min(resized) < 1:
            raise Declined("its resize has no filter or no size")
    return _blank_like(image, resized)


def _note_crop(crop: Step, /, image: Array, *args: Any, **kwargs: Any) -> Array:
    """Upstream crops memory that is never touched, and the view's address gives the corner."""
    plane = np.empty((1, *image.shape[-2:]), np.uint8)
    is_tensor = isinstance(image, torch.Tensor)
    kept = crop(torch.from_numpy(plane) if is_tensor else plane, *args, **kwargs)
    if course := _course.get():
        course.follow(image)
        offset = (kept.data_ptr() if is_tensor else kept.ctypes.data) - plane.ctypes.data
        if not 0 <= offset < plane.size or 0 in kept.shape:
            raise Declined("the crop is larger than the picture")
        (top, left), before = divmod(offset, plane.shape[2]), course.window or (0, 0)
        course.window = Window(before[0] + top, before[1] + left, *kept.shape[1:])
    return _blank_like(image, kept.shape[1:])


def _crop_method(crop: Step, self: Part, /, *args: Any, **kwargs: Any) -> Array:
    return _note_crop(partial(crop, self), *args, **kwargs)


def _note_scaling(normalises: bool, self: Part, /, *args: Any, **kwargs: Any) -> Array:
    image: Any = args[0] if args else kwargs.get("image", kwargs.get("images"))
    if course := _course.get():
        course.follow(image)
        is_first = not normalises and isinstance(image, torch.Tensor)
        if is_first and (course.resample is not None or course.is_normalised):
            raise Declined(_OUT_OF_ORDER)
        course.rescales_first |= is_first
        course.is_normalised |= not is_first
    return image


def _with_channels(resize: Step, self: Part, /, image: Array, *args: Any, **kwargs: Any) -> Array:
    """A model's own `resize` may look for the channels."""
    shape = (*image.shape[:-3], 3, *image.shape[-2:])
    if isinstance(image, torch.Tensor):
        return resize(self, image.new_empty(()).expand(shape), *args, **kwargs)
    return resize(self, np.broadcast_to(np.uint8(0), shape), *args, **kwargs)


def _method(step: Step, first: object) -> Step:
    bound = partial(step, first)
    return lambda *args, **kwargs: bound(*args, **kwargs)


def _unchanged(self: Part, image: Any, *args: Any, **kwargs: Any) -> Any:
    return image


def _runner(cls: type, upstream: type) -> type:
    backend = compat.backend_of(upstream)
    functions = {"resize": _note_resize, "center_crop": partial(_note_crop, center_crop)}
    beneath = {
        "resize": rebound(unpatched(backend.resize), **stand_ins_for(backend, functions)),
        "center_crop": _method(_crop_method, backend.center_crop),
    }
    above: Keywords = {
        **dict.fromkeys(_READING, _unchanged),
        **dict.fromkeys(("normalize", "rescale_and_normalize"), _method(_note_scaling, True)),
        "rescale": _method(_note_scaling, False),
    }
    runner: Any = runner_class(cls, upstream, functions, beneath, above)
    if runner.resize is not beneath["resize"]:
        runner.resize = _method(_with_channels, runner.resize)
    return runner


def blank(settings: Settings, size: Size, *frames: int) -> Array:
    if settings.steps.library == "pillow":
        return np.empty((*frames, 0, *size), np.uint8)
    return torch.empty((*frames, 0, *size), dtype=torch.uint8, device=CPU)


def run_on(
    processor: Part, settings: Settings, blanks: list[Any], course: Course | None = None
) -> Any:
    state, arguments = settings.state, settings.arguments
    state.dry_runner = state.dry_runner or _runner(type(processor), state.upstream)
    runner = compat.copy_of(state.dry_runner, **vars(processor))
    step = "_preprocess" if state.family.is_video else "_preprocess_image_like_inputs"
    token = _course.set(course)
    try:
        with padding_blanks():
            theirs = unpatched(getattr(state.upstream, step))
            return theirs(runner, blanks, *settings.args, **arguments)
    except Declined:
        raise
    except Exception as error:  # if the call is at fault, upstream says so in its own words
        raise Declined(f"its sizes could not be foreseen ({type(error).__name__})") from error
    finally:
        _course.reset(token)


def course_of(processor: Part, settings: Settings, size: Size) -> Course:
    if (course := settings.outlines.get(size)) is None:
        picture, course = blank(settings, size, *[1] * settings.state.family.is_video), Course(size)
        course.has_other_outputs = len(run_on(processor, settings, [picture], course)) > 1
        settings.remember(size, course)
    return course
