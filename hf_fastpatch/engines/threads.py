"""Sleeping helper threads that survive a fork, unlike OpenMP's."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Batch:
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
    def __init__(self, forked: bool = False) -> None:
        self.forked = forked
        self.invitations: SimpleQueue[_Batch] = SimpleQueue()
        self.growing = threading.Lock()
        self.count = 0

    def invite(self, batch: _Batch, wanted: int) -> None:
        with self.growing:
            while self.count < wanted:
                threading.Thread(target=self.serve, name="hf_fastpatch", daemon=True).start()
                self.count += 1
        for _ in range(wanted):
            self.invitations.put(batch)

    def serve(self) -> None:
        while True:
            self.invitations.get().help()


_helpers = _Helpers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Helpers.__init__(_helpers, forked=True))


@contextmanager
def checking() -> Iterator[None]:
    """For running torch's own code on the CPU, as the checks before a first use do."""
    with ExitStack() as scope:
        if not torch.empty(0).is_cpu:  # another default device has been set
            scope.enter_context(torch.device("cpu"))
        if _helpers.forked:  # if the parent has used OpenMP, a second thread would hang
            scope.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield


def parallel_map(
    function: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> list[Result]:
    """Map on at most `threads` threads. The caller is one, so busy cores delay nothing."""
    wanted = min(threads, len(items)) - 1
    if wanted < 1:
        return [function(item) for item in items]
    batch = _Batch(function, items)
    try:
        _helpers.invite(batch, wanted)
        batch.work()
        batch.close()
        if batch.errors:
            raise batch.errors[min(batch.errors)]
    except BaseException:
        batch.close()
        # An error's traceback holds the batch, and that cycle would keep the call's buffers alive.
        batch.errors.clear()
        batch.results.clear()
        raise
    return [batch.results.pop(index) for index in range(len(items))]
