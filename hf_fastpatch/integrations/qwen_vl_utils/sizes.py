"""What qwen-vl-utils would return for an image or a video, but blank, and without decoding.

The library's own code picks the sizes and the frames. It is given objects that have only a size.
"""

from functools import partial
from types import ModuleType
from typing import Any

import torch
from PIL import Image

from ...common.wrapping import Overlay, rebound, unpatched
from ...sources.downloads import LARGEST_VIDEO
from ...sources.video.files import is_video_file, locate_video
from .fetching import Element, fetch_url, image_key, opened_image, read_lazily
from .functions import package


def _blank(*shape: int) -> torch.Tensor:
    if min(shape) < 1:
        raise ValueError("qwen-vl-utils would shrink a picture to nothing; raise max_pixels")
    return torch.zeros((), dtype=torch.uint8).expand(shape)


class _SizeOnly(Image.Image):
    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()
        self._size = size

    def resize(self, size: Any, *_: Any, **__: Any) -> Image.Image:
        return _SizeOnly(size)


class _ShapeOnly:
    """A resized video. Its `float` allocates nothing, as a tensor's would."""

    def __init__(self, video: Any, size: list[int], **_: object) -> None:
        self.shape = len(video), 3, *size

    def float(self) -> torch.Tensor:
        return _blank(*self.shape)


def _image(module: ModuleType, element: Element, image_patch_size: int) -> Image.Image:
    size = opened_image(module, element[key := image_key(element)]).size
    fetch = rebound(unpatched(module.fetch_image), to_rgb=lambda image: image)
    return fetch({**element, key: _SizeOnly(size)}, image_patch_size)


def _stack(frames: list[torch.Tensor]) -> torch.Tensor:
    if len({frame.shape for frame in frames}) > 1:
        raise ValueError(
            "qwen-vl-utils cannot stack frames of several sizes; give frames of one size, or "
            "resized_height and resized_width"
        )
    return _blank(len(frames), *frames[0].shape)


def blank_image(element: Element, patch_size: int) -> torch.Tensor:
    """A (channel, row, column) tensor of the size that `fetch_image` gives."""
    image = _image(package().vision_process, element, patch_size)
    return _blank(3, image.height, image.width)


def blank_video(element: Element, patch_size: int) -> tuple[torch.Tensor, dict[str, Any]]:
    """A tensor of the shape that `fetch_video` gives, and the video's metadata."""
    module = package().vision_process
    functional = Overlay(module.transforms.functional, resize=_ShapeOnly)
    names: dict[str, object] = {"transforms": Overlay(module.transforms, functional=functional)}
    if is_video_file(source := element["video"]):
        # It is read here, because the library would hide an error by trying another reader.
        file = locate_video(source, partial(fetch_url, module, largest=LARGEST_VIDEO))
        read = read_lazily(module, source, file, element)
        names["get_video_reader_backend"] = lambda: "ours"
        names["VIDEO_READER_BACKENDS"] = {"ours": lambda _: read}
        element = {**element, "video": "a video"}
    else:
        names["fetch_image"] = partial(_image, module)
        names["np"] = Overlay(module.np, array=_array_of)
        names["torch"] = Overlay(torch, stack=_stack)
    fetch = rebound(unpatched(module.fetch_video), **names)
    return fetch(element, image_patch_size=patch_size, return_video_metadata=True)


def _array_of(image: Image.Image) -> Any:
    return _blank(image.height, image.width, 3).numpy()
