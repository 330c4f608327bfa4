"""`hf-fastpatch run`."""

import argparse
import json
import os
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from tqdm import tqdm

from ..engines.threads import parallel_map
from .common import BAD_FILE, Found, Processors, find_files, is_video

FORMAT = "hf-fastpatch/1"


def _write(target: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{os.getpid()}.{target.name}")
    try:
        save_file(tensors, partial, metadata)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _process(file: Found, target: Path, processor: Any, dtype: str) -> None:
    if not file.path.is_file():
        raise FileNotFoundError("no such file")
    extra = {"return_metadata": True} if is_video(file.path) else {}
    result = dict(processor([str(file.path.absolute())], output_dtype=dtype, **extra))
    metadata = {"format": FORMAT, "settings": processor.to_json_string()}
    for video in result.pop("video_metadata", []):
        indices = [int(index) for index in video.frames_indices]
        metadata["video"] = json.dumps({"fps": video.fps, "frames_indices": indices})
    _write(target, result, metadata)


def main(args: argparse.Namespace) -> int:
    files, processors = find_files(args.paths), Processors(args)
    # Case is folded because the output may lie on a file system that ignores it.
    uses = Counter(str(file.relative).casefold() for file in files)
    if clashing := [str(f.path) for f in files if uses[str(f.relative).casefold()] > 1]:
        raise ValueError(
            f"files such as {', '.join(clashing[:4])} would share an output name; "
            "name their common parent folder instead, or run them separately"
        )
    args.output.mkdir(parents=True, exist_ok=True)

    with tqdm(total=len(files), unit="file", disable=None) as progress:

        def attempt(file: Found) -> bool:
            target = args.output / f"{file.relative}.safetensors"
            try:
                if target.exists() and not args.overwrite:
                    raise FileExistsError(f"{target} exists; pass --overwrite to replace it")
                _process(file, target, processors.get(is_video(file.path)), args.dtype)
                return True
            except (*BAD_FILE, SafetensorError) as error:
                progress.write(f"{file.path}: {error}", file=sys.stderr)
                return False
            finally:
                progress.update()

        # A video is large and has threads of its own, so videos go one at a time.
        images = [file for file in files if not is_video(file.path)]
        written = sum(parallel_map(attempt, images, torch.get_num_threads()))
        written += sum(attempt(file) for file in files if is_video(file.path))
    print(f"Wrote {written} of {len(files)} to {args.output}")
    return int(written < len(files))
