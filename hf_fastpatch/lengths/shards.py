"""Turns the paths that a user names into shards, and shards into samples, in a fixed order."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import huggingface_hub

from ..sources.search import FileSearch, is_media, is_video_name, media_suffixes
from .readers import CSV_SUFFIXES, csv_columns, is_data_file, rows_in
from .result_file import metadata_in

_MEDIA_PER_SHARD = 256
_METADATA_FILES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_TEXT_COLUMNS = {"messages", "conversations", "conversation", "prompt", "instruction", "question"}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


class Sample(NamedTuple):
    file: Path
    row: int
    content: object  # one item from `rows_in`


class Shard(NamedTuple):
    """One data file, or some media files, each of which is a sample."""

    paths: tuple[Path, ...]
    start: int = 0  # how many samples to skip

    def samples(self, base: Path = Path()) -> Iterator[Sample]:
        """Read the samples. Relative paths start at `base`."""
        if is_data_file(path := self.paths[0]):
            samples = (Sample(path, *numbered) for numbered in enumerate(rows_in(base / path)))
        else:
            samples = (
                Sample(path, 0, {"video" if is_video_name(path.name) else "image": base / path})
                for path in self.paths
            )
        return islice(samples, self.start, None)


def local_path(named: Path) -> Path:
    """The path itself or, for the id of a Hub dataset, the folder that it is downloaded to."""
    name = named.as_posix()
    # A mistyped path is not sent to the Hub if its folder exists or it ends like a file's name.
    is_file_name = is_data_file(named) or named.suffix.lower() in media_suffixes()
    if not _HUB_ID.fullmatch(name) or os.path.lexists(named.parent) or is_file_name:
        return named
    try:
        return Path(huggingface_hub.snapshot_download(name, repo_type="dataset"))
    except OSError as error:
        raise FileNotFoundError(
            f"{name}: no such file or folder, and the Hub says: {error}"
        ) from None


def _is_dataset(path: Path) -> bool:
    """Whether a file in a folder holds samples, and not labels, a cache or metadata."""
    if path.name.lower().endswith(CSV_SUFFIXES):
        return not _TEXT_COLUMNS.isdisjoint(csv_columns(path))
    if path.suffix.lower() == ".arrow":  # `datasets` keeps its caches beside what it saved
        state = path.with_name("state.json")
        return state.is_file() and os.fsencode(f'"{path.name}"') in state.read_bytes()
    if path.suffix.lower() != ".json":
        return is_data_file(path)
    stems = path.with_suffix(""), *map(path.with_suffix, (".jpg", ".jpeg", ".png", ".webp", ".mp4"))
    is_beside = any(s.suffix.lower() in media_suffixes() and os.path.exists(s) for s in stems)
    return not is_beside and path.name not in _METADATA_FILES


def data_files_in(folder: Path) -> list[Path]:
    """The folder's data files, except results of `scan`, which are often kept beside them."""
    return [
        path for path in FileSearch(is_wanted=_is_dataset).walk(folder) if not metadata_in(path)
    ]


def file_states(shard: Shard) -> bytes:
    """The files' names, sizes and times. Their digest tells whether the data has changed."""
    states = ((p, os.stat(p) if os.path.exists(p) else os.lstat(p)) for p in shard.paths)
    return b"".join(os.fsencode(f"{p}\0{s.st_size}\0{s.st_mtime_ns}\0") for p, s in states)


def shards_of(paths: Sequence[Path], search: FileSearch) -> Iterator[Shard]:
    """A folder stands for its data files. If it has none, it stands for its images and videos."""
    for named in dict.fromkeys(paths):
        if not named.exists():
            raise FileNotFoundError(f"{named}: no such file or folder")
        if not named.is_dir():
            if not is_data_file(named) and not is_media(named):
                raise ValueError(
                    f"{named} is not Parquet, Arrow, JSON, CSV, a tar file, an image or a video"
                )
            yield Shard((named,))
        elif files := data_files_in(named):
            yield from (Shard((file,)) for file in files)
        else:
            media, is_empty = search.walk(named), True
            while some := tuple(islice(media, _MEDIA_PER_SHARD)):
                is_empty = False
                yield Shard(some)
            if is_empty:
                raise FileNotFoundError(f"{named} holds no data files, images or videos")
