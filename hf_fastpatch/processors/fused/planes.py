"""The job of a class that returns whole pictures, or tiles of them, as planes of colour."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ...common.threads import parallel_map
from ...engines.choice import choose
from ...plan.pictures import Size, Stored
from ...plan.plans import CPU, PLANES, Clip, Frame, Geometry, Layout, Plan
from ...sources.arrays import is_array
from ..call import Call, Unsupported
from ..options import leaves
from .assembling import assemble_planes
from .job import InputKind, Job, check_frames, check_sizes, check_total, device_of
from .observing import BatchSpec, Place, batch_spec, tiling_of
from .reference import ProcessorOps, check_filter, ops_for, result_dtype, with_filter_and_scale
from .settings import Settings
from .tiles import TileMaker, Tiling


def _is_interleaved(source: Any, is_video: bool) -> bool:
    """Whether the array that upstream makes of an input has its channels innermost."""
    if not is_video:
        if not is_array(source):
            return True
        strides = source.strides if isinstance(source, np.ndarray) else source.stride()
        return strides[0 if source.shape[0] in (1, 3, 4) else 2] == min(map(abs, strides))
    whole = getattr(source, "whole", None)
    return isinstance(whole, torch.Tensor) and whole.shape[1] == 3 and whole.stride(1) == 1


def _input_order(call: Call, settings: Settings, batch: BatchSpec, tiling: Tiling) -> bool | None:
    """None where upstream's output is contiguous, whatever the input's strides."""
    is_video, values = (
        call.state.family.is_video,
        batch.result[call.state.family.values_key],
    )
    if not is_video and (settings.ops.library == "torch" or is_array(values)):
        return None
    if not is_video and tiling.resample is not None:  # it has been through a Pillow image
        return True
    inputs = call.inputs if is_video else leaves(call.inputs)
    first, *others = {_is_interleaved(source, is_video) for source in inputs}
    if others:
        raise Unsupported("the batch mixes orders of axes in memory, which upstream's output keeps")
    return first or None if is_video else first


def _times(frame: Frame, factor: float) -> Frame:
    def load() -> Stored:
        picture = frame.load()
        return replace(picture if isinstance(picture, Stored) else Stored(picture), factor=factor)

    return replace(frame, dtype=torch.float32, load=load)


def _clips_of(
    frames: Sequence[Frame], tiling: Tiling, maker: TileMaker | None, key: str
) -> Iterator[Clip]:
    """One input's tiles under a key. Their canvases are their own sizes, until they are placed."""
    for tile in tiling.tiles.get(key, ()):
        if maker:
            yield Clip([maker.frame_of(tile)], Geometry(tile.size, tile.size))
        else:
            yield Clip(frames, Geometry(tile.version.resized, tile.size, window=tile.window))


def _placed(clips: list[Clip], places: list[Place], layout: Layout) -> list[Size]:
    """Fits the clips to their places, and returns the size of what each place holds."""
    waiting = [clip for clip in reversed(clips) for _ in clip.frames]
    held, last = list[Size](), None
    if len(waiting) != sum(place.mark != 0 for place in places):
        raise Unsupported("it treats an image in a batch differently from one alone")
    for mark, room in places:
        rows = room[0] * room[1] if layout.planar else room[0]
        if mark == 0:
            if last is None:
                raise Unsupported("the batch begins with a sample that has no image")
            last.geometry = last.geometry._replace(spare_rows=last.geometry.spare_rows + rows)
            held.append((0, 0))
            continue
        last = waiting.pop()
        height, width = map(len, last.geometry.kept)
        if not layout.planar:
            last.geometry = last.geometry._replace(spare_rows=rows - last.rows(layout))
        elif height > room[0] or width > room[1]:
            raise Unsupported("it does more than pad a batch")
        else:
            last.geometry = last.geometry._replace(canvas=room)
        held.append((height, width))
    return held


def _resizing_ops(ops: ProcessorOps, tilings: list[Tiling], floats: bool) -> ProcessorOps:
    """The call's arithmetic, with the filter that the class was seen to use."""
    filters = {tiling.resample for tiling in tilings} - {None}
    if len(filters) > 1:
        raise Unsupported("it resizes with two filters")
    rescales_first = tilings[0].rescales_first
    if floats and (rescales_first or "rescale_and_normalize" in vars(ops.state.upstream)):
        raise Unsupported("it rescales floats in a way of its own")
    if rescales_first and torch.get_default_dtype() != torch.float32:
        raise Unsupported("it resizes in torch's default dtype, which is not float32")
    if filters and (resample := filters.pop()) is not ops.resample:
        return with_filter_and_scale(ops, resample, ops.scale)
    return ops


def _maker_for(frames: Sequence[Frame], tiling: Tiling, ops: ProcessorOps) -> TileMaker | None:
    """None if one pass of the kernel makes the output from the input."""
    if tiling.is_direct:
        return None
    if (len(frames), frames[0].dtype, frames[0].device) != (1, torch.uint8, CPU):
        raise Unsupported("only uint8 images on the CPU are cut into tiles or resized twice")
    return TileMaker(frames[0], tiling.versions, ops)


def _make_tiles_first(job: Job, makers: list[TileMaker], ops: ProcessorOps) -> None:
    check_filter(ops)
    # The engine is chosen here, because a helper thread must not wait for a self-check: this
    # thread may be within a probe, and hold the lock that the self-check needs.
    resizes = [clip for maker in makers for clip in maker.resizes()]
    choice = choose(Plan(resizes, PLANES, ops, torch.uint8, CPU))
    make = partial(TileMaker.make, choice=choice)
    job.prepare = partial(parallel_map, make, makers, torch.get_num_threads())
    job.choice = job.choice if choice.name == "native" else choice


def plan_planes(call: Call, settings: Settings, videos: Sequence[Sequence[Frame]]) -> Job:
    first, options, layout = videos[0][0], call.options, settings.layout
    device, floats = device_of(settings, first), first.dtype != torch.uint8
    if device != CPU and (call.state.family.tiled or not options.cpu_exact):
        raise Unsupported("on a GPU, only patches are fused")
    check_frames(call, videos, settings)
    for frames in videos:
        check_sizes(frames)
    tilings = [tiling_of(call, settings, frames[0].size)[0] for frames in videos]
    batch, tiling = batch_spec(call, settings, videos, tilings), tilings[0]
    if options.out is not None and len(batch.places) > 1:
        raise Unsupported("`out` can take only one of its two tensors")

    ops = _resizing_ops(settings.ops, tilings, floats)
    if tiling.rescales_first and (factor := ops.scale):
        videos = [[_times(frame, factor) for frame in frames] for frames in videos]
        ops = with_filter_and_scale(ops, ops.resample, None)
    resizing = ops_for(call.state, ops.resample)  # it does not normalise
    makers, inputs = list[TileMaker | None](), list[Clip]()
    for frames, own in zip(videos, tilings, strict=True):
        makers.append(_maker_for(frames, own, resizing))
        largest = max(own.versions, key=lambda version: math.prod(version.canvas))
        inputs.append(Clip(frames, Geometry(largest.resized, largest.canvas)))
    clips, sizes = list[Clip](), list[Size]()
    for key, places in batch.places.items():
        each = zip(videos, tilings, makers, strict=True)
        tiles = [clip for described in each for clip in _clips_of(*described, key)]
        sizes += _placed(tiles, places, layout)
        clips += tiles
    check_total(call, clips, layout)

    dtype = options.output_dtype or batch.cast or result_dtype(ops, videos[0][0].dtype)
    plan = Plan(clips, layout, ops, dtype, device, True)
    kind = InputKind(floats, _input_order(call, settings, batch, tiling))
    assemble = partial(assemble_planes, batch, sizes, not call.plans_only)
    job = Job(plan, settings, choose(plan), batch.shape, assemble, kind, inputs=inputs)
    if any(makers):
        _make_tiles_first(job, list(filter(None, makers)), resizing)
    return job
