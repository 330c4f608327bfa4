"""Video files as frames that torchcodec decodes one at a time, when they are loaded."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib import import_module
from itertools import groupby, islice
from types import SimpleNamespace
from typing import Any, cast
from weakref import WeakSet

import torch

from ..once import first_use, say_once
from ..plan import CPU, Frame
from ..rebinding import reimporting
from .differences import is_strict
from .h264 import Doubt
from .locations import FetchUrl, Location, locate
from .skipping import decode_sparsely

NO_DECODER = (
    "torchcodec is missing, or cannot load FFmpeg. "
    'Run: pip install "hf-fastpatch[video]", and install FFmpeg\'s shared libraries'
)
_DECODERS = "torchcodec.decoders"
# Skipping reads every packet of the file in Python, which only pays within these bounds.
_SKIPPING_FROM_PIXELS = 320 * 240
_SKIPPING_STEPS = 2, 120  # frames in the file for each that is wanted
# Opening a file reads all of it, so a decoder is kept until its frames are loaded. Each has many
# threads and buffers, though, so the later files of a batch are opened again.
_MOST_WAITING = 4
_waiting: WeakSet[Any] = WeakSet()


class MissingVideo(FileNotFoundError, TypeError):
    """transformers raises a TypeError for this."""


def locate_video(source: Any) -> Location:
    """As `locate`, but a URL stays its own content, for upstream to fetch in its own way."""
    location = locate(source, cast(FetchUrl, str))
    path = location.content
    if isinstance(path, str) and os.path.isabs(path) and not os.path.isfile(path):
        raise MissingVideo(
            f"there is no video file {location.name}; give a file's path, a URL or its bytes"
        )
    return location


@cache
def torchcodec_decoders() -> Any:
    """That module, or None where it cannot decode video."""
    with first_use:
        try:
            decoders = import_module(_DECODERS)
        except (ImportError, OSError, RuntimeError):
            return None
        ffmpeg = getattr(import_module("torchcodec"), "ffmpeg_major_version", True)
        return decoders if ffmpeg else None


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, IndexError) as error:
        raise type(error)(
            f"cannot decode the video {name} ({error}); check that the file is whole, or convert "
            "it with ffmpeg"
        ) from error


class Video:
    """Stands in for a tensor of (frame, channel, row, column)."""

    def __init__(self, frames: list[Frame]) -> None:
        self.frames = frames
        self.shape = torch.Size((len(frames), frames[0].channels, *frames[0].size))

    def __len__(self) -> int:
        return len(self.frames)

    def contiguous(self) -> "Video":
        return self


class _Cursor:
    """Access by position to pictures that can only be had from the first onwards."""

    def __init__(self, pictures: Callable[[], Iterator[torch.Tensor]], count: int) -> None:
        self._pictures, self._count = pictures, count
        self._rest: Iterator[torch.Tensor] | None = None
        self._position, self._picture = -1, torch.empty(0)

    def load(self, position: int) -> torch.Tensor:
        if position != self._position:
            rest, self._rest = self._rest, None  # after an error, start again
            start = self._position + 1
            if rest is None or position < start:
                rest, start = self._pictures(), 0
            self._position, self._picture = position, next(islice(rest, position - start, None))
            if position + 1 < self._count:  # or else the decoder and its threads can go
                self._rest = rest
        return self._picture


class _Decoder:
    """Stands in for torchcodec's `VideoDecoder`, and decodes nothing until a frame is loaded."""

    def __init__(self, name: str, source: Any, **options: Any) -> None:
        self._name, self._options = name, options
        self._content = source.getvalue() if isinstance(source, io.BytesIO) else source
        self._unused = [self._open()]
        self.metadata = self._unused[0].metadata

    def _source(self) -> Any:
        # torchcodec would copy bytes.
        return io.BytesIO(self._content) if isinstance(self._content, bytes) else self._content

    def _open(self) -> Any:
        with _naming(self._name):
            return torchcodec_decoders().VideoDecoder(self._source(), **self._options)

    def _take(self) -> Any:
        """A decoder that has decoded nothing: in a faulty file, a frame depends on those before."""
        decoder = self._unused.pop() if self._unused else self._open()
        _waiting.discard(decoder)
        return decoder

    def _may_skip(self, wanted: int) -> bool:
        metadata, (least, most) = self.metadata, _SKIPPING_STEPS
        return (
            hasattr(torchcodec_decoders(), "VideoPacketDecoder")
            # Damage inside a picture cannot be seen from here. FFmpeg fills it in from leftovers
            # in its buffers, which vary with what it has decoded, as they do with its threads.
            and not is_strict()
            and metadata.codec == "h264"
            and not metadata.rotation  # turned by other code there
            and metadata.height * metadata.width >= _SKIPPING_FROM_PIXELS
            and least <= metadata.num_frames / wanted <= most
            and (isinstance(self._content, bytes) or os.path.isfile(self._content))
            and self._options.keys() <= {"seek_mode", "num_ffmpeg_threads", "device"}
            and self._options.get("seek_mode", "exact") == "exact"
        )

    def _pictures(self, indices: list[int]) -> Iterator[torch.Tensor]:
        done = 0
        if self._may_skip(len(indices)):
            threads = self._options.get("num_ffmpeg_threads", 1)
            # If the file is at fault, the plain decoder raises upstream's error.
            with suppress(Doubt, RuntimeError, ValueError):
                for picture in decode_sparsely(self._source(), self.metadata, indices, threads):
                    self._unused.clear()
                    yield picture
                    done += 1
                return
        decoder = self._take()
        for position, index in enumerate(indices):
            with _naming(self._name):
                picture = decoder.get_frames_at([index]).data[0]
            if position >= done:
                yield picture

    def get_frames_at(self, indices: Any) -> Any:
        numbers = indices.tolist() if hasattr(indices, "tolist") else list(indices)
        in_range = all(type(n) is int and 0 <= n < self.metadata.num_frames for n in numbers)
        decoder = self._take()
        with _naming(self._name):
            if not (numbers and in_range and numbers == sorted(numbers)):
                return decoder.get_frames_at(indices)
            no_frames = decoder.get_frames_in_range(0, 0).data
            if (no_frames.shape[1], no_frames.dtype, no_frames.device) != (3, torch.uint8, CPU):
                return decoder.get_frames_at(indices)
        if len(_waiting) < _MOST_WAITING:
            _waiting.add(decoder)
            self._unused.append(decoder)
        runs = [(index, list(run)) for index, run in groupby(numbers)]
        cursor = _Cursor(partial(self._pictures, [index for index, _ in runs]), len(runs))
        size = no_frames.shape[2], no_frames.shape[3]
        frames = [
            Frame(f"{self._name}, frame {index}", size, partial(cursor.load, at), in_order=True)
            for at, (index, run) in enumerate(runs)
            for _ in run
        ]
        return SimpleNamespace(data=Video(frames))


def streaming(reader: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Upstream's torchcodec `reader`, which now returns a `Video` where it can, for its tensor."""
    lazy_reader = reimporting(reader, _DECODERS, VideoDecoder=partial(_Decoder, name))

    def read(*args: Any, **kwargs: Any) -> Any:
        with suppress(AttributeError, TypeError):
            return lazy_reader(*args, **kwargs)
        result = reader(*args, **kwargs)  # raises the same, unless a stand-in was the cause
        say_once(f"this release of {reader.__module__} cannot stream, so videos are decoded whole.")
        return result

    return read
