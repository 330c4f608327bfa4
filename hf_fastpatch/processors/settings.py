"""One call's settings: upstream's resolved arguments, checked, in the form that planning needs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..plan import Layout
from . import compat
from .inputs import Reading
from .steps import PillowSteps, TorchSteps, steps_for


@dataclass(frozen=True, slots=True)
class Settings:
    layout: Layout
    budget: tuple[int, int] | None  # the fewest and the most pixels; None when not resizing
    reading: Reading
    steps: TorchSteps | PillowSteps
    device: Any
    return_tensors: Any


def _layout(arguments: dict[str, Any]) -> Layout:
    names = ("patch_size", "merge_size", "temporal_patch_size")
    for name in names:
        if not isinstance(arguments[name], int | np.integer) or arguments[name] < 1:
            raise ValueError(f"{name} must be a positive integer, not {arguments[name]!r}")
    return Layout(*(int(arguments[name]) for name in names))


def _budget(size: Any) -> tuple[int, int]:
    if size["shortest_edge"] is None or size["longest_edge"] is None:
        raise ValueError(
            "size must hold 'shortest_edge' and 'longest_edge', the fewest and the most pixels; "
            f"got {size}"
        )
    return size["shortest_edge"], size["longest_edge"]


def _steps(arguments: dict[str, Any], pillow: bool) -> TorchSteps | PillowSteps:
    scale = arguments["rescale_factor"] if arguments["do_rescale"] else None
    if not arguments["do_normalize"]:
        return steps_for(pillow, compat.resample_in(arguments), scale)
    mean, std = arguments["image_mean"], arguments["image_std"]
    if not np.asarray(std).astype(np.float32).all():
        raise ValueError(
            f"image_std={std} holds a zero, and normalising divides by it; "
            "give the checkpoint's values, or pass do_normalize=False"
        )
    if scale == 0:
        raise ValueError("rescale_factor is 0; give 1 / 255, or pass do_rescale=False")
    return steps_for(pillow, compat.resample_in(arguments), scale, mean, std)


def settings_from(arguments: dict[str, Any], pillow: bool = False, video: bool = False) -> Settings:
    steps = _steps(arguments, pillow)
    reading = Reading(
        compat.ImageProcessorPil if pillow else compat.ImageProcessor,
        bool(arguments["do_convert_rgb"]),
        arguments["input_data_format"],
        normalizes_rgb=np.shape(steps.mean) == (3,),
        video=video,
    )
    return Settings(
        _layout(arguments),
        _budget(arguments["size"]) if arguments["do_resize"] else None,
        reading,
        steps,
        "cpu" if pillow else arguments.get("device"),
        arguments.get("return_tensors"),
    )
