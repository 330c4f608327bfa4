"""Converts Pillow images of any mode and bit depth to 8-bit RGB."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from ...plan.pictures import Pixels, Stored
from ...report.counting import note_difference
from ...report.messages import say_once
from ...report.switches import is_strict
from ..pillow_memory import grey_as_planes
from ..views import view_of

_SMALLEST_VIEWED_GREY = 256 * 256  # pixels
_SCANNED_AT_ONCE = 1 << 18  # pixels
_NEARLY_BLACK = 1 << 14
_SIGNED = 2  # a TIFF's sample format
# Pillow keeps the high byte of colour. Told the opposite byte order, it keeps the low one.
_OPPOSITE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def given_in_eight_bits(name: str, image: Image.Image, upstream: str) -> Image.Image:
    """Reduce a caller's 16-bit image to 8 bits, with a warning, if upstream would clip it."""
    if not image.mode.startswith("I;16") or is_strict() or fits_in_bytes(image):
        return image
    note_difference(name, ["more than 8 bits"], upstream)
    return grey_in_eight_bits(name, image)


def has_transparency(image: Image.Image) -> bool:
    return image.has_transparency_data or "A" in image.getbands()


def every_alpha_and_value() -> NDArray[np.uint8]:
    """A (256, 256, 4) grey picture, whose rows count up in alpha and columns in value."""
    alpha, value = np.indices((256, 256), np.uint8)
    return np.dstack([value, value, value, alpha])


@cache
def white_blend() -> NDArray[np.uint8]:
    """The result of Pillow's compositing on white, indexed by alpha and then by value."""
    ramps = Image.fromarray(every_alpha_and_value())
    blended = Image.alpha_composite(Image.new("RGBA", ramps.size, "white"), ramps)
    return np.array(blended.getchannel(0))


def opaque_in_rgb(image: Image.Image) -> Pixels:
    """The pixels of `image.convert("RGB")`. A large grey image is viewed, not converted."""
    if image.mode in ("L", "1") and image.width * image.height >= _SMALLEST_VIEWED_GREY:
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


def _tell_if_nearly_black(name: str, lowest: int, highest: int) -> None:
    if 255 < highest < _NEARLY_BLACK:
        say_once(
            f"{name} has 16 bits, but its values lie between {lowest} and {highest} of 65535, so "
            "it comes out nearly black. If it is not meant to be, read its values into an array, "
            f"and pass PIL.Image.fromarray((values * (255 / {highest})).astype('uint8')). "
            "This is said only once.",
            topic="nearly black",
        )


def fits_in_bytes(grey: Image.Image) -> bool:
    return bool(np.asarray(grey).max(initial=0) <= 255)


def grey_in_eight_bits(name: str, image: Image.Image) -> Image.Image:
    """Keep each value's high byte, or the low one if all fit in it. Pillow would clip them."""
    samples = np.asarray(image)
    highest = int(samples.max(initial=0))
    _tell_if_nearly_black(name, int(samples.min(initial=highest)), highest)
    grey = Image.fromarray((samples >> 8 if highest > 255 else samples).astype(np.uint8))
    if (clear := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray((samples != clear) * np.uint8(255)))
    return grey


def _raw_mode(tile: Any) -> str:
    return str(tile.args if isinstance(tile.args, str) else tile.args[0])


def has_deep_colour(header: Any) -> bool:
    """Whether Pillow will drop the low byte of each sample as it decodes."""
    return (
        header.format in ("PNG", "TIFF")
        and header.mode in ("RGB", "RGBA")
        and any(_raw_mode(tile)[-4:-1] == ";16" for tile in header.tile)
    )


def _low_bytes(header: Any) -> list[Image.Image]:
    is_grey = _raw_mode(header.tile[0]) == "LA;16B"  # its four bytes are read as four bands

    def reordered(tile: Any) -> Any:
        mode = "RGBA" if is_grey else _raw_mode(tile)[:-1] + _OPPOSITE[_raw_mode(tile)[-1]]
        return tile._replace(args=mode if isinstance(tile.args, str) else (mode, *tile.args[1:]))

    header.tile = [reordered(tile) for tile in header.tile]
    bands = header.split()
    return [bands[index] for index in (1, 1, 1, 3)] if is_grey else list(bands)


def colour_in_low_bytes(name: str, high: Any, reopen: Callable[[], Any]) -> Image.Image | None:
    """Decode the low bytes of a 16-bit colour file, if its `high` bytes are all zero."""
    lows, highs = zip(*high.getextrema(), strict=True)
    if brightest := max(highs[:3]):
        _tell_if_nearly_black(name, min(lows[:3]) << 8, brightest << 8 | 255)
        return None
    bands = _low_bytes(reopen())
    if any(highs[3:]):  # alpha alone uses its whole range
        bands[3] = high.getchannel(3)
    image = Image.merge(high.mode, bands)
    image.info = high.info
    return image


def unscaled_kind(header: Any) -> str | None:
    """The kind of a file's values, such as "signed", if they have no known black and white."""
    if header.mode == "F":
        return "floating-point"
    if header.format == "TIFF" and _SIGNED in header.tag_v2.get(ExifTags.Base.SampleFormat, ()):
        return "signed"
    # Pillow opens 16-bit PGM in this mode too.
    return "32-bit" if header.mode == "I" and header.format != "PPM" else None


def is_plainly_bytes(unscaled: Image.Image) -> bool:
    """Whether the values lie between 0 and 255, and are not fractions between 0 and 1."""
    values = np.asarray(unscaled)
    values = values.view(np.int8) if unscaled.mode == "L" else values  # Pillow drops the sign
    highest = values.max()
    return bool(values.min() >= 0 and (1 < highest <= 255 or highest == 0))
