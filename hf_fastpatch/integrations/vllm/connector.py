"""Stands in for vLLM's default media connector. One that the user names or registers wins."""

from types import ModuleType
from typing import Any

from ...report.switches import is_off
from ..hooks import Undo

_DEFAULT = "http"


def register_connector(media: ModuleType) -> Undo:
    from .loading import loader_class

    registry, stock, stock_loader = (
        media.MEDIA_CONNECTOR_REGISTRY,
        media.MediaConnector,
        media.ImageMediaIO,
    )
    make_loader, our_loader = stock._image_io, loader_class(stock_loader, media.MediaWithBytes)

    def _image_io(connector: Any, /, *args: Any, **kwargs: Any) -> Any:
        loader = make_loader(connector, *args, **kwargs)
        if type(loader) is stock_loader and not is_off():
            loader.__class__ = our_loader
        return loader

    ours = type(stock.__name__, (stock,), {"_image_io": _image_io})

    def replace(before: type, after: type) -> None:
        if registry.name2class[_DEFAULT] is before:
            registry.register(_DEFAULT)(after)

    replace(stock, ours)
    return lambda: replace(ours, stock)
