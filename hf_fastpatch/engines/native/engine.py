"""The native engine: cuts a plan into runs of bands for the C++ core."""

from dataclasses import dataclass

import torch

from ...plan.pictures import Picture, Region, Stored, size_of
from ...plan.plans import CPU, Geometry, Plan, Slab, Steps
from ...sources.arrays import plain
from ...sources.views import tensor_view, view_of
from ..threads import parallel_map
from ..values import ELEMENTS, kernel_values
from .axes import Resize, cropping_byte_resize, in_pass_order
from .core import core
from .float_axes import float_resize
from .sharing import Task, share_out
from .variants import Variant

# An output that overflows a core's own cache is quicker to write past the caches.
_STREAMING_BYTES = 2 << 20


def _divisor_and_factor(picture: Picture) -> tuple[float, float]:
    return (picture.divisor, picture.factor) if isinstance(picture, Stored) else (0, 0)


@dataclass(frozen=True)
class NativeEngine:
    isa: str
    variant: Variant

    def write(self, plan: Plan, out: torch.Tensor) -> None:
        layout, steps, floats = plan.layout, plan.steps, plan.input_dtype == torch.float32
        element, streaming = ELEMENTS[out.dtype], out.nbytes >= _STREAMING_BYTES
        values, rows = kernel_values(steps, plan.input_dtype, out.dtype), tensor_view(out)

        def load(slab: Slab) -> list[Picture]:
            return [self._prepared(steps, f.load(), slab.geometry) for f in slab.frames]

        def write_task(task: Task) -> None:
            slab, pictures, part, parts = task
            pictures = pictures or load(slab)
            geometry, (height, width) = slab.geometry, slab.geometry.canvas
            bands = height // layout.block
            first, stop = share = bands * part // parts, bands * (part + 1) // parts
            resize, read = self._resize(steps, floats, pictures[0], geometry)
            views, target = tuple(map(view_of, pictures)), rows[slab.rows]
            if layout.planar:
                view = views[0].cropped(read) if geometry.window else views[0]
                core.write_planes(
                    view, resize, geometry.canvas, share, element, values, target, streaming
                )
            else:
                target = target.reshape(bands, -1)[first:stop]
                core.write_bands(
                    views, resize, layout[:4], width, share, element, values, target, streaming
                )

        parallel_map(write_task, *share_out(list(plan.slabs()), layout, out.itemsize, load))

    def _prepared(self, steps: Steps, picture: Picture, geometry: Geometry) -> Picture:
        """After whatever has to happen before the kernel's own horizontal and vertical pass."""
        resized, rows = geometry.resized, geometry.kept[0]
        if self.variant.torch_resizes:
            return steps.resize(plain(picture), resized, CPU)
        return in_pass_order(self.isa, self.variant, steps.filter, picture, resized, rows=rows)

    def _resize(
        self, steps: Steps, floats: bool, picture: Picture, geometry: Geometry
    ) -> tuple[Resize, Region]:
        sizes = size_of(picture), geometry.resized, geometry.kept
        if floats:
            scaling = _divisor_and_factor(picture)
            return float_resize(self.isa, self.variant, steps.filter, *sizes, *scaling)
        return cropping_byte_resize(self.isa, steps.library, steps.filter, *sizes)
