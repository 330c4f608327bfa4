"""One call's settings: upstream's resolved arguments, checked, in the form that planning needs."""

import copy
import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from ...common.caching import Cache, frozen
from ...common.probes import fork_lock
from ...common.wrapping import run_on_copy
from ...plan.plans import Layout
from ...scope import upstream_only
from .. import compat
from ..call import Call, InvalidSetting, Keywords, SubProcessor, Unsupported
from ..class_state import ClassState
from ..families import Family
from ..options import leaves
from .reference import ProcessorOps, ops_for

_DEPRECATED = frozenset(("min_pixels", "max_pixels"))


@dataclass(slots=True)
class Settings:
    arguments: Keywords  # that upstream passes to its `_preprocess`
    layout: Layout
    token_shape: tuple[int, int]  # the depth and the side of one vision token, in patches
    ops: ProcessorOps
    resizes: bool
    device: str | torch.device | None
    return_tensors: str | None
    sampling: Keywords  # for video: the metadata that was given, the sampler, and what to return
    # What depends on these settings alone: each input size's dry run, and the probes' results.
    derived: Cache[Any] = field(default_factory=partial(Cache, 512))

    @property
    def token_pixels(self) -> int:
        """The side of the smallest canvas that every class can cut."""
        return math.lcm(self.layout.block, self.layout.patch * self.token_shape[1])


def _number(processor: SubProcessor, arguments: Keywords, name: str | None) -> int:
    if name is None:
        return 1
    value = arguments[name] if name in arguments else getattr(processor, name, 1)
    if not isinstance(value, (int, np.integer)) or value < 1:
        raise InvalidSetting(f"{name} must be a positive integer, not {value!r}")
    return int(value)


def layout_of(family: Family, processor: SubProcessor, arguments: Keywords) -> Layout:
    patch = math.prod(_number(processor, arguments, name) for name in family.patch)
    merge, temporal = (_number(processor, arguments, n) for n in (family.merge, family.temporal))
    return Layout(patch, merge, temporal, family.channels_last, not family.patch)


def token_of(family: Family, processor: SubProcessor, arguments: Keywords) -> tuple[int, int]:
    """A token's depth and its side, in patches."""
    depth, side = family.token_depth, family.token_side
    return _number(processor, arguments, depth), _number(processor, arguments, side)


def _ops(state: ClassState, arguments: Keywords) -> ProcessorOps:
    resample = compat.resample_in(arguments)
    if not (resample is None or isinstance(resample, (int, str, Enum))):
        raise Unsupported(f"resample is a {type(resample).__name__}")
    # A tensor could be changed after we have made a table of its values.
    constants = leaves([arguments[name] for name in ("rescale_factor", "image_mean", "image_std")])
    if any(map(torch.is_tensor, constants)) or isinstance(constants[0], np.ndarray):
        raise Unsupported("a constant for normalising is a tensor or an array")
    scale = arguments["rescale_factor"] if arguments["do_rescale"] else None
    if not arguments["do_normalize"]:
        return ops_for(state, resample, scale)
    mean, std = arguments["image_mean"], arguments["image_std"]
    if not np.asarray(std).astype(np.float32).all():
        raise InvalidSetting(
            f"image_std={std} holds a zero, and normalising divides by it; "
            "give the checkpoint's values, or pass do_normalize=False"
        )
    if scale == 0:
        raise InvalidSetting("rescale_factor is 0; give 1 / 255, or pass do_rescale=False")
    return ops_for(state, resample, scale, mean, std)


def _capture_arguments(call: Call) -> tuple[Keywords, Keywords]:
    """Runs upstream's `preprocess` on a copy whose working methods only note their arguments.

    Returns those of the last method, and those of the earlier ones that a video processor has.
    """
    if compat.goes_image_by_image(call.state.upstream):
        return compat.arguments_for_one(call.processor, call.kwargs), {}
    last: Keywords = {}
    earlier: Keywords = {}

    def note(into: Keywords, result: object, /, *_: object, **arguments: object) -> object:
        into.update({name: value for name, value in arguments.items() if name != "videos"})
        return result

    note_last = partial(note, last, transformers.BatchFeature())
    methods: Keywords = {"_preprocess_image_like_inputs": note_last}
    if call.state.family.is_video:
        methods = {
            "sample_frames": getattr(call.processor, "sample_frames", None),
            "_decode_and_sample_videos": partial(note, earlier, ([], None)),
            "_prepare_input_videos": partial(note, earlier, []),
            "_preprocess": note_last,
        }

    def preprocess(processor: SubProcessor) -> Any:
        return upstream_only(
            lambda: call.original(processor, call.inputs, *call.args, **call.kwargs)
        )

    with fork_lock:  # upstream's validation imports a module at every call, so a fork has to wait
        result = run_on_copy(call.processor, preprocess, **methods)
    if not last:
        raise Unsupported("this version of transformers has other methods", should_warn=True)
    return last, {**earlier, "return_metadata": "video_metadata" in result}


def _resolve(call: Call, is_cached: bool) -> Settings:
    arguments, earlier = _capture_arguments(call)
    if is_cached:  # they include the processor's own `size`, which its user may edit later
        arguments = copy.deepcopy(arguments)
    given = {**arguments, **earlier}
    ops, described = _ops(call.state, given), (call.state.family, call.processor, given)
    device = "cpu" if ops.library == "pillow" else given.get("device")
    geometry = layout_of(*described), token_of(*described)
    return Settings(
        arguments,
        *geometry,
        ops,
        bool(given["do_resize"]),
        device,
        given.get("return_tensors"),
        earlier,
    )


def _key(call: Call) -> Hashable | None:
    """All that a call's settings are resolved from. None if they have to be resolved each time."""
    processor, kwargs, state = call.processor, call.kwargs, call.state
    if state.family.is_video or not state.is_cacheable:
        return None
    # Upstream warns of these, and of keywords that it does not know, at every call.
    declared = kwargs and compat.declared_keywords(processor).keys()
    if declared and not (_DEPRECATED.isdisjoint(kwargs) and kwargs.keys() <= declared):
        return None
    # A default device is a mode of torch, and asking whether there is one is far quicker.
    device = torch.overrides.has_torch_function((None,)) and torch.empty(0).device
    defaults = [getattr(processor, name) for name in state.mutable_defaults]
    try:
        values = frozen(vars(processor)), frozen(kwargs), (defaults and frozen(defaults)) or None
    except TypeError:
        return None
    return state, len(call.args), values, torch.get_default_dtype(), device


settings_cache: Cache[Settings] = Cache(256)


def resolve_settings(call: Call) -> Settings:
    """Argument validation is a large part of a small call, so it is cached by value."""
    if (key := _key(call)) is None:
        return _resolve(call, is_cached=False)
    return settings_cache.get(key, partial(_resolve, call, is_cached=True))
