"""The resampling weights of one axis, exactly as torch and Pillow compute them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

RADIUS = {"bilinear": 1, "bicubic": 2}


class Taps(NamedTuple):
    """Output i is the sum, over k < counts[i], of weights[i, k] * input[starts[i] + k]."""

    starts: NDArray[np.int32]
    counts: NDArray[np.int32]
    weights: NDArray[Any]
    precision: int  # fractional bits of integer weights


def _identity(size: int, one: np.generic, precision: int) -> Taps:
    start = np.arange(size, dtype=np.int32)
    return Taps(start, np.ones(size, np.int32), np.full((size, 1), one), precision)


def _filter_values(filter: str, x: NDArray[np.float64]) -> NDArray[np.float64]:
    if filter == "bilinear":
        return np.maximum(1.0 - x, 0.0)
    # The Keys cubic with a = -0.5. Its outer piece is exactly 0 at x = 2.
    x = np.minimum(x, 2.0)
    inner = (1.5 * x - 2.5) * x * x + 1.0
    outer = (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5
    return np.where(x < 1.0, inner, outer)


def integer_taps(arithmetic: str, filter: str, inputs: int, outputs: int) -> Taps:
    """Fixed-point taps for uint8. Every operation's order matters to the last bit."""
    if inputs == outputs:
        return _identity(inputs, np.int32(1 << 14), 14)
    scale = inputs / outputs
    stretch = max(scale, 1.0)
    support = RADIUS[filter] * stretch
    centre = scale * np.arange(0.5, outputs)
    start = np.maximum((centre - support + 0.5).astype(np.int32), 0)
    count = np.minimum((centre + support + 0.5).astype(np.int32), inputs) - start

    # Taps run down the first axis: NumPy then adds them in order, and its inner loops are long.
    tap = np.arange(count.max(), dtype=np.float64)[:, None]
    weights = _filter_values(filter, np.abs((tap + start - centre + 0.5) * (1.0 / stretch)))
    weights *= tap < count
    weights /= weights.sum(axis=0) if outputs > 1 else weights.cumsum()[-1]

    precision = 22
    if arithmetic == "torch":
        largest = float(weights.max())
        precision = next((p for p in range(22) if 0.5 + largest * 2 ** (p + 1) >= 2**15), 22)
    weights *= 1 << precision
    weights += np.copysign(0.5, weights)
    return Taps(start, count, weights.T.astype(np.int32, order="C"), precision)


def _responses(filter: str, combs: NDArray[np.float32], outputs: int) -> NDArray[np.float32]:
    # Calls this small stay off OpenMP, which would hang in a forked child.
    step = max(1, 2**14 // max(outputs, combs.shape[1]))
    parts = [torch.from_numpy(combs[None, None, i : i + step]) for i in range(0, len(combs), step)]
    resized = (
        torch.nn.functional.interpolate(part, (part.shape[2], outputs), mode=filter, antialias=True)
        for part in parts
    )
    return np.concatenate([part[0, 0].numpy() for part in resized])


def float_taps(filter: str, inputs: int, outputs: int) -> Taps:
    """Float32 taps, read off torch's response to combs of impulses.

    Their last bits depend on how torch was compiled, so no formula could stand in. A comb of
    infinities marks the taps of weight zero too, which count in the order of summation.
    """
    if inputs == outputs:
        return _identity(inputs, np.float32(1), 0)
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
