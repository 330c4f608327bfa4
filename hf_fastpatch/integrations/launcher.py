"""Both ends of `hf-fastpatch exec`: the command's environment, and what its processes do."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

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


def _announce(engine: str) -> None:
    with suppress(KeyError, OSError):
        os.rmdir(os.environ[_TICKET])
        print(f"hf_fastpatch: on, with the {engine}", file=sys.stderr, flush=True)


def _announce_first_choice(core: Any) -> None:
    """An instruction set is chosen when there are pixels to work on, and no earlier."""
    choose = core.instruction_set

    def instruction_set(forced: Any) -> str | None:
        isa: str | None = choose(forced)
        _announce(f"native engine ({isa})" if isa else "portable engine")
        return isa

    core.instruction_set = instruction_set


def switch_on() -> None:
    enable(pillow=True)
    when_imported("hf_fastpatch.engines.native.core", _announce_first_choice)
    when_imported("hf_fastpatch.engines.triton.engine", lambda _: _announce("Triton engine"))
