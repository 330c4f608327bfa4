"""`enable`, `disable` and `swap_in`: getting our processors where upstream's would be."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial, wraps
from typing import Any, TypeVar

from ..processors import compat
from ..processors.base import INSTANCE_OPTIONS, FastPatchMixin
from ..processors.compat import ProcessorMixin
from ..processors.image import FastPatchImageProcessor, FastPatchImageProcessorPil
from ..processors.video import FastPatchQwen2VLVideoProcessor, FastPatchQwen3VLVideoProcessor

Processor = TypeVar("Processor")

_OURS: dict[type, Any] = {
    ours._upstream: ours
    for ours in (
        FastPatchImageProcessor,
        FastPatchImageProcessorPil,
        FastPatchQwen2VLVideoProcessor,
        FastPatchQwen3VLVideoProcessor,
    )
}
_undo: list[Callable[[], None]] = []


def _parts(processor: Any) -> list[Any]:
    if not isinstance(processor, ProcessorMixin):
        return [processor]
    return [getattr(processor, name, None) for name in ("image_processor", "video_processor")]


def _merge_with_options(processor: Any, *args: Any, **kwargs: Any) -> Any:
    options = {name: kwargs.pop(name) for name in INSTANCE_OPTIONS if name in kwargs}
    merged = type(processor)._merge_kwargs(processor, *args, **kwargs)
    for group, part in zip(("images_kwargs", "videos_kwargs"), _parts(processor), strict=True):
        if isinstance(part, FastPatchMixin):
            merged[group] = {**options, **merged[group]}
    return merged


def _route_options(processor: Any) -> None:
    """Have a full processor's options reach our parts, and those alone."""
    has_ours = any(isinstance(part, FastPatchMixin) for part in _parts(processor))
    if not has_ours or not isinstance(processor, ProcessorMixin):
        return
    # `from_pretrained` hands its keywords to the tokenizer too, which would save them, or fail to.
    for name in INSTANCE_OPTIONS:
        getattr(getattr(processor, "tokenizer", None), "init_kwargs", {}).pop(name, None)
    if not compat.PROCESSOR_ROUTES_PART_OPTIONS:
        processor._merge_kwargs = partial(_merge_with_options, processor)


def _wrap_classmethod(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    own = vars(owner).get(name)
    original = getattr(owner, name).__func__

    @wraps(original)
    def wrapped(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(original, cls, *args, **kwargs)

    setattr(owner, name, classmethod(wrapped))
    _undo.append(partial(setattr, owner, name, own) if own else partial(delattr, owner, name))


def _build_ours(original: Any, cls: type, *args: Any, **kwargs: Any) -> Any:
    return original(_OURS.get(cls, cls), *args, **kwargs)


def _build_routed(original: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    _route_options(result[0] if isinstance(result, tuple) else result)
    return result


def enable() -> AbstractContextManager[Any]:
    """From now on, every `from_pretrained` that would build upstream's Qwen-VL parts builds ours.

    In a `with` statement, the earlier state returns at its end.
    """
    scope = ExitStack()
    if not _undo:
        # Every loader ends in the class's `from_dict`. AutoImageProcessor.register is never
        # consulted for a checkpoint that names its class, and replacing the classes' names in
        # transformers would shadow checkpoints' own remote code and outlive `disable`.
        for upstream in _OURS:
            _wrap_classmethod(upstream, "from_dict", _build_ours)
        _wrap_classmethod(ProcessorMixin, "from_pretrained", _build_routed)
        scope.callback(disable)
    return scope


def disable() -> None:
    """Undo `enable`. Processors that are loaded already stay as they are."""
    while _undo:
        _undo.pop()()


def swap_in(processor: Processor) -> Processor:
    """Convert a loaded processor, or its image or video part, in place, and return it."""
    parts = [part for part in _parts(processor) if isinstance(part, tuple(_OURS))]
    if not parts:
        raise TypeError(
            f"hf_fastpatch does not support {type(processor).__name__}: it is not, and has no, "
            "Qwen-VL image or video processor. Nothing was changed."
        )
    parts = [part for part in parts if not isinstance(part, FastPatchMixin)]
    for part in parts:
        if type(part) not in _OURS:
            ours = next(ours for upstream, ours in _OURS.items() if isinstance(part, upstream))
            raise TypeError(
                f"{type(part).__name__} is a subclass of upstream's processor, and swapping would "
                f"drop its overrides; derive it from {ours.__name__} instead. Nothing was changed."
            )
    for part in parts:
        part.__class__ = _OURS[type(part)]
    _route_options(processor)
    return processor
