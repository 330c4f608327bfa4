"""`swap_in`: gives a processor that is loaded already our subclasses."""

from typing import TypeVar

from ..processors import compat, full
from ..processors.class_state import state_of
from ..processors.classes import import_name, ours_for
from ..processors.saving import FastPatchMixin
from .loading import add_wrappers, needs_upstreams_type
from .switching import attach_in_place

Processor = TypeVar("Processor")


def swap_in(processor: Processor) -> Processor:
    """Make one processor fast, and leave the others as they are.

    Where a library needs transformers' exact classes, as SGLang does, all processors become fast.

    Args:
        processor: A full processor, or its image or video processor, of a fused model.

    Returns:
        The same object, converted in place.

    Example:
        >>> from hf_fastpatch import explain, swap_in
        >>> from transformers import AutoProcessor
        >>> processor = swap_in(AutoProcessor.from_pretrained("Qwen/Qwen3-VL-2B-Instruct"))
        >>> explain(processor)[0].ours
        True
    """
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
        add_wrappers(processor)
    return processor
