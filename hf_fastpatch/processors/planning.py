"""Turns a call's frames and resolved settings into a plan, or into a clear refusal."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..pictures import Size
from ..plan import CPU, MAX_OUTPUT_VALUES, Clip, Frame, Geometry, Layout, Plan
from .settings import Settings
from .steps import check_filter, result_dtype

# From a number of frames, a height and a width to the resized size.
SizeRule = Callable[[int, int, int], Size]


class Options(NamedTuple):
    """The call options that upstream does not have."""

    output_dtype: torch.dtype | None
    cpu_exact: bool


@dataclass
class Call:
    """A planned call. Without a plan, upstream's own code has to run, for the given reason."""

    plan: Plan | None = None
    reason: str | None = None
    return_tensors: Any = None
    extras: dict[str, Any] = field(default_factory=dict)


def _describe(frame: Frame) -> str:
    return f"{frame.name} is {frame.size[0]}x{frame.size[1]} (height x width)"


def _resized(frames: Sequence[Frame], settings: Settings, rule: SizeRule) -> Size:
    first = frames[0]
    for frame in frames:
        if frame.size != first.size:
            raise ValueError(
                f"{_describe(frame)}, but {_describe(first)}; give a video's frames one size"
            )
    (height, width), block = first.size, settings.layout.block
    if settings.budget is None:
        if height % block or width % block:
            raise ValueError(
                f"{_describe(first)}, but with do_resize=False both sides must be multiples of "
                f"{block} (patch_size * merge_size); resize it first, or pass do_resize=True"
            )
        return first.size
    try:
        resized = rule(len(frames), height, width)
    except (ArithmeticError, ValueError) as error:
        advice = "crop or pad it" if "aspect" in str(error) else "check min_pixels and max_pixels"
        raise ValueError(f"{_describe(first)}: {error}; {advice}") from error
    if 0 in resized:
        raise ValueError(f"{_describe(first)} and would shrink to nothing; raise min_pixels")
    return resized


def _check_total(clips: Sequence[Clip], layout: Layout) -> None:
    values = [math.prod(clip.grid(layout)) * layout.columns for clip in clips]
    if sum(values) > MAX_OUTPUT_VALUES:
        largest = clips[values.index(max(values))]
        raise ValueError(
            f"the output would hold {sum(values):,} values, and the limit is "
            f"{MAX_OUTPUT_VALUES:,}: {largest.frames[0].name} would become "
            f"{largest.geometry.resized[0]}x{largest.geometry.resized[1]}. "
            "Lower min_pixels or max_pixels, or split the batch."
        )


_warned_of_rescaling = False


def _warn_if_already_scaled(frame: Frame) -> None:
    global _warned_of_rescaling
    # Looking at pixels on a GPU would make the host wait.
    if _warned_of_rescaling or not frame.dtype.is_floating_point or frame.device != CPU:
        return
    pixels: Any = frame.load()
    sample = pixels[:, :: frame.size[0] // 16 + 1, :: frame.size[1] // 16 + 1]
    if 0 < sample.max() <= 1:
        _warned_of_rescaling = True
        warnings.warn(
            f"{frame.name} looks like floats in 0..1, and it is being rescaled again, as upstream "
            "does. Pass do_rescale=False if its values are already scaled.",
            stacklevel=2,
        )


def _left_to_upstream(frames: Sequence[Frame], settings: Settings) -> str | None:
    first = frames[0]
    for frame in frames:
        if frame.channels != 3:
            return "the pictures do not have three channels"
        if frame.requires_grad:
            return "the input requires gradients"
        if frame.dtype != first.dtype:
            return "the batch mixes dtypes, which upstream promotes"
        if settings.device is None and frame.device != first.device:
            return "the batch mixes devices"
    if settings.steps.library == "pillow" and first.dtype != torch.uint8:
        return "Pillow resizes only uint8"
    return None


def _device(requested: Any) -> torch.device:
    device = torch.device(requested)
    if device.type == "cpu":
        return CPU
    return device if device.index is not None else torch.empty(0, device=device).device


def plan_call(
    videos: Sequence[Sequence[Frame]], settings: Settings, options: Options, rule: SizeRule
) -> Call:
    clips = [Clip(f, Geometry(*[_resized(f, settings, rule)] * 2)) for f in videos]
    _check_total(clips, settings.layout)
    first, steps = videos[0][0], settings.steps
    if steps.scale is not None:
        _warn_if_already_scaled(first)
    if reason := _left_to_upstream([frame for video in videos for frame in video], settings):
        return Call(reason=reason)

    device = first.device if settings.device is None else _device(settings.device)
    natural_dtype = result_dtype(steps, first.dtype)
    dtype = options.output_dtype or natural_dtype
    plan = Plan(clips, settings.layout, steps, dtype, device, options.cpu_exact or device == CPU)
    if plan.resizes:
        check_filter(steps)
    return Call(plan, return_tensors=settings.return_tensors)
