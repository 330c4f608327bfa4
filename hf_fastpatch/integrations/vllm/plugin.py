"""The entry point, which vLLM calls in each of its processes.

It is listed among the platform plugins, and claims no platform. A general plugin would turn vLLM's
Rust front end off merely by being installed.
"""

from ...report.switches import is_set


def register() -> None:
    if is_set("HF_FASTPATCH_VLLM"):
        from ..switching import attach_in_place

        attach_in_place(pillow=True)
