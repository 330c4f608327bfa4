"""The portable engine. It runs upstream's own resize and normalisation, on any device."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from ..common.threads import parallel_map
from ..plan.pictures import Pixels
from ..plan.plans import CPU, Geometry, Plan, Slab
from ..sources.arrays import plain

_CACHE_BYTES = 1 << 19


def as_tensor(picture: Pixels, device: torch.device) -> torch.Tensor:
    """A channels-first tensor of an RGB Pillow image, or of a channels-first array.

    On the CPU a Pillow image keeps its unused fourth channel: that layout is the cheapest to copy
    and the one in which torch resizes.
    """
    if isinstance(picture, Image.Image):
        width, height = picture.size
        pixels = np.empty((height, width * 4), np.uint8)
        chunk = max(1, _CACHE_BYTES // (8 * width))
        for top in range(0, height, chunk):
            strip = picture.crop((0, top, width, min(top + chunk, height))).tobytes("raw", "RGBX")
            pixels[top : top + chunk] = np.frombuffer(strip, np.uint8).reshape(-1, width * 4)
        tensor = torch.from_numpy(pixels).to(device).view(height, width, 4).permute(2, 0, 1)
        return tensor if device.type == "cpu" else tensor[:3]
    if isinstance(picture, np.ndarray):
        shareable = picture.flags.writeable and picture.flags.aligned and min(picture.strides) >= 0
        picture = torch.from_numpy(picture if shareable else picture.copy(order="K"))
    return picture.to(device)


def write_patches(
    frames: Sequence[torch.Tensor],
    normalize: Callable[[torch.Tensor], torch.Tensor],
    patch: int,
    merge: int,
    out: torch.Tensor,
    channels_last: bool = False,
) -> None:
    """Write one temporal patch's resized RGB frames to their rows; the last frame repeats.

    Pixels are reordered while they are still bytes, and normalised a few bands at a time, so that
    no float copy leaves the cache before it reaches `out`.
    """
    _, height, width = frames[0].shape
    block, area = patch * merge, patch * patch
    bands = height // block
    chunk = max(1, _CACHE_BYTES // (12 * block * width)) if out.device.type == "cpu" else bands
    if channels_last:
        slots = out.view(bands, merge * width // patch, -1, area, 3).permute(0, 1, 4, 2, 3)
    else:
        slots = out.view(bands, merge * width // patch, 3, -1, area)
    for index, frame in enumerate(frames):
        squares = frame.unflatten(2, (-1, merge, patch)).unflatten(1, (bands, merge, patch))
        in_order = squares.permute(0, 1, 4, 2, 5, 3, 6)
        repeats = slice(index, index + 1 if index + 1 < len(frames) else None)
        for first in range(0, bands, chunk):
            target = slots[first : first + chunk, :, :, repeats]
            values = normalize(in_order[:, first : first + chunk].reshape(3, -1, area))
            target.copy_(values.reshape(3, len(target), -1, 1, area).permute(1, 2, 0, 3, 4))


def write_planes(
    frame: torch.Tensor, normalize: Callable[[torch.Tensor], torch.Tensor], out: torch.Tensor
) -> None:
    """Write a resized RGB frame to the top left of three planes, and zeros to the rest."""
    _, height, width = frame.shape
    chunk = max(1, _CACHE_BYTES // (12 * width)) if out.device.type == "cpu" else height
    for top in range(0, height, chunk):
        rows = slice(top, min(top + chunk, height))
        out[:, rows, :width] = normalize(frame[:, rows].contiguous())
    out[:, :height, width:] = 0
    out[:, height:] = 0


def loaded_slabs(slabs: Sequence[Slab]) -> Iterator[tuple[Slab, list[Pixels]]]:
    """Each slab with its pictures. Image files are decoded in parallel, one slab to a thread."""
    firsts = [slab.frames[0] for slab in slabs]
    parallel = any(f.slow_to_load for f in firsts) and not any(f.in_order for f in firsts)
    # Loading may scale pixels on a GPU. Another thread would not use the caller's CUDA stream.
    parallel = parallel and all(f.device == CPU for slab in slabs for f in slab.frames)
    threads = torch.get_num_threads() if parallel else 1
    for first in range(0, len(slabs), threads):
        window = slabs[first : first + threads]
        loaded = parallel_map(lambda slab: [plain(f.load()) for f in slab.frames], window, threads)
        yield from zip(window, loaded, strict=True)


def _padded_to_canvas(resized: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    (height, width), (bottom, right) = geometry.resized, geometry.canvas
    if (height, width) == (bottom, right):
        return resized
    return torch.nn.functional.pad(resized, (0, right - width, 0, bottom - height))


@dataclass(frozen=True)
class PortableEngine:
    def write(self, plan: Plan, out: torch.Tensor) -> None:
        ops, layout = plan.ops, plan.layout
        for (_, geometry, rows), pictures in loaded_slabs(list(plan.slabs())):
            resized = (ops.resize(picture, geometry.resized, out.device) for picture in pictures)
            if layout.planar:
                down, across = geometry.kept
                kept = next(resized)[:, down.start : down.stop, across.start : across.stop]
                write_planes(kept, ops.normalize, out[rows].view(3, *geometry.canvas))
            else:
                frames = [_padded_to_canvas(frame, geometry) for frame in resized]
                patch, merge, channels_last = layout.patch, layout.merge, layout.channels_last
                write_patches(frames, ops.normalize, patch, merge, out[rows], channels_last)
