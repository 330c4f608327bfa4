"""TRL's collator on a Parquet dataset. Arguments: the route, the checkpoint, the photos."""

import sys
from pathlib import Path
from typing import Any

import datasets
from made_pictures import encoded, screenshot
from transformers import AutoProcessor
from trl.trainer import sft_trainer  # type: ignore[import-not-found]

MESSAGES = [{"role": "user", "content": "What is this?"}, {"role": "assistant", "content": "This."}]


def stored(files: list[bytes], path: str) -> datasets.Dataset:
    rows = [{"messages": MESSAGES, "images": [{"bytes": file, "path": None}]} for file in files]
    images = datasets.List(datasets.Image())
    datasets.Dataset.from_list(rows).cast_column("images", images).to_parquet(path)
    return datasets.Dataset.from_parquet(path)


def collator(checkpoint: str) -> Any:
    processor = AutoProcessor.from_pretrained(checkpoint)
    return sft_trainer.DataCollatorForVisionLanguageModeling(processor)


def main(route: str, checkpoint: str, *names: str) -> None:
    collate = collator(checkpoint)
    files = {
        "photo": [Path(name).read_bytes() for name in names],
        "screenshot": [encoded(screenshot(Path(name)), "PNG") for name in names],
    }
    for kind in files:
        dataset = stored(files[kind], f"{kind}.parquet")
        for index in range(len(dataset)):
            collate([dataset[index]])


if __name__ == "__main__":
    main(*sys.argv[1:])
