"""What differs between versions of transformers."""

import sys
from importlib import import_module
from inspect import signature
from types import ModuleType
from typing import Any, TypedDict

import numpy as np
import torch
import transformers
from PIL import Image

from ..common.wrapping import copy_of, new_without_init, unpatched
from ..plan.pictures import Array, Size
from ..report.messages import why_transformers_is_too_old
from ..sources import downloads
from .families import QWEN_IMAGES, Family, family_of

VERSION = tuple(int(part) for part in transformers.__version__.split(".")[:2])
if refusal := why_transformers_is_too_old():
    raise ImportError(refusal)

from transformers import ProcessorMixin as ProcessorMixin
from transformers import image_transforms, image_utils

# 5.4 gave the plain class names to the torchvision back end. Old names still resolve, but warn.
_SUFFIXES = {"torch": "", "pillow": "Pil"} if VERSION >= (5, 4) else {"torch": "Fast", "pillow": ""}


def class_of(family: Family, library: str = "torch") -> Any:
    """Upstream's class, or None if this version has none that we can serve."""
    # Before 5.4, each Pillow-based class is written in a way of its own.
    if library == "pillow" and (
        family.is_video or not (_SUFFIXES[library] or family is QWEN_IMAGES)
    ):
        return None
    if (library == "pillow" and not family.has_pillow_twin) or family.since > VERSION:
        return None
    try:
        package = import_module(f"transformers.models.{family.model}")
    except ImportError:
        return None
    name = family.name + ("" if family.is_video else _SUFFIXES[library])
    cls = getattr(package, name) if name in dir(package) else None
    return cls if cls and family_of(cls) == family else None


def row_of(cls: type) -> tuple[Family, str] | None:
    """The family and the library of one of upstream's classes that we serve; not of a subclass."""
    if (family := family_of(cls)) is None:
        return None
    row = family, "pillow" if uses_pillow(cls) else "torch"
    return row if class_of(*row) is cls else None


def backend_of(upstream: type) -> Any:
    """The class whose `resize` is the plain one. A model's class may wrap that in its size rule."""
    owners = (base for base in reversed(upstream.__mro__) if "resize" in vars(base))
    return next(owners, upstream.__mro__[1])


def uses_pillow(upstream: type) -> bool:
    name = upstream.__name__
    is_torchs = not name.endswith("Pil") if _SUFFIXES["pillow"] else name.endswith("Fast")
    return not is_torchs and not name.endswith("VideoProcessor")


def goes_image_by_image(upstream: type) -> bool:
    """Before 5.4, the Pillow-based `_preprocess` takes one image and gives patches and a grid."""
    return not _SUFFIXES["pillow"] and uses_pillow(upstream)


def arguments_for_one(processor: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Such a class has no method for a batch, so a copy of it is asked about one image."""
    arguments = {"return_tensors": kwargs.get("return_tensors")}
    twin = copy_of(processor, _preprocess=lambda _, **given: arguments.update(given) or ([], ()))
    unpatched(class_of(QWEN_IMAGES, "pillow").preprocess)(twin, np.zeros((2, 2, 3)), **kwargs)
    return arguments


def preprocess_one(processor: Any, image: Array, arguments: dict[str, Any]) -> Any:
    layouts = dict.fromkeys(("input_data_format", "data_format"), "channels_first")
    arguments = {k: v for k, v in (arguments | layouts).items() if k != "return_tensors"}
    patches, grid = processor._preprocess(image, **arguments)
    result = sys.modules[class_of(QWEN_IMAGES, "pillow").__module__].BatchFeature
    return result({"pixel_values": patches, "image_grid_thw": np.array([grid])})


def declared_keywords(cls: Any) -> dict[str, Any]:
    return getattr(getattr(cls, "valid_kwargs", None), "__annotations__", {})


def declaring(upstream: Any, options: tuple[str, ...]) -> dict[str, Any]:
    """The class attribute by which, from 5.0, a full processor passes our options on to a part."""
    if not (declared := declared_keywords(upstream)):
        return {}
    fields, name = {**declared, **dict.fromkeys(options, Any)}, upstream.valid_kwargs.__name__
    return {"valid_kwargs": TypedDict(name, fields, total=False)}  # type: ignore[operator]


def forget_options(processor: Any, options: tuple[str, ...]) -> None:
    """Take back what upstream's constructor has made of that declaration."""
    attributes = vars(processor)
    for option in options:
        if attributes.get(option) is None:
            attributes.pop(option, None)
    for name in attributes.keys() & {"_valid_kwargs_names", "model_valid_processing_keys"}:
        attributes[name] = [keyword for keyword in attributes[name] if keyword not in options]


class _Absent(dict[str, Any]):
    def __missing__(self, key: str) -> None:
        return None


def no_result() -> Any:
    """For a batch in which no sample has a picture. A full processor may look up its grid."""
    result = transformers.BatchFeature()
    result.data = _Absent()
    return result


def resample_in(arguments: dict[str, Any]) -> Any:
    """Before 5.4 the torchvision classes resolve `resample` to `interpolation`."""
    return arguments["interpolation"] if "interpolation" in arguments else arguments["resample"]


def resize_tensor(instance: Any, pixels: torch.Tensor, size: Size, resample: Any) -> torch.Tensor:
    target = image_utils.SizeDict(height=size[0], width=size[1])
    return backend_of(type(instance)).resize(instance, pixels, target, resample)


def to_rgb(upstream: type, picture: Image.Image | Array, layout: str | None = None) -> Array:
    """A Pillow image or a channels-first array, as upstream converts it to channels-first RGB."""
    if goes_image_by_image(upstream):
        converted = image_transforms.convert_to_rgb(picture)
        is_image = isinstance(converted, Image.Image)
        if layout == "channels_first":
            return np.asarray(converted)
        return np.asarray(converted).transpose(2, 0, 1) if is_image else converted
    instance = new_without_init(upstream)
    process = getattr(instance, "process_image", None) or instance._process_image
    layout = layout if isinstance(picture, Image.Image) else "channels_first"
    return process(picture, do_convert_rgb=True, input_data_format=layout)


def download(url: str, largest: int = downloads.LARGEST_IMAGE) -> bytes:
    """With the HTTP client that upstream's loader uses."""
    modules = (value for value in vars(image_utils).values() if isinstance(value, ModuleType))
    client = next((m for m in modules if m.__name__.startswith(("httpx", "requests"))), None)
    return downloads.download(client or import_module("httpx"), url, largest)


def merged_keywords(processor: Any, kwargs: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """What a full processor's call gives to each part, with the processor's own defaults."""
    owner = next(
        cls for cls in type(processor).__mro__ if cls.__module__.startswith("transformers.")
    )
    declaration = vars(sys.modules[owner.__module__]).get(f"{owner.__name__}Kwargs") or getattr(
        processor, "valid_processor_kwargs", transformers.processing_utils.ProcessingKwargs
    )
    from_tokenizer = getattr(getattr(processor, "tokenizer", None), "init_kwargs", {})
    return processor._merge_kwargs(declaration, tokenizer_init_kwargs=from_tokenizer, **kwargs)


_NESTS_KEYWORDS = "processor_kwargs" in signature(ProcessorMixin.apply_chat_template).parameters


def keywords_of_the_call(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Of `apply_chat_template`'s keywords, the dict that it hands to the processor's call."""
    if not _NESTS_KEYWORDS:
        return kwargs
    kwargs["processor_kwargs"] = kwargs.get("processor_kwargs") or {}
    return kwargs["processor_kwargs"]
