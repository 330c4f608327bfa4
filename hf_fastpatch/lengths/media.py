"""What a row says of a picture or a video, as something that a processor opens."""

import os
import re
from collections.abc import Mapping
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple
from unicodedata import normalize

from ..sources.locations import public_name

_URL = re.compile(r"\s*(?!file:)[a-z][a-z0-9+.-]+://", re.IGNORECASE)


class Media(NamedTuple):
    """For the rows of one file."""

    roots: tuple[Path, ...]  # where a relative path may start
    fetches_urls: bool
    members: Mapping[str, bytes]  # of a WebDataset sample, by name

    def _of_text(self, text: str) -> Any:
        if text in self.members:
            return self.members[text]
        if _URL.match(text):
            if self.fetches_urls:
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

    def located(self, value: Any) -> Any:
        """An absolute path, or the file's bytes. A list is a video's frames."""
        if isinstance(value, str):
            return self._of_text(value)
        if isinstance(value, list):
            return [self.located(item) for item in value]
        if isinstance(value, Mapping):
            named = value.get("bytes") or value.get("path") or value.get("url")
            if not named:
                raise ValueError(f"a file with the keys {', '.join(value)} has no bytes or path")
            return self.located(named)
        return str(value) if isinstance(value, Path) else value
