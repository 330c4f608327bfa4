"""Moves host pixels to a GPU in their own type, without making the host wait."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from ...pictures import Pixels
from ...plan import CPU
from ...sources.views import tensor_view, view_of
from ..portable.patches import as_tensor


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def upload(array: NDArray[Any], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Copy through pinned memory on a side stream, which overlaps the kernels already queued."""
    staged = torch.empty(array.shape, dtype=dtype, device=CPU, pin_memory=device.type == "cuda")
    np.copyto(tensor_view(staged).view(array.dtype), array)
    if device.type != "cuda":  # Triton's interpreter
        return staged
    current, side = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(side):
        resident = staged.to(device, non_blocking=True)
    current.wait_stream(side)
    resident.record_stream(current)
    return resident


def resident(picture: Pixels, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The picture on `device`, as a (channel, row, column) tensor of any strides."""
    if isinstance(picture, torch.Tensor) and (picture.device == device or picture.device != CPU):
        return picture.to(device).resolve_neg()
    view, *further_parts = view_of(picture).parts
    if further_parts:
        view = tensor_view(as_tensor(picture, CPU)[:3])
    strides = [stride // view.itemsize for stride in view.strides]
    span = 1 + sum((side - 1) * stride for side, stride in zip(view.shape, strides, strict=True))
    if not view.flags.aligned or min(strides) < 0 or 3 * span > 4 * view.size:
        return upload(view, dtype, device)
    # A dense picture crosses as one plain copy, in whatever layout it has.
    flat = upload(as_strided(view, (span,), (view.itemsize,)), dtype, device)
    return flat.as_strided(view.shape, strides)
