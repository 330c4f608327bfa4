"""Runs qwen-vl-utils' own functions with our readers and our resizing in place of theirs.

The library's code still picks the sizes, the frames and the metadata. Here, `module` is its
`vision_process` module, and an element is one item of a message's content.
"""

import io
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode

from ...common.threads import parallel_map
from ...common.wrapping import Overlay, rebound
from ...engines.native.pillow_resize import resize_image
from ...plan.pictures import Array, Picture, Size, size_of
from ...plan.plans import Frame
from ...processors.inputs.messages import tidy_content, tidy_conversations
from ...report.switches import is_off
from ...sources.arrays import array_frame, as_image
from ...sources.downloads import LARGEST_IMAGE, FailedDownload, download
from ...sources.errors import BadImageData, UnreadableImage
from ...sources.images.files import FileImage, Loader, open_image
from ...sources.images.lazy import LazyImage
from ...sources.images.modes import given_in_eight_bits
from ...sources.locations import Location, is_locatable
from ...sources.video.files import as_path, open_movie
from ...sources.views import view_of
from .rounded_float import checked_kernel, resize_and_round
from .threads import FrameExecutor

Element = dict[str, Any]
Fetch = Callable[..., Any]
_LIBRARY = "qwen-vl-utils"
_FEWEST_PIXELS = 200 * 200  # Pillow resizes fewer in the time that we take to compute the weights


@dataclass
class LibraryCall:
    """A call of one of the library's functions, without its first argument."""

    module: ModuleType
    original: Fetch
    args: tuple[object, ...]
    kwargs: dict[str, object]
    engine: str = "upstream"  # the one that has resized, for `stats`
    reason: str | None = None

    def __call__(self, first: object, **names: object) -> Any:
        """Run the original, with some of its global `names` replaced."""
        function = rebound(self.original, **names) if names else self.original
        return function(first, *self.args, **self.kwargs)


class TooThin(ValueError, RuntimeError):
    """Pillow raises the first for a side of no pixels, and torch the second."""


def tidied(element: Element) -> Element:
    """The element in the form that qwen-vl-utils reads, whichever form it came in."""
    element = tidy_content(element)
    kind = element.get("type")
    if kind in ("image", "video") and not element.keys() & {"image", "image_url", "video"}:
        for key in ("url", "path", "base64"):  # as transformers' messages have them
            if key in element:
                return {kind: element[key], **element}
    return element


def _too_long(name: str, width: int, height: int, error: ValueError) -> ValueError:
    return ValueError(f"{name} is {width}x{height}: {error}; crop or pad it")


def _too_thin(name: str, width: int, height: int, max_pixels: object) -> TooThin:
    return TooThin(
        f"{name} is {width}x{height}, so thin that max_pixels={max_pixels} "
        "leaves its short side no patch; raise max_pixels, or crop or pad it"
    )


class _Resizable(LazyImage):
    """An image whose default `resize` runs our kernel. After any other use, Pillow resizes it."""

    def __init__(self, picture: Picture, info: dict[Any, Any]) -> None:
        super().__init__(size_of(picture)[::-1], info.copy(), lambda _: as_image(picture).copy())
        self._picture, self.engine, self.asked_size = picture, "upstream", self.size

    def convert(self, *args: Any, **kwargs: Any) -> Image.Image:
        return self if (args, kwargs) == (("RGB",), {}) else super().convert(*args, **kwargs)

    def resize(self, size: Any, *args: Any, **kwargs: Any) -> Image.Image:
        self.asked_size = size
        if not self.pending or args or kwargs or 0 in size:
            return super().resize(size, *args, **kwargs)
        is_large = max(self.width * self.height, size[0] * size[1]) >= _FEWEST_PIXELS
        result = resize_image(self._picture, (size[1], size[0])) if is_large else None
        self.engine = "native" if result else "portable"
        result = result or as_image(self._picture).resize(size)
        result.info = self.info.copy()
        return result


def image_key(element: Element) -> str:
    return "image" if "image" in element else "image_url"


def fetch_url(module: ModuleType, url: str, largest: int = LARGEST_IMAGE) -> bytes:
    try:
        return download(module.requests, url, largest)
    except FailedDownload as error:
        if error.response is None:
            raise
        raise module.requests.HTTPError(str(error), response=error.response) from None


@cache
def _loader(module: ModuleType) -> Loader:
    def decode(content: bytes) -> Image.Image:
        return module.to_rgb(Image.open(io.BytesIO(content)))

    return Loader(_LIBRARY, partial(fetch_url, module), decode)


def opened_image(module: ModuleType, source: object) -> Image.Image:
    try:
        return source if isinstance(source, Image.Image) else open_image(source, _loader(module))
    except BadImageData as error:
        if isinstance(error, OSError):
            raise
        raise UnreadableImage(str(error)) from error  # here, an OSError is what callers expect


def _resizable(module: ModuleType, name: str, image: Image.Image) -> _Resizable:
    if isinstance(image, FileImage) and image.pending:
        is_alone = threading.current_thread() is threading.main_thread()
        picture = image.decode(threads=1 if is_alone else torch.get_num_threads())
        # An orientation tag would now be wrong, and qwen-vl-utils drops an RGBA file's tags.
        keeps_tags = not image.traits and image.file_mode != "RGBA"
        return _Resizable(picture, image.file_info if keeps_tags else {})
    image.load()
    image = given_in_eight_bits(name, image, _LIBRARY)
    image = image if image.mode == "RGB" else module.to_rgb(image)
    return _Resizable(image, image.info)


def fetch_image(call: LibraryCall, element: Element) -> object:
    opened = opened_image(call.module, element[key := image_key(element)])
    name = opened.name if isinstance(opened, FileImage) else "an image"
    image = _resizable(call.module, name, opened)
    try:
        result = call({**element, key: image})
    except ValueError as error:
        if 0 in image.asked_size:
            raise _too_thin(name, *image.size, element.get("max_pixels")) from error
        if "aspect ratio" not in str(error):
            raise
        asked = element.get("resized_width", 0), element.get("resized_height", 0)
        width, height = asked if all(asked) else image.size
        raise _too_long(name, width, height, error) from error
    call.engine = image.engine
    return image.copy() if result is image else result


class _LazyVideo:
    """Takes the place of a (frame, channel, row, column) tensor, without loading its frames."""

    def __init__(self, frames: list[Frame]) -> None:
        self.frames = frames
        self.shape = torch.Size((len(frames), frames[0].channels, *frames[0].size))

    def __len__(self) -> int:
        return len(self.frames)


def _frames_of(video: torch.Tensor | list[torch.Tensor]) -> list[Frame]:
    return [array_frame(f"frame {index}", frame) for index, frame in enumerate(video)]


def _array_without_copy(image: Image.Image) -> Array:
    parts = view_of(image).parts if image.mode == "RGB" else ()
    return parts[0].transpose(1, 2, 0) if len(parts) == 1 else np.array(image)


def _stack(pictures: list[torch.Tensor]) -> _LazyVideo:
    frames = _frames_of(pictures)
    for frame in frames:
        if frame.size != frames[0].size:
            raise RuntimeError(
                f"{frame.name} of a video is resized to {frame.size}, and frame 0 to "
                f"{frames[0].size}; give frames of one size, or resized_height and resized_width"
            )
    return _LazyVideo(frames)


def _resize(
    video: _LazyVideo | torch.Tensor,
    size: list[int],
    interpolation: InterpolationMode,
    antialias: bool,
) -> torch.Tensor:
    frames = video.frames if isinstance(video, _LazyVideo) else _frames_of(video)
    found = interpolation, antialias, frames[0].channels, frames[0].dtype, frames[0].device.type
    if found != (InterpolationMode.BICUBIC, True, 3, torch.uint8, "cpu"):
        raise TypeError(f"the kernel has no resize for {found}")
    return resize_and_round(frames, (size[0], size[1]))


def _with_our_resize(call: LibraryCall, element: Element, name: str, **names: object) -> object:
    def smart_resize(height: int, width: int, *args: object, **kwargs: object) -> Size:
        try:
            size = call.module.smart_resize(height, width, *args, **kwargs)
        except ValueError as error:
            raise _too_long(name, width, height, error) from error
        if 0 in size:
            raise _too_thin(name, width, height, kwargs.get("max_pixels"))
        return size

    functional = Overlay(call.module.transforms.functional, resize=_resize)
    transforms = Overlay(call.module.transforms, functional=functional)
    result = call(element, transforms=transforms, smart_resize=smart_resize, **names)
    call.engine = "native" if checked_kernel() else "portable"
    return result


def fetch_frames(fetch_frame: Fetch, call: LibraryCall, element: Element) -> object:
    """Fetch a list of frames. Each goes from Pillow's memory straight into the kernel."""
    return _with_our_resize(
        call,
        element,
        "a video",
        fetch_image=fetch_frame,
        ThreadPoolExecutor=FrameExecutor,
        np=Overlay(np, array=_array_without_copy),
        torch=Overlay(torch, stack=_stack),
    )


def read_lazily(
    module: ModuleType, source: object, file: Location | None, element: Element
) -> tuple[_LazyVideo, dict[str, object], float]:
    """What the library's torchcodec reader returns, with frames that are not decoded yet."""
    movie = open_movie(source, file, int(os.environ.get("TORCHCODEC_NUM_THREADS", 8)))
    first, last, length = module.calculate_video_frame_range(element, movie.length, movie.fps)
    count = module.smart_nframes(element, total_frames=length, video_fps=movie.fps)
    indices = torch.linspace(first, last, count).round().long().tolist()
    metadata = {"fps": movie.fps, "frames_indices": indices, "total_num_frames": length}
    metadata["video_backend"] = movie.backend
    return _LazyVideo(movie.frames(indices)), metadata, count / length * movie.fps


def fetch_file(file: Location | None, call: LibraryCall, element: Element) -> object:
    source, name = element["video"], file.name if file else "an opened video"

    def read_with(reader: Fetch, element: Element) -> object:
        assert file
        with as_path(file) as path:
            return reader({**element, "video": path})

    readers: dict[str, Fetch] = {
        key: partial(read_with, r) for key, r in call.module.VIDEO_READER_BACKENDS.items()
    }
    # None of the library's readers takes an opened decoder or animation, so ours replaces them all.
    for backend in ["torchcodec"] if file and is_locatable(source) else readers:
        readers[backend] = partial(read_lazily, call.module, source, file)
    return _with_our_resize(call, {**element, "video": name}, name, VIDEO_READER_BACKENDS=readers)


def fetch_all(image: Fetch, video: Fetch, call: LibraryCall, conversations: object) -> object:
    """Run `process_vision_info`, and fetch its images afterwards, on several threads."""
    found = call.module.extract_vision_info

    def extract(conversations: object) -> list[Element]:
        return found([{"content": list(map(tidied, found(tidy_conversations(conversations))))}])

    def postpone(element: Element, *args: object, **kwargs: object) -> Callable[[], object]:
        if isinstance(source := element[image_key(element)], Image.Image):
            source.load()  # here, because one unloaded image may appear twice
        return partial(image, element, *args, **kwargs)

    jobs, *rest = call(
        conversations, extract_vision_info=extract, fetch_image=postpone, fetch_video=video
    )
    threads = 1 if is_off() else torch.get_num_threads()
    return (jobs and parallel_map(lambda job: job(), jobs, threads), *rest)
