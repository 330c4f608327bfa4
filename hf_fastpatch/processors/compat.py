"""Every private hook into transformers' processors, and what differs between their versions.

Three tricks get answers out of upstream's own code, so that we need not restate its rules:

- A *listener* is a copy of the processor whose private steps only note their arguments. Running
  upstream's `preprocess` on it gives a call's settings, resolved and validated.
- A *dry run* is upstream's `_preprocess` on a picture with no channels, and so with no values. It
  costs next to nothing, and gives the sizes, the output's shape and every other output.
- A *bare instance*, which has no settings, runs a single step such as normalising.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib import import_module
from types import FunctionType
from typing import Any, TypedDict

import numpy as np
import torch
import transformers
from PIL import Image

from ..plan.pictures import Array, Size
from ..rebinding import Overlay, rebound
from ..report.once import first_use
from ..sources import downloads
from .families import QWEN_IMAGES, Family

if tuple(int(part) for part in transformers.__version__.split(".")[:2]) < (4, 57):
    raise ImportError(
        f"hf_fastpatch needs transformers 4.57 or later, and {transformers.__version__} is "
        'installed. Run: pip install "transformers>=4.57"'
    )

from transformers import image_transforms, image_utils
from transformers.processing_utils import ProcessorMixin

# 5.4 gave the plain class names to the torchvision back end. Old names still resolve, but warn.
try:
    TorchBackend: Any = import_module("transformers.image_processing_backends").TorchvisionBackend
    _SUFFIXES = {"torch": "", "pillow": "Pil"}
except ImportError:
    TorchBackend = import_module("transformers.image_processing_utils_fast").BaseImageProcessorFast
    _SUFFIXES = {"torch": "Fast", "pillow": ""}


def class_of(family: Family, library: str = "torch") -> Any:
    """Upstream's class, or None if this version has none that we can serve."""
    # Before 5.4, each Pillow-based class is written in a way of its own.
    if library == "pillow" and (
        family.is_video or not (_SUFFIXES[library] or family is QWEN_IMAGES)
    ):
        return None
    try:
        package = import_module(f"transformers.models.{family.model}")
    except ImportError:
        return None
    return getattr(package, family.name + ("" if family.is_video else _SUFFIXES[library]), None)


def uses_pillow(upstream: type) -> bool:
    return not issubclass(upstream, TorchBackend)


def _goes_image_by_image(upstream: type) -> bool:
    """Before 5.4, the Pillow-based `_preprocess` takes one image and gives patches and a grid."""
    return uses_pillow(upstream) and not _SUFFIXES["pillow"]


def bare(cls: type, **attributes: Any) -> Any:
    instance: Any = object.__new__(cls)
    vars(instance).update(attributes)
    return instance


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


@dataclass(slots=True)
class Heard:
    """What upstream's `preprocess` hands to its private steps."""

    arguments: dict[str, Any] = field(default_factory=dict)  # of `_preprocess`
    preparation: dict[str, Any] = field(default_factory=dict)  # of the steps before it
    additions: Any = None  # what `preprocess` adds to the result; METADATA stands for the metadata


METADATA: list[Any] = []


class _Listener:
    heard: Heard

    def _decode_and_sample_videos(self, videos: Any, **kwargs: Any) -> Any:
        self.heard.preparation.update(kwargs)
        return videos, METADATA

    def _prepare_input_videos(self, videos: Any, **kwargs: Any) -> Any:
        self.heard.preparation.update(kwargs)
        return videos

    def _prepare_image_like_inputs(self, images: Any, **kwargs: Any) -> Any:
        self.heard.preparation.update(kwargs)
        return images

    def _preprocess(self, images: Any = None, videos: Any = None, **kwargs: Any) -> Any:
        self.heard.arguments = kwargs
        return ([], ()) if _goes_image_by_image(type(self)) else {}


@dataclass(slots=True)
class DryRun:
    resized: Size
    canvas: Size | None = None
    resample: Any = None  # None if nothing was resized
    result: Any = None  # upstream's BatchFeature, whose values have a dimension of 0


_dry_run: ContextVar[DryRun] = ContextVar("dry_run")


def _note_resize(image: Any, size: Any, resample: Any = None, **kwargs: Any) -> Any:
    run = _dry_run.get()
    resized = (size.height, size.width) if hasattr(size, "height") else size
    run.resized, run.resample = (
        (int(resized[0]), int(resized[1])),
        kwargs.get("interpolation", resample),
    )
    shape = (*image.shape[:-2], *run.resized)
    return image.new_empty(shape) if isinstance(image, torch.Tensor) else np.empty(shape, np.uint8)


def _resize_method(self: Any, image: Any, size: Any, *args: Any, **kwargs: Any) -> Any:
    return _note_resize(image, size, *args, **kwargs)


def _note_canvas(self: Any, *args: Any, **kwargs: Any) -> Any:
    image: Any = args[0] if args else kwargs.get("image", kwargs.get("images"))
    _dry_run.get().canvas = image.shape[-2], image.shape[-1]
    return image


class _PaddingWithoutValues(torch.overrides.TorchFunctionMode):
    """Older releases of torch refuse to pad a tensor that has a dimension of 0."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.nn.functional.pad or args[0].numel():
            return func(*args, **(kwargs or {}))
        shape = list(args[0].shape)
        for index, amount in enumerate(args[1]):
            shape[-1 - index // 2] += amount
        return args[0].new_empty(shape)


try:
    torch.nn.functional.pad(torch.empty((1, 0), device="cpu"), (0, 0, 0, 1))
    _padding: Callable[[], Any] = nullcontext
except RuntimeError:
    _padding = _PaddingWithoutValues


def _dry_runner(cls: type, upstream: type) -> type:
    # Classes resize through their base class's method, or through a name in their module.
    base = type("DryBase", (upstream.__mro__[1],), {"resize": _resize_method})
    module = vars(sys.modules[upstream.__module__])
    stand_ins: dict[str, Any] = {"resize": _note_resize, "TorchvisionBackend": base}
    for name in module.keys() & {"tvF", "F"}:
        stand_ins[name] = Overlay(module[name], resize=_note_resize)
    methods = {
        name: rebound(method, **stand_ins)
        for name, method in vars(upstream).items()
        if isinstance(method, FunctionType) and stand_ins.keys() & method.__code__.co_names
    }
    scaling = dict.fromkeys(("rescale", "normalize", "rescale_and_normalize"), _note_canvas)
    return type(cls.__name__, (cls, base), {**methods, **scaling})


class Twins:
    """The listener and the dry runner of one of our classes, or of a subclass of it."""

    def __init__(self, cls: type, upstream: Any) -> None:
        self._upstream = upstream
        self._listener = type(cls.__name__, (_Listener, cls), {})
        self._dry_runner = _dry_runner(cls, upstream)

    def listen(self, processor: Any, kwargs: dict[str, Any]) -> Heard:
        listener = bare(self._listener, **vars(processor), heard=(heard := Heard()))
        pixels = [np.zeros((3, 2, 2), np.uint8)]
        with first_use:  # its validation imports a module at every call
            heard.additions = self._upstream.preprocess(listener, pixels, **kwargs)
        if _goes_image_by_image(self._upstream):
            heard.preparation["return_tensors"] = kwargs.get("return_tensors")
        return heard

    def dry_run(
        self,
        processor: Any,
        arguments: dict[str, Any],
        shape: tuple[int, ...],
        device: torch.device,
    ) -> DryRun:
        """`shape` is (0, height, width); for a video, the number of frames comes first."""
        runner = bare(self._dry_runner, **vars(processor))
        # Rescaling is on because that step is where the canvas is seen.
        arguments = {**arguments, "do_rescale": True, "do_convert_rgb": False}
        token = _dry_run.set(run := DryRun((shape[-2], shape[-1])))
        try:
            if _goes_image_by_image(self._upstream):
                arguments |= {
                    "input_data_format": "channels_first",
                    "data_format": "channels_first",
                }
                patches, grid = runner._preprocess(np.empty(shape, np.uint8), **arguments)
                result = sys.modules[self._upstream.__module__].BatchFeature
                run.result = result({"pixel_values": patches, "image_grid_thw": np.array([grid])})
                return run
            empty = torch.empty(shape, dtype=torch.uint8, device=device)
            pictures = [empty.numpy() if uses_pillow(self._upstream) else empty]
            with _padding():
                run.result = runner._preprocess(pictures, **{**arguments, "return_tensors": None})
            return run
        finally:
            _dry_run.reset(token)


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
    """The back end's plain resize. A model's class may wrap that in its size rule."""
    target = image_utils.SizeDict(height=size[0], width=size[1])
    return TorchBackend.resize(instance, pixels, target, resample)


def to_rgb(upstream: type, picture: Image.Image | Array) -> Array:
    """A Pillow image or a channels-first array, as upstream converts it to channels-first RGB."""
    if _goes_image_by_image(upstream):
        converted = image_transforms.convert_to_rgb(picture)
        is_image = isinstance(converted, Image.Image)
        return np.asarray(converted).transpose(2, 0, 1) if is_image else converted
    instance = bare(upstream)
    process = getattr(instance, "process_image", None) or instance._process_image
    layout = None if isinstance(picture, Image.Image) else "channels_first"
    return process(picture, do_convert_rgb=True, input_data_format=layout)


def download(url: str, largest: int = downloads.LARGEST_IMAGE) -> bytes:
    client = getattr(image_utils, "httpx", None) or image_utils.requests
    return downloads.download(client, url, largest)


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


def full_processor_steps(
    cls: Any, merge_keywords: Callable[..., Any], prepare_inputs: Callable[..., Any]
) -> dict[str, Callable[..., Any]]:
    """Which of a full processor's private steps need one of these two wrappers."""
    steps = {}
    # Before 5.0 a full processor drops keywords that only its parts declare.
    if "preprocessor_valid_kwargs" not in ProcessorMixin._merge_kwargs.__code__.co_varnames:
        steps["_merge_kwargs"] = merge_keywords
    # From 5.12 it batches the videos itself, stacking their frames, only to count them.
    if hasattr(cls, "prepare_inputs_layout") and cls.__module__.startswith("transformers."):
        steps["prepare_inputs_layout"] = prepare_inputs
    return steps


def registered_in(mapping: Any) -> dict[type, Any]:
    """What an Auto class's `register` has added to its mapping. It has no public undo."""
    return mapping._extra_content
