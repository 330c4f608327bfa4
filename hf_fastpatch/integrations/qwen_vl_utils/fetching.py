"""qwen-vl-utils' `fetch_image` and `fetch_video`, run with our readers and our resizing.

Its own code picks the sizes, the frames and the metadata. `module` is its `vision_process`, and
`stock` is the function as that defines it.
"""

import io
import operator
import os
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode

from ...engines.threads import parallel_map
from ...plan.pictures import Picture, Size, size_of
from ...plan.plans import Frame
from ...processors.inputs.messages import tidy_content, tidy_conversations
from ...rebinding import Overlay, rebound
from ...resize.images import resize_image
from ...resize.levels import resize_to_levels
from ...sources.arrays import array_frame, as_image
from ...sources.downloads import LARGEST_IMAGE, FailedDownload, download
from ...sources.errors import BadImageData, UnreadableImage
from ...sources.images.files import FileImage, Loader, open_image
from ...sources.images.modes import given_in_eight_bits
from ...sources.locations import Location, is_locatable
from ...sources.video.files import as_path, open_movie
from ...sources.views import view_of

Element = dict[str, Any]
Fetch = Callable[..., Any]
_LIBRARY = "qwen-vl-utils"


class TooThin(ValueError, RuntimeError):
    """Pillow raises the first for a side of no pixels, and torch the second."""


def tidied(element: Element) -> Element:
    """In the form that qwen-vl-utils reads, whichever form it came in."""
    element = tidy_content(element)
    kind = element.get("type")
    if kind in ("image", "video") and not element.keys() & {"image", "image_url", "video"}:
        for key in ("url", "path", "base64"):  # as transformers' messages have them
            if key in element:
                return {kind: element[key], **element}
    return element


def _size_rule(module: Any, name: str) -> Callable[..., Size]:
    def smart_resize(height: int, width: int, *args: Any, **kwargs: Any) -> Size:
        try:
            size = module.smart_resize(height, width, *args, **kwargs)
        except ValueError as error:
            raise ValueError(f"{name} is {width}x{height}: {error}; crop or pad it") from error
        if 0 in size:
            raise TooThin(
                f"{name} is {width}x{height}, so thin that max_pixels={kwargs.get('max_pixels')} "
                "leaves its short side no patch; raise max_pixels, or crop or pad it"
            )
        return size

    return smart_resize


class _Resizable:
    """Stands in for an RGB image."""

    def __init__(self, picture: Picture, info: dict[Any, Any]) -> None:
        self._picture, self._info = picture, info
        self.size = size_of(picture)[::-1]

    def resize(self, size: tuple[int, int]) -> Image.Image:
        result = resize_image(self._picture, size[::-1]) or as_image(self._picture).resize(size)
        result.info = self._info.copy()
        return result


def image_key(element: Element) -> str:
    return "image" if "image" in element else "image_url"


def fetch_url(module: Any, url: str, largest: int = LARGEST_IMAGE) -> bytes:
    try:
        return download(module.requests, url, largest)
    except FailedDownload as error:
        if error.response is None:
            raise
        raise module.requests.HTTPError(str(error), response=error.response) from None


@cache
def _loader(module: Any) -> Loader:
    def decode(content: bytes) -> Any:
        return module.to_rgb(Image.open(io.BytesIO(content)))

    return Loader(_LIBRARY, partial(fetch_url, module), decode)


def _opened(module: Any, source: Any) -> Image.Image:
    try:
        return source if isinstance(source, Image.Image) else open_image(source, _loader(module))
    except BadImageData as error:
        if isinstance(error, OSError):
            raise
        raise UnreadableImage(str(error)) from error  # here, an OSError is what callers expect


def _to_rgb(module: Any, name: str, image: Image.Image) -> _Resizable:
    if isinstance(image, FileImage) and image.pending:
        alone = threading.current_thread() is threading.main_thread()
        picture = image.decode(threads=1 if alone else torch.get_num_threads())
        # An orientation tag would now be wrong, and qwen-vl-utils drops an RGBA file's tags.
        keeps_tags = not image.traits and image.file_mode != "RGBA"
        return _Resizable(picture, image.file_info if keeps_tags else {})
    image.load()
    image = given_in_eight_bits(name, image, _LIBRARY)
    image = image if image.mode == "RGB" else module.to_rgb(image)
    return _Resizable(image, image.info)


def fetch_image(module: Any, stock: Fetch, element: Element, *args: Any, **kwargs: Any) -> Any:
    key = image_key(element)
    image = _opened(module, element[key])
    name = image.name if isinstance(image, FileImage) else "an image"
    names = {"to_rgb": partial(_to_rgb, module, name), "smart_resize": _size_rule(module, name)}
    return rebound(stock, **names)({**element, key: image}, *args, **kwargs)


class Video:
    """Stands in for a tensor of (frame, channel, row, column)."""

    def __init__(self, frames: list[Frame]) -> None:
        self.frames = frames
        self.shape = torch.Size((len(frames), frames[0].channels, *frames[0].size))

    def __len__(self) -> int:
        return len(self.frames)


def _frames_of(video: Any) -> list[Frame]:
    return [array_frame(f"frame {index}", frame) for index, frame in enumerate(video)]


def _in_place(image: Image.Image) -> Any:
    parts = view_of(image).parts if image.mode == "RGB" else ()
    return parts[0].transpose(1, 2, 0) if len(parts) == 1 else np.array(image)


def _stack(pictures: list[torch.Tensor]) -> Video:
    frames = _frames_of(pictures)
    for frame in frames:
        if frame.size != frames[0].size:
            raise RuntimeError(
                f"{frame.name} of a video is resized to {frame.size}, and frame 0 to "
                f"{frames[0].size}; give frames of one size, or resized_height and resized_width"
            )
    return Video(frames)


def _resize(video: Any, size: list[int], interpolation: Any, antialias: bool) -> torch.Tensor:
    frames = video.frames if isinstance(video, Video) else _frames_of(video)
    found = interpolation, antialias, frames[0].channels, frames[0].dtype, frames[0].device.type
    if found != (InterpolationMode.BICUBIC, True, 3, torch.uint8, "cpu"):
        raise TypeError(f"the kernel has no resize for {found}")
    return resize_to_levels(frames, (size[0], size[1]))


def _with_our_resize(module: Any, stock: Fetch, name: str, **names: Any) -> Fetch:
    functional = Overlay(module.transforms.functional, resize=_resize)
    transforms = Overlay(module.transforms, functional=functional)
    return rebound(stock, transforms=transforms, smart_resize=_size_rule(module, name), **names)


def fetch_frames(module: Any, stock: Fetch, fetch_frame: Fetch, *args: Any, **kwargs: Any) -> Any:
    """Each frame goes from Pillow's memory straight into the kernel."""
    uncopied = {"np": Overlay(np, array=_in_place), "torch": Overlay(torch, stack=_stack)}
    fetch = _with_our_resize(module, stock, "a video", fetch_image=fetch_frame, **uncopied)
    return fetch(*args, **kwargs)


def _read(module: Any, source: Any, file: Location | None, element: Element) -> Any:
    """What its torchcodec reader returns, with frames that are not decoded yet."""
    movie = open_movie(source, file, int(os.environ.get("TORCHCODEC_NUM_THREADS", 8)))
    first, last, length = module.calculate_video_frame_range(element, movie.length, movie.fps)
    count = module.smart_nframes(element, total_frames=length, video_fps=movie.fps)
    indices = torch.linspace(first, last, count).round().long().tolist()
    metadata = {"fps": movie.fps, "frames_indices": indices, "total_num_frames": length}
    metadata["video_backend"] = movie.backend
    return Video(movie.frames(indices)), metadata, count / length * movie.fps


def fetch_file(
    module: Any, stock: Fetch, file: Location | None, element: Element, *args: Any, **kwargs: Any
) -> Any:
    source, name = element["video"], file.name if file else "an opened video"

    def read_with(reader: Fetch, element: Element) -> Any:
        assert file
        with as_path(file) as path:
            return reader({**element, "video": path})

    readers = {key: partial(read_with, r) for key, r in module.VIDEO_READER_BACKENDS.items()}
    # Only we can read what is open already, whichever reader it has chosen.
    for backend in ["torchcodec"] if file and is_locatable(source) else readers:
        readers[backend] = partial(_read, module, source, file)
    fetch = _with_our_resize(module, stock, name, VIDEO_READER_BACKENDS=readers)
    return fetch({**element, "video": name}, *args, **kwargs)


def fetch_all(
    module: Any, stock: Fetch, image: Fetch, video: Fetch, *args: Any, **kwargs: Any
) -> Any:
    """`process_vision_info`, which fetches with `image`, on several threads, and with `video`."""

    def extract(conversations: Any) -> list[Element]:
        elements = list(map(tidied, module.extract_vision_info(tidy_conversations(conversations))))
        return module.extract_vision_info([{"content": elements}])

    def later(element: Element, *args: Any, **kwargs: Any) -> Callable[[], Any]:
        if isinstance(source := element[image_key(element)], Image.Image):
            source.load()  # here, because one unloaded image may appear twice
        return partial(image, element, *args, **kwargs)

    process = rebound(stock, extract_vision_info=extract, fetch_image=later, fetch_video=video)
    jobs, *rest = process(*args, **kwargs)
    return (jobs and parallel_map(operator.call, jobs, torch.get_num_threads()), *rest)
