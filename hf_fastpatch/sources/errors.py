"""The errors that are raised for image files.

The type that upstream raises for a fault depends on its decoder. So each of these inherits from
every type that an `except` clause written for upstream might name.
"""

from PIL import Image, UnidentifiedImageError


class BadImageData(ValueError, RuntimeError):
    """The input holds no image. It is not an OSError, which servers report as their own fault."""


class UnreadableImage(UnidentifiedImageError, BadImageData):
    pass


class MissingImage(FileNotFoundError, BadImageData):
    pass


class ForbiddenImage(PermissionError, BadImageData):
    pass


class OversizedImage(Image.DecompressionBombError, UnreadableImage):
    pass
