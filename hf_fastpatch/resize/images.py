"""Pillow's resize, on our kernel. Nothing here needs torch."""

import inspect
from functools import cache

import numpy as np
from PIL import Image

from ..engines.engine import Forced, forced
from ..engines.native.axes import byte_resize, in_pass_order
from ..engines.native.core import core, instruction_set
from ..engines.native.variants import TELLING_PILLOW_SIZES, Variant, candidates
from ..plan.pictures import Picture, Size, size_of
from ..report.once import first_use, say_once
from ..sources.pillow_memory import blocks_of
from ..sources.views import view_of


def _resized(
    isa: str, variant: Variant, picture: Picture, size: Size, filter: str
) -> Image.Image | None:
    result = Image.new("RGB", size[::-1], None)
    if (blocks := blocks_of(result)) is None:
        return None
    picture = in_pass_order(isa, variant, filter, picture, size)
    view, resize = view_of(picture), byte_resize(isa, "pillow", filter, size_of(picture), size)
    top = 0
    for block in blocks:
        core.write_rows(view, resize, top, block)
        top += block.shape[1]
    return result


def _matches_pillow(isa: str, variant: Variant, filter: str) -> bool:
    pillows_resize, random = inspect.unwrap(Image.Image.resize), np.random.default_rng(0)
    for size, resized in TELLING_PILLOW_SIZES:
        image = Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8))
        expected = pillows_resize(image, resized[::-1], Image.Resampling[filter.upper()])
        actual = _resized(isa, variant, image, resized, filter)
        if actual is None or actual.tobytes() != expected.tobytes():
            return False
    return True


@cache
def _checked_kernel(wanted: Forced, filter: str) -> tuple[str, Variant] | None:
    if (isa := instruction_set(wanted)) is None:
        return None
    with first_use:
        for variant in candidates("pillow", filter, floats=False):
            if _matches_pillow(isa, variant, filter):
                return isa, variant
    say_once("the kernel failed its self-check against this build of Pillow, which takes over.")
    return None


def resize_image(picture: Picture, size: Size, filter: str = "bicubic") -> Image.Image | None:
    """An RGB image with the bytes of Pillow's "bicubic" or "bilinear" resize.

    None where the native engine cannot run, so that the caller has to ask Pillow.
    """
    kernel = _checked_kernel(forced(), filter)
    return kernel and _resized(*kernel, picture, size, filter)
