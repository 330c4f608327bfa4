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
        _ffmpeg(["-i", still, "-vf", zoom, *encoding], path)
    return str(path)


def jpeg(folder: Path, height: int, width: int) -> Path:
    path = folder / f"{height}x{width}.jpg"
    if not path.exists():
        saved(photo(height, width), path)
    return path


def long_movie(folder: Path, encoder: str, seconds: int) -> Path:
    """480p with grain and a keyframe every ten seconds. One pan is encoded, and then repeated."""
    pan, path = folder / f"{encoder}-pan.mp4", folder / f"{encoder}-{seconds}.mp4"
    if not pan.exists():
        motion = "crop=854:480:x=20*t:y='120+120*cos(t/2)',noise=alls=6:allf=t"
        source = ["-loop", "1", "-framerate", "25", "-i", str(jpeg(folder, 720, 1080))]
        encoding = ["-c:v", encoder, "-preset", "fast", "-b:v", "1200k", "-pix_fmt", "yuv420p"]
        _ffmpeg([*source, "-vf", motion, "-t", "10", *encoding], pan)
    if not path.exists():
        _ffmpeg(["-stream_loop", str(seconds // 10 - 1), "-i", str(pan), "-c", "copy"], path)
    return path


def _ffmpeg(arguments: list[str], path: Path) -> None:
    """The file gets its name once it is whole, so that an interrupted run leaves none to reuse."""
    unfinished = path.with_stem("unfinished")
    subprocess.run(["ffmpeg", "-v", "error", "-y", *arguments, str(unfinished)], check=True)
    unfinished.replace(path)
