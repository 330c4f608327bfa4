"""Our subclasses. Each is made when it is first needed, so that no other model is imported.

Tools branch on a processor's class name, read its signatures, and look for functions in its module.
So a class has upstream's name and signatures, and a module that offers upstream's names.
"""

import copy
import sys
from functools import wraps
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ..common.probes import fork_lock
from ..common.wrapping import Function, copy_of, unpatched
from . import compat, dispatch, options, saving
from .call import Keywords
from .families import QWEN2_VIDEO, QWEN3_VIDEO, QWEN_IMAGES, Family, family_named, is_of_a_model
from .inputs import images
from .options import INSTANCE_OPTIONS
from .saving import FastPatchMixin

_PUBLIC = {
    "FastPatchImageProcessor": (QWEN_IMAGES, "torch"),
    "FastPatchImageProcessorPil": (QWEN_IMAGES, "pillow"),
    "FastPatchQwen2VLVideoProcessor": (QWEN2_VIDEO, "torch"),
    "FastPatchQwen3VLVideoProcessor": (QWEN3_VIDEO, "torch"),
}
_made: dict[type, type] = {}


def _init(original: Function, part: FastPatchMixin, /, *args: Any, **kwargs: Any) -> None:
    # Upstream writes min_pixels and max_pixels into the caller's dict, or into the class's.
    size = kwargs.get("size") or getattr(type(part), "size", None)
    if size is not None and not part._family.planar:
        kwargs["size"] = copy.copy(size)
    original(part, *args, **kwargs)
    compat.forget_options(part, INSTANCE_OPTIONS)


def _to_dict(original: Function, part: FastPatchMixin, /) -> Keywords:
    # A Hub export's classes save upstream's type name too, so that they load without trust.
    exported = type(part).__name__.startswith("FastPatch")
    saved = options.to_dict(original, copy_of(part, part._upstream) if exported else part)
    if exported and (auto_map := vars(part).get("auto_map")):
        saved["auto_map"] = copy.deepcopy(auto_map)
    return saving.as_saved(part, saved)


class _Module(ModuleType):
    """The module of one of our classes. Every name but the class's own is upstream's."""

    def __init__(self, family: Family, library: str) -> None:
        super().__init__(_module_name(family, library))
        vars(self).update(_row=(family, library), _theirs=None)

    def __getattr__(self, name: str) -> Any:
        family, library = self._row
        if name in _PUBLIC or family_named(name) == family:  # as pickle asks for the class
            ours_for(compat.class_of(family, library))
        if name in vars(self):
            return vars(self)[name]
        if self._theirs is None or name.startswith("__"):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(self._theirs, name)

    def __setattr__(self, name: str, value: object) -> None:
        is_theirs = self._theirs and name not in vars(self) and not name.startswith("__")
        vars(self._theirs if is_theirs else self)[name] = value

    def __dir__(self) -> list[str]:
        return [*vars(self), *dir(self._theirs or object)]


def _module_name(family: Family, library: str) -> str:
    return f"{__name__}.{family.name}_{library}"


def _row_named(name: str) -> tuple[Family, str] | None:
    stem, _, library = name.rpartition("_")
    family = family_named(stem) if library in ("torch", "pillow") else None
    return family and (family, library)


class _ModuleFinder:
    """Makes those modules importable, for a process that is given a pickle."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        parent, _, last = name.rpartition(".")
        return ModuleSpec(name, cls) if parent == __name__ and _row_named(last) else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> ModuleType | None:
        row = _row_named(spec.name.rpartition(".")[2])
        return row and _Module(*row)

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        pass


__path__: list[str] = []
sys.meta_path.append(_ModuleFinder)


def _wrapped(upstream: type, name: str, wrapper: Function) -> Function:
    """A method that gives the wrapper upstream's method, as that is at the time of the call."""

    @wraps(unpatched(getattr(upstream, name)))
    def method(*args: object, **kwargs: object) -> object:
        return wrapper(getattr(upstream, name), *args, **kwargs)

    return method


def _preprocess_wrapper(family: Family) -> Function:
    return dispatch.preprocess_videos if family.is_video else dispatch.preprocess_images


def _beneath(upstream: type, family: Family) -> type:
    """A base with our `preprocess`, since a model's own may rename its arguments or its result."""
    base = next(b for b in upstream.__mro__ if "preprocess" in vars(b) and not is_of_a_model(b))
    method = _wrapped(base, "preprocess", _preprocess_wrapper(family))
    return type(base.__name__, (base,), {"preprocess": method, "__module__": __name__})


def _add_wrappers(cls: type, family: Family, library: str) -> None:
    """Completes a class whose first bases are `FastPatchMixin` and one of upstream's."""
    upstream, module = cls.__bases__[1], import_module(_module_name(family, library))
    wrappers: dict[str, Function] = {"__init__": _init, "to_dict": _to_dict}
    if not family.is_video:
        wrappers["fetch_images"] = images.fetch_images
    if not family.planar:
        wrappers["preprocess"] = _preprocess_wrapper(family)
    source = vars(sys.modules[cls.__module__])["__file__"]
    attributes = {
        **{n: _wrapped(upstream, n, w) for n, w in wrappers.items() if hasattr(upstream, n)},
        **compat.declaring(upstream, INSTANCE_OPTIONS),
        **{"_upstream": upstream, "_family": family},
        # Pickle and inspect go by __qualname__, which stays. A new module resets the line number.
        **{"__name__": upstream.__name__, "__module__": module.__name__},
        "__firstlineno__": vars(cls).get("__firstlineno__"),
    }
    for name, value in attributes.items():
        setattr(cls, name, value)
    names = dict.fromkeys((cls.__name__, cls.__qualname__), cls)
    vars(module).update(names, __file__=source, _theirs=sys.modules[upstream.__module__])


def ours_for(upstream: type) -> Any:
    """Our subclass of one of upstream's classes, or None if we have none."""
    with fork_lock:
        if upstream not in _made and (row := compat.row_of(upstream)):
            if public := next((name for name in _PUBLIC if _PUBLIC[name] == row), None):
                from . import qwen

                cls = getattr(qwen, public)
            else:
                body = {"__doc__": upstream.__doc__, "__module__": upstream.__module__}
                beneath = [_beneath(upstream, row[0])] if row[0].planar else []
                cls = type(upstream.__name__, (FastPatchMixin, upstream, *beneath), body)
            _add_wrappers(cls, *row)
            _made[upstream] = cls
    return _made.get(upstream)


def import_name(upstream: type) -> str:
    """Where a user finds our subclass of one of upstream's classes."""
    public = (name for name, row in _PUBLIC.items() if row == compat.row_of(upstream))
    return next((f"hf_fastpatch.{name}" for name in public), f"{__name__}.{upstream.__name__}")


def __getattr__(name: str) -> Any:
    """A class by its public name, or by upstream's."""
    if name in _PUBLIC:
        return ours_for(compat.class_of(*_PUBLIC[name]))
    if _row_named(name):  # dill looks for a module here
        return import_module(f"{__name__}.{name}")
    if family := family_named(name):
        for library in ("torch", "pillow"):
            if (cls := compat.class_of(family, library)) and cls.__name__ == name:
                return ours_for(cls)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
