"""The C++ core, which an install without a compiler lacks."""

from importlib import import_module
from typing import TYPE_CHECKING

from ...report.messages import say_once
from ..engine import Forced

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


def instruction_set(forced: Forced) -> str | None:
    """The one to use, or None where the native engine is not to run."""
    if forced.engine == "portable":
        return None
    if MISSING:
        say_once(f"{MISSING}. Until then, slower code gives the same results.")
        return None
    return forced.isa or INSTRUCTION_SETS[0]
