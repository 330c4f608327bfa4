"""transformers' own way of reading image files, as our reader needs to know it."""

import base64
from functools import cache
from typing import Any

from ...sources.images.files import Loader
from .. import compat


@cache
def loader_for(upstream_class: Any) -> Loader:
    def decode(content: bytes) -> Any:
        return compat.bare(upstream_class).fetch_images(base64.b64encode(content).decode())

    return Loader("transformers", compat.download, decode)
