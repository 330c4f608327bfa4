"""`hf-fastpatch verify`: compares our results and our speed with upstream's."""

import re
import statistics
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from timeit import timeit
from typing import Any

import numpy as np
import torch
from tqdm import tqdm
from transformers import BatchFeature, ProcessorMixin

from ..attach.switching import disable
from ..common.equality import identical
from ..common.wrapping import copy_of
from ..engines.engine import forced
from ..hub.checkpoints import Checkpoint, MediaProcessor, load_full_processor, upstream_equivalent
from ..lengths.layouts import FILE_KEYS, DatasetLayout
from ..lengths.readers import is_data_file
from ..lengths.shards import Sample, Shard, data_files_in
from ..processors.explain import explain
from ..processors.inputs.images import opened
from ..sources.images.files import FileImage
from ..sources.locations import Location
from ..sources.search import FileSearch, FoundFile
from ..sources.video.files import as_path
from . import Printer, describe_error
from .results import as_dict

Verdict = tuple[str, str]  # one of the five words below, and the reason for it
SAME, DELIBERATE, ONLY_OURS = "identical", "different on purpose", "read only by us"
DIFFERENT, FAILED = "DIFFERENT", "FAILED"
_MISMATCH = DIFFERENT, "its bytes are not upstream's"
_GENERATED = 16, 3, 1080, 1920
# A single input is timed this often. Many inputs are timed once each, as their noise evens out.
_REPEATS = 3


def find_inputs(paths: Sequence[Path], search: FileSearch) -> tuple[list[FoundFile], list[Shard]]:
    """The media files and the data files. A folder's data files count only if it has no media."""
    media, data = [], []
    for path in dict.fromkeys(paths):
        if path.is_dir():
            found = [] if next(FileSearch().walk(path), None) else data_files_in(path)
        else:
            found = [path] if is_data_file(path) else []
        data += found
        media += [] if found else [path]
    return search.files(media), [Shard((path,)) for path in data]


def _call(processor: MediaProcessor, inputs: Sequence[object]) -> BatchFeature:
    return processor(inputs, return_tensors="pt")


def _as_files(source: Any, cleanup: ExitStack) -> Any:
    """Replace bytes by the path of a temporary file, because upstream does not accept bytes."""
    if isinstance(source, list):
        return [_as_files(item, cleanup) for item in source]
    is_bytes = isinstance(source, bytes)
    return cleanup.enter_context(as_path(Location("a file", source))) if is_bytes else source


class Verifier:
    """Runs inputs through a checkpoint's processors and upstream's, and adds up the times.

    It turns hf_fastpatch off in this process, so that upstream's classes run their own code.
    """

    def __init__(self, checkpoint: Checkpoint, say: Printer) -> None:
        disable()  # under `exec`, upstream would otherwise resize with our kernel
        self._checkpoint, self._say, self._repeats = checkpoint, say, _REPEATS
        self._our_seconds = self._their_seconds = 0.0
        self._engines: Counter[str] = Counter()

    def _time(self, ours: MediaProcessor, theirs: MediaProcessor, inputs: Sequence[object]) -> None:
        """Both have processed these inputs already, so no first-use cost is counted."""
        (record, *_) = explain(ours, inputs)
        self._engines[f"the {record.engine} engine ({record.reason or record.isa})"] += 1
        calls = partial(_call, ours, inputs), partial(_call, theirs, inputs)
        seconds = [[timeit(call, number=1) for call in calls] for _ in range(self._repeats)]
        self._our_seconds += statistics.median(pair[0] for pair in seconds)
        self._their_seconds += statistics.median(pair[1] for pair in seconds)

    def summary(self) -> list[str]:
        """Lines that say which engines ran, and how long each side took."""
        if not self._engines:
            return []
        ours, theirs = self._our_seconds, self._their_seconds
        return [
            *(f"{count} with identical bytes on {how}" for how, count in self._engines.items()),
            f"{ours * 1e3:,.1f} ms in all against upstream's {theirs * 1e3:,.1f} ms: "
            f"{theirs / ours:.1f}x",
        ]

    def check_generated_batch(self) -> bool:
        """Whether a batch of noise gives upstream's result, on any engine that was forced."""
        ours, theirs = self._checkpoint.image, upstream_equivalent(self._checkpoint.image)
        noise = np.random.default_rng(0).integers(0, 256, _GENERATED, np.uint8)
        frames = list(torch.from_numpy(noise))
        actual = _call(ours, frames)
        count, _, height, width = _GENERATED
        shape = list(as_dict(actual)["pixel_values"].shape)
        self._say(f"A batch of {count} generated {height}x{width} frames becomes {shape}")
        if not identical(actual, _call(theirs, frames)):
            self._say(": ".join(_MISMATCH))
            return False
        del actual
        self._time(ours, theirs, frames)
        self._say(*self.summary())
        (record, *_), (engine, isa) = explain(ours, frames), forced()
        if (engine and engine != record.engine) or (isa and not engine and isa != record.isa):
            self._say(f"{FAILED}: {engine or isa} was forced, but the {record.engine} engine ran")
            return False
        return True

    def _check_file(self, source: FoundFile | str | list[str], is_video: bool) -> Verdict:
        """`source` is a file, or a list of a video's frame files. Each side reads it for itself."""
        ours = self._checkpoint.processor_for(is_video)
        inputs: list[Any] = [source.absolute() if isinstance(source, FoundFile) else source]
        if isinstance(source, list):  # frame files have no frame rate to sample them by
            ours, inputs = copy_of(ours, do_sample_frames=False), [inputs]
        actual, theirs, refusal = _call(ours, inputs), upstream_equivalent(ours), None
        try:
            same = identical(actual, _call(theirs, inputs))
        except Exception as error:
            same, refusal = False, re.split(r"\. |\n", describe_error(error))[0]
        if same:
            del actual
            self._time(ours, theirs, inputs)
            return SAME, ""
        image = None if is_video else opened(ours, inputs[0])
        if isinstance(image, FileImage):
            # We may decode a file differently on purpose, but all that follows has to be the same.
            if not identical(actual, _call(theirs, [image.copy()])):
                return _MISMATCH
            if image.traits and refusal is None:
                return DELIBERATE, f"upstream misreads {' and '.join(image.traits)}"
        return _MISMATCH if refusal is None else (ONLY_OURS, f"upstream says: {refusal}")

    def _full_processors(self) -> list[ProcessorMixin]:
        """Ours and upstream's. A preset has none, nor has a checkpoint without a chat template."""
        checkpoint, ours = self._checkpoint, None
        if checkpoint.kind != "preset":
            with suppress(OSError, ValueError):
                ours = load_full_processor(checkpoint.name, checkpoint.revision)
        if ours is None:
            self._say(
                f"{checkpoint.name} has no chat template, so only pictures and videos are compared"
            )
            return []
        theirs = type(ours).from_pretrained(checkpoint.name, revision=checkpoint.revision or "main")
        ours.image_processor = checkpoint.image
        theirs.image_processor = upstream_equivalent(checkpoint.image)
        return [ours, theirs]

    def _check_sample(
        self, sample: Sample, layout: DatasetLayout, full_processors: list[ProcessorMixin]
    ) -> Verdict:
        """Compare each of the sample's files and then, if those are identical, the whole call."""
        messages, kwargs = layout.conversation(sample)
        with ExitStack() as cleanup:
            for part in (part for message in messages for part in message["content"]):
                for key in part.keys() & FILE_KEYS if part["type"] in ("image", "video") else ():
                    part[key] = _as_files(part[key], cleanup)
                    verdict = self._check_file(part[key], part["type"] == "video")
                    if verdict[0] != SAME:
                        return verdict
            kwargs |= {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
            results = [each.apply_chat_template(messages, **kwargs) for each in full_processors]
        return (SAME, "") if not results or identical(*results) else _MISMATCH

    def check_all(
        self, files: list[FoundFile], shards: list[Shard], layout: DatasetLayout, limit: int | None
    ) -> Counter[str]:
        """Check the first `limit` files and samples. Name each that differs, and count verdicts."""
        warnings.filterwarnings("ignore", "(?s)hf_fastpatch: .* on purpose")  # each is named below
        total = limit if shards else len(files[:limit])
        self._repeats = 1 if shards else max(1, _REPEATS // len(files[:limit]))
        full_processors = self._full_processors() if shards else []

        def checks() -> Iterator[tuple[str, Callable[[], Verdict]]]:
            for file in files:
                yield str(file.path), partial(self._check_file, file, file.is_video)
            for sample in (sample for shard in shards for sample in shard.samples()):
                name = f"{sample.file}, row {sample.row}"
                yield name, partial(self._check_sample, sample, layout, full_processors)

        counts: Counter[str] = Counter()
        for name, check in tqdm(islice(checks(), limit), total=total, unit="sample", disable=None):
            try:
                verdict, reason = check()
            except Exception as error:  # one bad file must not stop the others
                verdict, reason = FAILED, describe_error(error)
            counts[verdict] += 1
            if verdict != SAME:
                self._say(f"{name}: {verdict}: {reason}")
        return counts
