"""Counts the calls of this process, for `stats`, the logger and the summary of `exec`.

A route is the class or function that the program called, such as "Qwen2VLImageProcessor".
"""

import logging
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from ..scope import current_scope
from . import ledger
from .messages import OTHER_REASONS, has_said, printable, say_once, tell
from .tables import Row, Table

# A reason may quote a size or a file's name, so a long run could give any number of them.
_MOST_REASONS = 32  # for each route

_logger = logging.getLogger("hf_fastpatch")
# Each value holds calls, pictures and seconds twice: for `stats`, and for `exec` if that is on.
_counts: dict[tuple[str, str, str | None], tuple[list[float], "memoryview[float] | None"]] = {}
# The reasons that have been logged. A forked child keeps them, and does not log them again.
_reasons: dict[str, set[str | None]] = {}


@dataclass(frozen=True)
class Usage(Row):
    """All the calls that took one route to one engine, for one reason."""

    route: str
    engine: str
    reason: str | None
    calls: int
    pictures: int
    seconds: float


def _start_from_zero() -> None:
    ledger.lock = threading.RLock()  # its owner may be a thread that only the parent has
    _counts.clear()
    ledger.forget_pages()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_from_zero)


def _log_first_call(route: str, engine: str, reason: str | None, is_first: bool) -> None:
    how = "upstream's code" if engine == "upstream" else f"the {engine} engine"
    line = f"{route} {'first ran' if is_first else 'fell back'} on {how}"
    line = printable(f"{line}: {reason}" if reason else line)
    _logger.info("%s", line)
    if is_first and ledger.mark(f"used {route}"):
        tell(line)


def note(route: str, engine: str, reason: str | None, pictures: int, seconds: float) -> None:
    """Count one finished call."""
    if (events := current_scope().events) is not None:
        events.append(pictures)
    is_first = is_new = False
    with ledger.lock:
        if (counts := _counts.get((route, engine, reason))) is None:
            is_first = route not in _reasons
            known = _reasons.setdefault(route, {None})
            if reason not in known and len(known) > _MOST_REASONS:
                reason = OTHER_REASONS
            is_new = reason not in known
            known.add(reason)
            if (key := (route, engine, reason)) not in _counts:
                _counts[key] = [0, 0, 0.0], ledger.counters(*key)
            counts = _counts[key]
        for copy in counts:
            if copy is not None:
                copy[0] += 1
                copy[1] += pictures
                copy[2] += seconds
    if is_first or is_new:  # outside the lock, as a log handler may block
        _log_first_call(route, engine, reason, is_first)


def note_difference(name: str, traits: Sequence[str], upstream: str) -> None:
    """Count an image that we read correctly where the `upstream` library does not. Warn once."""
    cause = " and ".join(traits)
    if (events := current_scope().events) is not None:
        return events.append((cause, name))
    ledger.add("", ledger.ON_PURPOSE, cause, 1)
    say_once(
        f"{name} has {cause}, which {upstream} misreads, so the result differs from theirs on "
        "purpose. Set HF_FASTPATCH_STRICT=1 to get theirs. This is said only once.",
        topic="deliberate difference",
    )


def note_failed_check(message: str) -> None:
    """Say that slower code has taken over: in the log, in the summary, and in one warning."""
    if not has_said(message):
        _logger.info("%s", message)
        ledger.add("", ledger.FAILED_CHECK, message, 1)
        say_once(message)


def stats() -> Table[Usage]:
    """Report which engine has run the calls of this process. A forked child starts from zero.

    Args:
        None.

    Returns:
        A list that prints as a table, with one record for each route (the class or function that
        was called), engine and reason to fall back. A record has `route`, `engine`, `reason`,
        `calls`, `pictures` and `seconds`, which can be read by attribute or by key.

    Example:
        >>> import hf_fastpatch
        >>> from PIL import Image
        >>> with hf_fastpatch.enable(pillow=True):
        ...     smaller = Image.new("RGB", (640, 480)).resize((320, 240))
        >>> any(row.route == "Image.resize" and row.pictures for row in hf_fastpatch.stats())
        True
    """
    with ledger.lock:
        rows = [
            Usage(*key, int(calls), int(pictures), seconds)
            for key, ((calls, pictures, seconds), _) in list(_counts.items())
        ]
    return Table(rows, Usage)
