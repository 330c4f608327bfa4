"""`explain`: what a call would do, and on which engine."""

from dataclasses import astuple, dataclass, fields
from typing import Any

import numpy as np
from PIL import Image

from ..engines.choice import choose
from ..plan.pictures import Size
from ..sources.arrays import is_array
from . import compat
from .base import FastPatchMixin
from .fusing.job import Job
from .fusing.settings import layout_of, token_of
from .guards.overrides import Declined, state_of
from .inputs.frames import Reading, read_frame
from .options import take_options

_PARTS = {"image_processor": "images_kwargs", "video_processor": "videos_kwargs"}


class _Row:
    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


@dataclass(frozen=True)
class Record(_Row):
    """One image or video. Sizes are (height, width), and the grid is (time, height, width)."""

    size: Size | None
    resized: Size | None
    grid: tuple[int, int, int] | None
    tokens: int | None
    engine: str
    isa: str | None
    reason: str | None


@dataclass(frozen=True)
class Readiness(_Row):
    """A processor's image or video part, and what would run an ordinary input."""

    processor: str
    ours: bool
    engine: str
    isa: str | None
    reason: str | None


def _cell(value: Any) -> str:
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    return "-" if value is None else str(value)


class Explanation(list[Any]):
    def __repr__(self) -> str:
        rows = [["#", *(field.name for field in fields(self[0] if self else Record))]]
        rows += [[str(i), *map(_cell, astuple(record))] for i, record in enumerate(self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _records_of(job: Job) -> list[Record]:
    choice, (depth, side) = choose(job.plan), job.settings.token
    records = []
    for clip in job.plan.clips:
        time, height, width = grid = clip.grid(job.plan.layout)
        tokens = -(-time // depth) * height * width // side**2
        how = choice.name, choice.isa, choice.reason
        records.append(Record(clip.size, clip.geometry.resized, grid, tokens, *how))
    return records


def _size_of_input(part: Any, item: Any, kwargs: dict[str, Any]) -> Size | None:
    picture = item[0] if isinstance(item, list) else item
    if isinstance(picture, Image.Image):
        return picture.height, picture.width
    data_format = kwargs.get("input_data_format") or getattr(part, "input_data_format", None)
    reading = Reading(state_of(type(part)), part._family.is_video, False, data_format)
    return read_frame("input", picture, reading).size if is_array(picture) else None


def _records_of_upstream(
    part: Any, inputs: list[Any], result: Any, kwargs: dict[str, Any], reason: str
) -> list[Record]:
    how = "upstream", None, f"upstream's own code runs: {reason}"
    sizes = [_size_of_input(part, item, kwargs) for item in inputs]
    grids: list[Any] = next(
        (result[key].tolist() for key in result if key.endswith("grid_thw")), []
    )
    if len(grids) != len(inputs):
        return [Record(size, None, None, None, *how) for size in sizes]
    patch = layout_of(part._family, part, kwargs).patch
    _, side = token_of(part._family, part, kwargs)
    return [
        Record(size, (h * patch, w * patch), (t, h, w), t * h * w // side**2, *how)
        for size, (t, h, w) in zip(sizes, grids, strict=True)
    ]


def _explain_part(part: Any, inputs: Any, kwargs: dict[str, Any]) -> list[Record]:
    if not isinstance(part, FastPatchMixin):
        raise TypeError(
            f"{type(part).__name__} is not an hf_fastpatch processor; call swap_in on it first"
        )
    options = take_options(part, kwargs)._replace(out=None)
    if not (inputs := part._gather(inputs, kwargs)):
        return []
    try:
        return _records_of(part._decide(inputs, options, kwargs))
    except Declined as declined:  # only running upstream's code can tell what an override does
        result = part._run_declined(declined, inputs, options, kwargs)
        return _records_of_upstream(part, inputs, result, kwargs, declined.reason)


def _readiness(part: Any, kwargs: dict[str, Any]) -> Readiness:
    name = type(part).__name__
    if not isinstance(part, FastPatchMixin):
        reason = "it is not ours; load it after enable(), or call swap_in on it"
        return Readiness(name, False, "upstream", None, reason)
    side = 2 * layout_of(part._family, part, kwargs).block * 3
    frames = np.zeros((4, side, side, 3), np.uint8)
    kwargs = {**kwargs, "input_data_format": "channels_last"}
    if part._family.is_video:
        (record,) = _explain_part(part, frames, {**kwargs, "do_sample_frames": False})
    else:
        (record,) = _explain_part(part, frames[0], kwargs)
    return Readiness(name, True, record.engine, record.isa, record.reason)


def _keywords_for(processor: Any, name: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    kwargs = {key: value for key, value in kwargs.items() if key != "out"}
    if not hasattr(processor, name):
        flat = {key: value for key, value in kwargs.items() if key not in _PARTS.values()}
        return {**flat, **kwargs.get(_PARTS[name], {})}
    merged = compat.merged_keywords(processor, kwargs)[_PARTS[name]]
    # The rest, as in the Omni processors, are for the full processor itself.
    declared = compat.declared_keywords(getattr(processor, name)) or merged
    return {key: value for key, value in merged.items() if key in declared}


def explain(
    processor: Any, images: Any = None, *, videos: Any = None, **kwargs: Any
) -> Explanation:
    """One record for each image, then each video, as the same call would process them.

    `processor` is a full processor, or its image or video part; a video part takes its videos as
    the second argument. With no input, there is one record for each part, which says whether it is
    ours and which engine is ready. The list prints as a table.
    """
    records = Explanation()
    if images is None and videos is None:
        names = [name for name in _PARTS if getattr(processor, name, None) is not None]
        for name in names or ["image_processor"]:
            part = getattr(processor, name, processor)
            records.append(_readiness(part, _keywords_for(processor, name, kwargs)))
    for name, inputs in zip(_PARTS, (images, videos), strict=True):
        if inputs is not None:
            part = getattr(processor, name, processor)
            records += _explain_part(part, inputs, _keywords_for(processor, name, kwargs))
    return records
