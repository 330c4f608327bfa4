"""Reading a path that anyone may have chosen, without waiting for ever or filling the memory."""

import os
import stat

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
