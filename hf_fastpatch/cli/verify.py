"""`hf-fastpatch verify`."""

import argparse
import re
import statistics
import time
import warnings
from collections import Counter
from functools import cache
from typing import Any

import numpy as np
import torch
import transformers
from tqdm import tqdm

from ..engines.engine import forced
from ..hub.checkpoints import upstream_twin
from ..integrations.switching import disable
from ..processors.explaining import explain
from ..processors.guards.conformance import same_result
from ..processors.image import opened
from ..sources.images.files import FileImage
from .common import checkpoint_from, say
from .search import Found, Search
from .terminal import describe
from .unnormalised import as_mapping

_GENERATED = 16, 3, 1080, 1920
_TURNS = 3  # for one input; many inputs even out each other's noise in one
_SAME, _DELIBERATE, _ONLY_OURS = "identical", "different on purpose", "read only by us"
_DIFFERENT, _FAILED = "DIFFERENT", "FAILED"
_MISMATCH = _DIFFERENT, "its bytes are not upstream's"


def _call(processor: Any, inputs: Any) -> Any:
    return processor(inputs, return_tensors="pt")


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

    def judge(self, ours: Any, file: Found) -> tuple[str, str]:
        """The verdict on a file, which each side reads for itself, and its reason."""
        paths = [file.absolute()]
        actual, refusal = _call(ours, paths), None
        try:
            same = same_result(actual, self.expected(ours, paths))
        except Exception as error:
            same, refusal = False, re.split(r"\. |\n", describe(error))[0]
        if same:
            del actual
            self.measure(ours, paths)
            return _SAME, ""
        image = None if file.is_video else opened(ours, paths[0])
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
    search = Search(args.paths)
    files = search.files
    checkpoint = checkpoint_from(args, "qwen3-vl" if files else "alpamayo")
    say(
        f"Settings of {checkpoint.name}; transformers {transformers.__version__}, "
        f"torch {torch.__version__}, {torch.get_num_threads()} thread(s)",
        *search.unreadable,
    )
    if not files:
        return _verify_generated(checkpoint.image)

    warnings.filterwarnings("ignore", "(?s)hf_fastpatch: .* on purpose")  # each is named below
    tally, counts = _Tally(max(1, _TURNS // len(files))), Counter[str]()
    for file in tqdm(files, unit="file", disable=None):
        try:
            ours = checkpoint.video if file.is_video else checkpoint.image
            verdict, reason = tally.judge(ours, file)
        except Exception as error:  # one file must not cost the rest
            verdict, reason = _FAILED, describe(error)
        counts[verdict] += 1
        if verdict != _SAME:
            say(f"{file.path}: {verdict}: {reason}")
    say(*search.remarks(), *tally.summary())
    if counts[_DELIBERATE]:
        say("Set HF_FASTPATCH_STRICT=1 to get upstream's result where it misreads a file.")
    others = [f"{count} {verdict}" for verdict, count in counts.items() if verdict != _SAME]
    say("; ".join([f"{counts[_SAME]} of {len(files)} identical", *others]))
    return int(bool(counts[_DIFFERENT] or counts[_FAILED] or search.unreadable))
