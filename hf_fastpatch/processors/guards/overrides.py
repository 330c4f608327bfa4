"""Notices when a step has been replaced: in a subclass, on an instance, or on a class itself."""

import functools
import sys
from typing import Any

from ...hub.publishing import is_our_own
from ..compat import Twins

# The beginnings of names that have no part in a call.
_UNRELATED = (
    *("__", "from_", "to_", "save_", "push_", "register_", "post_process", "_set_"),
    *("_auto_class", "_published"),
)
# Methods that we call as upstream does, so that replacing them has its effect.
_OBEYED = (
    *("preprocess", "fetch_", "sample_frames", "get_"),
    *("_standardize_", "_further_process_", "_merge_and_", "_validate_"),
)


class Declined(Exception):
    """Upstream's own code has to run this call. The user is told if it may come as a surprise."""

    def __init__(self, reason: str, surprising: bool = False) -> None:
        self.reason, self.surprising = reason, surprising


class Refused(ValueError, RuntimeError, ZeroDivisionError):
    """It has each type that upstream raises for input which it cannot cut into patches."""


class Doubted(Declined):
    """Most classes refuse this input, so upstream decides. If it refuses, `refusal` says why."""

    def __init__(self, reason: str, refusal: str) -> None:
        super().__init__(reason)
        self.refusal = refusal


def _is_routine(value: Any) -> bool:
    return not isinstance(value, type) and (callable(value) or hasattr(value, "__get__"))


def is_foreign(value: Any) -> bool:
    """Whether it is code from neither transformers nor us. `functools.wraps` does not hide that."""
    if not _is_routine(value):
        return False
    function = getattr(value, "__func__", None) or getattr(value, "fget", value)
    if isinstance(function, functools._lru_cache_wrapper):
        function = function.__wrapped__
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.partition(".")[0] not in ("transformers", "hf_fastpatch")


def _names_used_by(cls: type) -> set[str]:
    codes = (getattr(method, "__code__", None) for method in vars(cls).values())
    return {name for code in codes if code for name in code.co_names}


def _related(namespace: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in namespace.items() if not name.startswith(_UNRELATED)}


class ClassState:
    """A class as it stands, and all that we have learnt of it. Any change to it starts afresh."""

    def __init__(self, cls: Any) -> None:
        self.upstream = upstream = cls._upstream
        fetcher = next(base for base in upstream.__mro__ if "fetch_images" in vars(base))
        own_globals, fetcher_globals = (
            vars(sys.modules[c.__module__]) for c in (upstream, fetcher)
        )
        self._live = [*map(vars, cls.__mro__[:-1]), own_globals, fetcher_globals]
        self._seen = [dict(namespace) for namespace in self._live]

        self._steps = {
            name
            for base in upstream.__mro__
            for name, value in vars(base).items()
            if _is_routine(value) and not isinstance(value, property)
            if not name.startswith(_UNRELATED + _OBEYED)
        }
        foreign = [
            (owner, name)
            for owner in cls.__mro__[:-1]
            for name, value in vars(owner).items()
            if not name.startswith(_UNRELATED) and is_foreign(value)
        ]
        beneath = {name for owner, name in foreign if owner in upstream.__mro__}
        self._override: tuple[str, bool] | None = None
        for owner, name in foreign:
            if name in self._steps or (name == "preprocess" and owner in upstream.__mro__):
                patched = owner in upstream.__mro__ or is_our_own(owner)
                self._override = self._override or (f"{owner.__name__} overrides {name}", patched)

        self.has_own_loader = "fetch_images" in beneath or any(
            is_foreign(fetcher_globals.get(name)) for name in ("load_image", "load_image_as_tensor")
        )
        # Someone else's code, such as a patched `smart_resize`, may answer differently each time.
        self.repeats_itself = not foreign and not any(
            is_foreign(own_globals.get(name)) for name in _names_used_by(upstream)
        )
        self._cls = cls
        self._twins: Twins | None = None
        self.verdicts: dict[object, str | None] = {}  # of the conformance check

    @property
    def twins(self) -> Twins:
        # Not a cached_property, whose lock in Python 3.11 a forked child could inherit held.
        self._twins = self._twins or Twins(self._cls, self.upstream)
        return self._twins

    def is_current(self) -> bool:
        try:
            if self._live == self._seen:
                return True
            # `enable`, pickling and warnings all leave marks that have no part in a call.
            now = [dict(namespace) for namespace in self._live]
            if list(map(_related, now)) != list(map(_related, self._seen)):
                return False
            self._seen = now
            return True
        except (RuntimeError, ValueError):  # an array has been replaced
            return False

    def refuse_overrides(self, processor: Any) -> None:
        if self._override:
            raise Declined(*self._override)
        if not self._steps.isdisjoint(vars(processor)):
            step = min(self._steps.intersection(vars(processor)))
            raise Declined(f"{type(processor).__name__} overrides {step}")


_states: dict[type, ClassState] = {}


def state_of(cls: type) -> ClassState:
    state = _states.get(cls)
    if state is None or not state.is_current():
        state = _states[cls] = ClassState(cls)
    return state
