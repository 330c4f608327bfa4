"""A bounded cache, and keys that are made of settings.

Pure functions use `functools.lru_cache`. This is for a value that is computed from more than its
key. Neither a key nor a value may refer to an object that a caller can change.
"""

from collections.abc import Callable, Hashable
from dataclasses import is_dataclass
from enum import Enum
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class Cache(Generic[Value]):
    """When it is full, it starts again. It has no lock for a fork or an interrupt to leave held."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: dict[Hashable, Value] = {}

    def get(
        self,
        key: Hashable,
        compute: Callable[[], Value],
        keep: Callable[[Value], bool] | None = None,
    ) -> Value:
        """The cached value, or a new one. If `keep` is given, it decides whether to store that."""
        try:
            return self._values[key]
        except KeyError:
            pass
        value = compute()
        if keep is None or keep(value):
            if len(self._values) >= self._size:
                self.clear()
            self._values[key] = value
        return value

    def clear(self) -> None:
        self._values.clear()


_IMMUTABLE = frozenset((type(None), bool, int, float, str))


def frozen(value: Any) -> Any:
    """An immutable copy of a setting, as a key. Raises TypeError for what might change unseen.

    It includes the types, because upstream treats equal numbers of different types differently.
    """
    kind = type(value)
    if kind is dict:
        return *value, frozen(tuple(value.values()))
    if kind is tuple or kind is list:
        types = tuple(map(type, value))
        if _IMMUTABLE.issuperset(types):
            return kind, types, *value
        return kind, types, *[v if type(v) in _IMMUTABLE else frozen(v) for v in value]
    if is_dataclass(kind):
        return frozen(vars(value))
    is_torchs = kind.__module__ == "torch" and kind.__name__ in ("dtype", "device")
    if kind in _IMMUTABLE or is_torchs or isinstance(value, (Enum, float)):
        return kind, value
    raise TypeError(f"a {kind.__name__} cannot be a part of a key")
