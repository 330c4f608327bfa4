"""A Pillow image whose pixels are made only when they are needed."""

from collections.abc import Callable
from typing import Any

from PIL import Image


class LazyImage(Image.Image):
    """An RGB image that calls `make_image(self)` for its pixels when they are first used.

    It then turns into a plain Pillow image, unless it belongs to a subclass.
    """

    def __init__(
        self, size: tuple[int, int], info: dict[Any, Any], make_image: Callable[[Any], Image.Image]
    ) -> None:
        super().__init__()
        self._mode, self._size, self.info, self._make_image = "RGB", size, info, make_image

    @property
    def pending(self) -> bool:
        """Whether the pixels are still to be made."""
        return "_make_image" in vars(self)

    @property
    def im(self) -> Any:
        # Another thread may change this object's class at any moment, so `super()` is not safe.
        if make_image := vars(self).get("_make_image"):
            self.im = make_image(self).im
        return vars(Image.Image)["im"].fget(self)

    @im.setter
    def im(self, pixels: Any) -> None:
        self._im = pixels
        vars(self).pop("_make_image", None)
        if type(self) is LazyImage:
            self.__class__ = Image.Image  # type: ignore[assignment]

    def load(self) -> Any:
        _ = self.im
        return Image.Image.load(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.load()  # first, because it may change the class that is pickled
        return object.__reduce_ex__(self, protocol)
