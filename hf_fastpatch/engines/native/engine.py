"""The native engine: cuts a plan into runs of bands for the C++ core."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from ...plan.pictures import Picture, Region, Stored, size_of
from ...plan.plans import CPU, Geometry, Plan, ReferenceOps, Slab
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
_PREPARED_AT_ONCE = 16


def _divisor_and_factor(picture: Picture) -> tuple[float, float]:
    return (picture.divisor, picture.factor) if isinstance(picture, Stored) else (0, 0)


@dataclass(frozen=True)
class NativeEngine:
    isa: str
    variant: Variant

    def write(self, plan: Plan, out: torch.Tensor) -> None:
        layout, ops, floats = plan.layout, plan.ops, plan.input_dtype == torch.float32
        element, streaming = ELEMENTS[out.dtype], out.nbytes >= _STREAMING_BYTES
        values, rows = kernel_values(ops, plan.input_dtype, out.dtype), tensor_view(out)

        def load(slab: Slab) -> list[Picture]:
            return [self._prepared(ops, f.load(), slab.geometry) for f in slab.frames]

        def kernel_call(task: Task) -> Callable[[], None]:
            slab, pictures, part, parts = task
            pictures = pictures or load(slab)
            geometry, (height, width) = slab.geometry, slab.geometry.canvas
            bands = height // layout.block
            first, stop = share = bands * part // parts, bands * (part + 1) // parts
            resize, read = self._resize(ops, floats, pictures[0], geometry)
            views, target = tuple(map(view_of, pictures)), rows[slab.rows]
            if layout.planar:
                view = views[0].cropped(read) if geometry.window else views[0]
                where = geometry.canvas, share, element, values, target, streaming
                return partial(core.write_planes, view, resize, *where)
            target = target.reshape(bands, -1)[first:stop]
            place = layout[:4], width, share, element, values, target, streaming
            return partial(core.write_bands, views, resize, *place)

        tasks, threads = share_out(list(plan.slabs()), layout, out.itemsize, load)
        if threads > 1 or len(tasks) == 1 or not self._reads_in_place(plan):
            parallel_map(lambda task: kernel_call(task)(), tasks, threads)
            return
        # A kernel empties the caches, after which our Python runs several times more slowly.
        for first in range(0, len(tasks), _PREPARED_AT_ONCE):
            for call in [kernel_call(task) for task in tasks[first : first + _PREPARED_AT_ONCE]]:
                call()

    def _reads_in_place(self, plan: Plan) -> bool:
        """Whether pictures are as a rule in memory already, so that preparing one takes none."""
        frames = (frame for clip in plan.clips for frame in clip.frames)
        is_decoded = not any(frame.slow_to_load or frame.in_order for frame in frames)
        return is_decoded and plan.ops.library == "torch" and not self.variant.torch_resizes

    def _prepared(self, ops: ReferenceOps, picture: Picture, geometry: Geometry) -> Picture:
        """After whatever has to happen before the kernel's own horizontal and vertical pass."""
        resized, rows = geometry.resized, geometry.kept[0]
        if self.variant.torch_resizes:
            return ops.resize(plain(picture), resized, CPU)
        return in_pass_order(self.isa, self.variant, ops.filter, picture, resized, rows=rows)

    def _resize(
        self, ops: ReferenceOps, floats: bool, picture: Picture, geometry: Geometry
    ) -> tuple[Resize, Region]:
        sizes = size_of(picture), geometry.resized, geometry.kept
        if floats:
            scaling = _divisor_and_factor(picture)
            return float_resize(self.isa, self.variant, ops.filter, *sizes, *scaling)
        return cropping_byte_resize(self.isa, ops.library, ops.filter, *sizes)
