"""The Triton engine: gathers frames into launches of one kernel."""

from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ...pictures import Size
from ...plan import CPU, Plan
from ...taps import integer_taps
from ..portable.engine import loaded_slabs
from ..values import ELEMENTS, kernel_values
from . import kernel
from .staging import resident, upload

_MOST_FRAMES = 65535 // 3  # CUDA's limit on a grid's second dimension
_FLOAT_COPY_BYTES = 512 << 20
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class _Source(NamedTuple):
    pixels: torch.Tensor
    resized: Size
    out_offset: int
    repeats: int

    @property
    def size(self) -> Size:
        return self.pixels.shape[1], self.pixels.shape[2]


@lru_cache(maxsize=128)
def _axis(filter: str, inputs: int, outputs: int) -> tuple[NDArray[np.int32], int]:
    taps = integer_taps("torch", filter, inputs, outputs)
    return np.concatenate([taps.starts, taps.counts, taps.weights.T.ravel()]), taps.precision


def _table_and_taps(
    plan: Plan, sources: list[_Source], with_taps: bool
) -> tuple[NDArray[np.int64], list[NDArray[np.int32]]]:
    entries, tables, end = [], [], 0
    placed: dict[tuple[int, int], tuple[int, int]] = {}
    for source in sources:
        axes = list(zip(source.size, source.resized, strict=True))[::-1] if with_taps else []
        for axis in axes:
            if axis not in placed:
                taps, precision = _axis(plan.steps.filter, *axis)
                placed[axis] = end, precision
                tables.append(taps)
                end += len(taps)
        fields = (source.pixels.data_ptr(), *source.pixels.stride(), *source.resized)
        fields += (source.out_offset, source.repeats, *(n for axis in axes for n in placed[axis]))
        entries.append(kernel.Entry(*fields))
    return np.array(entries, np.int64), tables


def _launch(plan: Plan, out: torch.Tensor, sources: list[_Source], mode: int) -> None:
    table, taps = _table_and_taps(plan, sources, mode == kernel.RESIZE_BYTES.value)
    values = kernel_values(
        plan.steps, plan.input_dtype, out.dtype, CPU if plan.cpu_exact else out.device
    )
    words = np.zeros(3 * 256, np.int32)
    words[: values.size] = values.view(f"i{values.itemsize}").ravel()
    packed = np.concatenate([table.view(np.int32).ravel(), words, *taps, np.zeros(1, np.int32)])
    on_device, table_words = upload(packed, torch.int32, out.device), 2 * table.size
    tiles = max(
        -(-height // kernel.TILE_ROWS) * -(-width // kernel.TILE_COLUMNS)
        for height, width in {source.resized for source in sources}
    )
    kernel.write_tiles[tiles, 3 * len(sources)](
        on_device[:table_words].view(torch.int64),
        on_device[table_words + words.size :],
        on_device[table_words:],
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
        frames = plan.steps.resize(floats, resized, batch.device)
        results += [s._replace(pixels=frame) for s, frame in zip(group, frames, strict=True)]
    return results


def _write(plan: Plan, out: torch.Tensor, sources: list[_Source]) -> None:
    ready = [source for source in sources if source.size == source.resized]
    unready = [source for source in sources if source.size != source.resized]
    if plan.input_dtype == torch.float32:
        _launch(plan, out, ready + _resized_by_torch(plan, unready), kernel.FLOATS.value)
    elif unready and plan.cpu_exact:
        _launch(plan, out, sources, kernel.RESIZE_BYTES.value)
    else:
        if ready:
            _launch(plan, out, ready, kernel.BYTES.value)
        if unready:
            _launch(plan, out, _resized_by_torch(plan, unready), kernel.ROUND_FLOATS.value)


@dataclass(frozen=True)
class TritonEngine:
    def write(self, plan: Plan, out: torch.Tensor) -> None:
        layout, device = plan.layout, out.device
        most_staged = max(out.nbytes // 8, 4 << 20)
        sources: list[_Source] = []
        staged = float_copies = 0
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            for slab, pictures in loaded_slabs(list(plan.slabs())):
                for slot, (frame, picture) in enumerate(zip(slab.frames, pictures, strict=True)):
                    pixels = resident(picture, frame.dtype, device)
                    offset = slab.rows.start * layout.columns + slot * layout.patch**2
                    repeats = layout.temporal - slot if slot + 1 == len(pictures) else 1
                    sources.append(_Source(pixels, slab.geometry.resized, offset, repeats))
                    staged += 0 if pixels is picture else pixels.nbytes
                    if not plan.cpu_exact and frame.size != slab.geometry.resized:
                        float_copies += 4 * pixels.numel()
                    full = staged > most_staged or float_copies > _FLOAT_COPY_BYTES
                    if full or len(sources) == _MOST_FRAMES:
                        _write(plan, out, sources)
                        sources, staged, float_copies = [], 0, 0
            if sources:
                _write(plan, out, sources)
