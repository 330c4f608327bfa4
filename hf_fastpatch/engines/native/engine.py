"""The native engine: cuts a plan into runs of bands for the C++ core."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ...plan.pictures import Picture, Size, Stored, size_of
from ...plan.plans import CPU, Plan, Slab, Steps
from ...sources.arrays import plain
from ...sources.views import tensor_view, view_of
from ..threads import parallel_map
from ..values import ELEMENTS, kernel_values
from .axes import Resize, byte_resize, in_pass_order
from .core import core
from .float_axes import float_resize
from .sharing import Task, share_out
from .variants import Variant

# An output that overflows a core's own cache is quicker to write past the caches.
_STREAMING_BYTES = 2 << 20


def _divisor(picture: Picture) -> float:
    return picture.divisor if isinstance(picture, Stored) else 0


@dataclass(frozen=True)
class NativeEngine:
    isa: str
    variant: Variant

    def write(self, plan: Plan, out: torch.Tensor) -> None:
        layout, steps, floats = plan.layout, plan.steps, plan.input_dtype == torch.float32
        element, streaming = ELEMENTS[out.dtype], out.nbytes >= _STREAMING_BYTES
        values, rows = kernel_values(steps, plan.input_dtype, out.dtype), tensor_view(out)

        def load(slab: Slab) -> list[Picture]:
            return [self._prepared(steps, f.load(), slab.geometry.resized) for f in slab.frames]

        def write_task(task: Task) -> None:
            slab, pictures, part, parts = task
            pictures = pictures or load(slab)
            resized, (height, width) = slab.geometry.resized, slab.geometry.canvas
            bands = height // layout.block
            first, stop = bands * part // parts, bands * (part + 1) // parts
            core.write_bands(
                tuple(map(view_of, pictures)),
                self._resize(steps, floats, pictures, resized),
                layout[:4],
                width,
                (first, stop),
                element,
                values,
                rows[slab.rows].reshape(bands, -1)[first:stop],
                streaming,
            )

        parallel_map(write_task, *share_out(list(plan.slabs()), layout, out.itemsize, load))

    def _prepared(self, steps: Steps, picture: Picture, resized: Size) -> Picture:
        """After whatever has to happen before the kernel's own horizontal and vertical pass."""
        if self.variant.torch_resizes:
            return steps.resize(plain(picture), resized, CPU)
        return in_pass_order(self.isa, self.variant, steps.filter, picture, resized)

    def _resize(
        self, steps: Steps, floats: bool, pictures: Sequence[Picture], resized: Size
    ) -> Resize:
        size, divisor = size_of(pictures[0]), _divisor(pictures[0])
        if floats:
            return float_resize(self.isa, self.variant, steps.filter, size, resized, divisor)
        return byte_resize(self.isa, steps.library, steps.filter, size, resized)
