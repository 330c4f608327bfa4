"""The ledger: a private folder in which all the processes under `exec` keep their counts.

The counters are in memory-mapped files, called pages. So a count needs no system call, and survives
even if its process is killed. The folder is removed when the command ends.
"""

import mmap
import os
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from zlib import crc32

from .messages import printable

VARIABLE = "HF_FASTPATCH_LEDGER"
# In the place of an engine's name, these mark the other kinds of entry.
ON_PURPOSE, FAILED_CHECK, COMPARED = "on purpose", "failed check", "compared: "

_COUNTERS = struct.Struct("3d")  # calls, pictures, seconds
_LABEL = 1000  # bytes of route, engine and reason, which follow the counters
_SLOT = _COUNTERS.size + _LABEL
_PAGE = 32 * _SLOT

# Guards every count. It is re-entrant, as a signal handler may process a picture during a count.
lock = threading.RLock()
_pages: dict[Path, mmap.mmap] = {}  # those that this process alone writes to
_counters: dict[tuple[str, str, str], "memoryview[float] | None"] = {}


def _path_of_mark(folder: str, event: str) -> Path:
    return Path(folder, f"mark-{crc32(printable(event).encode()):x}")


def mark(event: str, folder: str | None = None) -> bool:
    """Record an event, and return whether this process is the first under `exec` to do so."""
    if folder := folder or os.environ.get(VARIABLE):
        with suppress(OSError):
            _path_of_mark(folder, event).touch(exist_ok=False)
            return True
    return False


def is_marked(folder: str, event: str) -> bool:
    return _path_of_mark(folder, event).exists()


def _lock_and_map(path: Path) -> mmap.mmap:
    """Take a page that no running process has. One that a finished worker has left is reused."""
    with open(path, "x+b" if sys.platform == "win32" else "a+b") as file:
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # held for as long as the map exists
        # Not sparse: on a full disk, writing to a hole through a map would kill the process.
        file.write(bytes(_PAGE - file.seek(0, os.SEEK_END)))
        file.flush()
        return mmap.mmap(file.fileno(), _PAGE)


def _own_pages(folder: str) -> Iterator[mmap.mmap]:
    yield from list(_pages.values())
    for number in count():
        if (path := Path(folder, f"page-{number}")) not in _pages:
            try:
                _pages[path] = _lock_and_map(path)
            except (BlockingIOError, FileExistsError):  # another process has it
                continue
            yield _pages[path]


def counters(route: str, engine: str, reason: str | None) -> "memoryview[float] | None":
    """The counters of calls, pictures and seconds. None if `exec` is not collecting them."""
    if folder := os.environ.get(VARIABLE):
        text = "\t".join([printable(route)[:100], engine, printable(reason or "")])
        label = text.encode()[:_LABEL].ljust(_LABEL, b"\0")
        with suppress(OSError, ValueError):
            for page in _own_pages(folder):
                for start in range(0, _PAGE, _SLOT):
                    place = slice(start + _COUNTERS.size, start + _SLOT)
                    if page[place] in (label, bytes(_LABEL)):
                        page[place] = label
                        return memoryview(page)[start : place.start].cast("d")
    return None


def add(route: str, kind: str, detail: str, *amounts: float) -> None:
    """Add to the counters of an entry that `stats` does not list."""
    with lock:
        if (key := (route, kind, detail)) not in _counters:
            _counters[key] = counters(*key)
        if (counts := _counters[key]) is not None:
            for index, amount in enumerate(amounts):
                counts[index] += amount


def forget_pages() -> None:
    """For a new ledger, and for a forked child, which leaves the parent's pages to the parent."""
    _pages.clear()
    _counters.clear()


def entries(folder: str) -> Iterator[tuple[str, str, str, float, float, float]]:
    """Route, engine, reason, calls, pictures and seconds. Several may have the same first three."""
    for path in Path(folder).glob("page-*"):
        page = path.read_bytes()
        for start in range(0, len(page) - _SLOT + 1, _SLOT):
            calls, pictures, seconds = _COUNTERS.unpack_from(page, start)
            if calls:
                label = page[start + _COUNTERS.size : start + _SLOT].rstrip(b"\0")
                route, engine, reason = label.decode(errors="ignore").split("\t")
                yield route, engine, reason, calls, pictures, seconds
