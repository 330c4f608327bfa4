"""A subclass of vLLM's image loader, which copies less and decodes a known file only if needed.

vLLM's own code still applies its limits and raises its errors. When a file comes again, vLLM
normally finds its result in a cache and never reads its pixels, so we return a lazy image.
"""

import hashlib
import inspect
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from PIL import ExifTags, Image, ImageFile

from ...common.caching import Cache
from ...common.comparing import compared
from ...common.wrapping import Function, copy_of, rebound
from ...scope import current_scope
from ...sources.images.lazy import LazyImage
from ...sources.pillow_memory import blocks_of

_BUDGET = "decoded_budget"  # the loader's attribute that limits the pixels of a request
_PRIVATE = "_loaded_by_hf_fastpatch"
_OPAQUE = 0xFF000000  # the lowest value of an opaque pixel, as a little-endian number
# A file's metadata can run to megabytes. So we remember many small headers and a few large ones,
# which take at most 16 MiB together.
_SMALL_HEADER, _SMALL_HEADERS = 1 << 10, 6144  # bytes, and how many
_LARGE_HEADER, _LARGE_HEADERS = 128 << 10, 64


def _mark_private(image: Image.Image) -> Image.Image:
    """Mark an image that no caller of vLLM holds, and that vLLM therefore need not copy."""
    setattr(image, _PRIVATE, True)
    return image


def _upright(normalize: Function, image: Image.Image) -> Image.Image:
    """What vLLM's `normalize_image` gives, but without a copy if the image is upright."""
    try:
        image.load()
        is_turned = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
    except Exception:  # as vLLM does, which then loads it again
        return image
    if is_turned or image.readonly:
        return normalize(image)
    return image._new(image.im)


def normalize_image(original: Function, image: Image.Image, /) -> Image.Image:
    """The wrapper of the function by which vLLM, after a cache miss, normalises an image again."""
    return _upright(original, image) if hasattr(image, _PRIVATE) else original(image)


def _opaque_as_rgb(image: object) -> Image.Image | None:
    """Convert a wholly opaque RGBA image, as pasting it on a background would. None otherwise."""
    if not isinstance(image, Image.Image) or image.mode != "RGBA" or not all(image.size):
        return None
    blocks = blocks_of(image)
    if not blocks or any(b.transpose(1, 2, 0).view("<u4").min() < _OPAQUE for b in blocks):
        return None
    converted = image.convert("RGB")
    converted.info = {}
    return converted


class _WithinLimits(BaseException):
    """Stops vLLM's loader after its checks and before it decodes. No handler there catches it."""


def _stop(_: Image.Image) -> NoReturn:
    raise _WithinLimits


def _key(loader: object, data: bytes) -> bytes:
    settings = {name: value for name, value in vars(loader).items() if name != _BUDGET}
    described = repr((settings, ImageFile.LOAD_TRUNCATED_IMAGES)).encode()
    return hashlib.sha256(data).digest() + hashlib.sha256(described).digest()


def _pickled_header(loaded: Any) -> bytes:
    """What a lazy image needs in order to take this one's place. Empty if none can."""
    with suppress(pickle.PicklingError, TypeError, AttributeError):
        if type(image := loaded.media) is Image.Image and image.mode == "RGB":
            return pickle.dumps((image.size, image.info, loaded.io_config))
    return b""


def loader_class(original: Any, with_bytes: type) -> type:
    """Make our subclass of vLLM's loader. Raises an error if that is not the one that we know."""
    load, convert = original.load_bytes, original._convert_image_mode
    parameters = [*inspect.signature(load).parameters], [*inspect.signature(with_bytes).parameters]
    if parameters != (["self", "data"], ["media", "original_bytes", "io_config"]):
        raise TypeError(f"the image loader has other parameters: {parameters}")
    if missing := {"normalize_image", "_convert_image_mode", _BUDGET} - {*load.__code__.co_names}:
        raise AttributeError(f"the image loader does not use {sorted(missing)}")
    small, large = Cache[bytes](_SMALL_HEADERS), Cache[bytes](_LARGE_HEADERS)
    was_decoded_late = Cache[bool](_SMALL_HEADERS)

    def header_of(key: bytes, read: Callable[[], bytes]) -> bytes:
        in_large = partial(large.get, key, read, lambda h: _SMALL_HEADER < len(h) <= _LARGE_HEADER)
        return small.get(key, in_large, lambda h: 0 < len(h) <= _SMALL_HEADER)

    def decode(loader: object, data: bytes) -> Any:
        normalize = partial(_upright, load.__globals__["normalize_image"])
        loaded = rebound(load, normalize_image=normalize)(loader, data)
        if isinstance(loaded.media, Image.Image):
            _mark_private(loaded.media)
        return loaded

    def decode_late(loader: object, data: bytes, key: bytes, _: LazyImage) -> Image.Image:
        # vLLM's cache is off, or has dropped this file. From now on we decode it at once, since
        # that happens on vLLM's loading threads.
        was_decoded_late.get(key, lambda: True)
        # The pixels have been charged to the request's budget already.
        return decode(copy_of(loader, **{_BUDGET: None}), data).media

    def load_bytes(loader: object, data: bytes) -> Any:
        return wrapper(original.load_bytes, loader, data)

    @compared(lambda *_: "vLLM image loading")
    def wrapper(current_load: Function, loader: object, data: bytes) -> Any:
        if current_load is not load or current_scope().bypass:
            return current_load(loader, data)
        key, decoded = _key(loader, data), []
        is_compared = current_scope().events is not None  # a lazy image would hide its cost
        if is_compared or was_decoded_late.get(key, lambda: False, keep=bool):
            return decode(loader, data)

        def read_header() -> bytes:
            decoded.append(decode(loader, data))
            return _pickled_header(decoded[0])

        # Only a file that has decoded before is lazy, so a bad one always raises its error here.
        header = header_of(key, read_header)
        if decoded:
            return decoded[0]
        with suppress(_WithinLimits):
            return rebound(load, normalize_image=_stop)(loader, data)
        size, info, io_config = pickle.loads(header)
        image = LazyImage(size, info, partial(decode_late, loader, data, key))
        return with_bytes(_mark_private(image), data, io_config)

    def convert_mode(loader: Any, image: Image.Image) -> Image.Image:
        is_ours = loader.image_mode == "RGB" and not current_scope().bypass
        return (is_ours and _opaque_as_rgb(image)) or convert(loader, image)

    body = {"load_bytes": load_bytes, "_convert_image_mode": convert_mode}
    return type(original.__name__, (original,), body)
