"""Runs another library's function with some of the names that it uses replaced.

That inherits its rules and reads its settings live, and other callers see no change.
"""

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
