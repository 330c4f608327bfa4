"""Throw odd shapes, strides and tap tables at the C++ binding. Run it under the sanitizers:

scripts/sanitized.sh python scripts/fuzz_binding.py --jobs 20000

A sound job must give the bytes of core_reference.py on every instruction set. A spoiled one must be
refused with a ValueError, or give the same bytes on all of them.
"""

import argparse
import random
from collections import Counter
from typing import Any

import core_reference as reference
import numpy as np
from core_reference import Array, Axis

from hf_fastpatch import _core

ELEMENT_BYTES = {"uint8": 1, "float32": 4, "float16": 2, "bfloat16": 2}
EXTREMES = [0, -1, 2**10 + 1, 2**26 + 1, 2**31 - 1, -(2**31)]


class Job:
    """What all kinds of call share. Any number may be spoiled."""

    def __init__(self, seed: int, spoil_rate: float) -> None:
        self.random, self.arrays = random.Random(seed), np.random.default_rng(seed)
        self.spoil_rate = spoil_rate
        self.dtype = np.dtype(np.float32 if self.random.random() < 0.2 else np.uint8)
        scalings = [*[(0, 0)] * 5, (1, 0), (255, 0), (0, 1 / 255)]
        self.divisor: float
        self.factor: float
        self.divisor, self.factor = (
            self.random.choice(scalings) if self.dtype == np.uint8 else (0, 0)
        )
        self.floats = self.dtype == np.float32 or self.divisor != 0 or self.factor != 0

    def near(self, number: int) -> int:
        spoil = self.random.random() < self.spoil_rate
        return max(0, number + self.random.choice([-1, 1])) if spoil else number

    def spoiled(self, number: int) -> int:
        spoil = self.random.random() < self.spoil_rate
        return self.random.choice(EXTREMES) if spoil else self.near(number)

    def make_frames(self, count: int, height: int, width: int) -> None:
        self.axes: list[Axis] = []
        if self.random.random() < 0.8:
            widest = self.random.choice([5, width, 4 * width, 2000])
            size = self.random.randint(1, 80), self.random.randint(1, widest)
            self.axes = [self.axis(size[1], width), self.axis(size[0], height)]
            height, width = size
        self.frames = tuple(self.frame(height, width) for _ in range(count))

    def axis(self, inputs: int, outputs: int) -> Axis:
        """Windows that move forwards, evenly or in arbitrary jumps, with arbitrary weights."""
        starts = np.sort(self.arrays.integers(0, inputs, outputs))
        if self.random.random() < 0.6:
            starts = np.arange(outputs) * inputs // outputs
        widths = self.arrays.integers(1, self.random.choice([2, 5, 9, 18, 70]), outputs)
        counts = np.minimum(np.maximum.accumulate(starts + widths), inputs) - starts
        largest = self.random.choice([1, 2**14, 2**15 - 1, 2**15, 33000, 2**23 - 2**16 - 1])
        weights = self.arrays.integers(-largest, largest + 1, (outputs, self.near(counts.max())))
        weights *= self.arrays.random(weights.shape) < self.random.choice([0.1, 1, 1])
        fused_from = self.arrays.integers(1, counts + 1)
        if self.random.random() < 0.5:
            fused_from = 1 + (counts - 1) // 4 * 4
        for column in (starts, counts, fused_from):
            index = self.random.randrange(outputs)
            column[index] = self.spoiled(column[index])
        # Mostly a precision at which the sums fall inside 0..255 often enough to tell.
        precision = self.random.choice([min(largest.bit_length(), 22)] * 3 + [1, 9, 22])
        return Axis(
            self.spoiled(inputs),
            starts.astype(np.int32),
            counts.astype(np.int32)[: self.near(outputs)],
            (weights / largest).astype(np.float32) if self.floats else weights.astype(np.int32),
            self.spoiled(precision),
            fused_from.astype(np.int32) if self.floats else None,
        )

    def frame(self, height: int, width: int) -> tuple[tuple[Array, ...], bool, Array | None]:
        blend = None
        if self.dtype == np.uint8 and self.random.random() < 0.25:
            blend = self.arrays.integers(0, 256, self.near(256 * 256), np.uint8)
            blend[-256:] = np.arange(256)
        side_by_side = self.random.random() < 0.5
        length = width if side_by_side else height
        cuts = {0, length, *self.arrays.integers(0, length, self.random.choice([0, 0, 1, 3]))}
        sides = np.diff(sorted(cuts)).tolist()
        sizes = [(height, side) if side_by_side else (side, width) for side in sides]
        return tuple(self.part(3 + (blend is not None), *s) for s in sizes), side_by_side, blend

    def part(self, channels: int, height: int, width: int) -> Array:
        """Any strides, over memory that holds not one byte more than they reach."""
        shape = [self.near(side) for side in (channels, height, width)]
        turned = self.random.random() < 0.3
        lines, length = (width, height) if turned else (height, width)
        pixel = self.random.choice([0, 1, 1, 1, 2, 3, 3, 4, 4, 5])
        line = self.random.choice([0, 1, *[length * pixel, length * pixel + 3] * 3])
        channel = self.random.choice([0, 1, *[1 if pixel > 2 else lines * line] * 4])
        steps = (channel, pixel, line) if turned else (channel, line, pixel)
        size = self.dtype.itemsize
        strides = [step * size * self.random.choice([1, 1, -1]) for step in steps]
        spans = [max(side - 1, 0) * stride for side, stride in zip(shape, strides, strict=True)]
        pixels = self.arrays.integers(0, 256, sum(map(abs, spans)) // size + 1).astype(self.dtype)
        if size == 4:
            pixels *= self.random.choice([1, 1 / 255, -1e6])
        misalignment = self.random.choice([0, 0, 1]) if size == 4 else 0
        memory = np.concatenate([np.zeros(misalignment, np.uint8), pixels.view(np.uint8)])
        offset = misalignment - sum(span for span in spans if span < 0)
        part: Array = np.ndarray(shape, self.dtype, memory, offset, strides)
        if len(part) == 4:
            part[3, self.arrays.random(shape[1:]) < self.random.choice([0, 0.99, 1])] = 255
        return part

    def resize(self, isa: str) -> tuple[str, Any, Any, float, float]:
        if not self.axes:
            return isa, None, None, self.divisor, self.factor
        across, down = _core.make_axis(*self.axes[0], isa), _core.make_axis(*self.axes[1], None)
        return isa, across, down, self.divisor, self.factor


class ValueJob(Job):
    """A call that turns pixels into values."""

    def make_output(self, count: int) -> None:
        pick, choose = self.random.randint, self.random.choice
        self.element = choose(list(ELEMENT_BYTES)[self.floats and not self.spoil_rate :])
        itemsize = ELEMENT_BYTES[self.element]
        self.values: Array = self.arrays.uniform(1, 9, self.near(9)).astype(np.float32)
        if not self.floats:
            self.values = self.table(itemsize)[: self.near(768 * itemsize)]
        self.out_bytes = self.near(count * itemsize)
        self.out_offset, self.streaming = self.near(4 * pick(0, 16)), pick(0, 3) > 0
        if pick(0, 1):  # whole cache lines, or vectors, have loops of their own
            self.out_offset = choose([0, 0, 0, 16, 32, 48])

    def memory(self) -> Array:
        """It starts at a cache line, and ends in bytes that have to stay as they are."""
        size = self.out_offset + self.out_bytes
        whole = np.full(size + 128, 7, np.uint8)
        start = -whole.ctypes.data % 64
        return whole[start : start + size + 64]

    def table(self, itemsize: int) -> Array:
        """Arbitrary bytes, or a normalisation such as a processor makes."""
        if itemsize != 4 or self.random.random() < 0.3:
            return self.arrays.integers(0, 256, 768 * itemsize, np.uint8)
        mean, deviation = self.arrays.uniform(1, 255, (2, 3, 1)).astype(np.float32)
        return ((np.arange(256, dtype=np.float32) - mean) / deviation).view(np.uint8).ravel()


class BandJob(ValueJob):
    def __init__(self, seed: int, spoil_rate: float) -> None:
        super().__init__(seed, spoil_rate)
        pick, choose = self.random.randint, self.random.choice
        channels_last = self.random.random() < 0.25
        patch, merge = choose([pick(1, 20), 14, 16]), pick(1, 3)
        temporal = 1 if channels_last else pick(1, 3)
        bands, block = pick(1, 3), patch * merge
        self.canvas = bands * block, pick(1, 4) * block
        height, width = (choose([side, side, pick(1, side)]) for side in self.canvas)
        self.make_frames(self.near(pick(1, temporal)), height, width)
        self.layout = (
            self.spoiled(patch),
            self.spoiled(merge),
            self.spoiled(temporal),
            channels_last,
        )
        self.canvas_width = self.spoiled(self.canvas[1])
        first = pick(0, bands - 1)
        self.bands = self.spoiled(first), self.spoiled(bands)
        self.make_output((bands - first) * 3 * temporal * block * self.canvas[1])

    def run(self, isa: str) -> bytes:
        memory = self.memory()
        _core.write_bands(
            self.frames,
            self.resize(isa),
            self.layout,
            self.canvas_width,
            self.bands,
            self.element,
            self.values,
            memory[self.out_offset : -64],
            self.streaming,
        )
        return memory.tobytes()

    def expected(self) -> bytes:
        canvases = []
        for frame in self.frames:
            pixels = reference.resized(frame, self.axes, self.divisor, self.factor)
            canvas = np.zeros((3, *self.canvas), pixels.dtype)
            canvas[:, : pixels.shape[1], : pixels.shape[2]] = pixels
            canvases.append(reference.finished(canvas, self.element, self.values))
        bands = reference.bands(canvases, *self.layout)[slice(*self.bands)]
        return b"\7" * self.out_offset + bands.tobytes() + b"\7" * 64


class PlaneJob(ValueJob):
    def __init__(self, seed: int, spoil_rate: float) -> None:
        super().__init__(seed, spoil_rate)
        pick, choose = self.random.randint, self.random.choice
        canvas = choose(
            [(pick(1, 70), pick(1, 150)), (pick(1, 70), 64), (pick(1, 5), pick(500, 2200))]
        )
        self.make_frames(1, *(choose([side, side, pick(1, side)]) for side in canvas))
        self.canvas = self.spoiled(canvas[0]), self.spoiled(canvas[1])
        first = choose([0, pick(0, canvas[0] - 1)])
        self.rows = (
            self.spoiled(first),
            self.spoiled(choose([canvas[0], pick(first + 1, canvas[0])])),
        )
        self.make_output(3 * canvas[0] * canvas[1])

    def run(self, isa: str) -> bytes:
        memory = self.memory()
        output = self.element, self.values, memory[self.out_offset : -64], self.streaming
        _core.write_planes(self.frames[0], self.resize(isa), self.canvas, self.rows, *output)
        return memory.tobytes()

    def expected(self) -> bytes:
        pixels = reference.resized(self.frames[0], self.axes, self.divisor, self.factor)
        values = reference.finished(pixels, self.element, self.values)
        planes = np.zeros((3, *self.canvas), values.dtype)
        planes[:, : values.shape[1], : values.shape[2]] = values
        untouched = planes.view(np.uint8)
        untouched[:, : self.rows[0]] = untouched[:, self.rows[1] :] = 7
        return b"\7" * self.out_offset + planes.tobytes() + b"\7" * 64


class RowJob(Job):
    def __init__(self, seed: int, spoil_rate: float) -> None:
        super().__init__(seed, spoil_rate)
        pick = self.random.randint
        height, width = pick(1, 90), pick(1, 150)
        self.make_frames(1, height, width)
        first = pick(0, height - 1)
        self.first_row = self.spoiled(first)
        self.shape = [self.near(n) for n in (4 - self.floats, pick(1, height - first), width)]
        self.margin = pick(0, 2)

    def output(self) -> tuple[Array, Array]:
        """Memory, and the part of it to write."""
        channels, rows, width = self.shape
        memory: Array
        if self.floats:
            memory = np.full((channels, rows, self.margin + width), 7, np.float32)
        else:
            memory = np.full((rows, self.margin + width, channels), 7, np.uint8).transpose(2, 0, 1)
        return memory, memory[..., self.margin :]

    def run(self, isa: str) -> bytes:
        memory, out = self.output()
        _core.write_rows(
            self.frames[0], self.resize(isa), self.first_row, out, self.first_row % 2 == 0
        )
        return memory.tobytes()

    def expected(self) -> bytes:
        memory, out = self.output()
        pixels = reference.resized(self.frames[0], self.axes, self.divisor, self.factor)
        out[...] = reference.rows(pixels)[:, self.first_row :][:, : out.shape[1]]
        return memory.tobytes()


def _result(job: BandJob | PlaneJob | RowJob, isa: str) -> bytes | None:
    try:
        return job.run(isa)
    except ValueError:
        return None


def check(seed: int) -> str:
    """Run one job on every instruction set, and name what became of it."""
    spoil_rate = [0, 0, 0.005, 0.03][seed % 4]
    kinds: list[type[BandJob | PlaneJob | RowJob]] = [RowJob, BandJob, PlaneJob, BandJob, PlaneJob]
    job = kinds[seed % 5](seed, spoil_rate)
    expected = _result(job, "scalar") if spoil_rate else job.expected()
    for isa in _core.instruction_sets():
        if _result(job, isa) != expected:
            raise AssertionError(f"{isa} is wrong on the job with seed {seed}")
    return (
        "refused" if expected is None else "ran alike" if spoil_rate else "equalled the reference"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--jobs", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0, help="the first job's")
    args = parser.parse_args()
    outcomes = Counter(map(check, range(args.seed, args.seed + args.jobs)))
    print(", ".join(f"{count} jobs {outcome}" for outcome, count in outcomes.items()))


if __name__ == "__main__":
    main()
