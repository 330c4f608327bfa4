"""Writes generated tables into the manual, between `<!-- NAME -->` and `<!-- end -->`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

DOCS = Path(__file__).resolve().parent.parent / "docs"


def table(header: list[str], rows: Iterable[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def fill_in(page: Path, sections: dict[str, str]) -> None:
    text = page.read_text("utf-8")
    for name, section in sections.items():
        before, mark, rest = text.partition(f"<!-- {name} -->\n")
        text = f"{before}{mark}{section}\n{rest[rest.index('<!-- end -->') :]}"
    page.write_text(text, "utf-8")
