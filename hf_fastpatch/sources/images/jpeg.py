"""Has Pillow decode a JPEG into a pooled buffer, which saves the page faults of a new one."""

from io import BytesIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from ...common.equality import identical
from ...common.probes import probed
from ..kept_memory import SMALLEST_POOLED, kept_array


def _decode(image: Image.Image) -> NDArray[np.uint8]:
    depth = 4 if image.mode == "RGB" else 1
    pixels = kept_array((image.height, image.width, depth))
    # Pillow makes room for a file's pixels only if it has none yet.
    image.im = Image.core.map_buffer(pixels, image.size, "raw", 0, (image.mode, 0, 1))
    image.load()
    planes = pixels.transpose(2, 0, 1)
    return planes[:3] if depth == 4 else np.broadcast_to(planes, (3, *planes.shape[1:]))


@probed()
def _pillow_takes_our_memory() -> bool:
    noise = np.random.default_rng(0).integers(0, 256, (9, 11, 3), np.uint8)
    Image.fromarray(noise).save(file := BytesIO(), "JPEG")
    return identical(_decode(Image.open(file)).transpose(1, 2, 0), np.asarray(Image.open(file)))


def decode_into_kept_memory(image: Image.Image) -> NDArray[np.uint8] | None:
    """Decode an unloaded JPEG as (channel, row, column). None if it must be loaded as usual."""
    is_large = 4 * image.width * image.height >= SMALLEST_POOLED
    # The rows that a truncated file lacks would show an earlier picture.
    is_whole = not ImageFile.LOAD_TRUNCATED_IMAGES
    is_plain = image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L")
    return (
        _decode(image)
        if is_large and is_whole and is_plain and _pillow_takes_our_memory()
        else None
    )
