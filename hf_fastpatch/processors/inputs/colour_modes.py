"""Messages for images that are not RGB, in a call that does not convert them."""

from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

from ...report.once import say_once
from ..guards.overrides import Refused
from ..options import leaves


def _other_mode(image: object) -> str | None:
    if isinstance(image, Image.Image):
        return None if image.mode == "RGB" else image.mode
    shape = getattr(image, "shape", ())
    return "RGBA" if len(shape) == 3 and 3 not in shape[::2] and 4 in shape[::2] else None


@contextmanager
def naming_colour_modes(images: object, converts: bool | None, processor: object) -> Iterator[None]:
    """For a call of upstream's code, which does not say that `do_convert_rgb` is the cause."""
    converts = getattr(processor, "do_convert_rgb", None) if converts is None else converts
    modes = [] if converts else list(map(_other_mode, leaves(images)))
    if "P" in modes:
        say_once(
            f"image {modes.index('P')} has a palette, and its indices are taken for greys, as "
            "upstream takes them. Pass do_convert_rgb=True to use its colours.",
            topic="palette",
        )
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if not any(modes) or type(error) not in (RuntimeError, ValueError):
            raise
        index, mode = next((index, mode) for index, mode in enumerate(modes) if mode)
        raise Refused(
            f"image {index} has the mode {mode}, and this processor does not convert it; pass "
            f"do_convert_rgb=True, or give an RGB image. Upstream's error is: {error}"
        ) from error
