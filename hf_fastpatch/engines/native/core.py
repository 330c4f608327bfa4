"""Imports the C++ core. It is missing if the package was installed without a compiler."""

import sys
import sysconfig
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ...report.messages import say_once

STABLE_ABI_CORES = ("_core.abi3.so", "_core.pyd")


def core_file() -> Path | None:
    """The core that was built for this Python, if there is one.

    A clone may hold another Python's core of the stable ABI. That needs a standard build of 3.11 or
    later, but every Python finds it, and a free-threaded one crashes in it.
    """
    spec = find_spec("hf_fastpatch._core")
    if not (spec and spec.origin):
        return None
    has_stable_abi = sys.version_info >= (3, 11) and not sysconfig.get_config_var("Py_GIL_DISABLED")
    path = Path(spec.origin)
    return path if has_stable_abi or path.name not in STABLE_ABI_CORES else None


MISSING: str | None = None  # why the core cannot be used
if TYPE_CHECKING:
    from ... import _core as core
else:
    try:
        if not core_file():
            raise ImportError("none was built for this Python")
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
