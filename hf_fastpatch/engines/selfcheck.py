"""The self-check: before its first use, an engine must match upstream on a tiny input."""

import numpy as np
import torch

from ..common.equality import identical
from ..common.probes import run_isolated
from ..plan.pictures import Size, Stored, size_of
from ..plan.plans import CPU, Clip, Frame, Geometry, Layout, Plan, Window
from ..sources.arrays import array_frame
from .engine import Arithmetic, Engine
from .native.variants import PILLOW_PROBE_SIZES, PROBE_SIZES
from .portable import PortableEngine

SMALL_LAYOUT = Layout(2, 2, 1)


def _in_whole_blocks(size: Size, resized: Size, block: int) -> tuple[Size, Size]:
    """Round `resized` up to whole blocks, and enlarge `size` in proportion."""
    height, width = (-(-side // block) * block for side in resized)
    return (size[0] * height // resized[0], size[1] * width // resized[1]), (height, width)


def _geometry(resized: Size, layout: Layout) -> Geometry:
    """Planes are cropped and padded, but keep enough pixels to tell the variants apart."""
    if not layout.planar:
        return Geometry(resized, resized)
    height, width = resized
    return Geometry(resized, (height, width + 1), window=Window(2, 1, height - 3, width - 1))


def _scaled(stored: Stored, geometry: Geometry, device: torch.device) -> Clip:
    frame = Frame("self-check", size_of(stored), lambda: stored, dtype=torch.float32, device=device)
    return Clip([frame], geometry)


def _tiny_plan(arithmetic: Arithmetic, layout: Layout, device: torch.device) -> Plan:
    """A plan of fixed random pictures, which are the same for every `device`."""
    ops, input_dtype, output_dtype, _, cpu_exact, resizes = arithmetic
    sizes: list[tuple[Size, Size]] = [((16, 16), (16, 16))]
    if resizes:
        sizes += PILLOW_PROBE_SIZES if ops.library == "pillow" else PROBE_SIZES
    if resizes and arithmetic.device.type == "cuda":
        sizes.append(((70, 67), (36, 68)))  # several of the GPU kernel's tiles each way
    random = np.random.default_rng(0)
    clips: list[Clip] = []
    for size, resized in (_in_whole_blocks(*pair, layout.block) for pair in sizes):
        # Two frames differ within a temporal patch, and one alone is repeated.
        pixels = random.uniform(0, 256, (1 if clips else min(layout.temporal, 2), 3, *size))
        pixels[..., 0, 0] = 1e-40  # a subnormal, which Triton 3.3's division flushes to zero
        typed = pixels.astype(np.uint8 if input_dtype == torch.uint8 else np.float32)
        frames = [array_frame("self-check", frame) for frame in typed]
        clips.append(Clip(frames, _geometry(resized, layout)))
    if input_dtype == torch.float32:
        size = clips[0].size
        every_byte = torch.from_numpy(np.resize(np.arange(256, dtype=np.uint8), (3, *size)))
        divided = Stored(every_byte.to(device), divisor=255, cpu_exact=cpu_exact)
        multiplied = Stored(divided.pixels, factor=1 / 255)
        clips.append(_scaled(divided, clips[0].geometry, device))
        if layout.planar:  # bytes that are resized become floats in another loop
            clips += [_scaled(multiplied, clip.geometry, device) for clip in clips[: 1 + resizes]]
    return Plan(clips, layout, ops, output_dtype, device, cpu_exact)


def _written(
    engine: Engine, arithmetic: Arithmetic, layout: Layout, device: torch.device
) -> torch.Tensor:
    plan = _tiny_plan(arithmetic, layout, device)
    out = torch.empty(plan.shape, dtype=plan.output_dtype, device=device)
    engine.write(plan, out)
    return out


def passes(engine: Engine, arithmetic: Arithmetic, layout: Layout = SMALL_LAYOUT) -> bool:
    """Whether `engine` writes the same bits as the portable engine, which runs upstream's code.

    An engine that compiles a kernel for each layout must be checked with the call's own layout.
    """
    # Rounding to a 16-bit type would hide most of the differences that matter.
    widened = arithmetic._replace(output_dtype=torch.float32)
    if arithmetic.output_dtype.itemsize == 2 and not passes(engine, widened, layout):
        return False
    home = CPU if arithmetic.cpu_exact else arithmetic.device
    return run_isolated(
        lambda: identical(
            _written(engine, arithmetic, layout, arithmetic.device),
            _written(PortableEngine(), arithmetic, layout, home),
        )
    )
