"""Turns a call's frames and settings into a job, or into a clear refusal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...engines.choice import Choice, choose
from ...engines.running import run
from ...plan.plans import CPU, MAX_OUTPUT_VALUES, Clip, Frame, Layout, Plan
from ...report.once import has_said, say_once
from ..calls import Part
from ..guards.overrides import Declined, Doubted
from ..options import Options, as_returned, checked_out
from .arithmetic import check_filter, result_dtype, with_filter
from .outlines import Outline, SizeRefused, Unaligned, joined, outline_of
from .settings import Settings


@dataclass(slots=True)
class Job:
    """A plan, and what makes its output into upstream's whole result."""

    plan: Plan
    settings: Settings
    outlines: Sequence[Outline]
    choice: Choice

    @property
    def pictures(self) -> int:
        return sum([len(clip.frames) for clip in self.plan.clips])

    def _values(self, out: Any) -> torch.Tensor:
        plan, first = self.plan, self.outlines[0]
        shape = (sum([outline.shape[0] for outline in self.outlines]), *first.shape[1:])
        if out is None:
            values = run(plan, self.choice)
            # Detached, a view is a tensor in its own right, as upstream's is.
            return values if len(shape) == 2 else values.view(shape).detach()
        out = checked_out(out, shape, plan.output_dtype, plan.device)
        torch.autograd.graph.increment_version(out)  # a graph that saved it must find out
        run(plan, self.choice, out.view(plan.shape))
        return out

    def result(self, out: Any = None) -> Any:
        return self._around(self._values(out))

    def without_values(self) -> Any:
        shape = (sum([outline.shape[0] for outline in self.outlines]), *self.outlines[0].shape[1:])
        return self._around(torch.zeros((), dtype=self.plan.output_dtype, device=CPU).expand(shape))

    def _around(self, values: Any) -> Any:
        first, wanted = self.outlines[0], self.settings.return_tensors
        as_array = first.as_array if wanted is None else wanted != "pt"
        values = as_returned(values, as_array)
        if first.as_list and wanted is None:
            values = list(values)
        data = {
            key: values
            if key == self.settings.state.family.values_key
            else joined(self.outlines, key)
            for key in first.result
        }
        if wanted == "pt" and all(map(torch.is_tensor, data.values())):
            wanted = None
        return type(first.result)(data, wanted)


def _describe(frame: Frame) -> str:
    return f"{frame.name} is {frame.size[0]}x{frame.size[1]} (height x width)"


def _check_sizes(frames: Sequence[Frame]) -> None:
    first = frames[0]
    for frame in frames:
        if frame.size != first.size:
            raise ValueError(
                f"{_describe(frame)}, but {_describe(first)}; give a video's frames one size"
            )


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
    _check_sizes(frames)
    try:
        return outline_of(processor, settings, len(frames), frames[0].size, device)
    except SizeRefused as error:
        refusal = f"{_describe(frames[0])}: {error}; {_advice(error, settings)}"
        if isinstance(error, Unaligned):
            raise Doubted("a picture is not whole tokens", refusal) from None
        raise SizeRefused(refusal) from error


def _check_total(clips: Sequence[Clip], layout: Layout) -> None:
    values = [clip.rows(layout) * layout.columns for clip in clips]
    if sum(values) > MAX_OUTPUT_VALUES:
        largest = clips[values.index(max(values))]
        height, width = largest.geometry.canvas
        raise ValueError(
            f"the output would hold {sum(values):,} values, and the limit is "
            f"{MAX_OUTPUT_VALUES:,}: {largest.frames[0].name} would become {height}x{width}. "
            "Lower min_pixels or max_pixels, or split the batch."
        )


def _warn_if_already_scaled(frame: Frame) -> None:
    # Looking at pixels on a GPU would make the host wait.
    if not frame.dtype.is_floating_point or frame.device != CPU or has_said("rescaling"):
        return
    pixels: Any = frame.load()
    if not hasattr(pixels, "shape"):
        return
    sample = pixels[:, :: frame.size[0] // 16 + 1, :: frame.size[1] // 16 + 1]
    if 0 < sample.max() <= 1:
        say_once(
            f"{frame.name} looks like floats in 0..1, and it is being rescaled again, as upstream "
            "does. Pass do_rescale=False if its values are already scaled.",
            topic="rescaling",
        )


def _decline_odd_frames(videos: Sequence[Sequence[Frame]], settings: Settings) -> None:
    first = videos[0][0]
    for frames in videos:
        for frame in frames:
            if frame.channels != 3:
                raise Declined("the pictures do not have three channels")
            if frame.requires_grad:
                raise Declined("the input requires gradients")
            if frame.dtype != first.dtype:
                raise Declined("the batch mixes dtypes, which upstream promotes")
            if settings.device is None and frame.device != first.device:
                raise Declined("the batch mixes devices")
    if settings.steps.library == "pillow" and first.dtype != torch.uint8:
        raise Declined("Pillow resizes only uint8")


def _device(requested: Any) -> torch.device:
    device = torch.device(requested)
    if device.type == "cpu":
        return CPU
    return device if device.index is not None else torch.empty(0, device=device).device


def plan_job(
    processor: Part, settings: Settings, videos: Sequence[Sequence[Frame]], options: Options
) -> Job:
    first, steps = videos[0][0], settings.steps
    device = first.device if settings.device is None else _device(settings.device)
    outlines = [_outline(processor, settings, frames, device) for frames in videos]
    clips = [Clip(frames, o.geometry) for frames, o in zip(videos, outlines, strict=True)]
    _check_total(clips, settings.layout)
    if steps.scale is not None:
        _warn_if_already_scaled(first)
    _decline_odd_frames(videos, settings)
    if any(outline.shape[1:] != outlines[0].shape[1:] for outline in outlines):
        raise Declined("the pictures' outputs differ in shape")

    # Some classes resize with a filter of their own, whatever the settings say.
    resample = next((o.resample for o in outlines if o.resample is not None), steps.resample)
    steps = steps if resample is steps.resample else with_filter(steps, resample)
    natural_dtype = result_dtype(steps, first.dtype)
    dtype = options.output_dtype or outlines[0].cast or natural_dtype
    plan = Plan(clips, settings.layout, steps, dtype, device, options.cpu_exact or device == CPU)
    if math.prod(plan.shape) != sum([math.prod(outline.shape) for outline in outlines]):
        raise Declined("its output is not of the size that its patches make", surprising=True)
    if plan.resizes:
        check_filter(steps)
    return Job(plan, settings, outlines, choose(plan))
