"""transformers' own way of reading image files, as our reader needs to know it."""

import base64
from functools import cache

from ...attaching import run_with
from ...sources.images.files import Loader
from .. import compat
from ..calls import ASIDE, current


@cache
def loader_for(upstream: type) -> Loader:
    def decode(content: bytes) -> object:
        fetch, text = compat.bare(upstream).fetch_images, base64.b64encode(content).decode()
        return run_with(current, ASIDE, lambda: fetch(text))

    return Loader("transformers", compat.download, decode)
