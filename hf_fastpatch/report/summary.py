"""The summary that `exec` prints when its command ends."""

import os
import shutil
import tempfile
from collections import Counter
from contextlib import suppress

from . import ledger
from .messages import OTHER_REASONS, tell

IMPORTED_TRANSFORMERS = "imported transformers"
_MOST_REASONS = 3  # for each route


def _lock_folder(folder: str, pid: int) -> str:
    """The path of an empty folder. Only the process that removes it prints the summary."""
    return os.path.join(folder, f"command-{pid}")


def begin() -> str:
    """Make the ledger's folder, for a command that ends when this process does."""
    folder = os.path.abspath(tempfile.mkdtemp(prefix="hf-fastpatch-"))
    try:
        os.mkdir(_lock_folder(folder, os.getpid()))
    except OSError:
        remove(folder)
        raise
    return folder


def _pictures(number: int) -> str:
    return f"{number:,} picture{'s' * (number != 1)}"


def _lines(folder: str) -> list[str]:
    sped_up: Counter[tuple[str, str]] = Counter()
    seconds_of: dict[tuple[str, str], float] = {}
    left: dict[str, Counter[str]] = {}
    for route, engine, reason, _, pictures, seconds in sorted(ledger.entries(folder)):
        if engine == "upstream":
            left.setdefault(route, Counter())[reason] += int(pictures)
        else:
            sped_up[route, engine] += int(pictures)
            seconds_of[route, engine] = seconds_of.get((route, engine), 0.0) + seconds
    lines = [
        f"{route}: {_pictures(number)} on the {engine} engine in {seconds_of[route, engine]:.3f} s"
        for (route, engine), number in sped_up.most_common()
    ]
    if not sped_up and ledger.is_marked(folder, IMPORTED_TRANSFORMERS):
        lines.append("transformers was imported, but nothing was sped up")
    for route, reasons in left.items():
        ranked = [item for item in reasons.most_common() if item[0] != OTHER_REASONS]
        del ranked[_MOST_REASONS:]
        if rest := reasons.total() - sum(number for _, number in ranked):
            ranked.append((OTHER_REASONS, rest))
        for reason, number in ranked:
            line = f"{route}: {_pictures(number)} left to upstream"
            lines.append(f"{line}: {reason}" if reason else line)
    return lines


def remove(folder: str) -> None:
    for _ in range(5):  # a process that outlives the command may be adding a file
        shutil.rmtree(folder, ignore_errors=True)


def finish(folder: str, pid: int) -> None:
    """Print the summary and remove the folder, once, if `pid` is the command's process."""
    with suppress(OSError):
        os.rmdir(_lock_folder(folder, pid))
        try:
            lines = _lines(folder)
        finally:
            remove(folder)
        tell(*lines)
