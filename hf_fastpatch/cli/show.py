"""`hf-fastpatch show`."""

import argparse
import os
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from ..processors.explain import explain
from ..processors.fused.settings import layout_of, token_of
from ..processors.unpatchify import unpatchify
from ..sources.search import with_ending
from .common import checkpoint_from, say

_GRID_KEYS = ("grid_thw", "grid_hw", "position_ids", "spatial_shapes")
_GAP, _LINE, _PAPER, _INK = 4, (0, 110, 255, 70), (236, 240, 246), (30, 50, 90)


def draw_tokens(picture: Image.Image, cell: int) -> Image.Image:
    """Each token's square. Its number is the sum of those in the two margins."""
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


def main(args: argparse.Namespace) -> int:
    output = args.output or with_ending(Path(args.image.name), ".tokens.png")
    if output.exists() and args.image.exists() and output.samefile(args.image):
        raise ValueError(f"{output} is the image itself; choose another output")
    if args.output and os.path.lexists(output) and not args.overwrite:
        raise FileExistsError(f"{output} exists; pass --overwrite to replace it")
    if Image.registered_extensions().get(output.suffix.lower()) not in Image.SAVE:
        raise ValueError(f"{output} does not end in an image format's suffix, such as .png")
    processor = checkpoint_from(args).image
    if processor._family.planar:
        raise ValueError(f"{type(processor).__name__} cuts no patches, so there is no grid to draw")
    records = explain(processor, args.image)
    result = processor(args.image, return_tensors="pt")
    grid = next(value for key, value in result.items() if key.endswith(_GRID_KEYS))
    (picture,) = unpatchify(result["pixel_values"], grid, processor)
    family = processor._family
    _, patches = token_of(family, processor, {})
    draw_tokens(picture, layout_of(family, processor, {}).patch * patches).save(output)
    say(*repr(records).splitlines())
    say(f"{records[0].tokens} tokens; their grid and order are drawn in {output}")
    return 0
