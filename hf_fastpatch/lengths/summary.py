"""What `scan` prints at its end."""

from collections import Counter
from pathlib import Path

import numpy as np

from .result_file import batches_in

_PERCENTILES = (50, 90, 99)
_BARS, _WIDEST_BAR, _ERRORS_SHOWN = 10, 40, 5


def _histogram(lengths: list[int], counts: list[int]) -> list[str]:
    width = -(-(lengths[-1] - lengths[0] + 1) // _BARS)
    heights = np.bincount((np.array(lengths) - lengths[0]) // width, counts).astype(int).tolist()
    lines = []
    for index, height in enumerate(heights):
        first, bar = lengths[0] + index * width, "#" * -(-height * _WIDEST_BAR // max(heights))
        lines.append(f"{first:>9,} to {first + width - 1:<9,} {height:>11,} {bar}".rstrip())
    return lines


def summary(path: Path, max_length: int | None) -> tuple[list[str], int]:
    """Its lines, and the number of samples that failed."""
    tally, errors = Counter[int | None](), list[str]()
    for batch in batches_in(path):
        tally.update(batch["tokens"].to_pylist())
        bad = batch.filter(batch["error"].is_valid()).slice(0, _ERRORS_SHOWN - len(errors))
        errors += ["{file}, row {row}: {error}".format(**row) for row in bad.to_pylist()]
    failures, lines = tally[None], []
    if lengths := sorted(length for length in tally if length is not None):
        counts = [tally[length] for length in lengths]
        totals = np.cumsum(counts)
        ranks = {p: np.searchsorted(100 * totals, p * totals[-1]) for p in _PERCENTILES}
        shares = [f"{p}% up to {lengths[rank]:,}" for p, rank in ranks.items()]
        lines = [f"{'Tokens':>15} {'Samples':>18}", *_histogram(lengths, counts)]
        lines.append(f"Shortest {lengths[0]:,}; {'; '.join(shares)}; longest {lengths[-1]:,}")
    last = [f"{tally.total():,} samples in {path}"]
    if max_length:
        over = sum(tally[length] for length in lengths if length > max_length)
        last.append(f"{over:,} over {max_length:,} tokens")
    if failures:
        last.append(f"{failures:,} failed, as the column `error` says")
    return [*errors, *lines, "; ".join(last)], failures
