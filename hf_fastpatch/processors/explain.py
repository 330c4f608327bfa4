"""`explain`: what a call would do, and on which engine."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from ..common.wrapping import Function, is_ours, is_replaced
from ..plan.pictures import Size
from ..report.tables import Row, Table
from ..sources.arrays import is_array
from . import compat
from .call import Call, Keywords, SubProcessor
from .class_state import is_attached, state_of
from .dispatch import NOT_FUSED, Outcome, plan_only
from .full import GROUPS
from .fused.job import Job
from .fused.settings import layout_of, token_of
from .inputs import images as image_inputs
from .inputs.frames import ReadSettings, read_frame
from .options import INSTANCE_OPTIONS

_OFF = "hf_fastpatch is not on for it; "
_ORDINARY_SIDE = 512


@dataclass(frozen=True)
class InputRecord(Row):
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


def _records_of(job: Job) -> list[InputRecord]:
    choice, (depth, side), layout = job.choice, job.settings.token_shape, job.plan.layout
    records = []
    for clip in job.inputs or job.plan.clips:
        time, height, width = grid = clip.grid(layout)
        tokens = -(-time // depth) * height * width // side**2
        how = choice.name, choice.isa, choice.reason
        record = InputRecord(clip.size, clip.geometry.resized, grid, tokens, *how)
        records.append(replace(record, grid=None, tokens=None) if job.inputs else record)
    return records


def _size_of_input(call: Call | None, item: object) -> Size | None:
    picture: Any = item[0] if isinstance(item, list) else item
    if isinstance(picture, Image.Image):
        return picture.height, picture.width
    if call and call.inputs and is_array(picture):
        return read_frame("input", picture, ReadSettings.of(call)).size
    return None


def _is_for_video(part: SubProcessor) -> bool:
    return any(cls.__name__ == "BaseVideoProcessor" for cls in type(part).__mro__)


def _records_of_upstream(part: SubProcessor, outcome: Outcome, result: Any) -> list[InputRecord]:
    call, how = outcome.call, (outcome.engine, None, f"upstream's own code runs: {outcome.reason}")
    keys = list(result) if isinstance(result, Mapping) else []
    grids: list[Any] = next((result[k].tolist() for k in keys if k.endswith("grid_thw")), [])
    if not _is_for_video(part):
        inputs = image_inputs.flatten(outcome.inputs)
    elif call and call.inputs:
        inputs = call.inputs
    else:
        inputs = [None] * max(len(grids), 1)
    sizes = [_size_of_input(call, item) for item in inputs]
    if not call or len(grids) != len(sizes):
        return [InputRecord(size, None, None, None, *how) for size in sizes]
    patch = layout_of(call.state.family, part, call.kwargs).patch
    _, side = token_of(call.state.family, part, call.kwargs)
    return [
        InputRecord(size, (h * patch, w * patch), (t, h, w), t * h * w // side**2, *how)
        for size, (t, h, w) in zip(sizes, grids, strict=True)
    ]


def _why_not_ours(part: SubProcessor) -> str | None:
    state = state_of(type(part))
    if is_attached(part) if state else any(map(is_ours, _entries(part))):
        return None
    if not state:
        is_part = any(cls.__name__ == "BaseImageProcessor" for cls in type(part).__mro__)
        return _OFF + "call enable()" if is_part else "it is not an image or video processor"
    if type(part) is state.upstream:
        return _OFF + "call enable(), or swap_in on it"
    return _OFF + "call enable(), which also covers subclasses"


def _entries(part: SubProcessor) -> list[Function]:
    return [vars(cls)["preprocess"] for cls in type(part).__mro__ if "preprocess" in vars(cls)]


def _explain_part(part: SubProcessor, inputs: object, kwargs: Keywords) -> list[InputRecord]:
    if reason := _why_not_ours(part):
        raise TypeError(f"cannot explain a call of {type(part).__name__}: {reason}")
    # A user's own `preprocess` might work on the values, which a fused call does not make here.
    entries = [entry for entry in _entries(part) if not is_replaced(entry)] or _entries(part)
    entry: Any = entries[0] if state_of(type(part)) else type(part).__call__
    # Only running upstream's code can tell what an override does.
    result, outcomes = plan_only(lambda: entry(part, inputs, **kwargs))
    if not outcomes and not state_of(type(part)):
        outcomes = [Outcome("upstream", "it has a `__call__` of its own", inputs)]
    return [
        record
        for outcome in outcomes
        for record in (
            _records_of(outcome.job) if outcome.job else _records_of_upstream(part, outcome, result)
        )
    ]


def _readiness(part: SubProcessor, kwargs: Keywords) -> Readiness:
    name = type(part).__name__
    if reason := _why_not_ours(part):
        return Readiness(name, False, "upstream", None, reason)
    if not (state := state_of(type(part))):
        return Readiness(name, True, "steps", None, NOT_FUSED)
    layout = layout_of(state.family, part, kwargs)
    side = _ORDINARY_SIDE if state.family.planar else 2 * layout.block * 3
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
    """Say what a call would do with each image and video, without decoding them.

    Args:
        processor: A full processor, or its image or video processor.
        images: As the call takes them. A video processor takes its videos here.
        videos: As a full processor's call takes them.
        **kwargs: The call's other arguments.

    Returns:
        A list that prints as a table, with a record for each image and then each video. With no
        input, it has a record for each sub-processor, which says which engine is ready.

    Example:
        >>> from PIL import Image
        >>> from hf_fastpatch import FastPatchImageProcessor, explain
        >>> (record,) = explain(FastPatchImageProcessor(), Image.new("RGB", (640, 480)))
        >>> record.resized, record.tokens
        ((476, 644), 391)
    """
    records: Table[Any] = Table(kind=InputRecord)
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
