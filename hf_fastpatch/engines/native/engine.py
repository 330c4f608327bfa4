"""The native engine: divides a plan among threads, each of which calls the C++ core.

The smallest unit of work is a band, which is one row of blocks of patches.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...common.threads import parallel_map
from ...plan.pictures import Picture, Region, Stored, size_of
from ...plan.plans import CPU, Geometry, Layout, Plan, ReferenceOps, Slab
from ...sources.arrays import plain
from ...sources.views import tensor_view, view_of
from ..outputs import ELEMENTS, kernel_values
from .axes import Resize, cropping_byte_resize, in_pass_order
from .core import core
from .float_axes import float_resize
from .variants import Variant

# An output that is larger than a CPU core's cache is quicker to write with non-temporal stores.
_STREAMING_BYTES = 2 << 20
# Waking a thread costs more than it saves, unless the thread has this much to read and write.
_BYTES_PER_THREAD = 16 << 20


def is_worth_streaming(out: torch.Tensor) -> bool:
    return out.nbytes >= _STREAMING_BYTES


class Task(NamedTuple):
    """The work of one kernel call: part number `part` of a slab that is cut into `parts`."""

    slab: Slab
    pictures: list[Picture] | None = None  # if None, the task loads them and frees them itself
    part: int = 0
    parts: int = 1


def _cost(slab: Slab, layout: Layout, output_itemsize: int) -> int:
    """Roughly the time that a slab takes, in bytes of memory traffic."""
    frame = slab.frames[0]
    per_pixel = 64 if frame.slow_to_load else 6 * frame.dtype.itemsize
    written = (slab.rows.stop - slab.rows.start) * layout.columns * output_itemsize
    return len(slab.frames) * frame.size[0] * frame.size[1] * per_pixel + written


def _divide_work(
    slabs: list[Slab], layout: Layout, output_itemsize: int, load: Callable[[Slab], list[Picture]]
) -> tuple[list[Task], int]:
    """Return the tasks, and the number of threads to run them on.

    A slab normally goes whole to one thread. One that is so large that the other threads would
    be idle is loaded beforehand, and split into several tasks.
    """
    threads = torch.get_num_threads()
    costs = [_cost(slab, layout, output_itemsize) for slab in slabs] if threads > 1 else []
    threads = min(threads, sum(costs) // _BYTES_PER_THREAD)
    # A video decoder has its own threads, and would have to seek if we read frames out of order.
    if threads <= 1 or any(slab.frames[0].in_order for slab in slabs):
        return [Task(slab) for slab in slabs], 1

    share = -(-sum(costs) // (2 * threads))
    large = [(slab, cost) for slab, cost in zip(slabs, costs, strict=True) if cost > share]
    loaders = threads if any(slab.frames[0].slow_to_load for slab, _ in large) else 1
    tasks = []
    loaded = parallel_map(load, [slab for slab, _ in large], loaders)
    for (slab, cost), pictures in zip(large, loaded, strict=True):
        parts = min(slab.geometry.canvas[0] // layout.block, -(-cost // share))
        tasks += [Task(slab, pictures, part, parts) for part in range(parts)]
    tasks += [Task(slab) for slab, cost in zip(slabs, costs, strict=True) if cost <= share]
    return tasks, threads


@dataclass(frozen=True)
class NativeEngine:
    isa: str
    variant: Variant

    def write(self, plan: Plan, out: torch.Tensor) -> None:
        layout, ops, floats = plan.layout, plan.ops, plan.input_dtype == torch.float32
        element = ELEMENTS[out.dtype]
        streaming = is_worth_streaming(out) and not plan.is_read_next
        values, rows = kernel_values(ops, plan.input_dtype, out.dtype), tensor_view(out)

        def load(slab: Slab) -> list[Picture]:
            return [self._prepared(ops, f.load(), slab.geometry) for f in slab.frames]

        def run_task(task: Task) -> None:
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
                core.write_planes(view, resize, *where)
            else:
                target = target.reshape(bands, -1)[first:stop]
                place = layout[:4], width, share, element, values, target, streaming
                core.write_bands(views, resize, *place)

        parallel_map(run_task, *_divide_work(list(plan.slabs()), layout, out.itemsize, load))

    def _prepared(self, ops: ReferenceOps, picture: Picture, geometry: Geometry) -> Picture:
        """Do any resizing that must come before the kernel's horizontal and vertical passes."""
        resized, rows = geometry.resized, geometry.kept[0]
        if self.variant.torch_resizes:
            return ops.resize(plain(picture), resized, CPU)
        return in_pass_order(self.isa, self.variant, ops.filter, picture, resized, rows=rows)

    def _resize(
        self, ops: ReferenceOps, floats: bool, picture: Picture, geometry: Geometry
    ) -> tuple[Resize, Region]:
        sizes = size_of(picture), geometry.resized, geometry.kept
        if floats:
            scaling = (picture.divisor, picture.factor) if isinstance(picture, Stored) else (0, 0)
            return float_resize(self.isa, self.variant, ops.filter, *sizes, *scaling)
        return cropping_byte_resize(self.isa, ops.library, ops.filter, *sizes)
