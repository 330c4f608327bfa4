"""The Parquet file that `scan` writes, its summary, and the journal that lets a scan resume."""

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

FORMAT = "hf-fastpatch-lengths/1"
Metadata = dict[str, str]
_ROWS_PER_PIECE, _SECONDS_PER_PIECE = 20_000, 5
_PERCENTILES = (50, 90, 99)
_BARS, _WIDEST_BAR, _ERRORS_SHOWN = 10, 40, 5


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
            if metadata.get(b"format") == FORMAT.encode():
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


def summary(path: Path, max_length: int | None) -> tuple[list[str], int]:
    """The lines that describe a result to the user, and the number of samples that failed."""
    tally, errors = Counter[int | None](), list[str]()
    for batch in batches_in(path):
        tally.update(batch["tokens"].to_pylist())
        bad = batch.filter(batch["error"].is_valid()).slice(0, _ERRORS_SHOWN - len(errors))
        errors += ["{file}, row {row}: {error}".format(**row) for row in bad.to_pylist()]
    failures, lines = tally[None], []
    if lengths := sorted(length for length in tally if length is not None):
        counts = [tally[length] for length in lengths]
        totals = np.cumsum(counts)
        ranks = {p: np.searchsorted(100 * totals, p * totals[-1]) for p in _PERCENTILES}
        shares = [f"{p}% up to {lengths[rank]:,}" for p, rank in ranks.items()]
        lines = [f"{'Tokens':>15} {'Samples':>18}", *_histogram(lengths, counts)]
        lines.append(f"Shortest {lengths[0]:,}; {'; '.join(shares)}; longest {lengths[-1]:,}")
    last = [f"{tally.total():,} samples in {path}"]
    if max_length:
        over = sum(tally[length] for length in lengths if length > max_length)
        last.append(f"{over:,} over {max_length:,} tokens")
    if failures:
        last.append(f"{failures:,} failed, as the column `error` says")
    return [*errors, *lines, "; ".join(last)], failures
