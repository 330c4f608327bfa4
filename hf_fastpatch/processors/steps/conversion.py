"""From a picture, or a video's frames, to the tensor or array that upstream's steps work on."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from ...common.wrapping import Function, is_intact
from ...plan.pictures import Array, Pixels, size_of
from ...plan.plans import CPU
from ...sources.images.modes import has_transparency, opaque_in_rgb
from ...sources.pillow_memory import blocks_of
from ..fused.reference import LibraryOps
from .strides import (
    SIDES,
    InputStrides,
    OutputStrides,
    input_strides,
    is_large,
    matches,
    new_array,
    output_strides,
    pixels_of,
)
from .writing import Writer, counted, pack, probe_step, steps_are_on, writer_for

_FEWEST_PIXELS = 320 * 320
_PACKED = InputStrides((3, 23, 29), (1, 3 * 29, 3))
_CONVERTED = ("RGB", "L", "1", "P", "CMYK")
_KNOWN = {"do_convert_rgb", "input_data_format", "device"}


def _is_plain(image: object, modes: tuple[str, ...] = ("RGB",)) -> bool:
    """A large, opaque image of one of Pillow's own classes, which this loads."""
    if not isinstance(image, Image.Image) or image.width * image.height < _FEWEST_PIXELS:
        return False
    if image.mode not in modes or not type(image).__module__.startswith("PIL."):
        return False
    image.load()
    return (
        (image.im.mode, image.im.size) == (image.mode, image.size)
        and image.mode in modes
        and not has_transparency(image)
        and all(side in SIDES for side in image.size)
    )


def _is_contiguous(image: Any) -> bool:
    if isinstance(image, np.ndarray):
        return image.flags.c_contiguous
    return isinstance(image, torch.Tensor) and image.is_contiguous()


def _pack(images: Sequence[Any], out: NDArray[np.uint8]) -> None:
    for image, pixels in zip(images, out, strict=True):
        if blocks := blocks_of(image):
            pack(blocks, pixels)
        else:
            pixels[:] = np.asarray(image)


def _copied(
    writer: Writer, form: OutputStrides, pictures: Sequence[Pixels], *leading: int
) -> Array:
    write = _pack if form.interleaved else writer.planes
    return form.filled((*leading, 3, *size_of(pictures[0])), partial(write, pictures))


def _small_image() -> Image.Image:
    return Image.fromarray(_PACKED.miniature().transpose(1, 2, 0))


def _conversion_is_intact(original: Function, processor: object, kwargs: dict[str, Any]) -> bool:
    return (
        kwargs.get("device") in (None, "cpu", CPU)
        and is_intact(original)
        and (
            not kwargs.get("do_convert_rgb")
            or is_intact(getattr(processor, "convert_to_rgb", None))
        )
    )


def _converted(original: Function, processor: object, image: Any, kwargs: dict[str, Any]) -> Any:
    is_last, kind, picture, mode = False, None, image, "RGB"
    if isinstance(image, Image.Image):
        if not _is_plain(image, _CONVERTED if kwargs.get("do_convert_rgb") else (mode,)):
            return None
        mode = image.mode
    else:
        shape: Sequence[int] = getattr(image, "shape", ())
        if len(shape) != 3 or shape[0] * shape[1] * shape[2] < 3 * _FEWEST_PIXELS:
            return None
        if shape[2] != 3 and _is_contiguous(image):  # upstream copies nothing
            return None
        if (picture := pixels_of(image)) is None:
            return None
        if is_last := shape[2] == 3:
            picture = picture.transpose(2, 0, 1)
        if not is_large(picture, _FEWEST_PIXELS) or (kind := input_strides(picture)) is None:
            return None
    if not _conversion_is_intact(original, processor, kwargs):
        return None
    known = {name: value for name, value in kwargs.items() if name in _KNOWN}

    def probe() -> tuple[Writer, OutputStrides] | None:
        small: Any = kind.miniature() if kind else _small_image()
        given = small.transpose(1, 2, 0) if is_last else small
        if mode != "RGB":
            small = (given := small.convert(mode)).convert("RGB")
        given = torch.from_numpy(given) if isinstance(image, torch.Tensor) else given
        expected = original(processor, given, **kwargs)
        if tuple(expected.shape) != _PACKED.shape:
            return None
        writer, form = writer_for(LibraryOps()), output_strides(expected, small)
        if not (writer and form) or (kind and form.interleaved):
            return None
        is_right = matches("conversion of a picture", _copied(writer, form, [small]), expected)
        return (writer, form) if is_right else None

    convert = kwargs.get("do_convert_rgb") and getattr(type(processor), "convert_to_rgb", None)
    key = original, convert, kind and type(image), kind, is_last, mode, *known.items(), *kwargs
    if not (found := probe_step(key, probe)):
        return None
    if mode != "RGB":
        picture = image.convert("RGB") if found[1].interleaved else opaque_in_rgb(image)
    return counted("conversion", _copied(*found, [picture]))


def process_image(original: Function, processor: object, /, *args: Any, **kwargs: Any) -> Any:
    """The wrapper of `process_image`, which was `_process_image` before transformers 5.4."""
    if steps_are_on() and len(args) + ("image" in kwargs) == 1:
        image = args[0] if args else kwargs["image"]
        rest = kwargs if args else {k: v for k, v in kwargs.items() if k != "image"}
        if (result := _converted(original, processor, image, rest)) is not None:
            return result
    return original(processor, *args, **kwargs)


def _stacked(frames: Sequence[Image.Image]) -> NDArray[np.uint8]:
    out = new_array((len(frames), *size_of(frames[0]), 3), np.dtype(np.uint8))
    _pack(frames, out)
    return out


def _is_plain_video(video: Any) -> bool:
    return (
        type(video) in (list, tuple)
        and len(video) > 0
        and all(_is_plain(frame) and frame.size == video[0].size for frame in video)
    )


def stack_frames(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """The wrapper of `convert_pil_frames_to_video`."""

    def probe() -> bool:
        frames = [_small_image(), _small_image().rotate(180)]
        (expected,) = original([frames])
        is_right = matches("stacking of frames", _stacked(frames), expected)
        return is_right

    if (
        steps_are_on()
        and len(args) == 1
        and not kwargs
        and type(videos := args[0]) is list
        and videos
    ):
        is_plain = all(map(_is_plain_video, videos)) and is_intact(original)
        if is_plain and probe_step((original,), probe):
            return counted("conversion", [_stacked(video) for video in videos])
    return original(*args, **kwargs)


def _in_planes(
    original: Function, processor: object, video: Any, kwargs: dict[str, Any]
) -> Array | None:
    if getattr(video, "shape", ())[3:] != (3,) or (pixels := pixels_of(video)) is None:
        return None
    pixels = pixels.transpose(0, 3, 1, 2)
    if not is_large(pixels, _FEWEST_PIXELS // 4) or (kind := input_strides(pixels)) is None:
        return None
    if not _conversion_is_intact(original, processor, kwargs):
        return None

    def probe() -> tuple[Writer, OutputStrides] | None:
        small = kind.miniature()
        given: Any = small.transpose(0, 2, 3, 1)
        given = torch.from_numpy(given) if isinstance(video, torch.Tensor) else given
        (expected,) = original(processor, [given], **kwargs)
        writer, form = writer_for(LibraryOps()), output_strides(expected, small)
        if not (writer and form) or form.interleaved or tuple(expected.shape) != small.shape:
            return None
        is_right = matches(
            "conversion of a video", _copied(writer, form, list(small), len(small)), expected
        )
        return (writer, form) if is_right else None

    convert = kwargs.get("do_convert_rgb") and getattr(type(processor), "convert_to_rgb", None)
    found = probe_step((original, convert, type(video), kind, *kwargs.items()), probe)
    return _copied(*found, list(pixels), len(pixels)) if found else None


def prepare_videos(
    original: Function, processor: object, /, videos: Any, *args: Any, **kwargs: Any
) -> Any:
    """The wrapper of `_prepare_input_videos`, for videos that have their channels last."""
    if steps_are_on() and not args and type(videos) is list and videos:
        # Upstream takes the first video's order of axes for that of all, so we do all or none.
        results = []
        for video in videos:
            if (result := _in_planes(original, processor, video, kwargs)) is None:
                break
            results.append(result)
        else:
            return counted("conversion", results)
    return original(processor, videos, *args, **kwargs)
