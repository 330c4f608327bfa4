"""Throw odd shapes, strides and tap tables at the C++ binding. Run it under the sanitizers:

scripts/sanitized.sh python scripts/fuzz_binding.py --jobs 20000

A job must be refused with a ValueError, or give the same bytes on every instruction set.
"""

import argparse
import random
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hf_fastpatch import _core

ELEMENT_BYTES = {"uint8": 1, "float32": 4, "float16": 2, "bfloat16": 2}
EXTREMES = [0, -1, 2**10 + 1, 2**26 + 1, 2**31 - 1, -(2**31)]


class Job:
    """A valid call, of which any number may be spoiled."""

    def __init__(self, seed: int) -> None:
        self.random, self.arrays = random.Random(seed), np.random.default_rng(seed)
        self.spoil_rate = self.random.choice([0, 0.01, 0.05])
        self.floats = self.random.random() < 0.3
        pick = self.random.randint
        tall, wide, merge, temporal = pick(1, 17), pick(1, 17), pick(1, 3), pick(1, 3)
        bands = pick(1, 3)
        resized = bands * tall * merge, pick(1, 4) * wide * merge
        self.axes, size = None, resized
        if self.random.random() < 0.8:
            size = pick(1, 80), pick(1, self.random.choice([5, 100, 2000]))
            self.axes = self.taps(size[1], resized[1]), self.taps(size[0], resized[0])
        self.frames = tuple(self.frame(*size) for _ in range(self.near(pick(1, temporal))))
        self.first_row = self.spoiled(0)
        self.layout = tuple(map(self.spoiled, (tall, wide, merge, temporal)))
        first = pick(0, bands - 1)
        self.bands = self.spoiled(first), self.spoiled(bands)
        self.element = self.random.choice(list(ELEMENT_BYTES))
        itemsize = ELEMENT_BYTES[self.element]
        self.values: NDArray[Any] = self.arrays.uniform(1, 9, self.near(9)).astype(np.float32)
        if not self.floats:
            self.values = self.arrays.integers(0, 256, self.near(768 * itemsize), np.uint8)
        band_bytes = 3 * temporal * tall * merge * resized[1] * itemsize
        self.out_bytes = self.near((bands - first) * band_bytes)
        self.out_offset, self.streaming = self.near(4 * pick(0, 16)), pick(0, 1) == 1

    def near(self, number: int) -> int:
        spoil = self.random.random() < self.spoil_rate
        return max(0, number + self.random.choice([-1, 1])) if spoil else number

    def spoiled(self, number: int) -> int:
        spoil = self.random.random() < self.spoil_rate
        return self.random.choice(EXTREMES) if spoil else self.near(number)

    def taps(self, inputs: int, outputs: int) -> tuple[Any, ...]:
        """Windows that move forwards in arbitrary jumps, with arbitrary weights."""
        starts = np.sort(self.arrays.integers(0, inputs, outputs))
        widths = self.arrays.integers(1, self.random.choice([2, 6, 70]), outputs)
        counts = np.minimum(np.maximum.accumulate(starts + widths), inputs) - starts
        largest = self.random.choice([1, 2**15 - 1, 2**15, 33000, 2**23 - 2**16 - 1])
        weights = self.arrays.integers(-largest, largest + 1, (outputs, self.near(counts.max())))
        weights *= self.arrays.random(weights.shape) < self.random.choice([0.1, 1])
        fused_from = self.arrays.integers(1, counts + 1)
        for column in (starts, counts, fused_from):
            index = self.random.randrange(outputs)
            column[index] = self.spoiled(column[index])
        return (
            self.spoiled(inputs),
            starts.astype(np.int32),
            counts.astype(np.int32)[: self.near(outputs)],
            (weights / largest).astype(np.float32) if self.floats else weights.astype(np.int32),
            self.spoiled(self.random.randint(1, 22)),
            fused_from.astype(np.int32) if self.floats else None,
        )

    def frame(self, height: int, width: int) -> NDArray[Any]:
        """Any strides, over memory that holds not one byte more than they reach."""
        shape = [self.near(side) for side in (3, height, width)]
        dtype = np.dtype(np.float32 if self.floats else np.uint8)
        pixel = self.random.choice([0, 1, 1, 2, 3, 4, 5])
        row = self.random.choice([0, 1, width * pixel, width * pixel + 3])
        steps = self.random.choice([0, 1, 1, height * row]), row, pixel
        strides = [step * dtype.itemsize * self.random.choice([1, 1, -1]) for step in steps]
        spans = [max(side - 1, 0) * stride for side, stride in zip(shape, strides, strict=True)]
        pixels = self.arrays.integers(0, 256, sum(map(abs, spans)) // dtype.itemsize + 1)
        misalignment = self.random.choice([0, 0, 1]) if self.floats else 0
        memory = np.concatenate([np.zeros(misalignment, "u1"), pixels.astype(dtype).view("u1")])
        offset = misalignment - sum(span for span in spans if span < 0)
        return np.ndarray(shape, dtype, memory, offset, strides)

    def run(self, isa: str) -> bytes | None:
        memory = np.zeros(self.out_offset + self.out_bytes, np.uint8)
        try:
            across = self.axes and _core.make_axis(*self.axes[0], isa)  # type: ignore[call-arg]
            down = self.axes and _core.make_axis(*self.axes[1], None)  # type: ignore[call-arg]
            geometry: Any = self.first_row, across, down, self.layout, self.bands
            out = memory[self.out_offset :]
            _core.write_bands(  # type: ignore[call-arg]
                isa, self.frames, *geometry, self.element, self.values, out, self.streaming
            )
        except ValueError:
            return None
        return memory.tobytes()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--jobs", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0, help="the first job's")
    args = parser.parse_args()
    outcomes: Counter[str] = Counter()
    for seed in range(args.seed, args.seed + args.jobs):
        results = set(map(Job(seed).run, _core.instruction_sets()))
        if len(results) > 1:
            raise SystemExit(f"the instruction sets disagree on the job with seed {seed}")
        outcomes["refused" if results == {None} else "ran"] += 1
    print(
        f"{outcomes['ran']} jobs ran alike on all instruction sets, {outcomes['refused']} refused"
    )


if __name__ == "__main__":
    main()
