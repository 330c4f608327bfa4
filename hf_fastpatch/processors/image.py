"""The image processors."""

import os
import pickle
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers.feature_extraction_utils import BatchFeature

from ..pictures import Size
from ..sources.files import FileImage
from . import compat
from .base import FastPatchMixin
from .inputs import digestible, is_array, is_url, read_frame
from .planning import Call, Options, plan_call
from .settings import Settings, settings_from

# Upstream resolves a call's arguments on this stand-in, and a hook then hands them back.
_STAND_IN = np.zeros((3, 2, 2), np.uint8)
_recent_settings: dict[object, Settings] = {}


class _Resolved(Exception):
    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments


def _flatten(images: Any) -> list[Any]:
    if isinstance(images, list | tuple):
        return [image for item in images for image in _flatten(item)]
    return list(images) if is_array(images) and images.ndim == 4 else [images]


class _ImageMixin(FastPatchMixin):
    _values_key = "pixel_values"
    _grid_key = "image_grid_thw"
    _type_key = "image_processor_type"

    def fetch_images(self, image_url_or_urls: Any) -> Any:
        """Like upstream's, but files and base64 become Pillow images that decode on demand."""
        source = image_url_or_urls
        if isinstance(source, list | tuple):
            return [self.fetch_images(item) for item in source]
        if isinstance(source, str | os.PathLike) and not is_url(source):
            return FileImage(source, compat.to_rgb)
        if is_array(source):
            return source[None] if source.ndim == 2 else source
        if isinstance(source, Image.Image):
            return source
        return self._upstream.fetch_images(self, source)

    def preprocess(self, images: Any, *args: Any, **kwargs: Any) -> BatchFeature:
        """Upstream's `preprocess`, with the options `output_dtype`, `out` and `cpu_exact`."""
        # Positional settings and `videos` belong to older versions; a compiler needs torch calls.
        if args or kwargs.get("videos") is not None or torch.compiler.is_compiling():
            return self._upstream.preprocess(self, images, *args, **kwargs)
        return self._run(images, kwargs)

    def _preprocess_image_like_inputs(self, images: Any, *args: Any, **kwargs: Any) -> Any:
        if images is _STAND_IN:
            raise _Resolved(kwargs)
        return self._upstream._preprocess_image_like_inputs(self, images, *args, **kwargs)

    def _gather(self, inputs: Any) -> list[Any]:
        images = _flatten(self.fetch_images(inputs))
        if not images:
            raise ValueError("images is empty; pass at least one, or images=None to the processor")
        return images

    def _resolve(self, kwargs: dict[str, Any]) -> Settings:
        try:
            self._upstream.preprocess(self, _STAND_IN, **kwargs)
        except _Resolved as resolved:
            arguments = {"return_tensors": kwargs.get("return_tensors"), **resolved.arguments}
            return settings_from(arguments, pillow=self._returns_numpy)
        raise RuntimeError("this version of transformers does not fit hf_fastpatch; upgrade it")

    def _settings(self, kwargs: dict[str, Any]) -> Settings:
        """Resolving weighs on a small image, so it is redone only when its inputs change."""
        if not self._is_ours():  # a user's subclass may resolve differently each time
            return self._resolve(kwargs)
        try:
            inputs = pickle.dumps((vars(self), kwargs))
        except (AttributeError, TypeError, pickle.PicklingError):
            return self._resolve(kwargs)
        key = type(self), torch.get_default_dtype(), inputs
        if (settings := _recent_settings.get(key)) is None:
            if len(_recent_settings) >= 64:
                _recent_settings.clear()
            settings = _recent_settings[key] = self._resolve(kwargs)
        return settings

    def _plan(self, inputs: list[Any], options: Options, kwargs: dict[str, Any]) -> Call:
        settings = self._settings(kwargs)
        clips = [
            [read_frame(f"image {i}", item, settings.reading)] for i, item in enumerate(inputs)
        ]

        def rule(frames: int, height: int, width: int) -> Size:
            assert settings.budget
            return compat.smart_resize(height, width, settings.layout.block, *settings.budget)

        return plan_call(clips, settings, options, rule)

    def _for_upstream(
        self, inputs: list[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        return [digestible(image) for image in inputs], kwargs


class FastPatchImageProcessor(_ImageMixin, compat.ImageProcessor):
    """Upstream's torchvision-based Qwen-VL image processor, bit for bit, in one fused pass."""

    _upstream = compat.ImageProcessor
    valid_kwargs = compat.with_options(_upstream)


class FastPatchImageProcessorPil(_ImageMixin, compat.ImageProcessorPil):
    """Upstream's Pillow-based Qwen-VL image processor, bit for bit, in one fused pass."""

    _upstream = compat.ImageProcessorPil
    _returns_numpy = True
    valid_kwargs = compat.with_options(_upstream)

    def _preprocess(self, images: Any, *args: Any, **kwargs: Any) -> Any:
        # Before 5.4 this is the first method to see the resolved settings.
        if images is _STAND_IN:
            raise _Resolved(kwargs)
        return self._upstream._preprocess(self, images, *args, **kwargs)
