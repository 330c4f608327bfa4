"""`unpatchify`: the pictures that the model sees."""

from typing import Any

import torch
from PIL import Image

from .processors.compat import BaseVideoProcessor


def _holds_video(values: torch.Tensor, grids: list[list[int]], temporal: int) -> bool:
    slots = values.reshape(len(values), 3, temporal, -1)
    return any(t > 1 for t, _, _ in grids) or not bool((slots == slots[:, :, :1]).all())


def _to_bytes(values: torch.Tensor, settings: dict[str, Any]) -> torch.Tensor:
    if values.dtype == torch.uint8:
        return values
    pixels = values.float().reshape(len(values), 3, -1)
    if settings["do_normalize"]:
        mean, std = (torch.tensor(settings[k]).reshape(-1, 1) for k in ("image_mean", "image_std"))
        pixels = pixels * std + mean
    if settings["do_rescale"]:
        pixels = pixels / settings["rescale_factor"]
    return pixels.round().clamp(0, 255).to(torch.uint8)


def unpatchify(pixel_values: Any, grid_thw: Any, processor: Any, **kwargs: Any) -> list[Any]:
    """Undo the patch layout and the normalisation.

    Returns a Pillow image for each image, or a list of them for each video. `processor` is a full
    processor or one of its parts; `kwargs` are any settings that the call overrode.
    """
    values = torch.as_tensor(pixel_values).detach().cpu()
    grids = torch.as_tensor(grid_thw).reshape(-1, 3).tolist()
    part = getattr(processor, "image_processor", processor)
    if part is not processor and hasattr(processor, "video_processor"):
        temporal = kwargs.get("temporal_patch_size", part.temporal_patch_size)
        if values.shape[-1] % (3 * temporal) == 0 and _holds_video(values, grids, temporal):
            part = processor.video_processor
    settings = {**vars(part), **kwargs}
    patch, merge, temporal = (
        settings[name] for name in ("patch_size", "merge_size", "temporal_patch_size")
    )
    rows = [t * h * w for t, h, w in grids]
    if values.shape != (expected := (sum(rows), 3 * temporal * patch**2)):
        raise ValueError(
            f"pixel_values has shape {tuple(values.shape)}, but these grids and this processor "
            f"make {expected}; pass the same call's grids, and any settings that it overrode"
        )

    results: list[Any] = []
    for item, (t, h, w) in zip(values.split(rows), grids, strict=True):
        shape = (t, h // merge, w // merge, merge, merge, 3, temporal, patch, patch)
        ordered = _to_bytes(item, settings).reshape(shape).permute(0, 6, 1, 3, 7, 2, 4, 8, 5)
        frames = ordered.reshape(t * temporal, h * patch, w * patch, 3).numpy()
        if isinstance(part, BaseVideoProcessor):
            results.append([Image.fromarray(frame) for frame in frames])
        else:
            results.append(Image.fromarray(frames[0]))
    return results
