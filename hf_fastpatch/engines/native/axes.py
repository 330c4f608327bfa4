"""Describes a resize of bytes to the C++ core. Nothing here needs torch."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...plan.pictures import Picture, Region, Size, size_of, whole
from ...plan.taps import RADIUS, Span, Taps, identity_taps
from ...sources.views import view_of
from .core import core
from .variants import Variant

Spans = tuple[Span | None, Span | None]  # of the rows and of the columns; None is all of them
WHOLE: Spans = None, None


class Resize(NamedTuple):
    """The core's argument for a resize. See `Stored` for the divisor and the factor."""

    isa: str
    horizontal: object = None  # both axes are None if the size does not change
    vertical: object = None
    divisor: float = 0
    factor: float = 0


class Axis(NamedTuple):
    taps: object
    read: range  # the inputs that are read; the taps number them from 0


def integer_taps(
    library: str, filter: str, inputs: int, outputs: int, span: Span | None = None
) -> Taps:
    """The fixed-point taps with which the library resizes bytes."""
    if inputs == outputs and span is None:
        return identity_taps(inputs, np.int32(1 << 14), 14)
    first, length = 0.0, float(inputs)
    if span is not None:  # Pillow subtracts a box's edges in single precision
        first, length = span[0], float(np.float32(span[1]) - np.float32(span[0]))
    sampling = inputs, outputs, first, length, RADIUS[filter], library == "torch"
    *tables, precision = core.compute_taps(*sampling)
    starts, counts, weights = (np.frombuffer(table, np.int32) for table in tables)
    return Taps(starts, counts, weights.reshape(outputs, -1), precision)


@lru_cache(maxsize=128)
def integer_axis(
    library: str,
    filter: str,
    inputs: int,
    outputs: int,
    kept: range,
    span: Span | None,
    isa: str | None,
) -> Axis:
    """`isa` is given for a horizontal axis, whose taps are laid out for its vectors."""
    taps, read = integer_taps(library, filter, inputs, outputs, span), range(inputs)
    if len(kept) < outputs:
        taps, read = taps.only(kept)
    return Axis(core.make_axis(len(read), *taps, None, isa), read)


def cropping_byte_resize(
    isa: str,
    library: str,
    filter: str,
    size: Size,
    resized: Size,
    kept: Region,
    spans: Spans = WHOLE,
) -> tuple[Resize, Region]:
    """The resize that computes only the `kept` region, and the region of the source it reads."""
    if size == resized and spans == WHOLE:
        return Resize(isa), kept
    down = integer_axis(library, filter, size[0], resized[0], kept[0], spans[0], None)
    across = integer_axis(library, filter, size[1], resized[1], kept[1], spans[1], isa)
    return Resize(isa, across.taps, down.taps), (down.read, across.read)


def byte_resize(
    isa: str, library: str, filter: str, size: Size, resized: Size, spans: Spans = WHOLE
) -> Resize:
    return cropping_byte_resize(isa, library, filter, size, resized, whole(resized), spans)[0]


def in_pass_order(
    isa: str,
    variant: Variant,
    filter: str,
    picture: Picture,
    resized: Size,
    spans: Spans = WHOLE,
    rows: range | None = None,
) -> Picture:
    """The kernel resizes across, then down. Where Pillow goes down first, this does that pass.

    If `rows` is given, only those rows of the result are written.
    """
    size = size_of(picture)
    if (size[1] == resized[1] and spans[1] is None) or not variant.vertical_first(size, resized):
        return picture
    shorter = np.empty((resized[0], size[1], 4), np.uint8).transpose(2, 0, 1)
    downwards = byte_resize(isa, "pillow", filter, size, (resized[0], size[1]), (spans[0], None))
    rows = rows or range(resized[0])
    core.write_rows(view_of(picture), downwards, rows.start, shorter[:, rows.start : rows.stop])
    return shorter[:3]
