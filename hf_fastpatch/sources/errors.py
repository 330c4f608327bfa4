"""Refusals of image files.

Upstream's type for one fault depends on its decoder, so each of these has all the types that an
`except` written for upstream may name.
"""

from PIL import Image, UnidentifiedImageError


class BadImageData(ValueError, RuntimeError):
    """Text that holds no image. It is no OSError, which servers take for a fault of their own."""


class UnreadableImage(UnidentifiedImageError, BadImageData):
    pass


class MissingImage(FileNotFoundError, BadImageData):
    pass


class ForbiddenImage(PermissionError, BadImageData):
    pass


class OversizedImage(Image.DecompressionBombError, UnreadableImage):
    pass
