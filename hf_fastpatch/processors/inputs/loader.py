"""transformers' own way of reading image files, as our reader needs to know it."""

import base64
from functools import cache

from ...sources.images.files import Loader
from .. import compat
from ..calls import ASIDE, within


@cache
def loader_for(upstream: type) -> Loader:
    def decode(content: bytes) -> object:
        with within(ASIDE):
            return compat.bare(upstream).fetch_images(base64.b64encode(content).decode())

    return Loader("transformers", compat.download, decode)
