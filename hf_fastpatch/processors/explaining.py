"""`explain`: what a call would do, and on which engine."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from ..plan.pictures import Size
from ..report.tables import Row, Table
from ..sources.arrays import is_array
from . import compat, image, video
from .calls import UNSUPPORTED, Call, Keywords, Part, is_attached, make
from .full import GROUPS
from .fusing.job import Job
from .fusing.settings import layout_of, token_of
from .guards.overrides import state_of
from .inputs.frames import Reading, read_frame
from .options import INSTANCE_OPTIONS, take_options


@dataclass(frozen=True)
class Record(Row):
    """One image or video. Sizes are (height, width), and the grid is (time, height, width)."""

    size: Size | None
    resized: Size | None
    grid: tuple[int, int, int] | None
    tokens: int | None
    engine: str
    isa: str | None
    reason: str | None


@dataclass(frozen=True)
class Readiness(Row):
    """A processor's image or video part, and what would run an ordinary input."""

    processor: str
    ours: bool
    engine: str
    isa: str | None
    reason: str | None


def _records_of(job: Job) -> list[Record]:
    choice, (depth, side) = job.choice, job.settings.token
    records = []
    for clip in job.plan.clips:
        time, height, width = grid = clip.grid(job.plan.layout)
        tokens = -(-time // depth) * height * width // side**2
        how = choice.name, choice.isa, choice.reason
        records.append(Record(clip.size, clip.geometry.resized, grid, tokens, *how))
    return records


def _size_of_input(call: Call, item: object) -> Size | None:
    picture = item[0] if isinstance(item, list) else item
    if isinstance(picture, Image.Image):
        return picture.height, picture.width
    return read_frame("input", picture, Reading.of(call)).size if is_array(picture) else None


def _records_of_upstream(call: Call, result: Any, reason: str) -> list[Record]:
    family, how = call.state.family, ("upstream", None, f"upstream's own code runs: {reason}")
    grids: list[Any] = next(
        (result[key].tolist() for key in result if key.endswith("grid_thw")), []
    )
    inputs = call.inputs if family.is_video else image.flatten(call.inputs)
    sizes = [_size_of_input(call, item) for item in inputs or [None] * max(len(grids), 1)]
    if len(grids) != len(sizes):
        return [Record(size, None, None, None, *how) for size in sizes]
    patch = layout_of(family, call.processor, call.kwargs).patch
    _, side = token_of(family, call.processor, call.kwargs)
    return [
        Record(size, (h * patch, w * patch), (t, h, w), t * h * w // side**2, *how)
        for size, (t, h, w) in zip(sizes, grids, strict=True)
    ]


def _why_not_ours(part: Part) -> str | None:
    if (state := state_of(type(part))) is None:
        return UNSUPPORTED
    if is_attached(part):
        return None
    if type(part) is state.upstream:
        return "hf_fastpatch is not on for it; call enable(), or swap_in on it"
    return "hf_fastpatch is not on for it; call enable(), which also covers subclasses"


def _explain_part(part: Part, inputs: object, kwargs: Keywords) -> list[Record]:
    if (reason := _why_not_ours(part)) or not (state := state_of(type(part))):
        raise TypeError(f"cannot explain a call of {type(part).__name__}: {reason}")
    medium = video.VIDEOS if state.family.is_video else image.IMAGES
    options = take_options(part, kwargs)._replace(out=None)
    call = Call(part, state, medium, options, kwargs, plans_only=True)
    result = make(call, partial(state.upstream.preprocess, part), inputs)
    if call.declined:  # only running upstream's code can tell what an override does
        return _records_of_upstream(call, result, call.declined.reason)
    return _records_of(call.job) if call.job else []


def _readiness(part: Part, kwargs: Keywords) -> Readiness:
    name = type(part).__name__
    if (reason := _why_not_ours(part)) or not (state := state_of(type(part))):
        return Readiness(name, False, "upstream", None, reason)
    side = 2 * layout_of(state.family, part, kwargs).block * 3
    frames = np.zeros((4, side, side, 3), np.uint8)
    kwargs = {**kwargs, "input_data_format": "channels_last"}
    if state.family.is_video:
        (record,) = _explain_part(part, frames, {**kwargs, "do_sample_frames": False})
    else:
        (record,) = _explain_part(part, frames[0], kwargs)
    return Readiness(name, True, record.engine, record.isa, record.reason)


def _keywords_for(processor: Any, name: str, kwargs: Keywords) -> Keywords:
    kwargs = {key: value for key, value in kwargs.items() if key != "out"}
    if not hasattr(processor, name):
        flat = {key: value for key, value in kwargs.items() if key not in GROUPS.values()}
        return {**flat, **kwargs.get(GROUPS[name], {})}
    merged = compat.merged_keywords(processor, kwargs)[GROUPS[name]]
    # The rest, as in the Omni processors, are for the full processor itself.
    declared = compat.declared_keywords(getattr(processor, name)) or merged
    return {key: value for key, value in merged.items() if key in {*declared, *INSTANCE_OPTIONS}}


def explain(processor: Any, images: Any = None, *, videos: Any = None, **kwargs: Any) -> Table:
    """One record for each image, then each video, as the same call would process them.

    `processor` is a full processor, or its image or video part; a video part takes its videos as
    the second argument. With no input, there is one record for each part, which says whether it is
    ours and which engine is ready. The list prints as a table.
    """
    records: Table[Any] = Table(kind=Record)
    if images is None and videos is None:
        names = [name for name in GROUPS if getattr(processor, name, None) is not None]
        for name in names or ["image_processor"]:
            part = getattr(processor, name, processor)
            records.append(_readiness(part, _keywords_for(processor, name, kwargs)))
    for name, inputs in zip(GROUPS, (images, videos), strict=True):
        if inputs is not None:
            part = getattr(processor, name, processor)
            records += _explain_part(part, inputs, _keywords_for(processor, name, kwargs))
    return records
