"""Before its first use, a kernel must reproduce upstream's own steps on a tiny input."""

import numpy as np
import torch

from ..common.equality import identical
from ..common.probes import first_use
from ..plan.pictures import Size, Stored, size_of
from ..plan.plans import CPU, Clip, Frame, Geometry, Layout, Plan, Window
from ..sources.arrays import array_frame
from .engine import Arithmetic, Engine
from .native.variants import TELLING_PILLOW_SIZES, TELLING_SIZES
from .portable import PortableEngine
from .threads import checking

SMALL_LAYOUT = Layout(2, 2, 1)


def _in_whole_blocks(size: Size, resized: Size, block: int) -> tuple[Size, Size]:
    """Both grow alike, so that each axis still shrinks or stretches."""
    height, width = (-(-side // block) * block for side in resized)
    return (size[0] * height // resized[0], size[1] * width // resized[1]), (height, width)


def _geometry(resized: Size, layout: Layout) -> Geometry:
    """Planes are cropped and padded. They keep most, so as to tell variants apart."""
    if not layout.planar:
        return Geometry(resized, resized)
    height, width = resized
    return Geometry(resized, (height, width + 1), window=Window(2, 1, height - 3, width - 1))


def _scaled(stored: Stored, geometry: Geometry, device: torch.device) -> Clip:
    frame = Frame("self-check", size_of(stored), lambda: stored, dtype=torch.float32, device=device)
    return Clip([frame], geometry)


def _tiny_plan(arithmetic: Arithmetic, layout: Layout, device: torch.device) -> Plan:
    """The same pictures, whichever `device` is to compute them."""
    ops, input_dtype, output_dtype, _, cpu_exact, resizes = arithmetic
    sizes: list[tuple[Size, Size]] = [((16, 16), (16, 16))]
    if resizes:
        sizes += TELLING_PILLOW_SIZES if ops.library == "pillow" else TELLING_SIZES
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
    """An engine that compiles a kernel for each layout has to be given the call's own."""
    # Rounding to a 16-bit type would hide most of the differences that matter.
    widened = arithmetic._replace(output_dtype=torch.float32)
    if arithmetic.output_dtype.itemsize == 2 and not passes(engine, widened, layout):
        return False
    with first_use, checking():
        actual = _written(engine, arithmetic, layout, arithmetic.device)
        home = CPU if arithmetic.cpu_exact else arithmetic.device
        return identical(actual, _written(PortableEngine(), arithmetic, layout, home))
