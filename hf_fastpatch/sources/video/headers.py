"""Reads from H.264's and HEVC's headers which pictures others depend on, and their display order.

In both codecs a packet is a series of NAL units: the slices of one picture, parameter sets, and
supplemental messages (SEI). Only plain streams are understood. Any other raises `UnsafeToSkip`.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

_HEADER_BYTES = 160  # more than the fields that are read here can take
_FILM_GRAIN, _ORIENTATION = 19, 47  # messages that change the pixels of later pictures


class UnsafeToSkip(Exception):
    """Leaving packets out of this stream might change a frame."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnsafeToSkip(otherwise)


class PictureHeader(NamedTuple):
    is_key: bool  # decoding can start here
    is_idr: bool  # nothing after an IDR picture depends on anything before it
    disposable: bool  # no other picture depends on it
    order: int  # of display, since the last IDR picture


def _unescaped(payload: memoryview) -> bytes:
    return bytes(payload).replace(b"\0\0\3", b"\0\0")


class _BitReader:
    def __init__(self, payload: memoryview) -> None:
        start = _unescaped(payload[:_HEADER_BYTES])
        self._bits, self._left = int.from_bytes(start, "big"), 8 * len(start)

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
    """The NAL unit that `data` starts with, after its length of `prefix` bytes, and the rest."""
    end = prefix + int.from_bytes(data[:prefix], "big")
    require(prefix < end <= len(data), "a packet is malformed")
    return data[prefix:end], data[end:]


def _units(packet: memoryview, prefix: int) -> Iterator[memoryview]:
    while packet:
        unit, packet = _split(packet, prefix)
        require(unit[-1], "a unit ends in zeros, as an unfinished download does")
        yield unit


def _leading_units(data: memoryview, count: int) -> tuple[list[memoryview], memoryview]:
    """The first `count` units of a list in the container's record, and what follows them."""
    units = []
    for _ in range(count):
        unit, data = _split(data, 2)
        units.append(unit)
    return units, data


def _check_messages(payload: memoryview) -> None:
    """Refuses the messages whose effect can last beyond their own keyframe group."""
    messages, position = _unescaped(payload), 0
    # FFmpeg imitates a fault of these versions of x264, once it has met the encoder's name.
    require(not re.search(rb"x264 - core 0*([1-3]?\d|4[0-3])\b", messages), "it is very old")
    while found := re.compile(rb"(\xff*.)(\xff*.)", re.DOTALL).match(messages, position):
        kind, length = map(sum, found.groups())
        require(kind not in (_FILM_GRAIN, _ORIENTATION), "it has film grain, or turns")
        position = found.end() + length


def _full_order(low_bits: int, width: int, previous: int) -> int:
    """Only an order's low bits are stored. It is the nearest to an earlier reference picture's."""
    highest = previous + (1 << width - 1)
    return highest - (highest - low_bits) % (1 << width)


class H264Parser:
    """Follows packets in stored order, from a keyframe on. `record` is the container's avcC."""

    SLICE, IDR_SLICE, MESSAGES, SEQUENCE_SET, PICTURE_SET, DELIMITER, FILLER = 1, 5, 6, 7, 8, 9, 12
    BASELINE, MAIN, HIGH = 66, 77, 100

    def __init__(self, record: bytes) -> None:
        require(len(record) > 6 and record[0] == 1, "it has no avcC record")
        require(record[5] & 31 == 1, "it has several sequence parameter sets")
        self._prefix = (record[4] & 3) + 1
        sequence, rest = _split(memoryview(record)[6:], 2)
        self._parameter_sets = set(map(bytes, [sequence, *_leading_units(rest[1:], rest[0])[0]]))
        self._read_sequence(_BitReader(sequence[1:]))
        self._next_number = self._reference_order = 0

    def _read_sequence(self, fields: _BitReader) -> None:
        profile, _level, _id = fields.fixed(8), fields.fixed(16), fields.golomb()
        require(profile in (self.BASELINE, self.MAIN, self.HIGH), "it is not 8-bit 4:2:0")
        if profile == self.HIGH:
            require([fields.golomb() for _ in range(3)] == [1, 0, 0], "it is not 8-bit 4:2:0")
            require(not fields.fixed(2), "it is lossless, or has scaling lists")
        self._number_bits, order_type = fields.golomb() + 4, fields.golomb()
        require(order_type in (0, 2), "its pictures do not state their order")
        # With type 2 no order is stored, because pictures are shown as they come.
        self._order_bits = 0 if order_type else fields.golomb() + 4
        _references, _gaps = fields.golomb(), fields.fixed(1)
        _width, _height = fields.golomb(), fields.golomb()
        require(fields.fixed(1), "it is interlaced")

    def read(self, packet: memoryview) -> PictureHeader:
        pictures, has_messages = set(), False
        for unit in _units(packet, self._prefix):
            kind = unit[0] & 31
            if kind in (self.SLICE, self.IDR_SLICE):
                pictures.add(self._read_slice(unit))
            elif kind in (self.SEQUENCE_SET, self.PICTURE_SET):
                require(bytes(unit) in self._parameter_sets, "its parameters change")
            elif kind == self.MESSAGES:
                _check_messages(unit[1:])
                has_messages = True  # they may apply to later pictures too
            else:
                require(kind in (self.DELIMITER, self.FILLER), "it uses an extension")
        require(len(pictures) == 1, "a packet does not hold one picture")
        is_idr, is_reference, number, low_order = pictures.pop()

        if is_idr:
            self._next_number = self._reference_order = 0
        require(number == self._next_number, "a picture is missing")
        order = self._reference_order + 1 + is_reference
        if self._order_bits:
            order = _full_order(low_order, self._order_bits, self._reference_order)
        if is_reference:
            self._next_number, self._reference_order = (number + 1) % 2**self._number_bits, order
        return PictureHeader(is_idr, is_idr, not (is_reference or has_messages), order)

    def _read_slice(self, unit: memoryview) -> tuple[bool, bool, int, int]:
        is_idr, fields = unit[0] & 31 == self.IDR_SLICE, _BitReader(unit[1:32])
        _first_block, _kind, _parameters = fields.golomb(), fields.golomb(), fields.golomb()
        number = fields.fixed(self._number_bits)
        if is_idr:
            fields.golomb()
        return is_idr, unit[0] >> 5 != 0, number, fields.fixed(self._order_bits)


class HevcParser:
    """Follows packets in stored order, from a keyframe on. `record` is the container's hvcC."""

    # Pictures that are no keyframes. Those of an even type are not used by their temporal layer,
    # and "leading" ones are stored after a keyframe but shown before it.
    TRAILING, LEADING = range(6), range(6, 10)
    IDR, OPEN_KEY = (19, 20), 21
    VIDEO_SET, SEQUENCE_SET, PICTURE_SET = 32, 33, 34
    MESSAGES = (39, 40)
    IGNORED = (35, 38, 62)  # a delimiter, a filler, and Dolby Vision's metadata
    MAIN, MAIN_10 = 1, 2

    def __init__(self, record: bytes) -> None:
        require(len(record) > 23 and record[0] == 1, "it has no hvcC record")
        self._prefix, self._reference_order = (record[21] & 3) + 1, 0
        units, rest = list[memoryview](), memoryview(record)[23:]
        for _ in range(record[22]):
            more, rest = _leading_units(rest[3:], int.from_bytes(rest[1:3], "big"))
            units += more
        self._parameter_sets = set(map(bytes, units))
        sequences = [unit for unit in units if unit[0] >> 1 == self.SEQUENCE_SET]
        require(len(sequences) == 1, "it has not one sequence parameter set")
        self._read_sequence(_BitReader(sequences[0][2:]))
        for unit in units:
            if unit[0] >> 1 == self.PICTURE_SET:
                fields = _BitReader(unit[2:])
                _id, _sequence, _dependent = fields.golomb(), fields.golomb(), fields.fixed(1)
                require(not fields.fixed(4), "it can hide pictures, or has extra header bits")
            elif unit[0] >> 1 in self.MESSAGES:
                _check_messages(unit[2:])

    def _read_sequence(self, fields: _BitReader) -> None:
        _video_set, self._top_layer, _nested = fields.fixed(4), fields.fixed(3), fields.fixed(1)
        profile, _flags_and_level = fields.fixed(8) & 0xDF, fields.fixed(88)  # of either tier
        require(profile in (self.MAIN, self.MAIN_10), "it is not 4:2:0 of 8 or 10 bits")
        if self._top_layer:  # each lower layer may state a profile and a level of its own
            stated = [(fields.fixed(1), fields.fixed(1)) for _ in range(8)][: self._top_layer]
            fields.fixed(sum(88 * profile + 8 * level for profile, level in stated))
        _id, chroma, _width, _height = (fields.golomb() for _ in range(4))
        require(chroma == 1, "it is not 4:2:0")
        _crop = [fields.golomb() for _ in range(4 * fields.fixed(1))]
        _luma_depth, _chroma_depth = fields.golomb(), fields.golomb()
        self._order_bits = fields.golomb() + 4

    def read(self, packet: memoryview) -> PictureHeader:
        slices, has_messages = [], False
        for unit in _units(packet, self._prefix):
            kind = unit[0] >> 1
            require(len(unit) > 2 and not (unit[0] & 1 or unit[1] >> 3), "it has several views")
            if kind < self.VIDEO_SET:
                slices.append(unit)
            elif kind <= self.PICTURE_SET:
                require(bytes(unit) in self._parameter_sets, "its parameters change")
            elif kind in self.MESSAGES:
                _check_messages(unit[2:])
                has_messages = True  # they may apply to later pictures too
            else:
                require(kind in self.IGNORED, "it ends a sequence, or uses an extension")
        starts_picture = [unit[2] >> 7 for unit in slices]
        is_one = starts_picture[:1] == [1] and sum(starts_picture) == 1
        require(is_one and len({bytes(u[:2]) for u in slices}) == 1, "a packet is not one picture")

        kind, layer, fields = slices[0][0] >> 1, slices[0][1] - 1, _BitReader(slices[0][2:32])
        is_idr, is_key = kind in self.IDR, kind in (*self.IDR, self.OPEN_KEY)
        require(is_key or kind in self.TRAILING or kind in self.LEADING, "it was spliced")
        _is_first, discards_earlier = fields.fixed(1), is_key and fields.fixed(1)
        require(not discards_earlier, "a keyframe discards pictures")
        _parameters, _slice_type = fields.golomb(), fields.golomb()
        order = 0
        if not is_idr:
            low_order = fields.fixed(self._order_bits)
            order = _full_order(low_order, self._order_bits, self._reference_order)
        is_unused = not is_key and kind % 2 == 0
        if layer == 0 and not is_unused and kind not in self.LEADING:
            self._reference_order = order
        # A higher temporal layer may still refer to a picture that its own layer does not use.
        disposable = is_unused and layer == self._top_layer and not has_messages
        return PictureHeader(is_key, is_idr, disposable, order)


PARSERS: dict[str, type[H264Parser | HevcParser]] = {"h264": H264Parser, "hevc": HevcParser}
