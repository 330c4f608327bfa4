"""Streams the rows of a data file. JSON rows are parsed later, so a bad one spoils no other.

`datasets` is not the reader, because its loaders give up a whole file for one bad row.
"""

import ast
import csv
import gzip
import io
import json
import re
import tarfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from itertools import chain, groupby
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, NamedTuple, TextIO

_BLANK = " \t\r\n\ufeff\x1a"  # with the byte-order marks and end marks of joined files
_ROWS_AT_ONCE, _BUFFER_BYTES = 64, 1 << 20
_BETWEEN_ROWS = re.compile(f"[{_BLANK},]*")
_STRING_OR_BRACKET = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|([\[{])|([]}])')
# It only finds where a row ends, so it converts no numbers and leaves faults to the row's parser.
_SKIMMER = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)
_LONGEST_WORD = len("-Infinity")
_LIST_OF_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_MEDIA_COLUMNS = ("image", "images", "video", "videos")
_LONGEST_CELL = 2**31 - 1


class JsonLine(NamedTuple):
    """The text of a row of a JSON or JSON Lines file, not yet parsed."""

    text: str


class TarSample(NamedTuple):
    """The files of one WebDataset sample."""

    key: str
    files: dict[str, bytes]  # by the rest of their names, such as "jpg"


class ReadFailure(NamedTuple):
    """Takes the place of a row that cannot be read, or of all that remain of a damaged file."""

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


def _parquet_batches(file: BinaryIO) -> Iterator[Any]:
    table = import_optional("pyarrow.parquet").ParquetFile(
        file, buffer_size=_BUFFER_BYTES, pre_buffer=False
    )
    yield from table.iter_batches(_ROWS_AT_ONCE, use_threads=False)


def _arrow_batches(file: BinaryIO) -> Iterator[Any]:
    for batch in import_optional("pyarrow.ipc").open_stream(file):
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            yield batch.slice(start, _ROWS_AT_ONCE)


BATCH_READERS = {".parquet": _parquet_batches, ".arrow": _arrow_batches}


def _rows_of(batch: Any) -> list[Any]:
    """Always one item for each row, because `--keep` pairs the rows of a batch with lengths."""
    try:
        rows = batch.to_pylist()
        has_json = any("arrow.json" in str(kind) for kind in batch.schema.types)
        return [_with_json_parsed(row, batch.schema) for row in rows] if has_json else rows
    except Exception as error:  # such as text that is not UTF-8, or a date after the year 9999
        if len(batch) == 1:
            return [ReadFailure(f"one of its values cannot be read: {error}")]
        return [row for index in range(len(batch)) for row in _rows_of(batch.slice(index, 1))]


def _read_columns(file: BinaryIO) -> Iterator[Any]:
    for batch in BATCH_READERS[Path(file.name).suffix.lower()](file):
        yield from _rows_of(batch)


def _as_text(file: BinaryIO, newline: str | None = None) -> TextIO:
    """Bytes that cannot be decoded are kept, so that they spoil only their own row."""
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    return io.TextIOWrapper(file, encoding, "surrogateescape", newline)


def _end_of_value(text: str, start: int) -> int:
    try:
        return _SKIMMER.raw_decode(text, start)[1]
    except RecursionError:
        depth = 0
        for token in _STRING_OR_BRACKET.finditer(text, start):
            if not (depth := depth + bool(token[1]) - bool(token[2])):
                return token.end()
        raise json.JSONDecodeError("Unterminated row", text, len(text)) from None


def _json_values(file: TextIO) -> Iterator[JsonLine]:
    """The items of arrays, and the values outside of any. Little of the file is held at once."""
    text, start, is_in_array, has_more = "", 0, False, True
    while True:
        start = _BETWEEN_ROWS.match(text, start).end()  # type: ignore[union-attr]
        if text.startswith("]" if is_in_array else "[", start):
            start, is_in_array = start + 1, not is_in_array
            continue
        if start == len(text) and not has_more and not is_in_array:
            return
        # What happens close to the end of the text may change once more of the file is read.
        certain = len(text) - _LONGEST_WORD if has_more else len(text)
        try:
            if (end := _end_of_value(text, start)) <= certain:
                yield JsonLine(text[start:end])
                start = end
                continue
        except json.JSONDecodeError as error:
            if not has_more or (error.pos < certain and not error.msg.startswith("Unterminated")):
                raise ValueError(f"it is not valid JSON: {error.msg.removesuffix(' at')}") from None
        more = file.read(max(_BUFFER_BYTES, len(text) - start))
        text, start, has_more = text[start:] + more, 0, bool(more)


def _read_json(file: BinaryIO) -> Iterator[JsonLine]:
    """An array of rows, or rows one after another, whatever the suffix says."""
    with _as_text(file) as text:
        start = text.read(io.DEFAULT_BUFFER_SIZE).lstrip(_BLANK)
        text.seek(0)
        if start.startswith("[") or start.partition("\n")[0].strip() == "{":
            yield from _json_values(text)
        else:
            yield from (JsonLine(line) for raw in text if (line := raw.strip(_BLANK)))


def _cell_value(column: str, cell: str) -> object:
    """A list of turns or files is written as JSON or, by pandas, as Python. The rest is text."""
    if not (_LIST_OF_TURNS.match(cell) or (column in _MEDIA_COLUMNS and cell.startswith("["))):
        return cell or None
    with suppress(ValueError):
        return json.loads(cell)
    return ast.literal_eval(cell)


def _csv_row(columns: list[str], cells: list[str]) -> object:
    if len(cells) < len(columns) or any(cells[len(columns) :]):
        header = ", ".join(columns)
        return ReadFailure(f"it has {len(cells)} cell(s), and the file's header is: {header}")
    try:
        "".join(cells).encode()
        return {name: _cell_value(name, cell) for name, cell in zip(columns, cells, strict=False)}
    except UnicodeError:
        return ReadFailure("it is not UTF-8; save the file in that encoding")
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return ReadFailure("a cell with a list of turns or files is not valid JSON")


def _csv_lines(text: TextIO) -> Iterator[list[str]]:
    """The cells of each line, from the header on. Excel may name the delimiter above that."""
    csv.field_size_limit(_LONGEST_CELL)
    filled = (line for line in text if line.strip(_BLANK + ",;") and not line.startswith("sep="))
    header = next(filled, "")
    delimiter = max(",;\t|", key=header.count)
    is_spaced = f"{delimiter} " in header
    lines = chain([header], text)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)


def _read_csv(file: BinaryIO) -> Iterator[object]:
    with _as_text(file, newline="") as text:
        lines = _csv_lines(text)
        columns = [name.strip() for name in next(lines)]
        while columns and not columns[-1]:
            columns.pop()
        if len(set(columns)) < len(columns):
            raise ValueError("two columns of its header have the same name")
        yield from (_csv_row(columns, cells) for cells in lines if "".join(cells).strip(_BLANK))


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


_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".json.gz", ".jsonl.gz", ".ndjson.gz")
CSV_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
_READERS: dict[str, Callable[[Any], Iterator[object]]] = {
    **dict.fromkeys(BATCH_READERS, _read_columns),
    **dict.fromkeys((".tar", ".tgz", ".tar.gz"), _read_tar),
    **dict.fromkeys(_JSON_SUFFIXES, _read_json),
    **dict.fromkeys(CSV_SUFFIXES, _read_csv),
}


def is_data_file(path: Path) -> bool:
    return path.name.lower().endswith(tuple(_READERS))


def _unzipped(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else open(path, "rb")


def csv_columns(path: Path) -> list[str]:
    """The names in a CSV file's header, or none if it cannot be read."""
    with suppress(Exception), _as_text(_unzipped(path), newline="") as text:
        return [name.strip() for name in next(_csv_lines(text))]
    return []


def rows_in(path: Path) -> Iterator[object]:
    """Yield a dict, a `JsonLine`, a `TarSample` or a `ReadFailure` for each row."""
    read = next(read for ending, read in _READERS.items() if path.name.lower().endswith(ending))
    try:
        with open(path, "rb") if read is _read_tar else _unzipped(path) as file:
            yield from read(file)
    except ImportError:
        raise
    except Exception as error:  # each library raises its own types
        cause = str(error).partition("\n")[0]
        yield ReadFailure(f"the file cannot be read from here on: {cause}")


def row_count(path: Path) -> int | None:
    """The number of rows, if the file's format records it."""
    if path.suffix.lower() == ".parquet":
        with suppress(OSError, ValueError), open(path, "rb") as file:
            return import_optional("pyarrow.parquet").read_metadata(file).num_rows
    return None
