"""The `vllm.general_plugins` entry point, which vLLM calls in each of its processes."""

import os


def register() -> None:
    if os.environ.get("HF_FASTPATCH_VLLM", "").lower() in ("1", "true", "yes", "on"):
        from .loading import enable

        enable()
