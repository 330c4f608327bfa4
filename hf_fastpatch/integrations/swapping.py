"""`swap_in`, and what a full processor needs in order to make the most of our parts.

A full processor keeps its class, because tools test for that exactly. The few methods that have to
change are set on the instance, and its copies get their own.
"""

from collections.abc import Callable
from functools import cache, wraps
from types import MethodType
from typing import Any, TypeVar

from ..hub import publishing
from ..processors import compat
from ..processors.base import FastPatchMixin
from ..processors.classes import import_name, ours_for
from ..processors.inputs.messages import tell_of_ignored_keys, tidy_conversations
from ..processors.inputs.video_batches import Batch
from ..processors.options import INSTANCE_OPTIONS
from ..processors.video import VideoMixin

Processor = TypeVar("Processor")


def _parts(processor: Any) -> list[Any]:
    if not isinstance(processor, compat.ProcessorMixin):
        return [processor]
    return [getattr(processor, name, None) for name in ("image_processor", "video_processor")]


def _merge_keywords(processor: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    options = {name: kwargs.pop(name) for name in INSTANCE_OPTIONS if name in kwargs}
    merged = method(processor, *args, **kwargs)
    for group, part in zip(("images_kwargs", "videos_kwargs"), _parts(processor), strict=True):
        if isinstance(part, FastPatchMixin):
            merged[group] = {**options, **merged[group]}
    return merged


def _prepare_inputs(processor: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    images, text, videos, *rest = method(processor, *args, **kwargs)
    part = getattr(processor, "video_processor", None)
    if videos is not None and isinstance(part, VideoMixin) and part._receives_calls_directly():
        videos = Batch(part._batch(videos))
    return images, text, videos, *rest


def _apply_chat_template(
    processor: Any, method: Any, conversation: Any, *args: Any, **kwargs: Any
) -> Any:
    conversation = tidy_conversations(conversation)
    if kwargs.get("tokenize"):
        tell_of_ignored_keys(conversation)
    return method(processor, conversation, *args, **kwargs)


def _register(processor: Any, method: Any, auto_class: Any = "AutoProcessor") -> None:
    """The full processor is upstream's own, so its parts are what there is to publish."""
    images, videos = _parts(processor)
    publishing.register(images)
    if publishing.covers(videos):
        publishing.register(videos)


def _own_attributes(processor: Any) -> dict[str, Any]:
    ours = _methods(processor.__class__).values()
    attributes = vars(processor).items()
    return {k: v for k, v in attributes if not (isinstance(v, MethodType) and v.__func__ in ours)}


def _to_dict(processor: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    """Upstream deep-copies the attributes, and through our methods would copy the tokenizer."""
    return method(compat.bare(type(processor), **_own_attributes(processor)), *args, **kwargs)


def _reduce(processor: Any, method: Any, protocol: int) -> Any:
    return _connected_blank, (type(processor),), _own_attributes(processor)


def _connected_blank(cls: type) -> Any:
    processor = compat.bare(cls)
    _bind(processor)
    return processor


@cache
def _methods(cls: Any) -> dict[str, Callable[..., Any]]:
    def around(name: str, wrapper: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(getattr(cls, name))
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            return wrapper(self, getattr(cls, name), *args, **kwargs)

        return method

    wrappers: dict[str, Callable[..., Any]] = {
        "apply_chat_template": _apply_chat_template,
        "register_for_auto_class": _register,
        "to_dict": _to_dict,
        "__reduce_ex__": _reduce,
        **compat.full_processor_steps(cls, _merge_keywords, _prepare_inputs),
    }
    return {name: around(name, wrapper) for name, wrapper in wrappers.items()}


def _bind(processor: Any) -> None:
    for name, method in _methods(processor.__class__).items():
        vars(processor).setdefault(name, MethodType(method, processor))


def connect(processor: Any) -> None:
    """Have a full processor pass our options, and every kind of file, on to our parts."""
    # `from_pretrained` hands its keywords to the tokenizer too, which would save them, or fail to.
    for name in INSTANCE_OPTIONS:
        getattr(getattr(processor, "tokenizer", None), "init_kwargs", {}).pop(name, None)
    _bind(processor)


def swap_in(processor: Processor) -> Processor:
    """Convert a loaded processor, or its image or video part, in place, and return it."""
    swaps, supported = [], False
    for part in _parts(processor):
        if isinstance(part, FastPatchMixin):
            supported = True
        elif ours := ours_for(type(part)):
            swaps.append((part, ours))
        elif base := next(filter(ours_for, type(part).__mro__), None):
            raise TypeError(
                f"{type(part).__name__} is a subclass of upstream's processor, and swapping would "
                f"drop its overrides; derive it from {import_name(base)} instead. "
                "Nothing was changed."
            )
    if not swaps and not supported:
        raise TypeError(
            f"hf_fastpatch does not support {type(processor).__name__}: it is not, and has no, "
            "image or video processor of a supported model. Nothing was changed."
        )
    for part, ours in swaps:
        part.__class__ = ours
    if isinstance(processor, compat.ProcessorMixin):
        connect(processor)
    return processor
