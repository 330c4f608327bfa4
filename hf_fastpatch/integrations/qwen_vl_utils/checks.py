"""Holds our way of running qwen-vl-utils' functions against those functions, on tiny probes."""

import base64
import io
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from ...common.probes import first_use
from ...engines.threads import checking
from ...sources.video.files import as_path, probe_file
from .fetching import (
    UNCOUNTED,
    Call,
    Element,
    Fetch,
    fetch_all,
    fetch_file,
    fetch_frames,
    fetch_image,
)

_PATCH = 2  # which makes the default budgets tiny
_EVERY_RESULT = {"return_video_sample_fps": True, "return_video_metadata": True}


def _noise(*shape: int) -> NDArray[np.uint8]:
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def comparable(value: object) -> object:
    if isinstance(value, Image.Image):
        return type(value), value.mode, value.size, value.info, value.tobytes()
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.device, value.cpu().numpy().tobytes()
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    return type(value)(map(comparable, value)) if isinstance(value, list | tuple) else value


def _agree(
    ours: Callable[[Call, Any], object],
    module: ModuleType,
    stock: Fetch,
    probes: Iterable[object],
    **options: bool,
) -> bool:
    call = Call(module, stock, (), {"image_patch_size": _PATCH, **options})
    with suppress(Exception), first_use, checking():
        return all(comparable(ours(call, probe)) == comparable(call(probe)) for probe in probes)
    return False


@cache
def images_conform(module: ModuleType, stock: Fetch) -> bool:
    clear = Image.fromarray(_noise(23, 37, 4))
    clear.convert("RGB").save(file := io.BytesIO(), "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    probes: list[Element] = [
        {"image": url, "min_pixels": 16, "max_pixels": 100},
        {"image": clear.convert("RGB")},
        {"image": clear, "min_pixels": 16, "max_pixels": 300},
        {"image_url": clear.convert("L"), "resized_height": 41, "resized_width": 18},
    ]
    return _agree(fetch_image, module, stock, probes)


@cache
def frame_lists_conform(module: ModuleType, stock: Fetch, fetch_frame: Fetch) -> bool:
    frames = [Image.fromarray(pixels) for pixels in _noise(3, 23, 37, 3)]
    probe = {"video": frames, UNCOUNTED: True}
    # Frames are fetched on other threads, which must find no check left to do under our lock.
    for fetch in (fetch_frame, module.fetch_image):
        fetch({"image": frames[0], UNCOUNTED: True})
    probes = probe, {**probe, "min_pixels": 500, "max_pixels": 2000}
    return _agree(partial(fetch_frames, fetch_frame), module, stock, probes, **_EVERY_RESULT)


@cache
def files_conform(module: ModuleType, stock: Fetch) -> bool:
    with suppress(OSError), as_path(file := probe_file()) as path:
        probes: list[Element] = [
            {"video": path, "nframes": 4},
            {"video": path, "nframes": 2, "resized_height": 12, "resized_width": 20},
            {"video": path, "video_start": 0.4, "video_end": 2.1},
        ]
        return _agree(partial(fetch_file, file), module, stock, probes, **_EVERY_RESULT)
    return False


@cache
def messages_conform(module: ModuleType, stock: Fetch, image: Fetch, video: Fetch) -> bool:
    element = {"image": Image.fromarray(_noise(23, 37, 3)), UNCOUNTED: True}
    probes = [[{"content": [{"text": "Hi"}, element]}]]
    return _agree(partial(fetch_all, image, video), module, stock, probes, return_video_kwargs=True)
