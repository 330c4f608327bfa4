"""`hf-fastpatch verify`."""

import argparse
import copy
import re
import statistics
import time
import warnings
from collections import Counter
from contextlib import ExitStack
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tqdm import tqdm

from ..engines.engine import forced
from ..hub.checkpoints import Checkpoint, upstream_twin
from ..integrations.switching import disable
from ..processors.explaining import explain
from ..processors.guards.conformance import same_result
from ..processors.image import opened
from ..sources.images.files import FileImage
from ..sources.locations import Location
from ..sources.video.files import as_path
from .common import checkpoint_from, complain, full_processor_from, say
from .data.layouts import FILE_KEYS, Layout, layout_from
from .data.rows import is_data
from .data.shards import Sample, Shard, data_files_in
from .search import Found, Search
from .terminal import describe
from .unnormalised import as_mapping

Verdict = tuple[str, str]  # and its reason
_GENERATED = 16, 3, 1080, 1920
_TURNS = 3  # for one input; many inputs even out each other's noise in one
_SAME, _DELIBERATE, _ONLY_OURS = "identical", "different on purpose", "read only by us"
_DIFFERENT, _FAILED = "DIFFERENT", "FAILED"
_MISMATCH = _DIFFERENT, "its bytes are not upstream's"


def _call(processor: Any, inputs: Any) -> Any:
    return processor(inputs, return_tensors="pt")


@cache
def _taking_every_frame(part: Any) -> Any:
    (twin := copy.copy(part)).do_sample_frames = False
    return twin


class _Tally:
    def __init__(self, turns: int) -> None:
        self._turns, self._twin = turns, cache(upstream_twin)
        self._seconds = [0.0, 0.0]
        self._engines: Counter[str] = Counter()

    def expected(self, ours: Any, inputs: Any) -> Any:
        return _call(self._twin(ours), inputs)

    def measure(self, ours: Any, inputs: Any) -> None:
        """For inputs that came out identical, and so have no first use in the way."""
        (record, *_) = explain(ours, inputs)
        self._engines[f"the {record.engine} engine ({record.reason or record.isa})"] += 1
        turns: tuple[list[float], list[float]] = [], []
        for _ in range(self._turns):
            for processor, taken in zip((ours, self._twin(ours)), turns, strict=True):
                start = time.perf_counter()
                _call(processor, inputs)
                taken.append(time.perf_counter() - start)
        for index, taken in enumerate(turns):
            self._seconds[index] += statistics.median(taken)

    def judge(self, checkpoint: Checkpoint, source: Any, is_video: bool) -> Verdict:
        """On a file, or a list of frame files, which each side reads for itself."""
        ours = checkpoint.video if is_video else checkpoint.image
        paths = [source.absolute() if isinstance(source, Found) else source]
        if isinstance(source, list):  # they have no frame rate to be sampled by
            ours, paths = _taking_every_frame(ours), [paths]
        actual, refusal = _call(ours, paths), None
        try:
            same = same_result(actual, self.expected(ours, paths))
        except Exception as error:
            same, refusal = False, re.split(r"\. |\n", describe(error))[0]
        if same:
            del actual
            self.measure(ours, paths)
            return _SAME, ""
        image = None if is_video else opened(ours, paths[0])
        if isinstance(image, FileImage):
            # The reading of the file may differ, but nothing after it.
            if not same_result(actual, self.expected(ours, [image.copy()])):
                return _MISMATCH
            if image.traits and refusal is None:
                return _DELIBERATE, f"upstream misreads {' and '.join(image.traits)}"
        return _MISMATCH if refusal is None else (_ONLY_OURS, f"upstream says: {refusal}")

    def summary(self) -> list[str]:
        if not self._engines:
            return []
        ours, theirs = self._seconds
        return [
            *(f"{count} with identical bytes on {how}" for how, count in self._engines.items()),
            f"{ours * 1e3:,.1f} ms in all against upstream's {theirs * 1e3:,.1f} ms: "
            f"{theirs / ours:.1f}x",
        ]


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


def _as_files(source: Any, scope: ExitStack) -> Any:
    """Upstream reads no bytes."""
    if isinstance(source, list):
        return [_as_files(item, scope) for item in source]
    is_bytes = isinstance(source, bytes)
    return scope.enter_context(as_path(Location("a file", source))) if is_bytes else source


def _judge_sample(
    tally: _Tally, checkpoint: Checkpoint, pair: Any, layout: Layout, sample: Sample
) -> Verdict:
    """On each of its files and, if those are identical, on the whole call."""
    messages, kwargs = layout.conversation(sample)
    with ExitStack() as scope:
        for part in (part for message in messages for part in message["content"]):
            for key in part.keys() & FILE_KEYS if part["type"] in ("image", "video") else ():
                part[key] = _as_files(part[key], scope)
                verdict = tally.judge(checkpoint, part[key], part["type"] == "video")
                if verdict[0] != _SAME:
                    return verdict
        kwargs |= {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        results = [processor.apply_chat_template(messages, **kwargs) for processor in pair or ()]
    return (_SAME, "") if not results or same_result(*results) else _MISMATCH


def _verify_generated(ours: Any) -> int:
    noise = np.random.default_rng(0).integers(0, 256, _GENERATED, np.uint8)
    frames, tally = list(torch.from_numpy(noise)), _Tally(_TURNS)
    actual = _call(ours, frames)
    count, _, height, width = _GENERATED
    shape = list(as_mapping(actual)["pixel_values"].shape)
    say(f"A batch of {count} generated {height}x{width} frames becomes {shape}")
    if not same_result(actual, tally.expected(ours, frames)):
        say(": ".join(_MISMATCH))
        return 1
    del actual
    tally.measure(ours, frames)
    say(*tally.summary())
    (record, *_), (engine, isa) = explain(ours, frames), forced()
    if (engine and engine != record.engine) or (isa and not engine and isa != record.isa):
        say(f"{_FAILED}: {engine or isa} was forced, but the {record.engine} engine ran")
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
    tally, counts = _Tally(1 if shards else max(1, _TURNS // len(files))), Counter[str]()
    pair = _full_processors(args, checkpoint) if shards else None
    checks = chain(
        ((str(file.path), partial(tally.judge, checkpoint, file, file.is_video)) for file in files),
        (
            (
                f"{sample.file}, row {sample.row}",
                partial(_judge_sample, tally, checkpoint, pair, layout, sample),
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
            verdict, reason = _FAILED, describe(error)
        counts[verdict] += 1
        if verdict != _SAME:
            say(f"{name}: {verdict}: {reason}")
    say(*search.remarks(), *tally.summary())
    if counts[_DELIBERATE]:
        say("Set HF_FASTPATCH_STRICT=1 to get upstream's result where it misreads a file.")
    others = [f"{count} {verdict}" for verdict, count in counts.items() if verdict != _SAME]
    say("; ".join([f"{counts[_SAME]} of {counts.total()} identical", *others]))
    return int(bool(counts[_DIFFERENT] or counts[_FAILED] or search.unreadable))
