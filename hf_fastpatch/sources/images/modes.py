"""Pillow images of any mode, as 8-bit pictures."""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ...plan.pictures import Pixels, Stored
from ...report.messages import tell_of_difference
from ...report.switches import is_strict
from ..pillow_memory import grey_as_planes
from ..views import view_of
from .depths import fits_in_bytes, grey_in_eight_bits

_FEWEST_KEPT_GREY = 256 * 256  # pixels
_SCANNED_AT_ONCE = 1 << 18  # pixels


def given_in_eight_bits(name: str, image: Image.Image, upstream: str) -> Image.Image:
    """A user's own Pillow image, which differs on purpose only if it uses over 8 of 16 bits."""
    if not image.mode.startswith("I;16") or is_strict() or fits_in_bytes(image):
        return image
    tell_of_difference(name, ["more than 8 bits"], upstream)
    return grey_in_eight_bits(name, image)


def has_transparency(image: Image.Image) -> bool:
    return image.has_transparency_data or "A" in image.getbands()


def every_alpha_and_value() -> NDArray[np.uint8]:
    """A (256, 256, 4) grey picture, whose rows count up in alpha and columns in value."""
    alpha, value = np.indices((256, 256), np.uint8)
    return np.dstack([value, value, value, alpha])


@cache
def white_blend() -> NDArray[np.uint8]:
    """The table of Pillow's compositing on white."""
    ramps = Image.fromarray(every_alpha_and_value())
    blended = Image.alpha_composite(Image.new("RGBA", ramps.size, "white"), ramps)
    return np.array(blended.getchannel(0))


def opaque_in_rgb(image: Image.Image) -> Pixels:
    """The pixels of `image.convert("RGB")`. For a grey scan, that takes longer than the kernel."""
    if image.mode in ("L", "1") and image.width * image.height >= _FEWEST_KEPT_GREY:
        return grey_as_planes(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def on_white(image: Image.Image, orientation: int = 1, name: str = "an image") -> Stored:
    """A loaded image in RGB, with any transparency on white."""
    if image.mode.startswith("I;16"):
        image = grey_in_eight_bits(name, image)
    if not has_transparency(image):
        return Stored(opaque_in_rgb(image), orientation)
    rgba = image if image.mode == "RGBA" else image.convert("RGBA")
    return Stored(rgba, orientation, white_blend())


def hides_colour(rgba: Pixels) -> bool:
    """Whether any pixel is neither opaque nor white, so that putting it on white changes it."""
    for part in view_of(Stored(rgba, blend=white_blend())).parts:
        words = part.transpose(1, 2, 0).view("<u4")
        for rows in np.array_split(words, 1 + words.size // _SCANNED_AT_ONCE):
            opaque = rows.min(initial=0xFF000000) == 0xFF000000
            if not opaque and (rows[rows < 0xFF000000] & 0xFFFFFF).min() < 0xFFFFFF:
                return True
    return False
