"""What we know about a processor's class, and whether any of its methods has been replaced."""

import sys
from typing import Any

from ..common.wrapping import home_of, is_ours, is_replaced, is_routine, unpatched
from . import compat
from .families import Family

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
# Methods that are given the inputs as the user gave them.
_READING = ("_prepare_image", "_preprocess_image_like", "_decode_and_sample")
_OF_VIDEO = ("_decode_and_sample_videos", "_prepare_input_videos", "_preprocess", "fetch_videos")


def _names_used_by(cls: type) -> set[str]:
    codes = (getattr(unpatched(method), "__code__", None) for method in vars(cls).copy().values())
    return {name for code in codes if code for name in code.co_names}


def _related(namespace: dict[str, object]) -> dict[str, object]:
    return {k: unpatched(v) for k, v in namespace.items() if not k.startswith(_UNRELATED)}


class ClassState:
    """A snapshot of a class and its modules.

    Caches and probes have it in their keys. When anything in the class changes, `state_of` makes a
    new one, so nothing that was found out before is used again. It reads copies of the namespaces,
    because another thread can add a name to a class at any time, as pickling does.
    """

    def __init__(self, cls: type, upstream: type, family: Family) -> None:
        self.upstream: Any = upstream
        self.family = family
        fetcher = next((b for b in upstream.__mro__ if "fetch_images" in vars(b)), upstream)
        own_names, fetchers_names = (vars(sys.modules[c.__module__]) for c in (upstream, fetcher))
        self._live: list[Any] = [*map(vars, cls.__mro__[:-1]), own_names, fetchers_names]
        self._seen = [namespace.copy() for namespace in self._live]
        self.attached = self._has_our_wrapper()  # on upstream's class, or on our subclass

        # The methods whose work the fused pass does, and which it therefore never calls.
        self._methods = {
            name
            for base in upstream.__mro__
            for name, value in vars(base).copy().items()
            if is_routine(value) and not isinstance(value, property)
            if not name.startswith(_UNRELATED + _OBEYED)
        }
        # Methods that are not upstream's own, with the classes that have them.
        foreign = [
            (owner, name)
            for owner in cls.__mro__[:-1]
            for name, value in vars(owner).copy().items()
            if not name.startswith(_UNRELATED) and is_routine(value)
            # One of transformers' own classes may derive from another, too.
            if is_replaced(value)
            or (owner not in upstream.__mro__ and home_of(value).startswith("transformers."))
        ]
        beneath = {name for owner, name in foreign if owner in upstream.__mro__}
        self._override: tuple[str, bool] | None = None
        self.overrides_loading = False
        for owner, name in foreign:
            if name in self._methods or (name == "preprocess" and owner in upstream.__mro__):
                should_warn = owner in upstream.__mro__ or "_upstream" in vars(owner)
                override = f"{owner.__name__} overrides {name}", should_warn
                self._override = self._override or override
                self.overrides_loading |= name.startswith(_READING)
        for name in ("fetch_images", *_OF_VIDEO * family.is_video):
            if not hasattr(upstream, name):
                self._override = f"this version of transformers has no {name}", True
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
            for name, value in vars(owner).copy().items()
            if isinstance(value, (dict, list)) and not name.startswith("_")
            if name not in compat.declared_keywords(cls) and name != "model_input_names"
        ]

    def is_current(self) -> bool:
        try:
            if self._live == self._seen:
                return True
            # `enable`, pickling and warnings all leave marks that have no part in a call.
            now = [namespace.copy() for namespace in self._live]
            if list(map(_related, now)) != list(map(_related, self._seen)):
                return False
            self._seen = now
            self.attached = self._has_our_wrapper()
            return True
        except (RuntimeError, ValueError):  # an array has been replaced
            return False

    def _has_our_wrapper(self) -> bool:
        return any(is_ours(namespace.get("preprocess")) for namespace in self._seen)

    def override_in(self, processor: object) -> tuple[str, bool] | None:
        """Why upstream's code has to run, if it has, and whether that may surprise the user."""
        if self._override or self._methods.isdisjoint(vars(processor)):
            return self._override
        name = min(self._methods.intersection(vars(processor)))
        return f"{type(processor).__name__} overrides {name}", False


_states: dict[type, ClassState | None] = {}


def state_of(cls: type) -> ClassState | None:
    """None unless the class is a supported one, or derives from one."""
    state = _states.get(cls)
    if not (state.is_current() if state else cls in _states):
        rows = ((base, row[0]) for base in cls.__mro__ if (row := compat.row_of(base)))
        found = next(rows, None)
        state = _states[cls] = found and ClassState(cls, *found)
    return state


def is_attached(processor: object) -> bool:
    """Whether it is of a fused class, and its calls reach our dispatcher."""
    state = state_of(type(processor))
    return state is not None and state.attached
