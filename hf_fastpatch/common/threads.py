"""A pool of helper threads. Unlike OpenMP's, it still works in a forked child."""

import os
import threading
from collections.abc import Callable, Sequence
from contextvars import Context
from queue import SimpleQueue
from typing import Any, TypeVar

from ..scope import carrying_scope

Item = TypeVar("Item")
Result = TypeVar("Result")


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _TaskList:
    """The items of one `parallel_map`, which the caller and the helpers take one by one."""

    def __init__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> None:
        self.pending = [(index, function, item) for index, item in enumerate(items)][::-1]
        self.results: dict[int, Any] = {}
        self.errors: dict[int, Exception] = {}
        # Each helper holds one of these while it works. A Condition would not do: it is written in
        # Python, so an interrupt can leave its lock held.
        self.busy: list[threading.Lock] = []

    def work(self) -> None:
        while True:
            try:
                index, function, item = self.pending.pop()
            except IndexError:
                return
            try:
                self.results[index] = function(item)
            except Exception as error:
                self.errors[index] = error
                self.pending.clear()

    def help(self) -> None:
        with (busy := threading.Lock()):
            self.busy.append(busy)
            self.work()

    def close(self) -> None:
        """Wait for the helpers that have started. A second Ctrl-C must not leave them writing."""
        try:
            self.pending.clear()
            for busy in self.busy:
                with busy:
                    pass
        except BaseException:
            self.close()
            raise


class _Helpers:
    def __init__(self) -> None:
        self.requests: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.starting = threading.Lock()
        self.count = 0

    def request_help(self, tasks: _TaskList, wanted: int) -> None:
        with self.starting:
            while self.count < wanted:
                thread = threading.Thread(target=self.serve, name="hf_fastpatch", daemon=True)
                Context().run(thread.start)  # an inherited context would keep the processor alive
                self.count += 1
        request = carrying_scope(tasks.help)
        for _ in range(wanted):
            self.requests.put(request)

    def serve(self) -> None:
        while True:
            self.requests.get()()


_helpers = _Helpers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Helpers.__init__(_helpers))


def parallel_map(
    function: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> list[Result]:
    """Map on at most `threads` threads. The caller works too, so it needs no helper to start."""
    wanted = min(threads, len(items)) - 1
    if wanted < 1:
        return [function(item) for item in items]
    tasks = _TaskList(function, items)
    try:
        _helpers.request_help(tasks, wanted)
        tasks.work()
        tasks.close()
        if tasks.errors:
            raise tasks.errors[min(tasks.errors)]
    except BaseException:
        tasks.close()
        # An error's traceback refers to `tasks`. That cycle would keep the call's buffers alive.
        tasks.errors.clear()
        tasks.results.clear()
        raise
    return [tasks.results.pop(index) for index in range(len(items))]
