"""Puts a wrapper in the place of another library's function, and takes it away again."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, reduce, wraps
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from ..common.probes import fork_lock
from ..common.wrapping import ORIGINALS, Function, unpatched
from ..integrations.vllm.connector import tell_if_too_old
from ..report.messages import cannot_attach, say_once, why_transformers_is_too_old
from ..scope import is_bypassed
from .import_hooks import Undo, when_imported

# A switch is a group of patches that go on and off together.
PROCESSORS, PILLOW, VLLM = "processors", "pillow", "vllm"
COMPARE, COMPARE_PILLOW = "compare", "compare pillow"
SUBCLASSES = "subclasses"  # has no patches of its own, and changes the class that loading builds
SWAPPED = "swapped"  # what processors with our subclasses need while nothing else is on
REMOTE_CODE = "remote code"  # what a trusted export needs while nothing else is on
switches_on: dict[str, ExitStack] = {}  # each with the way to undo it


class LazyModule:
    """Stands for one of our modules. Its functions are imported when they are first called."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, function: str) -> tuple[str, str]:
        return f"hf_fastpatch.{self.__name}", function


class Patch(NamedTuple):
    switch: str
    module: str
    targets: tuple[str, ...]  # each a dotted name within the module
    wrapper: Function | None  # None for a patch that `install` makes, or that is only listed
    why: str
    optional: bool = False  # only some versions have the target
    install: Callable[[ModuleType], Undo] | None = None


def _plain_call(original: Function, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


class _Replacement:
    """It is made once for a function, so that switching off and on changes no class for long."""

    def __init__(self, original: Function, wrapper: Any) -> None:
        self.places = 0  # at 0 it does nothing, for those who have kept or wrapped it
        self._lazy_name = wrapper
        self._wrapper = wrapper if callable(wrapper) else self._first_call

        @wraps(original)
        def patched(*args: object, **kwargs: object) -> object:
            if self.places and not is_bypassed():
                return self._wrapper(original, *args, **kwargs)
            return original(*args, **kwargs)

        self.function = patched
        self.classmethod: object = classmethod(patched)
        ORIGINALS[patched] = original

    def _first_call(self, original: Function, /, *args: object, **kwargs: object) -> object:
        module, name = self._lazy_name
        try:
            with fork_lock:
                self._wrapper = getattr(import_module(module), name)
        except Exception as error:
            cannot_attach(original.__qualname__, error)
            self._wrapper = _plain_call
        return self._wrapper(original, *args, **kwargs)


_replacement = cache(_Replacement)


def replace(owner: Any, name: str, wrapper: Function, undo: ExitStack) -> None:
    """Wrap a function of a module or a class, until `undo` is closed."""
    if isinstance(owner, type):  # in the class that defines it, which differs between versions
        owner = next((base for base in owner.__mro__ if name in vars(base)), owner)
    before = vars(owner)[name]
    is_classmethod = isinstance(before, classmethod)
    function = before.__func__ if is_classmethod else before
    replacement = _replacement(unpatched(function), wrapper)
    after = replacement.classmethod if is_classmethod else replacement.function
    if function is replacement.function and replacement.places:  # two targets lead to one place
        return

    def restore() -> None:
        replacement.places -= 1
        if vars(owner).get(name) is after:
            setattr(owner, name, before)

    setattr(owner, name, after)
    replacement.places += 1
    undo.callback(restore)


def apply(patch: Patch) -> Undo:
    """Now, or as soon as the module is imported. No failure reaches the program."""

    def on_import(module: ModuleType) -> Undo:
        undo = ExitStack()
        if patch.module.startswith("transformers.") and (refusal := why_transformers_is_too_old()):
            say_once(f"{refusal}. Until then, transformers' own code runs.")
            return undo.close
        if patch.module.startswith("vllm."):
            tell_if_too_old()
        for target in patch.targets:
            *path, name = target.split(".")
            try:
                if patch.install:
                    undo.callback(patch.install(module))
                elif patch.wrapper:
                    owner = reduce(lambda parent, child: vars(parent)[child], path, module)
                    replace(owner, name, patch.wrapper, undo)
            except Exception as error:
                if not patch.optional:
                    cannot_attach(f"{patch.module}.{target}", error)
        return undo.close

    return when_imported(patch.module, on_import)


def switch_off(switch: str) -> None:
    if undo := switches_on.pop(switch, None):
        undo.close()
