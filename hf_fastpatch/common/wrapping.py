"""Wrapping other libraries' functions, and running their code with some parts replaced.

hf_fastpatch wraps some methods of transformers and other libraries. A wrapper receives the original
function as its first argument, and then the arguments of the call, with any `self` first.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeAlias, TypeVar

Function: TypeAlias = Callable[..., Any]
Instance = TypeVar("Instance")
# Each function that a patch has put in place, and the original that it has replaced.
ORIGINALS: dict[Function, Function] = {}


def unpatched(function: Any) -> Any:
    """The original behind one of our patches. Unlike `inspect.unwrap`, it removes no other's."""
    return ORIGINALS.get(function, function) if type(function) is FunctionType else function


def home_of(routine: object) -> str:
    """The module whose code a function, method or property is. `functools.wraps` cannot hide it."""
    function = getattr(routine, "__func__", None) or getattr(routine, "fget", routine)
    if isinstance(function, functools._lru_cache_wrapper):
        function = function.__wrapped__
    return str(getattr(function, "__globals__", {}).get("__name__", ""))


def is_routine(value: object) -> bool:
    return not isinstance(value, type) and (callable(value) or hasattr(value, "__get__"))


def is_ours(value: object) -> bool:
    return home_of(value).startswith("hf_fastpatch.")


def is_replaced(value: object, owner: str = "transformers") -> bool:
    """Whether a third party has put its own code in the place of the `owner` package's."""
    function = unpatched(getattr(value, "__func__", value))
    if type(function) is FunctionType:  # the usual case, which a small call meets many times
        home = function.__globals__.get("__name__", "")
        if home.startswith("torch._dynamo") and getattr(function, "_torchdynamo_disable", False):
            return is_replaced(vars(function)["__wrapped__"], owner)  # only a decorator
        return not home.startswith((owner, "hf_fastpatch."))
    return is_routine(value) and not home_of(function).startswith((owner, "hf_fastpatch."))


def is_intact(function: object) -> bool:
    """Whether it is transformers' own function, and so are those that it calls by name."""
    function = unpatched(getattr(function, "__func__", function))
    if not isinstance(function, FunctionType) or is_replaced(function):
        return False
    return not any(is_replaced(function.__globals__.get(n)) for n in function.__code__.co_names)


class Overlay:
    """A module with some of its attributes replaced."""

    def __init__(self, module: Any, /, **replaced: Any) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def rebound(function: Function, /, **names: Any) -> Function:
    """A copy of `function` in which some of the global names that it uses are replaced.

    The copy inherits the library's rules and settings, and other callers see no change.
    """
    if not isinstance(function, FunctionType):
        return function
    # Shared, or else each copy would give its module's warnings anew.
    function.__globals__.setdefault("__warningregistry__", {})
    scope = {**function.__globals__, **names}
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def new_without_init(cls: type, /, **attributes: object) -> Any:
    instance: Any = object.__new__(cls)
    vars(instance).update(attributes)
    return instance


@functools.cache
def _without_finaliser(cls: type) -> type:
    return type(cls.__name__, (cls,), {"__del__": lambda _: None, "__module__": cls.__module__})


def copy_of(instance: Instance, cls: type | None = None, /, **replaced: Any) -> Instance:
    """A shallow copy, perhaps of another class. It runs no `__del__`, as it owns nothing."""
    cls = cls or type(instance)
    cls = _without_finaliser(cls) if hasattr(cls, "__del__") else cls
    return new_without_init(cls, **{**vars(instance), **replaced})


def run_on_copy(instance: Instance, run: Callable[[Instance], Any], **replaced: Any) -> Any:
    """Call `run` with a copy that has some attributes replaced, so that other threads see none.

    Whatever `run` sets on the copy is then set on the instance.
    """
    before = dict(vars(copy := copy_of(instance, **replaced)))
    try:
        return run(copy)
    finally:
        changes = {k: v for k, v in vars(copy).items() if k not in before or v is not before[k]}
        vars(instance).update(changes)
