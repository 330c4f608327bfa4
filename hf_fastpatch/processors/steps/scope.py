"""Turns the fast steps on for the length of one processor's call."""

import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torchvision.transforms.v2 import functional

from ...scope import Result, run_in_scope
from .resizing import resize_tensor


class _ResizeSlot:
    """The entry for plain tensors in torchvision's table of resizes, ours while any call lasts.

    Every class comes through it, by whatever name it knows the function, and no other operation
    is slowed. Other threads meanwhile pass straight on to torchvision's.
    """

    def __init__(self) -> None:
        tables = getattr(getattr(functional, "_utils", None), "_KERNEL_REGISTRY", {})
        self._table: dict[type, Any] = tables.get(functional.resize, {})
        self._lock = threading.RLock()
        self._calls: dict[object, int] = {}  # each with its thread
        self._ours: partial[Any] | None = None

    def during(self, run: Callable[[], Result]) -> Result:
        call, thread = object(), threading.get_ident()
        try:
            with self._lock:
                if not self._calls and torch.Tensor in self._table:
                    self._ours = partial(resize_tensor, self._table[torch.Tensor])
                    self._table[torch.Tensor] = self._ours
                self._calls[call] = thread
            return run()
        finally:
            # This calls no function, because a signal's handler could run there and skip the rest.
            with self._lock:
                if call in self._calls:
                    del self._calls[call]
                if not self._calls and self._ours and self._table[torch.Tensor] is self._ours:
                    self._table[torch.Tensor] = self._ours.args[0]

    def after_fork(self) -> None:
        """The calls of the parent's other threads never end in the child."""
        self._lock = threading.RLock()
        self._calls = {k: v for k, v in self._calls.items() if v == threading.get_ident()}
        if not self._calls and self._ours and self._table[torch.Tensor] is self._ours:
            self._table[torch.Tensor] = self._ours.args[0]


_slot = _ResizeSlot()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_slot.after_fork)


def with_fast_steps(run: Callable[[], Result], processor: object = None) -> tuple[Result, int]:
    """Call `run` with our steps on for this thread. Returns its result, and how many ran."""
    # A tracer has to see upstream's operations, or it would take our result for a constant.
    is_traced = torch._C._is_tracing() or torch._C._len_torch_dispatch_stack()
    steps: list[str] | None = None if is_traced else []
    result = run_in_scope(partial(_slot.during, run), processor=processor, steps=steps)
    return result, len(steps or ())
