"""Messages for the user: lines for the terminal, and warnings that are given once."""

import sys
import warnings
from collections.abc import Hashable, Sequence
from contextlib import suppress

_said: set[Hashable] = set()


def has_said(topic: Hashable) -> bool:
    return topic in _said


def say_once(message: str, topic: Hashable = None) -> None:
    """Warn, unless this message, or another on the same topic, has been given already."""
    topic = topic or message
    if topic not in _said:
        _said.add(topic)
        warnings.warn(f"hf_fastpatch: {message}", stacklevel=2)


OTHER_REASONS = "other reasons"  # stands for those that are too many to keep apart


def printable(text: object) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def tell(*lines: str) -> None:
    """Write to stderr in one piece. A program that has closed it must not fail for our sake."""
    with suppress(AttributeError, OSError, ValueError):
        sys.stderr.write("".join(f"hf_fastpatch: {printable(line)}\n" for line in lines))
        sys.stderr.flush()


_TOPIC = "deliberate difference"


def has_told_of_difference() -> bool:
    return has_said(_TOPIC)


def tell_of_difference(name: str, traits: Sequence[str], upstream: str) -> None:
    say_once(
        f"{name} has {' and '.join(traits)}, which {upstream} misreads, so the result differs "
        "from theirs on purpose. Set HF_FASTPATCH_STRICT=1 to get theirs. This is said only once.",
        topic=_TOPIC,
    )


def why_transformers_is_too_old() -> str | None:
    version = sys.modules["transformers"].__version__
    if tuple(map(int, version.split(".")[:2])) >= (4, 57):
        return None
    return (
        f"hf_fastpatch needs transformers 4.57 or later, and {version} is installed. "
        'Run: pip install "transformers>=4.57"'
    )
