"""What is particular to PNG files: where they keep metadata, and a faster decoder."""

import struct

import kornia_rs
import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_TEXT = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")
_DEPTH_AT, _INTERLACE_AT = 24, 28
_DECODER_MODES = {"L": "mono", "RGB": "rgb", "RGBA": "rgba"}


def with_metadata_first(content: bytes, keep_text: bool = True) -> bytes:
    """The same picture, in which Pillow finds the orientation without decoding the pixels."""
    head: list[memoryview] = []
    body: list[memoryview] = []
    changed, at = False, len(SIGNATURE)
    while at + 12 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, at)
        chunk, at = memoryview(content)[at : at + length + 12], at + length + 12
        if kind in _TEXT and not keep_text:
            changed = True
        elif kind in (*_TEXT, b"eXIf") and at <= len(content):
            head.append(chunk)
            changed = changed or bool(body)
        else:
            (body if body or kind == b"IDAT" else head).append(chunk)
        if kind == b"IEND":
            break
    return b"".join([SIGNATURE, *head, *body]) if changed else content


def has_sixteen_bits(content: bytes) -> bool:
    return content[_DEPTH_AT] == 16


def decode_plain(content: bytes, header: Image.Image) -> NDArray[np.uint8] | None:
    """A plain 8-bit file as (channel, row, column). None leaves any other to Pillow."""
    special = "transparency" in header.info or getattr(header, "is_animated", False)
    if (
        special
        or header.mode not in _DECODER_MODES
        or content[_DEPTH_AT] != 8
        or content[_INTERLACE_AT]
    ):
        return None
    shape = header.height, header.width
    try:
        pixels = kornia_rs.io.decode_image_png_u8(content, shape, _DECODER_MODES[header.mode])
    except Exception:  # it has no type of its own
        return None
    planes = np.atleast_3d(pixels).transpose(2, 0, 1)
    return np.broadcast_to(planes, (3, *shape)) if header.mode == "L" else planes
