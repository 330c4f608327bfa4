"""The core's form of a resize of bytes. Nothing here needs torch."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...plan.pictures import Picture, Size, size_of
from ...plan.taps import Span, integer_taps
from ...sources.views import view_of
from .core import core
from .variants import Variant

Spans = tuple[Span | None, Span | None]  # of the rows and of the columns; None is all of them
WHOLE: Spans = None, None


class Resize(NamedTuple):
    isa: str
    horizontal: object = None  # both None: the size stays
    vertical: object = None
    divisor: float = 0


@lru_cache(maxsize=128)
def integer_axis(
    library: str, filter: str, inputs: int, outputs: int, span: Span | None, isa: str | None
) -> object:
    """`isa` is given for a horizontal axis, whose taps are laid out for its vectors."""
    return core.make_axis(inputs, *integer_taps(library, filter, inputs, outputs, span), None, isa)


def byte_resize(
    isa: str, library: str, filter: str, size: Size, resized: Size, spans: Spans = WHOLE
) -> Resize:
    if size == resized and spans == WHOLE:
        return Resize(isa)
    return Resize(
        isa,
        integer_axis(library, filter, size[1], resized[1], spans[1], isa),
        integer_axis(library, filter, size[0], resized[0], spans[0], None),
    )


def in_pass_order(
    isa: str, variant: Variant, filter: str, picture: Picture, resized: Size, spans: Spans = WHOLE
) -> Picture:
    """The kernel resizes across, then down. Where Pillow goes down first, this does that pass."""
    size = size_of(picture)
    if (size[1] == resized[1] and spans[1] is None) or not variant.vertical_first(size, resized):
        return picture
    shorter = np.empty((resized[0], size[1], 4), np.uint8).transpose(2, 0, 1)
    downwards = byte_resize(isa, "pillow", filter, size, (resized[0], size[1]), (spans[0], None))
    core.write_rows(view_of(picture), downwards, 0, shorter)
    return shorter[:3]
