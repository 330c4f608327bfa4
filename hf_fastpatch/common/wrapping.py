"""Wrapping other libraries' functions."""

import sys
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from types import FunctionType
from typing import Any, TypeAlias, TypeVar

Result = TypeVar("Result")
Step: TypeAlias = Callable[..., Any]
# Each function that a patch has put in place, and the one that it stands before.
ORIGINALS: dict[Step, Step] = {}


def unpatched(function: Any) -> Any:
    """Unlike `inspect.unwrap`, this looks behind our patches alone."""
    return ORIGINALS.get(function, function) if type(function) is type(unpatched) else function


def run_with(variable: ContextVar[Any], value: object, run: Callable[[], Result]) -> Result:
    """Call `run` with a variable set. An interrupt can skip a `reset`, so this uses a copy."""
    context = copy_context()
    context.run(variable.set, value)
    return context.run(run)


def why_too_old() -> str | None:
    """Why the transformers that is loaded cannot be served, if it cannot."""
    version = sys.modules["transformers"].__version__
    if tuple(map(int, version.split(".")[:2])) >= (4, 57):
        return None
    return (
        f"hf_fastpatch needs transformers 4.57 or later, and {version} is installed. "
        'Run: pip install "transformers>=4.57"'
    )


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
