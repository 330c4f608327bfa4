"""Puts a step before a function of another library, and takes it away again."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, reduce, wraps
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from ..common.probes import first_use
from ..common.wrapping import ORIGINALS, Function, why_too_old
from ..common.wrapping import unpatched as unpatched
from ..integrations.vllm.connector import tell_if_too_old
from ..report.messages import say_once
from .import_hooks import Undo, when_imported


class Patch(NamedTuple):
    switch: str  # what turns it on
    module: str
    targets: tuple[str, ...]  # each a dotted name within the module
    # "module:function" within our package, which is imported at the first call. A function here
    # does the patching itself, and None marks one that is only listed.
    step: str | Callable[[ModuleType], Undo] | None
    why: str
    optional: bool = False  # only some versions have it


def cannot_attach(what: str, error: Exception) -> None:
    message = f"cannot attach to {what} ({error!r}), so the library's own code runs there."
    say_once(message, topic="attaching")


def _plain_call(original: Function, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


class _Wrapper:
    """It is made once for a function, so that switching off and on changes no class for long."""

    def __init__(self, original: Function, step: str) -> None:
        self.places = 0  # at 0 it does nothing, for those who have kept or wrapped it
        self._name, self._step = step, self._first_call

        @wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if self.places:
                return self._step(original, *args, **kwargs)
            return original(*args, **kwargs)

        self.function, self.classmethod = patched, classmethod(patched)
        ORIGINALS[patched] = original

    def _first_call(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        module, _, name = self._name.partition(":")
        try:
            with first_use:
                self._step = getattr(import_module(f"hf_fastpatch.{module}"), name)
        except Exception as error:
            cannot_attach(original.__qualname__, error)
            self._step = _plain_call
        return self._step(original, *args, **kwargs)


_wrapper = cache(_Wrapper)


def _replace(module: ModuleType, target: str, step: str, undo: ExitStack) -> None:
    *path, name = target.split(".")
    owner: Any = reduce(lambda parent, child: vars(parent)[child], path, module)
    if isinstance(owner, type):  # in the class that defines it, which differs between versions
        owner = next((base for base in owner.__mro__ if name in vars(base)), owner)
    before = vars(owner)[name]
    is_classmethod = isinstance(before, classmethod)
    function = before.__func__ if is_classmethod else before
    wrapper = _wrapper(unpatched(function), step)
    after = wrapper.classmethod if is_classmethod else wrapper.function
    if function is wrapper.function and wrapper.places:  # two targets have led to one place
        return

    def restore() -> None:
        wrapper.places -= 1
        if vars(owner).get(name) is after:
            setattr(owner, name, before)

    setattr(owner, name, after)
    wrapper.places += 1
    undo.callback(restore)


def apply(patch: Patch) -> Undo:
    """Now, or as soon as the module is imported. No failure reaches the program."""

    def on_import(module: ModuleType) -> Undo:
        undo = ExitStack()
        if patch.module.startswith("transformers.") and (refusal := why_too_old()):
            say_once(f"{refusal}. Until then, transformers' own code runs.")
            return undo.close
        if patch.module.startswith("vllm."):
            tell_if_too_old()
        for target in patch.targets:
            try:
                if isinstance(patch.step, str):
                    _replace(module, target, patch.step, undo)
                elif patch.step:
                    undo.callback(patch.step(module))
            except Exception as error:
                if not patch.optional:
                    cannot_attach(f"{patch.module}.{target}", error)
        return undo.close

    return when_imported(patch.module, on_import)
