"""Describes torch's float32 resize to the C++ core."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

from ...plan.pictures import Region, Size
from ...plan.taps import RADIUS, Taps, identity_taps
from .axes import Axis, Resize
from .core import core
from .variants import Variant


def _responses(filter: str, combs: NDArray[np.float32], outputs: int) -> NDArray[np.float32]:
    # torch does not use OpenMP for calls this small. OpenMP would hang in a forked child.
    chunk = max(1, 2**14 // max(outputs, combs.shape[1]))
    parts = [
        torch.from_numpy(combs[None, None, i : i + chunk]) for i in range(0, len(combs), chunk)
    ]
    resized = (
        torch.nn.functional.interpolate(part, (part.shape[2], outputs), mode=filter, antialias=True)
        for part in parts
    )
    return np.concatenate([part[0, 0].numpy() for part in resized])


def float_taps(filter: str, inputs: int, outputs: int) -> Taps:
    """Measure torch's float32 weights, by having it resize combs: rows of evenly spaced ones.

    The weights' last bits depend on how torch was compiled, so no formula can give them. A comb
    of infinities also reveals the taps whose weight is zero, which affect the order of summation.
    """
    if inputs == outputs:
        return identity_taps(inputs, np.float32(1), 0)
    scale = inputs / outputs
    support = RADIUS[filter] * max(scale, 1.0)
    period = min(int(2 * support) + 6, inputs)
    teeth = np.arange(inputs) % period == np.arange(period)[:, None]
    weights = _responses(filter, teeth.astype(np.float32), outputs)
    infinities = np.where(teeth, np.float32(np.inf), np.float32(0))
    used = ~np.isfinite(_responses(filter, infinities, outputs))

    output = np.arange(outputs)
    before = np.clip((scale * (output + 0.5) - support - 2).astype(np.int64), 0, inputs - period)
    start = before + used[(before + np.arange(period)[:, None]) % period, output].argmax(axis=0)
    count = used.sum(axis=0)
    ordered = weights[(start[:, None] + np.arange(count.max())) % period, output[:, None]]
    return Taps(start.astype(np.int32), count.astype(np.int32), np.ascontiguousarray(ordered), 0)


@lru_cache(maxsize=64)
def float_axis(
    filter: str, variant: Variant, inputs: int, outputs: int, kept: range, isa: str | None
) -> Axis:
    assert variant.fused_from
    taps, read = float_taps(filter, inputs, outputs), range(inputs)
    if len(kept) < outputs:
        taps, read = taps.only(kept)
    return Axis(core.make_axis(len(read), *taps, variant.fused_from(taps.counts), isa), read)


def float_resize(
    isa: str,
    variant: Variant,
    filter: str,
    size: Size,
    resized: Size,
    kept: Region,
    divisor: float,
    factor: float = 0,
) -> tuple[Resize, Region]:
    """The resize that computes only the `kept` region, and the region of the source it reads."""
    if size == resized:
        return Resize(isa, divisor=divisor, factor=factor), kept
    down = float_axis(filter, variant, size[0], resized[0], kept[0], None)
    across = float_axis(filter, variant, size[1], resized[1], kept[1], isa)
    return Resize(isa, across.taps, down.taps, divisor, factor), (down.read, across.read)
