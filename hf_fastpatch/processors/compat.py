"""Every difference between the supported versions of transformers."""

import inspect
from functools import cache
from importlib import import_module
from typing import Any, TypedDict

import numpy as np
import transformers
from PIL import Image

from ..pictures import Array

if tuple(int(part) for part in transformers.__version__.split(".")[:2]) < (4, 57):
    raise ImportError(
        f"hf_fastpatch needs transformers 4.57 or later, and {transformers.__version__} is "
        'installed. Run: pip install "transformers>=4.57"'
    )

from transformers.image_transforms import convert_to_rgb as _convert_to_rgb
from transformers.image_utils import SizeDict as SizeDict
from transformers.processing_utils import ProcessorMixin as ProcessorMixin
from transformers.video_processing_utils import BaseVideoProcessor as BaseVideoProcessor


def _module(name: str) -> Any:
    return import_module(f"transformers.{name}")


# 5.4 gave the plain name to the torchvision class. The old names still resolve, but they warn.
_images = _module("models.qwen2_vl.image_processing_qwen2_vl")
if hasattr(_images, "TorchvisionBackend"):
    ImageProcessor: Any = _images.Qwen2VLImageProcessor
    _pil_images = _module("models.qwen2_vl.image_processing_pil_qwen2_vl")
    ImageProcessorPil: Any = _pil_images.Qwen2VLImageProcessorPil
    TorchBackend: Any = _images.TorchvisionBackend
else:
    _fast_images = _module("models.qwen2_vl.image_processing_qwen2_vl_fast")
    ImageProcessor, ImageProcessorPil = (
        _fast_images.Qwen2VLImageProcessorFast,
        _images.Qwen2VLImageProcessor,
    )
    TorchBackend = _fast_images.BaseImageProcessorFast

Qwen2Video: Any = _module("models.qwen2_vl.video_processing_qwen2_vl").Qwen2VLVideoProcessor
Qwen3Video: Any = _module("models.qwen3_vl.video_processing_qwen3_vl").Qwen3VLVideoProcessor

# From 5.0 a full processor passes on any keyword that one of its parts declares.
PROCESSOR_ROUTES_PART_OPTIONS = "preprocessor_valid_kwargs" in (
    ProcessorMixin._merge_kwargs.__code__.co_varnames
)
_RETURN_NUMPY = "return_numpy" in inspect.signature(_convert_to_rgb).parameters


def smart_resize(height: int, width: int, factor: int, fewest: int, most: int) -> tuple[int, int]:
    """Looked up at each call, because some training code patches upstream's."""
    return _images.smart_resize(height, width, factor=factor, min_pixels=fewest, max_pixels=most)


def with_options(upstream: Any) -> Any:
    """Upstream's keyword declaration, plus the options that a full processor should pass on."""
    declared = getattr(getattr(upstream, "valid_kwargs", None), "__annotations__", {})
    fields = {**declared, "output_dtype": Any, "cpu_exact": Any}
    return TypedDict("FastPatchKwargs", fields, total=False)  # type: ignore[operator]


def resample_in(settings: dict[str, Any]) -> Any:
    """Before 5.4 the torchvision classes resolve `resample` to `interpolation`."""
    return settings["interpolation"] if "interpolation" in settings else settings["resample"]


def to_rgb(image: Image.Image) -> Image.Image:
    """Upstream's colour policy for Pillow images: from 5.21, transparency goes on white."""
    if not (image.has_transparency_data or "A" in image.getbands()):
        return image if image.mode == "RGB" else image.convert("RGB")
    if _RETURN_NUMPY:
        return Image.fromarray(_convert_to_rgb(image, return_numpy=True))
    return _convert_to_rgb(image)


@cache
def converts_rgba_arrays() -> bool:
    """True from 5.21."""
    try:
        return upstream_rgba_to_rgb(ImageProcessor, np.zeros((4, 2, 2), np.uint8)).shape[0] == 3
    except (AttributeError, TypeError, ValueError):
        return False


def upstream_rgba_to_rgb(upstream: Any, pixels: Array) -> Array:
    contiguous = np.array(pixels) if isinstance(pixels, np.ndarray) else pixels
    return object.__new__(upstream).process_image(
        contiguous, do_convert_rgb=True, input_data_format="channels_first"
    )


@cache
def pil_output_is_always_float() -> bool:
    """Later versions of the Pillow-based processor cast even unscaled pixels to float32."""
    unscaled = {"do_resize": False, "do_rescale": False, "do_normalize": False}
    result = ImageProcessorPil()(Image.new("RGB", (28, 28)), **unscaled)
    return bool(result["pixel_values"].dtype == np.float32)


@cache
def saved_type_name(upstream: Any, key: str) -> str:
    """The Pillow-based class of 5.x saves itself under the torchvision class's name."""
    return str(upstream().to_dict()[key])
