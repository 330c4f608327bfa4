"""`hf-fastpatch verify`."""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from ..engines.values import same_bytes
from ..processors.explaining import explain
from .common import BAD_FILE, Processors, find_files, is_video

_TURNS = 3


def _compare(name: str, ours: Any, upstream: Any, inputs: Any, **kwargs: Any) -> bool:
    kwargs["return_tensors"] = "pt"
    (record, *_) = explain(ours, inputs, **kwargs)
    actual, expected = ours(inputs, **kwargs), upstream(inputs, **kwargs)
    same = actual.keys() == expected.keys() and all(
        same_bytes(actual[key], expected[key]) for key in expected
    )
    shape = list(actual[ours._values_key].shape)
    del actual, expected

    seconds: tuple[list[float], list[float]] = [], []
    for _ in range(_TURNS):
        for processor, taken in zip((ours, upstream), seconds, strict=True):
            start = time.perf_counter()
            processor(inputs, **kwargs)
            taken.append(time.perf_counter() - start)
    our_time, upstream_time = map(statistics.median, seconds)
    assert record.size
    print(
        f"{name}\n"
        f"  {record.size[0]}x{record.size[1]} -> {record.resized[0]}x{record.resized[1]}, "
        f"grid {list(record.grid)}, {ours._values_key} {shape}\n"
        f"  {'identical bytes' if same else 'DIFFERENT BYTES'} on the {record.engine} engine "
        f"({record.reason or record.isa}); {our_time * 1e3:.1f} ms against "
        f"{upstream_time * 1e3:.1f} ms, {upstream_time / our_time:.1f}x"
    )
    return same


def _verify_file(path: Path, processors: Processors) -> bool:
    video = is_video(path)
    ours, upstream = processors.get(video), processors.get(video, upstream=True)
    # Both get the decoded picture: upstream misreads some files, and decoding is not what is timed.
    if video:
        if not path.is_file():
            raise FileNotFoundError("no such file")
        indices = ours.sample_frames if ours.do_sample_frames else None
        frames, _ = ours.fetch_videos(str(path), sample_indices_fn=indices)
        return _compare(str(path), ours, upstream, [frames], do_sample_frames=False)
    return _compare(str(path), ours, upstream, [ours.fetch_images(path).copy()])


def main(args: argparse.Namespace) -> int:
    files = find_files(args.paths)
    processors = Processors(args, "qwen3-vl" if files else "alpamayo")
    print(
        f"Settings of {processors.name}; transformers {transformers.__version__}, "
        f"torch {torch.__version__}, {torch.get_num_threads()} thread(s)"
    )
    if not files:
        noise = np.random.default_rng(0).integers(0, 256, (16, 3, 1080, 1920), np.uint8)
        pair = processors.get(), processors.get(upstream=True)
        return int(not _compare("16 generated frames", *pair, list(torch.from_numpy(noise))))
    identical = 0
    for path, _ in files:
        try:
            identical += _verify_file(path, processors)
        except BAD_FILE as error:
            print(f"{path}\n  FAILED: {error}")
    print(f"{identical} of {len(files)} identical")
    return int(identical < len(files))
