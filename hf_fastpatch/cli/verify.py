"""`hf-fastpatch verify`."""

import argparse
import warnings
from collections import Counter
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tqdm import tqdm

from ..attach.switching import disable
from ..common.equality import identical
from ..engines.engine import forced
from ..hub.checkpoints import Checkpoint, upstream_twin
from ..lengths.layouts import layout_from
from ..lengths.rows import is_data
from ..lengths.shards import Shard, data_files_in
from ..processors.explain import explain
from ..sources.search import Search
from ..tools.unnormalised import as_mapping
from ..tools.verdicts import (
    DELIBERATE,
    DIFFERENT,
    FAILED,
    MISMATCH,
    SAME,
    Tally,
    called,
    judge_sample,
)
from .common import checkpoint_from, complain, full_processor_from, say
from .terminal import describe

_GENERATED = 16, 3, 1080, 1920
_TURNS = 3  # for one input; many inputs even out each other's noise in one


def _data_files(path: Path) -> list[Path]:
    """A folder that holds media stands for those."""
    if not path.is_dir():
        return [path] if is_data(path) else []
    return [] if next(Search().walk(path), None) else data_files_in(path)


def _full_processors(args: argparse.Namespace, checkpoint: Checkpoint) -> tuple[Any, Any] | None:
    """Ours and upstream's. None for a checkpoint without a chat template, and for a preset."""
    try:
        ours = full_processor_from(args) if args.model else None
    except (OSError, ValueError):
        ours = None
    if ours is None:
        say(f"{checkpoint.name} has no chat template, so only pictures and videos are compared")
        return None
    theirs = type(ours).from_pretrained(args.model, revision=args.revision or "main")
    ours.image_processor, theirs.image_processor = checkpoint.image, upstream_twin(checkpoint.image)
    return ours, theirs


def _verify_generated(ours: Any) -> int:
    noise = np.random.default_rng(0).integers(0, 256, _GENERATED, np.uint8)
    frames, tally = list(torch.from_numpy(noise)), Tally(_TURNS)
    actual = called(ours, frames)
    count, _, height, width = _GENERATED
    shape = list(as_mapping(actual)["pixel_values"].shape)
    say(f"A batch of {count} generated {height}x{width} frames becomes {shape}")
    if not identical(actual, tally.expected(ours, frames)):
        say(": ".join(MISMATCH))
        return 1
    del actual
    tally.measure(ours, frames)
    say(*tally.summary())
    (record, *_), (engine, isa) = explain(ours, frames), forced()
    if (engine and engine != record.engine) or (isa and not engine and isa != record.isa):
        say(f"{FAILED}: {engine or isa} was forced, but the {record.engine} engine ran")
        return 1
    return 0


def main(args: argparse.Namespace) -> int:
    disable()  # under `exec`, upstream would otherwise resize with our kernel
    search, layout = Search(), layout_from(args)
    datasets = {path: _data_files(path) for path in args.paths}
    files = search.files([path for path, found in datasets.items() if not found])[: args.limit]
    shards = [Shard((path,)) for found in datasets.values() for path in found]
    complain(*filter(None, map(layout.recognise, shards)))
    checkpoint = checkpoint_from(args, "qwen3-vl" if args.paths else "alpamayo")
    say(
        f"Settings of {checkpoint.name}; transformers {transformers.__version__}, "
        f"torch {torch.__version__}, {torch.get_num_threads()} thread(s)",
        *search.unreadable,
    )
    if not args.paths:
        return _verify_generated(checkpoint.image)

    warnings.filterwarnings("ignore", "(?s)hf_fastpatch: .* on purpose")  # each is named below
    tally, counts = Tally(1 if shards else max(1, _TURNS // len(files))), Counter[str]()
    pair = _full_processors(args, checkpoint) if shards else None
    checks = chain(
        ((str(file.path), partial(tally.judge, checkpoint, file, file.is_video)) for file in files),
        (
            (
                f"{sample.file}, row {sample.row}",
                partial(judge_sample, tally, checkpoint, pair, layout, sample),
            )
            for shard in shards
            for sample in shard.samples()
        ),
    )
    total = args.limit if shards else len(files)
    for name, check in tqdm(islice(checks, args.limit), total=total, unit="sample", disable=None):
        try:
            verdict, reason = check()
        except Exception as error:  # one file must not cost the rest
            verdict, reason = FAILED, describe(error)
        counts[verdict] += 1
        if verdict != SAME:
            say(f"{name}: {verdict}: {reason}")
    say(*search.remarks(), *tally.summary())
    if counts[DELIBERATE]:
        say("Set HF_FASTPATCH_STRICT=1 to get upstream's result where it misreads a file.")
    others = [f"{count} {verdict}" for verdict, count in counts.items() if verdict != SAME]
    say("; ".join([f"{counts[SAME]} of {counts.total()} identical", *others]))
    return int(bool(counts[DIFFERENT] or counts[FAILED] or search.unreadable))
