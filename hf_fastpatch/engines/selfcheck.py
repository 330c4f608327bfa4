"""Before its first use, a kernel must reproduce upstream's own steps on a tiny input."""

from typing import NamedTuple, Protocol

import numpy as np
import torch

from ..plan import Clip, Layout, Plan, Steps
from ..sources.frames import CPU, Size, array_frame
from .stepwise import PortableEngine
from .values import same_bytes

# Down and up on each axis, with every remainder of four in the number of taps.
_SIZES: list[tuple[Size, Size]] = [
    ((41, 67), (12, 20)),
    ((13, 19), (20, 28)),
    ((30, 11), (12, 24)),
    ((17, 93), (24, 8)),
]
# Either side of each boundary of the rules by which Pillow orders its passes.
_PILLOW_SIZES: list[tuple[Size, Size]] = [
    ((41, 30), (20, 20)),
    ((40, 30), (20, 20)),
    ((19, 12), (20, 20)),
    ((801, 8), (800, 4)),
    ((800, 8), (796, 4)),
]


class Engine(Protocol):
    def write(self, plan: Plan, out: torch.Tensor) -> None: ...


class Work(NamedTuple):
    """What a plan's arithmetic depends on, apart from its sizes."""

    steps: Steps
    input_dtype: torch.dtype
    output_dtype: torch.dtype
    device: torch.device
    cpu_exact: bool
    resizes: bool


def _tiny_plan(work: Work) -> Plan:
    sizes: list[tuple[Size, Size]] = [((16, 16), (16, 16))]
    if work.resizes:
        sizes += _SIZES + (_PILLOW_SIZES if work.steps.arithmetic == "pillow" else [])
    random = np.random.default_rng(0)
    clips = []
    for size, resized in sizes:
        pixels = random.uniform(0, 256, (3, *size))
        pixels[:, 0, 0] = 1e-40  # a subnormal, which Triton 3.3's division flushes to zero
        typed = pixels.astype(np.uint8 if work.input_dtype == torch.uint8 else np.float32)
        clips.append(Clip([array_frame("self-check", typed)], resized))
    return Plan(clips, Layout(2, 2, 1), work.steps, work.output_dtype, work.device, work.cpu_exact)


def passes(engine: Engine, work: Work) -> bool:
    # Rounding to a 16-bit type would hide most of the differences that matter.
    widened = work._replace(output_dtype=torch.float32)
    if work.output_dtype.itemsize == 2 and not passes(engine, widened):
        return False
    plan = _tiny_plan(work)
    actual = torch.empty(plan.shape, dtype=work.output_dtype, device=work.device)
    expected = torch.empty_like(actual, device=CPU if work.cpu_exact else work.device)
    engine.write(plan, actual)
    PortableEngine().write(plan, expected)
    return same_bytes(actual, expected)
