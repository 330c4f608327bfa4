"""`hf-fastpatch scan`: counts the tokens of every sample of a dataset, in worker processes."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from operator import countOf
from pathlib import Path

from tqdm import tqdm
from transformers import ProcessorMixin

from ..attach.switching import enable
from ..common.threads import cores
from ..hub.checkpoints import load_full_processor
from ..lengths.accounting import TemplateCheck
from ..lengths.counting import ids_of
from ..lengths.layouts import ColumnUsage, DatasetLayout, describe_usage
from ..lengths.readers import import_optional, is_data_file, row_count
from ..lengths.result_file import FORMAT, Journal, SampleLength, metadata_in, open_journal
from ..lengths.rule import CountingRule
from ..lengths.shards import Sample, Shard, file_states, shards_of
from ..lengths.turns import JsonObject, parts_in
from ..processors.class_state import state_of
from ..processors.configs import settings_of
from ..processors.full import parts_of
from ..processors.inputs.images import loader_for
from ..report.switches import is_strict
from ..sources.images.files import open_image
from ..sources.search import FileSearch
from . import Printer, describe_error, workers
from .results import made_by

_SAMPLES_PER_CHUNK, _BYTES_PER_CHUNK = 64, 16 << 20
_REMARKS_SHOWN = 5
Counted = tuple[SampleLength, ColumnUsage | None]


def _as_utf8(value: object) -> str:
    """Arrow stores only valid UTF-8, which a file's name need not be."""
    return str(value).encode(errors="backslashreplace").decode()


def _failed(sample: Sample, error: str = "it crashed the process that read it") -> Counted:
    return SampleLength(_as_utf8(sample.file), sample.row, None, None, _as_utf8(error)), None


@dataclass
class SampleCounter:
    """What a worker calls with each chunk of samples, whether on this machine or on Ray."""

    processor: ProcessorMixin
    layout: DatasetLayout
    template_kwargs: JsonObject
    decode: bool
    rule: CountingRule

    @cached_property
    def _vision_ids(self) -> set[int]:
        # The tokenizer is asked first, because the id on Gemma 3's processor starts an image.
        owners = self.processor.tokenizer, self.processor
        found = (
            next(
                (i for o in owners if (i := getattr(o, f"{kind}_token_id", None)) is not None), None
            )
            for kind in ("image", "video")
        )
        return {number for number in found if number is not None}

    def _open_images(self, messages: list[JsonObject]) -> None:
        """Turn bytes into images for a processor that is not fused, since it does not take them."""
        cls: type = type(self.processor.image_processor)
        for part in parts_in(messages):
            if isinstance(part.get("image"), bytes) and not state_of(cls):
                part["image"] = open_image(part["image"], loader_for(cls))

    @cached_property
    def _template(self) -> TemplateCheck:
        return TemplateCheck(self.processor)

    def _ids(self, messages: list[JsonObject], kwargs: JsonObject) -> list[int]:
        kwargs = self.template_kwargs | kwargs
        self._template.require_all(messages, kwargs)
        self._open_images(messages)
        messages, kwargs = self.rule.applied(self.processor, messages, kwargs, self.decode)
        return ids_of(self.processor, messages, kwargs, self.decode)

    def _length(self, sample: Sample) -> Counted:
        try:
            sides, kwargs, usage = self.layout.read(sample)
            ids = max((self._ids(messages, kwargs) for messages in sides), key=len)
        except Exception as error:  # one bad sample must not stop the others
            return _failed(sample, describe_error(error))
        vision_tokens = sum(map(ids.count, self._vision_ids))
        return SampleLength(_as_utf8(sample.file), sample.row, len(ids), vision_tokens, None), usage

    def __call__(self, samples: list[Sample]) -> list[Counted]:
        enable()  # this runs only in worker processes, so it need not be undone
        return list(map(self._length, samples))

    def settings(self) -> JsonObject:
        """All that the counts depend on, apart from the data and the libraries' versions."""
        processor, layout = self.processor, self.layout
        text = processor.chat_template, sorted(processor.tokenizer.get_vocab().items())
        return {
            "decode": self.decode,
            "kwargs": self.template_kwargs,
            "rule": self.rule.settings(),
            "processors": [settings_of(each) for each in parts_of(processor) if each is not None],
            "template_and_vocabulary": hashlib.sha256(json.dumps(text).encode()).hexdigest(),
            "columns": layout.named_columns,
            "convert": layout.converter_digest(),
            "media_root": layout.media_root and str(layout.media_root),
            "fetch_urls": layout.fetch_urls,
            "strict": is_strict(),
        }


def _size_of(value: object) -> int:
    """Roughly how many bytes of text and media a row holds."""
    if isinstance(value, (dict, list, tuple)):
        return sum(map(_size_of, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, (bytes, str)) else 0


def _chunks(base: Path, shard: Shard) -> Iterator[list[Sample]]:
    chunk, size = [], 0
    for sample in shard.samples(base):
        chunk.append(sample)
        size += _size_of(sample.content)
        if len(chunk) == _SAMPLES_PER_CHUNK or size > _BYTES_PER_CHUNK:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _survey(
    shards: Iterator[Shard], layout: DatasetLayout, warn: Printer
) -> tuple[str, int | None]:
    """Check each file's layout before any work starts.

    Returns a digest of the files' names, sizes and times, and the number of samples if it is known.
    """
    digest, total, is_known, remarks = hashlib.sha256(), 0, True, list[str]()
    for shard in shards:
        count: int | None = len(shard.paths)
        if is_data_file(shard.paths[0]):
            remarks += filter(None, [layout.check(shard)])
            count = row_count(shard.paths[0])
        total, is_known = total + (count or 0), is_known and count is not None
        digest.update(file_states(shard))
    warn(*remarks[:_REMARKS_SHOWN])
    return digest.hexdigest(), total if is_known else None


def _remaining(shards: Iterator[Shard], journal: Journal) -> tuple[Iterator[Shard], int]:
    """The shards from the first sample that the journal lacks, and how many samples it has."""
    done, last = 0, None
    for batch in journal.saved_batches():
        done, last = done + len(batch), batch.slice(len(batch) - 1).to_pylist()[0]
    if last is None:
        return shards, 0
    # A file comes twice if both it and its folder were named, so the rows decide which time it was.
    batches = (batch.to_pydict() for batch in journal.saved_batches())
    places = (place for batch in batches for place in zip(batch["file"], batch["row"], strict=True))
    visits = countOf(places, (last["file"], last["row"]))
    for shard in shards:
        visits -= last["file"] in (names := [_as_utf8(path) for path in shard.paths])
        if not visits:
            rest = shard._replace(start=names.index(last["file"]) + last["row"] + 1)
            return chain([rest], shards), done
    raise FileNotFoundError(f"{last['file']} has gone; run the command again")


def scan_datasets(
    paths: Sequence[Path],
    output: Path,
    model: str,
    layout: DatasetLayout,
    *,
    revision: str | None,
    min_pixels: int | None,
    max_pixels: int | None,
    rule: CountingRule,
    trust_remote_code: bool,
    template_kwargs: JsonObject,
    decode: bool,
    processes: int | None,
    ray_address: str | None,
    overwrite: bool,
    warn: Printer,
    say: Printer,
) -> FileSearch:
    """Write each sample's length to `output`, or resume doing so after an interrupt.

    It runs on Ray unless `ray_address` is None. The result tells which files were left out.
    """
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # each core has a process already
    import_optional("pyarrow")  # if it is missing, say so before the work and not after it
    earlier, search = metadata_in(output), FileSearch()
    if os.path.lexists(output) and not earlier:
        raise FileExistsError(f"{output} exists, and is not a result of scan; name another output")
    source, total = _survey(shards_of(paths, search), layout, warn)
    warn(*search.unreadable)
    processor = load_full_processor(
        model, revision, min_pixels, max_pixels, trust_remote_code=trust_remote_code
    )
    rule.configure(processor, template_kwargs)
    counter = SampleCounter(processor, layout, template_kwargs, decode, rule)
    checkpoint = {"model": model, "revision": revision, "trust_remote_code": trust_remote_code}
    settings = json.dumps(checkpoint | counter.settings())
    metadata = {"format": FORMAT, "source": source, "settings": settings, "made_by": made_by()}
    if earlier and not overwrite:
        if earlier != metadata:
            raise FileExistsError(
                f"{output} is of other data, settings or versions; pass --overwrite to replace it"
            )
        warn(f"{output} is complete. If media files have changed since, pass --overwrite.")
        return search

    with open_journal(output, metadata) as journal:
        shards, done = _remaining(shards_of(paths, FileSearch()), journal)
        chunks_of = partial(_chunks, layout.base)
        if ray_address is None:
            chunks = chain.from_iterable(map(chunks_of, shards))
            rows = workers.on_this_machine(counter, chunks, processes or cores(), _failed)
        else:
            rows = workers.on_ray(counter, list(shards), chunks_of, ray_address)
        if done:
            warn(f"Resuming after {done:,} samples")
        usages = set[ColumnUsage]()
        with closing(rows), tqdm(total=total, initial=done, unit=" samples", disable=None) as bar:
            for counted in rows:
                journal.add([length for length, _ in counted])
                usages.update(usage for _, usage in counted if usage)
                bar.update(len(counted))
    say(*describe_usage(usages))
    return search
