"""Text for the terminal, which would obey the control characters in a file's name."""

from ..report.messages import printable as printable


def describe(error: Exception) -> str:
    """Decoders raise RuntimeError for a broken video; a missing decoder is an ImportError."""
    expected = isinstance(error, (ImportError, OSError, RuntimeError, ValueError))
    return str(error) if expected else f"{type(error).__name__}: {error}"
