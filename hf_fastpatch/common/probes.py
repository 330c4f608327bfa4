"""Probes: small experiments on the installed libraries, each of which runs once in a process.

A probe either compares our result with a library's, or finds out how this version behaves. It uses
a tiny input of its own, and never the caller's.
"""

# Handlers run before a fork in the reverse order of their registration. These two modules take
# locks that a probe needs, so they have to be registered before ours.
import concurrent.futures.thread  # noqa: F401
import logging
import os
import sys
import threading
from collections.abc import Callable, Hashable
from contextlib import nullcontext, suppress
from functools import partial, wraps
from typing import Any

from ..report.counting import note_failed_check
from ..scope import Result, upstream_only
from .caching import Cache

# Probes import modules and fill caches. A child that is forked in the middle of one would inherit
# locks that nobody releases, so a fork waits for this lock.
fork_lock = threading.RLock()
# A library that registers its handler after ours may by then hold a lock that the probe needs.
_LONGEST_FORK_WAIT = 30.0  # seconds
_is_forked = False
results: Cache[Any] = Cache(4096)
count = 0  # of the probes that have run, so that a timing can leave them out


def _after_fork_in_parent() -> None:
    with suppress(RuntimeError):  # the wait ran out
        fork_lock.release()


def _after_fork_in_child() -> None:
    global _is_forked
    _is_forked = True
    try:
        fork_lock.release()
    except RuntimeError:  # its owner is a thread that only the parent has
        fork_lock._at_fork_reinit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: fork_lock.acquire(timeout=_LONGEST_FORK_WAIT),
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )


def _loaded_torch() -> Any:
    """torch, if the program has finished importing it. Pillow's users are spared that import."""
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "compile") else None


def run_isolated(run: Callable[[], Result]) -> Result:
    """Call a library's own code: without our wrappers, on the CPU, and while no fork can start."""
    with fork_lock:
        if (torch := _loaded_torch()) is None:
            return upstream_only(run)
        threads = torch.get_num_threads()
        try:
            if _is_forked:  # if the parent has used OpenMP, a second thread would hang
                torch.set_num_threads(1)
            with nullcontext() if torch.empty(0).is_cpu else torch.device("cpu"):
                return upstream_only(run)
        finally:
            if _is_forked:
                torch.set_num_threads(threads)


def _result_or_none(run: Callable[[], Result]) -> Result | None:
    global count
    count += 1
    try:
        return run_isolated(run)
    except Exception:
        # A probe behaves alike each time. So an error that does not recur came from outside, as a
        # signal's time-out does, and has to reach the program.
        try:
            run_isolated(run)
        except Exception:
            logging.getLogger("hf_fastpatch").debug("a probe failed", exc_info=True)
            return None
        raise


def probe(key: Hashable, run: Callable[[], Result], warning: str | None = None) -> Result | None:
    """The result of `run`, which is called once for each key. None if it raised an error.

    If the result is false, the user is given the `warning`, once.
    """
    torch = _loaded_torch()
    result = results.get((key, torch and torch.get_default_dtype()), partial(_result_or_none, run))
    if warning and not result:
        note_failed_check(warning)
    return result


def probed(
    warning: str | None = None,
) -> Callable[[Callable[..., Result]], Callable[..., Result | None]]:
    """Makes a function into a probe, whose key is its arguments."""

    def decorate(function: Callable[..., Result]) -> Callable[..., Result | None]:
        @wraps(function)
        def cached(*args: Hashable) -> Result | None:
            return probe((function, *args), partial(function, *args), warning)

        return cached

    return decorate
