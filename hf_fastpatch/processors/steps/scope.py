"""Our versions of upstream's shared steps run only within a processor's call."""

import os
import threading
from functools import partial
from typing import Any

import torch
from torchvision.transforms.v2 import functional

from .resizing import resize_tensor
from .taken import Taken, in_progress


class _ResizeSlot:
    """The entry for plain tensors in torchvision's table of resizes, ours while any call lasts.

    Every class comes through it, by whatever name it knows the function, and no other operation
    is slowed. Other threads meanwhile pass straight on to torchvision's.
    """

    def __init__(self) -> None:
        tables = getattr(getattr(functional, "_utils", None), "_KERNEL_REGISTRY", {})
        self._table: dict[type, Any] = tables.get(functional.resize, {})
        self._lock = threading.RLock()
        self._callers: list[int] = []
        self._ours: partial[Any] | None = None

    def enter(self) -> None:
        with self._lock:
            if not self._callers and torch.Tensor in self._table:
                self._ours = partial(resize_tensor, self._table[torch.Tensor])
                self._table[torch.Tensor] = self._ours
            self._callers.append(threading.get_ident())

    def leave(self) -> None:
        with self._lock:
            self._callers.remove(threading.get_ident())
            self._restore_if_idle()

    def after_fork(self) -> None:
        """The calls of the parent's other threads never end in the child."""
        self._lock = threading.RLock()
        self._callers = [caller for caller in self._callers if caller == threading.get_ident()]
        self._restore_if_idle()

    def _restore_if_idle(self) -> None:
        ours = self._ours
        if not self._callers and ours and self._table.get(torch.Tensor) == ours:
            self._table[torch.Tensor] = ours.args[0]


_slot = _ResizeSlot()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_slot.after_fork)


class fast_steps:
    """Within it, and on this thread alone, our steps do what they can of upstream's work.

    A generator would be shorter, and would weigh on the call of a thumbnail.
    """

    def __enter__(self) -> Taken:
        # A tracer has to see upstream's operations, or it would take our result for a constant.
        is_traced = torch._C._is_tracing() or torch._C._len_torch_dispatch_stack()
        taken = Taken()
        _slot.enter()
        self._token = in_progress.set(None if is_traced else taken)
        return taken

    def __exit__(self, *error: object) -> None:
        in_progress.reset(self._token)
        _slot.leave()
