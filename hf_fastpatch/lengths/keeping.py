"""`scan --keep`: copies the rows that have no error and are short enough, each with its length."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

from ..sources.search import FileSearch
from .readers import BATCH_READERS, JsonLine, TarSample, import_optional, is_data_file
from .result_file import batches_in, metadata_in
from .shards import Sample, Shard, file_states, shards_of

_COLUMN = "num_tokens"
_ROWS_AT_ONCE, _BYTES_PER_GROUP = 64, 16 << 20
Lengths = Iterator[int | None]  # one for each sample, and None for a sample that is left out


def check_target(target: Path, paths: Sequence[Path], result: Path, overwrite: bool) -> None:
    """Refuse a file that must not be written, before the scan takes its time."""
    if target.suffix.lower() not in (".jsonl", ".parquet") or target.is_dir():
        raise ValueError(f"--keep {target} must be a file whose name ends in .jsonl or .parquet")
    if target.resolve() == result.resolve():
        raise ValueError(f"--keep and --output both name {target}")
    if any(target.parent.resolve().is_relative_to(path.resolve()) for path in paths):
        raise ValueError(f"--keep {target} is in a scanned folder, where it would become an input")
    if target.exists():
        inputs = (path for shard in shards_of(paths, FileSearch()) for path in shard.paths)
        if any(path.exists() and target.samefile(path) for path in inputs):
            raise ValueError(f"--keep {target} is an input; name another file")
        if not overwrite:
            raise FileExistsError(f"{target} exists; remove it, or pass --overwrite")


def _lengths(result: Path, max_length: int | None) -> Lengths:
    for batch in batches_in(result):
        for length in batch["tokens"].to_pylist():
            yield None if length and max_length and length > max_length else length


def _as_stored(sample: Sample) -> dict[str, Any]:
    content: Any = sample.content
    if isinstance(content, JsonLine):
        return json.loads(content.text)
    if isinstance(content, TarSample):
        return {"__key__": content.key, **content.files}
    return content if is_data_file(sample.file) else dict.fromkeys(content, str(sample.file))


def _kept_rows(shard: Shard, lengths: Lengths) -> Iterator[dict[str, Any]]:
    for sample, length in zip(shard.samples(), lengths, strict=False):
        if length is not None:
            yield _as_stored(sample) | {_COLUMN: length}


def _refuse(value: object) -> NoReturn:
    raise ValueError(
        f"JSON cannot hold a row's {type(value).__name__}; give --keep a .parquet file"
    )


def _write_lines(path: Path, shards: Iterator[Shard], lengths: Lengths) -> None:
    # Half of a surrogate pair has no UTF-8, and the escape that replaces it is also JSON's own.
    with open(path, "w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        for shard in shards:
            for row in _kept_rows(shard, lengths):
                file.write(json.dumps(row, ensure_ascii=False, default=_refuse) + "\n")


def _kept_tables(shard: Shard, lengths: Lengths) -> Iterator[Any]:
    """Parquet and Arrow files keep their types and metadata. Other rows' types are inferred."""
    arrow = import_optional("pyarrow")
    if not (read := BATCH_READERS.get(shard.paths[0].suffix.lower())):
        rows = _kept_rows(shard, lengths)
        while some := list(islice(rows, _ROWS_AT_ONCE)):
            yield arrow.Table.from_struct_array(arrow.array(some))
        return
    with open(shard.paths[0], "rb") as file:
        for batch in _until_damaged(read(file), lengths):
            column = arrow.array(list(islice(lengths, len(batch))), arrow.int64())
            table = arrow.Table.from_batches([batch])
            table = table.drop_columns([_COLUMN] if _COLUMN in table.column_names else [])
            yield table.append_column(_COLUMN, column).filter(column.is_valid())


def _until_damaged(batches: Iterator[Any], lengths: Lengths) -> Iterator[Any]:
    """The result has one failed sample in place of the rest of a damaged file."""
    try:
        yield from batches
    except Exception:
        if next(lengths, 0) is not None:
            raise


def _write_parquet(path: Path, tables: Callable[[], Iterator[Any]]) -> None:
    """The rows are read twice, because a column or a key may first appear in the last of them."""
    arrow, parquet = import_optional("pyarrow"), import_optional("pyarrow.parquet")
    try:
        schemas = (table.schema for table in tables())
        schema = next(schemas, arrow.schema({_COLUMN: arrow.int64()}))
        for other in schemas:
            schema = arrow.unify_schemas([schema, other], promote_options="permissive")
        with open(path, "wb") as file, parquet.ParquetWriter(file, schema) as writer:
            group, size = [], 0
            for table in tables():
                if table.schema != schema:
                    table = arrow.Table.from_pylist(table.to_pylist(), schema)
                group.append(table)
                if (size := size + table.nbytes) > _BYTES_PER_GROUP:
                    writer.write_table(arrow.concat_tables(group))
                    group, size = [], 0
            if group:
                writer.write_table(arrow.concat_tables(group))
    except (arrow.ArrowException, OverflowError, UnicodeError) as error:
        raise ValueError(
            f"the rows do not fit one Parquet table ({error}); give --keep a .jsonl file"
        ) from None


def keep_rows(paths: Sequence[Path], result: Path, target: Path, max_length: int | None) -> int:
    """Write `target` from the data and the `result` of its scan, and return the number of rows."""

    def tables() -> Iterator[Any]:
        lengths = _lengths(result, max_length)
        for shard in shards_of(paths, FileSearch()):
            yield from _kept_tables(shard, lengths)

    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".keep-", dir=target.parent) as folder:
        unfinished = Path(folder, "unfinished")
        if target.suffix.lower() == ".parquet":
            _write_parquet(unfinished, tables)
        else:
            _write_lines(unfinished, shards_of(paths, FileSearch()), _lengths(result, max_length))
        digest = hashlib.sha256()
        for shard in shards_of(paths, FileSearch()):
            digest.update(file_states(shard))
        if digest.hexdigest() != (metadata_in(result) or {}).get("source"):
            raise ValueError("the data changed during the scan; run it again with --overwrite")
        os.replace(unfinished, target)
    return sum(length is not None for length in _lengths(result, max_length))
