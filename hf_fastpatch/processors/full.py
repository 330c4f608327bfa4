"""The steps by which a full processor makes the most of parts that have ours."""

from typing import TYPE_CHECKING, Any, TypeGuard

import torch

from ..common.wrapping import Function, is_replaced
from ..report.switches import is_off
from .call import SubProcessor, is_attached
from .inputs import images as image
from .inputs import videos as video
from .inputs.messages import listed, tell_of_ignored_keys, tidy_conversations
from .options import INSTANCE_OPTIONS
from .overrides import state_of
from .text import keywords

if TYPE_CHECKING:
    from transformers import ProcessorMixin

GROUPS = {"image_processor": "images_kwargs", "video_processor": "videos_kwargs"}


def parts_of(processor: "ProcessorMixin") -> list[SubProcessor | None]:
    return [getattr(processor, name, None) for name in GROUPS]


def merge_kwargs(
    upstream: Function, processor: "ProcessorMixin", /, *args: Any, **kwargs: Any
) -> Any:
    """Upstream drops or refuses keywords that it does not know."""
    options = {}
    for group, part in zip(GROUPS.values(), parts_of(processor), strict=True):
        nested = kwargs.get(group) or {}
        given = {k: v for k, v in (*kwargs.items(), *nested.items()) if k in INSTANCE_OPTIONS}
        if given and is_attached(part):
            options[group] = given
            if nested:
                kwargs[group] = {k: v for k, v in nested.items() if k not in given}
    if options:
        kwargs = {k: v for k, v in kwargs.items() if k not in INSTANCE_OPTIONS}
    if is_off() or torch.compiler.is_compiling():
        merged = upstream(processor, *args, **kwargs)
    else:
        merged = keywords.merged(upstream, processor, args, kwargs)
    for group, given in options.items():
        merged[group].update(given)
    return merged


def _gets_calls_directly(part: SubProcessor | None) -> TypeGuard[SubProcessor]:
    """Anyone else's code would expect pictures as the user gave them."""
    state = state_of(type(part))
    if part is None or state is None or not state.attached or state.overrides_loading:
        return False
    return not any(map(is_replaced, (part.preprocess, type(part).__call__, part.fetch_images)))


def prepare_inputs_layout(
    upstream: Function, processor: "ProcessorMixin", /, *args: Any, **kwargs: Any
) -> Any:
    """Upstream would decode every image here, and later stack each video only to count it."""
    images_part, videos_part = parts_of(processor)
    if args or is_replaced(type(processor).__call__):
        return upstream(processor, *args, **kwargs)
    kwargs = {name: listed(value) for name, value in kwargs.items()}
    if kwargs.get("images") is not None and _gets_calls_directly(images_part):
        kwargs["images"] = image.opened(images_part, kwargs["images"])
    images, text, videos, *rest = upstream(processor, **kwargs)
    if videos is not None and _gets_calls_directly(videos_part):
        videos = video.Batch(video.batched(videos_part, videos))
    return images, text, videos, *rest


def apply_chat_template(
    upstream: Function, processor: "ProcessorMixin", /, conversation: Any, *args: Any, **kwargs: Any
) -> Any:
    if any(map(is_attached, parts_of(processor))):
        conversation = tidy_conversations(conversation)
        if kwargs.get("tokenize"):
            tell_of_ignored_keys(conversation)
    return upstream(processor, conversation, *args, **kwargs)


STEPS: dict[str, Function] = {
    "prepare_inputs_layout": prepare_inputs_layout,
    "apply_chat_template": apply_chat_template,
}
