"""Draw docs/speed.png, and rewrite the tables of docs/performance.md, from docs/results.json."""

import json
import re
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent.parent / "docs"
RUNS = json.loads((DOCS / "results.json").read_text())
MAIN = RUNS["threads=1"]
ENGINES = ["ours, no pool", "ours, AVX2", "ours, portable"]


def speed_up(name: str, label: str = "ours", run: Any = MAIN, over: str = "upstream") -> float:
    rows = run["workloads"][name]["rows"]
    return rows[over]["ms"] / rows[label]["ms"]


def table(header: list[str], rows: Iterable[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def speed_ups(columns: dict[str, tuple[str, Any, str]]) -> str:
    """A row for each workload, and a geometric mean after each group of three or more."""
    groups: dict[str, list[str]] = {}
    for name, workload in MAIN["workloads"].items():
        groups.setdefault(workload["group"], []).append(name)
    rows = []
    for group, names in groups.items():
        ratios = [[speed_up(name, *column) for column in columns.values()] for name in names]
        rows += [
            [name, *(f"{r:.1f}x" for r in row)] for name, row in zip(names, ratios, strict=True)
        ]
        if len(names) >= 3:
            means = map(statistics.geometric_mean, zip(*ratios, strict=True))
            rows.append([f"**{group}, geometric mean**", *(f"**{mean:.1f}x**" for mean in means)])
    return table(["Workload", *columns], rows)


def cell(workload: dict[str, Any], label: str) -> str:
    row = workload["rows"][label]
    floors = row["ms"] / workload["rows"]["floor"]["ms"]
    text = f"{row['ms']:.1f} ms, {floors:.1f} floors, {row['peak_mb']:.0f} MB"
    return text if row["exact"] else f"{text}, **not exact**"


def side_by_side(labels: list[str]) -> str:
    rows = (
        [name, f"{w['rows']['floor']['ms']:.1f} ms, {w['output_mb']:.0f} MB"]
        + [cell(w, label) for label in labels]
        for name, w in MAIN["workloads"].items()
    )
    return table(["Workload", "Floor, output", *labels], rows)


def others(shown: list[str]) -> str:
    rows = (
        [name, label, f"{speed_up(name, label):.1f}x", cell(w, label)]
        for name, w in MAIN["workloads"].items()
        for label in w["rows"]
        if label not in (*shown, *ENGINES, "floor")
    )
    return table(["Workload", "Contender", "Speed-up", "Time, floors, peak memory"], rows)


def sections() -> dict[str, str]:
    labels = next(iter(MAIN["workloads"].values()))["rows"]
    main = ["ours", "upstream", *(label for label in labels if re.match(r"upstream \d", label))]
    two, busy = RUNS["threads=2"], RUNS["threads=2, busy"]
    (few, few_ms), (many, many_ms) = MAIN["scaling_ms"].items()
    return {
        "machine": (
            "{cpu}, {cores} virtual cores, {isa}; Python {python}, torch {torch}, "
            "transformers {transformers}, Pillow {PIL}."
        ).format(**MAIN["machine"]),
        "one-thread": speed_ups({label: (label, MAIN, "upstream") for label in ["ours", *ENGINES]}),
        "two-threads": speed_ups(
            {
                "over upstream": ("ours", two, "upstream"),
                "over our one thread": ("ours", two, "ours, one thread"),
                "busy: over upstream": ("ours", busy, "upstream"),
                "busy: over our one thread": ("ours", busy, "ours, one thread"),
            }
        ),
        "times": side_by_side(main),
        "others": others(main),
        "scaling": f"Into fresh memory, {few} Alpamayo frames take {few_ms:.0f} ms, "
        f"and {many} take {many_ms:.0f} ms.",
    }


def draw() -> None:
    names = list(MAIN["workloads"])
    figure = Figure(figsize=(8, 5.4), layout="constrained")
    axes = figure.subplots()
    ours = [speed_up(name) for name in names]
    axes.barh(names, ours, color="#9cc3e6", label="ours (AVX-512)")
    for label, marker, colour in zip(ENGINES, "|ox", ["#12395b", "#d9730d", "#555"], strict=True):
        ratios = [speed_up(name, label) for name in names]
        axes.scatter(ratios, names, marker=marker, color=colour, label=label, zorder=3)
    for row, name in enumerate(names):
        right = max(speed_up(name, label) for label in ["ours", *ENGINES])
        axes.text(right + 0.5, row, f"{ours[row]:.1f}x", va="center")
    axes.axvline(1, color="black", linewidth=0.8, label="upstream")
    axes.set_xlim(0, max(ours) * 1.12)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.set_xlabel(f"Speed-up over transformers {MAIN['machine']['transformers']}, on one thread")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=5, frameon=False, columnspacing=1)
    figure.savefig(DOCS / "speed.png", dpi=110)


def main() -> None:
    page = DOCS / "performance.md"
    text = page.read_text("utf-8")
    for name, section in sections().items():
        before, mark, rest = text.partition(f"<!-- {name} -->\n")
        text = f"{before}{mark}{section}\n{rest[rest.index('<!-- end -->') :]}"
    page.write_text(text, "utf-8")
    draw()


if __name__ == "__main__":
    main()
