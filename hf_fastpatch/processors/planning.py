"""Turns a call's frames and resolved settings into a plan, or into a clear refusal."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from ..plan import MAX_OUTPUT_VALUES, Clip, Layout, Plan
from ..sources.frames import CPU, Frame, Size
from . import compat
from .inputs import Reading
from .steps import check_filter, result_dtype, steps_for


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


def reading_for(settings: dict[str, Any], upstream: Any, video: bool = False) -> Reading:
    rgb = settings["do_normalize"] and np.shape(settings["image_mean"]) == (3,)
    convert_rgb = bool(settings["do_convert_rgb"])
    return Reading(upstream, convert_rgb, settings["input_data_format"], bool(rgb), video)


def layout_in(settings: dict[str, Any]) -> Layout:
    names = ("patch_size", "merge_size", "temporal_patch_size")
    for name in names:
        if not isinstance(settings[name], int | np.integer) or settings[name] < 1:
            raise ValueError(f"{name} must be a positive integer, not {settings[name]!r}")
    return Layout(*(int(settings[name]) for name in names))


def _check_constants(settings: dict[str, Any]) -> None:
    if not settings["do_normalize"]:
        return
    if not all(np.ravel(settings["image_std"]).astype(np.float32)):
        raise ValueError(
            f"image_std={settings['image_std']} holds a zero, and normalising divides by it; "
            "give the checkpoint's values, or pass do_normalize=False"
        )
    if settings["do_rescale"] and not settings["rescale_factor"]:
        raise ValueError("rescale_factor is 0; give 1 / 255, or pass do_rescale=False")


def _describe(frame: Frame) -> str:
    return f"{frame.name} is {frame.size[0]}x{frame.size[1]} (height x width)"


def _resized(
    frames: Sequence[Frame], settings: dict[str, Any], block: int, rule: Callable[..., Size]
) -> Size:
    first = frames[0]
    for frame in frames:
        if frame.size != first.size:
            raise ValueError(
                f"{_describe(frame)}, but {_describe(first)}; give a video's frames one size"
            )
    height, width = first.size
    if not settings["do_resize"]:
        if height % block or width % block:
            raise ValueError(
                f"{_describe(first)}, but with do_resize=False both sides must be multiples of "
                f"{block} (patch_size * merge_size); resize it first, or pass do_resize=True"
            )
        return first.size
    size = settings["size"]
    if size["shortest_edge"] is None or size["longest_edge"] is None:
        raise ValueError(
            "size must hold 'shortest_edge' and 'longest_edge', the fewest and the most pixels; "
            f"got {size}"
        )
    try:
        resized = rule(len(frames), height, width)
    except (ArithmeticError, ValueError) as error:
        advice = "crop or pad it" if "aspect" in str(error) else f"check it against size={size}"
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
            f"{largest.resized[0]}x{largest.resized[1]}. Lower min_pixels or max_pixels, or "
            "split the batch."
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


def _left_to_upstream(
    frames: Sequence[Frame], settings: dict[str, Any], pillow: bool
) -> str | None:
    if any(frame.channels != 3 for frame in frames):
        return "the pictures do not have three channels"
    if any(frame.requires_grad for frame in frames):
        return "the input requires gradients"
    dtypes = {frame.dtype for frame in frames}
    if len(dtypes) > 1:
        return "the batch mixes dtypes, which upstream promotes"
    if pillow and dtypes != {torch.uint8}:
        return "Pillow resizes only uint8"
    if settings.get("device") is None and len({frame.device for frame in frames}) > 1:
        return "the batch mixes devices"
    if settings["do_normalize"]:
        for name in ("image_mean", "image_std"):
            if np.shape(settings[name]) not in ((), (1,), (3,)):
                raise ValueError(
                    f"{name}={settings[name]} must be one value, or one for each of RGB"
                )
    return None


def _device(requested: Any, first: Frame) -> torch.device:
    device = first.device if requested is None else torch.device(requested)
    if device.type == "cpu":
        return CPU
    return device if device.index is not None else torch.empty(0, device=device).device


def plan_call(
    videos: Sequence[Sequence[Frame]],
    settings: dict[str, Any],
    options: Options,
    rule: Callable[[int, int, int], Size],
    pillow: bool = False,
) -> Call:
    """`rule` gives the resized size of a number of frames of a height and width."""
    layout = layout_in(settings)
    _check_constants(settings)
    clips = [Clip(frames, _resized(frames, settings, layout.block, rule)) for frames in videos]
    _check_total(clips, layout)
    frames = [frame for video in videos for frame in video]
    if settings["do_rescale"]:
        _warn_if_already_scaled(frames[0])
    if reason := _left_to_upstream(frames, settings, pillow):
        return Call(reason=reason)

    scale = settings["rescale_factor"] if settings["do_rescale"] else None
    constants = (settings["image_mean"], settings["image_std"]) if settings["do_normalize"] else ()
    steps = steps_for(pillow, compat.resample_in(settings), scale, *constants)
    device = CPU if pillow else _device(settings.get("device"), frames[0])
    dtype = options.output_dtype or result_dtype(steps, frames[0].dtype)
    plan = Plan(clips, layout, steps, dtype, device, options.cpu_exact or device == CPU)
    if plan.resizes:
        check_filter(steps)
    return Call(plan, return_tensors=settings.get("return_tensors"))
