"""Turns whatever a user passes as a picture into a frame, under upstream's colour policy."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from transformers import image_utils

from ...common.probes import probed, run_isolated
from ...plan.pictures import Array, Picture, Stored
from ...plan.plans import CPU, Frame
from ...report.counting import note_difference
from ...report.switches import is_strict
from ...sources.arrays import array_frame, plain
from ...sources.images.files import FileImage
from ...sources.images.modes import (
    every_alpha_and_value,
    given_in_eight_bits,
    has_transparency,
    on_white,
    opaque_in_rgb,
    white_blend,
)
from .. import compat
from ..call import Call
from ..class_state import ClassState
from ..options import Options

Blend = NDArray[np.uint8]


class ReadSettings(NamedTuple):
    """What reading a picture needs to know, whether or not the call is fused."""

    state: ClassState
    video: bool
    convert_rgb: bool
    data_format: str | None
    normalizes_rgb: bool = False
    options: Options = Options()
    files: int = 1  # in the call
    plans_only: bool = False

    @classmethod
    def of(cls, call: Call, files: int = 1) -> "ReadSettings":
        mean = call.setting("image_mean") if call.setting("do_normalize") else ()
        normalizes_rgb = hasattr(mean, "__len__") and len(mean) == 3
        how = bool(call.setting("do_convert_rgb")), call.setting("input_data_format")
        is_video, options = call.state.family.is_video, call.options
        return cls(call.state, is_video, *how, normalizes_rgb, options, files, call.plans_only)


def _image_class(state: ClassState) -> type:
    """Upstream refuses frames with alpha, so they give what the same pictures give as images."""
    return compat.backend_of(state.upstream) if state.family.is_video else state.upstream


@probed()
def _upstreams_blend(state: ClassState, pillow: bool) -> Blend | None:
    """What upstream makes of each alpha and value, or None if it refuses such input."""
    ramps = every_alpha_and_value()
    image = Image.fromarray(ramps) if pillow else ramps.transpose(2, 0, 1).copy()
    converted = compat.to_rgb(_image_class(state), image)
    return np.array(np.asarray(converted)[0]) if len(converted) == 3 else None


def channels_first(name: str, array: Array, reading: ReadSettings) -> Array:
    if array.ndim == 2:
        return array[None]
    if array.ndim != 3:
        raise ValueError(f"{name} has shape {tuple(array.shape)}; a picture has 2 or 3 dimensions")
    first, _, last = array.shape
    data_format = reading.data_format
    if first == 1 and last > 4:  # grey, whatever layout was declared for the rest of the batch
        data_format = "channels_first"
    elif data_format is None:
        sees_alpha = 4 in (first, last) and not reading.video
        sees_alpha = sees_alpha and _upstreams_blend(reading.state, False) is not None
        known = (1, 3) if {first, last} & {1, 3} and not sees_alpha else (1, 3, 4)
        if first not in known and last not in known:
            raise ValueError(
                f"{name} has shape {tuple(array.shape)}, and neither its first nor its last "
                "dimension is 1, 3 or 4 channels; reshape it, or pass input_data_format"
            )
        data_format = image_utils.infer_channel_dimension_format(array, num_channels=known)
    if data_format != "channels_last":
        return array
    return array.permute(2, 0, 1) if isinstance(array, torch.Tensor) else array.transpose(2, 0, 1)


def _rgba_to_rgb(frame: Frame, pixels: Array, reading: ReadSettings) -> Picture:
    blend = _upstreams_blend(reading.state, False)
    if blend is None:
        if frame.dtype == torch.uint8:
            return Stored(pixels, blend=white_blend())
        if not frame.dtype.is_floating_point or pixels.min() < 0 or pixels.max() > 1:
            raise ValueError(
                f"{frame.name} has an alpha channel, so it must be uint8, or floats in 0..1"
            )
        return pixels[:3] * pixels[3:] + (1 - pixels[3:])
    if frame.dtype == torch.uint8 and frame.device == CPU:
        return Stored(pixels, blend=blend)
    own = np.array(pixels) if isinstance(pixels, np.ndarray) else pixels
    return run_isolated(partial(compat.to_rgb, _image_class(reading.state), own))


def _read_array(name: str, array: Array, reading: ReadSettings) -> Frame:
    pixels = channels_first(name, array, reading)
    # Where upstream has a result of its own for 1 or 4 channels, they are left for it to handle.
    if reading.convert_rgb and len(pixels) == 1 and reading.normalizes_rgb:
        shape = (3, *pixels.shape[1:])
        is_tensor = isinstance(pixels, torch.Tensor)
        pixels = pixels.expand(shape) if is_tensor else np.broadcast_to(pixels, shape)  # type: ignore[union-attr]
    frame = array_frame(name, pixels)
    means_rgb = reading.data_format is None or (reading.normalizes_rgb and not reading.video)
    if reading.convert_rgb and frame.channels == 4 and means_rgb:
        return replace(frame, channels=3, load=partial(_rgba_to_rgb, frame, pixels, reading))
    return frame


def _load_pillow(name: str, image: Image.Image) -> None:
    try:
        image.load()
    except (AssertionError, AttributeError, OSError, SyntaxError, ValueError) as error:
        where = f"{name} ({filename})" if (filename := getattr(image, "filename", "")) else name
        raise OSError(
            f"cannot read {where}: {error!r}. Its file must be complete, and still open."
        ) from error


def _pillow_to_rgb(image: Image.Image, reading: ReadSettings) -> Picture:
    if not has_transparency(image):
        return opaque_in_rgb(image)
    if reading.video:  # upstream refuses such frames
        return on_white(image)
    # For images, upstream's rule depends on its version, and on how the transparency is stored.
    return run_isolated(partial(compat.to_rgb, reading.state.upstream, image))


@probed()
def _reads_pillow_images(upstream: type, data_format: str) -> bool:
    """Older versions apply `input_data_format` to a Pillow image, whose layout is not in doubt."""
    return compat.to_rgb(upstream, Image.new("RGB", (7, 5)), data_format).shape == (3, 5, 7)


def _is_misread(image: Image.Image, reading: ReadSettings) -> bool:
    if not reading.video:
        return not _reads_pillow_images(reading.state.upstream, reading.data_format)
    # Upstream stacks frame files with their channels first, and Pillow frames with them last.
    return (reading.data_format == "channels_first") != isinstance(image, FileImage)


def _read_pillow(name: str, image: Image.Image, reading: ReadSettings) -> Frame:
    if reading.data_format and _is_misread(image, reading):
        if is_strict():
            pixels, is_first = (
                np.atleast_3d(np.array(image)),
                reading.data_format == "channels_first",
            )
            return _read_array(name, pixels if is_first else pixels.transpose(2, 0, 1), reading)
        note_difference(name, ["another layout than input_data_format says"], "transformers")
    if isinstance(image, FileImage) and image.pending:
        return image.frame(f"{name} ({image.name})", reading.files)
    if reading.plans_only and (image.mode == "RGB" or reading.convert_rgb) and image.height > 3:
        return Frame(name, (image.height, image.width), lambda: image)
    _load_pillow(name, image)
    size = image.height, image.width
    keyed = "transparency" in image.info and reading.convert_rgb and not reading.video
    # Upstream makes an array of a video's frames, and then has to guess where its channels are.
    if reading.video and image.height in (1, 3) and image.mode == "RGB" and not reading.data_format:
        if is_strict():
            return _read_array(name, np.array(image), reading)
        note_difference(name, [f"a height of {image.height}"], "transformers")
    if image.mode == "RGB" and not keyed:
        return Frame(name, size, lambda: image)
    if converts := reading.convert_rgb:  # otherwise upstream keeps all 16 bits
        image = given_in_eight_bits(name, image, "transformers")
    if converts and reading.video and len(image.getbands()) == 3:  # upstream takes these for RGB
        if is_strict():
            converts = False
        else:
            note_difference(name, [f"{image.mode} colours"], "transformers")
    if converts and image.mode == "RGBA":
        # Not left to `load`: that may run on a thread that a conformance check is waiting for.
        blend = white_blend() if reading.video else _upstreams_blend(reading.state, True)
        stored = Stored(image, blend=blend if blend is not None and blend[0, 0] else None)
        return Frame(name, size, lambda: stored)
    if converts:
        return Frame(name, size, partial(_pillow_to_rgb, image, reading), slow_to_load=True)
    return array_frame(name, np.atleast_3d(np.array(image)).transpose(2, 0, 1))


def _divided(picture: Picture, options: Options) -> Stored:
    stored = picture if isinstance(picture, Stored) else Stored(picture)
    return replace(stored, divisor=options.input_divisor or 0, cpu_exact=options.cpu_exact)


def read_frame(name: str, picture: Image.Image | Array, reading: ReadSettings) -> Frame:
    if isinstance(picture, Image.Image):
        frame = _read_pillow(name, picture, reading)
    else:
        frame = _read_array(name, picture, reading)
    if 0 in frame.size:
        height, width = frame.size
        raise ValueError(
            f"{frame.name} is {height}x{width} (height x width) and has no pixels; "
            "check the crop that made it, or leave it out"
        )
    return with_divisor(frame, reading.options)


def with_divisor(frame: Frame, options: Options) -> Frame:
    if not options.input_divisor or frame.dtype != torch.uint8:
        return frame
    return replace(frame, dtype=torch.float32, load=lambda: _divided(frame.load(), options))


def to_upstream_image(picture: Any, options: Options, converts: bool) -> Any:
    """An image in a form that upstream's own code reads correctly."""
    if isinstance(picture, Image.Image):
        picture.load()
        picture = given_in_eight_bits("an image", picture, "transformers") if converts else picture
    elif isinstance(picture, np.ndarray) and min(picture.strides, default=0) < 0:
        picture = picture.copy()
    if options.input_divisor and getattr(picture, "dtype", np.uint8) in (np.uint8, torch.uint8):
        pixels = picture.convert("RGB") if isinstance(picture, Image.Image) else picture
        return plain(_divided(pixels, options))
    return picture
