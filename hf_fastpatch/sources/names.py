"""File names for libraries that take only UTF-8, as torchcodec and safetensors do."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def utf8_name(path: str | os.PathLike[str]) -> Iterator[str]:
    """A name of an existing file or folder, which holds until the block ends."""
    name = os.fspath(path)
    if name.encode(errors="replace").decode() == name:
        yield name
        return
    descriptor = os.open(name, os.O_RDONLY)
    try:
        yield f"/dev/fd/{descriptor}"
    finally:
        os.close(descriptor)
