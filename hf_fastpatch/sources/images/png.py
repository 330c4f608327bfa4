"""PNG files: their metadata, their checksums, and a decoder that is faster than Pillow's."""

import struct
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ...common.probes import probed

try:
    import deflate
except ImportError:  # a Hub export runs without our dependencies
    deflate = None  # type: ignore[assignment]

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_END = b"\0\0\0\0IEND\xaeB`\x82"
_TEXT = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")
DEPTH_AT, INTERLACE_AT = 24, 28
_SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # in a pixel, by colour type
# Each pass of an interlaced file: its first column and row, and its spacing across and down.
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


class _Chunk(NamedTuple):
    offset: int  # of its data in the file
    data: memoryview


def with_metadata_first(content: bytes, keep_text: bool = True) -> bytes:
    """Move the metadata before the pixels, so Pillow finds the orientation without decoding."""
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


def _chunks(content: bytes, wanted: bytes) -> Iterator[_Chunk]:
    """The chunks of one kind, up to the last of those that hold the compressed rows."""
    view, at, in_rows = memoryview(content), len(SIGNATURE), False
    while at + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, at)
        if in_rows and kind != b"IDAT":
            return
        if kind == wanted:
            yield _Chunk(at + 8, view[at + 8 : at + 8 + length])
        at, in_rows = at + length + 12, kind == b"IDAT"


def offset_of_rows(content: bytes) -> int | None:
    return next((chunk.offset for chunk in _chunks(content, b"IDAT")), None)


def is_undamaged(content: bytes) -> bool:
    """Whether the chunks with its rows have the right checksums, and it goes on to its end."""
    of_name = zlib.crc32(b"IDAT")
    return content.endswith(_END) and all(
        content.startswith(zlib.crc32(data, of_name).to_bytes(4, "big"), offset + len(data))
        for offset, data in _chunks(content, b"IDAT")
    )


def _compressed_rows(content: bytes) -> bytes:
    return b"".join(chunk.data for chunk in _chunks(content, b"IDAT"))


def _bytes_in_rows(content: bytes) -> int:
    *_, header = _chunks(content, b"IHDR")
    width, height, depth, colour, interlaced = struct.unpack_from(">IIBBxxB", header.data)
    total = 0
    for left, top, across, down in _PASSES if interlaced else [(0, 0, 1, 1)]:
        if columns := len(range(left, width, across)):
            row = 1 + (columns * depth * _SAMPLES[colour] + 7) // 8
            total += row * len(range(top, height, down))
    return total


def is_verified(content: bytes) -> bool:
    """Whether libdeflate finds exactly the rows that the header states, with the right checksum."""
    if deflate is None:
        return False
    needed = _bytes_in_rows(content)
    with suppress(deflate.DeflateError):
        return len(deflate.zlib_decompress(_compressed_rows(content), needed)) == needed
    return False


def has_all_rows(content: bytes, decoded: Image.Image) -> bool:
    """Pillow leaves missing rows black, and does not always read as far as their checksum.

    Like Pillow and libpng, this accepts surplus data after the rows.
    """
    if is_verified(content):
        return True
    if deflate is None and is_undamaged(content) and not decoded.info.get("interlace"):
        # zlib can take as long again as Pillow did, so here Pillow's own checks have to do.
        last_row = decoded.crop((0, decoded.height - 1, *decoded.size))
        if any(last_row.tobytes()):
            return True
    rows, needed = _compressed_rows(content), _bytes_in_rows(content)
    stream, found = zlib.decompressobj(), 0
    try:
        for at in range(0, len(rows), _INFLATED_AT_ONCE):
            found += len(stream.decompress(rows[at : at + _INFLATED_AT_ONCE]))
            if stream.eof or found > 2 * needed:
                break
    except zlib.error:
        return False
    # Where the checksum of the rows was not reached, those of their chunks must hold.
    return found >= needed and (stream.eof or is_undamaged(content))


_MODES = {"L": "mono", "RGB": "rgb", "RGBA": "rgba"}
# kornia-rs holds the GIL while it decodes. These estimates of its time are fitted to screenshots,
# pages, photos and noise.
_SECONDS_FOR_A_VALUE, _SECONDS_FOR_A_COMPRESSED_BYTE = 0.8e-9, 9e-9
_LONGEST_STALL = 0.02  # seconds


@probed()
def _decoder() -> Callable[..., NDArray[np.uint8]]:
    return import_module("kornia_rs").io.decode_image_png_u8


def _would_stall_others(content: bytes, header: Image.Image) -> bool:
    values = header.width * header.height * len(header.mode)
    seconds = values * _SECONDS_FOR_A_VALUE + len(content) * _SECONDS_FOR_A_COMPRESSED_BYTE
    # Our own helper threads do not count: they are idle, or work for this same call.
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
    """Decode a plain, undamaged 8-bit file as (row, column, channel). None for any other."""
    if not is_plain(header) or content[DEPTH_AT] != 8 or content[INTERLACE_AT]:
        return None
    if (not may_stall and _would_stall_others(content, header)) or not (decode := _decoder()):
        return None
    try:
        if not is_verified(content):  # kornia-rs ignores the checksum of the rows
            return None
        return np.atleast_3d(decode(content, header.size[::-1], _MODES[header.mode]))
    except Exception:  # kornia-rs has no error type of its own
        return None
