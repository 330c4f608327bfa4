"""`run --dtype uint8`: the resized pixels, and two small tables that give the model's values."""

from functools import cache
from typing import Any

import numpy as np
import torch

from ..common.equality import identical
from ..processors.fused.settings import layout_of
from .results import values_key

KEYWORDS = {"do_rescale": False, "do_normalize": False}


def as_mapping(result: Any) -> dict[str, Any]:
    """Idefics returns its values bare."""
    return {"pixel_values": result} if torch.is_tensor(result) else dict(result)


def _values(part: Any, pixels: Any, **kwargs: Any) -> torch.Tensor:
    if part._family.is_video:
        pixels, kwargs = np.stack([pixels] * 4), {**kwargs, "do_sample_frames": False}
    result = part([pixels], return_tensors="pt", input_data_format="channels_last", **kwargs)
    return (result := as_mapping(result))[values_key(result)]


@cache
def tables(part: Any) -> dict[str, torch.Tensor]:
    """`levels[channels, values]` is what the processor would have made of `values`."""
    layout = layout_of(part._family, part, {})
    shape = (300, 500, 3) if layout.planar else (3 * layout.block, 5 * layout.block, 3)
    if layout.planar:
        channels = torch.arange(3).view(3, 1, 1)
    else:
        channels = _values(part, np.full(shape, (0, 1, 2), np.uint8), **KEYWORDS)
    while channels.numel() > layout.columns:
        channels = channels[0]
    mean, std = (tuple(np.ravel(v).tolist()) for v in (part.image_mean, part.image_std))
    ramp = torch.arange(256, dtype=torch.uint8).repeat(3, 1, 1)
    scaling = part.do_rescale, part.rescale_factor, part.do_normalize, mean, std
    levels, channels = part.rescale_and_normalize(ramp, *scaling)[:, 0], channels.int()

    noise = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    stored = _values(part, noise, **KEYWORDS)
    # Some pad with rows of zeros after normalising, and no byte stands for those.
    pads = getattr(part, "pad_size", None) and part.do_pad if layout.planar else stored.ndim == 3
    pads_with_zeros = pads and bool(levels[:, 0].any())
    if (
        stored.dtype != torch.uint8
        or pads_with_zeros
        or not identical(levels[channels, stored.int()], _values(part, noise))
    ):
        raise ValueError(
            f"the values of {type(part).__name__} cannot be had back exactly from uint8; "
            "choose another --dtype"
        )
    return {"levels": levels.contiguous(), "channels": channels}
