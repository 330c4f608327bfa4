"""Picks the fastest engine that gives upstream's bits for a plan, and runs it."""

import os
import warnings
from dataclasses import replace
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

import torch

from ..plan import Plan
from ..sources.frames import CPU
from ..taps import RADIUS
from .buffers import allocate
from .selfcheck import Engine, Work, passes
from .stepwise import PortableEngine
from .variants import candidates

_KERNEL_INPUTS = (torch.uint8, torch.float32)
_KERNEL_OUTPUTS = (torch.uint8, torch.float32, torch.float16, torch.bfloat16)
_LARGEST_LAYOUT_FACTOR = 1024


class Choice(NamedTuple):
    engine: Engine
    name: str
    isa: str | None = None
    reason: str | None = None  # why a faster engine was passed over
    on_cpu: bool = False  # computes on the CPU, then moves the result to the plan's device


def _portable(reason: str) -> Choice:
    return Choice(PortableEngine(), "portable", reason=reason)


@cache
def _optional(module: str) -> ModuleType | str:
    """The module, or why it cannot be imported."""
    try:
        return import_module(module, __package__)
    except ImportError as error:
        return str(error)


@cache
def _report_mismatch(name: str, arithmetic: str) -> str:
    reason = f"the {name} engine failed its self-check against this build of {arithmetic}"
    warnings.warn(f"hf_fastpatch: {reason}; the portable engine takes over.", stacklevel=2)
    return reason


def _forced_engine() -> str | None:
    forced = os.environ.get("HF_FASTPATCH_ENGINE") or None
    if forced not in (None, "native", "portable", "triton"):
        raise ValueError(f"HF_FASTPATCH_ENGINE={forced} is none of native, portable and triton")
    return forced


def _beyond_kernels(work: Work) -> str | None:
    if work.input_dtype not in _KERNEL_INPUTS:
        return f"the kernels read uint8 and float32, not {work.input_dtype}"
    if work.output_dtype not in _KERNEL_OUTPUTS:
        return f"the kernels do not write {work.output_dtype}"
    if work.resizes and work.steps.filter not in RADIUS:
        return f"the kernels have no {work.steps.filter} filter"
    return None


def choose_on_cpu(work: Work) -> Choice:
    forced = _forced_engine()
    if forced == "portable":
        return _portable("HF_FASTPATCH_ENGINE=portable")
    native, isa = _optional(".native"), os.environ.get("HF_FASTPATCH_ISA")
    if isinstance(native, str):
        reason = f"the C++ core is missing ({native}); reinstall with a C++ compiler"
        if isa or forced == "native":
            raise ValueError(f"the native engine was forced, but {reason}")
        return _portable(reason)
    if isa and isa not in native.INSTRUCTION_SETS:
        available = ", ".join(native.INSTRUCTION_SETS)
        raise ValueError(f"HF_FASTPATCH_ISA={isa} is not available here; choose from {available}")
    if beyond := _beyond_kernels(work):
        return _portable(beyond)
    isa = isa or native.INSTRUCTION_SETS[0]
    for variant in candidates(work.steps.arithmetic, work.input_dtype):
        engine = native.NativeEngine(isa, variant)
        if passes(engine, work):
            unfused = "torch resizes, because its float summation order is unknown"
            return Choice(engine, "native", isa, unfused if variant.torch_resizes else None)
    return _portable(_report_mismatch("native", work.steps.arithmetic))


def _choose_on_gpu(work: Work) -> Choice:
    forced = _forced_engine()
    if forced == "portable":
        return _portable("HF_FASTPATCH_ENGINE=portable")
    if work.device.type != "cuda" and not (forced == "triton" and work.device == CPU):
        return _portable(f"there is no kernel for the {work.device.type} device")
    gpu = _optional(".gpu")
    if isinstance(gpu, str):
        reason = f"Triton is missing ({gpu})"
        if forced == "triton":
            raise ValueError(f"HF_FASTPATCH_ENGINE=triton, but {reason}")
        return _portable(reason)
    if beyond := _beyond_kernels(work):
        return _portable(beyond)
    if work.steps.arithmetic == "pillow":
        return _portable("the Triton engine has no Pillow arithmetic")
    if work.cpu_exact and work.resizes and work.input_dtype == torch.float32:
        return _portable("only the CPU has the CPU's float resize")
    engine = gpu.TritonEngine()
    if passes(engine, work):
        return Choice(engine, "triton")
    return _portable(_report_mismatch("Triton", "torch"))


def choose(plan: Plan) -> Choice:
    if max(plan.layout) > _LARGEST_LAYOUT_FACTOR:
        odd_layout = f"the kernels take patch and merge sizes up to {_LARGEST_LAYOUT_FACTOR}"
    elif plan.layout.block == 1 and any(clip.resized[1] == 1 for clip in plan.clips):
        odd_layout = "torch rounds an output of width 1 in a way of its own"
    else:
        odd_layout = None
    on_cpu = plan.device.type == "cpu"
    cpu_exact = plan.cpu_exact and not on_cpu
    work = Work(
        plan.steps, plan.input_dtype, plan.output_dtype, plan.device, plan.cpu_exact, plan.resizes
    )
    if odd_layout:
        return _portable(odd_layout)._replace(on_cpu=cpu_exact)
    if on_cpu and not (_forced_engine() == "triton" and os.environ.get("TRITON_INTERPRET") == "1"):
        return choose_on_cpu(work)
    choice = _choose_on_gpu(work)
    if choice.name == "triton" or not cpu_exact:
        return choice
    on_host = choose_on_cpu(work._replace(device=CPU))
    return on_host._replace(reason=choice.reason, on_cpu=True)


def execute(plan: Plan, out: torch.Tensor | None = None) -> torch.Tensor:
    choice = choose(plan)
    if out is None:
        out = allocate(plan.shape, plan.output_dtype, plan.device)
    if choice.on_cpu:
        on_host = allocate(plan.shape, plan.output_dtype, CPU)
        choice.engine.write(replace(plan, device=CPU), on_host)
        return out.copy_(on_host)
    choice.engine.write(plan, out)
    return out
