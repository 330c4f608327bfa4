"""The interface of an engine, and the environment variables that force the choice of one."""

import os
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ..common.probes import fork_lock

if TYPE_CHECKING:
    import torch

    from ..plan.plans import Plan, ReferenceOps


class Engine(Protocol):
    def write(self, plan: "Plan", out: "torch.Tensor") -> None:
        """Fill the rows of `out` that the plan's slabs name."""


class Arithmetic(NamedTuple):
    """Everything that decides a plan's output values, apart from its pixels and sizes."""

    ops: "ReferenceOps"
    input_dtype: "torch.dtype"
    output_dtype: "torch.dtype"
    device: "torch.device"
    cpu_exact: bool
    resizes: bool


class Forced(NamedTuple):
    """The values of HF_FASTPATCH_ENGINE and HF_FASTPATCH_ISA (the instruction set)."""

    engine: str | None
    isa: str | None


def _require_core(isa: str | None) -> None:
    from .native import core

    if core.MISSING:
        setting = f"HF_FASTPATCH_ISA={isa}" if isa else "HF_FASTPATCH_ENGINE=native"
        raise ValueError(f"{setting}, but {core.MISSING}")
    if isa and isa not in core.INSTRUCTION_SETS:
        raise ValueError(
            f"HF_FASTPATCH_ISA={isa} is not available here; "
            f"choose from {', '.join(core.INSTRUCTION_SETS)}"
        )


def _require_triton() -> None:
    try:
        import_module(".triton.kernel", __package__)  # unlike its engine, this needs no torch
    except Exception as error:  # a release that is too old raises other types than ImportError
        raise ValueError(f"HF_FASTPATCH_ENGINE=triton, but Triton is missing ({error})") from error


@cache
def _available(engine: str | None, isa: str | None) -> Forced:
    if engine not in (None, "native", "portable", "triton"):
        raise ValueError(f"HF_FASTPATCH_ENGINE={engine} is none of native, portable and triton")
    if isa or engine == "native":
        with fork_lock:
            _require_core(isa)
    if engine == "triton":
        with fork_lock:
            _require_triton()
    return Forced(engine, isa)


def forced() -> Forced:
    """What the environment asks for. Raises ValueError if this installation lacks any of it."""
    get = os.environ.get
    return _available(get("HF_FASTPATCH_ENGINE") or None, get("HF_FASTPATCH_ISA") or None)
