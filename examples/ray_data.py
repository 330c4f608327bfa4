"""Preprocess a folder of images on a Ray cluster, into Parquet.

    python examples/ray_data.py CHECKPOINT IMAGE_FOLDER OUTPUT_FOLDER

Ray joins the cluster that RAY_ADDRESS names, or starts a local one. On a cluster, install
hf_fastpatch on every node and use folders that all of them see.
"""

import sys
from pathlib import Path
from typing import Any

import ray
from transformers import AutoImageProcessor

import hf_fastpatch


def preprocess(row: dict[str, Any], processor: Any) -> dict[str, Any]:
    result = processor(row["path"], return_tensors="np")
    return {
        "path": row["path"],
        "pixel_values": result["pixel_values"].tobytes(),  # float32, one row per patch
        "image_grid_thw": result["image_grid_thw"][0].tolist(),
    }


def main(checkpoint: str, images: str, output: str) -> None:
    # The processor reaches the workers by pickle, so they need no call to enable().
    processor = hf_fastpatch.swap_in(AutoImageProcessor.from_pretrained(checkpoint))
    rows = [{"path": str(path.resolve())} for path in sorted(Path(images).iterdir())]
    dataset = ray.data.from_items(rows).map(preprocess, fn_kwargs={"processor": processor})
    dataset.write_parquet(str(Path(output).resolve()))


if __name__ == "__main__":
    main(*sys.argv[1:])
