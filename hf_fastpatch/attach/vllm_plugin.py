"""The entry point, which vLLM calls in each of its processes.

It is listed among the platform plugins, and claims no platform. A general plugin would turn vLLM's
Rust front end off merely by being installed.
"""

import os

from ..report.messages import tell
from ..report.switches import is_set


def register() -> None:
    if is_set("HF_FASTPATCH_VLLM"):
        from ..integrations.vllm.connector import tell_if_too_old
        from .switching import attach_in_place

        tell_if_too_old()
        attach_in_place(pillow=True)
        # vLLM sets up only its own logger, so a record of ours would not reach the server's log.
        tell(f"the vLLM plugin ran in process {os.getpid()}")
