"""Whether our result for a file, or for a sample, is upstream's."""

import copy
import re
import statistics
import time
from collections import Counter
from contextlib import ExitStack
from functools import cache
from typing import Any

from ..cli.terminal import describe
from ..common.equality import identical
from ..hub.checkpoints import Checkpoint, upstream_twin
from ..lengths.layouts import FILE_KEYS, Layout
from ..lengths.shards import Sample
from ..processors.explain import explain
from ..processors.inputs.images import opened
from ..sources.images.files import FileImage
from ..sources.locations import Location
from ..sources.search import Found
from ..sources.video.files import as_path

Verdict = tuple[str, str]  # and its reason
SAME, DELIBERATE, ONLY_OURS = "identical", "different on purpose", "read only by us"
DIFFERENT, FAILED = "DIFFERENT", "FAILED"
MISMATCH = DIFFERENT, "its bytes are not upstream's"


def called(processor: Any, inputs: Any) -> Any:
    return processor(inputs, return_tensors="pt")


@cache
def _taking_every_frame(part: Any) -> Any:
    (twin := copy.copy(part)).do_sample_frames = False
    return twin


class Tally:
    def __init__(self, turns: int) -> None:
        self._turns, self._twin = turns, cache(upstream_twin)
        self._seconds = [0.0, 0.0]
        self._engines: Counter[str] = Counter()

    def expected(self, ours: Any, inputs: Any) -> Any:
        return called(self._twin(ours), inputs)

    def measure(self, ours: Any, inputs: Any) -> None:
        """For inputs that came out identical, and so have no first use in the way."""
        (record, *_) = explain(ours, inputs)
        self._engines[f"the {record.engine} engine ({record.reason or record.isa})"] += 1
        turns: tuple[list[float], list[float]] = [], []
        for _ in range(self._turns):
            for processor, taken in zip((ours, self._twin(ours)), turns, strict=True):
                start = time.perf_counter()
                called(processor, inputs)
                taken.append(time.perf_counter() - start)
        for index, taken in enumerate(turns):
            self._seconds[index] += statistics.median(taken)

    def judge(self, checkpoint: Checkpoint, source: Any, is_video: bool) -> Verdict:
        """On a file, or a list of frame files, which each side reads for itself."""
        ours = checkpoint.video if is_video else checkpoint.image
        paths = [source.absolute() if isinstance(source, Found) else source]
        if isinstance(source, list):  # they have no frame rate to be sampled by
            ours, paths = _taking_every_frame(ours), [paths]
        actual, refusal = called(ours, paths), None
        try:
            same = identical(actual, self.expected(ours, paths))
        except Exception as error:
            same, refusal = False, re.split(r"\. |\n", describe(error))[0]
        if same:
            del actual
            self.measure(ours, paths)
            return SAME, ""
        image = None if is_video else opened(ours, paths[0])
        if isinstance(image, FileImage):
            # The reading of the file may differ, but nothing after it.
            if not identical(actual, self.expected(ours, [image.copy()])):
                return MISMATCH
            if image.traits and refusal is None:
                return DELIBERATE, f"upstream misreads {' and '.join(image.traits)}"
        return MISMATCH if refusal is None else (ONLY_OURS, f"upstream says: {refusal}")

    def summary(self) -> list[str]:
        if not self._engines:
            return []
        ours, theirs = self._seconds
        return [
            *(f"{count} with identical bytes on {how}" for how, count in self._engines.items()),
            f"{ours * 1e3:,.1f} ms in all against upstream's {theirs * 1e3:,.1f} ms: "
            f"{theirs / ours:.1f}x",
        ]


def _as_files(source: Any, scope: ExitStack) -> Any:
    """Upstream reads no bytes."""
    if isinstance(source, list):
        return [_as_files(item, scope) for item in source]
    is_bytes = isinstance(source, bytes)
    return scope.enter_context(as_path(Location("a file", source))) if is_bytes else source


def judge_sample(
    tally: Tally, checkpoint: Checkpoint, pair: Any, layout: Layout, sample: Sample
) -> Verdict:
    """On each of its files and, if those are identical, on the whole call."""
    messages, kwargs = layout.conversation(sample)
    with ExitStack() as scope:
        for part in (part for message in messages for part in message["content"]):
            for key in part.keys() & FILE_KEYS if part["type"] in ("image", "video") else ():
                part[key] = _as_files(part[key], scope)
                verdict = tally.judge(checkpoint, part[key], part["type"] == "video")
                if verdict[0] != SAME:
                    return verdict
        kwargs |= {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        results = [processor.apply_chat_template(messages, **kwargs) for processor in pair or ()]
    return (SAME, "") if not results or identical(*results) else MISMATCH
