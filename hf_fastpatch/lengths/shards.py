"""Turns the paths that a user names into shards, and shards into samples, in a fixed order."""

import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ..sources.search import FileSearch, is_media, is_video_name, media_suffixes
from .readers import is_data_file, rows_in
from .result_file import metadata_in

_MEDIA_PER_SHARD = 256
_METADATA_FILES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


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


def _is_dataset(path: Path) -> bool:
    """Whether it is a data file, and not JSON metadata about a dataset or about one image."""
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


def shards_of(paths: Sequence[Path], search: FileSearch) -> Iterator[Shard]:
    """A folder stands for its data files. If it has none, it stands for its images and videos."""
    for named in dict.fromkeys(paths):
        if not named.exists():
            raise FileNotFoundError(f"{named}: no such file or folder")
        if not named.is_dir():
            if not is_data_file(named) and not is_media(named):
                raise ValueError(
                    f"{named} is not Parquet, JSON, JSON Lines, a tar file, an image or a video"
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
