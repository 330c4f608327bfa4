"""Pillow's resize, on our kernel. Nothing here needs torch."""

import numpy as np
from PIL import Image

from ...common.equality import identical
from ...common.probes import probed
from ...plan.pictures import Picture, Size, size_of
from ...sources.pillow_memory import blocks_of, grey_as_planes
from ...sources.views import view_of
from ..engine import forced
from .axes import WHOLE, Spans, byte_resize, in_pass_order
from .core import core, instruction_set
from .variants import PILLOW_PROBE_SIZES, Variant, candidates

Box = tuple[float, float, float, float]  # left, top, right, bottom
# These sizes and boxes reveal whether Pillow orders its passes by the image or by the box.
_PROBE_BOXES: list[tuple[Size, Size, Box]] = [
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
    random = np.random.default_rng(0)
    whole = [(*sizes, None) for sizes in PILLOW_PROBE_SIZES]
    for size, resized, box in whole + _PROBE_BOXES * boxed:
        image = Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8))
        expected = image.resize(resized[::-1], Image.Resampling[filter.upper()], box)
        if not identical(_resized(isa, variant, image, resized, filter, box), expected):
            return False
    return True


@probed("the kernel failed its self-check against this build of Pillow, which takes over.")
def _matching_variant(isa: str, filter: str, boxed: bool) -> Variant | None:
    variants = candidates("pillow", filter, floats=False)
    return next((v for v in variants if _matches_pillow(isa, v, filter, boxed)), None)


def resize_image(
    picture: Picture, size: Size, filter: str = "bicubic", box: Box | None = None, mode: str = "RGB"
) -> Image.Image | None:
    """Resize the picture's first three channels, to the same bytes as Pillow gives.

    Returns None if the native engine cannot run. The caller must then use Pillow.
    """
    if (isa := instruction_set(forced())) and (
        variant := _matching_variant(isa, filter, bool(box))
    ):
        return _resized(isa, variant, picture, size, filter, box, mode)
    return None


def _resized_channel(
    channel: Image.Image, size: Size, filter: str, box: Box | None
) -> Image.Image | None:
    """Resize one channel. The kernel always works on three, and is still faster than Pillow."""
    result = resize_image(grey_as_planes(channel), size, filter, box)
    return result and result.getchannel(0)


def resize_in_mode(
    image: Image.Image, size: Size, filter: str, box: Box | None
) -> Image.Image | None:
    """As `resize_image`, for every channel of an image of mode RGB, L or RGBa."""
    if image.mode == "L":
        return _resized_channel(image, size, filter, box)
    result = resize_image(image, size, filter, box, image.mode)
    if result and image.mode == "RGBa":
        if (alpha := _resized_channel(image.getchannel(3), size, filter, box)) is None:
            return None
        result.im.putband(alpha.im, 3)
    return result
