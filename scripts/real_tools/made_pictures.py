"""Pictures that the tools' scripts make from the photos."""

import io
from pathlib import Path

from PIL import Image, ImageDraw


def encoded(image: Image.Image, kind: str, **options: object) -> bytes:
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def screenshot(photo: Path) -> Image.Image:
    """1080p: lines of text beside a small photograph."""
    image = Image.new("RGB", (1920, 1080), "white")
    image.paste(Image.open(photo).reduce(3), (1400, 60))
    for line in range(40):
        text = f"{photo.stem}.{line} " + "The quick brown fox jumps over the lazy dog. " * 3
        ImageDraw.Draw(image).text((40, 20 + 26 * line), text, "black", font_size=18)
    return image
