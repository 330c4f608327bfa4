"""`fit_tokens`: finds the largest pixel budgets with which a conversation is short enough."""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from operator import index
from typing import TYPE_CHECKING, Any

from ..attach.loading import swapped_copy
from ..processors import compat
from ..processors.call import Keywords, SubProcessor
from ..processors.full import GROUPS
from ..processors.inputs.messages import tidy_conversations
from .counting import ids_of, require_full_processor

if TYPE_CHECKING:
    from transformers import ProcessorMixin

# The names that models have for the upper end of a budget, each with that of its lower end.
# Where a model has several, the first counts.
_LIMITS = {
    "max_soft_tokens": None,
    "max_tiles": "min_tiles",
    "max_image_tokens": "min_image_tokens",
    "max_patches": "min_patches",
    "max_pixels": "min_pixels",
    "longest_edge": "shortest_edge",  # these two are within `size`
}
_CHOICES = "_SUPPORTED_SOFT_TOKENS"  # the constant in which Gemma lists the only budgets it takes
_PADDING_AND_TRUNCATION = ("padding", "pad_to_multiple_of", "truncation", "max_length")
_ESTIMATES = 4  # steps of the search that assume tokens to be proportional to the budget


class _Reusable(dict[str, Any]):
    """transformers 4 pops what it reads from nested keywords, so a second call would not fit."""

    def pop(self, key: str, default: Any = None) -> Any:
        return self.get(key, default)


def _copied(kwargs: Keywords, without: Sequence[str] = ()) -> Keywords:
    """A copy in which the nested groups of keywords are copies too."""
    group = _Reusable if compat.VERSION < (5, 0) else dict
    return {
        name: group(_copied(value, without)) if name.endswith("_kwargs") and value else value
        for name, value in kwargs.items()
        if name not in without
    }


def _updated(kwargs: Keywords, group: str, changes: Keywords) -> Keywords:
    call = compat.keywords_of_the_call(kwargs := _copied(kwargs))
    call[group] = {**call.get(group, {}), **changes}
    return _copied(kwargs)


def _grouped(processor: "ProcessorMixin", kwargs: Keywords) -> Keywords:
    """Moves the keywords for images and videos into `images_kwargs` and `videos_kwargs`.

    Beside such a group, upstream refuses or ignores a keyword that is outside it.
    """
    call = compat.keywords_of_the_call(kwargs := _copied(kwargs))
    names = {*GROUPS.values(), "size"}
    names.update(*(compat.declared_keywords(getattr(processor, part, None)) for part in GROUPS))
    names.discard("return_tensors")
    given = {name: call[name] for name in names & call.keys()}
    given |= {name: kwargs[name] for name in names & kwargs.keys()}
    if given.get("fps") is not None or given.get("num_frames") is not None:
        given.setdefault("do_sample_frames", True)  # as `apply_chat_template` would
    kwargs, merged = _copied(kwargs, list(given)), compat.merged_keywords(processor, _copied(given))
    for group in GROUPS.values():
        own = {*given, *given.get(group, ())}
        if settings := {name: value for name, value in merged[group].items() if name in own}:
            kwargs = _updated(kwargs, group, settings)
    return kwargs


def _length(processor: "ProcessorMixin", conversation: Any, kwargs: Keywords) -> int:
    return len(ids_of(processor, conversation, _copied(kwargs, _PADDING_AND_TRUNCATION)))


def _turn_with(contents: list[Any]) -> list[Any]:
    return [{"role": "user", "content": [*contents, {"type": "text", "text": "Describe."}]}]


class _Media:
    """A conversation's images, or its videos, and their length under each smaller budget.

    They are counted in a turn of their own, so that a long text is not tokenized at every step.
    """

    def __init__(
        self, processor: "ProcessorMixin", name: str, contents: list[Any], kwargs: Keywords
    ) -> None:
        part: SubProcessor = getattr(processor, name)
        self.group, self.kwargs, self.count = GROUPS[name], kwargs, len(contents)
        self.measure = partial(_length, processor, _turn_with(contents))
        given = compat.keywords_of_the_call(_copied(kwargs)).get(self.group, {})
        settings = compat.merged_keywords(processor, {self.group: given})[self.group]

        def setting(name: str) -> Any:
            return getattr(part, name, None) if settings.get(name) is None else settings[name]

        size = setting("size")
        self.size = {} if isinstance(size, int) else dict(size or {})
        self.limits = {name: setting(name) for pair in _LIMITS.items() for name in pair if name}
        self.limits |= {name: self.size.get(name) for name in ("longest_edge", "shortest_edge")}
        self.names = [name for name in _LIMITS if self.limits[name]]
        self.budgets: Sequence[int] = ()
        if {"max_pixels", "longest_edge"}.issuperset(self.names):
            # One of these may override the other, so both are set. A step is one token's pixels.
            is_area = self.limits["min_pixels"] or self.limits["shortest_edge"]
            side = (setting("patch_size") or 1) * (setting("merge_size") or 1) if is_area else 1
            top = max((self.limits[name] for name in self.names), default=0)
            self.budgets = range(side**2, top, side**2)
        else:
            self.names, top = self.names[:1], self.limits[self.names[0]]
            modules = (vars(sys.modules[cls.__module__]) for cls in type(part).__mro__)
            allowed = next((names[_CHOICES] for names in modules if _CHOICES in names), None)
            self.budgets = [n for n in allowed if n < top] if allowed else range(1, top)
        self.step = len(self.budgets)  # the step past the last budget changes nothing
        self.lengths: dict[int, int | None] = {self.step: self.measure(kwargs)}

    def applied(self, kwargs: Keywords, step: int) -> Keywords:
        if step == len(self.budgets):
            return kwargs
        names = [name for upper in self.names for name in (upper, _LIMITS[upper]) if name]
        limits = {n: min(self.limits[n], self.budgets[step]) for n in names if self.limits[n]}
        if "longest_edge" in limits:
            edges = {name: limits.pop(name) for name in names if name in limits and "edge" in name}
            limits["size"] = {k: v for k, v in self.size.items() if v is not None} | edges
        return _updated(kwargs, self.group, limits)

    def length_at(self, step: int) -> int | None:
        """None if the budget is too small for the model to make a picture."""
        if step not in self.lengths:
            try:
                self.lengths[step] = self.measure(self.applied(self.kwargs, step))
            except (ArithmeticError, RuntimeError, ValueError):
                self.lengths[step] = None
        return self.lengths[step]

    @property
    def length(self) -> int:
        return self.length_at(self.step) or 0

    def shrink_to(self, most: int) -> None:
        """Choose the largest budget that gives at most this length, or else the smallest one."""
        most = max(most, 0)  # a budget that is too small counts as 0, and the search goes upwards
        if (self.lengths[len(self.budgets)] or 0) <= most:
            self.step = len(self.budgets)
            return
        low = max((s for s, length in self.lengths.items() if (length or 0) <= most), default=-1)
        high = min(step for step in self.lengths if step > low)
        guess, tries = most // self.count, 0
        while high - low > 1:
            step = guess if tries < _ESTIMATES and low < guess < high else (low + high) // 2
            length, tries = self.length_at(step) or 0, tries + 1
            low, high = (step, high) if length <= most else (low, step)
            # Aiming slightly past the answer closes in on it from both sides.
            guess = int((step + 1) * most / max(length, 1) * (1.02 if length <= most else 0.98))
        self.step = low if low >= 0 and self.length_at(low) else high


def _media_of(processor: "ProcessorMixin", conversation: Any, kwargs: Keywords) -> list[_Media]:
    """The videos, and then the images."""
    turns = [turn.get("content") for turn in conversation]
    contents = [item for turn in turns if isinstance(turn, (list, tuple)) for item in turn]
    return [
        _Media(processor, f"{kind}_processor", chosen, kwargs)
        for kind in ("video", "image")
        if (chosen := [item for item in contents if item.get("type") == kind])
        and getattr(processor, f"{kind}_processor", None) is not None
    ]


def fit_tokens(
    processor: "ProcessorMixin", conversation: Any, max_tokens: int, **kwargs: Any
) -> dict[str, Any]:
    """Find the keywords with which a conversation has at most `max_tokens` tokens.

    Only the pixel budgets of its images and videos are lowered, and as little as possible. The text
    and the number of frames stay. As in `count_tokens`, a fused processor decodes no pixels.

    Args:
        processor: A full processor that has a chat template. It is not changed.
        conversation: A list of messages, as `apply_chat_template` takes it.
        max_tokens: The greatest length of its `input_ids`, before any padding or truncation.
        **kwargs: The other keywords that `apply_chat_template` will get, such as `fps`.

    Returns:
        `kwargs` with the lowered budgets, or with no change if the conversation already fits.

    Raises:
        ValueError: If it is too long even with the smallest images and videos.

    Example:
        >>> from transformers import AutoProcessor
        >>> from hf_fastpatch import fit_tokens
        >>> processor = AutoProcessor.from_pretrained("Qwen/Qwen3-VL-2B-Instruct")
        >>> chat = [{"role": "user", "content": [{"type": "image", "image": "photo.jpg"}]}]
        >>> kwargs = fit_tokens(processor, chat, 64, tokenize=True, return_dict=True)
        >>> len(processor.apply_chat_template(chat, **kwargs)["input_ids"][0]) <= 64
        True
    """
    require_full_processor(processor)
    conversation = tidy_conversations(conversation)
    if not isinstance(conversation, (list, tuple)) or not all(
        isinstance(turn, Mapping) for turn in conversation
    ):
        raise TypeError("fit_tokens takes one conversation, which is a list of messages")
    processor = swapped_copy(processor)
    if (excess := _length(processor, conversation, kwargs) - index(max_tokens)) <= 0:
        return _copied(kwargs)

    kwargs = _grouped(processor, kwargs)
    media = _media_of(processor, conversation, kwargs)
    room = sum(kind.length for kind in media) - excess
    if len(media) > 1:
        # The videos first give up their share. Then each kind takes what the other has left.
        empty = _length(processor, _turn_with([]), kwargs)
        of_videos, of_images = (kind.length - empty for kind in media)
        media[0].shrink_to(media[0].length - excess * of_videos // max(of_videos + of_images, 1))
    for kind in reversed(media):
        kind.shrink_to(room - sum(other.length for other in media if other is not kind))
    for kind in media:
        kwargs = kind.applied(kwargs, kind.step)

    if (length := _length(processor, conversation, kwargs)) > max_tokens:
        raise ValueError(
            f"the conversation has {length} tokens with the smallest images and videos that this "
            f"processor's budgets allow, and max_tokens is {max_tokens}"
        )
    return kwargs
