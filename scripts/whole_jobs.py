"""Whole jobs, written as their users write them. `benchmark_jobs.py` runs each with and without us.

A job prepares its input, which is made once and kept in a folder, and returns what is to be timed.
"""

import hashlib
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import sample_files as files
import torch
import transformers
from PIL import Image

BATCH_SIZE, WORKERS = 4, 2
Sizes = Sequence[tuple[int, int]]  # heights and widths
Recipe = tuple[Callable[[Path], Any], Callable[[list[Any]], dict[str, Any]]]  # load, collate


class Measured(NamedTuple):
    cpu: float  # seconds for one sample or call, over all processes
    wall: float
    digest: str


def _digest(results: Iterable[Mapping[str, Any]]) -> str:
    digest = hashlib.sha256()

    def add(value: Any) -> None:
        if isinstance(value, torch.Tensor):
            digest.update(f"{value.dtype} {value.shape}".encode())
            digest.update(value.contiguous().view(-1).view(torch.uint8).numpy().data)
        elif isinstance(value, Mapping):
            add(sorted(value.items()))
        elif isinstance(value, (list, tuple)):
            for item in value:
                add(item)
        else:
            digest.update(repr(value).encode())

    for result in results:
        add(result)
    return digest.hexdigest()


def _chat(folder: Path, kind: str, **options: Any) -> Callable[[Path], Any]:
    processor = transformers.AutoProcessor.from_pretrained(folder / "qwen3_vl")

    def call(file: Path) -> Any:
        content = [{"type": kind, kind: str(file)}, {"type": "text", "text": "Describe."}]
        return processor.apply_chat_template(
            [{"role": "user", "content": content}],
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=dict(options),
        )

    return call


def _image_processor(model: str, **settings: Any) -> Any:
    return getattr(transformers, f"{model}ImageProcessor")(**settings)


def _repeated(call: Callable[[], Any], turns: int) -> Measured:
    digest, times = _digest([call()]), []
    for _ in range(turns):
        cpu, wall = time.process_time(), time.perf_counter()
        call()
        times.append((time.process_time() - cpu, time.perf_counter() - wall))
    cpu, wall = np.median(times, axis=0).tolist()
    return Measured(cpu, wall, digest)


def one_by_one(folder: Path, most_pixels: int = 1003520) -> Recipe:
    """Each sample is processed alone, and the collator concatenates, as in Qwen's own recipe."""

    def collate(samples: list[Any]) -> dict[str, Any]:
        ids = [sample["input_ids"][0] for sample in samples]
        batch = {"input_ids": torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)}
        for key in ("pixel_values", "image_grid_thw"):
            batch[key] = torch.cat([sample[key] for sample in samples])
        return batch

    size = {"shortest_edge": 4096, "longest_edge": most_pixels}
    return _chat(folder, "image", size=size), collate


SMOLVLM = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}


def tiles_in_collator(_: Path) -> Recipe:
    """The collator calls SmolVLM's processor, as TRL's does."""
    processor = _image_processor("SmolVLM", **SMOLVLM)
    return Image.open, lambda images: dict(processor([[i] for i in images], return_tensors="pt"))


def padded_with_boxes(_: Path) -> Recipe:
    """The collator calls DETR's processor, which pads the pictures and converts their boxes."""
    processor = _image_processor("Detr")
    boxes = [{"bbox": [32.0, 24.0, 120.0, 80.0], "area": 9600.0, "category_id": 3, "iscrowd": 0}]

    def collate(images: list[Image.Image]) -> dict[str, Any]:
        labels = [{"image_id": number, "annotations": boxes} for number in range(len(images))]
        return dict(processor(images, annotations=labels, return_tensors="pt"))

    return lambda file: Image.open(file).convert("RGB"), collate


class Loader(NamedTuple):
    """A DataLoader over JPEG files. The main process copies each batch, as pinning does."""

    recipe: Callable[[Path], Recipe]
    sizes: Sizes
    batches: int = 16

    def prepare(self, folder: Path) -> None:
        for size in self.sizes:
            files.jpeg(folder, *size)

    def _loader(self, folder: Path) -> Iterable[tuple[dict[str, Any], int, float]]:
        load, collate = self.recipe(folder)
        # A batch takes its files from neighbouring sizes, so that whole batches vary widely too.
        random = np.random.default_rng(0)
        picks = random.integers(len(self.sizes), size=(self.batches, 1))
        picks = (picks + random.integers(4, size=(self.batches, BATCH_SIZE))) % len(self.sizes)
        paths: Any = [files.jpeg(folder, *self.sizes[pick]) for pick in picks.ravel().tolist()]

        def fetch(batch: list[Path]) -> tuple[dict[str, Any], int, float]:
            worker: Any = torch.utils.data.get_worker_info()
            return collate([load(path) for path in batch]), worker.id, time.process_time()

        return torch.utils.data.DataLoader(
            paths,
            BATCH_SIZE,
            num_workers=WORKERS,
            collate_fn=fetch,
            multiprocessing_context="fork",
            persistent_workers=True,
        )

    def time(self, folder: Path) -> Measured:
        """The first epoch is hashed, and the second is timed."""
        loader, workers, copy = self._loader(folder), {}, torch.empty(0)

        def epoch() -> Iterable[dict[str, Any]]:
            for batch, worker, seconds in loader:
                workers[worker] = seconds
                copy.resize_(batch["pixel_values"].shape).copy_(batch["pixel_values"])
                yield batch

        digest = _digest(epoch())
        cpu, wall = time.process_time() + sum(workers.values()), time.perf_counter()
        for _ in epoch():
            pass
        cpu, wall = time.process_time() + sum(workers.values()) - cpu, time.perf_counter() - wall
        samples = self.batches * BATCH_SIZE
        return Measured(cpu / samples, wall / samples, digest)

    def drain(self, folder: Path) -> str:
        """One epoch, in which every batch is read and every twentieth is hashed."""

        def epoch() -> Iterable[dict[str, Any]]:
            for number, (batch, *_) in enumerate(self._loader(folder)):
                batch["pixel_values"].sum()
                if number % 20 == 0:
                    yield batch

        return _digest(epoch())


class Video(NamedTuple):
    """One chat with a video file, through Qwen3-VL's processor."""

    encoder: str
    seconds: int
    sampling: dict[str, Any]

    def prepare(self, folder: Path) -> None:
        files.long_movie(folder, self.encoder, self.seconds)

    def time(self, folder: Path) -> Measured:
        file = files.long_movie(folder, self.encoder, self.seconds)
        return _repeated(partial(_chat(folder, "video", **self.sampling), file), 1)


class Tiles(NamedTuple):
    """One call of an image processor that cuts or pads decoded photos."""

    model: str
    settings: dict[str, Any] = {}  # noqa: RUF012
    sizes: Sizes = ((1080, 1920),)

    def prepare(self, folder: Path) -> None:
        """The photos are never files."""

    def time(self, folder: Path) -> Measured:
        processor = _image_processor(self.model, **self.settings)
        photos = [files.photo(*size) for size in self.sizes]
        return _repeated(lambda: processor(photos, return_tensors="pt"), 9)


def _square(side: int) -> dict[str, int]:
    return {"height": side, "width": side}


def _from_to(first: int, last: int) -> Sizes:
    """Forty sizes in the ratio of 3 to 4, whose heights grow by a constant factor."""
    return [(int(height), int(height * 4 / 3)) for height in np.geomspace(first, last, 40)]


PHOTOS = [(1920, width) for width in range(1040, 1441, 100)]
VGA = [(height, 640) for height in range(416, 481, 16)]
SHAPES = [(480, width) for width in range(280, 841, 40)]
SIXTEEN_FRAMES = {"num_frames": 16, "fps": None}

GROUPS: dict[str, dict[str, Loader | Video | Tiles]] = {
    "loader": {
        "loader-photo": Loader(one_by_one, PHOTOS),
        "loader-vga": Loader(one_by_one, VGA),
        "loader-smolvlm": Loader(tiles_in_collator, VGA),
        "loader-detr": Loader(padded_with_boxes, VGA),
    },
    "video": {
        "long-h264": Video("libx264", 600, SIXTEEN_FRAMES),
        "long-hevc": Video("libx265", 600, SIXTEEN_FRAMES),
        "phone-hevc": Video("libx265", 20, {}),
    },
    "tiles": {
        "internvl": Tiles("GotOcr2", {"size": _square(448), "crop_to_patches": True}),
        "smolvlm": Tiles("SmolVLM", SMOLVLM),
        "idefics3": Tiles("Idefics3"),
        "llava-next": Tiles(
            "LlavaNext", {"size": {"shortest_edge": 336}, "crop_size": _square(336)}
        ),
        "onevision": Tiles("LlavaOnevision"),
        "llama4": Tiles("Llama4"),
        "mllama": Tiles("Mllama", {"size": _square(560)}),
        "deepseek-ocr": Tiles("DeepseekOcr2"),
        "lfm2": Tiles("Lfm2Vl"),
        "detr": Tiles("Detr", sizes=[(1080, 1920), (1920, 1080)] * 2),
    },
}
MEMORY_JOBS = {
    "changing-sizes": Loader(one_by_one, _from_to(192, 704), 2000),
    "large-photos": Loader(partial(one_by_one, most_pixels=1 << 24), _from_to(720, 1536), 40),
    "padded": Loader(padded_with_boxes, SHAPES, 60),
}
