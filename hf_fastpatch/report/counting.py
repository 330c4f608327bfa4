"""What this process has done."""


def note(route: str, engine: str, reason: str | None, pictures: int, seconds: float) -> None:
    """Count one finished call."""
