"""The wrappers by which loading a processor gives it our subclasses and our options.

A full processor keeps its class, because tools test for that exactly. Its few wrappers are set on
the instance, and its copies get their own.
"""

import sys
from contextlib import ExitStack
from functools import cache, wraps
from types import MethodType
from typing import TYPE_CHECKING, Any

from ..common.wrapping import Function, copy_of, new_without_init, unpatched
from ..processors import full, saving
from ..processors.class_state import is_attached, state_of
from ..processors.classes import ours_for
from ..processors.options import INSTANCE_OPTIONS
from ..processors.saving import FastPatchMixin
from ..processors.text.calling import call_full_processor
from ..report.messages import cannot_attach
from .patching import PROCESSORS, SUBCLASSES, SWAPPED, replace, switches_on

if TYPE_CHECKING:
    from transformers import ProcessorMixin

_wrapped_classes: set[type] = set()  # so that none is wrapped again behind another tool's wrapper


def needs_upstreams_type() -> bool:
    """SGLang has a GPU kernel for upstream's exact class, and gives any other class other bits."""
    return "sglang" in sys.modules


def _register(_: Function, processor: "ProcessorMixin", auto_class: object = None) -> None:
    """The full processor is upstream's own, so its parts are what there is to publish."""
    for part in filter(saving.derives_from_our_class, full.parts_of(processor)):
        saving.register(part)


def _own_attributes(processor: "ProcessorMixin") -> dict[str, object]:
    ours = _wrapped_methods(processor.__class__).values()
    attributes = vars(processor).items()
    return {k: v for k, v in attributes if not (isinstance(v, MethodType) and v.__func__ in ours)}


def _without_wrappers(processor: "ProcessorMixin", **replaced: object) -> "ProcessorMixin":
    copy = copy_of(processor)
    copy.__dict__ = _own_attributes(processor) | replaced
    return copy


def _to_dict(original: Function, processor: "ProcessorMixin", *args: Any, **kwargs: Any) -> Any:
    """Upstream deep-copies the attributes, and through our methods would copy the tokenizer."""
    return original(_without_wrappers(processor), *args, **kwargs)


def _reduce(_: Function, processor: "ProcessorMixin", protocol: int) -> tuple[object, ...]:
    return _new_with_wrappers, (type(processor),), _own_attributes(processor)


def _new_with_wrappers(cls: type) -> "ProcessorMixin":
    add_wrappers(processor := new_without_init(cls))
    return processor


def wrap_call(cls: type) -> None:
    """Wrap the `__call__` of a full processor's class, which may be its model's own."""
    theirs = (base for base in cls.__mro__ if base.__module__.startswith("transformers."))
    owner = next((base for base in theirs if "__call__" in vars(base)), None)
    if (
        owner
        and unpatched(call := vars(owner)["__call__"]) is call
        and owner not in _wrapped_classes
    ):
        undo = switches_on.get(PROCESSORS) or switches_on.setdefault(SWAPPED, ExitStack())
        _wrapped_classes.add(owner)
        undo.callback(_wrapped_classes.discard, owner)
        replace(owner, "__call__", call_full_processor, undo)


def merge_kwargs(
    original: Function, processor: "ProcessorMixin", /, *args: Any, **kwargs: Any
) -> Any:
    """Also wraps the class's `__call__` on first use, as that cannot be set on an instance."""
    wrap_call(type(processor))
    return full.merge_kwargs(original, processor, *args, **kwargs)


@cache
def _wrapped_methods(cls: Any) -> dict[str, Function]:
    def wrapped(name: str, wrapper: Function) -> Function:
        @wraps(getattr(cls, name))
        def method(*args: Any, **kwargs: Any) -> Any:
            inherited = getattr(cls, name)
            if unpatched(inherited) is not inherited:  # the class has this wrapper already
                return inherited(*args, **kwargs)
            return wrapper(inherited, *args, **kwargs)

        return method

    wrappers: dict[str, Function] = {"_merge_kwargs": merge_kwargs, "to_dict": _to_dict}
    wrappers["prepare_inputs_layout"] = full.prepare_inputs_layout
    wrappers["apply_chat_template"] = full.apply_chat_template
    wrappers["__reduce_ex__"] = _reduce
    if cls.__module__.startswith("transformers."):  # anyone else's class publishes itself
        wrappers["register_for_auto_class"] = _register
    return {name: wrapped(name, w) for name, w in wrappers.items() if hasattr(cls, name)}


def add_wrappers(processor: "ProcessorMixin") -> None:
    for name, method in _wrapped_methods(processor.__class__).items():
        vars(processor).setdefault(name, MethodType(method, processor))


def from_dict(original: Function, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """Every way of loading an image or video processor ends here."""
    if (state := state_of(cls)) is None:
        return original(cls, *args, **kwargs)
    # diffusers writes the module of its CLIP processor into each pipeline that it saves.
    is_recorded = state.family.planar and not state.family.is_video and "diffusers" in sys.modules
    if SUBCLASSES in switches_on and not needs_upstreams_type() and not is_recorded:
        try:
            cls = ours_for(cls) or cls
        except Exception as error:
            cannot_attach(cls.__name__, error)
    options = {name: kwargs.pop(name) for name in INSTANCE_OPTIONS if name in kwargs}
    result = original(cls, *args, **kwargs)
    for name, value in options.items():
        setattr(result[0] if isinstance(result, tuple) else result, name, value)
    return result


def init_full_processor(
    original: Function, processor: "ProcessorMixin", /, *args: Any, **kwargs: Any
) -> None:
    original(processor, *args, **kwargs)
    parts = full.parts_of(processor)
    if PROCESSORS in switches_on:
        wrap_call(type(processor))
    if any(state_of(type(part)) for part in parts):
        # Loading gives the tokenizer the same keywords, and it would save them, or fail to.
        for name in INSTANCE_OPTIONS:
            getattr(getattr(processor, "tokenizer", None), "init_kwargs", {}).pop(name, None)
    if any(isinstance(part, FastPatchMixin) for part in parts):
        add_wrappers(processor)


def swapped_copy(processor: "ProcessorMixin") -> "ProcessorMixin":
    """A copy with our subclasses. The processor is not changed, and nor is a user's subclass."""
    parts = zip(full.GROUPS, full.parts_of(processor), strict=True)
    swaps = {
        name: copy_of(part, cls)
        for name, part in parts
        if not is_attached(part) and (cls := ours_for(type(part)))
    }
    if not swaps:
        return processor
    add_wrappers(copy := _without_wrappers(processor, **swaps))
    return copy
