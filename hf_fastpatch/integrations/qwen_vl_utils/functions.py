"""The wrappers of qwen-vl-utils' three functions. Each picks whose code runs, and counts the call.

`fetching.py` runs the library's functions with some of their parts replaced. Before that is used,
a probe here compares it with the unchanged function, since a later release may work differently.
"""

import base64
import inspect
import io
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from importlib import import_module
from time import perf_counter
from types import ModuleType
from typing import Any

import numpy as np
import torchvision
from PIL import Image

from ...common.comparing import compared
from ...common.equality import identical
from ...common.probes import fork_lock, probed
from ...common.wrapping import home_of, unpatched
from ...engines.engine import forced
from ...report import counting
from ...report.messages import say_once
from ...report.switches import OFF, is_off
from ...scope import current_scope
from ...sources.downloads import LARGEST_VIDEO
from ...sources.locations import is_locatable, is_url
from ...sources.video.decoder import no_decoder, torchcodec_decoders
from ...sources.video.files import as_path, is_video_file, locate_video, probe_file
from . import fetching
from .fetching import Element, Fetch, LibraryCall, image_key, tidied
from .threads import FrameExecutor, is_fetching_frame

Handler = Callable[[LibraryCall, Any], object]  # takes the call and its first argument
_MODULE = "qwen_vl_utils.vision_process"
_NAMES = frozenset({  # that we use or replace in that module
    "ThreadPoolExecutor", "VIDEO_READER_BACKENDS", "calculate_video_frame_range",
    "extract_vision_info", "fetch_image", "fetch_video", "get_video_reader_backend", "np",
    "requests", "smart_nframes", "smart_resize", "to_rgb", "torch", "transforms",
})  # fmt: skip
_FOREIGN = "a kind of source that we leave to qwen-vl-utils"
_EVERY_RESULT = {"return_video_sample_fps": True, "return_video_metadata": True}


def _noise(channels: int, seed: int = 0) -> Image.Image:
    random = np.random.default_rng(seed)
    return Image.fromarray(random.integers(0, 256, (23, 37, channels), np.uint8))


def _agree(
    ours: Handler, module: ModuleType, original: Fetch, *inputs: object, **options: bool
) -> bool:
    # So small a patch makes the default sizes tiny.
    call = LibraryCall(module, original, (), {"image_patch_size": 2, **options})
    return all(
        identical(ours(call, first), call(first, ThreadPoolExecutor=FrameExecutor))
        for first in inputs
    )


@probed()
def _images_conform(module: ModuleType, original: Fetch) -> bool:
    transparent = _noise(4)
    transparent.convert("RGB").save(file := io.BytesIO(), "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    elements = [
        {"image": url, "min_pixels": 16, "max_pixels": 100},
        {"image": transparent.convert("RGB")},
        {"image": transparent, "min_pixels": 16, "max_pixels": 300},
        {"image_url": transparent.convert("L"), "resized_height": 41, "resized_width": 18},
    ]
    return _agree(fetching.fetch_image, module, original, *elements)


@probed()
def _frame_lists_conform(module: ModuleType, original: Fetch, fetch_frame: Fetch) -> bool:
    element = {"video": [_noise(3, seed) for seed in range(3)]}
    smaller = {**element, "min_pixels": 500, "max_pixels": 2000}
    ours = partial(fetching.fetch_frames, fetch_frame)
    return _agree(ours, module, original, element, smaller, **_EVERY_RESULT)


@probed()
def _files_conform(module: ModuleType, original: Fetch) -> bool:
    with as_path(file := probe_file()) as path:
        elements = [
            {"video": path, "nframes": 4},
            {"video": path, "nframes": 2, "resized_height": 12, "resized_width": 20},
            {"video": path, "video_start": 0.4, "video_end": 2.1},
        ]
        return _agree(
            partial(fetching.fetch_file, file), module, original, *elements, **_EVERY_RESULT
        )


@probed()
def _messages_conform(module: ModuleType, original: Fetch, image: Fetch, video: Fetch) -> bool:
    messages = [{"content": [{"text": "Hi"}, {"image": _noise(3)}]}]
    ours = partial(fetching.fetch_all, image, video)
    return _agree(ours, module, original, messages, return_video_kwargs=True)


def _fall_back(call: LibraryCall, first: object, reason: str) -> object:
    call.engine, call.reason = "upstream", reason
    return call(first)


def _report_mismatch(call: LibraryCall, what: str, topic: str | None = None) -> None:
    call.engine, call.reason = "upstream", f"qwen-vl-utils {what} in a way that we cannot match"
    say_once(f"{call.reason}, so its own code runs.", topic)


def _lacks_torchvision_reader(error: Exception) -> bool:
    return isinstance(error, AttributeError) and "read_video" in str(error)


def _ours_or_fallback(
    what: str, ours: Handler | None, fallback: Handler, call: LibraryCall, element: Element
) -> object:
    if ours:
        try:
            return ours(call, element)
        except (AttributeError, TypeError) as error:
            # The library may have used one of our replacements in a way that it does not support.
            if _lacks_torchvision_reader(error):
                raise
    result = fallback(call, element)
    _report_mismatch(call, what)
    return result


def _has_other_scheme(source: object) -> bool:
    """Whether it is a URL such as rtsp://, which FFmpeg reads and we do not."""
    if not isinstance(source, str) or "://" not in source[:20]:
        return False
    return not is_url(source) and not source.startswith("file://")


def _is_playlist(content: str | bytes) -> bool:
    """Whether it is HLS or DASH. FFmpeg needs the URL of those, to fetch their segments."""
    return isinstance(content, bytes) and content.startswith((b"#EXTM3U", b"<?xml", b"<MPD"))


def _library_reads(source: object) -> bool:
    if not isinstance(source, str):
        return isinstance(source, Image.Image)
    return is_url(source) or source.startswith(("file://", "data:image")) or os.path.exists(source)


def _handle_image(call: LibraryCall, given: Element) -> object:
    element = tidied(given)
    source = element.get(image_key(element))
    if is_off() and _library_reads(source):
        return _fall_back(call, element, OFF)
    if _has_other_scheme(source) or not (isinstance(source, Image.Image) or is_locatable(source)):
        return _fall_back(call, given, _FOREIGN)
    conforms = _images_conform(call.module, call.original)
    result = fetching.fetch_image(call, element) if conforms else call(element)
    if call.engine == "upstream":
        _report_mismatch(call, "fetches images")
    return result


def _handle_video_file(call: LibraryCall, element: Element) -> object:
    module, source = call.module, element["video"]
    if is_off() and isinstance(source, str) and _library_reads(source) and source[:5] != "data:":
        return _fall_back(call, element, OFF)
    if _has_other_scheme(source):
        return _fall_back(call, element, _FOREIGN)
    file = locate_video(source, partial(fetching.fetch_url, module, largest=LARGEST_VIDEO))
    if file and is_url(source) and _is_playlist(file.content):
        return _fall_back(call, element, _FOREIGN)
    has_decoder = torchcodec_decoders() is not None

    def by_path(call: LibraryCall, element: Element) -> object:
        with as_path(file) if file else nullcontext(source) as path:
            return _fall_back(call, {**element, "video": path}, "a frame failed to decode")

    def fetch(call: LibraryCall, element: Element) -> object:
        try:
            return fetching.fetch_file(file, call, element)
        except (RuntimeError, IndexError):
            if not file or not hasattr(torchvision.io, "read_video"):
                raise
        return by_path(call, element)  # the library then tries torchvision's reader

    # The library cannot read an opened decoder or animation, so there is no result to match.
    ours = fetch if not is_locatable(source) or _files_conform(module, call.original) else None
    try:
        return _ours_or_fallback("reads video files", ours, by_path, call, element)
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


def _handle_video(call: LibraryCall, given: Element) -> object:
    element = tidied(given)
    if is_video_file(frames := element.get("video")):
        return _handle_video_file(call, element)
    if is_off() and isinstance(frames, list | tuple) and all(map(_library_reads, frames)):
        return _fall_back(call, element, OFF)
    for key in sorted(element.keys() & {"video_start", "video_end"}):
        say_once(f"{key} is ignored for a list of frames, as qwen-vl-utils ignores it; slice it.")
    conforms = _frame_lists_conform(call.module, call.original, unpatched(call.module.fetch_image))
    fetch_frame = _wrapped(fetch_image, call.module.fetch_image)
    ours = partial(fetching.fetch_frames, fetch_frame) if conforms else None
    return _ours_or_fallback("fetches lists of frames", ours, LibraryCall.__call__, call, element)


def _handle_messages(call: LibraryCall, conversations: object) -> object:
    image, video = unpatched(call.module.fetch_image), unpatched(call.module.fetch_video)
    if _messages_conform(call.module, call.original, image, video):
        wrapped = _wrapped(fetch_image, image), _wrapped(fetch_video, video)
        return fetching.fetch_all(*wrapped, call, conversations)
    _report_mismatch(call, "reads messages")
    return call(conversations)


def _pictures_in(result: Any) -> int:
    while isinstance(result, tuple):
        result = result[0]
    return len(result) if hasattr(result, "__len__") else 1


def _run(
    handle: Handler, route: str | None, original: Fetch, /, *args: Any, **kwargs: object
) -> Any:
    if current_scope().bypass:
        return original(*args, **kwargs)
    forced()  # raises its error here, where no probe can mistake it for a mismatch
    start, module = perf_counter(), sys.modules.get(_MODULE) or ModuleType(_MODULE)
    if not args:
        bound = inspect.signature(original).bind(**kwargs)
        if not bound.args:
            return original(**kwargs)
        args, kwargs = bound.args, bound.kwargs
    first, call = args[0], LibraryCall(module, original, args[1:], kwargs)
    if vars(module).keys() >= _NAMES:
        result = handle(call, first)
    else:
        _report_mismatch(call, "names its parts", topic="attaching")  # patching may have warned
        result = call(first)
    if route and not is_fetching_frame.get():
        counting.note(route, call.engine, call.reason, _pictures_in(result), perf_counter() - start)
    return result


# The wrappers. Each takes the library's original function, and then that function's arguments.
@compared(lambda *_, **__: "qwen_vl_utils.fetch_image")
def fetch_image(original: Fetch, /, *args: object, **kwargs: object) -> Any:
    return _run(_handle_image, "qwen_vl_utils.fetch_image", original, *args, **kwargs)


@compared(lambda *_, **__: "qwen_vl_utils.fetch_video")
def fetch_video(original: Fetch, /, *args: object, **kwargs: object) -> Any:
    return _run(_handle_video, "qwen_vl_utils.fetch_video", original, *args, **kwargs)


@compared(lambda *_, **__: "qwen_vl_utils.process_vision_info")
def vision_info(original: Fetch, /, *args: object, **kwargs: object) -> Any:
    return _run(_handle_messages, None, original, *args, **kwargs)


def _wrapped(wrapper: Fetch, function: Fetch) -> Fetch:
    """The library's function with our wrapper, whether or not `enable()` has patched it.

    A function that another tool has put there is returned as it is. It may call our wrapper itself.
    """
    original = unpatched(function)
    return partial(wrapper, original) if home_of(original) == _MODULE else function


@cache
def package() -> ModuleType:
    try:
        with fork_lock:
            return import_module("qwen_vl_utils")
    except ImportError as error:
        raise ImportError(
            'process_vision_info builds on qwen-vl-utils. Run: pip install "qwen-vl-utils>=0.0.14"'
        ) from error


def process_vision_info(conversations: object, *args: object, **kwargs: object) -> tuple[Any, ...]:
    """Run qwen-vl-utils' `process_vision_info` faster, without the need to call `enable()`.

    Args:
        conversations: A list of chat messages, or a list of such lists.
        *args: Further arguments of qwen-vl-utils' function.
        **kwargs: Its keyword arguments, such as `return_video_kwargs` and `image_patch_size`.

    Returns:
        What qwen-vl-utils returns: a list of resized Pillow images and a list of videos, each of
        which is None if there are none, and then the video keywords if they were asked for.

    Example:
        >>> import hf_fastpatch
        >>> from PIL import Image
        >>> content = [{"type": "image", "image": Image.new("RGB", (640, 480))}]
        >>> messages = [{"role": "user", "content": content}]
        >>> images, videos = hf_fastpatch.process_vision_info(messages)
        >>> images[0].size, videos
        ((644, 476), None)
    """
    return _wrapped(vision_info, package().process_vision_info)(conversations, *args, **kwargs)
