"""Streams the rows of a data file. JSON lines are parsed later, so a bad one spoils no other.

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
from types import ModuleType, SimpleNamespace
from typing import Any, BinaryIO, NamedTuple

_BLANK = " \t\r\n\ufeff\x1a"  # with the byte-order marks and end marks of joined files
_ROWS_AT_ONCE, _BUFFER_BYTES = 64, 1 << 20


class JsonLine(NamedTuple):
    """A line of a JSON Lines file, not yet parsed."""

    text: str


class TarSample(NamedTuple):
    """The files of one WebDataset sample."""

    key: str
    files: dict[str, bytes]  # by the rest of their names, such as "jpg"


class ReadFailure(NamedTuple):
    """Takes the place of the remaining rows of a file that cannot be read to its end."""

    cause: str


def import_optional(module: str, extra: str = "data") -> ModuleType:
    """Import an optional dependency, or say which extra of this package installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f'{error}. In a clone of hf_fastpatch, run: pip install ".[{extra}]"'
        ) from error


def _with_json_parsed(value: Any, kind: Any) -> Any:
    """Parse the JSON strings in which `datasets` stores mixed types. `kind` is the Arrow type."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict):
        return {key: _with_json_parsed(v, kind.field(key).type) for key, v in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_parsed(item, kind.value_type) for item in value]
    return value


def _read_parquet(file: BinaryIO) -> Iterator[Any]:
    table = import_optional("pyarrow.parquet").ParquetFile(
        file, buffer_size=_BUFFER_BYTES, pre_buffer=False
    )
    schema = table.schema_arrow
    has_json = any("arrow.json" in str(kind) for kind in schema.types)
    for batch in table.iter_batches(_ROWS_AT_ONCE, use_threads=False):
        for row in batch.to_pylist():
            yield _with_json_parsed(row, schema) if has_json else row


def _read_lines(file: BinaryIO, encoding: str) -> Iterator[JsonLine]:
    with open(file.fileno(), encoding=encoding, errors="surrogateescape", closefd=False) as text:
        text.seek(0)
        yield from (JsonLine(line) for raw in text if (line := raw.strip(_BLANK)))


def _read_json(file: BinaryIO) -> Iterator[Any]:
    """An array of rows, or rows one after another, whatever the suffix says."""
    start = file.read(_BUFFER_BYTES)
    text = start.decode(encoding := json.detect_encoding(start), "ignore").lstrip(_BLANK)
    file.seek(0)
    is_array = text.startswith("[")
    if not is_array and text.partition("\n")[0].strip() != "{":
        return _read_lines(file, encoding)
    # Given the recoder itself, ijson would find the `readinto` of the file behind it.
    recoded = SimpleNamespace(read=codecs.EncodedFile(file, "utf-8", encoding).read)
    utf8 = file if encoding == "utf-8" else recoded
    return import_optional("ijson").items(
        utf8, "item" * is_array, use_float=True, multiple_values=True
    )


def _files_in(archive: Any) -> Iterator[tuple[str, str, bytes]]:
    while member := archive.next():
        archive.members.clear()  # tarfile would otherwise keep an entry for every file
        folder, slash, name = member.name.rpartition("/")
        stem, _, ending = name.partition(".")
        if member.isfile() and stem and ending:
            yield folder + slash + stem, ending, archive.extractfile(member).read()


def _read_tar(file: BinaryIO) -> Iterator[TarSample]:
    with tarfile.open(fileobj=file, mode="r|*") as archive:
        for key, files in groupby(_files_in(archive), lambda entry: entry[0]):
            yield TarSample(key, {ending: content for _, ending, content in files})
        # tarfile mistakes an archive that is truncated between two files for a complete one.
        if archive.fileobj.tell() < archive.offset + tarfile.BLOCKSIZE:
            raise tarfile.ReadError("unexpected end of data")


_READERS = {".parquet": _read_parquet, ".tar": _read_tar, ".tgz": _read_tar, ".tar.gz": _read_tar}
_READERS |= dict.fromkeys((".json", ".jsonl", ".ndjson"), _read_json)


def is_data_file(path: Path) -> bool:
    return path.name.lower().endswith(tuple(_READERS))


def rows_in(path: Path) -> Iterator[object]:
    """Yield parsed JSON values, `JsonLine`s or `TarSample`s, and perhaps a last `ReadFailure`."""
    read = next(read for ending, read in _READERS.items() if path.name.lower().endswith(ending))
    try:
        with open(path, "rb") as file:
            yield from read(file)
    except ImportError:
        raise
    except Exception as error:  # each library raises its own types
        yield ReadFailure(str(error).partition("\n")[0])


def row_count(path: Path) -> int | None:
    """The number of rows, if the file's format records it."""
    if path.suffix.lower() == ".parquet":
        with suppress(OSError, ValueError), open(path, "rb") as file:
            return import_optional("pyarrow.parquet").read_metadata(file).num_rows
    return None
