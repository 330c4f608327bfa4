"""Our classes. Each is made when it is first needed, so that no other model's code is imported.

Tools branch on a processor's class name and read its signatures, so a class has upstream's.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from . import compat
from .families import QWEN2_VIDEO, QWEN3_VIDEO, QWEN_IMAGES, family_named, family_of
from .image import ImageMixin
from .options import INSTANCE_OPTIONS
from .video import VideoMixin

_PUBLIC = {
    "FastPatchImageProcessor": (QWEN_IMAGES, "torch"),
    "FastPatchImageProcessorPil": (QWEN_IMAGES, "pillow"),
    "FastPatchQwen2VLVideoProcessor": (QWEN2_VIDEO, "torch"),
    "FastPatchQwen3VLVideoProcessor": (QWEN3_VIDEO, "torch"),
}
_made: dict[type, type] = {}


def _signed_as(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(theirs)
    def method(*args: Any, **kwargs: Any) -> Any:
        return ours(*args, **kwargs)

    return method


def ours_for(cls: Any) -> Any:
    """Our subclass of one of upstream's classes, or None if we have none."""
    if cls in _made:
        return _made[cls]
    family = family_of(cls)
    if not family or cls is not compat.class_of(
        family, "pillow" if compat.uses_pillow(cls) else "torch"
    ):
        return None
    mixin = VideoMixin if family.is_video else ImageMixin
    namespace = {
        name: _signed_as(getattr(cls, name), getattr(mixin, name))
        for name in ("__init__", "preprocess", "fetch_images", "to_dict")
        if hasattr(mixin, name)
    }
    namespace |= compat.declaring(cls, INSTANCE_OPTIONS)
    attributes = {
        "__module__": __name__,
        "__doc__": cls.__doc__,
        "_upstream": cls,
        "_family": family,
    }
    return _made.setdefault(cls, type(cls.__name__, (mixin, cls), {**namespace, **attributes}))


def import_name(cls: type) -> str:
    """Where a user finds our subclass of one of upstream's classes."""
    for name, row in _PUBLIC.items():
        if compat.class_of(*row) is cls:
            return f"hf_fastpatch.{name}"
    return f"{__name__}.{cls.__name__}"


def __getattr__(name: str) -> Any:
    """A class by its public name, or by its own, which is how pickle asks for it."""
    if name in _PUBLIC:
        return ours_for(compat.class_of(*_PUBLIC[name]))
    if family := family_named(name):
        for library in ("torch", "pillow"):
            if (cls := compat.class_of(family, library)) and cls.__name__ == name:
                return ours_for(cls)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
