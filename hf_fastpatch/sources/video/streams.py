"""A video's sampled frames, which are decoded one at a time, when they are loaded."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from typing import Any

import torch

from ...plan.pictures import Picture, Size
from ...plan.plans import CPU, Frame
from ...report.switches import is_strict
from ..arrays import array_frame
from ..locations import Location
from .decoder import explaining_errors, opened, reads_packets, torchcodec_decoders, warn_of_alpha
from .groups import CODECS
from .skipping import decode_sparsely

# Skipping reads packets in Python, which only pays from these bounds on.
_SKIPPING_FROM_PIXELS = 320 * 240
_SKIPPING_FROM_RATIO = 2  # frames in the file for each that is wanted


class _Cursor:
    """Gives access by position to pictures that can only be decoded in order."""

    def __init__(self, pictures: Callable[[], Iterator[Picture]], count: int) -> None:
        self._pictures, self._count = pictures, count
        self._rest: Iterator[Picture] | None = None
        self._position = -1
        self._picture: Picture = torch.empty(0, device=CPU)

    def load(self, position: int) -> Picture:
        if position != self._position:
            rest, self._rest = self._rest, None  # after an error, start again
            start = self._position + 1
            if rest is None or position < start:
                rest, start = self._pictures(), 0
            self._position, self._picture = position, next(islice(rest, position - start, None))
            if position + 1 < self._count:  # after the last one, the decoder is freed
                self._rest = rest
        return self._picture


def frames_in_turn(
    name: str, size: Size, pictures: Callable[[list[int]], Iterator[Picture]], indices: list[int]
) -> list[Frame]:
    """Frames that are decoded in order by `pictures`. A repeated index is decoded only once."""
    runs = [(index, len(list(run))) for index, run in groupby(indices)]
    cursor = _Cursor(partial(pictures, [index for index, _ in runs]), len(runs))
    frames = []
    for at, (index, repeats) in enumerate(runs):
        load = partial(cursor.load, at)
        frames += [Frame(f"{name}, frame {index}", size, load, in_order=True)] * repeats
    return frames


def as_numbers(indices: Any) -> list[int]:
    return indices.tolist() if hasattr(indices, "tolist") else list(indices)


def decoded_frames(name: str, video: Any) -> list[Frame]:
    """The frames of an array of shape (frame, channel, row, column)."""
    return [array_frame(f"{name}, frame {index}", frame) for index, frame in enumerate(video)]


@dataclass
class Stream:
    """A video that torchcodec can read. Its decoder holds threads, so it is opened when needed."""

    file: Location
    count: int
    no_frames: torch.Tensor  # what the decoder gives for no indices: their shape, type and device
    threads: int
    decoder: Any = None  # one that has decoded nothing, to be used once
    users_decoder: Any = None  # opened with options of their own, in place of the file

    def _take_decoder(self) -> Any:
        """An unused decoder, since a damaged frame depends on what was decoded before it."""
        decoder, self.decoder = self.users_decoder or self.decoder, None
        if decoder is None:
            options = {"num_ffmpeg_threads": self.threads, "device": str(self.no_frames.device)}
            decoder = opened(torchcodec_decoders().VideoDecoder, self.file, **options)
        warn_of_alpha(self.file, decoder.metadata)
        return decoder

    def _may_skip(self, wanted: int) -> bool:
        return (
            reads_packets()
            and self.users_decoder is None
            and (self.decoder is None or self.decoder.metadata.codec in CODECS)
            # torchcodec does not pass on that a picture was damaged. FFmpeg fills one in from
            # its buffers, which vary with what it has decoded, as they do with its threads.
            and not is_strict()
            and self.no_frames.shape[2:].numel() >= _SKIPPING_FROM_PIXELS
            and self.count >= _SKIPPING_FROM_RATIO * wanted
        )

    def _pictures(self, indices: list[int]) -> Iterator[torch.Tensor]:
        done = 0
        if self._may_skip(len(indices)):
            # After any error, the ordinary decoder gives upstream's frames or upstream's error.
            with suppress(Exception):
                for picture in decode_sparsely(self.file, self.count, indices, self.threads):
                    if picture.shape != self.no_frames.shape[1:]:
                        break
                    self.decoder = None
                    yield picture
                    done += 1
                else:
                    return
        with explaining_errors(self.file):
            decoder = self._take_decoder()
        # The last frame that we gave is decoded again, so that the decoder reads on from where
        # upstream's would, and meets the same parameter sets.
        for position in range(max(done - 1, 0), len(indices)):
            with explaining_errors(self.file):
                picture = decoder.get_frames_at([indices[position]]).data[0]
            if position >= done:
                yield picture

    def frames(self, indices: Any) -> list[Frame]:
        numbers, (_, channels, height, width) = as_numbers(indices), self.no_frames.shape
        if not numbers:
            return []
        in_range = all(type(n) is int and 0 <= n < self.count for n in numbers)
        is_plain = (channels, self.no_frames.dtype, self.no_frames.device) == (3, torch.uint8, CPU)
        if is_plain and in_range and numbers == sorted(numbers):
            return frames_in_turn(self.file.name, (height, width), self._pictures, numbers)
        with explaining_errors(self.file):
            video = self._take_decoder().get_frames_at(indices).data
        return decoded_frames(self.file.name, video if channels == 3 else video.movedim(3, 1))
