"""Runs a call a second time without the program noticing, as `exec --compare` has to."""

import copy
import io
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any

from ..scope import Result, current_scope
from .wrapping import copy_of


class Unrepeatable(Exception):
    """An argument can be used only once."""


def _file_copy(file: Any) -> io.BytesIO:
    if not (isinstance(file, io.BufferedIOBase) and not file.closed and file.seekable()):
        raise Unrepeatable("a stream can be read only once")
    position = file.tell()
    file.seek(0)
    twin = io.BytesIO(file.read())
    file.seek(position)
    twin.seek(position)
    return twin


def _reopened(image: Any) -> Any:
    """A Pillow image that has not been decoded yet. Each side has to pay for decoding it."""
    with suppress(OSError, SyntaxError, ValueError):
        twin = sys.modules["PIL.Image"].open(_file_copy(image.fp), formats=[image.format])
        if (twin.size, twin.mode, twin.tile, 0) == (
            image.size,
            image.mode,
            image.tile,
            image.tell(),
        ):
            twin.info, twin.filename = dict(image.info), image.filename
            return twin
    raise Unrepeatable("an opened image cannot be opened again as it is")


def replica(value: Any, urls: list[str]) -> Any:
    """A copy of a call's arguments, as far as the call can change them. `urls` gets their URLs."""
    if type(value) in (list, tuple):
        return type(value)(replica(item, urls) for item in value)
    if type(value) is dict:
        return {key: replica(item, urls) for key, item in value.items()}
    if isinstance(value, str) and value.startswith(("http://", "https://")):
        urls.append(value)
    if hasattr(value, "getbands"):
        return _reopened(value) if vars(value).get("fp") and value._im is None else value
    if callable(getattr(type(value), "read", None)):
        return _file_copy(value)
    if isinstance(value, Iterator):
        raise Unrepeatable("an iterator can be read only once")
    if hasattr(value, "decoded_budget"):  # vLLM's loader, which would charge a request twice
        return copy_of(value, decoded_budget=None)
    return copy.copy(value) if is_dataclass(value) else value


def save_random_state() -> Callable[[], None]:
    """Returns a function that puts Python's, NumPy's and torch's generators back as they are."""
    states: list[tuple[Callable[[Any], object], object]] = [(random.setstate, random.getstate())]
    if numpy := sys.modules.get("numpy"):
        states.append((numpy.random.set_state, numpy.random.get_state()))
    if torch := sys.modules.get("torch"):
        states.append((torch.set_rng_state, torch.get_rng_state()))

    def restore() -> None:
        for set_state, state in states:
            set_state(state)

    return restore


class _InSecondRun:
    """Takes the place of a filter's pattern, and matches any warning of a run that is not real."""

    def match(self, _: str) -> bool:
        return current_scope().events is not None and not current_scope().off


def without_warnings(run: Callable[[], Result]) -> Result:
    """`catch_warnings` would affect other threads, and make Python repeat its earlier warnings."""
    # In free-threaded Python 3.14, a `catch_warnings` block has a list of its own.
    filters: Any = getattr(warnings, "_get_filters", lambda: warnings.filters)()
    entry = ("ignore", _InSecondRun(), Warning, None, 0)
    try:
        filters.insert(0, entry)
        return run()
    finally:
        with suppress(ValueError):
            filters.remove(entry)
