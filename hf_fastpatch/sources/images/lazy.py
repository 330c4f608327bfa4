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
        self._mode, self._size, self.info = "RGB", size, info
        self._making = make_image, list[Any]()

    @property
    def pending(self) -> bool:
        """Whether the pixels are still to be made."""
        return "_making" in vars(self)

    @property
    def im(self) -> Any:
        # Another thread may change this object's class at any moment, so `super()` is not safe.
        if making := vars(self).get("_making"):
            # Of several threads, all take the first one's pixels, which it may be reading by now.
            make_image, made = making
            made.append(make_image(self).im)
            self.im = made[0]
        return vars(Image.Image)["im"].fget(self)

    @im.setter
    def im(self, pixels: Any) -> None:
        self._im = pixels
        vars(self).pop("_making", None)
        if type(self) is LazyImage:
            self.__class__ = Image.Image  # type: ignore[assignment]

    def load(self) -> Any:
        _ = self.im
        return Image.Image.load(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.load()  # first, because it may change the class that is pickled
        return object.__reduce_ex__(self, protocol)
