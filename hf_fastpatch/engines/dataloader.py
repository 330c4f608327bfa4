"""Spares a DataLoader's worker the page faults of collating and sending each batch.

Nothing here happens until the worker first calls us. The main process is never changed.
"""

import ctypes
import os
import platform
import sys
from functools import cache, update_wrapper
from typing import Any

import torch

from ..common.wrapping import Function
from ..report.switches import is_off
from ..scope import current_scope, is_compiling
from ..sources import kept_memory
from . import shared_memory

# glibc's numbers for the settings of `mallopt`
_TRIM_THRESHOLD, _MMAP_MAX = -1, -4
_KEPT_HEAP_BYTES = 1 << 30
_JOINS = "cat", "concat", "concatenate", "stack"  # the first three are names for one operation


class _JoinInPool:
    """`torch.cat` or `torch.stack`, which now joins our outputs straight into a shared buffer.

    torch passes the real function to a `__torch_function__`, which may compare it with
    `torch.stack` to choose what to do, as tensordict's does. So this equals the real one, and
    gives way to it while such a method runs.
    """

    def __init__(self, name: str) -> None:
        self._name, self._join = name, getattr(torch, name)
        update_wrapper(self, self._join)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._join

    def __hash__(self) -> int:
        return hash(self._join)

    def __call__(self, *args: object, **kwargs: object) -> object:
        tensors = args[0] if args else kwargs.get("tensors")
        if is_compiling() or not isinstance(tensors, (list, tuple)):
            return self._join(*args, **kwargs)
        if torch.overrides.has_torch_function(tensors) and getattr(torch, self._name) is self:
            try:
                setattr(torch, self._name, self._join)
                return self._join(*args, **kwargs)
            finally:
                setattr(torch, self._name, self)
        if tensors and "out" not in kwargs and all(map(_is_large_output, tensors)):
            dtype, size = tensors[0].dtype, sum(tensor.nbytes for tensor in tensors)
            is_uniform = all(tensor.dtype == dtype for tensor in tensors)
            if is_uniform and (storage := shared_memory.lease(size)) is not None:
                # torch gives an empty `out` the shape and the strides that a new tensor would have.
                kwargs["out"] = tensors[0].new_empty(0).set_(storage, 0, (0,))
        return self._join(*args, **kwargs)


def _is_large_output(tensor: object) -> bool:
    if type(tensor) is not torch.Tensor or tensor.requires_grad:
        return False
    return torch._C._has_storage(tensor) and shared_memory.is_marked(tensor.untyped_storage())


def _new_shared_from_pool(new_shared: Function) -> object:
    """torch's default collator asks for new shared memory by this method."""

    def new(_: type, size: int, *, device: str | torch.device = "cpu") -> torch.UntypedStorage:
        storage = shared_memory.lease(size) if torch.device(device).type == "cpu" else None
        return new_shared(size, device=device) if storage is None else storage

    return classmethod(new)


def _keep_heap() -> None:
    """Have glibc reuse large blocks and not unmap them, unless the user has tuned it."""
    is_tuned = any(
        name.startswith(("MALLOC_MMAP", "MALLOC_TRIM", "GLIBC_TUNABLES")) for name in os.environ
    )
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_MAX, 0)
        mallopt(_TRIM_THRESHOLD, _KEPT_HEAP_BYTES)
        # The heap now reuses freed memory for any size, so our idle buffers would only add to it.
        kept_memory.POOL_BYTES = 0


@cache
def _patch_worker() -> None:
    shared_memory.register_reducer()
    for name in _JOINS:
        setattr(torch, name, _JoinInPool(name))
    storage: Any = torch.UntypedStorage
    storage._new_shared = _new_shared_from_pool(storage._new_shared)
    _keep_heap()


def prepare_worker() -> bool:
    """If this process is a DataLoader's worker on Linux, patch it once and return True."""
    if not torch.utils.data.get_worker_info() or sys.platform != "linux":
        return False
    if is_off() or current_scope().events is not None:  # a comparison leaves the program as it was
        return False
    with shared_memory.pool.guard:  # or else two threads could each wrap the same functions
        _patch_worker()
    shared_memory.pool.is_on = True
    return True
