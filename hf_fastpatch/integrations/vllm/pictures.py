"""The Pillow images that our loader hands to vLLM."""

from collections.abc import Callable
from typing import Any

from PIL import ExifTags, Image

from ...common.wrapping import Function
from ...sources.pillow_memory import blocks_of

_OWN = "_loaded_by_hf_fastpatch"
_OPAQUE = 0xFF000000  # the least that an opaque pixel is, as a little-endian number


class Deferred(Image.Image):
    """An RGB image that becomes a plain one when its pixels are first wanted."""

    def __init__(
        self, size: tuple[int, int], info: dict[Any, Any], decode: Callable[[], Image.Image]
    ) -> None:
        super().__init__()
        self._mode, self._size, self.info, self._decode = "RGB", size, info, decode

    def _become_plain(self, pixels: Any) -> None:
        self._im = pixels
        self.__class__ = Image.Image  # type: ignore[assignment]
        vars(self).pop("_decode", None)

    @property
    def im(self) -> Any:
        self.load()
        return self.im

    @im.setter
    def im(self, pixels: Any) -> None:
        self._become_plain(pixels)

    def load(self) -> Any:
        if decode := vars(self).get("_decode"):  # else another thread has been quicker
            Deferred._become_plain(self, decode().im)
        return Image.Image.load(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.load()
        return self.__reduce_ex__(protocol)


def own(image: Image.Image) -> Image.Image:
    """Marks an image that no caller of vLLM holds, so that no copy has to protect it."""
    setattr(image, _OWN, True)
    return image


def upright(normalize: Function, image: Image.Image) -> Image.Image:
    """What vLLM's `normalize_image` gives, but with the same memory if nothing has to turn."""
    try:
        image.load()
        is_turned = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
    except Exception:  # as vLLM does, which then loads it again
        return image
    if is_turned or image.readonly:
        return normalize(image)
    return image._new(image.im)


def normalize_image(upstream: Function, image: Image.Image, /) -> Image.Image:
    """Our step where vLLM, after a miss in its cache, normalises a loaded image again."""
    return upright(upstream, image) if hasattr(image, _OWN) else upstream(image)


def opaque_as_rgb(image: object) -> Image.Image | None:
    """The same as pasting it on a new background. None unless it is RGBA, and wholly opaque."""
    if not isinstance(image, Image.Image) or image.mode != "RGBA" or not all(image.size):
        return None
    blocks = blocks_of(image)
    if not blocks or any(b.transpose(1, 2, 0).view("<u4").min() < _OPAQUE for b in blocks):
        return None
    converted = image.convert("RGB")
    converted.info = {}
    return converted
