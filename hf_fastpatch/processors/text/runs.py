"""Runs of one placeholder: leaving them out of a text, and putting them back into its tokens."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# The outer two meet their neighbours as in the whole run, and the middle one stands for the rest.
_KEPT = 3


class Run(NamedTuple):
    token: str
    at: int  # where its middle copy starts in the shortened text
    left_out: int  # copies


def _copies(text: str, token: str, start: int) -> int:
    """Comparing ever longer stretches takes a few steps, where matching takes one for each copy."""
    count, step = 0, 16
    while step:
        if text.startswith(token * step, start + count * len(token)):
            count, step = count + step, step * 4 if count < 2 * step else step
        else:
            step //= 2
    return count


def shortened(text: str, tokens: list[str]) -> tuple[str, list[Run]]:
    pieces: list[str] = []
    runs: list[Run] = []
    starts, done, length = dict.fromkeys(tokens, -1), 0, 0
    while True:
        for token, start in list(starts.items()):
            if start < done and (start := text.find(token * (_KEPT + 1), done)) < 0:
                del starts[token]
            else:
                starts[token] = start
        if not starts:
            return "".join([*pieces, text[done:]]), runs
        token = min(starts, key=starts.__getitem__)
        start, copies = starts[token], _copies(text, token, starts[token])
        pieces.append(text[done : start + _KEPT * len(token)])
        runs.append(Run(token, length + start - done + len(token), copies - _KEPT))
        length, done = length + len(pieces[-1]), start + copies * len(token)


def moved_offsets(
    offsets: list[tuple[int, int]], repeats: NDArray[np.int64], widths: NDArray[np.int64]
) -> NDArray[np.int64]:
    """`widths` is the length of the placeholder at each token that stands for a run, and else 0."""
    spans = np.array(offsets, np.int64).repeat(repeats, axis=0)
    steps = widths.repeat(repeats)
    steps[(repeats.cumsum() - repeats)[widths > 0]] = 0  # a run's first copy is where it was
    # A token that the template has added, such as the end of the text, is at (0, 0) and stays so.
    return spans + (steps.cumsum() * spans.any(axis=1))[:, None]
