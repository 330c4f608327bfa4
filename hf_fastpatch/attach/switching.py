"""`enable` and `disable`. No library is imported here until the program itself imports it."""

import atexit
import os
from contextlib import AbstractContextManager, ExitStack

from ..common import comparing
from ..integrations.vllm.connector import tell_if_too_old
from ..report import ledger, summary
from ..report.messages import tell
from ..report.switches import is_set
from .patches import switch_on
from .patching import (
    COMPARE,
    COMPARE_PILLOW,
    PILLOW,
    PROCESSORS,
    REMOTE_CODE,
    SUBCLASSES,
    VLLM,
    switch_off,
    switches_on,
)


def _start_comparing(limit: int, undo: ExitStack) -> None:
    """Child processes find the limit and the ledger in their environment."""
    variables = {comparing.VARIABLE: str(limit)}
    if not os.path.isdir(os.environ.get(ledger.VARIABLE, "")):  # else `exec` prints the summary
        folder = variables[ledger.VARIABLE] = summary.begin()
        atexit.register(summary.finish, folder, os.getpid())
        undo.callback(summary.finish, folder, os.getpid())
    for name, value in variables.items():
        undo.callback(os.environ.pop, name, None)
        os.environ[name] = value
    undo.callback(setattr, comparing, "limit", 0)
    ledger.mark(summary.COMPARING)
    comparing.calls.clear()
    comparing.limit = limit


def _pillow_switches(pillow: bool) -> list[str]:
    return (
        [PILLOW, *[COMPARE_PILLOW] * bool(comparing.limit)]
        if pillow or PILLOW in switches_on
        else []
    )


def enable(*, pillow: bool = False, compare: bool | int = False) -> AbstractContextManager[object]:
    """Make every image and video processor fast, however it was made, and qwen-vl-utils too.

    A fused processor that `from_pretrained` loads from now on is our subclass, which stays fast
    after `disable`.

    Args:
        pillow: Also speed up `PIL.Image.Image.resize` and the loading of PNG files.
        compare: Run the first 50 calls of each kind both ways, or as many as this number says. The
            program gets upstream's results throughout. A table is printed when it ends, or at
            `disable`.

    Returns:
        A context manager. In a `with` statement, the earlier state returns at its end.

    Example:
        >>> import hf_fastpatch
        >>> from transformers import AutoProcessor
        >>> with hf_fastpatch.enable():
        ...     processor = AutoProcessor.from_pretrained("Qwen/Qwen3-VL-2B-Instruct")
        >>> hf_fastpatch.explain(processor)[0].ours
        True
    """
    if compare < 0:
        raise ValueError(f"compare must be True or a number of calls, not {compare}")
    restore = switch_on([COMPARE] if compare and not comparing.limit else [])
    if COMPARE in switches_on and not comparing.limit:
        _start_comparing(
            comparing.DEFAULT_LIMIT if compare is True else compare, switches_on[COMPARE]
        )
    # In a comparison, the program gets upstream's classes too.
    subclasses = [] if comparing.limit else [SUBCLASSES]
    restore.enter_context(switch_on([PROCESSORS, *subclasses, *_pillow_switches(pillow)]))
    return restore


def disable() -> None:
    """Remove every patch. Processors that were loaded as our subclasses stay as they are.

    Returns:
        Nothing.

    Example:
        >>> import hf_fastpatch
        >>> _ = hf_fastpatch.enable()
        >>> hf_fastpatch.disable()
    """
    for switch in reversed(list(switches_on)):
        switch_off(switch)


def attach_in_place(*, pillow: bool = False) -> AbstractContextManager[object]:
    """Put our wrappers on upstream's own classes, and change the type of nothing."""
    return switch_on([PROCESSORS, VLLM, *_pillow_switches(pillow)])


def attach_for_remote_code() -> None:
    """An export holds only the image and video processors. The full one is built after them."""
    if PROCESSORS not in switches_on:
        switch_on([REMOTE_CODE])


def vllm_plugin() -> None:
    """The entry point that vLLM calls in each of its processes.

    It is listed among the platform plugins, and claims no platform. A general plugin would turn
    vLLM's Rust front end off merely by being installed.
    """
    if is_set("HF_FASTPATCH_VLLM"):
        tell_if_too_old()
        attach_in_place(pillow=True)
        # vLLM sets up only its own logger, so a record of ours would not reach the server's log.
        tell(f"the vLLM plugin ran in process {os.getpid()}")
