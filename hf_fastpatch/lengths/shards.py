"""From the paths that a user names to samples, in order."""

import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ..sources.search import Search, is_media, is_video_name, media_suffixes
from .result_file import stamp_in
from .rows import is_data, rows_in

_MEDIA_IN_A_SHARD = 256
_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


class Sample(NamedTuple):
    file: Path
    row: int
    content: Any  # as `rows_in` gives it


class Shard(NamedTuple):
    """One data file, or some media files, each of which is a sample."""

    paths: tuple[Path, ...]
    done: int = 0  # samples to pass over

    def samples(self, base: Path = Path()) -> Iterator[Sample]:
        """`base` is the folder in which the paths were named."""
        if is_data(path := self.paths[0]):
            samples = (Sample(path, *numbered) for numbered in enumerate(rows_in(base / path)))
        else:
            samples = (
                Sample(path, 0, {"video" if is_video_name(path.name) else "image": base / path})
                for path in self.paths
            )
        return islice(samples, self.done, None)


def _is_dataset(path: Path) -> bool:
    """Not the notes that some tools keep beside a dataset, or beside each picture."""
    if path.suffix.lower() != ".json":
        return is_data(path)
    stems = path.with_suffix(""), *map(path.with_suffix, (".jpg", ".jpeg", ".png", ".webp", ".mp4"))
    is_beside = any(s.suffix.lower() in media_suffixes() and os.path.exists(s) for s in stems)
    return not is_beside and path.name not in _DESCRIPTIONS


def data_files_in(folder: Path) -> list[Path]:
    """Without the results of `scan`, which are often kept there."""
    return [path for path in Search(is_wanted=_is_dataset).walk(folder) if not stamp_in(path)]


def shards_of(paths: Sequence[Path], search: Search) -> Iterator[Shard]:
    """A folder stands for its data files. If it has none, it stands for its images and videos."""
    for named in dict.fromkeys(paths):
        if not named.exists():
            raise FileNotFoundError(f"{named}: no such file or folder")
        if not named.is_dir():
            if not is_data(named) and not is_media(named):
                raise ValueError(
                    f"{named} is not Parquet, JSON, JSON Lines, a tar file, an image or a video"
                )
            yield Shard((named,))
        elif files := data_files_in(named):
            yield from (Shard((file,)) for file in files)
        else:
            media, is_empty = search.walk(named), True
            while some := tuple(islice(media, _MEDIA_IN_A_SHARD)):
                is_empty = False
                yield Shard(some)
            if is_empty:
                raise FileNotFoundError(f"{named} holds no data files, images or videos")
