"""Feeds a plan to the portable engine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from ..plan import Plan, Slab
from ..sources.frames import Picture
from .portable import write_patches
from .threads import parallel_map


def loaded_slabs(slabs: Sequence[Slab]) -> Iterator[tuple[Slab, list[Picture]]]:
    """Each slab with its pictures. Files are decoded in parallel, one slab to a thread."""
    slow = any(slab.frames[0].slow_to_load for slab in slabs)
    threads = torch.get_num_threads() if slow else 1
    for first in range(0, len(slabs), threads):
        window = slabs[first : first + threads]
        pictures = parallel_map(lambda slab: [f.load() for f in slab.frames], window, threads)
        yield from zip(window, pictures, strict=True)


@dataclass(frozen=True)
class PortableEngine:
    def write(self, plan: Plan, out: torch.Tensor) -> None:
        steps, layout = plan.steps, plan.layout
        for slab, pictures in loaded_slabs(list(plan.slabs())):
            frames = [steps.resize(picture, slab.resized, out.device) for picture in pictures]
            write_patches(frames, steps.normalize, layout.patch, layout.merge, out[slab.rows])
