"""One call's settings: upstream's resolved arguments, checked, in the form that planning needs."""

import math
from dataclasses import dataclass, field
from enum import Enum
from numbers import Number
from typing import Any

import numpy as np

from ...plan.plans import Layout
from .. import compat
from ..families import Family
from ..guards.overrides import ClassState, Declined
from .arithmetic import PillowSteps, TorchSteps, steps_for

# These choose frames, or say how inputs are to be read; probes bring their own.
NOT_PROBED = ("video_metadata", "fps", "num_frames", "input_data_format", "device")
# The probes have budgets of their own, and a factor is the self-check's business.
BUDGETS = (
    *("min_pixels", "max_pixels", "max_soft_tokens", "min_image_tokens", "max_image_tokens"),
    *("max_patches", "max_num_patches"),
)
_WITHOUT_WAY_OF_THEIR_OWN = {*NOT_PROBED, *BUDGETS, "rescale_factor"}


@dataclass(slots=True)
class Settings:
    state: ClassState
    family: Family
    heard: compat.Heard
    layout: Layout
    token: tuple[int, int]  # its depth and its side, in patches
    steps: TorchSteps | PillowSteps
    resizes: bool
    convert_rgb: bool
    data_format: str | None
    device: Any
    return_tensors: Any
    kind: object  # equal for calls that take the same way through upstream's code
    outlines: dict[object, Any] = field(default_factory=dict)  # planning's, by input size

    @property
    def token_pixels(self) -> int:
        """The side of the smallest canvas that every class can cut."""
        return math.lcm(self.layout.block, self.layout.patch * self.token[1])


def _number(processor: Any, arguments: dict[str, Any], name: str | None) -> int:
    if name is None:
        return 1
    value = arguments[name] if name in arguments else getattr(processor, name, 1)
    if not isinstance(value, (int, np.integer)) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return int(value)


def layout_of(family: Family, processor: Any, arguments: dict[str, Any]) -> Layout:
    patch = math.prod(_number(processor, arguments, name) for name in family.patch)
    merge, temporal = (_number(processor, arguments, n) for n in (family.merge, family.temporal))
    return Layout(patch, merge, temporal, family.channels_last)


def token_of(family: Family, processor: Any, arguments: dict[str, Any]) -> tuple[int, int]:
    """A token's depth and its side, in patches."""
    depth, side = family.token_depth, family.token_side
    return _number(processor, arguments, depth), _number(processor, arguments, side)


def _steps(state: ClassState, arguments: dict[str, Any]) -> TorchSteps | PillowSteps:
    scale = arguments["rescale_factor"] if arguments["do_rescale"] else None
    if not arguments["do_normalize"]:
        return steps_for(state, compat.resample_in(arguments), scale)
    mean, std = arguments["image_mean"], arguments["image_std"]
    if not np.asarray(std).astype(np.float32).all():
        raise ValueError(
            f"image_std={std} holds a zero, and normalising divides by it; "
            "give the checkpoint's values, or pass do_normalize=False"
        )
    if scale == 0:
        raise ValueError("rescale_factor is 0; give 1 / 255, or pass do_rescale=False")
    return steps_for(state, compat.resample_in(arguments), scale, mean, std)


def _switches(processor: Any, arguments: dict[str, Any]) -> frozenset[tuple[str, Any]]:
    """Any number may change the layout, whether it is passed or is read from the instance."""
    return frozenset(
        (name, value)
        for name, value in (*vars(processor).items(), *arguments.items())
        if name not in _WITHOUT_WAY_OF_THEIR_OWN
        and (value is None or isinstance(value, (Number, str, Enum)))
    )


def resolve(processor: Any, state: ClassState, kwargs: dict[str, Any]) -> Settings:
    resample = kwargs.get("resample", getattr(processor, "resample", None))
    if isinstance(resample, int) and not 0 <= resample <= 5:
        raise ValueError(f"resample={resample} is not a filter; use a PIL.Image.Resampling")
    try:
        heard = state.twins.listen(processor, kwargs)
    except Exception as error:  # if the call itself is at fault, upstream now says so
        raise Declined(f"its settings could not be resolved ({error!r})", True) from error
    family, arguments = processor._family, {**heard.arguments, **heard.preparation}
    try:
        layout, steps = layout_of(family, processor, arguments), _steps(state, arguments)
        return Settings(
            state,
            family,
            heard,
            layout,
            token_of(family, processor, arguments),
            steps,
            bool(arguments["do_resize"]),
            bool(arguments["do_convert_rgb"]),
            arguments["input_data_format"],
            "cpu" if steps.library == "pillow" else arguments.get("device"),
            arguments.get("return_tensors"),
            (layout, steps.filter, _switches(processor, arguments)),
        )
    except KeyError as error:
        raise Declined(f"this version of transformers has no setting {error}", True) from error
