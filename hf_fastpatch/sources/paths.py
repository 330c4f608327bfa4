"""Reading files by path, which anyone may have chosen."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager


def why_no_media(head: bytes) -> str | None:
    """The cause and the way out, from the start of a file that no decoder has taken."""
    if not head:
        return "it is empty; copy or download it again"
    if head.startswith(b"version https://git-lfs."):
        return "it is a Git LFS pointer, and not the file itself; run `git lfs pull` in its clone"
    return None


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


LARGEST_FILE = 1 << 31  # bytes


def _open_at_once(path: str, flags: int) -> int:
    """Opening a pipe would otherwise wait for a writer."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOCTTY", 0))


def read_regular_file(path: str) -> bytes:
    with open(path, "rb", opener=_open_at_once) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise OSError("it is a pipe or a device, and not a regular file")
        if status.st_size > LARGEST_FILE:
            raise OSError(
                f"it has {status.st_size:,} bytes, over the limit of 2 GiB for an image file; "
                "if it is a picture, pass PIL.Image.open(path)"
            )
        return file.read(status.st_size)
