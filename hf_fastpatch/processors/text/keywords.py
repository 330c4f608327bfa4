"""A full processor's keywords, merged and checked once for as long as nothing changes."""

import copy
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from ...common.wrapping import Function, is_replaced
from ..call import Keywords
from ..compat import VERSION
from ..fused.settings import frozen

if TYPE_CHECKING:
    from transformers import ProcessorMixin

_REMEMBERED = 256
_PARTS = ("image_processor", "video_processor", "feature_extractor")


class _Merge(NamedTuple):
    result: Keywords
    of_tokenizer: tuple[str, ...]  # the keywords whose default is the tokenizer's setting
    read: object  # all that the result was made from, besides the call's keywords


_merges: dict[object, _Merge] = {}


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return value if value is None or type(value) in (bool, int, str) else copy.deepcopy(value)


def _read(
    processor: "ProcessorMixin", declared: Any, of_tokenizer: tuple[str, ...], initial: Keywords
) -> object:
    tokenizer = getattr(processor, "tokenizer", None)
    return (
        frozen([getattr(processor, name, None) for name in declared.__annotations__]),
        frozen([getattr(tokenizer, name, initial[name]) for name in of_tokenizer]),
        frozen(getattr(declared, "_defaults", {})),
        [getattr(getattr(processor, name, None), "valid_kwargs", None) for name in _PARTS],
    )


def merged(
    upstream: Function, processor: "ProcessorMixin", args: tuple[Any, ...], kwargs: Keywords
) -> Keywords:
    """What `_merge_kwargs` gives. A value of another type makes another key, and is checked."""
    given = dict(kwargs)
    initial = given.pop("tokenizer_init_kwargs", None) or {}
    declared = args[0] if args else getattr(processor, "valid_processor_kwargs", None)
    try:
        key = type(processor), declared, upstream, *initial, frozen(given)
        known = _merges.get(key)
        if known and known.read == _read(processor, declared, known.of_tokenizer, initial):
            return _copied(known.result)
    except (AttributeError, TypeError):
        return upstream(processor, *args, **kwargs)
    result: Keywords = upstream(processor, *args, **kwargs)
    # Before 5.0 upstream empties the caller's nested dicts, and checks no types.
    if VERSION >= (5, 0) and len(args) < 2 and not is_replaced(upstream):
        used = {name for group in result.values() if isinstance(group, dict) for name in group}
        of_tokenizer = tuple(used.intersection(initial))
        if len(_merges) >= _REMEMBERED:
            _merges.clear()
        with suppress(AttributeError, TypeError):
            read = _read(processor, declared, of_tokenizer, initial)
            _merges[key] = _Merge(_copied(result), of_tokenizer, read)
    return result
