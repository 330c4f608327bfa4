"""Before its first use, a kernel must reproduce upstream's own steps on a tiny input."""

import numpy as np
import torch

from ..pictures import Size, Stored
from ..plan import CPU, Clip, Frame, Geometry, Layout, Plan
from ..sources.arrays import array_frame
from .engine import Arithmetic, Engine
from .native.variants import TELLING_PILLOW_SIZES, TELLING_SIZES
from .portable.engine import PortableEngine
from .threads import checking
from .values import same_bytes

_EVERY_BYTE = np.arange(3 * 256).astype(np.uint8).reshape(3, 16, 16)


def _tiny_plan(arithmetic: Arithmetic) -> Plan:
    steps, input_dtype, output_dtype, device, cpu_exact, resizes = arithmetic
    sizes: list[tuple[Size, Size]] = [((16, 16), (16, 16))]
    if resizes:
        sizes += TELLING_PILLOW_SIZES if steps.library == "pillow" else TELLING_SIZES
    if resizes and device.type == "cuda":
        sizes.append(((70, 67), (36, 68)))  # several of the GPU kernel's tiles each way
    random = np.random.default_rng(0)
    clips = []
    for size, resized in sizes:
        pixels = random.uniform(0, 256, (3, *size))
        pixels[:, 0, 0] = 1e-40  # a subnormal, which Triton 3.3's division flushes to zero
        typed = pixels.astype(np.uint8 if input_dtype == torch.uint8 else np.float32)
        clips.append(Clip([array_frame("self-check", typed)], Geometry(resized, resized)))
    if input_dtype == torch.float32:
        divided = Stored(torch.from_numpy(_EVERY_BYTE), divisor=255)
        frame = Frame("self-check", (16, 16), lambda: divided, dtype=torch.float32)
        clips.append(Clip([frame], clips[0].geometry))
    return Plan(clips, Layout(2, 2, 1), steps, output_dtype, device, cpu_exact)


def passes(engine: Engine, arithmetic: Arithmetic) -> bool:
    # Rounding to a 16-bit type would hide most of the differences that matter.
    widened = arithmetic._replace(output_dtype=torch.float32)
    if arithmetic.output_dtype.itemsize == 2 and not passes(engine, widened):
        return False
    with checking():
        plan = _tiny_plan(arithmetic)
        actual = torch.empty(plan.shape, dtype=plan.output_dtype, device=plan.device)
        expected = torch.empty_like(actual, device=CPU if plan.cpu_exact else plan.device)
        engine.write(plan, actual)
        PortableEngine().write(plan, expected)
        return same_bytes(actual, expected)
