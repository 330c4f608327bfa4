"""Picks the fastest engine that gives upstream's bits for a plan, and runs it."""

import os
import warnings
from dataclasses import replace
from functools import cache, lru_cache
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
from .values import ELEMENTS
from .variants import candidates

_KERNEL_INPUTS = (torch.uint8, torch.float32)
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
def _failed_self_check(name: str, how: str) -> Choice:
    reason = f"the {name} engine failed its self-check {how}"
    warnings.warn(f"hf_fastpatch: {reason}; the portable engine takes over.", stacklevel=2)
    return _portable(reason)


class _Forced(NamedTuple):
    engine: str | None
    isa: str | None


def _forced() -> _Forced:
    engine = os.environ.get("HF_FASTPATCH_ENGINE") or None
    if engine not in (None, "native", "portable", "triton"):
        raise ValueError(f"HF_FASTPATCH_ENGINE={engine} is none of native, portable and triton")
    return _Forced(engine, os.environ.get("HF_FASTPATCH_ISA") or None)


def _beyond_kernels(work: Work) -> str | None:
    if work.input_dtype not in _KERNEL_INPUTS:
        return f"the kernels read uint8 and float32, not {work.input_dtype}"
    if work.output_dtype not in ELEMENTS:
        return f"the kernels do not write {work.output_dtype}"
    if work.resizes and work.steps.filter not in RADIUS:
        return f"the kernels have no {work.steps.filter} filter"
    return None


def _choose_on_cpu(work: Work, forced: _Forced) -> Choice:
    if forced.engine == "portable":
        return _portable("HF_FASTPATCH_ENGINE=portable")
    native, isa = _optional(".native"), forced.isa
    if isinstance(native, str):
        remedy = "install with a C++ compiler, and with -e to run from inside a checkout"
        reason = f"the C++ core is missing ({native}); {remedy}"
        if isa or forced.engine == "native":
            raise ValueError(f"the native engine was forced, but {reason}")
        return _portable(reason)
    if isa and isa not in native.INSTRUCTION_SETS:
        available = ", ".join(native.INSTRUCTION_SETS)
        raise ValueError(f"HF_FASTPATCH_ISA={isa} is not available here; choose from {available}")
    if beyond := _beyond_kernels(work):
        return _portable(beyond)
    isa = isa or native.INSTRUCTION_SETS[0]
    for variant in candidates(work.steps, work.input_dtype):
        engine = native.NativeEngine(isa, variant)
        if passes(engine, work):
            unfused = "torch resizes, because the kernel lacks this build's float arithmetic"
            return Choice(engine, "native", isa, unfused if variant.torch_resizes else None)
    return _failed_self_check("native", f"against this build of {work.steps.arithmetic}")


def _choose_on_gpu(work: Work, forced: _Forced) -> Choice:
    if forced.engine == "portable":
        return _portable("HF_FASTPATCH_ENGINE=portable")
    if work.device.type not in ("cuda", "cpu"):  # the CPU only under Triton's interpreter
        return _portable(f"there is no kernel for the {work.device.type} device")
    gpu = _optional(".gpu")
    if isinstance(gpu, str):
        reason = f"Triton is missing ({gpu})"
        if forced.engine == "triton":
            raise ValueError(f"HF_FASTPATCH_ENGINE=triton, but {reason}")
        return _portable(reason)
    if beyond := _beyond_kernels(work):
        return _portable(beyond)
    if work.steps.arithmetic == "pillow":
        return _portable("the Triton engine has no Pillow arithmetic")
    if work.cpu_exact and work.resizes and work.input_dtype == torch.float32:
        return _portable("only the CPU has the CPU's float resize")
    engine = gpu.TritonEngine()
    try:
        if passes(engine, work):
            return Choice(engine, "triton")
    except Exception as error:  # as on an older GPU, or in an image that has no C compiler
        return _failed_self_check("Triton", f"with {error!r}")
    return _failed_self_check("Triton", "against this build of torch")


@lru_cache(maxsize=256)
def _choose(work: Work, forced: _Forced) -> Choice:
    interpreted = forced.engine == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if work.device == CPU and not interpreted:
        return _choose_on_cpu(work, forced)
    choice = _choose_on_gpu(work, forced)
    if choice.name == "triton" or not work.cpu_exact:
        return choice
    on_host = _choose_on_cpu(work._replace(device=CPU), forced)
    return on_host._replace(reason=choice.reason, on_cpu=True)


def choose_for(work: Work) -> Choice:
    return _choose(work, _forced())


def choose(plan: Plan) -> Choice:
    if max(plan.layout) > _LARGEST_LAYOUT_FACTOR:
        reason = f"the kernels take patch and merge sizes up to {_LARGEST_LAYOUT_FACTOR}"
    elif plan.layout.block == 1 and any(clip.resized[1] == 1 for clip in plan.clips):
        reason = "torch rounds an output of width 1 in a way of its own"
    else:
        dtypes = plan.input_dtype, plan.output_dtype
        return choose_for(Work(plan.steps, *dtypes, plan.device, plan.cpu_exact, plan.resizes))
    return _portable(reason)._replace(on_cpu=plan.cpu_exact and plan.device != CPU)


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
