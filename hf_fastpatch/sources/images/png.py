"""What is particular to PNG files: their metadata and their wholeness."""

import struct
import zlib

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_END = b"\0\0\0\0IEND\xaeB`\x82"
_TEXT = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")
DEPTH_AT, INTERLACE_AT = 24, 28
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


def is_intact(content: bytes) -> bool:
    """Whether the checksums of its pixels hold, and it goes on to its end."""
    return _pixel_chunks(content)[1] and content.endswith(_END)


def _bytes_in_rows(content: bytes) -> int:
    width, height, depth, colour = struct.unpack_from(">IIBB", content, DEPTH_AT - 8)
    total = 0
    for left, top, across, down in _PASSES if content[INTERLACE_AT] else [(0, 0, 1, 1)]:
        if columns := len(range(left, width, across)):
            row = 1 + (columns * depth * _SAMPLES[colour] + 7) // 8
            total += row * len(range(top, height, down))
    return total


def is_whole(content: bytes, decoded: Image.Image | NDArray[np.uint8]) -> bool:
    """Decoders take zeros for compressed rows, and leave rows that are missing black."""
    chunks, intact = _pixel_chunks(content)
    if intact and not content[INTERLACE_AT]:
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
