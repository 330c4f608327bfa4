"""Turns every way of naming a file into a path or into its bytes, and reads paths safely."""

import base64
import binascii
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import url2pathname

from .errors import BadImageData

FetchUrl = Callable[[str], bytes]
LARGEST_FILE = 1 << 31  # bytes
_LONGEST_NAME = 120
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class Location(NamedTuple):
    name: str  # for messages
    content: str | bytes  # an absolute path, which may not exist, or the file itself


def is_url(value: object) -> bool:
    return isinstance(value, str) and value[:8].lower().startswith(("http://", "https://"))


def is_locatable(value: object) -> bool:
    """Whether it is of a type that `locate` takes."""
    if isinstance(value, Mapping):
        return any(value.get(key) is not None for key in ("bytes", "path", "url"))
    is_file_object = callable(getattr(value, "read", None))
    return is_file_object or isinstance(value, (str, os.PathLike, bytes, bytearray, memoryview))


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_NAME else f"{text[:60]}..."


def public_name(url: str) -> str:
    """The URL without its password and its query, which often holds a signature."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _from_base64(name: str, text: str) -> Location:
    try:
        encoded = unquote_to_bytes(text) if "%" in text else text.encode()
        # Padding that is not needed is ignored.
        return Location(name, base64.decodebytes(encoded.translate(_FROM_URL_SAFE) + b"=="))
    except (binascii.Error, UnicodeError) as error:
        raise BadImageData(
            f"{name} is not valid base64 ({error}); check the path, or send the whole string"
        ) from error


def _from_text(text: str, fetch_url: FetchUrl) -> Location:
    if is_url(text):
        return Location(public_name(text), fetch_url(text))
    if os.path.exists(text):
        return Location(text, os.path.abspath(text))
    if text.startswith("file://"):
        # qwen-vl-utils' users put a bare path there, even a relative one, with no escapes.
        bare = text.removeprefix("file://")
        path = bare if os.path.exists(bare) else url2pathname(bare.removeprefix("localhost"))
        return Location(path, os.path.abspath(path))
    trimmed = text.strip()
    name = _shortened(trimmed)
    if trimmed.startswith("data:"):
        header, _, payload = trimmed.partition(",")
        if "base64" in header or "%" not in payload:
            return _from_base64(name, payload)
        return Location(name, unquote_to_bytes(payload))
    # A dot or a backslash marks a mistyped path; no file is as short as 32 characters of base64.
    if len(trimmed) > 32 and "." not in trimmed and "\\" not in trimmed:
        return _from_base64(f"{name} (taken for base64, as no such file exists)", trimmed)
    return Location(_shortened(text), os.path.abspath(text))


def _from_file_object(file: Any) -> Location:
    name = getattr(file, "name", None)
    name = name if isinstance(name, str) else f"a {type(file).__name__}"
    if hasattr(file, "encoding") and file.encoding:
        raise ValueError(f'{name} is open as text; open it with "rb"')
    if not (hasattr(file, "seekable") and file.seekable()):
        return Location(name, file.read())
    # Read from the start, as Pillow does, so that a buffer which was just written to works.
    position = file.tell()
    file.seek(0)
    content = file.read()
    file.seek(position)
    return Location(name, content)


def locate(source: Any, fetch_url: FetchUrl) -> Location:
    """Find the file that `source` names, and download it if it is a URL.

    `source` is a path, a URL, base64, bytes, a file object, a `datasets` dict with "bytes" and
    "path", or an OpenAI dict with "url".
    """
    if isinstance(source, str):
        return _from_text(source, fetch_url)
    if isinstance(source, os.PathLike):
        return Location(os.fsdecode(source), os.path.abspath(os.fsdecode(source)))
    if isinstance(source, (bytes, bytearray, memoryview)):
        return Location(f"a file of {len(source):,} bytes", bytes(source))
    if not isinstance(source, Mapping):
        return _from_file_object(source)
    named = source.get("path") or source.get("url")
    if source.get("bytes") is None:
        return locate(named, fetch_url)
    found = locate(source["bytes"], fetch_url)
    return found._replace(name=_shortened(str(named))) if named else found


def why_no_media(head: bytes) -> str | None:
    """Explain from its first bytes why no decoder could read a file, if they show why."""
    if not head:
        return "it is empty; copy or download it again"
    if head.startswith(b"version https://git-lfs."):
        return "it is a Git LFS pointer, and not the file itself; run `git lfs pull` in its clone"
    return None


@contextmanager
def utf8_name(path: str | os.PathLike[str]) -> Iterator[str]:
    """A name of an existing file or folder that is valid UTF-8. It lasts until the block ends."""
    name = os.fspath(path)
    if name.encode(errors="replace").decode() == name:
        yield name
        return
    descriptor = os.open(name, os.O_RDONLY)
    try:
        yield f"/dev/fd/{descriptor}"
    finally:
        os.close(descriptor)


def _open_without_blocking(path: str, flags: int) -> int:
    """Opening a pipe would otherwise wait for a writer."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOCTTY", 0))


def read_regular_file(path: str) -> bytes:
    with open(path, "rb", opener=_open_without_blocking) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise OSError("it is a pipe or a device, and not a regular file")
        if status.st_size > LARGEST_FILE:
            raise OSError(
                f"it has {status.st_size:,} bytes, over the limit of 2 GiB for an image file; "
                "if it is a picture, pass PIL.Image.open(path)"
            )
        return file.read(status.st_size)
