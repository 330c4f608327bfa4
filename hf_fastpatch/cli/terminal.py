"""Text for the terminal, which would obey the control characters in a file's name."""


def printable(text: object) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def describe(error: Exception) -> str:
    """Decoders raise RuntimeError for a broken video; a missing decoder is an ImportError."""
    expected = isinstance(error, (ImportError, OSError, RuntimeError, ValueError))
    return str(error) if expected else f"{type(error).__name__}: {error}"
