"""Both ends of `hf-fastpatch exec`: the command's environment, and what its processes do."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..report import ledger, summary, watcher
from ..report.messages import tell


@contextmanager
def environment() -> Iterator[dict[str, str]]:
    """The variables under which Python finds our `sitecustomize` first, and counts for us.

    The summary is printed when the block ends, or else when the process does.
    """
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders))}
    with ExitStack() as ending:
        if not os.path.isdir(variables.get(ledger.VARIABLE, "")):  # else an outer `exec` reports
            try:
                folder = summary.begin()
                ending.callback(summary.finish, folder, os.getpid())
                if sys.platform != "win32":
                    watcher.start(folder)
                variables[ledger.VARIABLE] = folder
            except OSError as error:
                ending.close()
                tell(f"there will be no summary: {error}")
        yield variables


def _finish_before_the_prompt(folder: str) -> None:
    """The watcher prints only once the command has ended, by when a shell has moved on."""
    for package in ("multiprocessing", "multiprocess"):
        process = sys.modules.get(f"{package}.process")
        if process and not all(child.daemon for child in process.active_children()):
            return  # Python has yet to wait for them, and their pictures count
    with suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()
    summary.finish(folder, os.getpid())


def _mark_transformers(_: object) -> None:
    ledger.mark(summary.IMPORTED_TRANSFORMERS)


def switch_on() -> None:
    from .import_hooks import when_imported
    from .switching import attach_in_place

    if folder := os.environ.get(ledger.VARIABLE):
        atexit.register(_finish_before_the_prompt, folder)
        when_imported("transformers", _mark_transformers)
    attach_in_place(pillow=True)
