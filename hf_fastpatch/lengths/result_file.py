"""The file that `scan` writes, and the pieces from which an interrupted scan resumes."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from .rows import extra

FORMAT = "hf-fastpatch-lengths/1"
Stamp = dict[str, str]
_ROWS_IN_A_PIECE, _SECONDS_FOR_A_PIECE = 20_000, 5


class Length(NamedTuple):
    file: str
    row: int
    tokens: int | None
    vision_tokens: int | None
    error: str | None


def _schema(stamp: Stamp) -> Any:
    arrow = extra("pyarrow")
    types = arrow.string(), arrow.int64(), arrow.int64(), arrow.int64(), arrow.string()
    return arrow.schema(zip(Length._fields, types, strict=True), stamp)


def stamp_in(path: Path) -> Stamp | None:
    """None unless it is a whole result."""
    with suppress(OSError, ValueError), open(path, "rb") as file:
        if file.read(4) == b"PAR1":
            metadata = extra("pyarrow.parquet").read_schema(file).metadata or {}
            if metadata.get(b"format") == FORMAT.encode():
                return {key.decode(): value.decode() for key, value in metadata.items()}
    return None


def batches_in(path: Path) -> Iterator[Any]:
    with open(path, "rb") as file:
        table = extra("pyarrow.parquet").ParquetFile(file, pre_buffer=False)
        yield from table.iter_batches(_ROWS_IN_A_PIECE, use_threads=False)


class Journal:
    """Rows come in order, so the last one that it holds says where to go on."""

    def __init__(self, folder: Path, stamp: Stamp) -> None:
        self._folder, self._stamp = folder, stamp
        self._pieces = sorted(folder.glob("*.parquet"))
        if any(stamp_in(piece) != stamp for piece in self._pieces):
            shutil.rmtree(folder)
            self._pieces = []
        folder.mkdir(exist_ok=True)
        self._waiting: list[Length] = []
        self._saved_at = time.monotonic()

    def earlier_rows(self) -> Iterator[Any]:
        for piece in self._pieces:
            yield from batches_in(piece)

    def _write(self, target: Path, batches: Any) -> None:
        partial = self._folder / "unfinished"
        parquet, schema = extra("pyarrow.parquet"), _schema(self._stamp)
        with open(partial, "wb") as file, parquet.ParquetWriter(file, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
        partial.replace(target)

    def save(self) -> None:
        rows, self._waiting, self._saved_at = self._waiting, [], time.monotonic()
        if rows:
            columns, schema = list(map(list, zip(*rows, strict=True))), _schema(self._stamp)
            piece = self._folder / f"{len(self._pieces):09}.parquet"
            self._write(piece, [extra("pyarrow").record_batch(columns, schema=schema)])
            self._pieces.append(piece)

    def add(self, rows: list[Length]) -> None:
        self._waiting += rows
        is_due = time.monotonic() - self._saved_at > _SECONDS_FOR_A_PIECE
        if is_due or len(self._waiting) >= _ROWS_IN_A_PIECE:
            self.save()

    def finish(self, output: Path) -> None:
        self.save()
        self._write(output, self.earlier_rows())
        shutil.rmtree(self._folder)


@contextmanager
def journal_for(output: Path, stamp: Stamp) -> Iterator[Journal]:
    output.parent.mkdir(parents=True, exist_ok=True)
    folder = output.with_name(f".{output.name}.partial")
    try:
        lock = FileLock(folder.with_suffix(".lock")).acquire(timeout=0)
    except Timeout:
        raise FileExistsError(f"another scan is writing {output}") from None
    with lock:
        journal = Journal(folder, stamp)
        try:
            yield journal
        finally:
            journal.save()
    with suppress(OSError):
        folder.with_suffix(".lock").unlink()
