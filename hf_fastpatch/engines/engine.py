"""What an engine is, and what its fitness for a plan depends on."""

import os
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    import torch

    from ..plan import Plan, Steps


class Engine(Protocol):
    def write(self, plan: "Plan", out: "torch.Tensor") -> None:
        """Fill the rows of `out` that the plan's slabs name."""


class Arithmetic(NamedTuple):
    """All that a plan's values depend on, apart from its pixels and sizes."""

    steps: "Steps"
    input_dtype: "torch.dtype"
    output_dtype: "torch.dtype"
    device: "torch.device"
    cpu_exact: bool
    resizes: bool


class Forced(NamedTuple):
    engine: str | None
    isa: str | None


def forced() -> Forced:
    """What the environment asks for."""
    engine = os.environ.get("HF_FASTPATCH_ENGINE") or None
    if engine not in (None, "native", "portable", "triton"):
        raise ValueError(f"HF_FASTPATCH_ENGINE={engine} is none of native, portable and triton")
    return Forced(engine, os.environ.get("HF_FASTPATCH_ISA") or None)
