"""`hf-fastpatch show`: draws the grid of an image's tokens."""

import os
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from ..hub.checkpoints import MediaProcessor
from ..processors.explain import InputRecord, explain
from ..processors.fused.settings import layout_of, token_of
from ..processors.unpatchify import unpatchify
from ..sources.search import with_ending

_GRID_KEYS = ("grid_thw", "grid_hw", "position_ids", "spatial_shapes")
_GAP, _LINE, _PAPER, _INK = 4, (0, 110, 255, 70), (236, 240, 246), (30, 50, 90)


def _draw_tokens(picture: Image.Image, cell: int) -> Image.Image:
    """Outline each token. A token's index is the sum of the numbers in the two margins."""
    columns, rows = picture.width // cell, picture.height // cell
    text_size = min(max(cell // 2 - 2, 10), 24)
    font = ImageFont.load_default(text_size)
    left = int(font.getlength(str(rows * columns))) + 2 * _GAP
    top = text_size + 2 * _GAP
    canvas = Image.new("RGB", (left + picture.width, top + picture.height), _PAPER)
    canvas.paste(picture, (left, top))
    pen = ImageDraw.Draw(canvas, "RGBA")
    for row in range(rows):
        y = top + row * cell
        pen.line((0, y, canvas.width, y), _LINE)
        if row % -(-text_size // cell) == 0:
            pen.text((left - _GAP, y + cell / 2), str(row * columns), _INK, font, "rm")
    every = -(-int(font.getlength(f"+{columns}") + _GAP) // cell)
    for column in range(columns):
        x, numbered = left + column * cell, column % every == 0
        pen.line((x, 0 if numbered else top, x, canvas.height), _LINE)
        if numbered:
            pen.text((x + 3, top / 2), f"+{column}", _INK, font, "lm")
    return canvas


def save_token_grid(
    processor: MediaProcessor, image: Path, output: Path | None, overwrite: bool
) -> tuple[Sequence[InputRecord], Path]:
    """Draw the image as the model sees it. Returns the records of `explain`, and the file's path.

    Without `output`, the file is named after the image, and an earlier one is replaced.
    """
    overwrite = overwrite or output is None
    output = output or with_ending(Path(image.name), ".tokens.png")
    if output.exists() and image.exists() and output.samefile(image):
        raise ValueError(f"{output} is the image itself; choose another output")
    if os.path.lexists(output) and not overwrite:
        raise FileExistsError(f"{output} exists; pass --overwrite to replace it")
    if Image.registered_extensions().get(output.suffix.lower()) not in Image.SAVE:
        raise ValueError(f"{output} does not end in an image format's suffix, such as .png")
    if processor._family.planar:
        raise ValueError(f"{type(processor).__name__} cuts no patches, so there is no grid to draw")
    records = explain(processor, image)
    result = processor(image, return_tensors="pt")
    grid = next(value for key, value in result.items() if key.endswith(_GRID_KEYS))
    (picture,) = unpatchify(result["pixel_values"], grid, processor)
    family = processor._family
    _, patches = token_of(family, processor, {})
    _draw_tokens(picture, layout_of(family, processor, {}).patch * patches).save(output)
    return records, output
