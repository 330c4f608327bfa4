"""What happens once in a process: the checks before a first use, and warnings."""

import os
import threading
import warnings
from collections.abc import Hashable

# First uses import modules and fill caches. A child that is forked in the middle of one would
# inherit locks that nobody releases, so a fork waits for this lock.
first_use = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=first_use.acquire,
        after_in_parent=first_use.release,
        after_in_child=first_use.release,
    )

_said: set[Hashable] = set()


def has_said(topic: Hashable) -> bool:
    return topic in _said


def say_once(message: str, topic: Hashable = None) -> None:
    """Warn, unless this message, or another on the same topic, has been given already."""
    topic = topic or message
    if topic not in _said:
        _said.add(topic)
        warnings.warn(f"hf_fastpatch: {message}", stacklevel=2)
