"""`enable` and `disable`. No library is imported here until the program itself imports it."""

import os
from contextlib import AbstractContextManager

from ..integrations.vllm.connector import tell_if_too_old
from ..report.messages import tell
from ..report.switches import is_set
from .patches import switch_on
from .patching import PILLOW, PROCESSORS, REMOTE_CODE, SUBCLASSES, VLLM, switch_off, switches_on


def enable(*, pillow: bool = False) -> AbstractContextManager[object]:
    """Make every image and video processor fast, however it was made, and qwen-vl-utils too.

    A fused processor that `from_pretrained` loads from now on is our subclass, which stays fast
    after `disable`.

    Args:
        pillow: Also speed up `PIL.Image.Image.resize` and the loading of PNG files.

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
    return switch_on([PROCESSORS, SUBCLASSES, *[PILLOW] * pillow])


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
    return switch_on([PROCESSORS, VLLM, *[PILLOW] * pillow])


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
