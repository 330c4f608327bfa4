"""Qwen-VL processors with upstream's exact output, from hf_fastpatch.

With the hf_fastpatch package installed, these are its processors. Without it they run the portable
engine beside this file, and wherever that does not fit, upstream's own code.
"""

import sys
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers.feature_extraction_utils import BatchFeature
from transformers.models import qwen2_vl, qwen3_vl

from .portable import as_tensor, write_patches  # type: ignore[import-not-found]

_OPTIONS = ("output_dtype", "cpu_exact", "input_divisor")
_OUTPUT_DTYPES = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16")}
_NOT_STEPS = ("__", "from_", "to_", "save_", "push_", "register_")


def _is_foreign(value: Any) -> bool:
    """Whether it is code from neither transformers nor here. `functools.wraps` cannot hide it."""
    if isinstance(value, type) or not (callable(value) or hasattr(value, "__get__")):
        return False
    function = getattr(value, "__func__", None) or getattr(value, "fget", value)
    if hasattr(function, "cache_info"):
        function = function.__wrapped__
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home != __name__ and not home.startswith("transformers.")


def _has_replaced_step(processor: Any) -> bool:
    """On the instance, in a subclass, or on any of the classes themselves."""
    return any(
        not name.startswith(_NOT_STEPS) and _is_foreign(value)
        for owner in (processor, *type(processor).__mro__[:-1])
        for name, value in vars(owner).items()
    )


class _Portable:
    output_dtype: Any = None
    cpu_exact: Any = None
    input_divisor: Any = None

    _stock: Any
    _keys: tuple[str, str, str]  # of the values, the grids and the saved type

    def to_dict(self) -> dict[str, Any]:
        saved = {k: v for k, v in self._stock.to_dict(self).items() if k not in _OPTIONS}
        return {**saved, self._keys[2]: self._stock.__name__}

    def preprocess(self, *args: Any, **kwargs: Any) -> Any:
        wanted, *others = (kwargs.pop(name, None) or getattr(self, name) for name in _OPTIONS)
        if any(others):
            raise ValueError("cpu_exact and input_divisor need the hf_fastpatch package")
        dtype = _OUTPUT_DTYPES.get(str(wanted).removeprefix("torch."))
        if wanted and not dtype:
            raise ValueError(f"output_dtype must be one of {[*_OUTPUT_DTYPES]}, not {wanted!r}")
        result = self._stock.preprocess(self, *args, **kwargs)
        if dtype and (values := result.get(self._keys[0])) is not None:
            is_tensor = isinstance(values, torch.Tensor)
            if dtype == torch.bfloat16 and not is_tensor:
                raise ValueError('NumPy has no bfloat16; pass return_tensors="pt"')
            cast = torch.as_tensor(values).to(dtype)
            result[self._keys[0]] = cast if is_tensor else cast.numpy()
        return result

    def _fuse(self, clips: list[Any], grids: list[Any], settings: dict[str, Any]) -> Any:
        from transformers.image_utils import SizeDict

        patch, merge, temporal = (
            settings[name] for name in ("patch_size", "merge_size", "temporal_patch_size")
        )
        resample = settings.get("interpolation", settings.get("resample"))
        # Later versions wrap the backend's plain resize in one that applies the size rule.
        resize = self._stock.__base__.resize
        scaling = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")

        def normalize(pixels: torch.Tensor) -> torch.Tensor:
            return self._stock.rescale_and_normalize(self, pixels, *map(settings.get, scaling))

        tensors = [frame for clip in clips for frame in clip if isinstance(frame, torch.Tensor)]
        if any(len(frame) != 3 or frame.requires_grad for frame in tensors):
            raise NotImplementedError
        cpu = torch.device("cpu")
        ((dtype, device),) = {
            (frame.dtype, frame.device) if isinstance(frame, torch.Tensor) else (torch.uint8, cpu)
            for clip in clips
            for frame in clip
        }
        dtype = normalize(torch.zeros((3, 1, 1), dtype=dtype, device=device)).dtype
        rows = [h * w for t, h, w in grids for _ in range(t)]
        shape = sum(rows), 3 * temporal * patch**2 * dtype.itemsize
        if device == cpu:  # NumPy asks for huge pages, which are far quicker to fill
            out = torch.from_numpy(np.empty(shape, np.uint8)).view(dtype)
        else:
            out = torch.empty(shape, dtype=torch.uint8, device=device).view(dtype)
        slabs = iter(out.split(rows))
        for clip, (_, height, width) in zip(clips, grids, strict=True):
            size = SizeDict(height=height * patch, width=width * patch)
            for first in range(0, len(clip), temporal):
                frames = [as_tensor(frame, device) for frame in clip[first : first + temporal]]
                if settings["do_resize"]:
                    frames = [resize(self, frame, size, resample) for frame in frames]
                write_patches([frame[:3] for frame in frames], normalize, patch, merge, next(slabs))
        data = {self._keys[0]: out, self._keys[1]: torch.tensor(grids)}
        return BatchFeature(data, tensor_type=settings.get("return_tensors"))

    def _run(self: Any, step: str, inputs: Any, args: Any, settings: dict[str, Any]) -> Any:
        # Whatever goes wrong here, upstream then does right, or reports in its own words.
        with suppress(Exception):
            plain = all(arg is None for arg in args) and not _has_replaced_step(self)
            if plain and _fits(self.__class__):
                return self._portable(inputs, settings)
        return getattr(self._stock, step)(self, inputs, *args, **settings)

    def _portable(self, inputs: Any, settings: dict[str, Any]) -> Any:
        raise NotImplementedError


class _PortableImages(_Portable):
    _keys = "pixel_values", "image_grid_thw", "image_processor_type"

    def _preprocess_image_like_inputs(self, images: Any, *args: Any, **kwargs: Any) -> Any:
        return self._run("_preprocess_image_like_inputs", images, args, kwargs)

    def _portable(self: Any, inputs: Any, settings: dict[str, Any]) -> Any:
        reading = {k: settings[k] for k in ("do_convert_rgb", "input_data_format", "device")}
        patch, block = settings["patch_size"], settings["patch_size"] * settings["merge_size"]
        budget = settings["size"]["shortest_edge"], settings["size"]["longest_edge"]
        clips, grids = [], []
        for image in self._prepare_images_structure(inputs):
            plain = isinstance(image, Image.Image) and image.mode == "RGB"
            if plain and not image.has_transparency_data and reading["device"] in (None, "cpu"):
                width, height = image.size
            else:
                (image,) = self._prepare_image_like_inputs([image], **reading)
                _, height, width = image.shape
            if settings["do_resize"]:
                rule = sys.modules[self._stock.__module__].smart_resize
                height, width = rule(height, width, block, *budget)
            clips.append([image])
            grids.append((1, height // patch, width // patch))
        return self._fuse(clips, grids, settings)


class _PortableVideos(_Portable):
    _keys = "pixel_values_videos", "video_grid_thw", "video_processor_type"

    def _preprocess(self, videos: Any, *args: Any, **kwargs: Any) -> Any:
        return self._run("_preprocess", videos, args, kwargs)

    def _portable(self, inputs: Any, settings: dict[str, Any]) -> Any:
        shapes_only = {
            **settings,
            "do_rescale": False,
            "do_normalize": False,
            "return_tensors": None,
        }
        result = self._stock._preprocess(
            self, [video.to("meta") for video in inputs], **shapes_only
        )
        return self._fuse(
            [list(video) for video in inputs], result[self._keys[1]].tolist(), settings
        )


@cache
def _fits(cls: Any) -> bool:
    """Whether the portable engine reproduces the installed transformers on a small input."""
    pixels = np.random.default_rng(0).integers(0, 256, (3, 75, 101, 3), np.uint8)
    is_video = issubclass(cls, _PortableVideos)
    inputs = [pixels] if is_video else [Image.fromarray(pixels[0])]
    kwargs = {"do_sample_frames": False} if is_video else {}
    step = "_preprocess" if is_video else "_preprocess_image_like_inputs"
    unguarded = {
        step: lambda self, *args, **kw: self._portable(kw.pop("videos", None) or args[0], kw)
    }
    try:
        actual, expected = (
            type("Probe", (cls,), unguarded)()(inputs, **kwargs),
            cls._stock()(inputs, **kwargs),
        )
        return actual.keys() == expected.keys() and all(
            actual[k].equal(expected[k]) for k in actual
        )
    except Exception:
        return False


def _base(name: str, portable: type, stock: Any) -> Any:
    try:
        import hf_fastpatch

        return getattr(hf_fastpatch, name)
    except Exception:
        return type(f"Portable{stock.__name__}", (portable, stock), {"_stock": stock})


_StockImages = qwen2_vl.Qwen2VLImageProcessor
if not hasattr(_StockImages, "backend"):  # before 5.4 the plain name is the Pillow-based class
    _StockImages = getattr(qwen2_vl, "Qwen2VLImageProcessorFast", _StockImages)
_Images: Any = _base("FastPatchImageProcessor", _PortableImages, _StockImages)
_Qwen2Videos: Any = _base(
    "FastPatchQwen2VLVideoProcessor", _PortableVideos, qwen2_vl.Qwen2VLVideoProcessor
)
_Qwen3Videos: Any = _base(
    "FastPatchQwen3VLVideoProcessor", _PortableVideos, qwen3_vl.Qwen3VLVideoProcessor
)


class _Loading:
    @classmethod
    def from_dict(cls, *args: Any, **kwargs: Any) -> Any:
        # The tokenizer gets the same keywords, out of our reach, and then fails to save itself.
        if options := sorted(kwargs.keys() & _OPTIONS):
            raise ValueError(
                f"remote code cannot take {options[0]} while loading; "
                "set it on the image or video processor afterwards"
            )
        return super().from_dict(*args, **kwargs)  # type: ignore[misc]


# Loading marks a class as remote code for good, so these must be subclasses of our own. Tools look
# for upstream's name in a class's, and each of these holds the name of every version.
class FastPatchQwen2VLImageProcessorFast(_Loading, _Images):
    pass


class FastPatchQwen2VLVideoProcessor(_Loading, _Qwen2Videos):
    pass


class FastPatchQwen3VLVideoProcessor(_Loading, _Qwen3Videos):
    pass


FastPatchImageProcessor = FastPatchQwen2VLImageProcessorFast  # in configs from release 0.1.0
