"""A tokenizer's result for texts with long runs, from its result for the shortened ones.

The tokenizer is given the call's own settings, so that it checks them, and is left as the real call
would leave it. Its padding is then done again, for the real lengths.
"""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import BatchEncoding

from ...common.wrapping import new_without_init
from ..call import Keywords

if TYPE_CHECKING:
    from tokenizers import Encoding
    from transformers import PreTrainedTokenizerFast as Tokenizer

# Any other setting must be off.
UNDERSTOOD = frozenset(
    (
        *("add_special_tokens", "padding", "padding_side", "pad_to_multiple_of", "truncation"),
        *("max_length", "return_tensors", "return_token_type_ids", "return_attention_mask"),
        *("return_special_tokens_mask", "return_offsets_mapping", "return_length", "verbose"),
    )
)
_LENGTH_SETTINGS = ("padding", "truncation", "max_length", "pad_to_multiple_of")
Column = NDArray[np.int64]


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


class Expanded(BatchEncoding):
    """Its `encodings`, which few processors look at, come from the real call, when asked for."""

    real_call: Callable[[], BatchEncoding]
    short: tuple[list[str], BatchEncoding]  # the shortened texts, and their tokens

    @cached_property
    def _encodings(self) -> "list[Encoding]":
        return self.real_call().encodings

    def made_plain(self) -> BatchEncoding:
        return BatchEncoding(self.data, self._encodings)


def _repeats(encoding: "Encoding", runs: list[Run], ids: dict[str, int]) -> Column | None:
    """How often each token stands in the real result. None if a run is not as it should be."""
    repeats, found = np.array(encoding.attention_mask, np.int64), encoding.ids
    for token, at, left_out in runs:
        index = encoding.char_to_token(at)
        if not index or found[index - 1 : index + 2] != [ids[token]] * 3:
            return None
        if encoding.token_to_chars(index) != (at, at + len(token)):
            return None
        repeats[index] += left_out
    return repeats


def _offsets(encoding: "Encoding", runs: list[Run], repeats: Column) -> Column:
    widths = np.zeros_like(repeats)
    widths[repeats > 1] = [len(run.token) for run in runs]
    return moved_offsets(encoding.offsets, repeats, widths)


def _padded(rows: list[Column], width: int, value: int, left: bool) -> list[Column] | Column:
    """One array, unless the rows stay of different lengths."""
    widths = {max(width, len(row)) for row in rows}
    if len(rows) == 1 and len(rows[0]) >= width:
        return rows[0][None]
    if len(widths) > 1:
        return [_padded([row], width, value, left)[0] for row in rows]
    padded = np.full((len(rows), *widths, *rows[0].shape[1:]), value, np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[slice(len(target) - len(row), None) if left else slice(len(row))] = row
    return padded


def _as_asked(values: list[Column] | Column, tensor_type: str | None) -> Any:
    if tensor_type and isinstance(values, np.ndarray):
        return torch.tensor(values) if tensor_type == "pt" else values
    rows = [row.tolist() for row in values]
    return [list(map(tuple, row)) for row in rows] if values[0].ndim == 2 else rows


def expanded(
    tokenizer: "Tokenizer",
    short: BatchEncoding,
    runs: list[list[Run]],
    ids: dict[str, int],
    kwargs: Keywords,
) -> Expanded | None:
    """None where upstream's way has to run, as for a text that has to be truncated."""
    repeats = []
    for encoding, its_runs in zip(short.encodings, runs, strict=True):
        if (counts := _repeats(encoding, its_runs, ids)) is None:
            return None
        repeats.append(counts)
    # The tokenizer's own padding and truncation are those of its last call, on any thread.
    asked = {name: kwargs[name] for name in _LENGTH_SETTINGS if name in kwargs}
    padding, truncation, limit, _ = tokenizer._get_padding_truncation_strategies(
        **asked, verbose=False
    )
    lengths, tensor_type = [int(counts.sum()) for counts in repeats], kwargs.get("return_tensors")
    longest = max(lengths)
    if truncation != "do_not_truncate" and longest > limit:
        return None
    width = {"do_not_pad": 0, "longest": longest, "max_length": limit}[padding.value]
    width += -width % (kwargs.get("pad_to_multiple_of") or 1)
    if tensor_type and len({max(width, length) for length in lengths}) > 1:
        return None  # upstream decides what becomes of ragged rows
    left = (kwargs.get("padding_side") or tokenizer.padding_side) == "left"
    fills = {"input_ids": tokenizer.pad_token_id, "token_type_ids": tokenizer.pad_token_type_id}
    fills |= {"attention_mask": 0, "special_tokens_mask": 1, "offset_mapping": 0}

    data: Keywords = {}
    for key, values in short.data.items():
        if key == "length":
            data[key] = [max(width, length) for length in lengths]
            continue
        if key == "offset_mapping":
            rows = list(map(_offsets, short.encodings, runs, repeats))
        else:
            rows = [np.array(v, np.int64).repeat(c) for v, c in zip(values, repeats, strict=True)]
        data[key] = _as_asked(_padded(rows, width, fills[key] or 0, left), tensor_type)
    if max(width, longest) > tokenizer.model_max_length:
        given = kwargs.get("max_length"), kwargs.get("verbose", True)
        tokenizer._eventual_warn_about_too_long_sequence(range(max(width, longest)), *given)
    result = new_without_init(Expanded, data=data, _n_sequences=1)
    is_converted = not any(isinstance(value, list) for value in data.values())
    return result if is_converted else result.convert_to_tensors(tensor_type)
