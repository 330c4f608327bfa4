"""Puts our kernel behind `PIL.Image.Image.resize`, for the calls that it covers and speeds up."""

from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any

from ..report.once import first_use

_FILTERS = {None: "bicubic", 2: "bilinear", 3: "bicubic"}  # as `Image.Resampling` numbers them
# On small images and slivers, Pillow finishes in the time that we take to work out the taps.
_SMALLEST_AREA = 256 * 256
_SIDES, _RESIZED_SIDES = range(64, 1 << 15), range(16, 1 << 15)


def _is_covered(image: Any, size: Any, resample: Any) -> bool:
    return (
        image.width * image.height >= _SMALLEST_AREA
        and image.mode == "RGB"
        and (resample is None or isinstance(resample, int))
        and resample in _FILTERS
        and type(size) in (tuple, list)
        and len(size) == 2
        and all(type(side) is int and side in _RESIZED_SIDES for side in size)
        and all(side in _SIDES for side in image.size)
        and tuple(size) != image.size
        # The checks before a first use hold this lock, and must meet the real Pillow.
        and not first_use._is_owned()  # type: ignore[attr-defined]
    )


def patch(module: ModuleType) -> Callable[[], None]:
    """Takes `PIL.Image`, and returns what undoes the change."""
    pillows = module.Image.resize

    @wraps(pillows)
    def resize(
        self: Any,
        size: Any,
        resample: Any = None,
        box: Any = None,
        reducing_gap: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        plain = box is None and reducing_gap is None and not args and not kwargs
        if plain and _is_covered(self, size, resample):
            from ..resize.images import resize_image

            box = (0, 0, *self.size)  # as in Pillow, from before loading, which can change it
            self.load()
            unchanged = (self.im.mode, self.im.size) == ("RGB", box[2:])
            if unchanged and (result := resize_image(self, (size[1], size[0]), _FILTERS[resample])):
                return self._new(result.im)
        return pillows(self, size, resample, box, reducing_gap, *args, **kwargs)

    module.Image.resize = resize
    return partial(setattr, module.Image, "resize", pillows)
