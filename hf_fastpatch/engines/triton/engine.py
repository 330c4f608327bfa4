"""The Triton engine: gathers frames into launches of one kernel."""

from collections import defaultdict
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from triton.runtime import JITFunction

from ...plan.pictures import Size
from ...plan.plans import CPU, Plan, ReferenceOps
from ..native.axes import integer_taps
from ..outputs import ELEMENTS, kernel_values
from ..portable import loaded_slabs
from . import kernel
from .staging import Staging, upload

# The most frames in one launch. The GPU then starts on a long video while the host still loads it.
_MOST_FRAMES = 128
_FLOAT_COPY_BYTES = 512 << 20
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
# Triton decides this when it defines the kernel, and a later change of the variable does not count.
INTERPRETED = not isinstance(kernel.write_tiles, JITFunction)


class _Source(NamedTuple):
    """One frame on the device, and where its patches go."""

    pixels: torch.Tensor
    size: Size
    resized: Size
    out_offset: int
    repeats: int


@lru_cache(maxsize=128)
def _axis(filter: str, inputs: int, outputs: int) -> NDArray[np.int32]:
    """The weights of one axis, in the format that `kernel.AxisHead` describes."""
    starts, _, weights, precision = integer_taps("torch", filter, inputs, outputs)
    head = kernel.AxisHead(inputs, outputs, weights.shape[1], precision)
    biases = 128 * (weights.sum(axis=1) - (1 << precision)) + (1 << precision - 1)
    digits = np.zeros((outputs, head.taps + 1), np.int32)
    # A low byte of 128 or more counts as negative, so it carries into the high one.
    digits[:, :-1] = (128 - weights) ^ 128
    return np.concatenate([head, starts, biases, digits.ravel()], dtype=np.int32)


@lru_cache(maxsize=64)
def _values(
    ops: ReferenceOps, dtypes: tuple[torch.dtype, torch.dtype], device: torch.device
) -> NDArray[np.int32]:
    values = kernel_values(ops, *dtypes, device)
    words = np.zeros(3 * 256, np.int32)
    words[: values.size] = values.view(f"i{values.itemsize}").ravel()
    return words


def _table_and_taps(
    filter: str | None, sources: list[_Source]
) -> tuple[NDArray[np.int64], list[NDArray[np.int32]]]:
    """A `kernel.Entry` for each source and, given a filter, the axes that they point to."""
    axes, placed, end = [], {}, 0
    geometries: dict[tuple[Size, Size], tuple[int, ...]] = {}
    for size, resized in {source[1:3] for source in sources}:
        across, down = (size[1], resized[1]), (size[0], resized[0])
        for axis in across, down:
            if axis not in placed:
                placed[axis] = end
                if filter:
                    axes.append(_axis(filter, *axis))
                    end += len(axes[-1])
        geometries[size, resized] = *resized, placed[across], placed[down]
    fields: list[int] = []
    for pixels, size, resized, out_offset, repeats in sources:
        fields += pixels.data_ptr(), *pixels.stride(), out_offset, repeats
        fields += geometries[size, resized]
    return np.array(fields, np.int64), axes


def _launch(plan: Plan, out: torch.Tensor, sources: list[_Source], mode: int) -> None:
    filter = plan.ops.filter if mode == kernel.RESIZE_BYTES.value else None
    table, taps = _table_and_taps(filter, sources)
    values = _values(plan.ops, (plan.input_dtype, out.dtype), CPU if plan.cpu_exact else out.device)
    # Each part starts at a multiple of 16 bytes. Triton would compile again for one that did not.
    words = upload(
        np.concatenate([values, table.view(np.int32), *taps, np.zeros(1, np.int32)]), out.device
    )
    taps_start = len(values) + 2 * len(table)
    tiles = max(
        -(-height // kernel.TILE_ROWS) * -(-width // kernel.TILE_COLUMNS)
        for height, width in {source.resized for source in sources}
    )
    kernel.write_tiles[tiles, 3 * len(sources)](
        words[len(values) : taps_start].view(torch.int64),
        words[taps_start:],
        words,
        out.view(_INTEGERS[out.element_size()]),
        mode,
        ELEMENTS[out.dtype],
        *plan.layout[:3],
        kernel.TILE_ROWS,
        kernel.TILE_COLUMNS,
        enable_fp_fusion=False,
    )


def _resized_by_torch(plan: Plan, sources: list[_Source]) -> list[_Source]:
    """Upstream's float32 resize on the device, one call for each pair of sizes."""
    groups = defaultdict(list)
    for source in sources:
        groups[source.size, source.resized].append(source)
    results = []
    for (_, resized), group in groups.items():
        pixels = [source.pixels for source in group]
        batch = torch.stack(pixels) if len(pixels) > 1 else pixels[0][None]
        floats = batch.to(torch.float32, memory_format=torch.contiguous_format)
        frames = plan.ops.resize(floats, resized, batch.device)
        results += [s._replace(pixels=frame) for s, frame in zip(group, frames, strict=True)]
    return results


def _write(plan: Plan, out: torch.Tensor, sources: list[_Source]) -> None:
    at_final_size = [source for source in sources if source.size == source.resized]
    to_resize = [source for source in sources if source.size != source.resized]
    if plan.input_dtype == torch.float32:
        _launch(plan, out, at_final_size + _resized_by_torch(plan, to_resize), kernel.FLOATS.value)
    elif to_resize and plan.cpu_exact:
        _launch(plan, out, sources, kernel.RESIZE_BYTES.value)
    else:
        if at_final_size:
            _launch(plan, out, at_final_size, kernel.BYTES.value)
        if to_resize:
            _launch(plan, out, _resized_by_torch(plan, to_resize), kernel.ROUND_FLOATS.value)


@dataclass(frozen=True)
class TritonEngine:
    def write(self, plan: Plan, out: torch.Tensor) -> None:
        device, layout = out.device, plan.layout
        patch, temporal, columns = layout.patch, layout.temporal, layout.columns
        dtype, most_staged = plan.input_dtype, max(out.nbytes // 8, 4 << 20)
        sources: list[_Source] = []
        staged = float_copies = 0
        current = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
        with current, closing(Staging(device)) as staging:
            for (_, geometry, rows), pictures in loaded_slabs(list(plan.slabs())):
                resized, last = geometry.resized, len(pictures) - 1
                for slot, picture in enumerate(pictures):
                    pixels = staging.resident(picture, dtype)
                    size = pixels.shape[1], pixels.shape[2]
                    offset = rows.start * columns + slot * patch * patch
                    repeats = temporal - slot if slot == last else 1
                    sources.append(_Source(pixels, size, resized, offset, repeats))
                    if pixels is not picture:
                        staged += pixels.nbytes
                    if not plan.cpu_exact and size != resized:
                        float_copies += 4 * pixels.numel()
                    full = staged > most_staged or float_copies > _FLOAT_COPY_BYTES
                    if full or len(sources) == _MOST_FRAMES:
                        _write(plan, out, sources)
                        sources, staged, float_copies = [], 0, 0
                    del pixels  # lets the next frame reuse the memory of one that is written
            if sources:
                _write(plan, out, sources)
