"""Finds the images and videos in folders, and counts the files that it skips."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from PIL import Image

# Videos are known by suffix, since FFmpeg would accept a text file or follow a playlist's URLs.
_VIDEO_SUFFIXES = {
    *(".3g2", ".3gp", ".asf", ".avi", ".divx", ".dv", ".f4v", ".flv", ".ivf", ".m1v", ".m2t"),
    *(".m2ts", ".m2v", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".nut"),
    *(".ogv", ".qt", ".rm", ".rmvb", ".ts", ".vob", ".webm", ".wmv", ".y4m"),
}
_ALSO_TYPESCRIPT = (".ts", ".mts")
# Pillow opens these only with a plugin. An error is better than skipping them silently.
_PLUGIN_SUFFIXES = {".heic", ".heif", ".jxl"}
# Pillow claims these, but they are seldom pictures.
_DATA_SUFFIXES = {".bufr", ".grib", ".h5", ".hdf", ".pdf"}
# These are accepted under any name. TIFF is not: Pillow would read a raw photo's thumbnail.
_DETECTED_BY_CONTENT = ("AVIF", "GIF", "JPEG", "PNG", "WEBP")
_LONGEST_NAME, _KEPT_OF_A_LONG_NAME = 255, 200  # bytes


def is_video_name(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _VIDEO_SUFFIXES


@cache
def media_suffixes() -> set[str]:
    return {*Image.registered_extensions(), *_VIDEO_SUFFIXES, *_PLUGIN_SUFFIXES} - _DATA_SUFFIXES


class FoundFile(NamedTuple):
    path: Path
    relative: Path  # relative to the folder that the user named

    @property
    def is_video(self) -> bool:
        return is_video_name(self.path.name)

    def absolute(self) -> str:
        """The absolute path, which a processor cannot mistake for a URL or for base64."""
        if not self.path.is_file():
            raise FileNotFoundError("no such file")
        return str(self.path.absolute())


def with_ending(path: Path, ending: str) -> Path:
    """The path with `ending` added. A name that would be too long is cut, and gains a hash."""
    whole = Path(f"{path}{ending}")
    # Some file systems count characters, so an earlier release may have written a longer name.
    if len(os.fsencode(whole.name)) <= _LONGEST_NAME or os.path.lexists(whole):
        return whole
    start, digest = path.name, hashlib.sha256(os.fsencode(path.name)).hexdigest()
    while len(os.fsencode(start)) > _KEPT_OF_A_LONG_NAME:
        start = start[:-1]
    return path.with_name(f"{start}~{digest[:16]}{ending}")


def _is_typescript(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return b"\0" not in file.read(4096)
    return False


def _holds_picture(path: Path) -> bool:
    try:
        Image.open(path, formats=_DETECTED_BY_CONTENT).close()
    except Image.DecompressionBombError:
        return True
    except Exception:  # Pillow's plugins raise many types
        return False
    return True


def is_media(path: Path) -> bool:
    if (suffix := path.suffix.lower()) not in media_suffixes():
        return os.path.isfile(path) and _holds_picture(path)
    return not (suffix in _ALSO_TYPESCRIPT and os.path.isfile(path) and _is_typescript(path))


class FileSearch:
    """Walks folders and follows links, but skips `output`. It remembers what it left out."""

    def __init__(
        self, output: Path | None = None, is_wanted: Callable[[Path], bool] = is_media
    ) -> None:
        self.unreadable: list[str] = []
        self._skipped: Counter[str] = Counter()
        self._output, self._is_wanted = output and output.resolve(), is_wanted

    def files(self, paths: Sequence[Path]) -> list[FoundFile]:
        """The wanted files in the named folders, and all the named files, without repeats."""
        found: dict[Path, FoundFile] = {}
        for named in paths:
            if not named.is_dir():
                found.setdefault(named.absolute(), FoundFile(named, Path(named.name)))
            elif not (inside := list(self.walk(named))):
                reasons = "; ".join([*self.unreadable, *self.remarks()])
                raise FileNotFoundError(f"{named} holds no images or videos. {reasons}".strip())
            else:
                for path in inside:
                    found.setdefault(path.absolute(), FoundFile(path, path.relative_to(named)))
        return list(found.values())

    def walk(self, folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
        """Yield the wanted files in sorted order. `above` holds the folders that led here."""
        if (real := folder.resolve()) in above:
            self._skipped["linked in a loop"] += 1
            return
        try:
            is_output = above and real == self._output
            names = [] if is_output else sorted(path.name for path in folder.iterdir())
        except OSError as error:
            self.unreadable.append(f"{folder}: cannot read this folder: {error.strerror}")
            return
        for path in map(folder.joinpath, names):
            if path.name.startswith("."):
                self._skipped["hidden"] += 1
            elif os.path.isdir(path):
                yield from self.walk(path, (*above, real))
            elif self._is_wanted(path):
                yield path
            elif not os.path.exists(path):  # it may well be a folder
                self.unreadable.append(f"{path}: it is a broken link, or may not be looked at")
            else:
                self._skipped[path.suffix.lower() or "without a suffix"] += 1

    def remarks(self) -> list[str]:
        """A line that counts the skipped files, if there were any."""
        kinds = ", ".join(f"{count} {kind}" for kind, count in self._skipped.most_common())
        return [f"Passed over {self._skipped.total()}: {kinds}"] if kinds else []
