"""Reads and copies the keywords of `apply_chat_template`, and refuses any that would be ignored."""

import re
from inspect import signature
from typing import Any, get_args

from transformers import ProcessorMixin
from transformers.processing_utils import ProcessingKwargs

from ..processors import compat
from ..processors.full import GROUPS
from ..processors.options import INSTANCE_OPTIONS

SAMPLING_KEYWORDS = {"fps", "num_frames", "min_frames", "max_frames", "do_sample_frames"}
_NESTED = ("processor_kwargs", "text_kwargs", "audio_kwargs", "common_kwargs", *GROUPS.values())


def with_call_keywords(kwargs: dict[str, Any], **added: Any) -> dict[str, Any]:
    """A copy that also gives `added` to the processor's call. Upstream modifies nested dicts."""
    kwargs = {name: dict(v) if isinstance(v, dict) else v for name, v in kwargs.items()}
    compat.keywords_of_the_call(kwargs).update(added)
    return kwargs


def given_keywords(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords at every level of nesting, in one dict."""
    flat: dict[str, Any] = {}
    for name, value in kwargs.items():
        is_group = name in _NESTED and isinstance(value, dict)
        flat |= given_keywords(value) if is_group else {name: value}
    return flat


def _known_keywords(processor: ProcessorMixin) -> set[str]:
    """The names that the processor's call, or one of its parts, declares."""
    call = signature(type(processor).__call__).parameters
    declared = get_args(call["kwargs"].annotation) if "kwargs" in call else ()
    own = getattr(processor, "valid_processor_kwargs", None)
    tables = [getattr(getattr(processor, part, None), "valid_kwargs", None) for part in GROUPS]
    for table in (ProcessingKwargs, own, *declared):
        tables += [table, *getattr(table, "__annotations__", {}).values()]
    names = {name for table in tables for name in getattr(table, "__annotations__", {})}
    return {*names, *call, *INSTANCE_OPTIONS}


def _check_sampling(video: Any, kwargs: dict[str, Any], given: dict[str, Any]) -> None:
    # A rate or a count turns sampling on, but not from within `videos_kwargs`.
    outer = kwargs | (kwargs.get("processor_kwargs") or {})
    is_implied = outer.get("fps") or outer.get("num_frames")
    samples = given.get("do_sample_frames", is_implied or getattr(video, "do_sample_frames", None))
    for name in sorted(given.keys() & SAMPLING_KEYWORDS - {"do_sample_frames"}):
        is_read = video and samples and name in signature(video.sample_frames).parameters
        if given[name] is not None and not is_read:
            raise ValueError(
                f"the keyword {name} would be ignored by this model's video processor; "
                "see --fps, --num-frames and --max-frames"
            )


def check_keywords(processor: ProcessorMixin, kwargs: dict[str, Any]) -> None:
    """Raise ValueError for a keyword that neither the template nor the processor reads."""
    given = given_keywords(kwargs)
    templates = f"{kwargs.get('chat_template')} {processor.chat_template}"
    code = " ".join(re.findall(r"\{[{%].*?[%}]\}", templates.replace("\\n", " "), re.DOTALL))
    known = {*signature(ProcessorMixin.apply_chat_template).parameters, *re.findall(r"\w+", code)}
    # These are parameters in later versions of transformers, and plain keywords in earlier ones.
    known |= {"add_generation_prompt", "continue_final_message", "tokenize", "return_dict"}
    if unknown := sorted(given.keys() - known - _known_keywords(processor)):
        raise ValueError(
            f"the keyword {unknown[0]} would be ignored, as neither the chat template nor the "
            "processor reads it"
        )
    _check_sampling(getattr(processor, "video_processor", None), kwargs, given)
