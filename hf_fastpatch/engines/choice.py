"""Picks the fastest engine that gives upstream's bits for a plan."""

import os
from collections.abc import Iterator
from functools import cache, partial
from importlib import import_module
from itertools import count
from types import ModuleType
from typing import NamedTuple

import torch

from ..common.caching import Cache
from ..common.probes import fork_lock
from ..plan.plans import CPU, Layout, Plan
from ..plan.taps import RADIUS
from ..report.counting import note_failed_check
from ..report.messages import say_once
from .engine import Arithmetic, Engine, Forced, forced
from .native import core
from .native.engine import NativeEngine
from .native.variants import candidates
from .outputs import ELEMENTS
from .portable import PortableEngine
from .selfcheck import SMALL_LAYOUT, passes

_KERNEL_INPUTS = (torch.uint8, torch.float32)
_LARGEST_LAYOUT_FACTOR = 1024
_OLDEST_FOR_CPU_EXACT = 8, 0  # the integer resize does not compile for an older GPU
_FORCED_PORTABLE = "HF_FASTPATCH_ENGINE=portable"
_TORCH_RESIZES = "torch resizes, because the kernel lacks this build's float arithmetic"


class Choice(NamedTuple):
    """The engine that is to run a plan."""

    engine: Engine
    name: str
    isa: str | None = None
    reason: str | None = None  # why a faster engine was passed over
    on_cpu: bool = False  # computes on the CPU, then moves the result to the plan's device
    provisional: bool = False  # the self-check raised an error, so it will be tried again


choices: Cache[Choice] = Cache(512)
_call_counters: Cache[Iterator[int]] = Cache(512)


def _portable(reason: str | None) -> Choice:
    return Choice(PortableEngine(), "portable", reason=reason)


@cache
def _triton() -> ModuleType | str:
    """The Triton engine's module, or why it cannot be imported."""
    try:
        with fork_lock:
            return import_module(".triton.engine", __package__)
    except Exception as error:  # a release that is too old raises other types than ImportError
        return str(error)


def _failed_self_check(name: str, how: str) -> Choice:
    reason = f"the {name} engine failed its self-check {how}"
    note_failed_check(f"{reason}; the portable engine takes over.")
    return _portable(reason)


def _why_no_kernel(arithmetic: Arithmetic) -> str | None:
    if arithmetic.input_dtype not in _KERNEL_INPUTS:
        return f"the kernels read uint8 and float32, not {arithmetic.input_dtype}"
    if arithmetic.output_dtype not in ELEMENTS:
        return f"the kernels do not write {arithmetic.output_dtype}"
    if arithmetic.resizes and arithmetic.ops.filter not in RADIUS:
        return f"the kernels have no {arithmetic.ops.filter} filter"
    return None


def _choose_on_cpu(arithmetic: Arithmetic, wanted: Forced, layout: Layout | None) -> Choice:
    isa = core.instruction_set(wanted)
    if isa is None:
        return _portable(_FORCED_PORTABLE if wanted.engine == "portable" else core.MISSING)
    if reason := _why_no_kernel(arithmetic):
        return _portable(reason)
    ops, checked = arithmetic.ops, layout if layout and layout.planar else SMALL_LAYOUT
    for variant in candidates(ops.library, ops.filter, arithmetic.input_dtype == torch.float32):
        engine = NativeEngine(isa, variant)
        if passes(engine, arithmetic, checked):
            if variant.torch_resizes:
                note_failed_check(f"{_TORCH_RESIZES}. The result is the same, but takes longer.")
            return Choice(engine, "native", isa, _TORCH_RESIZES if variant.torch_resizes else None)
    return _failed_self_check("native", f"against this build of {ops.library}")


def _is_too_old(device: torch.device) -> bool:
    return device != CPU and torch.cuda.get_device_capability(device) < _OLDEST_FOR_CPU_EXACT


def _choose_on_gpu(arithmetic: Arithmetic, wanted: Forced, layout: Layout | None) -> Choice:
    if wanted.engine == "portable":
        return _portable(_FORCED_PORTABLE)
    if arithmetic.device.type not in ("cuda", "cpu"):  # the CPU only under Triton's interpreter
        return _portable(f"there is no kernel for the {arithmetic.device.type} device")
    triton = _triton()
    if isinstance(triton, str):
        return _portable(f"Triton is missing ({triton})")
    # The kernel finds its pixels by their addresses, which the interpreter reads on the host.
    if triton.INTERPRETED and arithmetic.device != CPU:
        return _portable("Triton's interpreter (TRITON_INTERPRET) cannot read a GPU's memory")
    if reason := _why_no_kernel(arithmetic):
        return _portable(reason)
    if layout is None:
        return _portable("the Triton engine lacks this model's patch layout")
    if layout.planar:
        return _portable("the Triton engine writes patches, and not planes")
    if arithmetic.ops.library == "pillow":
        return _portable("the Triton engine has no Pillow arithmetic")
    if arithmetic.cpu_exact and arithmetic.resizes and arithmetic.input_dtype == torch.float32:
        return _portable("only the CPU has the CPU's float resize")
    engine, checks = triton.TritonEngine(), [arithmetic]
    try:
        if arithmetic.cpu_exact and arithmetic.resizes:
            if core.MISSING:  # which computes the CPU's weights
                return _portable(core.MISSING)
            if _is_too_old(arithmetic.device):
                return _portable("the Triton engine's cpu_exact resize needs sm_80 or newer")
            # A launch in which no frame needs resizing takes another variant of the kernel.
            checks.append(arithmetic._replace(resizes=False))
        if all(passes(engine, check, layout) for check in checks):
            return Choice(engine, "triton")
    except Exception as error:  # no free memory, an older GPU, or an image that has no C compiler
        reason = f"the Triton engine's self-check raised {error!r}"
        advice = "the portable engine serves until a later check passes."
        say_once(f"{reason}; {advice}", topic=f"Triton raised {type(error).__name__}")
        return _portable(reason)._replace(provisional=True)
    return _failed_self_check("Triton", "against this build of torch")


def _choose(arithmetic: Arithmetic, wanted: Forced, layout: Layout | None) -> Choice:
    interpreted = wanted.engine == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if arithmetic.device == CPU and not interpreted:
        return _choose_on_cpu(arithmetic, wanted, layout)
    choice = _choose_on_gpu(arithmetic, wanted, layout)
    if choice.name == "triton" or not arithmetic.cpu_exact:
        return choice
    on_host = _choose_on_cpu(arithmetic._replace(device=CPU), wanted, layout)
    return on_host._replace(reason=choice.reason, on_cpu=True, provisional=choice.provisional)


def _cached_choice(arithmetic: Arithmetic, layout: Layout | None) -> Choice:
    """`layout` is None for patches that have channels last, a larger canvas or spare rows."""
    wanted = forced()
    if arithmetic.device == CPU and wanted.engine != "triton" and layout and not layout.planar:
        layout = None  # one check of the native engine serves all patches
    key = arithmetic, wanted, layout

    def latest_attempt() -> Choice:
        # A provisional choice is made again at calls 2, 3, 5, 9 and so on. So a brief error,
        # such as a lack of memory, is soon overcome, and a lasting one costs little.
        attempt = next(_call_counters.get(key, count)).bit_length()
        return choices.get((key, attempt), partial(_choose, *key))

    return choices.get(key, latest_attempt, keep=lambda choice: not choice.provisional)


def choose(plan: Plan) -> Choice:
    layout, geometries = plan.layout, {clip.geometry for clip in plan.clips}
    if max(layout) > _LARGEST_LAYOUT_FACTOR:
        reason = f"the kernels take patch and merge sizes up to {_LARGEST_LAYOUT_FACTOR}"
    elif any(geometry.resized[1] == 1 for geometry in geometries):
        reason = "torch rounds an output of width 1 in a way of its own"
    else:
        padded = any(g.resized != g.canvas or g.spare_rows for g in geometries)
        dtypes = plan.input_dtype, plan.output_dtype
        arithmetic = Arithmetic(plan.ops, *dtypes, plan.device, plan.cpu_exact, plan.resizes)
        unusual = (padded or layout.channels_last) and not layout.planar
        return _cached_choice(arithmetic, None if unusual else layout)
    return _portable(reason)._replace(on_cpu=plan.cpu_exact and plan.device != CPU)
