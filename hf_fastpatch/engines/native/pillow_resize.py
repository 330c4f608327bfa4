"""Pillow's resize, on our kernel. Nothing here needs torch."""

import inspect
from functools import cache

import numpy as np
from PIL import Image

from ...common.probes import first_use
from ...plan.pictures import Picture, Size, size_of
from ...report.messages import say_once
from ...sources.pillow_memory import blocks_of, grey_as_planes
from ...sources.views import view_of
from ..engine import Forced, forced
from .axes import WHOLE, Spans, byte_resize, in_pass_order
from .core import core, instruction_set
from .variants import TELLING_PILLOW_SIZES, Variant, candidates

Box = tuple[float, float, float, float]  # left, top, right, bottom
# These tell whether Pillow orders its passes by the image's size or by the box's.
_TELLING_BOXES: list[tuple[Size, Size, Box]] = [
    ((60, 30), (20, 20), (0.3, 30.1, 29.7, 55.6)),
    ((60, 60), (20, 20), (30.1, 0.3, 55.6, 59.7)),
    ((41, 20), (20, 20), (0, 0, 19.5, 40.25)),
    ((801, 8), (800, 4), (0.5, 400, 8, 800.5)),
]


def _spans(size: Size, box: Box | None) -> Spans:
    if box is None:
        return WHOLE
    left, top, right, bottom = np.array(box, np.float32).tolist()  # as Pillow's core takes it
    return (
        None if (top, bottom) == (0, size[0]) else (top, bottom),
        None if (left, right) == (0, size[1]) else (left, right),
    )


def _resized(
    isa: str,
    variant: Variant,
    picture: Picture,
    size: Size,
    filter: str,
    box: Box | None,
    mode: str = "RGB",
) -> Image.Image | None:
    result = Image.new(mode, size[::-1], None)
    if (blocks := blocks_of(result)) is None:
        return None
    spans = _spans(size_of(picture), box)
    rest = in_pass_order(isa, variant, filter, picture, size, spans)
    spans = spans if rest is picture else (None, spans[1])
    view, resize = view_of(rest), byte_resize(isa, "pillow", filter, size_of(rest), size, spans)
    top = 0
    for block in blocks:
        core.write_rows(view, resize, top, block)
        top += block.shape[1]
    return result


def _matches_pillow(isa: str, variant: Variant, filter: str, boxed: bool) -> bool:
    pillows_resize, random = inspect.unwrap(Image.Image.resize), np.random.default_rng(0)
    whole = [(*sizes, None) for sizes in TELLING_PILLOW_SIZES]
    for size, resized, box in whole + _TELLING_BOXES * boxed:
        image = Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8))
        expected = pillows_resize(image, resized[::-1], Image.Resampling[filter.upper()], box)
        actual = _resized(isa, variant, image, resized, filter, box)
        if actual is None or actual.tobytes() != expected.tobytes():
            return False
    return True


@cache
def _checked_kernel(wanted: Forced, filter: str, boxed: bool) -> tuple[str, Variant] | None:
    if (isa := instruction_set(wanted)) is None:
        return None
    with first_use:
        for variant in candidates("pillow", filter, floats=False):
            if _matches_pillow(isa, variant, filter, boxed):
                return isa, variant
    say_once("the kernel failed its self-check against this build of Pillow, which takes over.")
    return None


def resize_image(
    picture: Picture, size: Size, filter: str = "bicubic", box: Box | None = None, mode: str = "RGB"
) -> Image.Image | None:
    """The picture's first three channels, with the bytes of Pillow's resize.

    None where the native engine cannot run, so that the caller has to ask Pillow.
    """
    kernel = _checked_kernel(forced(), filter, box is not None)
    return kernel and _resized(*kernel, picture, size, filter, box, mode)


def _resized_band(
    band: Image.Image, size: Size, filter: str, box: Box | None
) -> Image.Image | None:
    """The kernel always takes three channels, and is still the quicker."""
    result = resize_image(grey_as_planes(band), size, filter, box)
    return result and result.getchannel(0)


def resize_in_mode(
    image: Image.Image, size: Size, filter: str, box: Box | None
) -> Image.Image | None:
    """As `resize_image`, for every channel of an image of mode RGB, L or RGBa."""
    if image.mode == "L":
        return _resized_band(image, size, filter, box)
    result = resize_image(image, size, filter, box, image.mode)
    if result and image.mode == "RGBa":
        if (alpha := _resized_band(image.getchannel(3), size, filter, box)) is None:
            return None
        result.im.putband(alpha.im, 3)
    return result
