"""Puts our kernel behind `PIL.Image.Image.resize`, for the calls that it covers and speeds up."""

from time import perf_counter
from typing import Any

from ..attaching import Step
from ..report.counting import note
from ..report.once import first_use
from ..report.switches import is_off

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
        and not is_off()
    )


def _covered_call(
    image: Any, size: Any = None, resample: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """The size and the filter, of a call that the kernel covers."""
    plain = len(args) <= 2 and kwargs.keys() <= {"box", "reducing_gap"}
    plain = plain and all(value is None for value in (*args, *kwargs.values()))
    return plain and _is_covered(image, size, resample) and (size, resample)


def resize(pillows: Step, /, self: Any, *args: Any, **kwargs: Any) -> Any:
    if not (covered := _covered_call(self, *args, **kwargs)):
        return pillows(self, *args, **kwargs)
    from ..resize.images import resize_image

    size, resample = covered
    box = (0, 0, *self.size)  # as in Pillow, from before loading, which can change it
    self.load()
    unchanged, start = (self.im.mode, self.im.size) == ("RGB", box[2:]), perf_counter()
    ours = unchanged and resize_image(self, (size[1], size[0]), _FILTERS[resample])
    result = self._new(ours.im) if ours else pillows(self, size, resample, box)
    engine, reason = ("native", None) if ours else ("upstream", "the native engine cannot run")
    note("Image.resize", engine, reason, 1, perf_counter() - start)
    return result
