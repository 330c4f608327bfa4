"""Messages for the user: lines for the terminal, and warnings that are given once."""

import sys
import warnings
from collections.abc import Hashable
from contextlib import suppress

_said: dict[Hashable, object] = {}


def has_said(topic: Hashable) -> bool:
    return topic in _said


def say_once(message: str, topic: Hashable = None) -> None:
    """Warn, unless this message, or another on the same topic, has been given already."""
    this_call = object()
    if _said.setdefault(topic or message, this_call) is this_call:  # true on one thread only
        warnings.warn(f"hf_fastpatch: {message}", stacklevel=2)


def cannot_attach(what: str, error: Exception) -> None:
    message = f"cannot attach to {what} ({error!r}), so the library's own code runs there."
    say_once(message, topic="attaching")


OTHER_REASONS = "other reasons"  # replaces the reasons that are too many to list


def printable(text: object) -> str:
    """The text with its control characters escaped, so that it cannot command a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def tell(*lines: str) -> None:
    """Write lines to stderr in one piece. Do nothing if the program has closed stderr."""
    with suppress(AttributeError, OSError, ValueError):
        sys.stderr.write("".join(f"hf_fastpatch: {printable(line)}\n" for line in lines))
        sys.stderr.flush()


def why_transformers_is_too_old() -> str | None:
    version = sys.modules["transformers"].__version__
    if tuple(map(int, version.split(".")[:2])) >= (4, 57):
        return None
    return (
        f"hf_fastpatch needs transformers 4.57 or later, and {version} is installed. "
        'Run: pip install "transformers>=4.57"'
    )
