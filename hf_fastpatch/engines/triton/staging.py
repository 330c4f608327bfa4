"""Moves host pixels to a GPU in their own type.

Every copy goes on the current stream. A staged frame's memory is then free for the next one as soon
as its kernel is queued, however far behind the stream is.
"""

from collections import deque
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from ...plan.pictures import Pixels
from ...plan.plans import CPU
from ...sources.views import tensor_view, view_of
from ..portable import as_tensor

# The host waits for the stream once this much of its pinned memory is queued.
_MOST_PINNED_BYTES = 256 << 20


def _pinned(array: NDArray[Any], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    # The device is the CPU under Triton's interpreter.
    pinned = torch.empty(array.shape, dtype=dtype, device=CPU, pin_memory=device != CPU)
    np.copyto(tensor_view(pinned).view(array.dtype), array)
    return pinned


def upload(words: NDArray[np.int32], device: torch.device) -> torch.Tensor:
    return _pinned(words, torch.int32, device).to(device, non_blocking=True)


def _dense_span(view: NDArray[Any]) -> int | None:
    """The number of elements from first to last, if the picture can be copied as one block."""
    reach = sum((side - 1) * stride for side, stride in zip(view.shape, view.strides, strict=True))
    span = 1 + reach // view.itemsize
    dense = view.flags.aligned and min(view.strides) >= 0 and 3 * span <= 4 * view.size
    return span if dense else None


class Staging:
    """Tracks the copies to the device that one call has queued."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._queued: deque[tuple[torch.cuda.Event, int]] = deque()
        self._queued_bytes = 0
        self._last_borrowed: torch.cuda.Event | None = None

    def resident(self, picture: Pixels, dtype: torch.dtype) -> torch.Tensor:
        """The picture on the device, as a (channel, row, column) tensor of any strides."""
        if isinstance(picture, torch.Tensor):
            if picture.device == self._device and not picture.is_neg():
                return picture
            if not picture.is_cpu or picture.is_neg():
                return picture.to(self._device).resolve_neg()
        view, *further_parts = view_of(picture).parts
        if further_parts:
            view = tensor_view(as_tensor(picture, CPU)[:3])
        span = _dense_span(view)
        if span is None:
            return self._send_copy(view, dtype)
        if isinstance(picture, torch.Tensor) and picture.is_pinned():
            flat, self._last_borrowed = self._send(picture.as_strided((span,), (1,)))
        else:
            flat = self._send_copy(as_strided(view, (span,), (view.itemsize,)), dtype)
        return flat.as_strided(view.shape, [stride // view.itemsize for stride in view.strides])

    def close(self) -> None:
        """Wait until the caller's own memory has been read, because the caller may now reuse it."""
        if self._last_borrowed:
            self._last_borrowed.synchronize()

    def _send(self, pinned: torch.Tensor) -> tuple[torch.Tensor, torch.cuda.Event]:
        sent, arrived = pinned.to(self._device, non_blocking=True), torch.cuda.Event()
        arrived.record()
        return sent, arrived

    def _send_copy(self, array: NDArray[Any], dtype: torch.dtype) -> torch.Tensor:
        if self._device == CPU:
            return _pinned(array, dtype, CPU)
        self._queued_bytes += array.nbytes
        while self._queued and self._queued_bytes > _MOST_PINNED_BYTES:
            arrived, size = self._queued.popleft()
            arrived.synchronize()
            self._queued_bytes -= size
        sent, arrived = self._send(_pinned(array, dtype, self._device))
        self._queued.append((arrived, array.nbytes))
        return sent
