"""Upstream's result for one image or video, less the pixel values; and several of them joined."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from ...plan.pictures import Size
from ...plan.plans import Geometry, Layout
from ...sources.arrays import is_array
from ..calls import Part
from ..guards.overrides import Declined, Refused
from .dry_run import DryRun, dry_run
from .settings import Settings


class SizeRefused(Refused):
    """Upstream's own size rule has no answer for this input."""


class Unaligned(SizeRefused):
    """The canvas is not whole tokens. A dry run, which has no values to cut, does not mind that."""


class Outline(NamedTuple):
    geometry: Geometry
    resample: Any  # None if upstream does not resize it
    result: Any  # upstream's, whose values are empty
    shape: tuple[int, ...]  # of the values
    cast: torch.dtype | None  # the type to which the class itself converts the values
    as_array: bool  # how upstream gives the values when it is not asked for tensors
    as_list: bool
    was_too_short: bool  # upstream refuses so few frames, and so the last one was repeated


def _from_dry_run(run: DryRun, key: str, frames: int, layout: Layout, short: bool) -> Outline:
    values = run.result[key]
    if as_list := isinstance(values, list):
        values = values[0][None]
    # The dimension that holds the channels is 0, and those before it count the rows.
    shape = list(values.shape)
    channels_at = shape.index(0)
    shape[channels_at] = layout.columns // math.prod(shape[channels_at + 1 :])
    assert run.canvas
    height, width = run.canvas
    rows, rest = divmod(math.prod(shape[:channels_at]), -(-frames // layout.temporal))
    spare = rows - (height // layout.patch) * (width // layout.patch)
    has_own_rows = channels_at > 1  # only then can a picture be padded to a number of them
    if rest or spare < 0 or (spare and not has_own_rows):
        raise ValueError(f"an output of shape {shape} for a canvas of {height}x{width}")
    dtype = torch.as_tensor(values).dtype
    cast = None if dtype == torch.uint8 else dtype
    geometry, as_array = Geometry(run.resized, run.canvas, spare), isinstance(values, np.ndarray)
    return Outline(geometry, run.resample, run.result, tuple(shape), cast, as_array, as_list, short)


def _ask_upstream(
    processor: Part, settings: Settings, frames: int, size: Size, device: torch.device
) -> Outline:
    def run_with(count: int) -> DryRun:
        shape = (count, 0, *size) if settings.state.family.is_video else (0, *size)
        try:
            run = dry_run(processor, settings.state, settings.arguments, shape, device)
        except (ArithmeticError, ValueError) as error:
            raise SizeRefused(str(error)) from error
        if min(run.resized) < 1:
            raise SizeRefused("it would shrink to nothing")
        return run

    layout, short = settings.layout, False
    try:
        try:
            run = run_with(frames)
        except SizeRefused:
            if not settings.state.family.is_video or frames >= layout.temporal:
                raise
            run, short = run_with(layout.temporal), True
        if run.canvas and any(side % settings.token_pixels for side in run.canvas):
            raise Unaligned("it cannot be cut into whole tokens")
        return _from_dry_run(run, settings.state.family.values_key, frames, layout, short)
    except SizeRefused:
        raise
    except Exception as error:
        raise Declined(f"its sizes could not be foreseen ({error!r})", True) from error


def outline_of(
    processor: Part, settings: Settings, frames: int, size: Size, device: torch.device
) -> Outline:
    if remembered := settings.outlines.get((frames, size, device)):
        return remembered
    outline = _ask_upstream(processor, settings, frames, size, device)
    others = (
        value for key, value in outline.result.items() if key != settings.state.family.values_key
    )
    leaves = chain.from_iterable(value if isinstance(value, list) else [value] for value in others)
    # Outputs that follow the pictures to a GPU are not worth its memory.
    if all(getattr(leaf, "is_cpu", True) for leaf in leaves):
        settings.remember((frames, size, device), outline)
    return outline


def copied(item: Any) -> Any:
    if isinstance(item, list):
        return [copied(inner) for inner in item]
    return (
        item.clone() if isinstance(item, torch.Tensor) else item.copy() if is_array(item) else item
    )


def joined(outlines: Sequence[Outline], key: str) -> Any:
    """One of upstream's other outputs, for the whole batch, in memory of its own."""
    pieces = [outline.result[key] for outline in outlines]
    if isinstance(pieces[0], torch.Tensor):
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0].clone()
    if isinstance(pieces[0], np.ndarray):
        return np.concatenate(pieces)
    return [copied(item) for piece in pieces for item in piece]
