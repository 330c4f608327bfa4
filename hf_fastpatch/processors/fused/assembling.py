"""Makes upstream's result from the planes that an engine has written, and from a dry run."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ...engines.outputs import allocate
from ...plan.pictures import Size
from ...plan.plans import CPU
from ...sources.arrays import is_array
from ...sources.views import tensor_view
from ..options import as_returned, leaves, with_own_storage
from .job import copied
from .observing import BatchSpec, dtype_of, full_shape
from .placeholders import is_placeholder


def _interleaved(planes: torch.Tensor) -> torch.Tensor:
    """The same values in the same memory, rearranged so that the channels are innermost."""
    *leading, _, height, width = planes.shape
    for frame in tensor_view(planes).reshape(-1, 3, height * width):
        pixels = frame.reshape(-1, 3)
        for channel, values in enumerate(frame.copy()):
            pixels[:, channel] = values
    return planes.view(*leading, height, width, 3).movedim(-1, -3).detach()


def _filled(blanks: Any, pieces: Iterator[torch.Tensor]) -> Any:
    if is_array(blanks):
        return as_returned(next(pieces), isinstance(blanks, np.ndarray))
    return type(blanks)(_filled(blank, pieces) for blank in blanks)


def _mask(blank: Any, sizes: Sequence[Size], has_values: bool) -> Any:
    """An output that upstream has filled in for every pixel: 1 in a tile, and 0 in its padding."""
    shape, dtype = tuple(blank.shape), dtype_of(blank)
    mask = torch.zeros((), dtype=dtype, device=CPU).expand(shape)
    if has_values:
        mask = allocate((len(sizes), shape[-2] * shape[-1]), dtype, CPU).view(shape).detach()
        planes = mask.view(-1, *shape[-2:]).numpy()
        for plane, (height, width) in zip(planes, sizes, strict=True):
            plane[:height, :width], plane[:height, width:], plane[height:] = 1, 0, 0
    return as_returned(mask, isinstance(blank, np.ndarray))


def assemble_planes(
    batch: BatchSpec, sizes: Sequence[Size], has_values: bool, values: Any, interleaves: bool
) -> Any:
    blanks, pieces = [batch.result[key] for key in batch.places], [values]
    if len(blanks) > 1 or not is_array(blanks[0]):
        shapes: list[Any] = list(map(full_shape, leaves(blanks)))
        flat = values.view(-1).split(list(map(math.prod, shapes)))
        pieces = [
            with_own_storage(piece.view(shape)) for piece, shape in zip(flat, shapes, strict=True)
        ]
    filled = _filled(blanks, map(_interleaved, pieces) if interleaves else iter(pieces))
    data = dict(batch.result.data)
    for name, other in data.items():
        if name not in batch.places:
            data[name] = _mask(other, sizes, has_values) if is_placeholder(other) else copied(other)
    return type(batch.result)(data | dict(zip(batch.places, filled, strict=True)))
