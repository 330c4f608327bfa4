"""The native engine: cuts a plan into runs of bands for the C++ core."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .. import _core
from ..plan import Plan, Slab, Steps
from ..sources.frames import CPU, Picture, Size
from ..sources.views import rows_view, size_of, tensor_view, whole_view
from ..taps import float_taps, integer_taps
from .sharing import Task, share_out
from .threads import parallel_map
from .values import ELEMENTS, kernel_values
from .variants import Variant

INSTRUCTION_SETS = _core.instruction_sets()

# An output that overflows a core's own cache is quicker to write past the caches.
_STREAMING_BYTES = 2 << 20
_STRIP_PIXELS = 1 << 19


class _Axis(NamedTuple):
    handle: object
    starts: NDArray[np.int32]
    counts: NDArray[np.int32]


@lru_cache(maxsize=64)
def _axis(
    arithmetic: str, filter: str, variant: Variant, inputs: int, outputs: int, isa: str | None
) -> _Axis:
    """`isa` is given for a horizontal axis, whose taps are laid out for its vectors."""
    if variant.fused_from:
        taps = float_taps(filter, inputs, outputs)
        fused_from = variant.fused_from(taps.counts)
    else:
        taps, fused_from = integer_taps(arithmetic, filter, inputs, outputs), None
    return _Axis(_core.make_axis(inputs, *taps, fused_from, isa), taps.starts, taps.counts)


class _Output(NamedTuple):
    layout: tuple[int, int, int, int]  # patch height, patch width, merge, temporal
    element: str
    values: NDArray[Any]
    streaming: bool


@dataclass(frozen=True)
class NativeEngine:
    isa: str
    variant: Variant

    def write(self, plan: Plan, out: torch.Tensor) -> None:
        patch, merge, temporal = plan.layout
        output = _Output(
            (patch, patch, merge, temporal),
            ELEMENTS[out.dtype],
            kernel_values(plan.steps, plan.input_dtype, out.dtype),
            out.nbytes >= _STREAMING_BYTES,
        )
        rows, slabs = tensor_view(out), list(plan.slabs())

        def load(slab: Slab) -> list[Picture]:
            return [self._first_pass(plan.steps, f.load(), slab.resized) for f in slab.frames]

        def write_task(task: Task) -> None:
            slab, pictures, part, parts = task
            count = slab.resized[0] // plan.layout.block
            bands = range(count * part // parts, count * (part + 1) // parts)
            by_band = rows[slab.rows].reshape(count, -1)
            self._write_bands(
                plan.steps, pictures or load(slab), slab.resized, bands, output, by_band
            )

        parallel_map(write_task, *share_out(slabs, plan.layout, out.itemsize, load))

    def resize(self, steps: Steps, picture: Picture, resized: Size) -> NDArray[np.uint8]:
        """Resize a uint8 picture to a (row, channel, column) array."""
        return self._resize_in_one_pass(steps, self._first_pass(steps, picture, resized), resized)

    def _resize_in_one_pass(self, steps: Steps, picture: Picture, size: Size) -> NDArray[np.uint8]:
        height, width = size
        lines = np.empty((height, 3, width), np.uint8)
        each_row_a_patch = _Output((1, width, 1, 1), "uint8", np.empty(0), False)
        self._write_bands(steps, [picture], size, range(height), each_row_a_patch, lines)
        return lines

    def _first_pass(self, steps: Steps, picture: Picture, resized: Size) -> Picture:
        """Whatever has to happen before the kernel's own horizontal, then vertical, pass."""
        size = size_of(picture)
        if self.variant.torch_resizes:
            return steps.resize(picture, resized, CPU)
        if size[1] != resized[1] and self.variant.vertical_first(size, resized):
            lines = self._resize_in_one_pass(steps, picture, (resized[0], size[1]))
            return lines.transpose(1, 0, 2)
        return picture

    def _write_bands(
        self,
        steps: Steps,
        pictures: Sequence[Picture],
        resized: Size,
        bands: range,
        output: _Output,
        by_band: NDArray[Any],
    ) -> None:
        height, width = size_of(pictures[0])
        band_height = resized[0] // len(by_band)
        across = down = None
        if (height, width) != resized:
            kind = steps.arithmetic, steps.filter, self.variant
            across = _axis(*kind, width, resized[1], self.isa)
            down = _axis(*kind, height, resized[0], None)

        views = tuple(view for picture in pictures if (view := whole_view(picture)) is not None)
        in_place = len(views) == len(pictures)
        step = len(bands) if in_place else max(1, _STRIP_PIXELS * len(by_band) // (height * width))
        for first in bands[::step]:
            stop, top = min(first + step, bands.stop), 0
            if not in_place:
                top, last = first * band_height, stop * band_height - 1
                bottom = int(down.starts[last] + down.counts[last]) if down else last + 1
                top = int(down.starts[top]) if down else top
                views = tuple(rows_view(picture, top, bottom) for picture in pictures)
            _core.write_bands(
                self.isa,
                views,
                top,
                across and across.handle,
                down and down.handle,
                output.layout,
                (first, stop),
                output.element,
                output.values,
                by_band[first:stop],
                output.streaming,
            )
