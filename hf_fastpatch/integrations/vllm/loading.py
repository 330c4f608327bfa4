"""vLLM's own image loader, with its limits and errors, less its copies and repeated decoding."""

import copy
import hashlib
import inspect
import pickle
import threading
from collections import OrderedDict
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from PIL import Image, ImageFile

from ...common.wrapping import rebound
from .pictures import Deferred, opaque_as_rgb, own, upright

_BUDGET = "decoded_budget"


class _WithinLimits(BaseException):
    """Ends vLLM's loading between its checks and its decoding. No handler there catches it."""


def _stop(_: Image.Image) -> NoReturn:
    raise _WithinLimits


def _key(loader: Any, data: bytes) -> bytes:
    settings = {name: value for name, value in vars(loader).items() if name != _BUDGET}
    described = repr((settings, ImageFile.LOAD_TRUNCATED_IMAGES)).encode()
    return hashlib.sha256(data).digest() + hashlib.sha256(described).digest()


def loader_class(stock: Any, with_bytes: type) -> type:
    """Raises if this vLLM's loader is not the one that we know."""
    load, convert, seen = stock.load_bytes, stock._convert_image_mode, Seen()
    parameters = [*inspect.signature(load).parameters], [*inspect.signature(with_bytes).parameters]
    if parameters != (["self", "data"], ["media", "original_bytes", "io_config"]):
        raise TypeError(f"the image loader has other parameters: {parameters}")
    if missing := {"normalize_image", "_convert_image_mode", _BUDGET} - {*load.__code__.co_names}:
        raise AttributeError(f"the image loader does not use {sorted(missing)}")

    def decode(loader: Any, data: bytes) -> Any:
        normalize = partial(upright, load.__globals__["normalize_image"])
        loaded = rebound(load, normalize_image=normalize)(loader, data)
        if isinstance(loaded.media, Image.Image):
            own(loaded.media)
        return loaded

    def decode_late(loader: Any, data: bytes, key: bytes) -> Image.Image:
        # vLLM's cache is off, or has dropped it. Its pool of loaders is the better place then.
        seen.never_defer(key)
        loader = copy.copy(loader)
        setattr(loader, _BUDGET, None)  # the request has been charged
        return decode(loader, data).media

    def load_bytes(loader: Any, data: bytes) -> Any:
        if stock.load_bytes is not load:  # someone has replaced it since
            return stock.load_bytes(loader, data)
        # Only bytes that have decoded before can wait, so a bad file fails here as it always does.
        if not (known := seen.get(key := _key(loader, data))):
            loaded = decode(loader, data)
            if type(image := loaded.media) is Image.Image and image.mode == "RGB":
                seen.add(key, (image.size, image.info, loaded.io_config))
            return loaded
        with suppress(_WithinLimits):
            return rebound(load, normalize_image=_stop)(loader, data)
        size, info, io_config = known
        deferred = Deferred(size, info, partial(decode_late, loader, data, key))
        return with_bytes(own(deferred), data, io_config)

    def convert_mode(loader: Any, image: Any) -> Any:
        return (loader.image_mode == "RGB" and opaque_as_rgb(image)) or convert(loader, image)

    body = {"load_bytes": load_bytes, "_convert_image_mode": convert_mode}
    return type(stock.__name__, (stock,), body)


_MOST_BYTES = 16 << 20
_ENTRY_BYTES = 256  # besides its facts
_LARGEST_FACTS = 256 << 10  # a file's metadata can run to megabytes


class Seen:
    """The least recently used go first. Facts are kept pickled, so each reader has its own."""

    def __init__(self) -> None:
        self._facts: OrderedDict[bytes, bytes] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def get(self, key: bytes) -> Any:
        with self._lock:
            if (facts := self._facts.get(key)) is not None:
                self._facts.move_to_end(key)
        return pickle.loads(facts) if facts else None

    def add(self, key: bytes, facts: object) -> None:
        with suppress(pickle.PicklingError, TypeError, AttributeError):
            if len(pickled := pickle.dumps(facts)) <= _LARGEST_FACTS and key not in self._facts:
                self._put(key, pickled)

    def never_defer(self, key: bytes) -> None:
        self._put(key, b"")

    def _put(self, key: bytes, facts: bytes) -> None:
        with self._lock:
            if (before := self._facts.pop(key, None)) is not None:
                self._bytes -= len(before) + _ENTRY_BYTES
            self._facts[key] = facts
            self._bytes += len(facts) + _ENTRY_BYTES
            while self._bytes > _MOST_BYTES:
                self._bytes -= len(self._facts.popitem(last=False)[1]) + _ENTRY_BYTES
