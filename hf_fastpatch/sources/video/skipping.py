"""Decodes some frames of a file from the packets that they need, several keyframe groups at once.

Decoders of one thread on different groups cost less CPU time than FFmpeg's own threads.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch

from ...common.threads import cores
from ..locations import Location
from .decoder import open_demuxer, torchcodec_decoders
from .groups import CODECS, Group, GroupReader, wanted_groups
from .headers import PARSERS, require

_MOST_THREADS = 16  # FFmpeg's limit, when it chooses the number itself
_WAITING_PIXELS = 12 << 20  # for each decoder, in frames that are decoded before their turn
_SHORTEST_TO_DIVIDE = 300  # frames, where nothing can be left out


class _GroupWork(NamedTuple):
    packets: list[Any]
    wanted: list[int]  # times


def _decode(parameters: Any, threads: int, task: _GroupWork) -> Iterator[Any]:
    kind = torchcodec_decoders().VideoPacketDecoder
    decoder = kind(parameters, "cpu", num_ffmpeg_threads=threads)

    def all_frames() -> Iterator[Any]:
        for packet in task.packets:
            yield from decoder.decode(packet)
        yield from decoder.drain()

    frames = all_frames()
    for time in task.wanted:
        frame = next((frame for frame in frames if frame.pts >= time), None)
        require(frame and frame.pts == time, "a frame did not come in its turn")
        yield frame


def _in_parallel(decodes: Iterable[Iterator[Any]], decoders: int, waiting: int) -> Iterator[Any]:
    """The frames of all `decodes` in order, of which at most `waiting` are begun and not used."""
    pool, begun = ThreadPoolExecutor(decoders, "hf_fastpatch"), deque[Future[list[Any]]]()
    try:
        for decode in decodes:
            begun.append(pool.submit(partial(list[Any], decode)))
            if len(begun) > waiting:
                yield from begun.popleft().result()
        while begun:
            yield from begun.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # the decoders write to nothing of ours


def _count_decoders(groups: Sequence[Group], threads: int, pixels: int) -> tuple[int, int]:
    """How many decoders the groups can keep busy, and how many groups may wait for their turn."""
    lengths = [len(group.times) for group in groups]
    decoders = min(threads, round(sum(lengths) / max(lengths)))
    room = _WAITING_PIXELS // (pixels * max(len(group.wanted) for group in groups))
    return decoders if room else 1, decoders * min(room, 2)


def decode_sparsely(
    file: Location, count: int, indices: Sequence[int], threads: int
) -> Iterator[torch.Tensor]:
    """The frames at `indices`, which ascend, of a file that has `count` of them.

    `threads` is what upstream gives FFmpeg, where 0 is every core. Raises `UnsafeToSkip` at the
    first frame that might not be upstream's, and at once if there is nothing to gain.
    """
    usable = min(threads or _MOST_THREADS, cores())
    with open_demuxer(file, streams="video") as demuxer:
        parameters = demuxer.streams[0].codec_parameters
        can_skip = parameters.codec in PARSERS and parameters.video_delay
        require(parameters.codec in CODECS, "its keyframes may not reset the decoder")
        require(can_skip or count >= _SHORTEST_TO_DIVIDE, "it is short, and has no B-frames")
        groups = wanted_groups(demuxer.streams[0], count, indices)
        decoders, waiting = _count_decoders(groups, usable, parameters.width * parameters.height)
        require(can_skip or decoders > 1, "every packet is needed")

        # Upstream's decoder lags by its delay and its threads, and goes on without a seek to a
        # frame that is within that lag.
        reader = GroupReader(demuxer, 2 * ((parameters.video_delay or 0) + (threads or usable) + 2))
        reader.check_seeks(groups)
        tasks = (_GroupWork(reader.packets_for(group), group.wanted) for group in groups)
        if decoders > 1:
            decodes = map(partial(_decode, parameters, usable // decoders), tasks)
            frames = _in_parallel(decodes, decoders, waiting)
        else:
            frames = (frame for task in tasks for frame in _decode(parameters, threads, task))
        converter = torchcodec_decoders().ColorConverter("cpu")
        for frame in frames:
            yield converter.convert(frame).data
