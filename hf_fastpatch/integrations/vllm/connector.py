"""Replaces vLLM's default media connector with a subclass that uses our image loader.

A connector that the user names or registers is left in place.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...report.messages import say_once
from ...report.switches import is_off
from ...scope import current_scope

_DEFAULT = "http"
_OLDEST = 0, 34
_UNTAGGED = 0, 1  # a build from source without git's tags has this version at most


def tell_if_too_old() -> bool:
    """Warn if the loaded vLLM is too old for our connector, and return whether it is."""
    vllm = sys.modules.get("vllm")
    version = getattr(vllm, "__version_tuple__", _UNTAGGED)[:2]
    if not _UNTAGGED < version < _OLDEST:
        return False
    say_once(
        f"faster image loading needs vLLM {_OLDEST[0]}.{_OLDEST[1]} or later, and this is "
        f"{version[0]}.{version[1]}, so vLLM's own loader runs. The processors are still sped up.",
        topic="attaching",  # it explains any other patch that this version refuses
    )
    return True


def register_connector(media: ModuleType) -> Callable[[], None]:
    """Register our connector, and return the function that undoes that."""
    if tell_if_too_old():
        return lambda: None
    from .loading import loader_class

    registry, original, original_loader = (
        media.MEDIA_CONNECTOR_REGISTRY,
        media.MediaConnector,
        media.ImageMediaIO,
    )
    make_loader, our_loader = (
        original._image_io,
        loader_class(original_loader, media.MediaWithBytes),
    )

    def _image_io(connector: Any, /, *args: Any, **kwargs: Any) -> Any:
        loader = make_loader(connector, *args, **kwargs)
        if type(loader) is original_loader and not (is_off() or current_scope().bypass):
            loader.__class__ = our_loader
        return loader

    ours = type(original.__name__, (original,), {"_image_io": _image_io})

    def replace(before: type, after: type) -> None:
        if registry.name2class[_DEFAULT] is before:
            registry.register(_DEFAULT)(after)

    replace(original, ours)
    return lambda: replace(ours, original)
