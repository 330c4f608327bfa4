"""Once per class and kind of call, our whole result must equal upstream's on small probes."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from ...engines.threads import checking
from ...engines.values import same_bytes
from ...sources.arrays import is_array
from .. import compat
from ..fusing.settings import BUDGETS, NOT_PROBED, Settings
from ..options import INSTANCE_OPTIONS, Options
from .overrides import Declined

_REMEMBERED_KINDS = 1024


def same_result(ours: Any, theirs: Any) -> bool:
    """Equal in types, in the order of keys, and in every byte."""
    if type(ours) is not type(theirs):
        return False
    if is_array(ours):
        return same_bytes(torch.as_tensor(ours), torch.as_tensor(theirs))
    if hasattr(ours, "keys"):
        return list(ours) == list(theirs) and all(same_result(ours[k], theirs[k]) for k in ours)
    if isinstance(ours, (list, tuple)):
        return len(ours) == len(theirs) and all(map(same_result, ours, theirs))
    return bool(ours == theirs)


def _small_budgets(processor: Any, side: int) -> dict[str, Any]:
    """Between the probes' sizes, under each of the names that the families have for a budget."""
    fewest, most = 9 * side**2, 18 * side**2
    budgets: dict[str, Any] = dict(zip(BUDGETS, (fewest, most, 70, 4, 9, 48, 16), strict=True))
    size = getattr(processor, "size", None) or {}
    if size.get("longest_edge"):
        budgets["size"] = type(size)(shortest_edge=fewest, longest_edge=most)
    return budgets


def _probes(settings: Settings, side: int, floats: bool) -> list[Any]:
    """Ragged, to be resized up and down, with Pillow images and an odd number of frames."""
    shapes = [(1.3, 1.6), (6.1, 4.4)] if settings.resizes else [(1, 2), (3, 2)]
    temporal, random = settings.layout.temporal, np.random.default_rng(0)
    count = (temporal if temporal % 2 == 0 else 2 * temporal) + 1 if settings.family.is_video else 1
    small, large = (
        random.integers(0, 256, (count, int(h * side), int(w * side), 4), np.uint8)
        for h, w in shapes
    )
    arrays = [
        pixels[..., :3].astype(np.float32 if floats else np.uint8) for pixels in (small, large)
    ]
    pillow = list(arrays[0]) if floats else [Image.fromarray(frame) for frame in arrays[0]]
    if settings.family.is_video:
        return [arrays[0] if floats else pillow, arrays[1]]
    transparent = [] if floats or not settings.convert_rgb else [Image.fromarray(small[0])]
    return [pillow[0], arrays[1][0], *transparent]


def _backwards(metadata: Any, **kwargs: Any) -> Any:
    return np.arange(metadata.total_num_frames)[::-1].copy()


def _failure(
    processor: Any, settings: Settings, kwargs: dict[str, Any], floats: bool
) -> str | None:
    side = settings.layout.patch * settings.token[1] * settings.family.probe_scale
    side *= -(-5 // side)  # so that no side can be taken for the channels
    budgets = _small_budgets(processor, side)
    declared = compat.declared_keywords(processor) or kwargs
    kwargs = {k: v for k, v in kwargs.items() if k in declared and k not in (*NOT_PROBED, *budgets)}
    probe = compat.bare(type(processor), **vars(processor))
    for name, value in {**budgets, **dict.fromkeys((*NOT_PROBED, *INSTANCE_OPTIONS))}.items():
        if getattr(probe, name, None) is not None:
            vars(probe)[name] = value
    vars(probe)["sample_frames"] = _backwards
    if settings.return_tensors is not None:
        kwargs["return_tensors"] = settings.return_tensors
    try:
        inputs = _probes(settings, side, floats)
        theirs = settings.state.upstream.preprocess(probe, inputs, **kwargs)
        ours = probe._job(settings.state, probe._gather(inputs, kwargs), Options(), kwargs).result()
    except Exception as error:
        return f"the conformance check stopped with {error!r}"
    if same_result(ours, theirs):
        return None
    return "our result for a small probe differs from that of this version of transformers"


def check(processor: Any, settings: Settings, kwargs: dict[str, Any], floats: bool) -> None:
    kind, verdicts = (settings.kind, floats), settings.state.verdicts
    if (reason := verdicts.get(kind)) is None:
        if len(verdicts) >= _REMEMBERED_KINDS:
            verdicts.clear()
        with checking():
            reason = verdicts[kind] = _failure(processor, settings, kwargs, floats) or ""
    if reason:
        raise Declined(reason, surprising=True)
