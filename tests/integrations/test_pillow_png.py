"""A PNG that our patch loads is the object that Pillow would have made."""

import io
import sys
import threading
import warnings
import zlib
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile, PngImagePlugin
from support import assert_parity, counted, noise, orientation, picture, png_chunk, run_python

import hf_fastpatch
from hf_fastpatch.common import probes
from hf_fastpatch.common.caching import Cache
from hf_fastpatch.sources.images import png


def encoded(mode="RGB", size=(150, 170), **options):
    Image.fromarray(noise(*size, 4) // 32 * 32).convert(mode).save(
        file := io.BytesIO(), "PNG", **options
    )
    return file.getvalue()


def loaded(source):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            image = Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)
            image.load()
            facts = type(image), image.mode, image.size, image.tobytes(), image.info, image.text
            facts += (
                image.tile,
                image.fp is None,
                image.readonly,
                image.private_chunks,
                dict(image.getexif()),
            )
        except Exception as error:
            facts = repr(error).partition(" at 0x")[0]
    return facts, [str(warning.message) for warning in caught]


def is_loaded_by_us(source):
    expected = loaded(source)
    with hf_fastpatch.enable(pillow=True):
        actual, ran = counted(lambda: loaded(source))
    assert actual == expected
    return bool(ran)


@pytest.mark.platforms
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P", "1"])
def test_each_mode_from_memory_and_from_a_file(tmp_path, mode):
    (text := PngImagePlugin.PngInfo()).add_itxt("Title", "Ünï", zip=True)
    content = encoded(mode, pnginfo=text, dpi=(72, 72), exif=orientation(6))
    late = png_chunk(b"tEXt", b"After\0the pixels") + png_chunk(b"prVt", b"private")
    (path := tmp_path / "a.png").write_bytes(content[:-12] + late + content[-12:])
    for source in (path, path.read_bytes()):
        assert is_loaded_by_us(source) == (mode in ("RGB", "RGBA", "L"))


def test_other_kinds_of_png_are_pillows():
    Image.fromarray(noise(150, 340).view("u2")).save(deep := io.BytesIO(), "PNG")
    moving = encoded(save_all=True, append_images=[picture(150, 170)])
    for content in (deep.getvalue(), moving, encoded(transparency=(0, 0, 0)), encoded(size=(9, 9))):
        assert not is_loaded_by_us(content)


def test_an_error_after_the_pixels_is_still_raised():
    content, huge = encoded(), zlib.compress(bytes(PngImagePlugin.MAX_TEXT_CHUNK + 9))
    content = content[:-12] + png_chunk(b"zTXt", b"big\0\0" + huge) + content[-12:]
    assert is_loaded_by_us(content) and "too large" in loaded(content)[0]


@cache
def undamaged():
    return encoded(size=(300, 400))


@settings(max_examples=5 * settings().max_examples)
@given(at=st.floats(0, 1), damage=st.sampled_from(["cut", "zeros", "flip"]), lenient=st.booleans())
def test_any_damage_is_pillows_business(at, damage, lenient, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    content = bytearray(undamaged())
    at = int(at * (len(content) - 1))
    content[at:] = {"cut": b"", "zeros": bytes(len(content) - at)}.get(
        damage, bytes([content[at] ^ 1]) + content[at + 1 :]
    )
    assert not is_loaded_by_us(bytes(content))


def with_a_failing_checksum():
    """The checksums of its chunks hold, and that of its compressed rows does not."""
    rows = bytearray(zlib.compress((b"\0" + b"\x50" * 3 * 170) * 150, 0))
    rows[5000] ^= 0x80
    content = encoded()
    return content[:33] + png_chunk(b"IDAT", bytes(rows)) + content[-12:]


@pytest.mark.parametrize("lenient", [False, True])
def test_a_failing_checksum_is_pillows_business(lenient, monkeypatch, tmp_path):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    (path := tmp_path / "a.png").write_bytes(with_a_failing_checksum())
    assert ("broken data stream" in loaded(path)[0]) != lenient
    assert not is_loaded_by_us(path) and not is_loaded_by_us(path.read_bytes())


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_png_in_the_middle_of_a_file(on_disk, tmp_path):
    first, second = encoded(), io.BytesIO()
    (expected := picture(150, 170, seed=1)).save(second, "PNG")
    (path := tmp_path / "pack").write_bytes(first + second.getvalue())
    hf_fastpatch.enable(pillow=True)
    with open(path, "rb") if on_disk else io.BytesIO(path.read_bytes()) as file:
        file.seek(len(first))
        assert PngImagePlugin.PngImageFile(file).tobytes() == expected.tobytes()


def test_a_long_decode_is_pillows_while_another_thread_runs(monkeypatch):
    small, large = encoded(), encoded(size=(1500, 1500), compress_level=1)
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.current_thread()])
    assert is_loaded_by_us(large)
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.current_thread()] * 2)
    assert is_loaded_by_us(small) and not is_loaded_by_us(large)


@pytest.mark.parametrize("missing", ["kornia_rs", "deflate"])
def test_without_the_faster_decoder(monkeypatch, missing):
    if missing == "deflate":
        monkeypatch.setattr(png, "deflate", None)
    else:
        monkeypatch.setitem(sys.modules, missing, None)
        monkeypatch.setattr(probes, "results", Cache(99))
    assert not is_loaded_by_us(encoded())
    assert_parity(encoded(), clean=Image.open(io.BytesIO(encoded())))


def test_it_loads_no_torch(tmp_path):
    (path := tmp_path / "a.png").write_bytes(encoded())
    code = """
        import sys, hf_fastpatch
        hf_fastpatch.enable(pillow=True)
        from PIL import Image
        Image.open(sys.argv[1]).load()
        assert hf_fastpatch.stats() and "torch" not in sys.modules
    """
    run_python(code, path)
