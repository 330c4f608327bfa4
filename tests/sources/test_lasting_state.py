"""Reading a file leaves nothing behind: no garbage, and no wrong answer in a cache."""

import gc
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from support import picture
from support.interrupts import interrupt_everywhere
from support.videos import needs_decoder, write_video

from hf_fastpatch.sources import downloads, kept_memory
from hf_fastpatch.sources.images.files import Loader, open_image
from hf_fastpatch.sources.images.lazy import LazyImage
from hf_fastpatch.sources.video import streams
from hf_fastpatch.sources.video.files import locate_video, open_movie
from sources.test_bad_files import saved


def by_pillow(content):
    return Image.open(io.BytesIO(content)).convert("RGB")


def garbage_of(call):
    """The number of objects that only the garbage collector can free after the call."""
    call()  # imports make garbage of their own
    gc.collect()
    gc.disable()
    try:
        call()
        return gc.collect()
    finally:
        gc.enable()


def test_an_image_file_leaves_no_garbage():
    loader = Loader("Pillow", str.encode, by_pillow)
    files = [saved(picture(520, 520), kind) for kind in ("JPEG", "PNG", "GIF", "TIFF", "WEBP")]

    def read():
        for content in files:
            open_image(content, loader).decode()
            with suppress(OSError):
                open_image(content[:5000], loader).decode()

    assert garbage_of(read) == 0


@needs_decoder
@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.webm", "libvpx-vp9")])
def test_a_video_file_leaves_no_garbage(tmp_path, monkeypatch, name, codec):
    monkeypatch.setattr(streams, "_SKIPPING_FROM_PIXELS", 0)
    path = write_video(tmp_path / name, codec=codec)

    def read():
        for loaded in (1, 3):
            movie = open_movie(path, locate_video(path, str.encode), 1)
            for frame in movie.frames([0, 20, 40])[:loaded]:
                frame.load()

    assert garbage_of(read) == 0


def test_a_failed_download_leaves_no_garbage():
    client = SimpleNamespace(
        stream=lambda *_, **__: nullcontext(SimpleNamespace(status_code=404)),
        TransportError=ConnectionError,
    )

    def fail():
        with suppress(downloads.FailedDownload):
            downloads.download(client, "http://127.0.0.1/a.png")

    assert garbage_of(fail) == 0


def test_a_time_out_in_a_probe_is_not_remembered():
    errors = [TimeoutError]

    def decode(content):
        if errors:
            raise errors.pop()
        return torch.from_numpy(np.array(by_pillow(content))).permute(2, 0, 1)

    loader = Loader("tensors", str.encode, decode)
    with pytest.raises(TimeoutError):
        loader.gives_tensors()
    assert loader.gives_tensors()


def test_a_refused_file_does_not_silence_the_warning_for_the_next():
    errors = [TimeoutError]

    def decode(content):
        if errors:
            raise errors.pop()
        return by_pillow(content)

    loader = Loader("Pillow", str.encode, decode)
    clear = saved(Image.new("RGBA", (9, 9), (9, 9, 9, 0)), "PNG")
    open_image(clear, loader).decode()
    with pytest.warns(UserWarning, match="transparency"):
        open_image(clear, loader).decode()


def test_frames_in_turn_do_not_touch_the_default_device():
    with torch.device("cuda:99"):
        (frame,) = streams.frames_in_turn("a", (45, 70), lambda _: iter([picture()]), [0])
    assert frame.load() == picture()


def test_kept_memory_is_never_lent_twice_after_an_interrupt(monkeypatch):
    ignored, held = [], []
    monkeypatch.setattr("sys.unraisablehook", lambda report: ignored.append(report.exc_type))
    for _ in interrupt_everywhere(lambda: kept_memory.kept_array((1000,))):
        held.append(kept_memory.kept_array((1000,)))
    assert len({array.ctypes.data for array in held}) == len(held)
    assert set(ignored) <= {KeyboardInterrupt}


def test_threads_that_load_one_lazy_image_get_the_same_memory():
    both = threading.Barrier(2, timeout=30)

    def make_image(_):
        both.wait()
        return picture()

    image = LazyImage(picture().size, {}, make_image)
    with ThreadPoolExecutor(2) as executor:
        first, second = executor.map(lambda _: image.im, range(2))
    assert first is second is image.im and image.tobytes() == picture().tobytes()
