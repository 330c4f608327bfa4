"""The job of a class that returns whole pictures, or tiles of them, as planes of colour.

A dry run on one image tells how it is resized, padded and cut. A dry run on the batch then gives
the place of each tile, and every other output.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ...common.threads import parallel_map
from ...engines.choice import choose
from ...engines.outputs import allocate
from ...plan.pictures import Size, Stored
from ...plan.plans import CPU, PLANES, Clip, Frame, Geometry, Layout, Plan
from ...sources.arrays import is_array
from ...sources.views import tensor_view
from ..call import Call, Unsupported
from ..families import LOCAL_VALUES_KEY
from ..options import as_returned, leaves, with_own_storage
from .dry_run import blank, dry_run, plain_args
from .job import InputKind, Job, check_frames, check_sizes, check_total, copied, device_of
from .placeholders import Operation, is_placeholder
from .reference import check_filter, ops_for, result_dtype, with_filter_and_scale
from .settings import Settings
from .tiles import TileMaker, Tiling, read_trace

_LARGEST_CACHED = 1 << 14  # values in another output, which may be a mask of every pixel


class _Place(NamedTuple):
    """The room for one tile in the output."""

    mark: int | None  # 0 if it stays empty, and None if the dry run has no marks
    size: Size  # for patches, their number and their length


class _BatchSpec(NamedTuple):
    result: Any  # upstream's, whose values are blanks
    places: dict[str, list[_Place]]  # under each key of the pixel values
    shape: tuple[int, ...]  # of the values when they are one tensor, and flat if they are not
    cast: torch.dtype | None  # the type to which the class itself converts the values


def _nesting(inputs: Any) -> object:
    """Tuples for lists, with a count for an array of several pictures and 0 for one picture."""
    if isinstance(inputs, list):
        return tuple(map(_nesting, inputs))
    return len(inputs) if is_array(inputs) and inputs.ndim == 4 else 0


def _blanks(call: Call, settings: Settings, nesting: Any, sizes: Iterator[Size]) -> Any:
    if isinstance(nesting, tuple):
        return [_blanks(call, settings, inner, sizes) for inner in nesting]
    if not nesting:
        return blank(call, settings, next(sizes))
    size, *_ = [next(sizes) for _ in range(nesting)]
    return blank(call, settings, size, nesting)


def _full_shape(values: Any) -> tuple[int, ...] | None:
    if is_array(values):
        return tuple(side or 3 for side in values.shape)  # a blank may have no channels
    first, *others = {_full_shape(item) for item in values} or {None}
    return None if others or not first else (len(values), *first)


def _dtype_of(array: Any) -> torch.dtype:
    return getattr(torch, str(array.dtype).removeprefix("torch."))


def _places(values: Any, layout: Layout) -> Iterator[_Place]:
    for array in leaves(values):
        size, marks = tuple(array.shape[-2:]), [None] * math.prod(array.shape[:-3])
        if layout.planar and array.shape[-3:-2] not in ((0,), (3,)):
            raise Unsupported("its values are not plain planes")
        if 0 not in array.shape:
            marks = (array[..., 0, 0, 0] if layout.planar else array[..., 0, 0]).flatten().tolist()
        yield from (_Place(mark and int(mark), size) for mark in marks)


def _observe(
    call: Call, settings: Settings, nesting: object, sizes: list[Size], args: tuple[object, ...]
) -> tuple[_BatchSpec, list[Operation]]:
    blanks, family = _blanks(call, settings, nesting, iter(sizes)), call.state.family
    try:
        result, trace = dry_run(call, settings, blanks, args)
    except (OSError, Unsupported):  # a signal's time-out is an OSError
        raise
    except Exception as error:  # if the call is at fault, upstream says so in its own words
        raise Unsupported(f"its sizes could not be foreseen ({type(error).__name__})") from error
    keys = [key for key in result if key in (family.values_key, LOCAL_VALUES_KEY)]
    arrays = leaves([result[key] for key in keys])
    dtype, *others = set(map(_dtype_of, arrays))
    if others or (dtype != torch.uint8 and not family.tiled):
        raise Unsupported("its values are not plain planes")
    places = {key: list(_places(result[key], settings.layout)) for key in keys}
    masks = [value for key, value in result.items() if key not in keys and is_placeholder(value)]
    if any(mask.shape != arrays[0].shape[:-3] + arrays[0].shape[-2:] for mask in masks):
        raise Unsupported("it has a large output that is no mask of its pixels")
    flat = (sum(math.prod(_full_shape(array) or ()) for array in arrays),)
    shape = (_full_shape(result[keys[0]]) if len(keys) == 1 else None) or flat
    return _BatchSpec(result, places, shape, None if dtype == torch.uint8 else dtype), trace


def _find_tiling(call: Call, settings: Settings, size: Size) -> tuple[Tiling, _BatchSpec]:
    nesting = (int(call.state.family.is_video),)
    alone, trace = _observe(call, settings, nesting, [size], plain_args(call, 1))
    is_planar = settings.layout.planar
    filled = {
        key: [(mark, size if is_planar else None) for mark, size in places if mark != 0]
        for key, places in alone.places.items()
    }
    tiling = read_trace(trace, size, filled, settings.ops.library)
    tiling.has_other_outputs = len(alone.result) > 1
    return tiling, alone


def _is_small(batch: _BatchSpec) -> bool:
    arrays = [array for array in leaves(list(batch.result.values())) if is_array(array)]
    sizes = (math.prod(array.shape) for array in arrays if not is_placeholder(array))
    return sum(sizes) <= _LARGEST_CACHED


def _tiling_of(call: Call, settings: Settings, size: Size) -> tuple[Tiling, _BatchSpec | None]:
    """The second result is that of a batch of this one image, unless it is too large to keep."""

    def find() -> tuple[Tiling, _BatchSpec | None]:
        tiling, alone = _find_tiling(call, settings, size)
        return tiling, alone if call.state.family.tiled and _is_small(alone) else None

    return settings.derived.get(size, find)


def _batch_spec(
    call: Call, settings: Settings, videos: Sequence[Sequence[Frame]], tilings: list[Tiling]
) -> _BatchSpec:
    family, sizes = call.state.family, [frame.size for frames in videos for frame in frames]
    nesting = tuple(map(len, videos)) if family.is_video else _nesting(call.inputs)

    def find() -> _BatchSpec:
        return _observe(call, settings, nesting, sizes, call.args)[0]

    if family.positional == "annotations" and any(arg is not None for arg in call.args):
        if call.setting("return_segmentation_masks") or call.setting("format") == "coco_panoptic":
            raise Unsupported("the call has masks")
        return find()
    if nesting in ((0,), ((0,),)) and (alone := _tiling_of(call, settings, sizes[0])[1]):
        return alone
    # Pictures of many sizes are cropped to one, and then make the same batch.
    deciding = [
        frames[0].size if tiling.has_other_outputs or family.tiled else tiling.all_tiles[0].size
        for frames, tiling in zip(videos, tilings, strict=True)
    ]
    return settings.derived.get((nesting, repr(call.args), *deciding), find, _is_small)


def _interleaved(planes: torch.Tensor) -> torch.Tensor:
    """The same values in the same memory, rearranged so that the channels are innermost."""
    *leading, _, height, width = planes.shape
    for frame in tensor_view(planes).reshape(-1, 3, height * width):
        pixels = frame.reshape(-1, 3)
        for channel, values in enumerate(frame.copy()):
            pixels[:, channel] = values
    return planes.view(*leading, height, width, 3).movedim(-1, -3).detach()


def _filled(blanks: Any, pieces: Iterator[torch.Tensor]) -> Any:
    if is_array(blanks):
        return as_returned(next(pieces), isinstance(blanks, np.ndarray))
    return type(blanks)(_filled(blank, pieces) for blank in blanks)


def _mask(blank: Any, sizes: Sequence[Size], has_values: bool) -> Any:
    """An output that upstream has filled in for every pixel: 1 in a tile, and 0 in its padding."""
    shape, dtype = tuple(blank.shape), _dtype_of(blank)
    mask = torch.zeros((), dtype=dtype, device=CPU).expand(shape)
    if has_values:
        mask = allocate((len(sizes), shape[-2] * shape[-1]), dtype, CPU).view(shape).detach()
        planes = mask.view(-1, *shape[-2:]).numpy()
        for plane, (height, width) in zip(planes, sizes, strict=True):
            plane[:height, :width], plane[:height, width:], plane[height:] = 1, 0, 0
    return as_returned(mask, isinstance(blank, np.ndarray))


def _assemble(
    batch: _BatchSpec, sizes: Sequence[Size], has_values: bool, values: Any, interleaves: bool
) -> Any:
    blanks, pieces = [batch.result[key] for key in batch.places], [values]
    if len(blanks) > 1 or not is_array(blanks[0]):
        shapes: list[Any] = list(map(_full_shape, leaves(blanks)))
        flat = values.view(-1).split(list(map(math.prod, shapes)))
        pieces = [
            with_own_storage(piece.view(shape)) for piece, shape in zip(flat, shapes, strict=True)
        ]
    filled = _filled(blanks, map(_interleaved, pieces) if interleaves else iter(pieces))
    data = dict(batch.result.data)
    for name, other in data.items():
        if name not in batch.places:
            data[name] = _mask(other, sizes, has_values) if is_placeholder(other) else copied(other)
    return type(batch.result)(data | dict(zip(batch.places, filled, strict=True)))


def _is_interleaved(source: Any, is_video: bool) -> bool:
    """Whether the array that upstream makes of an input has its channels innermost."""
    if not is_video:
        if not is_array(source):
            return True
        strides = source.strides if isinstance(source, np.ndarray) else source.stride()
        return strides[0 if source.shape[0] in (1, 3, 4) else 2] == min(map(abs, strides))
    whole = getattr(source, "whole", None)
    return isinstance(whole, torch.Tensor) and whole.shape[1] == 3 and whole.stride(1) == 1


def _input_order(call: Call, settings: Settings, batch: _BatchSpec, tiling: Tiling) -> bool | None:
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


def _placed(clips: list[Clip], places: list[_Place], layout: Layout) -> list[Size]:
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


def plan_planes(call: Call, settings: Settings, videos: Sequence[Sequence[Frame]]) -> Job:
    first, ops, options, layout = videos[0][0], settings.ops, call.options, settings.layout
    device, floats = device_of(settings, first), first.dtype != torch.uint8
    if device != CPU and (call.state.family.tiled or not options.cpu_exact):
        raise Unsupported("on a GPU, only patches are fused")
    check_frames(call, videos, settings)
    for frames in videos:
        check_sizes(frames)
    tilings = [_tiling_of(call, settings, frames[0].size)[0] for frames in videos]
    batch, tiling = _batch_spec(call, settings, videos, tilings), tilings[0]

    filters = {tiling.resample for tiling in tilings} - {None}
    if len(filters) > 1:
        raise Unsupported("it resizes with two filters")
    if filters and (resample := filters.pop()) is not ops.resample:
        ops = with_filter_and_scale(ops, resample, ops.scale)
    if floats and (tiling.rescales_first or "rescale_and_normalize" in vars(ops.state.upstream)):
        raise Unsupported("it rescales floats in a way of its own")
    if tiling.rescales_first and torch.get_default_dtype() != torch.float32:
        raise Unsupported("it resizes in torch's default dtype, which is not float32")
    if tiling.rescales_first and (factor := ops.scale):
        videos = [[_times(frame, factor) for frame in frames] for frames in videos]
        ops = with_filter_and_scale(ops, ops.resample, None)
    if options.out is not None and len(batch.places) > 1:
        raise Unsupported("`out` can take only one of its two tensors")

    resizing = ops_for(call.state, ops.resample)  # it does not normalise
    makers, inputs = list[TileMaker | None](), list[Clip]()
    for frames, own in zip(videos, tilings, strict=True):
        is_plain = (len(frames), frames[0].dtype, frames[0].device) == (1, torch.uint8, CPU)
        if not (own.is_direct or is_plain):
            raise Unsupported("only uint8 images on the CPU are cut into tiles or resized twice")
        makers.append(None if own.is_direct else TileMaker(frames[0], own.versions, resizing))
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
    assemble = partial(_assemble, batch, sizes, not call.plans_only)
    job = Job(plan, settings, choose(plan), batch.shape, assemble, kind, inputs=inputs)
    if needed := [maker for maker in makers if maker]:
        check_filter(ops)
        # The engine is chosen here, because a helper thread must not wait for a self-check: this
        # thread may be within a probe, and hold the lock that the self-check needs.
        resizes = [clip for maker in needed for clip in maker.resizes()]
        choice = choose(Plan(resizes, PLANES, resizing, torch.uint8, CPU))
        make = partial(TileMaker.make, choice=choice)
        job.prepare = partial(parallel_map, make, needed, torch.get_num_threads())
        job.choice = job.choice if choice.name == "native" else choice
    return job
