"""The wrapper of a full processor's `__call__`, which tokenizes each run of placeholders once.

Upstream's code runs on a copy of the processor. The copy's tokenizer shares all its state with the
real one, and differs only in how it is called, so the real tokenizer is untouched.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import BatchEncoding

from ...common.comparing import compared
from ...common.equality import identical
from ...common.probes import probe
from ...common.wrapping import Function, copy_of, is_ours, is_replaced, run_on_copy
from ...report.switches import is_off
from ...scope import is_bypassed
from ...sources.views import tensor_view
from .. import compat
from ..call import Keywords
from .encoding import UNDERSTOOD, Expanded, expanded, shortened
from .placeholders import Placeholders, placeholders_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast as Tokenizer
    from transformers import ProcessorMixin

_KINDS = ("padding", "padding_side", "truncation", "return_tensors", "add_special_tokens")


@cache
def _stand_in_class(cls: type) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._stands_for(*args, **kwargs)

    body = {"__call__": call, "__slots__": ("_stands_for",), "__module__": cls.__module__}
    return type(cls.__name__, (cls,), body)


def _is_inherited(processor: "ProcessorMixin", name: str) -> bool:
    method = getattr(compat.ProcessorMixin, name, None)
    is_inherited = method is not None and getattr(type(processor), name) is method
    return is_inherited and name not in vars(processor) and not is_replaced(method)


class _Shortcut:
    """The methods that stand in for the tokenizer and the processor's text checks, in one call."""

    def __init__(self, processor: "ProcessorMixin", placeholders: Placeholders) -> None:
        self._processor, self._placeholders = processor, placeholders
        self._tokenizer: Tokenizer = processor.tokenizer
        # The last call's texts and ids, shortened and real, if it was ours.
        self._short: tuple[list[str], BatchEncoding] | None = None
        self._real: tuple[list[str], Any] = [], None

    def replacements(self) -> Keywords:
        tokenizer = copy_of(self._tokenizer, _stand_in_class(self._tokenizer.__class__))
        object.__setattr__(tokenizer, "__dict__", vars(self._tokenizer))
        object.__setattr__(tokenizer, "_stands_for", self.tokenize)
        replaced: Keywords = {"tokenizer": tokenizer}
        if _is_inherited(self._processor, "_check_special_mm_tokens"):
            replaced["_check_special_mm_tokens"] = self.check_counts
        # A model's own `__call__` may count on lists.
        if all(
            _is_inherited(self._processor, name)
            for name in ("create_mm_token_type_ids", "__call__")
        ):
            replaced["create_mm_token_type_ids"] = self.token_types
        return replaced

    def _conforms(self, kind: Hashable, run: Callable[[], bool]) -> bool:
        """Each kind of call is first made in both ways, on a small probe."""
        name = type(self._processor).__name__
        warning = f"{name} treats placeholders in a way we cannot match, so its own code runs."
        return bool(probe((self._placeholders, kind), run, warning))

    def _expanded(self, texts: list[str], kwargs: Keywords) -> Expanded | None:
        ids = self._placeholders.ids
        short_texts, runs = zip(*[shortened(text, list(ids)) for text in texts], strict=True)
        if not any(runs):
            return None
        short = self._tokenizer(list(short_texts), **{**kwargs, "return_tensors": None})
        if (ours := expanded(self._tokenizer, short, list(runs), ids, kwargs)) is None:
            return None
        ours.real_call = partial(self._tokenizer, list(texts), **kwargs)
        ours.short = list(short_texts), short
        return ours

    def _probe(self, kwargs: Keywords) -> bool:
        """Compare on a small text. It uses the call's own settings, since threads share them."""
        texts = ["a b".join(token * 5 for token in self._placeholders.ids) + "."]
        if kwargs.get("padding") in (True, "longest", "max_length"):
            texts.append(next(iter(self._placeholders.ids)) * 4)
        ours = self._expanded(texts, kwargs)
        return ours is None or identical(ours.data, ours.real_call().data)

    def _ours(self, texts: list[str], kwargs: Keywords) -> Expanded | None:
        if not all(key in UNDERSTOOD or not value for key, value in kwargs.items()):
            return None
        if kwargs.get("return_tensors") not in (None, "pt", "np"):
            return None
        if (ours := self._expanded(texts, kwargs)) is None:
            return None
        kind = *ours.data, *[kwargs.get(name) for name in _KINDS]
        if not self._conforms(kind, partial(self._probe, kwargs)):
            return None
        self._short, self._real = ours.short, (list(texts), ours["input_ids"])
        return ours

    def tokenize(self, /, *args: Any, **kwargs: Any) -> Any:
        self._short, settings = None, dict(kwargs)
        texts = args[0] if args else settings.pop("text", None)
        if len(args) < 2 and type(texts) is list and {*map(type, texts)} == {str}:
            # After these errors, the real tokenizer raises its own. A time-out is not caught.
            with suppress(AttributeError, LookupError, RuntimeError, TypeError, ValueError):
                if ours := self._ours(texts, settings):
                    return ours
        return self._tokenizer(*args, **kwargs)

    def check_counts(self, text: Any, text_inputs: Any, *args: Any, **kwargs: Any) -> None:
        """Every placeholder of the shortened texts is there if, and only if, all of them are."""
        check = self._processor._check_special_mm_tokens
        if self._short and text_inputs["input_ids"] is self._real[1] and text == self._real[0]:
            with suppress(ValueError):  # the full texts then give an error with the real counts
                return check(*self._short, *args, **kwargs)
        return check(text, text_inputs, *args, **kwargs)

    def token_types(self, input_ids: Any) -> Any:
        """An id's type does not depend on its place, so upstream is asked once for each id."""
        processor, known = self._processor, self._placeholders.types
        theirs = partial(processor.create_mm_token_type_ids, input_ids)
        is_tensor = isinstance(input_ids, torch.Tensor) and input_ids.is_cpu
        if not self._short or input_ids is not self._real[1] or not is_tensor:
            return theirs()
        try:
            groups = [
                getattr(processor, f"{kind}_token_ids") for kind in ("image", "video", "audio")
            ]
        except AttributeError:
            return theirs()
        if (key := tuple(map(tuple, groups))) not in known:
            marked = [number for group in groups for number in group if number is not None]
            known[key] = dict(
                zip(marked, *processor.create_mm_token_type_ids([marked]), strict=True)
            )

        def types_of(ids: NDArray[np.int64]) -> NDArray[np.int64]:
            types = np.zeros_like(ids)
            for number, kind in known[key].items():
                types[ids == number] = kind
            return types

        def compare() -> bool:
            ids = [[0, *known[key], 1, *reversed(known[key])]]
            return types_of(np.array(ids)).tolist() == processor.create_mm_token_type_ids(ids)

        if not self._conforms(key, compare):
            return theirs()
        return torch.tensor(types_of(tensor_view(input_ids).view(np.int64)))


def _route(processor: object, /, *args: object, **kwargs: object) -> str | None:
    media = [*args[:1], kwargs.get("images"), kwargs.get("videos")]
    return type(processor).__name__ if any(value is not None for value in media) else None


@compared(_route)
def call_full_processor(
    original: Function, processor: "ProcessorMixin", /, *args: Any, **kwargs: Any
) -> Any:
    # A model's own `__call__` may call its base's, which has this wrapper too.
    is_copy = hasattr(type(vars(processor).get("tokenizer")), "_stands_for")
    # `swap_in` patches `__call__` on the shared class. Skip instances that were not swapped in.
    has_our_wrappers = is_ours(getattr(processor, "_merge_kwargs", None))
    is_off_here = is_copy or not has_our_wrappers or torch.compiler.is_compiling() or is_bypassed()
    if (
        is_off_here
        or is_off()
        or is_replaced(original)
        or not (found := placeholders_of(processor))
    ):
        return original(processor, *args, **kwargs)
    replacements = _Shortcut(processor, found).replacements()
    result = run_on_copy(processor, lambda copy: original(copy, *args, **kwargs), **replacements)
    return result.made_plain() if isinstance(result, Expanded) else result
