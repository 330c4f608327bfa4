"""Upstream checks a call's keywords against every field that it knows, at every call.

Doing that once for the same keywords repays what we add to the call of a thumbnail.
"""

from typing import Any

from ...common.wrapping import Function
from .probes import exact_key, is_on

_MOST_REMEMBERED = 256
_valid: set[object] = set()


def validate(upstream: Function, /, *args: Any, **kwargs: Any) -> Any:
    """In the place of `validate_typed_dict`."""
    key = None
    if is_on() and len(args) == 2 and not kwargs:
        try:
            key = upstream, args[0], exact_key(args[1])
            if key in _valid:
                return None
        except TypeError:
            key = None
    result = upstream(*args, **kwargs)
    if key and result is None:
        if len(_valid) >= _MOST_REMEMBERED:
            _valid.clear()
        _valid.add(key)
    return result
