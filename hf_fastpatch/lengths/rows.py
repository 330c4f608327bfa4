"""A data file's rows, streamed. They are parsed later and one by one, so that a bad one is alone.

`datasets` is not the reader, because its loaders give up a whole file for one bad row.
"""

import codecs
import json
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, NamedTuple

_BLANK = " \t\r\n\ufeff\x1a"  # with the byte-order marks and end marks of joined files
_ROWS_AT_ONCE, _BUFFER_BYTES = 64, 1 << 20


class Line(NamedTuple):
    text: str  # of JSON


class Members(NamedTuple):
    """The files of one WebDataset sample."""

    key: str
    files: dict[str, bytes]  # by what follows the key and its dot


class Unreadable(NamedTuple):
    """Stands for the rest of a file."""

    cause: str


def extra(module: str, name: str = "data") -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f'{error}. In a clone of hf_fastpatch, run: pip install ".[{name}]"'
        ) from error


def _with_json_parsed(value: Any, kind: Any) -> Any:
    """`datasets` stores values of mixed types as JSON."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict):
        return {key: _with_json_parsed(v, kind.field(key).type) for key, v in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_parsed(item, kind.value_type) for item in value]
    return value


def _parquet(file: BinaryIO) -> Iterator[Any]:
    table = extra("pyarrow.parquet").ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    schema = table.schema_arrow
    has_json = any("arrow.json" in str(kind) for kind in schema.types)
    for batch in table.iter_batches(_ROWS_AT_ONCE, use_threads=False):
        for row in batch.to_pylist():
            yield _with_json_parsed(row, schema) if has_json else row


def _encoding(file: BinaryIO) -> str:
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    return encoding


def _lines(file: BinaryIO) -> Iterator[Line]:
    with open(
        file.fileno(), encoding=_encoding(file), errors="surrogateescape", closefd=False
    ) as text:
        text.seek(0)
        yield from (Line(line) for raw in text if (line := raw.strip(_BLANK)))


def _json(file: BinaryIO) -> Iterator[Any]:
    """An array of rows, or rows one after another, whatever the suffix says."""
    start = file.read(_BUFFER_BYTES)
    text = start.decode(encoding := json.detect_encoding(start), "ignore").lstrip(_BLANK)
    file.seek(0)
    is_array = text.startswith("[")
    if not is_array and text.partition("\n")[0].strip() != "{":
        return _lines(file)
    # Given the recoder itself, ijson would find the `readinto` of the file behind it.
    recoded = SimpleNamespace(read=codecs.EncodedFile(file, "utf-8", encoding).read)
    utf8 = file if encoding == "utf-8" else recoded
    return extra("ijson").items(utf8, "item" * is_array, use_float=True, multiple_values=True)


def _files_in(archive: Any) -> Iterator[tuple[str, str, bytes]]:
    while member := archive.next():
        archive.members.clear()  # it would keep one for each file
        folder, slash, name = member.name.rpartition("/")
        stem, _, ending = name.partition(".")
        if member.isfile() and stem and ending:
            yield folder + slash + stem, ending, archive.extractfile(member).read()


def _tar(file: BinaryIO) -> Iterator[Members]:
    with tarfile.open(fileobj=file, mode="r|*") as archive:
        for key, files in groupby(_files_in(archive), lambda entry: entry[0]):
            yield Members(key, {ending: content for _, ending, content in files})
        # tarfile takes a cut between two files for the end.
        if archive.fileobj.tell() < archive.offset + tarfile.BLOCKSIZE:
            raise tarfile.ReadError("unexpected end of data")


_READERS = {".parquet": _parquet, ".tar": _tar, ".tgz": _tar, ".tar.gz": _tar}
_READERS |= dict.fromkeys((".json", ".jsonl", ".ndjson"), _json)


def is_data(path: Path) -> bool:
    return path.name.lower().endswith(tuple(_READERS))


def rows_in(path: Path) -> Iterator[Any]:
    read = next(read for ending, read in _READERS.items() if path.name.lower().endswith(ending))
    try:
        with open(path, "rb") as file:
            yield from read(file)
    except ImportError:
        raise
    except Exception as error:  # each library has types of its own
        yield Unreadable(str(error).partition("\n")[0])


def row_count(path: Path) -> int | None:
    """Where the file states it."""
    if path.suffix.lower() == ".parquet":
        with suppress(OSError, ValueError), open(path, "rb") as file:
            return extra("pyarrow.parquet").read_metadata(file).num_rows
    return None
