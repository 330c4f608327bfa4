"""Upstream's result for one image or video, less the pixel values; and several of them joined."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from ...engines.choice import choose
from ...plan.pictures import Size
from ...plan.plans import CPU, Clip, Frame, Geometry, Layout, Plan
from ...sources.arrays import is_array
from ..call import Call, InputKind, SubProcessor
from ..options import apart, as_returned
from ..overrides import Doubted, InvalidInput, Unsupported
from .dry_run import DryRun, dry_run
from .job import Job, check_frames, check_sizes, check_total, describe, device_of
from .reference import check_filter, result_dtype, with_filter
from .settings import Settings


class InvalidSize(InvalidInput):
    """Upstream's own size rule has no answer for this input."""


class Unaligned(InvalidSize):
    """The canvas is not whole tokens. A dry run, which has no values to cut, does not mind that."""


class OutputSpec(NamedTuple):
    geometry: Geometry
    resample: Any  # None if upstream does not resize it
    result: Any  # upstream's, whose values are empty
    shape: tuple[int, ...]  # of the values
    cast: torch.dtype | None  # the type to which the class itself converts the values
    as_array: bool  # how upstream gives the values when it is not asked for tensors
    as_list: bool
    was_too_short: bool  # upstream refuses so few frames, and so the last one was repeated


def _from_dry_run(run: DryRun, key: str, frames: int, layout: Layout, short: bool) -> OutputSpec:
    values = run.result[key]
    if as_list := isinstance(values, list):
        values = values[0][None]
    # The dimension that holds the channels is 0, and those before it count the rows.
    shape = list(values.shape)
    channels_at = shape.index(0)
    shape[channels_at] = layout.columns // math.prod(shape[channels_at + 1 :])
    assert run.canvas
    height, width = run.canvas
    rows, rest = divmod(math.prod(shape[:channels_at]), -(-frames // layout.temporal))
    spare = rows - (height // layout.patch) * (width // layout.patch)
    has_own_rows = channels_at > 1  # only then can a picture be padded to a number of them
    if rest or spare < 0 or (spare and not has_own_rows):
        raise ValueError(f"an output of shape {shape} for a canvas of {height}x{width}")
    dtype = torch.as_tensor(values).dtype
    cast = None if dtype == torch.uint8 else dtype
    geometry, as_array = Geometry(run.resized, run.canvas, spare), isinstance(values, np.ndarray)
    return OutputSpec(
        geometry, run.resample, run.result, tuple(shape), cast, as_array, as_list, short
    )


def _ask_upstream(
    processor: SubProcessor, settings: Settings, frames: int, size: Size, device: torch.device
) -> OutputSpec:
    def run_with(count: int) -> DryRun:
        shape = (count, 0, *size) if settings.state.family.is_video else (0, *size)
        try:
            run = dry_run(processor, settings.state, settings.arguments, shape, device)
        except (ArithmeticError, ValueError) as error:
            raise InvalidSize(str(error)) from error
        if min(run.resized) < 1:
            raise InvalidSize("it would shrink to nothing")
        return run

    layout, short = settings.layout, False
    try:
        try:
            run = run_with(frames)
        except InvalidSize:
            if not settings.state.family.is_video or frames >= layout.temporal:
                raise
            run, short = run_with(layout.temporal), True
        if run.canvas and any(side % settings.token_pixels for side in run.canvas):
            raise Unaligned("it cannot be cut into whole tokens")
        return _from_dry_run(run, settings.state.family.values_key, frames, layout, short)
    except InvalidSize:
        raise
    except Exception as error:
        raise Unsupported(f"its sizes could not be foreseen ({error!r})", True) from error


def outline_of(
    processor: SubProcessor, settings: Settings, frames: int, size: Size, device: torch.device
) -> OutputSpec:
    if remembered := settings.outlines.get((frames, size, device)):
        return remembered
    outline = _ask_upstream(processor, settings, frames, size, device)
    others = (
        value for key, value in outline.result.items() if key != settings.state.family.values_key
    )
    leaves = chain.from_iterable(value if isinstance(value, list) else [value] for value in others)
    # Outputs that follow the pictures to a GPU are not worth its memory.
    if all(getattr(leaf, "is_cpu", True) for leaf in leaves):
        settings.remember((frames, size, device), outline)
    return outline


def copied(item: Any) -> Any:
    if isinstance(item, list):
        return [copied(inner) for inner in item]
    return (
        item.clone() if isinstance(item, torch.Tensor) else item.copy() if is_array(item) else item
    )


def joined(outlines: Sequence[OutputSpec], key: str) -> Any:
    """One of upstream's other outputs, for the whole batch, in memory of its own."""
    pieces = [outline.result[key] for outline in outlines]
    if isinstance(pieces[0], torch.Tensor):
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0].clone()
    if isinstance(pieces[0], np.ndarray):
        return np.concatenate(pieces)
    return [copied(item) for piece in pieces for item in piece]


def _around(settings: Settings, outlines: Sequence[OutputSpec], values: Any, _: bool) -> Any:
    first, wanted = outlines[0], settings.return_tensors
    values = as_returned(values, first.as_array if wanted is None else wanted != "pt")
    if first.as_list and wanted is None:
        values = list(values if first.as_array else map(apart, values))
    data = {
        key: values if key == settings.state.family.values_key else joined(outlines, key)
        for key in first.result
    }
    if wanted == "pt" and all(map(torch.is_tensor, data.values())):
        wanted = None
    return type(first.result)(data, wanted)


def _advice(error: InvalidSize, settings: Settings) -> str:
    side = settings.token_pixels
    if not settings.resizes:
        return f"with do_resize=False both sides must be multiples of {side}, so resize it first"
    if "aspect" in str(error) or "nothing" in str(error):
        return "crop or pad it"
    if "larger than factor" in str(error):
        return f"enlarge or pad it to {side} pixels each way"
    return "check the pixel budget"


def _outline(
    processor: SubProcessor, settings: Settings, frames: Sequence[Frame], device: torch.device
) -> OutputSpec:
    check_sizes(frames)
    try:
        return outline_of(processor, settings, len(frames), frames[0].size, device)
    except InvalidSize as error:
        refusal = f"{describe(frames[0])}: {error}; {_advice(error, settings)}"
        if isinstance(error, Unaligned):
            raise Doubted("a picture is not whole tokens", refusal) from None
        raise InvalidSize(refusal) from error


def plan_patch_job(call: Call, settings: Settings, videos: Sequence[Sequence[Frame]]) -> Job:
    first, ops, options = videos[0][0], settings.ops, call.options
    device = device_of(settings, first)
    outlines = [_outline(call.processor, settings, frames, device) for frames in videos]
    clips = [Clip(frames, o.geometry) for frames, o in zip(videos, outlines, strict=True)]
    check_total(call, clips, settings.layout)
    check_frames(call, videos, settings)
    if any(outline.shape[1:] != outlines[0].shape[1:] for outline in outlines):
        raise Unsupported("the pictures' outputs differ in shape")

    # Some classes resize with a filter of their own, whatever the settings say.
    resample = next((o.resample for o in outlines if o.resample is not None), ops.resample)
    ops = ops if resample is ops.resample else with_filter(ops, resample)
    natural_dtype = result_dtype(ops, first.dtype)
    dtype = options.output_dtype or outlines[0].cast or natural_dtype
    plan = Plan(clips, settings.layout, ops, dtype, device, options.cpu_exact or device == CPU)
    shape = (sum([outline.shape[0] for outline in outlines]), *outlines[0].shape[1:])
    if math.prod(plan.shape) != math.prod(shape):
        raise Unsupported("its output is not of the size that its patches make", surprising=True)
    if plan.resizes:
        check_filter(ops)
    around, floats = partial(_around, settings, outlines), first.dtype != torch.uint8
    too_short = all(outline.was_too_short for outline in outlines)
    return Job(plan, settings, choose(plan), shape, around, InputKind(floats), too_short)
