"""Holds our way of running qwen-vl-utils' functions against those functions, on tiny probes."""

import base64
import io
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from ...engines.threads import checking
from ...sources.video.files import as_path, probe_file
from .fetching import Element, Fetch, fetch_all, fetch_file, fetch_frames, fetch_image

_PATCH = 2  # which makes the default budgets tiny
_EVERY_RESULT = {"return_video_sample_fps": True, "return_video_metadata": True}


def _noise(*shape: int) -> Any:
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def comparable(value: Any) -> Any:
    if isinstance(value, Image.Image):
        return type(value), value.mode, value.size, value.info, value.tobytes()
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.device, value.cpu().numpy().tobytes()
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    return type(value)(map(comparable, value)) if isinstance(value, list | tuple) else value


def _agree(ours: Fetch, stock: Fetch, probes: Iterable[Any], **options: Any) -> bool:
    with suppress(Exception), checking():
        return all(
            comparable(ours(probe, image_patch_size=_PATCH, **options))
            == comparable(stock(probe, image_patch_size=_PATCH, **options))
            for probe in probes
        )
    return False


@cache
def images_conform(module: Any, stock: Fetch) -> bool:
    clear = Image.fromarray(_noise(23, 37, 4))
    clear.convert("RGB").save(file := io.BytesIO(), "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    probes: list[Element] = [
        {"image": url, "min_pixels": 16, "max_pixels": 100},
        {"image": clear.convert("RGB")},
        {"image": clear, "min_pixels": 16, "max_pixels": 300},
        {"image_url": clear.convert("L"), "resized_height": 41, "resized_width": 18},
    ]
    return _agree(partial(fetch_image, module, stock), stock, probes)


@cache
def frame_lists_conform(module: Any, stock: Fetch, fetch_frame: Fetch) -> bool:
    frames = [Image.fromarray(pixels) for pixels in _noise(3, 23, 37, 3)]
    probes: list[Element] = [
        {"video": frames},
        {"video": frames, "min_pixels": 500, "max_pixels": 2000},
    ]
    # Frames are fetched on other threads, which must find no check left to do under our lock.
    fetch_frame({"image": frames[0]})
    module.fetch_image({"image": frames[0]})
    ours = partial(fetch_frames, module, stock, fetch_frame)
    return _agree(ours, stock, probes, **_EVERY_RESULT)


@cache
def files_conform(module: Any, stock: Fetch) -> bool:
    with suppress(OSError), as_path(file := probe_file()) as path:
        probes: list[Element] = [
            {"video": path, "nframes": 4},
            {"video": path, "nframes": 2, "resized_height": 12, "resized_width": 20},
            {"video": path, "video_start": 0.4, "video_end": 2.1},
        ]
        return _agree(partial(fetch_file, module, stock, file), stock, probes, **_EVERY_RESULT)
    return False


@cache
def messages_conform(module: Any, stock: Fetch, image: Fetch, video: Fetch) -> bool:
    messages = [{"content": [{"text": "Hi"}, {"image": Image.fromarray(_noise(23, 37, 3))}]}]
    ours = partial(fetch_all, module, stock, image, video)
    return _agree(ours, stock, [messages], return_video_kwargs=True)
