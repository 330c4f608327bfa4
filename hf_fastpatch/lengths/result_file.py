"""The Parquet file that `scan` writes, its summary, and the journal that lets a scan resume."""

import json
import re
import shutil
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from .readers import import_optional

# Version 1 has the same columns, but it counted a row of which it had left out a part. Its results
# open, but their metadata never equals a new scan's, so they are neither resumed nor reused.
FORMAT = "hf-fastpatch-lengths/2"
_READABLE_FORMATS = (b"hf-fastpatch-lengths/1", FORMAT.encode())
Metadata = dict[str, str]
_ROWS_PER_PIECE, _SECONDS_PER_PIECE = 20_000, 5
_PERCENTILES = (50, 90, 99)
_BARS, _WIDEST_BAR, _CAUSES_SHOWN, _CAUSES_COUNTED = 10, 40, 10, 1000
# What differs between errors of one cause: names of files, numbers, and details of JSON.
_PARTICULARS = re.compile(r"(?<=no file ).*|(?<=not valid JSON).*|(?<!\S)\S*(?:[/\\\d]|\.\w)\S*")


class SampleLength(NamedTuple):
    file: str
    row: int
    tokens: int | None
    vision_tokens: int | None
    error: str | None


def _schema(metadata: Metadata) -> Any:
    arrow = import_optional("pyarrow")
    types = arrow.string(), arrow.int64(), arrow.int64(), arrow.int64(), arrow.string()
    return arrow.schema(zip(SampleLength._fields, types, strict=True), metadata)


def metadata_in(path: Path) -> Metadata | None:
    """A result's metadata. None if the file is missing, damaged or something else."""
    with suppress(OSError, ValueError), open(path, "rb") as file:
        if file.read(4) == b"PAR1":
            metadata = import_optional("pyarrow.parquet").read_schema(file).metadata or {}
            if metadata.get(b"format") in _READABLE_FORMATS:
                return {key.decode(): value.decode() for key, value in metadata.items()}
    return None


def batches_in(path: Path) -> Iterator[Any]:
    with open(path, "rb") as file:
        table = import_optional("pyarrow.parquet").ParquetFile(file, pre_buffer=False)
        yield from table.iter_batches(_ROWS_PER_PIECE, use_threads=False)


class Journal:
    """Saves rows to a hidden folder in small files, which are joined when the scan is complete.

    The rows are in order, so an interrupted scan resumes after the last one that was saved.
    """

    def __init__(self, folder: Path, metadata: Metadata) -> None:
        self._folder, self._schema = folder, _schema(metadata)
        self._pieces = sorted(folder.glob("*.parquet"))
        if any(metadata_in(piece) != metadata for piece in self._pieces):
            shutil.rmtree(folder)
            self._pieces = []
        folder.mkdir(exist_ok=True)
        self._unsaved: list[SampleLength] = []
        self._saved_at = time.monotonic()

    def saved_batches(self) -> Iterator[Any]:
        for piece in self._pieces:
            yield from batches_in(piece)

    def _write(self, target: Path, batches: Iterable[object]) -> None:
        partial = self._folder / "unfinished"
        parquet = import_optional("pyarrow.parquet")
        with open(partial, "wb") as file, parquet.ParquetWriter(file, self._schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
        partial.replace(target)

    def save(self) -> None:
        rows, self._unsaved, self._saved_at = self._unsaved, [], time.monotonic()
        if rows:
            columns = list(map(list, zip(*rows, strict=True)))
            piece = self._folder / f"{len(self._pieces):09}.parquet"
            self._write(
                piece, [import_optional("pyarrow").record_batch(columns, schema=self._schema)]
            )
            self._pieces.append(piece)

    def add(self, rows: list[SampleLength]) -> None:
        self._unsaved += rows
        is_due = time.monotonic() - self._saved_at > _SECONDS_PER_PIECE
        if is_due or len(self._unsaved) >= _ROWS_PER_PIECE:
            self.save()

    def finish(self, output: Path) -> None:
        self._write(output, self.saved_batches())
        shutil.rmtree(self._folder)


@contextmanager
def open_journal(output: Path, metadata: Metadata) -> Iterator[Journal]:
    """Lock the journal of `output`. If the block ends without an error, write `output` from it."""
    output.parent.mkdir(parents=True, exist_ok=True)
    folder = output.with_name(f".{output.name}.partial")
    try:
        lock = FileLock(folder.with_suffix(".lock")).acquire(timeout=0)
    except Timeout:
        raise FileExistsError(f"another scan is writing {output}") from None
    with lock:
        journal = Journal(folder, metadata)
        try:
            yield journal
        finally:
            journal.save()
        journal.finish(output)
    with suppress(OSError):
        folder.with_suffix(".lock").unlink()


def _histogram(lengths: list[int], counts: list[int]) -> list[str]:
    width = -(-(lengths[-1] - lengths[0] + 1) // _BARS)
    heights = np.bincount((np.array(lengths) - lengths[0]) // width, counts).astype(int).tolist()
    lines = []
    for index, height in enumerate(heights):
        first, bar = lengths[0] + index * width, "#" * -(-height * _WIDEST_BAR // max(heights))
        lines.append(f"{first:>9,} to {first + width - 1:<9,} {height:>11,} {bar}".rstrip())
    return lines


def _errors_by_cause(path: Path) -> list[str]:
    """A line for each of the commonest causes, with its count and its first sample."""
    counts, examples, failures = Counter[str](), dict[str, str](), 0
    for batch in batches_in(path):
        for row in batch.filter(batch["error"].is_valid()).to_pylist():
            cause, failures = _PARTICULARS.sub("", row["error"]), failures + 1
            if cause not in examples and len(examples) < _CAUSES_COUNTED:
                examples[cause] = "{file}, row {row}: {error}".format(**row)
            if cause in examples:
                counts[cause] += 1
    shown = counts.most_common(_CAUSES_SHOWN)
    lines = [f"{count:,} failed like {examples[cause]}" for cause, count in shown]
    if others := failures - sum(count for _, count in shown):
        lines.append(f"{others:,} failed for other causes")
    return lines


def summary(path: Path, max_length: int | None) -> tuple[list[str], int]:
    """The lines that describe a result to the user, and the number of samples that failed."""
    tally = Counter[int | None]()
    for batch in batches_in(path):
        tally.update(batch["tokens"].to_pylist())
    failures, lines = tally[None], []
    if lengths := sorted(length for length in tally if length is not None):
        counts = [tally[length] for length in lengths]
        totals = np.cumsum(counts)
        ranks = {p: np.searchsorted(100 * totals, p * totals[-1]) for p in _PERCENTILES}
        shares = [f"{p}% up to {lengths[rank]:,}" for p, rank in ranks.items()]
        lines = [f"{'Tokens':>15} {'Samples':>18}", *_histogram(lengths, counts)]
        lines.append(f"Shortest {lengths[0]:,}; {'; '.join(shares)}; longest {lengths[-1]:,}")
    if not json.loads((metadata_in(path) or {}).get("settings", "{}")).get("decode"):
        lines.append("Truncated images and videos are found only with --decode.")
    last = [f"{tally.total():,} samples in {path}"]
    if max_length:
        over = sum(tally[length] for length in lengths if length > max_length)
        last.append(f"{over:,} over {max_length:,} tokens")
    if failures:
        last.append(f"{failures:,} failed, as the column `error` says")
    return [*_errors_by_cause(path), *lines, "; ".join(last)], failures
