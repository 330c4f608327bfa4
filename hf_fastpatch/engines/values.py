"""What a kernel writes for each pixel value."""

from functools import lru_cache
from typing import Any

import torch
from numpy.typing import NDArray

from ..plan.plans import CPU, ReferenceOps
from ..sources.views import tensor_view

# The output types that the kernels write, by the names that they know them by.
ELEMENTS = {getattr(torch, name): name for name in ("uint8", "float32", "float16", "bfloat16")}


@lru_cache(maxsize=64)
def kernel_values(
    ops: ReferenceOps,
    input_dtype: torch.dtype,
    output_dtype: torch.dtype,
    device: torch.device = CPU,
) -> NDArray[Any]:
    """For uint8, upstream's own step run on 0..255 on `device`; for float32, its constants."""
    if input_dtype != torch.uint8:
        return ops.affine()
    ramp = torch.arange(256, dtype=torch.uint8, device=device).repeat(3, 1, 1)
    return tensor_view(ops.normalize(ramp).to(output_dtype).contiguous())
