"""`explain`: what a call would do, and on which engine."""

import math
from dataclasses import astuple, dataclass, fields
from typing import Any

from PIL import Image

from .engines.choice import choose
from .processors import compat
from .processors.base import FastPatchMixin, settle_sizes
from .processors.inputs import Reading, read_frame


@dataclass(frozen=True)
class Record:
    """One image or video. Sizes are (height, width), and the grid is (time, height, width)."""

    size: tuple[int, int] | None
    resized: tuple[int, int]
    grid: tuple[int, int, int]
    tokens: int
    engine: str
    isa: str | None
    reason: str | None

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


def _cell(value: Any) -> str:
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    return "-" if value is None else str(value)


class Explanation(list[Record]):
    def __repr__(self) -> str:
        rows = [["#", *(field.name for field in fields(Record))]]
        rows += [[str(i), *map(_cell, astuple(record))] for i, record in enumerate(self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _size_of_input(item: Any, data_format: str | None) -> tuple[int, int] | None:
    picture = item[0] if isinstance(item, list) else item
    if isinstance(picture, str):
        return None
    reading = Reading(compat.ImageProcessor, isinstance(picture, Image.Image), data_format)
    return read_frame("input", picture, reading).size


def _explain_part(part: Any, inputs: Any, kwargs: dict[str, Any]) -> list[Record]:
    if not isinstance(part, FastPatchMixin):
        raise TypeError(
            f"{type(part).__name__} is not an hf_fastpatch processor; call swap_in on it first"
        )
    kwargs = {name: value for name, value in kwargs.items() if name != "out"}
    options = part._take_options(kwargs)
    inputs = part._gather(inputs)
    settle_sizes(inputs)
    call = part._decide(inputs, options, kwargs)
    patch, merge, data_format = (
        kwargs.get(name) or getattr(part, name, None)
        for name in ("patch_size", "merge_size", "input_data_format")
    )
    assert patch and merge
    if call.plan:
        choice = choose(call.plan)
        how = choice.name, choice.isa, choice.reason
        items: Any = [(clip.size, clip.grid(call.plan.layout)) for clip in call.plan.clips]
    else:  # only running upstream's code can tell what an override does
        how = "portable", None, f"upstream's own code runs: {call.reason}"
        grids = part._run_upstream(inputs, options, None, kwargs)[part._grid_key].tolist()
        items = zip((_size_of_input(item, data_format) for item in inputs), grids, strict=True)
    return [
        Record(size, (h * patch, w * patch), (t, h, w), math.prod((t, h, w)) // merge**2, *how)
        for size, (t, h, w) in items
    ]


def explain(
    processor: Any, images: Any = None, *, videos: Any = None, **kwargs: Any
) -> Explanation:
    """One record for each image, then each video, as the same call would process them.

    `processor` is a full processor, or its image or video part; a video part takes its videos as
    the second argument. The list prints as a table.
    """
    records = Explanation()
    for name, inputs in (("image", images), ("video", videos)):
        if inputs is not None:
            part = getattr(processor, f"{name}_processor", processor)
            flat = {k: v for k, v in kwargs.items() if k not in ("images_kwargs", "videos_kwargs")}
            records += _explain_part(part, inputs, {**flat, **kwargs.get(f"{name}s_kwargs", {})})
    return records
