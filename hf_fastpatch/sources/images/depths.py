"""Samples of more than 8 bits: which of their bits hold the picture."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from ...report.messages import say_once

_NEARLY_BLACK = 1 << 14
_SIGNED = 2  # a TIFF's sample format
# Pillow keeps the high byte of colour. Told the opposite byte order, it keeps the low one.
_OPPOSITE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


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
    """Keep the high byte, which Pillow's own conversion clips to white, unless it is unused."""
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
    """The picture of a file that `has_deep_colour`, if its `high` bytes are all black."""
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
    """What a file's values are, if nothing says which of them are black and white."""
    if header.mode == "F":
        return "floating-point"
    if header.format == "TIFF" and _SIGNED in header.tag_v2.get(ExifTags.Base.SampleFormat, ()):
        return "signed"
    # Pillow opens 16-bit PGM in this mode too.
    return "32-bit" if header.mode == "I" and header.format != "PPM" else None


def is_plainly_bytes(unscaled: Image.Image) -> bool:
    values = np.asarray(unscaled)
    values = values.view(np.int8) if unscaled.mode == "L" else values  # Pillow drops the sign
    highest = values.max()
    return bool(values.min() >= 0 and (1 < highest <= 255 or highest == 0))
