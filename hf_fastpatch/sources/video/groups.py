"""Reads the keyframe groups that hold wanted frames, and picks the packets that those need.

A *group* is a keyframe and the frames that are shown after it, up to the next keyframe.

The frames must be those of torchcodec's `get_frames_at`. For each, that seeks to the keyframe
before it unless it is near, and takes the first picture to leave the decoder whose time is not
earlier. That is the frame itself only if seeks land well and times follow the pictures' own order.
Its decoder also keeps any parameter sets that it meets, even while it reads ahead. So we check
every packet that it could be given, and no other packet can matter.
"""

from bisect import insort
from collections.abc import Iterator, Sequence
from itertools import groupby, islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from .headers import PARSERS, PictureHeader, UnsafeToSkip, require

# VP9 and AV1 have nothing to leave out, but their keyframes reset the whole decoder too.
CODECS = (*PARSERS, "vp9", "av1")
_KEY, _CORRUPT = 1, 2  # FFmpeg's packet flags
# The side data of a stream that both of torchcodec's decoders apply alike, or ignore.
_KNOWN_SIDE_DATA = {
    "CPB properties",
    "Display Matrix",
    "DOVI configuration record",
    "Ambient viewing environment",
    "Mastering display metadata",
    "Content light level metadata",
}
_LARGEST_GROUP = 64 << 20  # bytes, since a group's packets are held in memory


class Group(NamedTuple):
    start: int  # the time that a seek to it asks for
    times: list[int]  # of its frames, up to the last that is wanted
    wanted: list[int]
    starts_hidden: bool  # an edit list hides its keyframe


class _Packet(NamedTuple):
    time: int
    place: tuple[int, int]  # in display: the count of IDR pictures so far, and the header's order
    header: PictureHeader
    packet: Any


def wanted_groups(stream: Any, count: int, indices: Sequence[int]) -> list[Group]:
    """The groups of the frames at `indices`, which ascend, in a stream of `count` frames."""
    parameters = stream.codec_parameters
    require(_KNOWN_SIDE_DATA.issuperset(parameters.coded_side_data or ()), "it is annotated")
    index = stream.scan()
    # The index gives only seconds in public, from which the whole numbers are recovered exactly.
    exact = index.pts_seconds.numpy() / float(parameters.time_base)
    require(len(exact) == count, "it reads differently the second time")
    require(np.all(np.diff(exact) > 0) and np.all(abs(exact) < 2**48), "its times are unusable")
    times, keys = exact.round().astype(np.int64), index.key_frame_indices.numpy()
    groups = []
    for number, run in groupby(indices, lambda index: keys.searchsorted(index, "right")):
        members, first = list(run), keys[number - 1] if number else 0
        shown, wanted = times[first : members[-1] + 1].tolist(), times[members].tolist()
        groups.append(Group(shown[0] if number else wanted[0], shown, wanted, not number))
    return groups


class GroupReader:
    """`lead` is the most packets by which a decoder can be ahead of the frame that it returns."""

    def __init__(self, demuxer: Any, lead: int) -> None:
        self._demuxer, self._lead = demuxer, lead
        self._parameters = demuxer.streams[0].codec_parameters
        self._rest: Iterator[_Packet] = iter(())
        self._held: list[_Packet] = []

    def _read_from(self, time: int) -> Iterator[_Packet]:
        """Seeks, and then gives each packet once it has been checked."""
        parameters, sequence, latest = self._parameters, 0, list[int]()
        kind = PARSERS.get(parameters.codec)
        parser = kind(parameters.extradata or b"") if kind else None
        self._demuxer.seek(time * parameters.time_base)
        for position, packet in enumerate(self._demuxer):
            require(packet.pts is not None, "its frames have no times")
            require(not packet.flags & _CORRUPT, "it is damaged")
            # Joined clips bring their parameters in this way, which a decoder must not miss.
            require(not packet.side_data, "a packet has side data")
            is_key = bool(packet.flags & _KEY)
            header = PictureHeader(is_key, False, False, position)
            if parser:
                header = parser.read(memoryview(packet.data.numpy()))
            require(header.is_key == is_key, "a keyframe is not marked as one")
            require(position or (is_key and packet.pts <= time), "a seek misses its keyframe")
            # FFmpeg drops a picture that comes later than the stream's delay allows for.
            insort(latest, packet.pts)
            if len(latest) > (parameters.video_delay or 0) + 1:
                require(latest.pop(0) != packet.pts, "it reorders more than it declares")
            sequence += header.is_idr
            yield _Packet(packet.pts, (sequence, header.order), header, packet)

    def check_seeks(self, groups: Sequence[Group]) -> None:
        """This finds most files that are unsafe, before any time is spent on decoding."""
        for group in groups:
            # torchcodec does not know of a hidden keyframe, and seeks to each frame itself.
            for time in group.wanted if group.starts_hidden else [group.start]:
                require(next(self._read_from(time), None), "a seek finds nothing")

    def _read_through(self, group: Group) -> None:
        """Reads until the whole group is held, and `lead` packets after it."""
        if not any(packet.time == group.start for packet in self._held):
            self._rest, self._held = self._read_from(group.start), []
        missing, size = set(group.times).difference(packet.time for packet in self._held), 0
        while missing:
            if (packet := next(self._rest, None)) is None:
                raise UnsafeToSkip("it reads differently the second time")
            self._held.append(packet)
            missing.discard(packet.time)
            size += len(packet.packet.data)
            require(size <= _LARGEST_GROUP, "its keyframes are too far apart")
        ahead = next(n for n, p in enumerate(reversed(self._held)) if p.time <= group.times[-1])
        self._held += islice(self._rest, max(0, self._lead - ahead))

    def packets_for(self, group: Group) -> list[Any]:
        """What a new decoder must be given, to make the group's wanted frames."""
        self._read_through(group)
        shown = sorted(self._held, key=lambda packet: packet.place)
        is_in_order = all(a.time < b.time and a.place < b.place for a, b in pairwise(shown))
        require(is_in_order, "its times are out of order")
        keys = [n for n, p in enumerate(self._held) if p.header.is_key and p.time <= group.start]
        del self._held[: keys[-1]]
        wanted = set(group.wanted)
        last = max(n for n, packet in enumerate(self._held) if packet.time in wanted)
        needed = (p for p in self._held[: last + 1] if p.time in wanted or not p.header.disposable)
        return [packet.packet for packet in needed]
