"""The remote code, and how `export` and transformers' `register_for_auto_class` get to write it."""

import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from ..processors import compat
from ..processors.families import QWEN2_VIDEO, QWEN3_VIDEO, QWEN_IMAGES

MODULE = "fastpatch"
_HERE = Path(__file__).parent
# In the order of writing: the second imports the first.
CODE = {
    "portable.py": _HERE.parent / "engines" / "portable" / "writing.py",
    f"{MODULE}.py": _HERE / "remote_code.py",
}
_REMOTE_CLASSES = {
    QWEN_IMAGES: ("AutoImageProcessor", "FastPatchQwen2VLImageProcessorFast"),
    QWEN2_VIDEO: ("AutoVideoProcessor", "FastPatchQwen2VLVideoProcessor"),
    QWEN3_VIDEO: ("AutoVideoProcessor", "FastPatchQwen3VLVideoProcessor"),
}
_STAGED = f"{__name__}_staged"


def covers(part: Any) -> bool:
    """Whether the remote code has a class in place of this one, or of this instance's."""
    family = getattr(part, "_family", None)
    return family in _REMOTE_CLASSES and not compat.uses_pillow(part._upstream)


def auto_map(part: Any) -> dict[str, str]:
    if not covers(part):
        name = (part if isinstance(part, type) else type(part)).__name__
        raise ValueError(
            f"there is no remote code for {name}, only for the torchvision-based processors of "
            "Qwen-VL. Publish it as it is, and load it under hf_fastpatch.enable()."
        )
    auto_class, name = _REMOTE_CLASSES[part._family]
    return {auto_class: f"{MODULE}.{name}"}


def write_code(folder: Path) -> None:
    for name, path in CODE.items():
        shutil.copyfile(path, folder / name)


def is_our_own(cls: type) -> bool:
    """Not a subclass, whose code the remote code would drop."""
    return "_upstream" in vars(cls)


def register(part: Any, auto_class: Any = None) -> None:
    """Have a class, or one instance alone, saved with the remote code from now on."""
    (expected,) = auto_map(part)
    if (given := getattr(auto_class, "__name__", auto_class)) not in (None, expected):
        raise ValueError(f"this processor loads through {expected}, not through {given}")
    if is_our_own(part if isinstance(part, type) else type(part)):
        part._published = True
    else:
        part.register_for_auto_class()


def _is_published(part: Any) -> bool:
    return is_our_own(type(part)) and getattr(part, "_published", False)


def _prepare_to_save(part: Any) -> str:
    staged: Any = sys.modules.get(_STAGED)
    if staged is None or not Path(staged.__file__).exists():
        staged = ModuleType(_STAGED)
        staged.folder = TemporaryDirectory(prefix="hf-fastpatch-")
        staged.__file__ = str(Path(staged.folder.name, f"{MODULE}.py"))
        write_code(Path(staged.folder.name))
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
