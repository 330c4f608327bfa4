"""What the engines write: the types of an output, its memory, and the value for each byte."""

from functools import lru_cache
from typing import Any

import torch
from numpy.typing import NDArray

from ..plan.plans import CPU, ReferenceOps
from ..sources.kept_memory import SMALLEST_POOLED, kept_array
from ..sources.views import tensor_view
from . import shared_memory
from .dataloader import prepare_worker

# The output types that the kernels can write, and the kernels' names for them.
ELEMENTS = {getattr(torch, name): name for name in ("uint8", "float32", "float16", "bfloat16")}
# NumPy has no bfloat16, so memory is allocated as a NumPy type of the same width.
_SAME_WIDTH = {1: "|u1", 2: "=f2", 4: "=f4", 8: "=f8"}


def allocate(shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A large output reuses memory, which a DataLoader's worker shares with its main process."""
    size = shape[0] * shape[1] * dtype.itemsize
    if size < SMALLEST_POOLED or device != CPU:
        return torch.empty(shape, dtype=dtype, device=device)
    if shared_memory.pool.sends_outputs and (storage := shared_memory.lease(size)) is not None:
        return torch.empty(0, dtype=dtype, device=CPU).set_(storage, 0, shape, (shape[1], 1))
    tensor = torch.from_numpy(kept_array(shape, _SAME_WIDTH[dtype.itemsize]))
    if prepare_worker():
        shared_memory.mark_output(tensor.untyped_storage())
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


@lru_cache(maxsize=64)
def kernel_values(
    ops: ReferenceOps,
    input_dtype: torch.dtype,
    output_dtype: torch.dtype,
    device: torch.device = CPU,
) -> NDArray[Any]:
    """What a kernel needs to normalise pixels.

    For uint8, that is a table of upstream's results for 0 to 255, computed on `device`. For
    float32, it is each channel's scale, mean and deviation.
    """
    if input_dtype != torch.uint8:
        return ops.affine()
    ramp = torch.arange(256, dtype=torch.uint8, device=device).repeat(3, 1, 1)
    return tensor_view(ops.normalize(ramp).to(output_dtype).contiguous())
