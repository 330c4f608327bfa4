"""qwen-vl-utils' `process_vision_info`, with our kernel in place of Pillow's resize."""

import base64
import io
from typing import Any

import torch
from PIL import Image

from ..engines.threads import parallel_map
from ..ops.pillow import resize_image
from ..pictures import Size

try:
    from qwen_vl_utils import vision_process as stock
except ImportError as error:
    raise ImportError(
        'process_vision_info builds on qwen-vl-utils. Run: pip install "qwen-vl-utils>=0.0.14"'
    ) from error


def _source(element: dict[str, Any]) -> Any:
    return element["image"] if "image" in element else element["image_url"]


def _open(source: Any) -> Image.Image | None:
    """None for what is left to qwen-vl-utils: URLs, and whatever it refuses."""
    if isinstance(source, Image.Image):
        return source
    if not isinstance(source, str) or source.startswith(("http://", "https://")):
        return None
    if not source.startswith("data:image"):
        return Image.open(source.removeprefix("file://"))
    _, marker, payload = source.partition("base64,")
    return Image.open(io.BytesIO(base64.b64decode(payload))) if marker else None


def _target_size(element: dict[str, Any], image: Image.Image, patch: int) -> Size:
    factor = int(patch * stock.SPATIAL_MERGE_SIZE)
    if "resized_height" in element and "resized_width" in element:
        return stock.smart_resize(element["resized_height"], element["resized_width"], factor)
    budget = element.get("min_pixels"), element.get("max_pixels")
    return stock.smart_resize(image.height, image.width, factor, *budget)


def _fetch_image(element: dict[str, Any], patch: int) -> Image.Image:
    image = _open(_source(element))
    if image is None:
        return stock.fetch_image(element, image_patch_size=patch)
    image.load()
    if image.mode != "RGB":
        image = stock.to_rgb(image)
    height, width = _target_size(element, image, patch)
    if (width, height) == image.size or 0 in (height, width):
        return image.resize((width, height))
    result = resize_image(image, (height, width)) or image.resize((width, height))
    result.info = image.info.copy()
    return result


def process_vision_info(
    conversations: Any,
    return_video_kwargs: bool = False,
    return_video_metadata: bool = False,
    image_patch_size: int = 14,
) -> tuple[Any, ...]:
    """The same arguments and results as qwen-vl-utils' function, byte for byte."""
    pictures: list[dict[str, Any]] = []
    others: list[dict[str, Any]] = []
    for element in stock.extract_vision_info(conversations):
        (pictures if "image" in element or "image_url" in element else others).append(element)
    for source in map(_source, pictures):
        if isinstance(source, Image.Image):
            source.load()  # here, because one unloaded image may appear twice

    images = parallel_map(
        lambda element: _fetch_image(element, image_patch_size),
        pictures,
        torch.get_num_threads(),
    )
    _, *video_results = stock.process_vision_info(
        [{"content": others}], return_video_kwargs, return_video_metadata, image_patch_size
    )
    return (images or None, *video_results)
