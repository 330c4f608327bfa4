"""Files like those that users hold, made here because decoding time depends on the content."""

import subprocess
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def photo(height: int, width: int, seed: int = 0) -> Image.Image:
    """Smooth shapes with grain. As a JPEG it has about two bits a pixel, as photos do."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 256, (height // 24, width // 24, 3), np.uint8))
    grain = Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))
    return Image.blend(coarse.resize((width, height), Image.Resampling.BICUBIC), grain, 0.04)


def page(height: int, width: int, font_size: int) -> Image.Image:
    random, font = np.random.default_rng(0), ImageFont.load_default(font_size)
    image = Image.new("RGB", (width, height), "white")
    pen, letters = ImageDraw.Draw(image), list("etaoinshrdlucmfw   ")
    for top in range(4 * font_size, height - 4 * font_size, 2 * font_size):
        line = "".join(random.choice(letters, 2 * width // font_size - 24))
        pen.text((4 * font_size, top), line, "black", font)
    return image


def screenshot() -> Image.Image:
    image = page(1080, 1920, 16)
    image.paste((32, 48, 80), (0, 0, 1920, 48))
    image.paste(photo(360, 640), (1200, 120))
    return image


def saved(image: Image.Image, path: Path, orientation: int | None = None) -> str:
    exif = Image.Exif()
    if orientation:
        exif[0x0112] = orientation
    image.save(path, quality=90, exif=exif)
    return str(path)


def movie(folder: Path) -> str:
    """Ten seconds of 720p H.264: a slow zoom into a photo."""
    path = folder / "movie.mp4"
    if not path.exists():
        still = saved(photo(1080, 1920), folder / "still.jpg")
        zoom = "zoompan=z='1+on/1000':d=300:s=1280x720:fps=30"
        encoding = ["-t", "10", "-c:v", "libx264", "-preset", "fast", "-pix_fmt", "yuv420p"]
        command = ["ffmpeg", "-v", "error", "-i", still, "-vf", zoom, *encoding, str(path)]
        subprocess.run(command, check=True)
    return str(path)
