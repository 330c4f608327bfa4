"""The environment variables that are either on or off. They are read anew at each call."""

import os

from ..scope import current_scope


def is_set(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true", "yes", "on")


def is_off() -> bool:
    """Whether upstream's code is to run everywhere."""
    return is_set("HF_FASTPATCH_OFF") or current_scope().off


OFF = "HF_FASTPATCH_OFF=1"  # the reason that is reported for such a call


def is_strict() -> bool:
    """Whether to give upstream's result even where it misreads an image."""
    return is_set("HF_FASTPATCH_STRICT") or is_off()
