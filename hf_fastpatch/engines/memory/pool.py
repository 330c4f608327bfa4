"""Output memory. The page faults of a fresh buffer cost more than all of the arithmetic."""

import os
import weakref

import numpy as np
import torch
from numpy.typing import NDArray

from ...plan.plans import CPU
from . import shared

POOL_BYTES = 256 << 20
_SMALLEST_POOLED = 1 << 20
_SAME_WIDTH = {1: np.uint8, 2: np.float16, 4: np.float32, 8: np.float64}

# Buffers whose last tensor has gone, oldest first. A finaliser can run in the middle of any
# statement, so this is guarded by the atomicity of dict operations and not by a lock.
_idle: dict[int, NDArray[np.uint8]] = {}
if hasattr(os, "register_at_fork"):
    # Writing to inherited pages would copy each of them.
    os.register_at_fork(after_in_child=_idle.clear)


def _take(size: int) -> NDArray[np.uint8] | None:
    for key, buffer in reversed(_idle.copy().items()):
        if size <= buffer.size <= size * 1.5 and _idle.pop(key, None) is not None:
            return buffer
    return None


def _give_back(buffer: NDArray[np.uint8]) -> None:
    _idle[id(buffer)] = buffer
    kept = 0
    for key, idle in reversed(_idle.copy().items()):
        kept += idle.size
        if kept > POOL_BYTES:
            _idle.pop(key, None)


def _fresh(size: int) -> NDArray[np.uint8]:
    memory = np.empty(size + 64, np.uint8)  # unlike torch, NumPy asks for huge pages
    start = -memory.ctypes.data % 64
    return memory[start : start + size]


def allocate(shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    size = shape[0] * shape[1] * dtype.itemsize
    if size < _SMALLEST_POOLED or device != CPU:
        return torch.empty(shape, dtype=dtype, device=device)
    # Only the tensor's storage holds `owner`, and every view or array of it holds the storage.
    if lease := shared.lease(size):
        owner = np.ndarray(shape, _SAME_WIDTH[dtype.itemsize], lease.memory)
        weakref.finalize(owner, os.close, lease.descriptor).atexit = False
    else:
        buffer = _take(size)
        if buffer is None:
            buffer = _fresh(size)
        owner = np.ndarray(shape, _SAME_WIDTH[dtype.itemsize], buffer)
        if buffer.size <= POOL_BYTES:
            weakref.finalize(owner, _give_back, buffer).atexit = False
    tensor = torch.from_numpy(owner)
    shared.watch(tensor, lease)
    return tensor if tensor.dtype == dtype else tensor.view(dtype)
