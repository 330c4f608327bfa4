"""Opens whatever a user passes as images, without decoding any file yet."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image

from ...common.comparing import compared
from ...common.wrapping import Function, is_replaced, new_without_init
from ...plan.plans import Frame
from ...report.messages import say_once
from ...scope import is_bypassed, upstream_only
from ...sources.arrays import is_array
from ...sources.images.files import FileImage, Loader, open_image
from ...sources.locations import is_locatable
from .. import compat
from ..call import Call, InvalidInput, SubProcessor
from ..class_state import state_of
from ..options import leaves
from .frames import ReadSettings, read_frame, to_upstream_image
from .messages import listed


class NoImages(ValueError, IndexError):
    """Upstream raises an IndexError for an empty list."""


@cache
def loader_for(upstream: type) -> Loader:
    """transformers' own way of reading image files, as our reader needs to know it."""

    def decode(content: bytes) -> object:
        fetch = new_without_init(upstream).fetch_images
        return upstream_only(lambda: fetch(base64.b64encode(content).decode()))

    return Loader("transformers", compat.download, decode)


def opened(processor: SubProcessor, source: Any) -> Any:
    """The images in the same nesting, with each file measured and not yet decoded."""
    if isinstance(source := listed(source), (list, tuple)):
        return [opened(processor, item) for item in source]
    if isinstance(source, Image.Image):
        return source
    if is_array(source):
        return source[None] if source.ndim == 2 else source
    state = state_of(type(processor))
    if state and is_locatable(source) and not (isinstance(source, str) and state.has_own_loader):
        return open_image(source, loader_for(state.upstream))
    return processor.fetch_images(source)


def _fetch_route(processor: SubProcessor, /, image_url_or_urls: object) -> str | None:
    is_file = state_of(type(processor)) and any(map(is_locatable, leaves(image_url_or_urls)))
    return "fetch_images" if is_file else None


@compared(_fetch_route)
def fetch_images(original: Function, processor: SubProcessor, /, image_url_or_urls: Any) -> Any:
    """The wrapper of `fetch_images`. Its callers expect upstream's type: a tensor, or an image."""
    source = image_url_or_urls
    state = state_of(type(processor)) if is_locatable(source) and not is_bypassed() else None
    if not state or (isinstance(source, str) and state.has_own_loader):
        return original(processor, source)
    image = open_image(source, loader := loader_for(state.upstream))
    if not isinstance(image, FileImage):
        return image
    return (
        torch.from_numpy(np.array(image)).permute(2, 0, 1)
        if loader.gives_tensors()
        else image.copy()
    )


def flatten(images: Any) -> list[Any]:
    if isinstance(images, (list, tuple)):
        return [image for item in images for image in flatten(item)]
    return list(images) if is_array(images) and images.ndim == 4 else [images]


def open_inputs(call: Call, images: Any) -> list[Any]:
    if is_replaced(fetch := call.processor.fetch_images):
        images = fetch(images)
    images = opened(call.processor, images)
    if not flatten(images):
        if not len(images):
            raise NoImages("images is empty; pass at least one, or images=None to the processor")
        return []  # a list for each sample, and all of them empty
    return images if isinstance(images, list) else [images]


def frames_of(call: Call) -> list[list[Frame]]:
    """Each image as a video of one frame."""
    images = flatten(call.inputs)
    how = ReadSettings.of(call, sum([isinstance(image, FileImage) for image in images]))
    return [[read_frame(f"image {i}", image, how)] for i, image in enumerate(images)]


def to_upstream_input(call: Call, images: list[Any] | None = None) -> list[Any]:
    """The opened images, in forms that upstream's own code reads correctly."""
    if images is None:
        is_evenly_nested = len({isinstance(item, list) for item in call.inputs}) == 1
        images = call.inputs if is_evenly_nested else flatten(call.inputs)
    converts = bool(call.setting("do_convert_rgb"))
    return [
        to_upstream_input(call, item)
        if isinstance(item, list)
        else to_upstream_image(item, call.options, converts)
        for item in images
    ]


def _other_mode(image: object) -> str | None:
    if isinstance(image, Image.Image):
        return None if image.mode == "RGB" else image.mode
    shape = getattr(image, "shape", ())
    return "RGBA" if len(shape) == 3 and 3 not in shape[::2] and 4 in shape[::2] else None


@contextmanager
def naming_colour_modes(images: object, converts: bool | None, processor: object) -> Iterator[None]:
    """For a call of upstream's code, which does not say that `do_convert_rgb` is the cause."""
    converts = getattr(processor, "do_convert_rgb", None) if converts is None else converts
    modes = [] if converts else list(map(_other_mode, leaves(images)))
    if "P" in modes:
        say_once(
            f"image {modes.index('P')} has a palette, and its indices are taken for greys, as "
            "upstream takes them. Pass do_convert_rgb=True to use its colours.",
            topic="palette",
        )
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if not any(modes) or type(error) not in (RuntimeError, ValueError):
            raise
        index, mode = next((index, mode) for index, mode in enumerate(modes) if mode)
        raise InvalidInput(
            f"image {index} has the mode {mode}, and this processor does not convert it; pass "
            f"do_convert_rgb=True, or give an RGB image. Upstream's error is: {error}"
        ) from error
