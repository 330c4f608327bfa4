"""Decodes some frames of an H.264 file, leaving out the packets that none of them depends on.

The frames must be those of torchcodec's `get_frames_at`. For each, that seeks to the keyframe
before it unless it is near, and takes the first picture to leave the decoder whose time is not
earlier. That is the frame itself only if seeks land well and times follow the pictures' own
order, so both are checked before anything is decoded.
"""

from bisect import insort
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from ..locations import Location
from . import h264
from .decoder import open_demuxer, torchcodec_decoders
from .h264 import require

_KEY, _CORRUPT, _HIDDEN = 1, 2, 4  # FFmpeg's packet flags; an edit list hides packets
# Of the side data that a stream can have, what is known to change no pixel.
_HARMLESS = {"CPB properties"}


class _Packet(NamedTuple):
    time: int
    group: int  # the position of its keyframe
    hidden: bool
    header: h264.PictureHeader


def _scan(demuxer: Any, parameters: Any) -> list[_Packet]:
    stream, packets, group = h264.HeaderParser(parameters.extradata or b""), list[_Packet](), 0
    latest: list[int] = []
    for position, packet in enumerate(demuxer):
        require(packet.pts is not None, "its frames have no times")
        require(not packet.flags & _CORRUPT, "it is damaged")
        # Joined clips bring their parameters in this way, which a decoder must not miss.
        require(not packet.side_data, "a packet has side data")
        header = stream.read(memoryview(packet.data.numpy()))
        require(header.is_idr == bool(packet.flags & _KEY), "a keyframe is not an IDR")
        require(header.is_idr or position, "it does not start with a keyframe")
        group = position if header.is_idr else group
        packets.append(_Packet(packet.pts, group, bool(packet.flags & _HIDDEN), header))
        # FFmpeg drops a picture that comes later than the stream's delay allows for.
        insort(latest, packet.pts)
        if len(latest) > (parameters.video_delay or 0) + 1:
            require(latest.pop(0) != packet.pts, "it reorders more than it declares")
    shown = sorted(packets, key=lambda packet: (packet.group, packet.header.order, -packet.time))
    require(all(a.time < b.time for a, b in pairwise(shown)), "its times are out of order")
    return packets


def _needed(packets: Sequence[_Packet], wanted: set[int]) -> tuple[list[int], int]:
    """The times of the packets to decode, last first, and how many among them are left out."""
    needed, left_out, group = [], 0, None
    for packet in reversed(packets):
        if packet.time in wanted:
            group = packet.group
        if packet.group == group:
            if packet.time in wanted or not packet.header.disposable:
                needed.append(packet.time)
            else:
                left_out += 1
    return needed, left_out


def _check_seeks(demuxer: Any, packets: Sequence[_Packet], wanted: set[int], unit: Any) -> None:
    keyframes = {p.time: p.group for p in packets if p.header.is_idr}
    targets = {
        # torchcodec does not know of hidden keyframes, and seeks to the frame itself.
        (p.time if packets[p.group].hidden else packets[p.group].time): p.group
        for p in packets
        if p.time in wanted
    }
    for time, group in targets.items():
        demuxer.seek(time * unit)
        landing = next(demuxer, None)
        require(landing and keyframes.get(landing.pts, group + 1) <= group, "seeks overshoot")


def _decode(demuxer: Any, decoder: Any, needed: list[int]) -> Iterator[Any]:
    for packet in demuxer:
        if packet.pts == needed[-1]:
            needed.pop()
            yield from decoder.decode(packet)
            if not needed:
                break
    require(not needed, "it reads differently the second time")
    yield from decoder.drain()


def decode_sparsely(
    file: Location, count: int, indices: Sequence[int], threads: int
) -> Iterator[torch.Tensor]:
    """The frames at `indices`, which ascend, of a file that has `count` of them.

    Raises `h264.UnsafeToSkip` if skipping might change a frame, normally before the first one.
    """
    with open_demuxer(file, streams="video") as demuxer:
        yield from _wanted_frames(demuxer, count, indices, threads)


def _wanted_frames(
    demuxer: Any, count: int, indices: Sequence[int], threads: int
) -> Iterator[torch.Tensor]:
    (stream,) = demuxer.streams
    parameters = stream.codec_parameters
    require(parameters.codec == "h264", "it is not H.264")
    require(_HARMLESS.issuperset(parameters.coded_side_data or ()), "it is turned or annotated")
    require(parameters.video_delay, "it has no B-frames")
    packets = _scan(demuxer, parameters)
    times = sorted(packet.time for packet in packets if not packet.hidden)
    require(len(times) == count, "it reads differently the second time")
    wanted = {times[index] for index in indices}
    needed, left_out = _needed(packets, wanted)
    require(left_out, "every packet is needed")
    _check_seeks(demuxer, packets, wanted, parameters.time_base)

    demuxer.seek(needed[-1] * parameters.time_base)
    frames = _decode(demuxer, stream.make_decoder("cpu", num_ffmpeg_threads=threads), needed)
    converter = torchcodec_decoders().ColorConverter("cpu")
    for index in indices:
        frame = next((frame for frame in frames if frame.pts >= times[index]), None)
        if frame is None or frame.pts != times[index]:
            raise h264.UnsafeToSkip("a frame did not come in its turn")
        yield converter.convert(frame).data
