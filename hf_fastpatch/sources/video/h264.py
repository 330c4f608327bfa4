"""Reads from H.264's headers which pictures others depend on, and in what order they are shown.

Only the plainest streams are understood. Any other raises `UnsafeToSkip`, with the reason.
"""

from collections.abc import Iterator
from typing import NamedTuple

_SLICE, _IDR_SLICE, _SUPPLEMENT, _SEQUENCE_SET, _PICTURE_SET = 1, 5, 6, 7, 8
_DELIMITER, _FILLER = 9, 12
_BASELINE, _MAIN, _HIGH = 66, 77, 100
_HEADER_BYTES = 32  # more than the fields that are read here can take


class UnsafeToSkip(Exception):
    """Leaving packets out of this stream might change a frame."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnsafeToSkip(otherwise)


class PictureHeader(NamedTuple):
    is_idr: bool  # nothing after an IDR picture depends on anything before it
    disposable: bool  # no other picture depends on it
    order: int  # of display, since the last IDR picture


class _BitReader:
    """Reads the bit fields at the start of a NAL unit."""

    def __init__(self, unit: bytes | memoryview) -> None:
        payload = bytes(unit[1:_HEADER_BYTES]).replace(b"\0\0\3", b"\0\0")
        self._bits, self._left = int.from_bytes(payload), 8 * len(payload)

    def fixed(self, width: int) -> int:
        require(width <= self._left, "a header is cut short")
        self._left -= width
        value = self._bits >> self._left
        self._bits -= value << self._left
        return value

    def golomb(self) -> int:
        zeros = self._left - self._bits.bit_length()
        return self.fixed(2 * zeros + 1) - 1


def _split(data: memoryview, prefix: int) -> tuple[memoryview, memoryview]:
    """The NAL unit that `data` starts with, after its length, and the rest."""
    end = prefix + int.from_bytes(data[:prefix])
    require(prefix < end <= len(data), "a packet is malformed")
    return data[prefix:end], data[end:]


class HeaderParser:
    """Follows a stream's packets in stored order. `setup` is its avcC record."""

    def __init__(self, setup: bytes) -> None:
        require(len(setup) > 6 and setup[0] == 1, "it has no avcC record")
        require(setup[5] & 31 == 1, "it has several sequence parameter sets")
        self._prefix = (setup[4] & 3) + 1
        sequence, rest = _split(memoryview(setup)[6:], 2)
        self._parameter_sets = {bytes(sequence)}
        count, rest = int.from_bytes(rest[:1]), rest[1:]
        for _ in range(count):
            unit, rest = _split(rest, 2)
            self._parameter_sets.add(bytes(unit))
        self._read_sequence(_BitReader(sequence))
        self._next_number = self._reference_order = 0

    def _read_sequence(self, fields: _BitReader) -> None:
        profile, _level, _id = fields.fixed(8), fields.fixed(16), fields.golomb()
        require(profile in (_BASELINE, _MAIN, _HIGH), "it is not 8-bit 4:2:0")
        if profile == _HIGH:
            require([fields.golomb() for _ in range(3)] == [1, 0, 0], "it is not 8-bit 4:2:0")
            require(not fields.fixed(2), "it is lossless, or has scaling lists")
        self._number_bits = fields.golomb() + 4
        require(fields.golomb() == 0, "its pictures do not state their order")
        self._order_bits = fields.golomb() + 4
        _references, _gaps = fields.golomb(), fields.fixed(1)
        _width, _height = fields.golomb(), fields.golomb()
        require(fields.fixed(1), "it is interlaced")

    def _units(self, packet: memoryview) -> Iterator[memoryview]:
        while packet:
            unit, packet = _split(packet, self._prefix)
            yield unit

    def read(self, packet: memoryview) -> PictureHeader:
        slices, annotated = [], False
        for unit in self._units(packet):
            kind = unit[0] & 31
            if kind in (_SLICE, _IDR_SLICE):
                slices.append(unit)
            elif kind in (_SEQUENCE_SET, _PICTURE_SET):
                require(bytes(unit) in self._parameter_sets, "its parameters change")
            else:
                require(kind in (_SUPPLEMENT, _DELIMITER, _FILLER), "it uses an extension")
                annotated |= kind == _SUPPLEMENT  # which may apply to later pictures too
        pictures = {self._read_slice(unit) for unit in slices}
        require(len(pictures) == 1, "a packet does not hold one picture")
        idr, reference, number, low_order = pictures.pop()

        if idr:
            self._next_number = self._reference_order = 0
        require(number == self._next_number, "a picture is missing")
        # Only the order's low bits are stored: it is the nearest to the last reference picture's.
        half = 1 << self._order_bits - 1
        order = self._reference_order + half
        order -= (order - low_order) % (2 * half)
        if reference:
            self._next_number, self._reference_order = (number + 1) % 2**self._number_bits, order
        return PictureHeader(idr, not (reference or annotated), order)

    def _read_slice(self, unit: memoryview) -> tuple[bool, bool, int, int]:
        idr, reference, fields = unit[0] & 31 == _IDR_SLICE, unit[0] >> 5 != 0, _BitReader(unit)
        _first_block, _kind, _parameters = fields.golomb(), fields.golomb(), fields.golomb()
        number = fields.fixed(self._number_bits)
        if idr:
            fields.golomb()
        return idr, reference, number, fields.fixed(self._order_bits)
