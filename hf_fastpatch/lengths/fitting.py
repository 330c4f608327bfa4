"""`fit_tokens`: finds the largest pixel budgets with which a conversation is short enough."""

import math
import sys
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import index
from typing import TYPE_CHECKING, Any

from ..attach.loading import swapped_copy
from ..processors import compat
from ..processors.call import Keywords, SubProcessor
from ..processors.dispatch import Outcome, plan_only
from ..processors.full import GROUPS
from ..processors.fused.job import Job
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
    # transformers 5.4 discards `processor_kwargs`, with our budgets, if one of these is beside it.
    call |= {name: kwargs.pop(name) for name in _PADDING_AND_TRUNCATION if name in kwargs}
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


def _count(
    processor: "ProcessorMixin", conversation: Any, kwargs: Keywords
) -> tuple[int, list[Outcome]]:
    """The length before padding and truncation, and the calls of the processor's parts."""
    kwargs = _copied(kwargs, _PADDING_AND_TRUNCATION)
    # The scope that skips decoding is opened here and not by `ids_of`, to learn of those calls.
    return plan_only(lambda: len(ids_of(processor, conversation, kwargs, decodes=True)))


def _estimated_tokens(job: Job, pixels: int, is_per_frame: bool) -> float:
    """The job's vision tokens under a budget, if each side is rounded down to whole tokens."""
    side, temporal = job.settings.token_pixels, job.settings.layout.temporal
    tokens = 0.0
    for clip in job.plan.clips:
        frames = 1 if is_per_frame else max(len(clip.frames), temporal)
        size, grid = clip.frames[0].size, [edge // side for edge in clip.geometry.canvas]
        if frames * math.prod(clip.geometry.canvas) > pixels:
            shrink = math.sqrt(frames * math.prod(size) / pixels)
            grid = [max(int(edge / shrink / side), 1) for edge in size]
        tokens += math.ceil(len(clip.frames) / temporal) * math.prod(grid)
    return tokens / job.settings.token_shape[0]


class _Budget:
    """The lower budgets that the images, or the videos, can be given. A step is an index of one."""

    def __init__(
        self, processor: "ProcessorMixin", name: str, kwargs: Keywords, calls: list[Outcome]
    ) -> None:
        part: SubProcessor = getattr(processor, name)
        self.group = GROUPS[name]
        given = compat.keywords_of_the_call(_copied(kwargs)).get(self.group, {})
        settings = compat.merged_keywords(processor, {self.group: given})[self.group]

        def setting(name: str) -> Any:
            return getattr(part, name, None) if settings.get(name) is None else settings[name]

        size = setting("size")
        self.size = {} if isinstance(size, int) else dict(size or {})
        self.limits = {name: setting(name) for pair in _LIMITS.items() for name in pair if name}
        self.limits |= {name: self.size.get(name) for name in ("longest_edge", "shortest_edge")}
        self.names = [name for name in _LIMITS if self.limits[name]]
        self.budgets: Sequence[int]
        self.jobs: list[Job] = []  # only those whose tokens can be estimated
        if {"max_pixels", "longest_edge"}.issuperset(self.names):
            # One of these may override the other, so both are set. A step is one token's pixels.
            is_area = self.limits["min_pixels"] or self.limits["shortest_edge"]
            side = (setting("patch_size") or 1) * (setting("merge_size") or 1) if is_area else 1
            top = max((self.limits[name] for name in self.names), default=0)
            self.budgets = range(side**2, top, side**2)
            if side > 1:
                self.jobs = [c.job for c in calls if c.job and c.call and c.call.processor is part]
        else:
            self.names, top = self.names[:1], self.limits[self.names[0]]
            modules = (vars(sys.modules[cls.__module__]) for cls in type(part).__mro__)
            allowed = next((names[_CHOICES] for names in modules if _CHOICES in names), None)
            self.budgets = [n for n in allowed if n < top] if allowed else range(1, top)
        self.top = len(self.budgets)  # the step past the last budget changes nothing

    def applied(self, kwargs: Keywords, step: int) -> Keywords:
        if step == self.top:
            return kwargs
        names = [name for upper in self.names for name in (upper, _LIMITS[upper]) if name]
        limits = {n: min(self.limits[n], self.budgets[step]) for n in names if self.limits[n]}
        if "longest_edge" in limits:
            edges = {name: limits.pop(name) for name in names if name in limits and "edge" in name}
            limits["size"] = {k: v for k, v in self.size.items() if v is not None} | edges
        return _updated(kwargs, self.group, limits)

    def _estimate(self, is_per_frame: bool, step: int) -> float:
        pixels = self.budgets[step] if step < self.top else sys.maxsize
        return sum(_estimated_tokens(job, pixels, is_per_frame) for job in self.jobs)

    def _guess(self, lengths: dict[int, int], most: int) -> int:
        """The largest step that should fit, going by the lengths at other steps."""
        step, length = next(reversed(lengths.items()))

        def error(estimate: Callable[[int], float]) -> float:
            return abs(lengths[self.top] - length - estimate(self.top) + estimate(step))

        # Some models apply a budget to each frame, and others to all the frames together.
        estimate = min((partial(self._estimate, each) for each in (True, False)), key=error)
        return bisect_right(range(self.top), most - length + estimate(step), key=estimate) - 1

    def largest_step(self, length_at: Callable[[int], int | None], most: int) -> int:
        """The largest step that gives at most this length, or else the smallest usable one.

        Estimates only choose the steps to count. Where they are exact, two counts settle it.
        """
        lengths = {self.top: length_at(self.top) or 0}
        if lengths[self.top] <= most:
            return self.top
        low, high = -1, self.top
        while high - low > 1:
            step = (low + high) // 2
            if self.jobs:
                # If the guesses keep missing, a growing margin turns this into a bisection.
                margin = min(2 ** max(len(lengths) - 4, 0), (high - low) // 2)
                step = min(max(self._guess(lengths, most), low + margin), high - margin)
            lengths[step] = length_at(step) or 0
            low, high = (step, high) if lengths[step] <= most else (low, step)
        return low if lengths.get(low) else high


class _Search:
    """The step that is chosen for each budget, and the lengths that have been counted."""

    def __init__(
        self, count: Callable[[Keywords], int], kwargs: Keywords, budgets: list[_Budget], whole: int
    ) -> None:
        self._count, self._kwargs = count, kwargs
        self.steps = {budget: budget.top for budget in budgets}
        self._lengths: dict[tuple[int, ...], int | None] = {tuple(self.steps.values()): whole}

    def keywords(self, steps: dict[_Budget, int]) -> Keywords:
        kwargs = self._kwargs
        for budget, step in steps.items():
            kwargs = budget.applied(kwargs, step)
        return kwargs

    def length(self, steps: dict[_Budget, int]) -> int | None:
        """None if a budget is too small for the model to make a picture."""
        if (key := tuple(steps.values())) not in self._lengths:
            try:
                self._lengths[key] = self._count(self.keywords(steps))
            except (ArithmeticError, RuntimeError, ValueError):
                self._lengths[key] = None
        return self._lengths[key]

    def choose(self, budget: _Budget, most: int) -> None:
        self.steps[budget] = budget.largest_step(
            lambda step: self.length(self.steps | {budget: step}), most
        )


def _share_of_videos(
    processor: "ProcessorMixin", media: dict[str, list[Any]], kwargs: Keywords
) -> float:
    """The fraction of the media's tokens that are the videos'."""
    text = {"type": "text", "text": "Describe."}
    empty, videos, images = (
        _count(processor, [{"role": "user", "content": [*parts, text]}], kwargs)[0]
        for parts in ([], *media.values())
    )
    return (videos - empty) / max(videos + images - 2 * empty, 1)


def _media_of(processor: "ProcessorMixin", conversation: Any) -> dict[str, list[Any]]:
    """The videos, and then the images, by the name of their processor."""
    turns = [turn.get("content") for turn in conversation]
    contents = [item for turn in turns if isinstance(turn, (list, tuple)) for item in turn]
    return {
        f"{kind}_processor": chosen
        for kind in ("video", "image")
        if (chosen := [item for item in contents if item.get("type") == kind])
        and getattr(processor, f"{kind}_processor", None) is not None
    }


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
    whole, calls = _count(processor, conversation, kwargs)
    if (excess := whole - index(max_tokens)) <= 0:
        return _copied(kwargs)

    kwargs, media = _grouped(processor, kwargs), _media_of(processor, conversation)
    budgets = [_Budget(processor, name, kwargs, calls) for name in media]
    search = _Search(lambda each: _count(processor, conversation, each)[0], kwargs, budgets, whole)
    if len(budgets) > 1:
        # The videos first give up their share. Then each kind takes what the other has left.
        search.choose(budgets[0], whole - int(excess * _share_of_videos(processor, media, kwargs)))
    for budget in reversed(budgets):
        search.choose(budget, max_tokens)

    if (length := search.length(search.steps) or whole) > max_tokens:
        raise ValueError(
            f"the conversation has {length} tokens with the smallest images and videos that this "
            f"processor's budgets allow, and max_tokens is {max_tokens}"
        )
    return search.keywords(search.steps)
