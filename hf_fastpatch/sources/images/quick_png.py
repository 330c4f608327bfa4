"""kornia-rs, which decodes plain PNG files sooner than Pillow. It is optional."""

import threading
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ...report.once import first_use
from .png import DEPTH_AT, INTERLACE_AT, is_verified

_MODES = {"L": "mono", "RGB": "rgb", "RGBA": "rgba"}
# It holds the GIL throughout. These costs are fitted to screenshots, pages, photos and noise.
_SECONDS_FOR_A_VALUE, _SECONDS_FOR_A_COMPRESSED_BYTE = 0.8e-9, 9e-9
_LONGEST_STALL = 0.02  # seconds


@cache
def _decoder() -> Any:
    try:
        with first_use:
            return import_module("kornia_rs").io.decode_image_png_u8
    except ImportError:
        return None


def _would_stall_others(content: bytes, header: Image.Image) -> bool:
    values = header.width * header.height * len(header.mode)
    seconds = values * _SECONDS_FOR_A_VALUE + len(content) * _SECONDS_FOR_A_COMPRESSED_BYTE
    # Our own helpers wait for work, or work for this same call.
    return (
        seconds > _LONGEST_STALL
        and sum(t.name != "hf_fastpatch" for t in threading.enumerate()) > 1
    )


def is_plain(header: Image.Image) -> bool:
    special = "transparency" in header.info or getattr(header, "is_animated", False)
    return not special and header.mode in _MODES


def decode_plain(
    content: bytes, header: Image.Image, may_stall: bool = False
) -> NDArray[np.uint8] | None:
    """A plain, undamaged 8-bit file as (row, column, channel). None leaves any other to Pillow."""
    if not is_plain(header) or content[DEPTH_AT] != 8 or content[INTERLACE_AT]:
        return None
    if (not may_stall and _would_stall_others(content, header)) or not (decode := _decoder()):
        return None
    try:
        if not is_verified(content):  # kornia-rs ignores the checksum of the rows
            return None
        return np.atleast_3d(decode(content, header.size[::-1], _MODES[header.mode]))
    except Exception:  # it has no type of its own
        return None
