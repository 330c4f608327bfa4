"""Fast forms of qwen-vl-utils' public functions, and the patch that puts them in their place."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial, wraps
from importlib import import_module
from types import ModuleType
from typing import Any

import torchvision
from PIL import Image

from ...engines.engine import forced
from ...report.once import first_use, say_once
from ...sources.downloads import LARGEST_VIDEO
from ...sources.locations import is_locatable, is_url
from ...sources.video.decoder import no_decoder, torchcodec_decoders
from ...sources.video.files import as_path, is_video_file, locate_video
from . import checks, fetching
from .fetching import Element, Fetch, image_key, tidied


def _by_stock(what: str, stock: Fetch, *args: Any, **kwargs: Any) -> Any:
    result = stock(*args, **kwargs)
    say_once(f"qwen-vl-utils {what} in a way that we cannot match, so its own code runs.")
    return result


def _lacks_torchvision_reader(error: Exception) -> bool:
    return isinstance(error, AttributeError) and "read_video" in str(error)


def _either(what: str, ours: Fetch | None, stock: Fetch, *args: Any, **kwargs: Any) -> Any:
    if ours:
        try:
            return ours(*args, **kwargs)
        except (AttributeError, TypeError) as error:  # a stand-in may have been asked for more
            if _lacks_torchvision_reader(error):
                raise
    return _by_stock(what, stock, *args, **kwargs)


def _has_other_scheme(source: Any) -> bool:
    """Such as rtsp://, which FFmpeg reads."""
    has_scheme = isinstance(source, str) and "://" in source[:20]
    return has_scheme and not is_url(source) and not source.startswith("file://")


def _is_playlist(content: str | bytes) -> bool:
    """HLS or DASH, whose parts FFmpeg fetches from beside the URL."""
    return isinstance(content, bytes) and content.startswith((b"#EXTM3U", b"<?xml", b"<MPD"))


def _fetch_image(module: Any, stock: Fetch, ele: Element, *args: Any, **kwargs: Any) -> Any:
    element = tidied(ele)
    source = element.get(image_key(element))
    if _has_other_scheme(source) or not (isinstance(source, Image.Image) or is_locatable(source)):
        return stock(ele, *args, **kwargs)
    conforms = checks.images_conform(module, stock)
    ours = partial(fetching.fetch_image, module, stock) if conforms else None
    return _either("fetches images", ours, stock, element, *args, **kwargs)


def _fetch_file(module: Any, stock: Fetch, element: Element, *args: Any, **kwargs: Any) -> Any:
    source = element["video"]
    if _has_other_scheme(source):
        return stock(element, *args, **kwargs)
    file = locate_video(source, partial(fetching.fetch_url, module, largest=LARGEST_VIDEO))
    if file and is_url(source) and _is_playlist(file.content):
        return stock(element, *args, **kwargs)
    has_decoder = torchcodec_decoders() is not None

    def by_path(element: Element, *args: Any, **kwargs: Any) -> Any:
        with as_path(file) if file else nullcontext(source) as path:
            return stock({**element, "video": path}, *args, **kwargs)

    def fetch(*args: Any, **kwargs: Any) -> Any:
        try:
            return fetching.fetch_file(module, stock, file, *args, **kwargs)
        except (RuntimeError, IndexError):
            if not file or not hasattr(torchvision.io, "read_video"):
                raise
        return by_path(*args, **kwargs)  # which turns to that reader when a frame fails to decode

    # It reads nothing that is open already, so there is no result of its own to keep to.
    ours = fetch if not is_locatable(source) or checks.files_conform(module, stock) else None
    try:
        return _either("reads video files", ours, by_path, element, *args, **kwargs)
    except AttributeError as error:
        if not _lacks_torchvision_reader(error):
            raise
        # Whatever goes wrong, qwen-vl-utils goes on to a reader that torchvision no longer has.
        backend, real_error = module.get_video_reader_backend(), error.__context__
        if real_error and (has_decoder if backend == "torchcodec" else backend != "torchvision"):
            raise real_error from real_error.__cause__
        advice = "unset FORCE_QWENVL_VIDEO_READER" if has_decoder else no_decoder()
        name = file.name if file else "that was given"
        raise AttributeError(
            f"cannot read the video {name}: torchvision no longer decodes video; {advice}"
        ) from error


def _fetch_video(module: Any, stock: Fetch, ele: Element, *args: Any, **kwargs: Any) -> Any:
    element = tidied(ele)
    if is_video_file(element.get("video")):
        return _fetch_file(module, stock, element, *args, **kwargs)
    for key in sorted(element.keys() & {"video_start", "video_end"}):
        say_once(f"{key} is ignored for a list of frames, as qwen-vl-utils ignores it; slice it.")
    parts = module, stock, _fast(module, "fetch_image")
    ours = partial(fetching.fetch_frames, *parts) if checks.frame_lists_conform(*parts) else None
    return _either("fetches lists of frames", ours, stock, element, *args, **kwargs)


def _process_vision_info(module: Any, stock: Fetch, *args: Any, **kwargs: Any) -> Any:
    parts = module, stock, _fast(module, "fetch_image"), _fast(module, "fetch_video")
    if checks.messages_conform(*parts):
        return fetching.fetch_all(*parts, *args, **kwargs)
    return _by_stock("reads messages", stock, *args, **kwargs)


_FORMS: dict[str, Fetch] = {
    "fetch_image": _fetch_image,
    "fetch_video": _fetch_video,
    "process_vision_info": _process_vision_info,
}


@cache
def _form_of(module: Any, name: str, stock: Fetch) -> Fetch:
    @wraps(stock)
    def fast(*args: Any, **kwargs: Any) -> Any:
        forced()  # here, so that no check can take its error for a reason to fall back
        return _FORMS[name](module, stock, *args, **kwargs)

    fast._fastpatch = True  # type: ignore[attr-defined]
    return fast


def _fast(module: Any, name: str) -> Fetch:
    function = getattr(module, name)
    return function if hasattr(function, "_fastpatch") else _form_of(module, name, function)


def patch(package: ModuleType) -> Callable[[], None]:
    """Replace the functions in `qwen_vl_utils` and in its `vision_process`. Returns the undo."""
    module, replaced = getattr(package, "vision_process", None), []
    for name in _FORMS.keys() & dir(module):
        stock, fast = getattr(module, name), _fast(module, name)
        for owner in (package, module):
            if getattr(owner, name, None) is stock:
                setattr(owner, name, fast)
                replaced.append((owner, name, stock, fast))

    def undo() -> None:
        for owner, name, stock, fast in replaced:
            if getattr(owner, name) is fast:
                setattr(owner, name, stock)

    return undo


@cache
def _vision_process() -> ModuleType:
    try:
        with first_use:
            return import_module("qwen_vl_utils.vision_process")
    except ImportError as error:
        raise ImportError(
            'process_vision_info builds on qwen-vl-utils. Run: pip install "qwen-vl-utils>=0.0.14"'
        ) from error


def process_vision_info(conversations: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """qwen-vl-utils' function of this name, as it is under `enable()`."""
    return _fast(_vision_process(), "process_vision_info")(conversations, *args, **kwargs)
