"""Finds out by dry runs what a class that returns planes of colour does to its images.

A dry run on one image tells how it is resized, padded and cut. A dry run on the batch then gives
the place of each tile, and every other output.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ...plan.pictures import Size
from ...plan.plans import Frame, Layout
from ...sources.arrays import is_array
from ..call import Call, Unsupported
from ..families import LOCAL_VALUES_KEY
from ..options import leaves
from .dry_run import blank, dry_run, plain_args
from .placeholders import Operation, is_placeholder
from .settings import Settings
from .tiles import Tiling, read_trace

_LARGEST_CACHED = 1 << 14  # values in another output, which may be a mask of every pixel


class Place(NamedTuple):
    """The room for one tile in the output."""

    mark: int | None  # 0 if it stays empty, and None if the dry run has no marks
    size: Size  # for patches, their number and their length


class BatchSpec(NamedTuple):
    result: Any  # upstream's, whose values are blanks
    places: dict[str, list[Place]]  # under each key of the pixel values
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


def full_shape(values: Any) -> tuple[int, ...] | None:
    if is_array(values):
        return tuple(side or 3 for side in values.shape)  # a blank may have no channels
    first, *others = {full_shape(item) for item in values} or {None}
    return None if others or not first else (len(values), *first)


def dtype_of(array: Any) -> torch.dtype:
    return getattr(torch, str(array.dtype).removeprefix("torch."))


def _places(values: Any, layout: Layout) -> Iterator[Place]:
    for array in leaves(values):
        size, marks = tuple(array.shape[-2:]), [None] * math.prod(array.shape[:-3])
        if layout.planar and array.shape[-3:-2] not in ((0,), (3,)):
            raise Unsupported("its values are not plain planes")
        if 0 not in array.shape:
            marks = (array[..., 0, 0, 0] if layout.planar else array[..., 0, 0]).flatten().tolist()
        yield from (Place(mark and int(mark), size) for mark in marks)


def _observe(
    call: Call, settings: Settings, nesting: object, sizes: list[Size], args: tuple[object, ...]
) -> tuple[BatchSpec, list[Operation]]:
    blanks, family = _blanks(call, settings, nesting, iter(sizes)), call.state.family
    try:
        result, trace = dry_run(call, settings, blanks, args)
    except (OSError, Unsupported):  # a signal's time-out is an OSError
        raise
    except Exception as error:  # if the call is at fault, upstream says so in its own words
        raise Unsupported(f"its sizes could not be foreseen ({type(error).__name__})") from error
    keys = [key for key in result if key in (family.values_key, LOCAL_VALUES_KEY)]
    arrays = leaves([result[key] for key in keys])
    dtype, *others = set(map(dtype_of, arrays))
    if others or (dtype != torch.uint8 and not family.tiled):
        raise Unsupported("its values are not plain planes")
    places = {key: list(_places(result[key], settings.layout)) for key in keys}
    masks = [value for key, value in result.items() if key not in keys and is_placeholder(value)]
    if any(mask.shape != arrays[0].shape[:-3] + arrays[0].shape[-2:] for mask in masks):
        raise Unsupported("it has a large output that is no mask of its pixels")
    flat = (sum(math.prod(full_shape(array) or ()) for array in arrays),)
    shape = (full_shape(result[keys[0]]) if len(keys) == 1 else None) or flat
    return BatchSpec(result, places, shape, None if dtype == torch.uint8 else dtype), trace


def _find_tiling(call: Call, settings: Settings, size: Size) -> tuple[Tiling, BatchSpec]:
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


def _is_small(batch: BatchSpec) -> bool:
    arrays = [array for array in leaves(list(batch.result.values())) if is_array(array)]
    sizes = (math.prod(array.shape) for array in arrays if not is_placeholder(array))
    return sum(sizes) <= _LARGEST_CACHED


def tiling_of(call: Call, settings: Settings, size: Size) -> tuple[Tiling, BatchSpec | None]:
    """The second result is that of a batch of this one image, unless it is too large to keep."""

    def find() -> tuple[Tiling, BatchSpec | None]:
        tiling, alone = _find_tiling(call, settings, size)
        return tiling, alone if call.state.family.tiled and _is_small(alone) else None

    return settings.derived.get(size, find)


def batch_spec(
    call: Call, settings: Settings, videos: Sequence[Sequence[Frame]], tilings: list[Tiling]
) -> BatchSpec:
    family, sizes = call.state.family, [frame.size for frames in videos for frame in frames]
    nesting = tuple(map(len, videos)) if family.is_video else _nesting(call.inputs)

    def find() -> BatchSpec:
        return _observe(call, settings, nesting, sizes, call.args)[0]

    if family.positional == "annotations" and any(arg is not None for arg in call.args):
        if call.setting("return_segmentation_masks") or call.setting("format") == "coco_panoptic":
            raise Unsupported("the call has masks")
        return find()
    if nesting in ((0,), ((0,),)) and (alone := tiling_of(call, settings, sizes[0])[1]):
        return alone
    # Pictures of many sizes are cropped to one, and then make the same batch.
    deciding = [
        frames[0].size if tiling.has_other_outputs or family.tiled else tiling.all_tiles[0].size
        for frames, tiling in zip(videos, tilings, strict=True)
    ]
    return settings.derived.get((nesting, repr(call.args), *deciding), find, _is_small)
