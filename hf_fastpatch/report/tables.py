"""Lists of records that print as tables."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any, TypeVar

from .messages import printable


class Row:
    """The base of a dataclass whose fields can be read by key too."""

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


_Row = TypeVar("_Row")


def _cell(value: object) -> str:
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    if isinstance(value, float):
        return f"{value:.4f}"
    return "-" if value is None else printable(value)


class Table(list[_Row]):
    """A list of dataclass rows. `kind`, their class, gives an empty table its heading."""

    def __init__(self, rows: Iterable[_Row] = (), kind: type | None = None) -> None:
        super().__init__(rows)
        self._kind = kind

    def __repr__(self) -> str:
        model: Any = self[0] if self else self._kind
        if model is None:
            return "(no rows)"
        names = [field.name for field in fields(model)]
        rows = [["#", *names]]
        rows += [[str(i), *(_cell(getattr(row, n)) for n in names)] for i, row in enumerate(self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
