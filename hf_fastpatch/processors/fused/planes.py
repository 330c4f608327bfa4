"""The job of a class that cuts no patches, and so returns whole pictures as planes of colour.

A dry run on one picture tells how it is resized and cropped. A dry run on the batch then gives the
padding, the stacking and every other output.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ...engines.choice import choose
from ...plan.pictures import Size, Stored
from ...plan.plans import CPU, Clip, Frame, Geometry, Plan, Window
from ...sources.arrays import is_array
from ...sources.views import tensor_view
from ..call import Call, Unsupported
from ..options import as_returned, leaves, with_own_storage
from .dry_run import Operation, blank, dry_run
from .job import InputKind, Job, check_frames, check_sizes, check_total, copied, device_of
from .reference import result_dtype, with_filter_and_scale
from .settings import Settings

_LARGEST_CACHED = 1 << 12  # values in another output, which may be a mask of every pixel


@dataclass(slots=True)
class ResizeTrace:
    """What upstream does to a picture of one size."""

    resized: Size
    has_other_outputs: bool
    resample: Any = None  # None if it is not resized
    window: Window | None = None
    rescales_first: bool = False  # and so resizes floats

    @property
    def kept(self) -> Size:
        return self.window[2:] if self.window else self.resized


def _dry_run(call: Call, settings: Settings, blanks: list[Any]) -> tuple[Any, list[Operation]]:
    try:
        return dry_run(call, settings, blanks)
    except (OSError, Unsupported):  # a signal's time-out is an OSError
        raise
    except Exception as error:  # if the call is at fault, upstream says so in its own words
        raise Unsupported(f"its sizes could not be foreseen ({type(error).__name__})") from error


def _trace(call: Call, settings: Settings, size: Size) -> ResizeTrace:
    picture = blank(settings, size, *[1] * call.state.family.is_video)
    result, operations = _dry_run(call, settings, [picture])
    trace, is_normalised = ResizeTrace(size, len(result) > 1), False
    for name, before, after, detail in operations:
        rescales_tensor = name == "rescale" and settings.ops.library == "torch"
        is_late = trace.resample is not None or is_normalised or (name == "resize" and trace.window)
        if before != trace.kept or (is_late and (name == "resize" or rescales_tensor)):
            raise Unsupported("it does more than resize once, crop and normalise")
        if name == "resize":
            if detail is None or min(after) < 1:
                raise Unsupported("its resize has no filter or no size")
            trace.resized, trace.resample = after, detail
        elif name == "crop":
            top, left = (trace.window or (0, 0))[:2]
            trace.window = Window(top + detail[0], left + detail[1], *after)
        else:
            trace.rescales_first |= rescales_tensor
            is_normalised |= not rescales_tensor
    return trace


class _BatchSpec(NamedTuple):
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


def _find_batch_spec(
    call: Call, settings: Settings, nesting: object, sizes: list[Size]
) -> _BatchSpec:
    result = _dry_run(call, settings, _blanks(settings, nesting, iter(sizes)))[0]
    values, canvases = result[call.state.family.values_key], []
    for array in leaves(values):
        if array.dtype not in (np.uint8, torch.uint8) or array.shape[-3:-2] != (0,):
            raise Unsupported("its values are not plain planes")
        canvases += [tuple(array.shape[-2:])] * math.prod(array.shape[:-3])
    if len(canvases) != len(sizes):
        raise Unsupported("it makes several pictures of one")
    flat = (3 * sum(map(math.prod, canvases)),)
    return _BatchSpec(result, canvases, _full_shape(values) or flat)


def _batch_spec(
    call: Call, settings: Settings, videos: Sequence[Sequence[Frame]], traces: list[ResizeTrace]
) -> _BatchSpec:
    nesting = tuple(map(len, videos)) if call.state.family.is_video else _nesting(call.inputs)
    # Pictures of many sizes are cropped to one, and then make the same batch.
    deciding = [
        frames[0].size if trace.has_other_outputs else trace.kept
        for frames, trace in zip(videos, traces, strict=True)
    ]
    sizes = [frame.size for frames in videos for frame in frames]
    find = partial(_find_batch_spec, call, settings, nesting, sizes)
    return settings.derived.get((nesting, *deciding), find, _is_small)


def _is_small(batch: _BatchSpec) -> bool:
    arrays = filter(is_array, leaves(list(batch.result.values())))
    return sum(math.prod(array.shape) for array in arrays) <= _LARGEST_CACHED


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


def _assemble(batch: _BatchSpec, key: str, values: torch.Tensor, interleaves: bool) -> Any:
    blanks, pieces = batch.result[key], [values]
    if not is_array(blanks):
        shapes: list[Any] = list(map(_full_shape, leaves(blanks)))
        flat = values.view(-1).split(list(map(math.prod, shapes)))
        pieces = [
            with_own_storage(piece.view(shape)) for piece, shape in zip(flat, shapes, strict=True)
        ]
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


def _input_order(
    call: Call, settings: Settings, batch: _BatchSpec, trace: ResizeTrace
) -> bool | None:
    """None where upstream's output is contiguous, whatever the input's strides."""
    is_video, values = (
        call.state.family.is_video,
        batch.result[call.state.family.values_key],
    )
    if not is_video and (settings.ops.library == "torch" or is_array(values)):
        return None
    if not is_video and trace.resample is not None:  # it has been through a Pillow image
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


def _trace_of(call: Call, settings: Settings, size: Size) -> ResizeTrace:
    return settings.derived.get(size, partial(_trace, call, settings, size))


def plan_planes(call: Call, settings: Settings, videos: Sequence[Sequence[Frame]]) -> Job:
    first, ops, options = videos[0][0], settings.ops, call.options
    device, floats = device_of(settings, first), first.dtype != torch.uint8
    if device != CPU and not options.cpu_exact:
        raise Unsupported("on a GPU, only patches are fused")
    check_frames(call, videos, settings)
    for frames in videos:
        check_sizes(frames)
    traces = [_trace_of(call, settings, frames[0].size) for frames in videos]
    batch, trace = _batch_spec(call, settings, videos, traces), traces[0]

    if trace.resample is not None and trace.resample is not ops.resample:
        ops = with_filter_and_scale(ops, trace.resample, ops.scale)
    if floats and (trace.rescales_first or "rescale_and_normalize" in vars(ops.state.upstream)):
        raise Unsupported("it rescales floats in a way of its own")
    if trace.rescales_first and torch.get_default_dtype() != torch.float32:
        raise Unsupported("it resizes in torch's default dtype, which is not float32")
    if trace.rescales_first and (factor := ops.scale):
        videos = [[_times(frame, factor) for frame in frames] for frames in videos]
        ops = with_filter_and_scale(ops, ops.resample, None)
    clips, frame_number = [], 0
    for frames, own in zip(videos, traces, strict=True):
        canvas, (height, width) = batch.canvases[frame_number], own.kept
        if canvas[0] < height or canvas[1] < width or own.resample != trace.resample:
            raise Unsupported("it does more than pad a batch")
        clips.append(Clip(frames, Geometry(own.resized, canvas, window=own.window)))
        frame_number += len(frames)
    check_total(call, clips, settings.layout)
    dtype = options.output_dtype or result_dtype(ops, videos[0][0].dtype)
    plan = Plan(clips, settings.layout, ops, dtype, device, True)
    kind = InputKind(floats, _input_order(call, settings, batch, trace))
    assemble = partial(_assemble, batch, call.state.family.values_key)
    return Job(plan, settings, choose(plan), batch.shape, assemble, kind)
