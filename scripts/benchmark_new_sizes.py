"""Time each interface on single images that all differ in size, and print a Markdown table."""

import gc
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import qwen_vl_utils
import sample_files as files
import torch
import transformers
from pages import table
from whole_calls import checkpoint_in

import hf_fastpatch
from hf_fastpatch.common.equality import identical

Interface = Callable[[Any], Any]
_ROUNDS, _IMAGES_IN_A_ROUND = 4, 5
_SIZES = (60, 80), (200, 300), (480, 640), (1500, 1100)
_FILE_SIZES = (96, 128), (700, 900)


def _message(image: object) -> list[dict[str, Any]]:
    content = [{"type": "image", "image": image}, {"type": "text", "text": "Describe."}]
    return [{"role": "user", "content": content}]


def _chat(checkpoint: object) -> Interface:
    processor = transformers.AutoProcessor.from_pretrained(checkpoint)
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return lambda image: processor.apply_chat_template(_message(image), **options)


def _processor(model: str, **settings: object) -> Interface:
    processor = getattr(transformers, f"{model}ImageProcessor")(**settings)
    return partial(processor, return_tensors="pt")


def _qwen_vl_utils() -> Interface:
    return lambda image: qwen_vl_utils.process_vision_info(_message(image))


def speed_up(make: Callable[[], Interface], images: list[Any]) -> str:
    """The sides take turns on a few images at a time. The first image only warms each up."""
    scopes: list[Any] = [nullcontext, partial(hf_fastpatch.enable, pillow=True)]
    times: list[list[float]] = [[], []]
    for first in range(1, len(images), _IMAGES_IN_A_ROUND):
        results = []
        for scope, taken in zip(scopes, times, strict=True):
            with scope():
                call = make()
                results.append(call(images[0]))
                call(images[0])
                for image in images[first : first + _IMAGES_IN_A_ROUND]:
                    start = time.perf_counter()
                    call(image)
                    taken.append(time.perf_counter() - start)
        if not identical(*results):
            raise SystemExit("our result differs from upstream's")
    theirs, ours = map(statistics.median, times)
    return f"{theirs / ours:.1f}x, {1e3 * ours:.1f} ms"


def _photos(height: int, width: int) -> list[Any]:
    count = 1 + _ROUNDS * _IMAGES_IN_A_ROUND
    return [files.photo(height + index, width + 2 * index) for index in range(count)]


def main(folder: Path) -> None:
    interfaces: dict[str, Callable[[], Interface]] = {
        "Qwen3-VL's `apply_chat_template`": partial(_chat, checkpoint_in(folder, "qwen3_vl")),
        "Qwen's image processor": partial(_processor, "Qwen2VL"),
        "qwen-vl-utils": _qwen_vl_utils,
        "CLIP": partial(_processor, "CLIP"),
        "DETR": partial(_processor, "Detr"),
        "SmolVLM": partial(_processor, "SmolVLM"),
        "GLPN (not fused)": partial(_processor, "GLPN"),
    }
    inputs = {"{}x{}".format(*size): _photos(*size) for size in _SIZES}
    for height, width in _FILE_SIZES:
        inputs[f"{height}x{width} JPEG"] = [
            files.saved(photo, folder / f"{photo.height}.jpg") for photo in _photos(height, width)
        ]
    gc.freeze()
    rows = (
        [name, *(speed_up(make, images) for images in inputs.values())]
        for name, make in interfaces.items()
    )
    print(table(["Interface", *inputs], rows))


if __name__ == "__main__":
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
