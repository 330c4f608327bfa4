"""What a kernel writes for each pixel value."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..plan.plans import CPU, Steps
from ..sources.views import tensor_view

# The output types that the kernels write, by the names that they know them by.
ELEMENTS = {getattr(torch, name): name for name in ("uint8", "float32", "float16", "bfloat16")}


@lru_cache(maxsize=64)
def kernel_values(
    steps: Steps, input_dtype: torch.dtype, output_dtype: torch.dtype, device: torch.device = CPU
) -> NDArray[Any]:
    """For uint8, upstream's own step run on 0..255 on `device`; for float32, its constants."""
    if input_dtype != torch.uint8:
        return steps.affine()
    ramp = torch.arange(256, dtype=torch.uint8, device=device).repeat(3, 1, 1)
    return tensor_view(steps.normalize(ramp).to(output_dtype).contiguous())


def same_bytes(a: torch.Tensor, b: torch.Tensor) -> bool:
    words = (tensor_view(tensor).view(f"u{tensor.itemsize}") for tensor in (a, b))
    return (a.dtype, a.shape) == (b.dtype, b.shape) and np.array_equal(*words)
