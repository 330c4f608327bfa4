"""Dry runs of a class that cuts no patches.

A run on one picture tells how it is resized and cropped. A run on the batch then gives the padding,
the stacking and every other output.
"""

import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision.transforms.v2.functional import center_crop

from ...common.wrapping import Function, rebound, unpatched
from ...engines.choice import choose
from ...plan.pictures import Array, Size, Stored
from ...plan.plans import CPU, Clip, Frame, Geometry, Plan, Window
from ...sources.arrays import is_array
from ...sources.views import tensor_view
from .. import compat
from ..call import Call, InputKind, Keywords, SubProcessor
from ..options import apart, as_returned, leaves
from ..overrides import Unsupported
from .dry_run import padding_blanks, runner_class, stand_ins_for
from .job import Job, check_frames, check_sizes, check_total, device_of
from .patches import copied
from .reference import PillowSteps, TorchSteps, result_dtype, steps_for, with_filter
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
            raise Unsupported(_OUT_OF_ORDER)


_course: ContextVar[Course | None] = ContextVar("course")  # None in the run on a batch


def _blank_like(image: Array, size: Size) -> Array:
    shape = (*image.shape[:-3], 0, *size)
    return image.new_empty(shape) if isinstance(image, torch.Tensor) else np.empty(shape, np.uint8)


def _note_resize(image: Array, size: Size, resample: Any = None, **kwargs: Any) -> Array:
    resized = int(size[0]), int(size[1])
    if course := _course.get():
        course.follow(image)
        if course.resample is not None or course.window or course.is_normalised:
            raise Unsupported(_OUT_OF_ORDER)
        if not kwargs.get("antialias", True) or kwargs.get("reducing_gap"):
            raise Unsupported("it resizes without full antialiasing")
        course.resized, course.resample = resized, kwargs.get("interpolation", resample)
        if course.resample is None or min(resized) < 1:
            raise Unsupported("its resize has no filter or no size")
    return _blank_like(image, resized)


def _note_crop(crop: Function, /, image: Array, *args: Any, **kwargs: Any) -> Array:
    """Upstream crops memory that is never touched, and the view's address gives the corner."""
    plane = np.empty((1, *image.shape[-2:]), np.uint8)
    is_tensor = isinstance(image, torch.Tensor)
    kept = crop(torch.from_numpy(plane) if is_tensor else plane, *args, **kwargs)
    if course := _course.get():
        course.follow(image)
        offset = (kept.data_ptr() if is_tensor else kept.ctypes.data) - plane.ctypes.data
        if not 0 <= offset < plane.size or 0 in kept.shape:
            raise Unsupported("the crop is larger than the picture")
        (top, left), before = divmod(offset, plane.shape[2]), course.window or (0, 0)
        course.window = Window(before[0] + top, before[1] + left, *kept.shape[1:])
    return _blank_like(image, kept.shape[1:])


def _crop_method(crop: Function, self: SubProcessor, /, *args: Any, **kwargs: Any) -> Array:
    return _note_crop(partial(crop, self), *args, **kwargs)


def _note_scaling(normalises: bool, self: SubProcessor, /, *args: Any, **kwargs: Any) -> Array:
    image: Any = args[0] if args else kwargs.get("image", kwargs.get("images"))
    if course := _course.get():
        course.follow(image)
        is_first = not normalises and isinstance(image, torch.Tensor)
        if is_first and (course.resample is not None or course.is_normalised):
            raise Unsupported(_OUT_OF_ORDER)
        course.rescales_first |= is_first
        course.is_normalised |= not is_first
    return image


def _with_channels(
    resize: Function, self: SubProcessor, /, image: Array, *args: Any, **kwargs: Any
) -> Array:
    """A model's own `resize` may look for the channels."""
    shape = (*image.shape[:-3], 3, *image.shape[-2:])
    if isinstance(image, torch.Tensor):
        return resize(self, image.new_empty(()).expand(shape), *args, **kwargs)
    return resize(self, np.broadcast_to(np.uint8(0), shape), *args, **kwargs)


def _method(step: Function, first: object) -> Function:
    bound = partial(step, first)
    return lambda *args, **kwargs: bound(*args, **kwargs)


def _unchanged(self: SubProcessor, image: Any, *args: Any, **kwargs: Any) -> Any:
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
    if settings.ops.library == "pillow":
        return np.empty((*frames, 0, *size), np.uint8)
    return torch.empty((*frames, 0, *size), dtype=torch.uint8, device=CPU)


def run_on(
    processor: SubProcessor, settings: Settings, blanks: list[Any], course: Course | None = None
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
    except Unsupported:
        raise
    except Exception as error:  # if the call is at fault, upstream says so in its own words
        raise Unsupported(f"its sizes could not be foreseen ({type(error).__name__})") from error
    finally:
        _course.reset(token)


def course_of(processor: SubProcessor, settings: Settings, size: Size) -> Course:
    if (course := settings.outlines.get(size)) is None:
        picture, course = blank(settings, size, *[1] * settings.state.family.is_video), Course(size)
        course.has_other_outputs = len(run_on(processor, settings, [picture], course)) > 1
        settings.remember(size, course)
    return course


_LARGEST_REMEMBERED = 1 << 12  # values in another output, which may be a mask of every pixel


class _Batch(NamedTuple):
    result: Any  # upstream's, whose values have no channels
    canvases: list[Size]  # of each frame
    shape: tuple[int, ...]  # of the values when they are stacked, and flat if they cannot be


def _nesting(inputs: Any) -> object:
    """Tuples for lists, with a count for an array of several pictures and 0 for one picture."""
    if isinstance(inputs, list):
        return tuple(map(_nesting, inputs))
    return len(inputs) if is_array(inputs) and inputs.ndim == 4 else 0


def _blanks(settings: Settings, nesting: Any, sizes: Iterator[Size]) -> Any:
    if isinstance(nesting, tuple):
        return [_blanks(settings, inner, sizes) for inner in nesting]
    if not nesting:
        return blank(settings, next(sizes))
    size, *_ = [next(sizes) for _ in range(nesting)]
    return blank(settings, size, nesting)


def _full_shape(values: Any) -> tuple[int, ...] | None:
    if is_array(values):
        return *values.shape[:-3], 3, *values.shape[-2:]
    first, *others = {_full_shape(item) for item in values} or {None}
    return None if others or not first else (len(values), *first)


def _ask_upstream(call: Call, settings: Settings, nesting: object, sizes: list[Size]) -> _Batch:
    result = run_on(call.processor, settings, _blanks(settings, nesting, iter(sizes)))
    values, canvases = result[settings.state.family.values_key], []
    for array in leaves(values):
        if array.dtype not in (np.uint8, torch.uint8) or array.shape[-3:-2] != (0,):
            raise Unsupported("its values are not plain planes")
        canvases += [tuple(array.shape[-2:])] * math.prod(array.shape[:-3])
    if len(canvases) != len(sizes):
        raise Unsupported("it makes several pictures of one")
    flat = (3 * sum(map(math.prod, canvases)),)
    return _Batch(result, canvases, _full_shape(values) or flat)


def _batch_of(
    call: Call, settings: Settings, videos: Sequence[Sequence[Frame]], courses: list[Course]
) -> _Batch:
    nesting = tuple(map(len, videos)) if settings.state.family.is_video else _nesting(call.inputs)
    # Pictures of many sizes are cropped to one, and then make the same batch.
    telling = [
        frames[0].size if course.has_other_outputs else course.kept
        for frames, course in zip(videos, courses, strict=True)
    ]
    if (batch := settings.outlines.get(key := (nesting, *telling))) is None:
        sizes = [frame.size for frames in videos for frame in frames]
        batch = _ask_upstream(call, settings, nesting, sizes)
        arrays = filter(is_array, leaves(list(batch.result.values())))
        if sum(math.prod(array.shape) for array in arrays) <= _LARGEST_REMEMBERED:
            settings.remember(key, batch)
    return batch


def _interleaved(planes: torch.Tensor) -> torch.Tensor:
    """The same values in the same memory, rearranged so that the channels are innermost."""
    *leading, _, height, width = planes.shape
    for frame in tensor_view(planes).reshape(-1, 3, height * width):
        pixels = frame.reshape(-1, 3)
        for channel, values in enumerate(frame.copy()):
            pixels[:, channel] = values
    return planes.view(*leading, height, width, 3).movedim(-1, -3).detach()


def _filled(blanks: Any, pieces: Iterator[torch.Tensor]) -> Any:
    if is_array(blanks):
        return as_returned(next(pieces), isinstance(blanks, np.ndarray))
    return type(blanks)(_filled(blank, pieces) for blank in blanks)


def _around(batch: _Batch, key: str, values: torch.Tensor, interleaves: bool) -> Any:
    blanks, pieces = batch.result[key], [values]
    if not is_array(blanks):
        shapes: list[Any] = list(map(_full_shape, leaves(blanks)))
        flat = values.view(-1).split(list(map(math.prod, shapes)))
        pieces = [apart(piece.view(shape)) for piece, shape in zip(flat, shapes, strict=True)]
    ours = _filled(blanks, map(_interleaved, pieces) if interleaves else iter(pieces))
    data = {name: ours if name == key else copied(v) for name, v in batch.result.data.items()}
    return type(batch.result)(data)


def _is_interleaved(source: Any, is_video: bool) -> bool:
    """Whether the array that upstream makes of an input has its channels innermost."""
    if not is_video:
        if not is_array(source):
            return True
        strides = source.strides if isinstance(source, np.ndarray) else source.stride()
        return strides[0 if source.shape[0] in (1, 3, 4) else 2] == min(map(abs, strides))
    whole = getattr(source, "whole", None)
    return isinstance(whole, torch.Tensor) and whole.shape[1] == 3 and whole.stride(1) == 1


def _input_order(call: Call, settings: Settings, batch: _Batch, course: Course) -> bool | None:
    """None where upstream's output is contiguous, whatever the input's strides."""
    is_video, values = (
        settings.state.family.is_video,
        batch.result[settings.state.family.values_key],
    )
    if not is_video and (settings.ops.library == "torch" or is_array(values)):
        return None
    if not is_video and course.resample is not None:  # it has been through a Pillow image
        return True
    inputs = call.inputs if is_video else leaves(call.inputs)
    first, *others = {_is_interleaved(source, is_video) for source in inputs}
    if others:
        raise Unsupported("the batch mixes orders of axes in memory, which upstream's output keeps")
    return first or None if is_video else first


def _times(frame: Frame, factor: float) -> Frame:
    def load() -> Stored:
        picture = frame.load()
        return replace(picture if isinstance(picture, Stored) else Stored(picture), factor=factor)

    return replace(frame, dtype=torch.float32, load=load)


@lru_cache(maxsize=64)
def _without_rescaling(ops: TorchSteps | PillowSteps) -> TorchSteps | PillowSteps:
    return steps_for(ops.state, ops.resample, None, ops.mean, ops.std)


def plan_planar_job(call: Call, settings: Settings, videos: Sequence[Sequence[Frame]]) -> Job:
    first, ops, options = videos[0][0], settings.ops, call.options
    device, floats = device_of(settings, first), first.dtype != torch.uint8
    if device != CPU and not options.cpu_exact:
        raise Unsupported("on a GPU, only patches are fused")
    check_frames(call, videos, settings)
    for frames in videos:
        check_sizes(frames)
    courses = [course_of(call.processor, settings, frames[0].size) for frames in videos]
    batch, course = _batch_of(call, settings, videos, courses), courses[0]

    if course.resample is not None and course.resample is not ops.resample:
        ops = with_filter(ops, course.resample)
    if floats and (course.rescales_first or "rescale_and_normalize" in vars(ops.state.upstream)):
        raise Unsupported("it rescales floats in a way of its own")
    if course.rescales_first and torch.get_default_dtype() != torch.float32:
        raise Unsupported("it resizes in torch's default dtype, which is not float32")
    if course.rescales_first and (factor := ops.scale):
        videos = [[_times(frame, factor) for frame in frames] for frames in videos]
        ops = _without_rescaling(ops)
    clips, frame_number = [], 0
    for frames, its in zip(videos, courses, strict=True):
        canvas, (height, width) = batch.canvases[frame_number], its.kept
        if canvas[0] < height or canvas[1] < width or its.resample != course.resample:
            raise Unsupported("it does more than pad a batch")
        clips.append(Clip(frames, Geometry(its.resized, canvas, window=its.window)))
        frame_number += len(frames)
    check_total(call, clips, settings.layout)
    dtype = options.output_dtype or result_dtype(ops, videos[0][0].dtype)
    plan = Plan(clips, settings.layout, ops, dtype, device, True)
    kind = InputKind(floats, _input_order(call, settings, batch, course))
    around = partial(_around, batch, settings.state.family.values_key)
    return Job(plan, settings, choose(plan), batch.shape, around, kind)
