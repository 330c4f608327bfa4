"""Notices when a step has been replaced: in a subclass, on an instance, or on a class itself."""

import sys
from typing import TYPE_CHECKING, Any

from ..common.wrapping import home_of, is_ours, is_replaced, is_routine, unpatched
from . import compat
from .families import Family

if TYPE_CHECKING:
    from .fused.settings import Settings

_OURS_AND_THEIRS = ("transformers.", "hf_fastpatch.")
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
# Steps that are given the inputs as the user gave them.
_READING = ("_prepare_image", "_preprocess_image_like", "_decode_and_sample")
_OF_VIDEO = ("_decode_and_sample_videos", "_prepare_input_videos", "_preprocess", "fetch_videos")


class Unsupported(Exception):
    """Upstream's own code has to run this call. The user is told if it may come as a surprise."""

    def __init__(self, reason: str, surprising: bool = False) -> None:
        self.reason, self.surprising = reason, surprising


class Doubted(Unsupported):
    """Most classes refuse this input, so upstream decides. If it refuses, `refusal` says why."""

    def __init__(self, reason: str, refusal: str) -> None:
        super().__init__(reason)
        self.refusal = refusal


class InvalidInput(ValueError, RuntimeError, ZeroDivisionError):
    """It has each type that upstream raises for input which it cannot cut into patches."""


class BadSetting(ValueError):
    """No picture could be processed with it."""


def _names_used_by(cls: type) -> set[str]:
    codes = (getattr(unpatched(method), "__code__", None) for method in vars(cls).values())
    return {name for code in codes if code for name in code.co_names}


def _related(namespace: dict[str, object]) -> dict[str, object]:
    return {k: unpatched(v) for k, v in namespace.items() if not k.startswith(_UNRELATED)}


class ClassState:
    """A class as it stands, and all that we have learnt of it. Any change to it starts afresh."""

    def __init__(self, cls: type, upstream: type, family: Family) -> None:
        self.upstream: Any = upstream
        self.family = family
        fetcher = next((b for b in upstream.__mro__ if "fetch_images" in vars(b)), upstream)
        own_names, fetchers_names = (vars(sys.modules[c.__module__]) for c in (upstream, fetcher))
        self._live = [*map(vars, cls.__mro__[:-1]), own_names, fetchers_names]
        self._seen = [dict(namespace) for namespace in self._live]
        self.attached = self._has_our_steps()  # in either way

        self._steps = {
            name
            for base in upstream.__mro__
            for name, value in vars(base).items()
            if is_routine(value) and not isinstance(value, property)
            if not name.startswith(_UNRELATED + _OBEYED)
        }
        foreign = [
            (owner, name)
            for owner in cls.__mro__[:-1]
            for name, value in vars(owner).items()
            if not name.startswith(_UNRELATED) and is_routine(value)
            # One of transformers' own classes may derive from another, too.
            if is_replaced(value)
            or (owner not in upstream.__mro__ and home_of(value).startswith("transformers."))
        ]
        beneath = {name for owner, name in foreign if owner in upstream.__mro__}
        self._override: Unsupported | None = None
        self.overrides_loading = False
        for owner, name in foreign:
            if name in self._steps or (name == "preprocess" and owner in upstream.__mro__):
                patched = owner in upstream.__mro__ or "_upstream" in vars(owner)
                override = Unsupported(f"{owner.__name__} overrides {name}", surprising=patched)
                self._override = self._override or override
                self.overrides_loading |= name.startswith(_READING)
        for name in ("fetch_images", *_OF_VIDEO * family.is_video):
            if not hasattr(upstream, name):
                self._override = Unsupported(f"this version of transformers has no {name}", True)
                self.overrides_loading = True

        self.has_own_loader = "fetch_images" in beneath or any(
            is_replaced(fetchers_names.get(name)) for name in ("load_image", "load_image_as_tensor")
        )
        # Someone else's code, such as a patched `smart_resize`, may answer differently each time.
        self.is_cacheable = not foreign and not any(
            is_replaced(own_names.get(name)) for name in _names_used_by(upstream)
        )
        # Editing one of these in place changes the settings of the instances that inherit it.
        self.mutable_defaults = [
            name
            for owner in cls.__mro__
            for name, value in vars(owner).items()
            if isinstance(value, (dict, list)) and not name.startswith("_")
            if name not in compat.declared_keywords(cls) and name != "model_input_names"
        ]
        self.dry_runner: type | None = None
        self.settings: dict[object, Settings] = {}  # by all that they were resolved from
        self.verdicts: dict[object, str | bool] = {}  # of the conformance check

    def is_current(self) -> bool:
        try:
            if self._live == self._seen:
                return True
            # `enable`, pickling and warnings all leave marks that have no part in a call.
            now = [dict(namespace) for namespace in self._live]
            if list(map(_related, now)) != list(map(_related, self._seen)):
                return False
            self._seen = now
            self.attached = self._has_our_steps()
            return True
        except (RuntimeError, ValueError):  # an array has been replaced
            return False

    def _has_our_steps(self) -> bool:
        return any(is_ours(namespace.get("preprocess")) for namespace in self._seen)

    def refuse_overrides(self, processor: object) -> None:
        if self._override:
            raise Unsupported(self._override.reason, self._override.surprising)
        if not self._steps.isdisjoint(vars(processor)):
            step = min(self._steps.intersection(vars(processor)))
            raise Unsupported(f"{type(processor).__name__} overrides {step}")


_states: dict[type, ClassState | None] = {}


def state_of(cls: type) -> ClassState | None:
    """None unless the class is a supported one, or derives from one."""
    state = _states.get(cls)
    if not (state.is_current() if state else cls in _states):
        rows = ((base, row[0]) for base in cls.__mro__ if (row := compat.row_of(base)))
        found = next(rows, None)
        state = _states[cls] = found and ClassState(cls, *found)
    return state
