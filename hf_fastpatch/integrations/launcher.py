"""Both ends of `hf-fastpatch exec`: the command's environment, and what its processes do."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

from .hooks import when_imported
from .loading import enable

# An empty folder. Of all the command's processes, the one that removes it gets to announce us.
_TICKET = "HF_FASTPATCH_ANNOUNCEMENT"


@contextmanager
def environment() -> Iterator[dict[str, str]]:
    """The variables under which Python finds our `sitecustomize` first."""
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    ticket = tempfile.mkdtemp(prefix="hf-fastpatch-")
    try:
        yield {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders)), _TICKET: ticket}
    finally:
        with suppress(OSError):
            os.rmdir(ticket)


def _announce(core: ModuleType) -> None:
    from ..engines.engine import forced

    with suppress(KeyError, OSError):
        os.rmdir(os.environ[_TICKET])
        wanted = forced()
        if wanted.engine == "portable" or not core.INSTRUCTION_SETS:
            engine = "portable engine"
        else:
            engine = f"native engine ({wanted.isa or core.INSTRUCTION_SETS[0]})"
        print(f"hf_fastpatch: on, with the {engine}", file=sys.stderr, flush=True)


def switch_on() -> None:
    enable(pillow=True)
    # The engine loads only when there is work for it, which is when we really take effect.
    when_imported("hf_fastpatch.engines.native.core", _announce)
