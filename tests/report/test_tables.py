"""Records that print as a table."""

import pickle
from dataclasses import dataclass

from hf_fastpatch.report.tables import Row, Table


@dataclass(frozen=True)
class Shot(Row):
    size: tuple[int, int]
    name: str | None
    seconds: float


def test_rows_line_up_and_control_characters_are_spelt_out():
    table = Table([Shot((3, 40), None, 0.5), Shot((1, 2), "a\x1b\n", 1 / 3)])
    assert str(table).splitlines() == [
        "#  size  name     seconds",
        "0  3x40  -        0.5000",
        r"1  1x2   a\x1b\n  0.3333",
    ]
    assert table[0]["size"] == table[0].size == (3, 40)
    assert pickle.loads(pickle.dumps(table)) == table


def test_an_empty_table_prints():
    assert (str(Table()), str(Table(kind=Shot))) == ("(no rows)", "#  size  name  seconds")
