"""Finds the image or video that a dataset's row refers to, in a form that a processor opens."""

import os
import re
from collections.abc import Mapping
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import NamedTuple
from unicodedata import normalize

from ..sources.locations import public_name
from ..sources.search import media_suffixes

_URL = re.compile(r"\s*(?!file:)[a-z][a-z0-9+.-]+://", re.IGNORECASE)


def is_media_name(value: object) -> bool:
    """Whether it is one line of text that ends as the name of an image or a video does."""
    if not isinstance(value, str) or "\n" in value:
        return False
    return os.path.splitext(value)[1].lower() in media_suffixes()


class MediaLocator(NamedTuple):
    """Resolves the paths, URLs and embedded files of one sample."""

    roots: tuple[Path, ...]  # where a relative path may start
    fetch_urls: bool
    members: Mapping[str, bytes]  # the files of a WebDataset sample, by name

    def _locate_text(self, text: str) -> str | bytes:
        if text in self.members:
            return self.members[text]
        if _URL.match(text):
            if self.fetch_urls:
                return text
            raise ValueError(f"{public_name(text.strip())} is a URL; pass --fetch-urls to read it")
        # macOS and Linux compose the accents in a name differently.
        portable = (normalize(form, text.replace("\\", "/")) for form in ("NFC", "NFD"))
        for spelling in chain([text], portable):
            for root in self.roots:
                if os.path.exists(path := os.path.join(root, spelling)):
                    return path
        if text.startswith(("data:", "file:")) or (len(text) > 32 and not {".", "\\"} & {*text}):
            return text  # it may be the file itself, in base64
        if os.name != "nt" and PureWindowsPath(text).drive:
            raise FileNotFoundError(
                f"{text} is on a Windows drive; store it as a path within --media-root"
            )
        where = "" if os.path.isabs(text) else f" in {self.roots[0]}; --media-root names its folder"
        raise FileNotFoundError(f"there is no file {text}{where}")

    def locate(self, value: object) -> object:
        """An absolute path, a URL or the file's bytes. For a list of frames, a list of those."""
        if isinstance(value, str):
            return self._locate_text(value)
        if isinstance(value, list):
            return [self.locate(item) for item in value]
        if isinstance(value, Mapping):
            named = value.get("bytes") or value.get("path") or value.get("url")
            if not named:
                raise ValueError(f"a file with the keys {', '.join(value)} has no bytes or path")
            return self.locate(named)
        return str(value) if isinstance(value, Path) else value
