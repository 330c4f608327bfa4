"""Imports the C++ core. It is missing if the package was installed without a compiler."""

from importlib import import_module
from typing import TYPE_CHECKING

from ...report.messages import say_once

MISSING: str | None = None  # why the core cannot be used
if TYPE_CHECKING:
    from ... import _core as core
else:
    try:
        core = import_module("hf_fastpatch._core")
    except ImportError as error:
        core = None
        MISSING = f"the C++ core is missing ({error}); build the package with a C++ compiler"

INSTRUCTION_SETS = () if MISSING else core.instruction_sets()


def instruction_set(forced: tuple[str | None, str | None]) -> str | None:
    """The instruction set to use, given what `forced()` returns. None if the core is not to run."""
    engine, isa = forced
    if engine == "portable":
        return None
    if MISSING:
        say_once(f"{MISSING}. Until then, slower code gives the same results.")
        return None
    return isa or INSTRUCTION_SETS[0]
