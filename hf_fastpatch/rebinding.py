"""Runs another library's function with some of the names that it uses replaced.

That inherits its rules and reads its settings live, and other callers see no change.
"""

import builtins
from collections.abc import Callable
from types import FunctionType
from typing import Any


class Overlay:
    """A module with some of its attributes replaced."""

    def __init__(self, module: Any, /, **replaced: Any) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def rebound(function: Callable[..., Any], /, **names: Any) -> Callable[..., Any]:
    """A copy of `function` that sees `names` among its globals, as those are now."""
    if not isinstance(function, FunctionType):
        return function
    # Shared, or else each copy would give its module's warnings anew.
    function.__globals__.setdefault("__warningregistry__", {})
    scope = {**function.__globals__, **names}
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def reimporting(function: Callable[..., Any], module: str, /, **names: Any) -> Callable[..., Any]:
    """A copy of `function` in whose body `from module import ...` finds `names`."""

    def import_module(name: str, *args: Any, **kwargs: Any) -> Any:
        found = builtins.__import__(name, *args, **kwargs)
        return Overlay(found, **names) if getattr(found, "__name__", None) == module else found

    return rebound(function, __builtins__={**vars(builtins), "__import__": import_module})
