"""Feeds a plan to the portable engine's loop."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from ...plan.pictures import Pixels
from ...plan.plans import CPU, Geometry, Plan, Slab
from ...sources.arrays import plain
from ..threads import parallel_map
from .writing import write_patches, write_planes


def loaded_slabs(slabs: Sequence[Slab]) -> Iterator[tuple[Slab, list[Pixels]]]:
    """Each slab with its pictures. Image files are decoded in parallel, one slab to a thread."""
    firsts = [slab.frames[0] for slab in slabs]
    parallel = any(f.slow_to_load for f in firsts) and not any(f.in_order for f in firsts)
    # Another thread would divide a GPU's pixels on its own stream, and not on the caller's.
    parallel = parallel and all(f.device == CPU for slab in slabs for f in slab.frames)
    threads = torch.get_num_threads() if parallel else 1
    for first in range(0, len(slabs), threads):
        window = slabs[first : first + threads]
        loaded = parallel_map(lambda slab: [plain(f.load()) for f in slab.frames], window, threads)
        yield from zip(window, loaded, strict=True)


def _on_canvas(resized: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    (height, width), (bottom, right) = geometry.resized, geometry.canvas
    if (height, width) == (bottom, right):
        return resized
    return torch.nn.functional.pad(resized, (0, right - width, 0, bottom - height))


@dataclass(frozen=True)
class PortableEngine:
    def write(self, plan: Plan, out: torch.Tensor) -> None:
        steps, layout = plan.steps, plan.layout
        for (_, geometry, rows), pictures in loaded_slabs(list(plan.slabs())):
            resized = (steps.resize(picture, geometry.resized, out.device) for picture in pictures)
            if layout.planar:
                down, across = geometry.kept
                kept = next(resized)[:, down.start : down.stop, across.start : across.stop]
                write_planes(kept, steps.normalize, out[rows].view(3, *geometry.canvas))
            else:
                frames = [_on_canvas(frame, geometry) for frame in resized]
                patch, merge, channels_last = layout.patch, layout.merge, layout.channels_last
                write_patches(frames, steps.normalize, patch, merge, out[rows], channels_last)
