"""The image processors' side of a call."""

import pickle
from contextlib import ExitStack
from typing import Any

import torch
from PIL import Image

from ..sources.arrays import is_array
from ..sources.images.files import FileImage, open_image
from ..sources.locations import is_locatable
from . import compat
from .base import FastPatchMixin
from .fusing.job import Job, plan_job
from .fusing.settings import Settings, resolve
from .guards.overrides import ClassState, state_of
from .inputs.frames import Reading, digestible, read_frame
from .inputs.loader import loader_for
from .options import Options

_recent_settings: dict[object, Settings] = {}
_DEPRECATED = frozenset(("min_pixels", "max_pixels"))


def _flatten(images: Any) -> list[Any]:
    if isinstance(images, (list, tuple)):
        return [image for item in images for image in _flatten(item)]
    return list(images) if is_array(images) and images.ndim == 4 else [images]


def _settings(processor: Any, state: ClassState, kwargs: dict[str, Any]) -> Settings:
    """Resolving weighs on a small image, so it is redone only when its inputs change."""
    try:
        inputs = pickle.dumps((vars(processor), kwargs)) if state.repeats_itself else None
    except (AttributeError, TypeError, pickle.PicklingError):
        inputs = None
    if inputs is None:
        return resolve(processor, state, kwargs)
    # A default device is a mode of torch, and asking whether there is one is far quicker.
    device = torch.overrides.has_torch_function((None,)) and torch.empty(0).device
    key = state, torch.get_default_dtype(), device, inputs
    if (settings := _recent_settings.get(key)) is None:
        if len(_recent_settings) >= 64:
            _recent_settings.clear()
        settings = _recent_settings[key] = resolve(processor, state, kwargs)
    elif kwargs and not (
        _DEPRECATED.isdisjoint(kwargs)
        and kwargs.keys() <= compat.declared_keywords(processor).keys()
    ):
        state.twins.listen(processor, kwargs)  # upstream warns of these at every call
    return settings


class ImageMixin(FastPatchMixin):
    _values_key = "pixel_values"

    def fetch_images(self, image_url_or_urls: Any) -> Any:
        source = image_url_or_urls
        if isinstance(source, (list, tuple)):
            return [self.fetch_images(item) for item in source]
        if isinstance(source, Image.Image):
            return source
        if is_array(source):
            return source[None] if source.ndim == 2 else source
        if not is_locatable(source) or (
            isinstance(source, str) and state_of(type(self)).has_own_loader
        ):
            return self._upstream.fetch_images(self, source)
        return open_image(source, loader_for(self._upstream))

    def preprocess(self, images: Any, *args: Any, **kwargs: Any) -> Any:
        # Positional settings and `videos` belong to older versions.
        if args or kwargs.get("videos") is not None or torch.compiler.is_compiling():
            return self._pass_through(images, args, kwargs)
        return self._run(images, kwargs)

    def _gather(self, inputs: Any, kwargs: dict[str, Any]) -> list[Any]:
        images = _flatten(self.fetch_images(inputs))
        if not images and not len(inputs):  # a list for each sample, all of them empty, is accepted
            raise ValueError("images is empty; pass at least one, or images=None to the processor")
        return images

    def _job(
        self, state: ClassState, inputs: list[Any], options: Options, kwargs: dict[str, Any]
    ) -> Job:
        settings = _settings(self, state, kwargs)
        files = sum([isinstance(image, FileImage) for image in inputs])
        reading = Reading.of(settings, options, files)
        clips = [[read_frame(f"image {i}", image, reading)] for i, image in enumerate(inputs)]
        return plan_job(self, settings, clips, options)

    def _for_upstream(
        self, inputs: list[Any], options: Options, kwargs: dict[str, Any], scope: ExitStack
    ) -> tuple[list[Any], dict[str, Any]]:
        images = [digestible(f"image {i}", image, options) for i, image in enumerate(inputs)]
        return images, kwargs
