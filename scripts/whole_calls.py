"""Whole calls, from the file that a user holds to the model's inputs, with and without us."""

import statistics
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import sample_files as files
import torch
from PIL import Image
from transformers import AutoProcessor

import hf_fastpatch
from hf_fastpatch.common.equality import identical

ONE_MEGAPIXEL = {"size": {"shortest_edge": 65536, "longest_edge": 1003520}}
ALPAMAYO = {"size": {"shortest_edge": 163840, "longest_edge": 196608}}
_BATCHES, _TIMED_BATCHES = 24, 12


class WholeCall(NamedTuple):
    route: str  # "chat", "collate", "qwen-vl-utils" or "loader"
    kind: str  # "image" or "video"
    make: Callable[[Path], Any]
    kwargs: dict[str, Any] = {}  # noqa: RUF012


def _photo(folder: Path) -> str:
    return files.saved(files.photo(1440, 1920), folder / "photo.jpg")


def _phone(folder: Path) -> str:
    return files.saved(files.photo(3024, 4032), folder / "phone.jpg", orientation=6)


def _png(make: Callable[[], Image.Image]) -> Callable[[Path], str]:
    return lambda folder: files.saved(make(), folder / "picture.png")


def _frames(folder: Path) -> list[str]:
    return [files.saved(files.photo(720, 1280, i), folder / f"{i}.jpg") for i in range(16)]


def _cameras(_: Path) -> list[torch.Tensor]:
    return list(torch.randint(0, 256, (16, 3, 1080, 1920), dtype=torch.uint8))


def _of_several_sizes(_: Path) -> list[Image.Image]:
    return [files.photo(1024 - 32 * i, 640 + 128 * i, i) for i in range(8)]


WHOLE_CALLS = {
    "photo-decoded": WholeCall("chat", "image", lambda _: files.photo(1440, 1920)),
    "vga-decoded": WholeCall("chat", "image", lambda _: files.photo(480, 640)),
    "cameras": WholeCall("chat", "image", _cameras, ALPAMAYO),
    "collate": WholeCall("collate", "image", _of_several_sizes),
    "photo-jpeg": WholeCall("chat", "image", _photo),
    "vga-jpeg": WholeCall(
        "chat", "image", lambda f: files.saved(files.photo(480, 640), f / "a.jpg")
    ),
    "phone-turned": WholeCall("chat", "image", _phone, ONE_MEGAPIXEL),
    "screen-png": WholeCall("chat", "image", _png(files.screenshot)),
    "screen-rgba": WholeCall("chat", "image", _png(lambda: files.screenshot().convert("RGBA"))),
    "page-png": WholeCall("chat", "image", _png(lambda: files.page(2339, 1654, 24))),
    "mp4": WholeCall("chat", "video", files.movie),
    "card-photo": WholeCall("qwen-vl-utils", "image", _photo),
    "card-frames": WholeCall("qwen-vl-utils", "video", _frames),
    "card-mp4": WholeCall("qwen-vl-utils", "video", files.movie),
    "loader": WholeCall("loader", "image", lambda _: files.photo(1440, 1920), ONE_MEGAPIXEL),
}


def checkpoint_in(folder: Path, kind: str) -> str:
    sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
    (folder / kind).mkdir(exist_ok=True)
    return import_module("support.tiny_models").build(folder / kind, kind)


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def _through_loader(
    processor: Any, image: Image.Image, kwargs: dict[str, Any]
) -> tuple[float, Any]:
    """A worker collates four photos a batch, and the main process reads each batch once."""

    def collate(batch: list[Image.Image]) -> Any:
        return processor.image_processor(batch, return_tensors="pt", **kwargs)

    photos: Any = [image] * 4 * _BATCHES
    stamps, read = [], None
    for batch in torch.utils.data.DataLoader(photos, 4, num_workers=1, collate_fn=collate):
        read = batch["pixel_values"].clone() if read is None else read.copy_(batch["pixel_values"])
        stamps.append(time.perf_counter())
    return (stamps[-1] - stamps[-1 - _TIMED_BATCHES]) / _TIMED_BATCHES, read


def _whole(call: WholeCall, processor: Any, source: Any) -> tuple[float, Any]:
    is_several = call.route == "chat" and isinstance(source, list)
    content = [
        {"type": call.kind, call.kind: item} for item in (source if is_several else [source])
    ]
    chat = [{"role": "user", "content": [*content, {"type": "text", "text": "Describe."}]}]

    def by_chat_template() -> Any:
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return processor.apply_chat_template(chat, **options, processor_kwargs=dict(call.kwargs))

    def by_model_card() -> Any:
        images, videos = import_module("qwen_vl_utils").process_vision_info(chat)
        text = processor.apply_chat_template(chat, tokenize=False)
        return processor(text=[text], images=images, videos=videos, return_tensors="pt")

    def by_collator() -> Any:
        slot = [{"role": "user", "content": [{"type": "image"}]}]
        texts = [processor.apply_chat_template(slot) + "Yes. " * i for i in range(len(source))]
        limits = {"padding": True, "truncation": True, "max_length": 4096}
        return processor(text=texts, images=source, **limits, return_tensors="pt")

    if call.route == "loader":
        return _through_loader(processor, source, call.kwargs)
    routes = {"chat": by_chat_template, "collate": by_collator, "qwen-vl-utils": by_model_card}
    return _timed(routes[call.route])


def _stages(call: WholeCall, processor: Any, source: Any, decoded: Any) -> dict[str, float]:
    """The image or video processor alone: from the file, and from what upstream decodes of it."""
    part = getattr(processor, f"{call.kind}_processor")
    every_frame = {"do_sample_frames": False} if call.kind == "video" else {}
    return {
        "from_file": _timed(lambda: part([source], **call.kwargs))[0],
        "from_pixels": _timed(lambda: part([decoded], **call.kwargs, **every_frame))[0],
    }


def measure_whole_call(name: str, folder: Path, turns: int) -> dict[str, Any]:
    call = WHOLE_CALLS[name]
    checkpoint = checkpoint_in(
        folder, "qwen2_5_vl" if call.route == "qwen-vl-utils" else "qwen3_vl"
    )
    source, stock = call.make(folder), AutoProcessor.from_pretrained(checkpoint)
    with hf_fastpatch.enable():
        fast = AutoProcessor.from_pretrained(checkpoint)
    sides: dict[str, Any] = {
        "upstream": (stock, nullcontext),
        "ours": (fast, partial(hf_fastpatch.enable, pillow=True)),
    }
    decoded = None
    if call.route == "chat" and call.kind == "image":
        decoded = stock.image_processor.fetch_images(source)
    elif call.route == "chat":
        decoded, _ = stock.video_processor.fetch_videos(source, stock.video_processor.sample_frames)

    results, times = {}, dict[str, list[dict[str, float]]](upstream=[], ours=[])
    count = 3 if call.route == "loader" else turns if call.kind == "video" else 2 * turns
    for turn in range(-2, count):  # it takes two turns for the allocator to have grown
        for label, (processor, scope) in sides.items():
            with scope():
                whole, result = _whole(call, processor, source)
            if turn == -2:
                results[label] = result
            del result
            stages = {} if decoded is None else _stages(call, processor, source, decoded)
            if turn >= 0:
                times[label].append({"ms": whole, **stages})
    rows: dict[str, Any] = {
        label: {key: round(1e3 * statistics.median(t[key] for t in taken), 2) for key in taken[0]}
        for label, taken in times.items()
    }
    rows["ours"]["exact"] = identical(results["ours"], results["upstream"])
    return {"group": "calls", "rows": rows}
