"""The `vllm.general_plugins` entry point, which vLLM calls in each of its processes."""

from ..report.switches import is_set


def register() -> None:
    if is_set("HF_FASTPATCH_VLLM"):
        from .switching import attach_in_place

        attach_in_place()
