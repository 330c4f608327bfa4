"""Messages for the user: lines for the terminal, and warnings that are given once."""

# Handlers run before a fork in the reverse order of their registration. These two take locks that
# a first use needs, so they have to be registered before ours.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import sys
import threading
import warnings
from collections.abc import Hashable, Sequence
from contextlib import suppress

from .switches import is_off, is_set

# First uses import modules and fill caches. A child that is forked in the middle of one would
# inherit locks that nobody releases, so a fork waits for this lock.
first_use = threading.RLock()
# A library that registers its handler after ours may by then hold a lock that the first use needs.
_LONGEST_FORK_WAIT = 30.0  # seconds


def _release_in_parent() -> None:
    with suppress(RuntimeError):  # the wait ran out
        first_use.release()


def _release_in_child() -> None:
    try:
        first_use.release()
    except RuntimeError:  # its owner is a thread that only the parent has
        first_use._at_fork_reinit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: first_use.acquire(timeout=_LONGEST_FORK_WAIT),
        after_in_parent=_release_in_parent,
        after_in_child=_release_in_child,
    )

_said: set[Hashable] = set()


def has_said(topic: Hashable) -> bool:
    return topic in _said


def say_once(message: str, topic: Hashable = None) -> None:
    """Warn, unless this message, or another on the same topic, has been given already."""
    topic = topic or message
    if topic not in _said:
        _said.add(topic)
        warnings.warn(f"hf_fastpatch: {message}", stacklevel=2)


OTHER_REASONS = "other reasons"  # stands for those that are too many to keep apart


def printable(text: object) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def tell(*lines: str) -> None:
    """Write to stderr in one piece. A program that has closed it must not fail for our sake."""
    with suppress(AttributeError, OSError, ValueError):
        sys.stderr.write("".join(f"hf_fastpatch: {printable(line)}\n" for line in lines))
        sys.stderr.flush()


_TOPIC = "deliberate difference"


def is_strict() -> bool:
    return is_set("HF_FASTPATCH_STRICT") or is_off()


def has_told_of_difference() -> bool:
    return has_said(_TOPIC)


def tell_of_difference(name: str, traits: Sequence[str], upstream: str) -> None:
    say_once(
        f"{name} has {' and '.join(traits)}, which {upstream} misreads, so the result differs "
        "from theirs on purpose. Set HF_FASTPATCH_STRICT=1 to get theirs. This is said only once.",
        topic=_TOPIC,
    )
