"""The job of a class that cuts patches."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ...engines.choice import choose
from ...plan.plans import CPU, Clip, Frame, Plan
from ..calls import Call, InputKind, Part
from ..guards.overrides import Declined, Doubted
from ..options import apart, as_returned
from .arithmetic import check_filter, result_dtype, with_filter
from .job import Job, check_frames, check_sizes, check_total, describe, device_of
from .outlines import Outline, SizeRefused, Unaligned, joined, outline_of
from .settings import Settings


def _around(settings: Settings, outlines: Sequence[Outline], values: Any, _: bool) -> Any:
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


def _advice(error: SizeRefused, settings: Settings) -> str:
    side = settings.token_pixels
    if not settings.resizes:
        return f"with do_resize=False both sides must be multiples of {side}, so resize it first"
    if "aspect" in str(error) or "nothing" in str(error):
        return "crop or pad it"
    if "larger than factor" in str(error):
        return f"enlarge or pad it to {side} pixels each way"
    return "check the pixel budget"


def _outline(
    processor: Part, settings: Settings, frames: Sequence[Frame], device: torch.device
) -> Outline:
    check_sizes(frames)
    try:
        return outline_of(processor, settings, len(frames), frames[0].size, device)
    except SizeRefused as error:
        refusal = f"{describe(frames[0])}: {error}; {_advice(error, settings)}"
        if isinstance(error, Unaligned):
            raise Doubted("a picture is not whole tokens", refusal) from None
        raise SizeRefused(refusal) from error


def plan_patch_job(call: Call, settings: Settings, videos: Sequence[Sequence[Frame]]) -> Job:
    first, steps, options = videos[0][0], settings.steps, call.options
    device = device_of(settings, first)
    outlines = [_outline(call.processor, settings, frames, device) for frames in videos]
    clips = [Clip(frames, o.geometry) for frames, o in zip(videos, outlines, strict=True)]
    check_total(call, clips, settings.layout)
    check_frames(call, videos, settings)
    if any(outline.shape[1:] != outlines[0].shape[1:] for outline in outlines):
        raise Declined("the pictures' outputs differ in shape")

    # Some classes resize with a filter of their own, whatever the settings say.
    resample = next((o.resample for o in outlines if o.resample is not None), steps.resample)
    steps = steps if resample is steps.resample else with_filter(steps, resample)
    natural_dtype = result_dtype(steps, first.dtype)
    dtype = options.output_dtype or outlines[0].cast or natural_dtype
    plan = Plan(clips, settings.layout, steps, dtype, device, options.cpu_exact or device == CPU)
    shape = (sum([outline.shape[0] for outline in outlines]), *outlines[0].shape[1:])
    if math.prod(plan.shape) != math.prod(shape):
        raise Declined("its output is not of the size that its patches make", surprising=True)
    if plan.resizes:
        check_filter(steps)
    around, floats = partial(_around, settings, outlines), first.dtype != torch.uint8
    too_short = all(outline.was_too_short for outline in outlines)
    return Job(plan, settings, choose(plan), shape, around, InputKind(floats), too_short)
