"""The summary that `exec` prints when its command ends."""

import os
import shutil
import tempfile
from collections import Counter
from contextlib import suppress

from . import ledger
from .messages import OTHER_REASONS, tell
from .verdicts import comparison_lines

IMPORTED_TRANSFORMERS = "imported transformers"
COMPARING = "comparing"
_MOST_REASONS = 3  # for each route


def _lock_folder(folder: str, pid: int) -> str:
    """The path of an empty folder. Only the process that removes it prints the summary."""
    return os.path.join(folder, f"command-{pid}")


def begin() -> str:
    """Make the ledger's folder, for a command that ends when this process does."""
    ledger.forget_pages()
    folder = os.path.abspath(tempfile.mkdtemp(prefix="hf-fastpatch-"))
    try:
        os.mkdir(_lock_folder(folder, os.getpid()))
    except OSError:
        remove(folder)
        raise
    return folder


def _images(number: int) -> str:
    return f"{number:,} image{'s' * (number != 1)}"


def _lines(folder: str) -> list[str]:
    entries = sorted(ledger.entries(folder))
    failed_checks = sorted({entry[2] for entry in entries if entry[1] == ledger.FAILED_CHECK})
    if ledger.is_marked(folder, COMPARING):
        return failed_checks + comparison_lines(entries)
    on_purpose: Counter[str] = Counter()
    sped_up: Counter[tuple[str, str]] = Counter()
    seconds_of: dict[tuple[str, str], float] = {}
    left: dict[str, Counter[str]] = {}
    for route, engine, reason, calls, pictures, seconds in entries:
        if engine == ledger.ON_PURPOSE:
            on_purpose[reason] += int(calls)
        elif engine == "upstream":
            left.setdefault(route, Counter())[reason] += int(pictures)
        elif engine != ledger.FAILED_CHECK:
            sped_up[route, engine] += int(pictures)
            seconds_of[route, engine] = seconds_of.get((route, engine), 0.0) + seconds
    lines = [
        f"{route}: {_images(number)} on the {engine} engine in {seconds_of[route, engine]:.3f} s"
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
            line = f"{route}: {_images(number)} left to upstream"
            lines.append(f"{line}: {reason}" if reason else line)
    if total := on_purpose.total():
        causes = ", ".join(cause for cause, _ in on_purpose.most_common())
        count = "1 image differs" if total == 1 else f"{total:,} images differ"
        lines.append(f"{count} on purpose ({causes}); `exec --strict` gives upstream's pixels")
    return lines + failed_checks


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
