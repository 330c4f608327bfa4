"""Writes the CPU time of a trainer's whole DataLoader, and its batches' digests, to `loader.json`.

`compare.py --loaders` runs it in the tool's environment. Arguments: the tool, then the arguments of
its training command, or else the checkpoint and the data file.
"""

import json
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import psutil  # type: ignore[import-untyped]
import torch
from probe import digests, leaves
from torch.utils.data import DataLoader
from transformers import AutoProcessor

BATCH_SIZE, TIMED_EPOCHS = 4, 3


def cpu_seconds() -> float:
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(times.user + times.system for times in map(psutil.Process.cpu_times, processes))


def measure(dataset: Any, collate: Callable[..., Any], kind: type = DataLoader) -> None:
    """The workers persist, and are idle between epochs, so an epoch's time is all its own."""
    loader = kind(dataset, BATCH_SIZE, collate_fn=collate, num_workers=2, persistent_workers=True)
    batches = [dict(digests(batch)) for batch in loader]  # this epoch is also the warm-up
    start = cpu_seconds()
    for _ in range(TIMED_EPOCHS):
        for batch in loader:
            for _, value in leaves(batch):
                if isinstance(value, torch.Tensor):
                    value.flatten()[::512].sum()  # a trainer pays for mapping each page
    seconds = (cpu_seconds() - start) / (TIMED_EPOCHS * len(dataset))
    batches += [dict(digests(batch)) for batch in loader]  # by now in buffers that are reused
    if not all(any("pixel_values" in path for path in batch) for batch in batches):
        sys.exit("a batch has no pixels")
    Path("loader.json").write_text(json.dumps({"seconds": seconds, "batches": batches}))


class Conversations(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """As in Qwen's own recipe, each sample is processed alone and the collator joins them."""

    def __init__(self, checkpoint: str, file: str) -> None:
        self.processor = AutoProcessor.from_pretrained(checkpoint)
        self.photos = [row["images"][0] for row in json.loads(Path(file).read_text())]

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        photo = {"type": "image", "image": self.photos[index]}
        messages = [
            {"role": "user", "content": [photo, {"type": "text", "text": "What is this?"}]},
            {"role": "assistant", "content": [{"type": "text", "text": f"Sample {index}."}]},
        ]
        return self.processor.apply_chat_template(
            messages, tokenize=True, return_dict=True, return_tensors="pt"
        )

    @staticmethod
    def collate(samples: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        tokens = [sample["input_ids"][0] for sample in samples]
        batch = {"input_ids": torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True)}
        for key in "pixel_values", "image_grid_thw":
            batch[key] = torch.cat([sample[key] for sample in samples])
        return batch


def qwen(checkpoint: str, file: str) -> None:
    measure(Conversations(checkpoint, file), Conversations.collate)


def trl(checkpoint: str, file: str) -> None:
    from trl_batches import collator, stored

    photos = [Path(row["images"][0]).read_bytes() for row in json.loads(Path(file).read_text())]
    measure(stored(photos, "photos.parquet"), collator(checkpoint))


def verl(checkpoint: str, file: str) -> None:
    from torchdata.stateful_dataloader import StatefulDataLoader  # type: ignore[import-not-found]
    from verl.utils.dataset.dataset_utils import SFTTensorCollator
    from verl_epoch import load_dataset

    measure(load_dataset(checkpoint, file), SFTTensorCollator("no_padding"), StatefulDataLoader)


def training(module: str, function: str, *arguments: str) -> None:
    """Lets the tool set up its training, and takes over when that asks for its first batch."""

    def take_over(loader: DataLoader[Any]) -> None:
        patch.stop()
        measure(loader.dataset, loader.collate_fn)
        sys.exit()

    patch = mock.patch.object(DataLoader, "__iter__", take_over)
    patch.start()
    sys.argv[1:] = arguments
    getattr(import_module(module), function)()


if __name__ == "__main__":
    tool, *arguments = sys.argv[1:]
    if tool == "llama-factory":
        training("llamafactory.train.tuner", "run_exp", *arguments)
    elif tool == "ms-swift":
        training("swift.pipelines", "sft_main", *arguments)
    else:
        {"qwen": qwen, "trl": trl, "verl": verl}[tool](*arguments)
