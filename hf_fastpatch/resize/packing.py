"""Pixels of three bytes, from the pixels of four that Pillow and the kernel keep."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray


def pack(blocks: Iterable[NDArray[np.uint8]], out: NDArray[np.uint8]) -> None:
    """Runs of rows, each (4, rows, width), into the contiguous (row, column, 3) array `out`."""
    top = 0
    for block in blocks:
        pixels = block.transpose(1, 2, 0)
        height, width, _ = pixels.shape
        rows = out[top : top + height]
        # Whole words go three bytes apart, so each covers the spare byte of the one before. That
        # is ten times as quick as copying bytes. A row's last word would reach beyond it.
        words = np.ndarray((height, width - 1), np.uint32, rows.data, 0, (3 * width, 3))
        words[:] = pixels[:, :-1].view(np.uint32)[..., 0]
        rows[:, -1] = pixels[:, -1, :3]
        top += height
