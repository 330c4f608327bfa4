"""`hf-fastpatch scan`."""

import argparse
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..hub.checkpoints import settings_of
from ..integrations import workers
from ..lengths.layouts import Layout, layout_from
from ..lengths.measuring import Measure, as_text, failed
from ..lengths.result_file import FORMAT, Journal, Stamp, journal_for, stamp_in
from ..lengths.rows import extra, is_data, row_count
from ..lengths.shards import Sample, Shard, shards_of
from ..lengths.summary import summary
from ..processors.full import parts_of
from ..report.switches import is_strict
from ..sources.search import Search
from .common import complain, full_processor_from, made_by, say

_SAMPLES_IN_A_CHUNK, _BYTES_IN_A_CHUNK = 64, 16 << 20
_REMARKS_SHOWN = 5


def _weight(value: Any) -> int:
    if isinstance(value, (dict, list, tuple)):
        return sum(map(_weight, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, (bytes, str)) else 0


def _chunks(base: Path, shard: Shard) -> Iterator[list[Sample]]:
    chunk, weight = [], 0
    for sample in shard.samples(base):
        chunk.append(sample)
        weight += _weight(sample.content)
        if len(chunk) == _SAMPLES_IN_A_CHUNK or weight > _BYTES_IN_A_CHUNK:
            yield chunk
            chunk, weight = [], 0
    if chunk:
        yield chunk


def _survey(paths: list[Path], search: Search, layout: Layout) -> tuple[str, int | None]:
    """Checks each file's layout. Returns a digest of the files' state, and any count of samples."""
    digest, total, is_counted, remarks = hashlib.sha256(), 0, True, list[str]()
    for shard in shards_of(paths, search):
        count: int | None = len(shard.paths)
        if is_data(shard.paths[0]):
            remarks += filter(None, [layout.recognise(shard)])
            count = row_count(shard.paths[0])
        total, is_counted = total + (count or 0), is_counted and count is not None
        for path in shard.paths:
            state = os.stat(path) if os.path.exists(path) else os.lstat(path)
            digest.update(os.fsencode(f"{path}\0{state.st_size}\0{state.st_mtime_ns}\0"))
    complain(*remarks[:_REMARKS_SHOWN], *search.unreadable)
    return digest.hexdigest(), total if is_counted else None


def _stamp(args: argparse.Namespace, measure: Measure, source: str) -> Stamp:
    processor, layout = measure.processor, measure.layout
    text = processor.chat_template, sorted(processor.tokenizer.get_vocab().items())
    settings = {
        **{name: getattr(args, name) for name in ("model", "revision", "decode", "kwargs")},
        "processors": [settings_of(part) for part in parts_of(processor) if part is not None],
        "template_and_vocabulary": hashlib.sha256(json.dumps(text).encode()).hexdigest(),
        "columns": layout.named_columns,
        "media_root": layout.media_root and str(layout.media_root),
        "fetch_urls": layout.fetches_urls,
        "strict": is_strict(),
    }
    parts = {"settings": json.dumps(settings), "made_by": made_by()}
    return {"format": FORMAT, "source": source, **parts}


def _remaining(shards: Iterator[Shard], journal: Journal) -> tuple[Iterator[Shard], int]:
    """The shards from the first sample that the journal lacks, and the number that it has."""
    done, last = 0, None
    for batch in journal.earlier_rows():
        done, last = done + len(batch), batch.slice(len(batch) - 1).to_pylist()[0]
    if last is None:
        return shards, 0
    for shard in shards:
        if last["file"] in (names := [as_text(path) for path in shard.paths]):
            rest = shard._replace(done=names.index(last["file"]) + last["row"] + 1)
            return chain([rest], shards), done
    raise FileNotFoundError(f"{last['file']} has gone; run the command again")


def _scan(args: argparse.Namespace, measure: Measure, journal: Journal, total: int | None) -> None:
    shards, done = _remaining(shards_of(args.paths, Search()), journal)
    chunks_of = partial(_chunks, measure.layout.base)
    if args.ray is None:
        chunks = chain.from_iterable(map(chunks_of, shards))
        results = workers.on_this_machine(measure, chunks, args.workers or workers.cores(), failed)
    else:
        results = workers.on_ray(measure, list(shards), chunks_of, args.ray)
    if done:
        complain(f"Resuming after {done:,} samples")
    with closing(results), tqdm(total=total, initial=done, unit=" samples", disable=None) as bar:
        for rows in results:
            journal.add(rows)
            bar.update(len(rows))


def main(args: argparse.Namespace) -> int:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # each core has a process
    extra("pyarrow")  # now, and not after the work
    output, layout, search = args.output, layout_from(args), Search()
    earlier = stamp_in(output)
    if os.path.lexists(output) and not earlier:
        raise FileExistsError(f"{output} exists, and is not a result of scan; name another output")
    source, total = _survey(args.paths, search, layout)
    measure = Measure(full_processor_from(args), layout, args.kwargs, args.decode)
    stamp = _stamp(args, measure, source)
    if earlier and not args.overwrite:
        if earlier != stamp:
            raise FileExistsError(
                f"{output} is of other data, settings or versions; pass --overwrite to replace it"
            )
        complain(f"{output} is complete. If media files have changed since, pass --overwrite.")
    else:
        with journal_for(output, stamp) as journal:
            _scan(args, measure, journal, total)
            journal.finish(output)
    lines, failures = summary(output, args.max_length)
    say(*search.remarks(), *lines)
    return int(bool(failures or search.unreadable))
