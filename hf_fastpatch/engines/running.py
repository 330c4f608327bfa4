"""Runs a plan on the engine that was chosen for it."""

from dataclasses import replace

import torch

from ..plan.plans import CPU, Plan
from ..sources.views import tensor_view
from .choice import Choice
from .outputs import allocate


def _clear_spare_rows(plan: Plan, out: torch.Tensor) -> None:
    # On the CPU, NumPy does it: torch would start OpenMP, which hangs in a forked child.
    rows = tensor_view(out) if out.is_cpu else out
    for slab in plan.slabs():
        rows[slab.rows.stop : slab.rows.stop + slab.geometry.spare_rows] = 0


def _wait_for_inputs(plan: Plan) -> None:
    """Wait for the caller's CUDA streams, as our threads read the inputs on other streams."""
    for device in {frame.device for clip in plan.clips for frame in clip.frames}:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()


def run(plan: Plan, choice: Choice, out: torch.Tensor | None = None) -> torch.Tensor:
    """The plan's patches, one to a row. `out` is contiguous, and of the plan's shape and type."""
    if out is None:
        out = allocate(plan.shape, plan.output_dtype, plan.device)
    if choice.on_cpu or plan.device == CPU:
        _wait_for_inputs(plan)
    if choice.on_cpu:
        on_host = allocate(plan.shape, plan.output_dtype, CPU)
        choice.engine.write(replace(plan, device=CPU), on_host)
        out.copy_(on_host)
    else:
        choice.engine.write(plan, out)
    if any(clip.geometry.spare_rows for clip in plan.clips):
        _clear_spare_rows(plan, out)
    return out
