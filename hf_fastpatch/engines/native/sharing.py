"""Shares a call's work among threads."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ...plan.pictures import Picture
from ...plan.plans import Layout, Slab
from ..threads import parallel_map

# Less memory traffic than this does not repay waking a thread.
_BYTES_PER_THREAD = 16 << 20


class Task(NamedTuple):
    """One of `parts` equal runs of a slab's bands."""

    slab: Slab
    pictures: list[Picture] | None = None  # None: the task loads them, and lets them go after
    part: int = 0
    parts: int = 1


def _cost(slab: Slab, layout: Layout, output_itemsize: int) -> int:
    """Roughly the time that a slab takes, in bytes of memory traffic."""
    frame = slab.frames[0]
    per_pixel = 64 if frame.slow_to_load else 6 * frame.dtype.itemsize
    written = (slab.rows.stop - slab.rows.start) * layout.columns * output_itemsize
    return len(slab.frames) * frame.size[0] * frame.size[1] * per_pixel + written


def share_out(
    slabs: list[Slab], layout: Layout, output_itemsize: int, load: Callable[[Slab], list[Picture]]
) -> tuple[list[Task], int]:
    """The tasks, and the number of threads for them.

    A slab goes whole to one thread. The few that would leave other threads idle are loaded
    beforehand and split.
    """
    threads = torch.get_num_threads()
    costs = [_cost(slab, layout, output_itemsize) for slab in slabs] if threads > 1 else []
    threads = min(threads, sum(costs) // _BYTES_PER_THREAD)
    # A video decoder has threads of its own, and would have to seek for ours.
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
