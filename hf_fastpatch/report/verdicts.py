"""The verdicts on a comparison with upstream, and the table of `exec --compare`."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from .ledger import COMPARED

SAME, DELIBERATE, ONLY_OURS = "identical", "different on purpose", "read only by us"
DIFFERENT, SKIPPED = "DIFFERENT", "not compared"
CALLS, TIMES = "calls", "times"  # entries of the ledger that are not verdicts
Entry = tuple[str, str, str, float, float, float]
_NOT_MEASURED = (
    "Not measured: a DataLoader's transfer of batches, work outside these calls, and the model."
)


def _aligned(rows: list[list[str]]) -> list[str]:
    first, *others = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows]


def comparison_lines(entries: Iterable[Entry]) -> list[str]:
    """A row for each route, a line for each kind of difference, and what would be saved."""
    sums: dict[str, Counter[str]] = defaultdict(Counter)
    findings: dict[tuple[str, str], list[str]] = defaultdict(list)
    for route, kind, example, *amounts in entries:
        if kind.startswith(COMPARED):
            kind = kind.removeprefix(COMPARED)
            names = ("images", "theirs", "ours") if kind == TIMES else (kind,)
            sums[route].update(dict(zip(names, amounts, strict=False)))
            if kind not in (CALLS, TIMES, SAME):
                findings[route, kind].append(example)
    if not sums:
        return ["nothing was compared, because the program made no call that we speed up"]

    rows = [["Route", "Compared", "Identical", "Upstream", "Ours", "Speed-up"]]
    saved, images = 0.0, 0.0
    for route, of in sums.items():
        verdicts = (kind for name, kind in findings if name == route and SKIPPED not in kind)
        compared = of[SAME] + sum(of[kind] for kind in verdicts)
        rows.append([route, f"{compared:,.0f}", f"{of[SAME]:,.0f}", "-", "-", "-"])
        if of["ours"] and compared:
            times = [f"{1000 * of[side]:,.0f} ms" for side in ("theirs", "ours")]
            rows[-1][3:] = *times, f"{of['theirs'] / of['ours']:.1f}x"
            # An image may pass through several routes, and then the savings add up.
            saved += (of["theirs"] - of["ours"]) * of[CALLS] / compared
            images = max(images, of["images"] * of[CALLS] / compared)
    lines = _aligned(rows)
    for (route, kind), (example, *_) in findings.items():
        lines.append(f"{route}: {sums[route][kind]:,.0f} {kind}{example and f': {example}'}")
    if any(kind.startswith(DELIBERATE) for _, kind in findings):
        lines.append("With `exec --strict` you get upstream's pixels for such files.")
    if any(kind == DIFFERENT for _, kind in findings):
        lines.append(f"{DIFFERENT} is a fault in hf_fastpatch. Please report it with these lines.")
    lines.append(_NOT_MEASURED)
    if images:
        change = "saved" if saved >= 0 else "lost"
        seconds = abs(saved) * 1000 / images
        lines.append(f"For each 1,000 images, {seconds:,.1f} s of CPU time would be {change}.")
    return lines
