"""`hf-fastpatch show`."""

import argparse
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from ..processors.explaining import explain
from ..processors.unpatching import unpatchify
from .common import Processors

_SMALLEST_CELL = 28


def draw_tokens(picture: Image.Image, block: int) -> Image.Image:
    """Each token's square, numbered in the order in which the model receives it."""
    zoom = -(-_SMALLEST_CELL // block)
    cell, columns, rows = block * zoom, picture.width // block, picture.height // block
    canvas = picture.resize((columns * cell, rows * cell), Image.Resampling.NEAREST)
    pen, font = ImageDraw.Draw(canvas, "RGBA"), ImageFont.load_default(9)
    for token in range(rows * columns):
        top, left = (cell * index for index in divmod(token, columns))
        pen.rectangle((left, top, left + cell, top + cell), outline=(255, 210, 0, 130))
        pen.rectangle((left, top, left + 3 + font.getlength(str(token)), top + 10), (0, 0, 0, 150))
        pen.text((left + 2, top), str(token), "white", font)
    return canvas


def main(args: argparse.Namespace) -> int:
    output = args.output or Path(f"{args.image.name}.tokens.png")
    if output.exists() and output.samefile(args.image):
        raise ValueError(f"{output} is the image itself; choose another output")
    processor = Processors(args).get()
    records = explain(processor, args.image)
    result = processor(args.image)
    (picture,) = unpatchify(result["pixel_values"], result["image_grid_thw"], processor)
    draw_tokens(picture, processor.patch_size * processor.merge_size).save(output)
    print(f"{records}\n{records[0].tokens} tokens; their grid and order are drawn in {output}")
    return 0
