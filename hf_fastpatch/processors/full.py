"""Wrappers of a full processor, which holds a tokenizer and an image or video processor."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeGuard

from ..common.comparing import compared, never
from ..common.wrapping import Function, is_replaced
from .call import SubProcessor
from .class_state import is_attached, state_of
from .inputs import images, videos
from .inputs.messages import listed, tell_of_ignored_keys, tidy_conversations
from .options import INSTANCE_OPTIONS

if TYPE_CHECKING:
    from transformers import ProcessorMixin

GROUPS = {"image_processor": "images_kwargs", "video_processor": "videos_kwargs"}


def parts_of(processor: "ProcessorMixin") -> list[SubProcessor | None]:
    return [getattr(processor, name, None) for name in GROUPS]


def merge_kwargs(
    original: Function, processor: "ProcessorMixin", /, *args: Any, **kwargs: Any
) -> Any:
    """Passes our options on, as upstream drops or refuses keywords that it does not know."""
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
    merged = original(processor, *args, **kwargs)
    for group, given in options.items():
        merged[group].update(given)
    return merged


def _gets_calls_directly(part: SubProcessor | None) -> TypeGuard[SubProcessor]:
    """Anyone else's code would expect pictures as the user gave them."""
    state = state_of(type(part))
    if part is None or state is None or not state.attached or state.overrides_loading:
        return False
    return not any(map(is_replaced, (part.preprocess, type(part).__call__, part.fetch_images)))


@compared(never)
def prepare_inputs_layout(
    original: Function, processor: "ProcessorMixin", /, *args: Any, **kwargs: Any
) -> Any:
    """Upstream would decode every image here, and later stack each video only to count it."""
    image_processor, video_processor = parts_of(processor)
    if args or is_replaced(type(processor).__call__):
        return original(processor, *args, **kwargs)
    kwargs = {name: listed(value) for name, value in kwargs.items()}
    if kwargs.get("images") is not None and _gets_calls_directly(image_processor):
        kwargs["images"] = images.opened(image_processor, kwargs["images"])
    inputs = original(processor, **kwargs)  # images, text and, for most classes, videos and audio
    if len(inputs) > 2 and inputs[2] is not None and _gets_calls_directly(video_processor):
        clips = videos.VideoBatch(videos.batch_videos(video_processor, inputs[2]))
        return *inputs[:2], clips, *inputs[3:]
    return inputs


def _has_media(value: object) -> bool:
    if isinstance(value, Mapping):
        return value.get("type") in ("image", "video") or _has_media(value.get("content"))
    return isinstance(value, (list, tuple)) and any(map(_has_media, value))


def _chat_route(
    processor: object, /, conversation: object, *_: object, **kwargs: object
) -> str | None:
    has_work = kwargs.get("tokenize") and _has_media(tidy_conversations(conversation))
    return type(processor).__name__ if has_work else None


@compared(_chat_route)
def apply_chat_template(
    original: Function, processor: "ProcessorMixin", /, conversation: Any, *args: Any, **kwargs: Any
) -> Any:
    if any(map(is_attached, parts_of(processor))):
        conversation = tidy_conversations(conversation)
        if kwargs.get("tokenize"):
            tell_of_ignored_keys(conversation)
    return original(processor, conversation, *args, **kwargs)
