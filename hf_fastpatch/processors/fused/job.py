"""A job, and the checks that every kind of job makes of its frames."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ...engines.choice import Choice
from ...engines.running import run
from ...plan.pictures import Array
from ...plan.plans import CPU, MAX_OUTPUT_VALUES, Clip, Frame, Layout, Plan
from ...report.messages import has_said, say_once
from ...sources.arrays import is_array
from ..call import Call, Unsupported
from ..options import checked_out
from .settings import Settings


class InputKind(NamedTuple):
    """What about the input can change the way through upstream's code."""

    floats: bool = False
    # Whether the channels are innermost in memory. None where upstream's strides do not follow it.
    interleaved: bool | None = None


@dataclass(slots=True)
class Job:
    """A plan for an engine, and the way to make upstream's whole result from its output."""

    plan: Plan
    settings: Settings
    choice: Choice
    shape: tuple[int, ...]  # of the pixel values
    assemble: Callable[[torch.Tensor, bool], Any]  # the result, from those and `interleaves`
    input_kind: InputKind
    was_too_short: bool = False  # upstream would refuse each video for having so few frames
    interleaves: bool = False  # upstream's planes have their channels innermost in memory
    metadata: object = None  # of the videos, if the call asks for it
    # Where the plan's clips are tiles: each input with its largest size, and what makes the tiles.
    inputs: Sequence[Clip] = ()
    prepare: Callable[[], object] | None = None

    @property
    def pictures(self) -> int:
        return sum([len(clip.frames) for clip in self.inputs or self.plan.clips])

    def _result(self, values: torch.Tensor, interleaves: bool = False) -> Any:
        result = self.assemble(values, interleaves)
        if self.metadata is not None:
            result["video_metadata"] = self.metadata
        return result

    def run(self, out: Array | None = None) -> Any:
        plan, shape = self.plan, self.shape
        if self.prepare:
            self.prepare()
        if out is None:
            values = run(plan, self.choice)
            # Detached, a view is a tensor in its own right, as upstream's is.
            values = values if shape == plan.shape else values.view(shape).detach()
            return self._result(values, self.interleaves)
        values = checked_out(out, shape, plan.output_dtype, plan.device)
        torch.autograd.graph.increment_version(values)  # a graph that saved it must find out
        run(plan, self.choice, values.view(plan.shape))
        return self._result(values)

    def without_values(self) -> Any:
        """The result with pixel values that are all one zero, and so take no memory."""
        zero = torch.zeros((), dtype=self.plan.output_dtype, device=CPU)
        return self._result(zero.expand(self.shape))


def copied(value: Any) -> Any:
    """A cached output, in memory of its own."""
    if isinstance(value, list):
        return [copied(item) for item in value]
    if isinstance(value, torch.Tensor):
        return value.clone()
    return value.copy() if is_array(value) else value


def describe(frame: Frame) -> str:
    return f"{frame.name} is {frame.size[0]}x{frame.size[1]} (height x width)"


def check_sizes(frames: Sequence[Frame]) -> None:
    first = frames[0]
    for frame in frames:
        if frame.size != first.size:
            raise ValueError(
                f"{describe(frame)}, but {describe(first)}; give a video's frames one size"
            )


def check_total(call: Call, clips: Sequence[Clip], layout: Layout) -> None:
    values = [clip.rows(layout) * layout.columns for clip in clips]
    # Planning alone makes no output, so only a picture that is too large by itself stops it.
    if (max if call.plans_only else sum)(values) > MAX_OUTPUT_VALUES:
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


def check_frames(call: Call, videos: Sequence[Sequence[Frame]], settings: Settings) -> None:
    first = videos[0][0]
    if settings.ops.scale is not None and not call.plans_only:
        _warn_if_already_scaled(first)
    for frames in videos:
        for frame in frames:
            if frame.channels != 3:
                raise Unsupported("the pictures do not have three channels")
            if frame.requires_grad:
                raise Unsupported("the input requires gradients")
            if frame.dtype != first.dtype:
                raise Unsupported("the batch mixes dtypes, which upstream promotes")
            if settings.device is None and frame.device != first.device:
                raise Unsupported("the batch mixes devices")
    if settings.ops.library == "pillow" and first.dtype != torch.uint8:
        raise Unsupported("Pillow resizes only uint8")


def device_of(settings: Settings, first: Frame) -> torch.device:
    if settings.device is None:
        return first.device
    device = torch.device(settings.device)
    if device.type == "cpu":
        return CPU
    return device if device.index is not None else torch.empty(0, device=device).device
