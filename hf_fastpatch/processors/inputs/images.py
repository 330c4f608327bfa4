"""Our steps of an image processor."""

import base64
import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image

from ...common.wrapping import Function, is_replaced, run_with
from ...report.messages import say_once
from ...sources.arrays import is_array
from ...sources.images.files import FileImage, Loader, open_image
from ...sources.locations import is_locatable
from .. import compat
from ..call import ASIDE, Call, Keywords, Medium, SubProcessor, call_on, current, is_aside
from ..fused import conformance
from ..fused.planning import plan_job
from ..fused.settings import Settings, key_of, resolve
from ..options import leaves
from ..overrides import InvalidInput, state_of
from .frames import Reading, read_frame, to_upstream_input
from .messages import listed

if TYPE_CHECKING:
    from transformers import BatchFeature

_REMEMBERED_SETTINGS = 64


class NoImages(ValueError, IndexError):
    """Upstream raises the second."""


def opened(processor: SubProcessor, source: Any) -> Any:
    """In the same nesting, with files measured and not yet decoded."""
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


def fetch_images(upstream: Function, processor: SubProcessor, /, image_url_or_urls: Any) -> Any:
    """For other people's code, which expects upstream's own type: a tensor, or an image."""
    source = image_url_or_urls
    state = state_of(type(processor)) if is_locatable(source) and not is_aside() else None
    if not state or (isinstance(source, str) and state.has_own_loader):
        return upstream(processor, source)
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


def _gather(call: Call, images: Any) -> list[Any]:
    if is_replaced(fetch := call.processor.fetch_images):
        images = fetch(images)
    images = opened(call.processor, images)
    if not flatten(images):
        if not len(images):
            raise NoImages("images is empty; pass at least one, or images=None to the processor")
        return []  # a list for each sample, and all of them empty
    return images if isinstance(images, list) else [images]


def _finish(call: Call, settings: Settings) -> "BatchFeature":
    call.settings = settings
    images = flatten(call.inputs)
    reading = Reading.of(call, sum([isinstance(image, FileImage) for image in images]))
    clips = [[read_frame(f"image {i}", image, reading)] for i, image in enumerate(images)]
    return call.finish(plan_job(call, settings, clips))


def _resolve(call: Call, arguments: Keywords) -> Settings:
    """Settings that may be cached get their own copy of the processor's `size` and the like."""
    return resolve(call, copy.deepcopy(arguments) if key_of(call) else arguments)


def fuse(
    upstream: Function, processor: SubProcessor, /, *args: Any, **arguments: Any
) -> "BatchFeature":
    """In the place of `_preprocess_image_like_inputs`, which is given resolved settings."""
    call = call_on(processor)
    if call is None or call.declined:
        return upstream(processor, *args, **arguments)
    call.resolved()
    return _finish(call, _resolve(call, arguments))


def _attempt(call: Call) -> "BatchFeature":
    """Resolving weighs on a small image, so it is redone only when something has changed."""
    key, remembered = key_of(call), call.state.settings
    if settings := remembered.get(key):
        return _finish(call, settings)
    try:
        if compat.goes_image_by_image(call.state.upstream):
            arguments = compat.arguments_for_one(call.processor, call.kwargs)
            return _finish(call, _resolve(call, arguments))
        return call.resolve()
    finally:  # a call that is declined for its pictures has resolved them too
        if key and call.settings:
            if len(remembered) >= _REMEMBERED_SETTINGS:
                remembered.clear()
            remembered[key] = call.settings


def _to_upstream_input(call: Call, value: Any) -> Any:
    if isinstance(value, list):
        return [_to_upstream_input(call, item) for item in value]
    return to_upstream_input("an image", value, call.options, bool(call.setting("do_convert_rgb")))


def _for_upstream(call: Call, images: list[Any], _: ExitStack) -> tuple[list[Any], Keywords]:
    is_even = len({isinstance(item, list) for item in images}) == 1
    return _to_upstream_input(call, images if is_even else flatten(images)), call.kwargs


IMAGES = Medium(_gather, _attempt, _for_upstream, conformance.check)


def preprocess(
    upstream: Function, processor: SubProcessor, /, images: Any, *args: Any, **kwargs: Any
) -> "BatchFeature":
    from ..dispatch import enter

    return enter(IMAGES, upstream, processor, images, args, kwargs)


STEPS: dict[str, Function] = {
    "preprocess": preprocess,
    "fetch_images": fetch_images,
    "_preprocess_image_like_inputs": fuse,
}


@cache
def loader_for(upstream: type) -> Loader:
    def decode(content: bytes) -> object:
        fetch, text = compat.bare(upstream).fetch_images, base64.b64encode(content).decode()
        return run_with(current, ASIDE, lambda: fetch(text))

    return Loader("transformers", compat.download, decode)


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
