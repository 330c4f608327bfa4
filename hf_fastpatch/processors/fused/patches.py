"""The job of a class that cuts patches."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ...engines.choice import choose
from ...plan.pictures import Size
from ...plan.plans import CPU, Clip, Frame, Geometry, Layout, Plan
from ..call import Call, InvalidInput, Unsupported
from ..options import as_returned, leaves, with_own_storage
from .dry_run import blank, dry_run
from .job import InputKind, Job, check_frames, check_sizes, check_total, copied, describe, device_of
from .reference import check_filter, result_dtype, with_filter_and_scale
from .settings import Settings


class InvalidSize(InvalidInput):
    """Upstream's own size rule has no answer for this input."""


class OutputSpec(NamedTuple):
    """Upstream's result for one image or video, less the pixel values."""

    geometry: Geometry
    resample: Any  # None if upstream does not resize it
    result: Any  # upstream's, whose values are empty
    shape: tuple[int, ...]  # of the values
    cast: torch.dtype | None  # the type to which the class itself converts the values
    as_array: bool  # how upstream gives the values when it is not asked for tensors
    as_list: bool
    was_too_short: bool = False  # upstream refuses so few frames, and so the last one was repeated


def _shape_and_spare_rows(
    empty: Sequence[int], canvas: Size, frames: int, layout: Layout
) -> tuple[tuple[int, ...], int]:
    """In a dry run, the dimension that holds the channels is 0. Earlier ones count rows."""
    shape = list(empty)
    channels_at = shape.index(0)
    shape[channels_at] = layout.columns // math.prod(shape[channels_at + 1 :])
    rows, rest = divmod(math.prod(shape[:channels_at]), -(-frames // layout.temporal))
    spare = rows - (canvas[0] // layout.patch) * (canvas[1] // layout.patch)
    has_own_rows = channels_at > 1  # only then can a picture be padded to a number of them
    if rest or spare < 0 or (spare and not has_own_rows):
        raise ValueError(f"an output of shape {shape} for a canvas of {canvas}")
    return tuple(shape), spare


def _advice(problem: str, settings: Settings) -> str:
    side = settings.token_pixels
    if not settings.resizes:
        return f"with do_resize=False both sides must be multiples of {side}, so resize it first"
    if "aspect" in problem or "nothing" in problem:
        return "crop or pad it"
    if "larger than factor" in problem:
        return f"enlarge or pad it to {side} pixels each way"
    return "check the pixel budget"


def _find_spec(
    call: Call, settings: Settings, first: Frame, count: int, device: torch.device
) -> OutputSpec:
    """By a dry run of `count` frames like the `first`."""

    def refusal(problem: str) -> str:
        return f"{describe(first)}: {problem}; {_advice(problem, settings)}"

    family, layout = call.state.family, settings.layout
    picture = blank(call, settings, first.size, *[count] * family.is_video, device=device)
    try:
        result, trace = dry_run(call, settings, [picture])
        resizes = [operation for operation in trace if operation.name == "resize"]
        resized, resample = resizes[-1][3:5] if resizes else (first.size, None)
        if min(resized) < 1:
            raise ValueError("it would shrink to nothing")
    except (ArithmeticError, ValueError) as error:
        if family.is_video and count < layout.temporal:
            spec = _find_spec(call, settings, first, layout.temporal, device)
            return spec._replace(was_too_short=True)
        raise InvalidSize(refusal(str(error))) from error
    canvas = [operation.before for operation in trace if operation.name != "resize"][-1]
    if any(side % settings.token_pixels for side in canvas):
        # Most classes refuse this, but a dry run has no values to cut, so upstream has to decide.
        message = refusal("it cannot be cut into whole tokens")
        raise Unsupported("a picture is not whole tokens", refusal=message)
    as_list = isinstance(values := result[family.values_key], list)
    values = values[0][None] if as_list else values
    shape, spare = _shape_and_spare_rows(values.shape, canvas, count, layout)
    cast = None if (dtype := torch.as_tensor(values).dtype) == torch.uint8 else dtype
    geometry, as_array = Geometry(resized, canvas, spare), isinstance(values, np.ndarray)
    return OutputSpec(geometry, resample, result, shape, cast, as_array, as_list)


def _spec(
    call: Call, settings: Settings, frames: Sequence[Frame], device: torch.device
) -> OutputSpec:
    def is_on_cpu(spec: OutputSpec) -> bool:
        """Outputs that follow the pictures to a GPU are not worth keeping in its memory."""
        others = [v for key, v in spec.result.items() if key != call.state.family.values_key]
        return all(getattr(value, "is_cpu", True) for value in leaves(others))

    check_sizes(frames)
    find = partial(_find_spec, call, settings, frames[0], len(frames), device)
    try:
        return settings.derived.get((len(frames), frames[0].size, device), find, is_on_cpu)
    except (InvalidSize, OSError, Unsupported):
        raise
    except Exception as error:
        raise Unsupported(f"its sizes could not be foreseen ({error!r})", True) from error


def _joined(pieces: list[Any]) -> Any:
    """One of upstream's other outputs, for the whole batch, in memory of its own."""
    if isinstance(pieces[0], torch.Tensor):
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0].clone()
    if isinstance(pieces[0], np.ndarray):
        return np.concatenate(pieces)
    return [copied(item) for piece in pieces for item in piece]


def _assemble(
    key: str, wanted: str | None, specs: Sequence[OutputSpec], values: Any, _: bool
) -> Any:
    first = specs[0]
    values = as_returned(values, first.as_array if wanted is None else wanted != "pt")
    if first.as_list and wanted is None:
        values = list(values if first.as_array else map(with_own_storage, values))
    data = {
        name: values if name == key else _joined([spec.result[name] for spec in specs])
        for name in first.result
    }
    if wanted == "pt" and all(map(torch.is_tensor, data.values())):
        wanted = None
    return type(first.result)(data, wanted)


def plan_patches(call: Call, settings: Settings, videos: Sequence[Sequence[Frame]]) -> Job:
    first, ops, options = videos[0][0], settings.ops, call.options
    device = device_of(settings, first)
    specs = [_spec(call, settings, frames, device) for frames in videos]
    clips = [Clip(frames, o.geometry) for frames, o in zip(videos, specs, strict=True)]
    check_total(call, clips, settings.layout)
    check_frames(call, videos, settings)
    if any(spec.shape[1:] != specs[0].shape[1:] for spec in specs):
        raise Unsupported("the pictures' outputs differ in shape")

    # Some classes resize with a filter of their own, whatever the settings say.
    resample = next((o.resample for o in specs if o.resample is not None), ops.resample)
    ops = ops if resample is ops.resample else with_filter_and_scale(ops, resample, ops.scale)
    natural_dtype = result_dtype(ops, first.dtype)
    dtype = options.output_dtype or specs[0].cast or natural_dtype
    plan = Plan(clips, settings.layout, ops, dtype, device, options.cpu_exact or device == CPU)
    shape = (sum([spec.shape[0] for spec in specs]), *specs[0].shape[1:])
    if math.prod(plan.shape) != math.prod(shape):
        raise Unsupported("its output is not of the size that its patches make", should_warn=True)
    if plan.resizes:
        check_filter(ops)
    assemble = partial(_assemble, call.state.family.values_key, settings.return_tensors, specs)
    too_short = all(spec.was_too_short for spec in specs)
    return Job(
        plan,
        settings,
        choose(plan),
        shape,
        assemble,
        InputKind(first.dtype != torch.uint8),
        too_short,
    )
