"""Lines for the terminal, which would obey the control characters in a name or a reason."""

import sys
from contextlib import suppress

OTHER_REASONS = "other reasons"  # stands for those that are too many to keep apart


def printable(text: object) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def tell(*lines: str) -> None:
    """Write to stderr in one piece. A program that has closed it must not fail for our sake."""
    with suppress(AttributeError, OSError, ValueError):
        sys.stderr.write("".join(f"hf_fastpatch: {printable(line)}\n" for line in lines))
        sys.stderr.flush()
