"""The work behind the commands `run`, `scan`, `show` and `verify`.

These functions print nothing but a progress bar. They pass any other text to a `Printer`.
"""

from collections.abc import Callable

Printer = Callable[..., None]  # takes any number of lines


def describe_error(error: Exception) -> str:
    """The error's message, preceded by its type unless bad input commonly raises that type."""
    # Decoders raise RuntimeError for a broken video, and a missing decoder is an ImportError.
    expected = isinstance(error, (ImportError, OSError, RuntimeError, ValueError))
    return str(error) if expected else f"{type(error).__name__}: {error}"
