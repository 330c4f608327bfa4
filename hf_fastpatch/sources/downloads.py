"""Fetches a URL, within limits. An HTTP error page is never mistaken for the file."""

import io
import time
from contextlib import closing
from http import HTTPStatus
from typing import Any

from .errors import UnreadableImage
from .locations import public_name

LARGEST_IMAGE, LARGEST_VIDEO = 2 << 30, 8 << 30  # bytes
SECONDS_OF_SILENCE, SECONDS_IN_ALL = 60, 1800
_ADVICE = "download it yourself, and pass its path"


class FailedDownload(UnreadableImage):
    def __init__(self, message: str, response: Any = None) -> None:
        super().__init__(message)
        self.response = response  # the client's, if the server answered with an error


def _body(name: str, response: Any, largest: int, deadline: float) -> bytes:
    if not 200 <= (status := response.status_code) < 300:
        phrase = next((f" {known.phrase}" for known in HTTPStatus if known == status), "")
        raise FailedDownload(
            f"cannot download {name}: the server answered {status}{phrase}; check the address, "
            "and that you may still read it",
            response,
        )
    too_large = f"cannot download {name}: it is over the limit of {largest:,} bytes; {_ADVICE}"
    declared = response.headers.get("Content-Length", "")
    if declared.isdecimal() and int(declared) > largest:
        raise FailedDownload(too_large)
    body = io.BytesIO()
    is_httpx = hasattr(response, "iter_bytes")
    for piece in response.iter_bytes() if is_httpx else response.iter_content(1 << 16):
        if body.write(piece) and body.tell() > largest:
            raise FailedDownload(too_large)
        if time.monotonic() > deadline:
            raise FailedDownload(
                f"cannot download {name} in the limit of {SECONDS_IN_ALL} seconds; {_ADVICE}"
            )
    return body.getvalue()


def download(client: Any, url: str, largest: int = LARGEST_IMAGE) -> bytes:
    """Download with `client`, the module (httpx or requests) that the original code uses.

    So the same proxies and certificates apply, and a failed connection raises the same error type.
    """
    name, deadline = public_name(url), time.monotonic() + SECONDS_IN_ALL
    is_httpx = hasattr(client, "stream")
    no_answer = client.TransportError if is_httpx else client.RequestException
    try:
        if is_httpx:
            opened = client.stream("GET", url, timeout=SECONDS_OF_SILENCE, follow_redirects=True)
        else:
            opened = closing(client.get(url, timeout=SECONDS_OF_SILENCE, stream=True))
        with opened as response:
            return _body(name, response, largest, deadline)
    except no_answer as error:
        # The client's own text may repeat the query, which often holds a signature.
        raise type(error)(
            f"cannot download {name}: {type(error).__name__}. Check the address, and that the "
            f"server answers within {SECONDS_OF_SILENCE} seconds."
        ) from error
