"""The steps that stand in for qwen-vl-utils' functions: each picks whose code runs, and counts."""

import inspect
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from importlib import import_module
from time import perf_counter
from types import ModuleType
from typing import Any

import torchvision
from PIL import Image

from ...common.probes import first_use
from ...common.wrapping import unpatched
from ...engines.engine import forced
from ...report import counting
from ...report.messages import say_once
from ...report.switches import OFF, is_off
from ...sources.downloads import LARGEST_VIDEO
from ...sources.locations import is_locatable, is_url
from ...sources.video.decoder import no_decoder, torchcodec_decoders
from ...sources.video.files import as_path, is_video_file, locate_video
from . import checks, fetching
from .fetching import UNCOUNTED, Call, Element, Fetch, image_key, tidied

Form = Callable[[Call, Any], object]
_MODULE = "qwen_vl_utils.vision_process"
_NAMES = frozenset({  # that we use or rebind there
    "VIDEO_READER_BACKENDS", "calculate_video_frame_range", "extract_vision_info", "fetch_image",
    "fetch_video", "get_video_reader_backend", "np", "requests", "smart_nframes", "smart_resize",
    "to_rgb", "torch", "transforms",
})  # fmt: skip
_FOREIGN = "a kind of source that we leave to qwen-vl-utils"


def _by_stock(call: Call, first: object, reason: str) -> object:
    call.engine, call.reason = "upstream", reason
    return call(first)


def _unmatched(call: Call, what: str, topic: str | None = None) -> None:
    call.engine, call.reason = "upstream", f"qwen-vl-utils {what} in a way that we cannot match"
    say_once(f"{call.reason}, so its own code runs.", topic)


def _lacks_torchvision_reader(error: Exception) -> bool:
    return isinstance(error, AttributeError) and "read_video" in str(error)


def _either(what: str, ours: Form | None, stock: Form, call: Call, element: Element) -> object:
    if ours:
        try:
            return ours(call, element)
        except (AttributeError, TypeError) as error:  # a stand-in may have been asked for more
            if _lacks_torchvision_reader(error):
                raise
    result = stock(call, element)
    _unmatched(call, what)
    return result


def _has_other_scheme(source: object) -> bool:
    """Such as rtsp://, which FFmpeg reads."""
    if not isinstance(source, str) or "://" not in source[:20]:
        return False
    return not is_url(source) and not source.startswith("file://")


def _is_playlist(content: str | bytes) -> bool:
    """HLS or DASH, whose parts FFmpeg fetches from beside the URL."""
    return isinstance(content, bytes) and content.startswith((b"#EXTM3U", b"<?xml", b"<MPD"))


def _stock_reads(source: object) -> bool:
    if not isinstance(source, str):
        return isinstance(source, Image.Image)
    return is_url(source) or source.startswith(("file://", "data:image")) or os.path.exists(source)


def _image(call: Call, given: Element) -> object:
    element = tidied(given)
    source = element.get(image_key(element))
    if is_off() and _stock_reads(source):
        return _by_stock(call, element, OFF)
    if _has_other_scheme(source) or not (isinstance(source, Image.Image) or is_locatable(source)):
        return _by_stock(call, given, _FOREIGN)
    conforms = checks.images_conform(call.module, call.stock)
    result = fetching.fetch_image(call, element) if conforms else call(element)
    if call.engine == "upstream":
        _unmatched(call, "fetches images")
    return result


def _file(call: Call, element: Element) -> object:
    module, source = call.module, element["video"]
    if is_off() and isinstance(source, str) and _stock_reads(source) and source[:5] != "data:":
        return _by_stock(call, element, OFF)
    if _has_other_scheme(source):
        return _by_stock(call, element, _FOREIGN)
    file = locate_video(source, partial(fetching.fetch_url, module, largest=LARGEST_VIDEO))
    if file and is_url(source) and _is_playlist(file.content):
        return _by_stock(call, element, _FOREIGN)
    has_decoder = torchcodec_decoders() is not None

    def by_path(call: Call, element: Element) -> object:
        with as_path(file) if file else nullcontext(source) as path:
            return _by_stock(call, {**element, "video": path}, "a frame failed to decode")

    def fetch(call: Call, element: Element) -> object:
        try:
            return fetching.fetch_file(file, call, element)
        except (RuntimeError, IndexError):
            if not file or not hasattr(torchvision.io, "read_video"):
                raise
        return by_path(call, element)  # which turns to that reader when a frame fails to decode

    # It reads nothing that is open already, so there is no result of its own to keep to.
    ours = fetch if not is_locatable(source) or checks.files_conform(module, call.stock) else None
    try:
        return _either("reads video files", ours, by_path, call, element)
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


def _video(call: Call, given: Element) -> object:
    element = {**tidied(given), UNCOUNTED: True}
    if is_video_file(frames := element.get("video")):
        return _file(call, element)
    if is_off() and isinstance(frames, list | tuple) and all(map(_stock_reads, frames)):
        return _by_stock(call, element, OFF)
    for key in sorted(element.keys() & {"video_start", "video_end"}):
        say_once(f"{key} is ignored for a list of frames, as qwen-vl-utils ignores it; slice it.")
    fetch_frame = _with_step(fetch_image, call.module.fetch_image)
    conforms = checks.frame_lists_conform(call.module, call.stock, fetch_frame)
    ours = partial(fetching.fetch_frames, fetch_frame) if conforms else None
    return _either("fetches lists of frames", ours, Call.__call__, call, element)


def _messages(call: Call, conversations: object) -> object:
    image = _with_step(fetch_image, call.module.fetch_image)
    video = _with_step(fetch_video, call.module.fetch_video)
    if checks.messages_conform(call.module, call.stock, image, video):
        return fetching.fetch_all(image, video, call, conversations)
    _unmatched(call, "reads messages")
    return call(conversations)


def _pictures_in(result: Any) -> int:
    while isinstance(result, tuple):
        result = result[0]
    return len(result) if hasattr(result, "__len__") else 1


def _run(form: Form, route: str | None, stock: Fetch, /, *args: Any, **kwargs: object) -> Any:
    forced()  # here, so that no check can take its error for a reason to fall back
    start, module = perf_counter(), sys.modules.get(_MODULE) or ModuleType(_MODULE)
    if not args:
        bound = inspect.signature(stock).bind(**kwargs)
        if not bound.args:
            return stock(**kwargs)
        args, kwargs = bound.args, bound.kwargs
    first, call = args[0], Call(module, stock, args[1:], kwargs)
    if vars(module).keys() >= _NAMES:
        result = form(call, first)
    else:
        _unmatched(call, "names its parts", topic="attaching")  # the patching may have said so
        result = call({**first, UNCOUNTED: True} if form is _video else first)
    if route and UNCOUNTED not in first:
        counting.note(route, call.engine, call.reason, _pictures_in(result), perf_counter() - start)
    return result


# Each takes the library's original function, and then that function's arguments.
fetch_image = partial(_run, _image, "qwen_vl_utils.fetch_image")
fetch_video = partial(_run, _video, "qwen_vl_utils.fetch_video")
vision_info = partial(_run, _messages, None)


_bound = cache(partial)  # the checks are cached by the identity of these


def _with_step(step: Fetch, function: Fetch) -> Fetch:
    """Another tool's wrapper is called as it is, and may lead to our step by itself."""
    stock = unpatched(function)
    is_own = getattr(stock, "__globals__", {}).get("__name__") == _MODULE
    return _bound(step, stock) if is_own else function


@cache
def _package() -> ModuleType:
    try:
        with first_use:
            return import_module("qwen_vl_utils")
    except ImportError as error:
        raise ImportError(
            'process_vision_info builds on qwen-vl-utils. Run: pip install "qwen-vl-utils>=0.0.14"'
        ) from error


def process_vision_info(conversations: object, *args: object, **kwargs: object) -> tuple[Any, ...]:
    """qwen-vl-utils' function of this name, as it is under `enable()`."""
    return _with_step(vision_info, _package().process_vision_info)(conversations, *args, **kwargs)
