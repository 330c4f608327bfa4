"""The conformance check: our whole result must equal upstream's on small probes.

It runs once for each class and kind of call. This is what makes a later transformers safe.
"""

from dataclasses import replace
from enum import Enum
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import torch
from PIL import Image

from ...common.equality import identical
from ...common.probes import probe
from ...common.wrapping import copy_of
from ...plan.pictures import Size
from .. import compat
from ..call import Call, Keywords, SubProcessor, Unsupported
from ..inputs import images, videos
from ..options import INSTANCE_OPTIONS, Options, leaves
from .dry_run import plain_args
from .job import InputKind
from .planning import plan_call
from .settings import Settings, layout_of, resolve_settings, token_of

# These choose frames, or say how inputs are to be read; probes bring their own.
_NOT_PROBED = ("video_metadata", "fps", "num_frames", "input_data_format", "device")
_SMALL_BUDGETS = {"max_soft_tokens": 70, "min_image_tokens": 4, "max_image_tokens": 9}
_SMALL_BUDGETS |= {"max_patches": 48, "max_num_patches": 16}
_IGNORED_IN_KEY = {*_NOT_PROBED, *_SMALL_BUDGETS, *INSTANCE_OPTIONS}
_IGNORED_IN_KEY |= {"min_pixels", "max_pixels", "rescale_factor"}
# Each gives several tiles both ways and leaves a margin, in any family's usual settings.
_TILED_SIZES = [(790, 1310), (1210, 670)]
# Only the probes of planes keep these.
_SIZES = ("size", "crop_size", "pad_size", "max_image_size", "image_grid_pinpoints")


def _small_budgets(processor: SubProcessor, side: int) -> Keywords:
    """Between the probes' sizes, under each of the names that the families have for a budget."""
    fewest, most = 9 * side**2, 18 * side**2
    budgets: Keywords = {"min_pixels": fewest, "max_pixels": most, **_SMALL_BUDGETS}
    size = getattr(processor, "size", None) or {}
    if size.get("longest_edge"):
        budgets["size"] = type(size)(shortest_edge=fewest, longest_edge=most)
    return budgets


def _probe_inputs(call: Call, sizes: list[Size], temporal: int, floats: bool) -> list[Any]:
    """With Pillow images, arrays, and an odd number of frames."""
    is_video, random = call.state.family.is_video, np.random.default_rng(0)
    count = (temporal if temporal % 2 == 0 else 2 * temporal) + 1 if is_video else 1
    small, large = (random.integers(0, 256, (count, *size, 4), np.uint8) for size in sizes)
    arrays = [
        pixels[..., :3].astype(np.float32 if floats else np.uint8) for pixels in (small, large)
    ]
    pillow = list(arrays[0]) if floats else [Image.fromarray(frame) for frame in arrays[0]]
    if is_video:
        return [arrays[0] if floats else pillow, arrays[1]]
    opaque = floats or not call.setting("do_convert_rgb")
    translucent = small[0, :200, :330] if call.state.family.tiled else small[0]
    return [pillow[0], arrays[1][0], *([] if opaque else [Image.fromarray(translucent)])]


def _backwards(metadata: Any, **kwargs: Any) -> Any:
    return np.arange(metadata.total_num_frames)[::-1].copy()


def _for_patches(call: Call) -> tuple[list[Size], Keywords]:
    """The probes' sizes, and a budget by which one is enlarged and the other shrunk."""
    described = call.state.family, call.processor, call.kwargs
    side = layout_of(*described).patch * token_of(*described)[1] * call.state.family.probe_scale
    side *= -(-5 // side)  # so that no side can be taken for the channels
    shapes = [(1.3, 1.6), (6.1, 4.4)] if call.setting("do_resize") else [(1, 2), (3, 2)]
    return [(int(h * side), int(w * side)) for h, w in shapes], _small_budgets(call.processor, side)


def _for_planes(call: Call) -> tuple[list[Size], Keywords]:
    """Without a resize, a probe has to hold the crop."""
    if call.state.family.tiled and call.state.family.positional != "annotations":
        return _TILED_SIZES, {}
    crop = call.setting("crop_size") if not call.setting("do_resize") else None
    side = crop if isinstance(crop, int) else max(crop["height"], crop["width"]) if crop else 0
    sizes, size = [(side + 45, side + 70), (side + 83, side + 52)], call.processor.size or {}
    # A fixed size may be large, and can shrink where nothing else has to fit it.
    is_free = not any(call.setting(name) for name in ("do_center_crop", "do_pad"))
    if is_free and "size" not in call.kwargs and size.get("height"):
        return sizes, {"size": type(size)(height=64, width=48)}
    return sizes, {}


def _with_channel_order(picture: Any, interleaved: bool | None) -> Any:
    """The picture with its channels innermost in memory, or outermost, as in the call's input."""
    if interleaved is None:
        return picture
    pixels = np.moveaxis(np.array(picture), -1, -3)
    pixels = pixels if interleaved else pixels.copy()
    return torch.from_numpy(pixels) if pixels.ndim > 3 else pixels


def _channel_orders(results: list[Any]) -> set[bool]:
    """For each array of pixel values, whether its channels are innermost in memory."""
    strides = [torch.as_tensor(values).stride() for values in leaves(results)]
    return {stride[-3] < stride[-1] for stride in strides}


def _small_call(call: Call, budgets: Keywords) -> Call:
    """The same call on a copy of the processor, with small budgets and none of our options."""
    processor = call.processor
    declared = {*(compat.declared_keywords(processor) or call.kwargs), "return_tensors"}
    kwargs = {k: v for k, v in call.kwargs.items() if k in declared - {*_NOT_PROBED, *budgets}}
    changes = {**budgets, **dict.fromkeys((*_NOT_PROBED, *INSTANCE_OPTIONS))}
    changes = {k: v for k, v in changes.items() if getattr(processor, k, None) is not None}
    changes |= {"sample_frames": _backwards} if call.state.family.is_video else {}
    copy = copy_of(processor, **changes)
    return replace(call, processor=copy, kwargs=kwargs, options=Options(), plans_only=False)


def _compare(call: Call, kind: InputKind) -> set[bool] | str:
    """The `_channel_orders` of upstream's results. Empty if our result differs from upstream's.

    A string says why there was nothing to compare.
    """
    family = call.state.family
    temporal = layout_of(family, call.processor, call.kwargs).temporal
    sizes, budgets = (_for_planes if family.planar else _for_patches)(call)
    call = _small_call(call, budgets)

    def by_upstream(inputs: list[Any]) -> Any:
        call.args = plain_args(call, len(inputs))
        return call.original(call.processor, inputs, *call.args, **call.kwargs)

    try:
        theirs = by_upstream(inputs := _probe_inputs(call, sizes, temporal, kind.floats))
    except (RuntimeError, ValueError):  # it stacks its pictures, and does not pad them
        theirs = by_upstream(inputs := _probe_inputs(call, sizes[:1] * 2, temporal, kind.floats))
    call.inputs = (videos if family.is_video else images).open_inputs(call, inputs)
    try:
        job = plan_call(call, resolve_settings(call))
    except Unsupported as error:
        if not family.tiled:
            raise
        return error.reason  # with these settings only some sizes fit, which is no fault
    if not identical(job.run(), theirs):
        return set()
    if not family.planar:
        return {False}
    results = [theirs]
    if kind.interleaved is not None:  # stacking and padding can each change the strides
        first, second = (_with_channel_order(item, kind.interleaved) for item in inputs[:2])
        results = [by_upstream(batch) for batch in ([first], [first, first], [first, second])]
    return _channel_orders([result[family.values_key] for result in results])


def _kind_of_call(call: Call) -> tuple[Any, ...]:
    """Any number or switch may change the way through upstream's code, and so makes a new kind."""
    return (
        call.state,
        call.state.family.planar and repr([call.setting(name) for name in _SIZES]),
        *[
            (name, type(value), value)
            for name, value in (*vars(call.processor).items(), *call.kwargs.items())
            if name not in _IGNORED_IN_KEY
            and (value is None or isinstance(value, (Number, str, Enum)))
        ],
    )


def check_conformance(call: Call, kind: InputKind, settings: Settings | None = None) -> bool:
    """Raises `Unsupported` if the check fails. Returns whether channels are interleaved."""

    def check() -> set[bool] | str | None:
        return probe((_kind_of_call(call), kind), partial(_compare, call, kind))

    if not (orders := settings.derived.get(kind, check) if settings else check()):
        reason = "our result for a small probe differs from that of this transformers"
        raise Unsupported(reason, should_warn=True)
    if isinstance(orders, str):
        raise Unsupported(orders)
    if len(orders) > 1:
        raise Unsupported("upstream's strides depend on the images' sizes")
    return True in orders
