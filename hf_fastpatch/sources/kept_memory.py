"""A pool of reusable buffers. The page faults of a new buffer cost more than our arithmetic."""

import math
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .pillow_memory import Borrowed

POOL_BYTES = 256 << 20
SMALLEST_POOLED = 1 << 20

# The unused buffers by address, oldest first. A finaliser can add one in the middle of any
# statement, so no lock is taken: each change is one atomic dict operation.
_idle: dict[int, NDArray[np.uint8]] = {}
if hasattr(os, "register_at_fork"):
    # Writing to inherited pages would copy each of them.
    os.register_at_fork(after_in_child=_idle.clear)


class _Loan(Borrowed):
    """The base of every array on a buffer. When it is deleted, the buffer returns to the pool."""

    owner = None  # if `__init__` was interrupted

    def __del__(self, idle: dict[int, NDArray[np.uint8]] = _idle) -> None:
        buffer: Any = self.owner
        # A module's names are None as Python exits.
        if POOL_BYTES and buffer is not None and buffer.size <= POOL_BYTES:
            idle[self.address] = buffer
            kept = 0
            for address, other in reversed(idle.copy().items()):
                kept += other.size
                if kept > POOL_BYTES:
                    idle.pop(address, None)


def _take(size: int) -> tuple[NDArray[np.uint8], int]:
    for address, buffer in reversed(_idle.copy().items()):
        if size <= buffer.size <= size * 1.5 and _idle.pop(address, None) is not None:
            return buffer, address
    memory = np.empty(size + 64, np.uint8)  # unlike torch, NumPy asks for huge pages
    start = -memory.ctypes.data % 64
    return memory[start : start + size], memory.ctypes.data + start


def kept_array(shape: tuple[int, ...], typestr: str = "|u1") -> NDArray[Any]:
    """An uninitialised array, whose memory returns to the pool when its last view is deleted."""
    size = math.prod(shape) * int(typestr[2:])
    return np.asarray(_Loan(*_take(size), shape=shape, typestr=typestr))
