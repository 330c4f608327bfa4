"""Gives a processor our subclasses: `swap_in`, and the steps by which loading does it.

A full processor keeps its class, because tools test for that exactly. Its few steps are set on the
instance, and its copies get their own.
"""

import sys
from functools import cache, wraps
from types import MethodType
from typing import TYPE_CHECKING, Any, TypeVar

from ..common.wrapping import Function, unpatched
from ..processors import compat, full, saving
from ..processors.call import is_attached
from ..processors.classes import FastPatchMixin, import_name, ours_for
from ..processors.options import INSTANCE_OPTIONS
from ..processors.overrides import state_of
from .patching import cannot_attach
from .switching import SUBCLASSES, attach_in_place, attach_to_call, switched_on

if TYPE_CHECKING:
    from transformers import ProcessorMixin

Processor = TypeVar("Processor")


def needs_upstreams_type() -> bool:
    """SGLang has a GPU kernel for upstream's exact class, and gives any other class other bits."""
    return "sglang" in sys.modules


def _register(_: Function, processor: "ProcessorMixin", auto_class: object = None) -> None:
    """The full processor is upstream's own, so its parts are what there is to publish."""
    for part in filter(saving.covers, full.parts_of(processor)):
        saving.register(part)


def _own_attributes(processor: "ProcessorMixin") -> dict[str, object]:
    ours = _methods(processor.__class__).values()
    attributes = vars(processor).items()
    return {k: v for k, v in attributes if not (isinstance(v, MethodType) and v.__func__ in ours)}


def _to_dict(upstream: Function, processor: "ProcessorMixin", *args: Any, **kwargs: Any) -> Any:
    """Upstream deep-copies the attributes, and through our methods would copy the tokenizer."""
    return upstream(compat.copy_of(type(processor), **_own_attributes(processor)), *args, **kwargs)


def _reduce(_: Function, processor: "ProcessorMixin", protocol: int) -> tuple[object, ...]:
    return _connected_blank, (type(processor),), _own_attributes(processor)


def _connected_blank(cls: type) -> "ProcessorMixin":
    _connect(processor := compat.bare(cls))
    return processor


def merge_kwargs(
    upstream: Function, processor: "ProcessorMixin", /, *args: Any, **kwargs: Any
) -> Any:
    """Each model's `__call__` comes here. Our step before that cannot be set on an instance."""
    attach_to_call(type(processor))
    return full.merge_kwargs(upstream, processor, *args, **kwargs)


@cache
def _methods(cls: Any) -> dict[str, Function]:
    def before(name: str, step: Function) -> Function:
        @wraps(getattr(cls, name))
        def method(*args: Any, **kwargs: Any) -> Any:
            inherited = getattr(cls, name)
            if unpatched(inherited) is not inherited:  # the class has this step already
                return inherited(*args, **kwargs)
            return step(inherited, *args, **kwargs)

        return method

    steps: dict[str, Function] = {**full.STEPS, "_merge_kwargs": merge_kwargs, "to_dict": _to_dict}
    steps["__reduce_ex__"] = _reduce
    if cls.__module__.startswith("transformers."):  # anyone else's class publishes itself
        steps["register_for_auto_class"] = _register
    return {name: before(name, step) for name, step in steps.items() if hasattr(cls, name)}


def _connect(processor: "ProcessorMixin") -> None:
    for name, method in _methods(processor.__class__).items():
        vars(processor).setdefault(name, MethodType(method, processor))


def from_dict(upstream: Function, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """Every way of loading an image or video processor ends here."""
    if (state := state_of(cls)) is None:
        return upstream(cls, *args, **kwargs)
    # diffusers writes the module of its CLIP processor into each pipeline that it saves.
    is_recorded = state.family.planar and not state.family.is_video and "diffusers" in sys.modules
    if SUBCLASSES in switched_on() and not needs_upstreams_type() and not is_recorded:
        try:
            cls = ours_for(cls) or cls
        except Exception as error:
            cannot_attach(cls.__name__, error)
    options = {name: kwargs.pop(name) for name in INSTANCE_OPTIONS if name in kwargs}
    result = upstream(cls, *args, **kwargs)
    for name, value in options.items():
        setattr(result[0] if isinstance(result, tuple) else result, name, value)
    return result


def full_init(
    upstream: Function, processor: "ProcessorMixin", /, *args: Any, **kwargs: Any
) -> None:
    upstream(processor, *args, **kwargs)
    parts = full.parts_of(processor)
    if any(state_of(type(part)) for part in parts):
        # Loading gives the tokenizer the same keywords, and it would save them, or fail to.
        for name in INSTANCE_OPTIONS:
            getattr(getattr(processor, "tokenizer", None), "init_kwargs", {}).pop(name, None)
    if any(isinstance(part, FastPatchMixin) for part in parts):
        _connect(processor)


def swap_in(processor: Processor) -> Processor:
    """Convert a loaded processor, or its image or video part, in place, and return it."""
    is_full = isinstance(processor, compat.ProcessorMixin)
    states = [
        (part, state)
        for part in (full.parts_of(processor) if is_full else [processor])
        if (state := state_of(type(part)))
    ]
    if not states:
        raise TypeError(
            f"swap_in does not support {type(processor).__name__}: it is not, and has no, fused "
            "image or video processor. Nothing was changed. enable() speeds up any other."
        )
    if needs_upstreams_type():
        attach_in_place()
        return processor
    swaps = [(part, state) for part, state in states if not isinstance(part, FastPatchMixin)]
    for part, state in swaps:
        if type(part) is not state.upstream:
            raise TypeError(
                f"{type(part).__name__} is a subclass of upstream's processor, and swapping would "
                f"drop its own code; call enable(), or derive it from "
                f"{import_name(state.upstream)}. Nothing was changed."
            )
    for part, state in swaps:
        part.__class__ = ours_for(state.upstream)
    if is_full:
        _connect(processor)
    return processor


def swapped_copy(processor: "ProcessorMixin") -> "ProcessorMixin":
    """It shares all else with the processor, which is not changed. Subclasses stay as they are."""
    parts = zip(full.GROUPS, full.parts_of(processor), strict=True)
    swaps = {
        name: compat.bare(cls, **vars(part))
        for name, part in parts
        if not is_attached(part) and (cls := ours_for(type(part)))
    }
    if not swaps:
        return processor
    _connect(copy := compat.copy_of(type(processor), **_own_attributes(processor) | swaps))
    return copy
