"""`unpatchify`: the pictures that the model sees."""

from typing import Any

import torch
from PIL import Image

from ..plan.plans import Layout
from .families import Family, family_named
from .fused.settings import layout_of

Grid = tuple[int, int, int]


def _family(part: object) -> Family:
    for cls in type(part).__mro__:
        if (family := family_named(cls.__name__)) and not family.planar:
            return family
    raise TypeError(f"hf_fastpatch does not know the patch layout of {type(part).__name__}")


def _grids(given: torch.Tensor) -> list[Grid]:
    if given.ndim == 3:  # each patch's (x, y), and -1 for padding
        return [(1, y + 1, x + 1) for x, y in given.amax(dim=1).tolist()]
    rows = given.reshape(-1, given.shape[-1]).tolist()
    return [(row[0] if len(row) == 3 else 1, row[-2], row[-1]) for row in rows]


def _holds_video(values: torch.Tensor, grids: list[Grid], temporal: int) -> bool:
    if any(t > 1 for t, _, _ in grids):
        return True
    if values.ndim != 2 or values.shape[1] % (3 * temporal):
        return False
    slots = values.reshape(len(values), 3, temporal, -1)
    return not bool((slots == slots[:, :, :1]).all())


def _to_bytes(frames: torch.Tensor, settings: dict[str, Any]) -> torch.Tensor:
    if frames.dtype == torch.uint8:
        return frames
    pixels = frames.float()
    if settings["do_normalize"]:
        pixels = pixels * torch.tensor(settings["image_std"]) + torch.tensor(settings["image_mean"])
    if settings["do_rescale"]:
        pixels = pixels / settings["rescale_factor"]
    return pixels.round().clamp(0, 255).to(torch.uint8)


def _to_frames(rows: torch.Tensor, grid: Grid, layout: Layout) -> torch.Tensor:
    """As (frame, row, column, channel)."""
    (t, h, w), (patch, merge, temporal, channels_last, _) = grid, layout
    if channels_last:
        rows = rows.reshape(len(rows), -1, 3).transpose(1, 2)
    shape = (t, h // merge, w // merge, merge, merge, 3, temporal, patch, patch)
    ordered = rows.reshape(shape).permute(0, 6, 1, 3, 7, 2, 4, 8, 5)
    return ordered.reshape(t * temporal, h * patch, w * patch, 3)


def _split(values: torch.Tensor, grids: list[Grid], layout: Layout) -> list[torch.Tensor]:
    counts = [t * h * w for t, h, w in grids]
    if values.ndim == 3:  # each picture is padded to one number of rows
        if len(values) == len(counts) and values.shape[2] == layout.columns:
            return [rows[:count] for rows, count in zip(values, counts, strict=True)]
    elif values.flatten(1).shape == (sum(counts), layout.columns):
        return list(values.flatten(1).split(counts))
    raise ValueError(
        f"pixel_values has shape {tuple(values.shape)}, but these grids and this processor make "
        f"{sum(counts)} rows of {layout.columns}; pass the same call's grids, and any settings "
        "that it overrode"
    )


def unpatchify(pixel_values: Any, grid_thw: Any, processor: Any, **kwargs: Any) -> list[Any]:
    """Undo the patch layout and the normalisation, to show what the model sees.

    Args:
        pixel_values: The pixel values that the processor returned.
        grid_thw: The call's grids or, if the model has none, its position ids or spatial shapes.
        processor: A full processor, or its image or video processor.
        **kwargs: Any settings that the call overrode.

    Returns:
        A Pillow image for each image, or a list of them for each video.

    Example:
        >>> from PIL import Image
        >>> from hf_fastpatch import FastPatchImageProcessor, unpatchify
        >>> processor = FastPatchImageProcessor()
        >>> result = processor(Image.new("RGB", (640, 480)))
        >>> unpatchify(result["pixel_values"], result["image_grid_thw"], processor)[0].size
        (644, 476)
    """
    if isinstance(pixel_values, list):
        pixel_values = torch.stack([torch.as_tensor(item) for item in pixel_values])
    values, given = torch.as_tensor(pixel_values).detach().cpu(), torch.as_tensor(grid_thw)
    if given.ndim == 4:  # early versions of Gemma stack their videos
        values, given = values.flatten(0, 1), given.flatten(0, 1)
    grids, part = _grids(given), getattr(processor, "image_processor", processor)
    layout = layout_of(_family(part), part, kwargs)
    if hasattr(processor, "video_processor") and _holds_video(values, grids, layout.temporal):
        part = processor.video_processor
        layout = layout_of(_family(part), part, kwargs)

    pictures = []
    for rows, grid in zip(_split(values, grids, layout), grids, strict=True):
        frames = _to_bytes(_to_frames(rows, grid, layout), {**vars(part), **kwargs})
        pictures.append([Image.fromarray(frame) for frame in frames.numpy()])
    if not _family(part).is_video:
        return [frames[0] for frames in pictures]
    # Position ids go frame by frame, and do not say where one video ends.
    return [[frames[0] for frames in pictures]] if given.ndim == 3 else pictures
