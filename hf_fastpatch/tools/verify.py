"""`hf-fastpatch verify`: compares our results and our speed with upstream's."""

import re
import statistics
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from copy import deepcopy
from functools import partial
from itertools import islice
from pathlib import Path
from timeit import timeit
from typing import Any

import numpy as np
import torch
from tqdm import tqdm
from transformers import BatchFeature, ProcessorMixin
from transformers.image_utils import load_image

from ..attach.switching import disable, enable
from ..common.equality import identical
from ..common.wrapping import copy_of
from ..engines.engine import forced
from ..hub.checkpoints import (
    Checkpoint,
    MediaProcessor,
    is_fused,
    load_full_processor,
    upstream_equivalent,
)
from ..lengths.layouts import DatasetLayout
from ..lengths.readers import is_data_file
from ..lengths.shards import Sample, Shard, data_files_in
from ..lengths.turns import FILE_KEYS, JsonObject
from ..processors.explain import explain
from ..processors.inputs.images import opened
from ..report.verdicts import DELIBERATE, DIFFERENT, ONLY_OURS, SAME
from ..sources.images.files import FileImage
from ..sources.locations import Location
from ..sources.search import FileSearch, FoundFile
from ..sources.video.files import as_path
from . import Printer, describe_error
from .results import as_dict

Verdict = tuple[str, str]  # one of the words below, and the reason for it
Reader = Callable[[Sequence[Any]], list[Any]]  # from inputs to what a processor is given
FAILED = "FAILED"
NO_MEDIA = "without an image or video"
_MISMATCH = DIFFERENT, "its bytes are not upstream's"
_GENERATED = 16, 3, 1080, 1920
# A single input is timed this often. Many inputs are timed once each, as their noise evens out.
_REPEATS = 3


def _may_embed_media(path: Path, layout: DatasetLayout) -> bool:
    if path.suffix.lower() in (".parquet", ".arrow", ".tar"):
        with suppress(OSError, ValueError):  # it is not a dataset, and counts as passed over
            layout.check(Shard((path,)))
            return True
    return False


def find_inputs(
    paths: Sequence[Path], search: FileSearch, layout: DatasetLayout
) -> tuple[list[FoundFile], list[Shard]]:
    """The media files and the data files.

    In a folder with media files, a data file counts only if it may hold further ones inside it.
    """
    media, data = [], []
    for path in dict.fromkeys(paths):
        if path.is_dir():
            found = data_files_in(path)
            if not found or next(FileSearch().walk(path), None):
                media.append(path)
                found = [file for file in found if _may_embed_media(file, layout)]
            data += found
        else:
            (data if is_data_file(path) else media).append(path)
    return search.files(media), [Shard((path,)) for path in data]


def _sped_up(processor: MediaProcessor) -> AbstractContextManager[object]:
    return nullcontext() if is_fused(processor) else enable()


def _loaded(inputs: Sequence[Any]) -> list[Any]:
    """For classes that are not fused, since only some of them open image files themselves."""
    return [load_image(item) for item in inputs]


def _call(processor: MediaProcessor, inputs: Sequence[object], read: Reader = list) -> BatchFeature:
    return processor(read(inputs), return_tensors="pt")


def _as_files(source: Any, cleanup: ExitStack) -> Any:
    """Replace bytes by the path of a temporary file, because upstream does not accept bytes."""
    if isinstance(source, list):
        return [_as_files(item, cleanup) for item in source]
    is_bytes = isinstance(source, bytes)
    return cleanup.enter_context(as_path(Location("a file", source))) if is_bytes else source


class Verifier:
    """Runs inputs through a checkpoint's processors and upstream's, and adds up the times.

    It turns hf_fastpatch off in this process, so that upstream's classes run their own code.
    It is on again only during those of our calls that need it.
    """

    def __init__(self, checkpoint: Checkpoint, say: Printer) -> None:
        disable()  # under `exec`, upstream would otherwise resize with our kernel
        self._checkpoint, self._say, self._repeats = checkpoint, say, _REPEATS
        self._our_seconds = self._their_seconds = 0.0
        self._engines: Counter[str] = Counter()

    def _time(
        self,
        ours: MediaProcessor,
        theirs: MediaProcessor,
        inputs: Sequence[object],
        read: Reader = list,
    ) -> None:
        """Both have processed these inputs already, so no first-use cost is counted."""
        with _sped_up(ours):
            (record, *_) = explain(ours, read(inputs))
        self._engines[f"the {record.engine} engine ({record.reason or record.isa})"] += 1
        seconds = []
        for _ in range(self._repeats):
            with _sped_up(ours):
                our_seconds = timeit(partial(_call, ours, inputs, read), number=1)
            seconds.append((our_seconds, timeit(partial(_call, theirs, inputs, read), number=1)))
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
        with _sped_up(ours):
            actual = _call(ours, frames)
        count, _, height, width = _GENERATED
        arrays = filter(torch.is_tensor, as_dict(actual).values())
        shape = list(max(arrays, key=torch.numel, default=torch.empty(0)).shape)
        self._say(f"A batch of {count} generated {height}x{width} frames becomes {shape}")
        if not identical(actual, _call(theirs, frames)):
            self._say(": ".join(_MISMATCH))
            return False
        del actual
        self._time(ours, theirs, frames)
        self._say(*self.summary())
        with _sped_up(ours):
            (record, *_), (engine, isa) = explain(ours, frames[:1]), forced()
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
        opens_files = is_video or is_fused(ours)
        read: Reader = list if opens_files else _loaded
        theirs, refusal = upstream_equivalent(ours), None
        with _sped_up(ours):
            actual = _call(ours, inputs, read)
        try:
            same = identical(actual, _call(theirs, inputs, read))
        except Exception as error:
            same, refusal = False, re.split(r"\. |\n", describe_error(error))[0]
        if same:
            del actual
            self._time(ours, theirs, inputs, read)
            return SAME, ""
        image = None if is_video or not opens_files else opened(ours, inputs[0])
        if isinstance(image, FileImage):
            # We may decode a file differently on purpose, but all that follows has to be the same.
            if not identical(actual, _call(theirs, [image.copy()])):
                return _MISMATCH
            if image.traits and refusal is None:
                return DELIBERATE, f"upstream misreads {' and '.join(image.traits)}"
        return _MISMATCH if refusal is None else (ONLY_OURS, f"upstream says: {refusal}")

    def _full_processors(self) -> list[ProcessorMixin]:
        """Ours and upstream's. A preset has none, nor has a checkpoint without a chat template."""
        checkpoint, trust = self._checkpoint, self._checkpoint.trust_remote_code
        try:
            if checkpoint.kind == "preset":
                raise ValueError(f"{checkpoint.name} has no chat template")
            ours = load_full_processor(
                checkpoint.name, checkpoint.revision, trust_remote_code=trust
            )
        except (OSError, ValueError) as error:
            self._say(f"{' '.join(str(error).split())}, so only pictures and videos are compared")
            return []
        theirs = type(ours).from_pretrained(
            checkpoint.name, revision=checkpoint.revision or "main", trust_remote_code=trust
        )
        ours.image_processor = checkpoint.image
        theirs.image_processor = upstream_equivalent(checkpoint.image)
        return [ours, theirs]

    def _check_sample(
        self,
        sample: Sample,
        layout: DatasetLayout,
        template_kwargs: JsonObject,
        full_processors: list[ProcessorMixin],
    ) -> Verdict:
        """Compare each of the sample's files and then, if those are identical, the whole call."""
        (messages, *_), kwargs, _ = layout.read(sample)  # a pair's sides share their files
        parts = (part for message in messages for part in message["content"])
        media = [part for part in parts if part["type"] in ("image", "video")]
        with ExitStack() as cleanup:
            for part in media:
                for key in part.keys() & FILE_KEYS:
                    part[key] = _as_files(part[key], cleanup)
                    verdict = self._check_file(part[key], part["type"] == "video")
                    if verdict[0] != SAME:
                        return verdict
            if full_processors:
                ours, theirs = full_processors
                kwargs = template_kwargs | kwargs
                kwargs |= {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
                with enable():
                    actual = ours.apply_chat_template(messages, **deepcopy(kwargs))
                if not identical(actual, theirs.apply_chat_template(messages, **kwargs)):
                    return _MISMATCH
        return SAME if media else NO_MEDIA, ""

    def check_all(
        self,
        files: list[FoundFile],
        shards: list[Shard],
        layout: DatasetLayout,
        template_kwargs: JsonObject,
        limit: int | None,
    ) -> Counter[str]:
        """Check the first `limit` samples and files. Name each that differs, and count verdicts."""
        warnings.filterwarnings("ignore", "(?s)hf_fastpatch: .* on purpose")  # each is named below
        total = limit if shards else len(files[:limit])
        self._repeats = 1 if shards else max(1, _REPEATS // len(files[:limit]))
        full_processors = self._full_processors() if shards else []

        def checks() -> Iterator[tuple[str, Callable[[], Verdict]]]:
            for sample in (sample for shard in shards for sample in shard.samples()):
                name = f"{sample.file}, row {sample.row}"
                yield (
                    name,
                    partial(self._check_sample, sample, layout, template_kwargs, full_processors),
                )
            for file in files:
                yield str(file.path), partial(self._check_file, file, file.is_video)

        counts: Counter[str] = Counter()
        for name, check in tqdm(islice(checks(), limit), total=total, unit="sample", disable=None):
            try:
                verdict, reason = check()
            except Exception as error:  # one bad file must not stop the others
                verdict, reason = FAILED, describe_error(error)
            counts[verdict] += 1
            if verdict not in (SAME, NO_MEDIA):
                self._say(f"{name}: {verdict}: {reason}")
        return counts
