"""The base of our subclasses, which `register_for_auto_class` makes save the remote code too."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any, ClassVar

import torch

from . import compat
from .families import Family, family_named

MODULE = "fastpatch"
_STAGED = f"{__name__}_staged"


def derives_from_our_class(part: object) -> bool:
    """Whether the remote code has a class in place of this one, or of this instance's."""
    return hasattr(part, "_upstream")


def remote_name(upstream: type) -> str:
    """It holds upstream's name in every version, since tools look for that in a class's."""
    family = family_named(upstream.__name__)
    assert family
    suffix = "" if family.is_video else "Pil" if compat.uses_pillow(upstream) else "Fast"
    return f"FastPatch{family.name}{suffix}"


def auto_map(part: Any) -> dict[str, str]:
    auto_class = "AutoVideoProcessor" if part._family.is_video else "AutoImageProcessor"
    return {auto_class: f"{MODULE}.{remote_name(part._upstream)}"}


def is_exactly_our_class(cls: type) -> bool:
    """Not a subclass, whose code the remote code would drop."""
    return "_upstream" in vars(cls)


def register(part: Any, auto_class: Any = None) -> None:
    """Have a class, or one instance alone, saved with the remote code from now on."""
    (expected,) = auto_map(part)
    if (given := getattr(auto_class, "__name__", auto_class)) not in (None, expected):
        raise ValueError(f"this processor loads through {expected}, not through {given}")
    if is_exactly_our_class(part if isinstance(part, type) else type(part)):
        part._published = True
    else:
        part.register_for_auto_class()


def _is_published(part: Any) -> bool:
    return is_exactly_our_class(type(part)) and getattr(part, "_published", False)


def _code() -> dict[str, bytes]:
    from ..bundle.packing import code_files
    from ..engines.native.core import MISSING

    return code_files(source_only=bool(MISSING))


def _prepare_to_save(part: Any) -> str:
    staged: Any = sys.modules.get(_STAGED)
    if staged is None or not Path(staged.__file__).exists():
        staged = ModuleType(_STAGED)
        staged.folder = TemporaryDirectory(prefix="hf-fastpatch-")
        staged.__file__ = str(Path(staged.folder.name, f"{MODULE}.py"))
        for name, content in _code().items():
            Path(staged.folder.name, name).write_bytes(content)
        sys.modules[_STAGED] = staged
    part.__module__ = _STAGED
    return next(iter(auto_map(part)))


class AutoClass:
    """A part's `_auto_class`, which can be assigned to like upstream's plain attribute.

    Every way of saving reads it, and then copies the module that `part.__module__` names, with
    its imports. So the instance is pointed at a copy of the remote code under its published names.
    """

    def __get__(self, part: Any, owner: type) -> str | None:
        return _prepare_to_save(part) if _is_published(part) else None


def as_saved(part: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Without our marks, and with the right `auto_map`: upstream's names the installed class."""
    for mark in ("_published", "__module__"):
        settings.pop(mark, None)
    if _is_published(part):
        settings["auto_map"] = {**settings.get("auto_map", {}), **auto_map(part)}
    return settings


class FastPatchMixin:
    """The first base of each of our subclasses. An instance keeps only the options."""

    output_dtype: torch.dtype | str | None = None
    cpu_exact: bool | None = None
    input_divisor: float | None = None

    _upstream: ClassVar[Any]
    _family: ClassVar[Family]
    _auto_class = AutoClass()

    @classmethod
    def register_for_auto_class(cls, *args: Any, **kwargs: Any) -> None:
        if is_exactly_our_class(cls):
            register(cls, *args, **kwargs)
        else:  # a subclass is saved with its own module
            cls._upstream.register_for_auto_class.__func__(cls, *args, **kwargs)
