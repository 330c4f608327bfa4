"""One call's settings: upstream's resolved arguments, checked, in the form that planning needs."""

import math
from dataclasses import dataclass, field, is_dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch

from ...plan.plans import Layout
from .. import compat
from ..call import Call, InputKind, Keywords, SubProcessor
from ..families import Family
from ..options import leaves
from ..overrides import BadSetting, ClassState, Unsupported
from .reference import PillowSteps, TorchSteps, steps_for

_ATOMS = frozenset((type(None), bool, int, float, str, torch.dtype, torch.device))
_DEPRECATED = frozenset(("min_pixels", "max_pixels"))
_REMEMBERED_SIZES = 512


@dataclass(slots=True)
class Settings:
    state: ClassState
    arguments: Keywords  # of upstream's `_preprocess`
    args: tuple[None, ...]  # which come before those
    layout: Layout
    token: tuple[int, int]  # its depth and its side, in patches
    ops: TorchSteps | PillowSteps
    resizes: bool
    device: str | torch.device | None
    return_tensors: str | None
    outlines: dict[object, Any] = field(default_factory=dict)  # by input size
    checked: dict[InputKind, bool] = field(default_factory=dict)  # by the conformance check

    def remember(self, key: object, outline: object) -> None:
        if len(self.outlines) >= _REMEMBERED_SIZES:
            self.outlines.clear()
        self.outlines[key] = outline

    @property
    def token_pixels(self) -> int:
        """The side of the smallest canvas that every class can cut."""
        return math.lcm(self.layout.block, self.layout.patch * self.token[1])


def _number(processor: SubProcessor, arguments: Keywords, name: str | None) -> int:
    if name is None:
        return 1
    value = arguments[name] if name in arguments else getattr(processor, name, 1)
    if not isinstance(value, (int, np.integer)) or value < 1:
        raise BadSetting(f"{name} must be a positive integer, not {value!r}")
    return int(value)


def layout_of(family: Family, processor: SubProcessor, arguments: Keywords) -> Layout:
    patch = math.prod(_number(processor, arguments, name) for name in family.patch)
    merge, temporal = (_number(processor, arguments, n) for n in (family.merge, family.temporal))
    return Layout(patch, merge, temporal, family.channels_last, family.planar)


def token_of(family: Family, processor: SubProcessor, arguments: Keywords) -> tuple[int, int]:
    """A token's depth and its side, in patches."""
    depth, side = family.token_depth, family.token_side
    return _number(processor, arguments, depth), _number(processor, arguments, side)


def _steps(state: ClassState, arguments: Keywords) -> TorchSteps | PillowSteps:
    resample = compat.resample_in(arguments)
    if not (resample is None or isinstance(resample, (int, str, Enum))):
        raise Unsupported(f"resample is a {type(resample).__name__}")
    # A tensor could be changed after we have made a table of its values.
    constants = leaves([arguments[name] for name in ("rescale_factor", "image_mean", "image_std")])
    if any(map(torch.is_tensor, constants)) or isinstance(constants[0], np.ndarray):
        raise Unsupported("a constant for normalising is a tensor or an array")
    scale = arguments["rescale_factor"] if arguments["do_rescale"] else None
    if not arguments["do_normalize"]:
        return steps_for(state, resample, scale)
    mean, std = arguments["image_mean"], arguments["image_std"]
    if not np.asarray(std).astype(np.float32).all():
        raise BadSetting(
            f"image_std={std} holds a zero, and normalising divides by it; "
            "give the checkpoint's values, or pass do_normalize=False"
        )
    if scale == 0:
        raise BadSetting("rescale_factor is 0; give 1 / 255, or pass do_rescale=False")
    return steps_for(state, resample, scale, mean, std)


def resolve(call: Call, arguments: Keywords, preparation: Keywords | None = None) -> Settings:
    """`preparation` holds what upstream gave to the steps before its last."""
    state, processor, given = call.state, call.processor, {**arguments, **(preparation or {})}
    ops = _steps(state, given)
    return Settings(
        state,
        arguments,
        call.args,
        layout_of(state.family, processor, given),
        token_of(state.family, processor, given),
        ops,
        bool(given["do_resize"]),
        "cpu" if ops.library == "pillow" else given.get("device"),
        given.get("return_tensors"),
    )


def frozen(value: Any) -> object:
    """Equal only for values of equal types. Raises TypeError for one that might change unseen."""
    kind = type(value)
    if kind is dict:
        return *value, frozen(tuple(value.values()))
    if kind is tuple or kind is list:
        types = tuple(map(type, value))
        if _ATOMS.issuperset(types):
            return kind, types, *value
        return kind, types, *[v if type(v) in _ATOMS else frozen(v) for v in value]
    if isinstance(value, Enum):
        return value
    if is_dataclass(kind):
        return frozen(vars(value))
    raise TypeError(kind)


def key_of(call: Call) -> object:
    """All that a call's settings are resolved from. None if they have to be resolved each time."""
    processor, kwargs = call.processor, call.kwargs
    if not call.state.is_cacheable:
        return None
    # Upstream warns of these, and of keywords that it does not know, at every call.
    declared = kwargs and compat.declared_keywords(processor).keys()
    if declared and not (_DEPRECATED.isdisjoint(kwargs) and kwargs.keys() <= declared):
        return None
    # A default device is a mode of torch, and asking whether there is one is far quicker.
    device = torch.overrides.has_torch_function((None,)) and torch.empty(0).device
    try:
        defaults = frozen([getattr(processor, name) for name in call.state.mutable_defaults])
        return frozen(vars(processor)), defaults, frozen(kwargs), torch.get_default_dtype(), device
    except TypeError:
        return None
