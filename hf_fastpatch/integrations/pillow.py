"""Puts our kernel behind `PIL.Image.Image.resize`, for the calls that it covers and speeds up."""

from time import perf_counter
from typing import Any

from ..common.probes import first_use
from ..common.wrapping import Function
from ..report.counting import note
from ..report.switches import is_off

_FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # as `Image.Resampling` numbers them
# On small images and slivers, Pillow finishes in the time that we take to work out the taps.
# Pillow resizes RGBA by a call on the same image as RGBa, which is the one that we take.
_SMALLEST_SQUARE = {"RGB": 256, "RGBa": 768, "L": 768}
_SIDES = range(16, 1 << 15)


def _are(values: Any, count: int, *types: type) -> bool:
    is_sequence = type(values) in (tuple, list)
    return is_sequence and len(values) == count and all(type(value) in types for value in values)


def _is_worth_it(image: Any, size: Any, box: Any) -> bool:
    """False too for a box that Pillow refuses, or answers with a plain copy."""
    left, top, right, bottom = box
    width, height = right - left, bottom - top
    return (
        image.mode in _SMALLEST_SQUARE
        and width * height >= _SMALLEST_SQUARE[image.mode] ** 2
        and min(width, height) >= _SMALLEST_SQUARE[image.mode] / 2
        and all(side in _SIDES for side in image.size)
        and min(left, top, image.width - right, image.height - bottom) >= 0
        # The kernel reads whole rows, where Pillow reads the box alone.
        and 2 * width >= image.width
        and 2 * height >= image.height
        and (abs(width - size[0]) > 0.01 or abs(height - size[1]) > 0.01)
    )


def _covered_call(
    image: Any,
    /,
    size: Any = None,
    resample: Any = None,
    box: Any = None,
    reducing_gap: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The arguments, with their defaults, of a call that the kernel covers."""
    if image.width * image.height < _SMALLEST_SQUARE["RGB"] ** 2 or args or kwargs:
        return None
    resample = 3 if resample is None else resample
    # As in Pillow, the size is from before loading, which can change it.
    box = (0, 0, *image.size) if box is None else box
    return (
        isinstance(resample, int)
        and resample in _FILTERS
        and _are(size, 2, int)
        and all(side in _SIDES for side in size)
        and _are(box, 4, int, float)
        and _is_worth_it(image, size, box)
        and (reducing_gap is None or (type(reducing_gap) in (int, float) and reducing_gap >= 1))
        # The checks before a first use hold this lock, and must meet the real Pillow.
        and not first_use._is_owned()  # type: ignore[attr-defined]
        and not is_off()
        and (size, resample, tuple(box), reducing_gap)
    )


def _reduced(image: Any, size: Any, resample: int, box: Any, gap: float) -> tuple[Any, Any]:
    """The image and the box after Pillow has averaged it down by whole factors."""
    factors = tuple(max(1, int((box[i + 2] - box[i]) / size[i] / gap)) for i in (0, 1))
    if factors == (1, 1):
        return image, box
    region = image._get_safe_box(size, resample, box)
    # A few file formats hide the method behind a number of the same name.
    reduce = image.reduce if callable(image.reduce) else image._new(image.im).reduce
    edges = tuple((edge - region[i % 2]) / factors[i % 2] for i, edge in enumerate(box))
    return reduce(factors, box=region), edges


def resize(pillows: Function, /, self: Any, *args: Any, **kwargs: Any) -> Any:
    if not (covered := _covered_call(self, *args, **kwargs)):
        return pillows(self, *args, **kwargs)
    from ..engines.native.pillow_resize import resize_in_mode

    size, resample, box, gap = covered
    announced = self.mode, self.size
    self.load()
    image, ours, start = self, None, perf_counter()
    if (self.im.mode, self.im.size) == announced:
        if gap is not None:
            (image, box), gap = _reduced(self, size, resample, box, gap), None
        if image is not self and not _is_worth_it(image, size, box):
            return pillows(image, size, resample, box)
        part = None if box == (0, 0, *image.size) else box
        ours = resize_in_mode(image, (size[1], size[0]), _FILTERS[resample], part)
    result = image._new(ours.im) if ours else pillows(image, size, resample, box, gap)
    engine, reason = ("native", None) if ours else ("upstream", "the native engine cannot run")
    note("Image.resize", engine, reason, 1, perf_counter() - start)
    return result
