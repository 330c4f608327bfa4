"""What is particular to PNG files: their metadata, their wholeness, and a faster decoder."""

import struct
import zlib

import kornia_rs
import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_TEXT = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")
_DEPTH_AT, _INTERLACE_AT = 24, 28
_SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # in a pixel, by colour type
# Each pass of an interlaced file: its first column and row, and its steps across and down.
_PASSES = (
    (0, 0, 8, 8),
    (4, 0, 8, 8),
    (0, 4, 4, 8),
    (2, 0, 4, 4),
    (0, 2, 2, 4),
    (1, 0, 2, 2),
    (0, 1, 1, 2),
)
_INFLATED_AT_ONCE = 1 << 13  # compressed bytes, which give at most about 8 MiB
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


def _pixel_chunks(content: bytes) -> tuple[list[memoryview], bool]:
    """The compressed rows, and whether their checksums hold."""
    chunks: list[memoryview] = []
    view, at, intact = memoryview(content), len(SIGNATURE), True
    while at + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, at)
        end = at + 8 + length
        if kind == b"IDAT":
            chunks.append(view[at + 8 : end])
            intact = intact and zlib.crc32(view[at + 4 : end]).to_bytes(4) == content[end : end + 4]
        elif chunks:
            break
        at = end + 4
    return chunks, intact


def _bytes_in_rows(content: bytes) -> int:
    width, height, depth, colour = struct.unpack_from(">IIBB", content, _DEPTH_AT - 8)
    total = 0
    for left, top, across, down in _PASSES if content[_INTERLACE_AT] else [(0, 0, 1, 1)]:
        if columns := len(range(left, width, across)):
            row = 1 + (columns * depth * _SAMPLES[colour] + 7) // 8
            total += row * len(range(top, height, down))
    return total


def is_whole(content: bytes, decoded: Image.Image | NDArray[np.uint8]) -> bool:
    """Decoders take zeros for compressed rows, and leave rows that are missing black."""
    chunks, intact = _pixel_chunks(content)
    if intact and not content[_INTERLACE_AT]:
        if isinstance(decoded, Image.Image):
            last_row = np.asarray(decoded.crop((0, decoded.height - 1, *decoded.size)))
        else:
            last_row = decoded[:, -1]
        if last_row.any():
            return True
    stream, needed, found = zlib.decompressobj(), _bytes_in_rows(content), 0
    for chunk in chunks:
        for at in range(0, len(chunk), _INFLATED_AT_ONCE):
            # Where the chunks' checksums fail, the one at the end of the stream must hold.
            room = max(1, needed - found) if intact else 0
            try:
                found += len(stream.decompress(chunk[at : at + _INFLATED_AT_ONCE], room))
            except zlib.error:
                return False
            if stream.eof or (intact and found >= needed):
                return found >= needed
            if found > 2 * needed:
                return False
    return False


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
