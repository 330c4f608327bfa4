"""Memory for an output: kept from an earlier call, or shared with a DataLoader's main process."""

import os
import weakref

import numpy as np
import torch

from ..plan.plans import CPU
from ..sources.kept_memory import SMALLEST_POOLED, kept_array
from . import shared_memory

_SAME_WIDTH = {1: "|u1", 2: "=f2", 4: "=f4", 8: "=f8"}


def allocate(shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    size = shape[0] * shape[1] * dtype.itemsize
    if size < SMALLEST_POOLED or device != CPU:
        return torch.empty(shape, dtype=dtype, device=device)
    # Only the tensor's storage holds `owner`, and every view or array of it holds the storage.
    if lease := shared_memory.lease(size):
        owner = np.ndarray(shape, _SAME_WIDTH[dtype.itemsize], lease.memory)
        weakref.finalize(owner, os.close, lease.descriptor).atexit = False
    else:
        owner = kept_array(shape, _SAME_WIDTH[dtype.itemsize])
    tensor = torch.from_numpy(owner)
    shared_memory.watch(tensor, lease)
    return tensor if tensor.dtype == dtype else tensor.view(dtype)
