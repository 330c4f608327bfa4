"""The forms in which files arrive, the files that are hard to read, and the strict switch."""

import base64
import io
import os
import pickle
import warnings
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, ImageOps, ImageSequence, PngImagePlugin, features
from support import (
    Fast,
    Pil,
    Video2,
    assert_parity,
    assert_same,
    budget,
    noise,
    on_white,
    orientation,
    ours,
    picture,
    png_chunk,
    upstream,
)
from transformers import AutoProcessor

from hf_fastpatch import explain, swap_in
from hf_fastpatch.sources.images import files, png


def text(path):
    return base64.b64encode(path.read_bytes()).decode()


def just_written(path):
    (file := io.BytesIO()).write(path.read_bytes())
    return file


FORMS = {
    "path": lambda path: path,
    "file-url": lambda path: path.as_uri(),
    "bare-file-url": lambda path: f"file://{path}",
    "bytes": lambda path: path.read_bytes(),
    "bytearray": lambda path: bytearray(path.read_bytes()),
    "file-object": just_written,
    "datasets-bytes": lambda path: {"bytes": path.read_bytes(), "path": "gone.png"},
    "datasets-path": lambda path: {"bytes": None, "path": str(path)},
    "data-url": lambda path: f"data:image/png;base64,{text(path)}",
    "spaced-base64": lambda path: f"  {text(path)} \n",
    "wrapped-base64": lambda path: base64.encodebytes(path.read_bytes()).decode(),
}


@pytest.fixture
def path(tmp_path):
    picture(56, 84).save(path := tmp_path / "a b.png")
    return path


@pytest.fixture(scope="module")
def pair(checkpoints):
    stock, fast = (AutoProcessor.from_pretrained(checkpoints["qwen2_5_vl"]) for _ in range(2))
    return swap_in(fast), stock


def chat(processor, *content):
    conversation = [{"role": "user", "content": list(content)}]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(conversation, **options)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_by_every_route(form, path, pair):
    clean = picture(56, 84)
    assert_parity(form(path), clean=clean)
    assert_parity([[[form(path)] * 2]], cls=Video2, clean=[[clean] * 2])
    call = {"text": ["<|image_pad|>"], "return_tensors": "pt"}
    assert_same(pair[0](images=form(path), **call), pair[1](images=clean, **call))
    expected = chat(pair[1], {"type": "image", "image": clean})
    assert_same(chat(pair[0], {"type": "image", "image": form(path)}), expected)


def test_messages_from_the_openai_api_and_from_arrow(path, pair):
    url, words = FORMS["data-url"](path), {"type": "text", "text": "Hi"}
    expected = chat(pair[1], {"type": "image", "image": picture(56, 84)}, words)
    blank = dict.fromkeys(("image", "url", "path", "video", "image_url", "text"))
    for content in (
        [{"type": "image_url", "image_url": {"url": url, "detail": "low"}}, words],
        [{"type": "image_url", "image_url": url}, words],
        [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "Hi"}],
        [{**blank, "type": "image", "image": FORMS["datasets-bytes"](path)}, {**blank, **words}],
        [{**blank, "type": "image_url", "image_url": {"url": url}}, {**blank, **words}],
    ):
        assert_same(chat(pair[0], *content), expected)


def test_a_fetched_file_is_what_was_there_when_it_was_fetched(path):
    fetched = ours().fetch_images(str(path))
    picture(30, 30, seed=1).save(path)
    assert_parity(fetched, clean=picture(56, 84))


def test_counting_tokens_decodes_nothing(tmp_path, monkeypatch):
    picture().save(path := tmp_path / "a.jpg", exif=orientation(6))
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    assert explain(ours(), path)[0].size == (70, 45)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P", "1"])
@pytest.mark.parametrize("turn", [1, 3, 6, 7])
@pytest.mark.sweep(keep_one_in=5)
def test_png_on_both_decoders(engine, threads, tmp_path, mode, turn, monkeypatch):
    image = Image.fromarray(noise(70, 131, 4)).convert(mode)
    image.save(path := tmp_path / "a.png", exif=orientation(turn))
    upright = on_white(ImageOps.exif_transpose(Image.open(path)))
    quick, decode = [], png.decode_plain
    monkeypatch.setattr(png, "decode_plain", lambda *a: quick.append(decode(*a)) or quick[-1])
    assert_parity(path, engine, clean=upright)
    assert [pixels is not None for pixels in quick] == [mode in ("RGB", "RGBA", "L")]
    torch.set_num_threads(3)
    assert_parity([path] * 3, engine, Pil, clean=[upright] * 3)
    assert len(quick) == 1


def test_a_turned_file_in_several_blocks_of_pillows_memory(engine, tmp_path):
    picture(300, 401).save(path := tmp_path / "a.jpg", exif=orientation(8))
    upright = np.array(ImageOps.exif_transpose(Image.open(path)))
    before = Image.core.get_block_size(), Image.core.get_alignment()
    Image.core.set_block_size(1 << 16)
    Image.core.set_alignment(64)
    try:
        assert_parity(path, engine, clean=upright)
        assert_parity(picture(300, 401), engine)
    finally:
        Image.core.set_block_size(before[0])
        Image.core.set_alignment(before[1])


@pytest.mark.parametrize("kept", [0.5, 0.98])
def test_a_png_that_is_cut_short_is_refused(path, kept):
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(OSError, match=r"a b\.png.*truncated"):
        ours()(path)


@pytest.mark.parametrize("place", [33, -12], ids=["before", "after"])
@pytest.mark.parametrize("kind", [b"zTXt", b"iCCP"])
def test_a_png_with_a_huge_chunk(path, kind, place):
    data, huge = path.read_bytes(), zlib.compress(b"x" * (PngImagePlugin.MAX_TEXT_CHUNK + 9))
    path.write_bytes(data[:place] + png_chunk(kind, b"workflow\0\0" + huge) + data[place:])
    for cls in (Fast, Pil):
        assert_parity(path, cls=cls, clean=picture(56, 84))


@pytest.mark.parametrize("cls", [Fast, Pil])
def test_an_orientation_that_is_only_in_xmp_is_upstreams_business(cls, tmp_path):
    xmp, text_chunks = '<x tiff:Orientation="6"/>', PngImagePlugin.PngInfo()
    text_chunks.add_itxt("XML:com.adobe.xmp", xmp)
    picture().save(tmp_path / "a.jpg", xmp=xmp.encode())
    picture().save(tmp_path / "a.png", pnginfo=text_chunks)
    assert_parity([str(tmp_path / "a.jpg"), str(tmp_path / "a.png")], cls=cls)


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.jpg", "CMYK"), ("a.png", "P"), ("a.png", "1"), ("a.gif", "P"), ("a.avif", "RGB")],
)
def test_rarer_opaque_files_give_upstreams_result(tmp_path, name, mode):
    if name == "a.avif" and not features.check("avif"):
        pytest.skip("this Pillow has no AVIF")
    picture().convert(mode).save(path := tmp_path / name)
    try:
        expected = upstream()(str(path))
    except RuntimeError:
        expected = upstream()(Image.open(path))
    assert_same(ours()(path), expected)


def test_what_pillow_declines_goes_to_upstreams_loader():
    heic = b"\0\0\0\x18ftypheic" + bytes(40)
    loader = files.Loader("upstream", None, lambda content: {heic: "its picture"}[content])
    assert files.open_image(heic, loader) == "its picture"
    with pytest.raises(OSError, match=r"HEIC.*pip install pillow-heif"):
        ours()(heic)


@pytest.mark.parametrize("source", ["A" * 41, "data:image/png;base64,AAAA", "A" * 64])
def test_bad_base64_is_the_clients_fault(source):
    with pytest.raises(ValueError) as caught:
        ours()(source)
    assert not isinstance(caught.value, OSError)


@pytest.mark.parametrize("cls", [Fast, Pil])
@pytest.mark.parametrize("content", [None, b"<html>", "half"])
def test_the_except_that_catches_upstreams_error_catches_ours(cls, path, content):
    half = path.read_bytes()[:2000]
    path.unlink() if content is None else path.write_bytes(half if content == "half" else content)
    with pytest.raises(Exception) as theirs:
        upstream(cls)(str(path))
    with pytest.raises(theirs.type, match=r"a b\.png") as mine:
        ours(cls)(str(path))
    assert type(pickle.loads(pickle.dumps(mine.value))) is mine.type


def test_an_error_keeps_a_urls_secrets(served, path):
    url = served(path.with_name("missing.png")).replace("//", "//me:secret@") + "?key=secret"
    with pytest.raises(OSError, match=r"missing\.png") as caught:
        ours()(url)
    assert "secret" not in str(caught.value)


def test_an_image_over_pillows_guard_names_the_limit(path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(Image.DecompressionBombError, match=r"2,000 pixels.*MAX_IMAGE_PIXELS"):
        ours()(path)


def test_the_pages_of_a_tiff(tmp_path):
    page, path = picture(60, 80), tmp_path / "a.tiff"
    page.save(path, save_all=True, append_images=[page.reduce(2), page.reduce(4)])
    assert_parity(path, clean=page)
    page.save(path, save_all=True, append_images=[page.reduce(4), picture(80, 60)])
    with pytest.raises(ValueError, match=r"a\.tiff is a TIFF of 2 pages.*ImageSequence"):
        ours()(path)
    assert_parity([page.copy() for page in ImageSequence.Iterator(Image.open(path))])


def said(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [str(w.message) for w in caught if "hf_fastpatch" in str(w.message)]


def test_a_difference_is_told_once_and_only_if_it_changes_the_result(tmp_path):
    rgba = noise(45, 70, 4)
    Image.fromarray(rgba).save(marks := tmp_path / "marks.png")
    Image.fromarray(rgba).convert("RGB").convert("RGBA").save(opaque := tmp_path / "opaque.png")
    rgba[..., :3] = 255
    Image.fromarray(rgba).save(white := tmp_path / "white.png")
    picture().save(turned := tmp_path / "turned.jpg", exif=orientation(6))
    assert not said(lambda: ours(Pil)([opaque, white, turned]))
    (message,) = said(lambda: ours(Pil)([opaque, marks, marks]))
    assert "marks.png has transparency" in message and "HF_FASTPATCH_STRICT=1" in message


@pytest.mark.parametrize("cls", [Fast, Pil])
def test_the_strict_switch_gives_upstreams_numbers(cls, tmp_path, monkeypatch):
    deep = Image.fromarray(noise(45, 140).view(np.uint16))
    Image.fromarray(noise(45, 70, 4)).save(tmp_path / "clear.png")
    picture().save(tmp_path / "turned.webp", exif=orientation(6))
    picture().save(tmp_path / "plain.png")
    picture().save(tmp_path / "a.bmp")
    monkeypatch.setenv("HF_FASTPATCH_STRICT", "1")
    inputs = [deep, *(os.fspath(tmp_path / n) for n in ("clear.png", "turned.webp", "plain.png"))]
    assert not said(lambda: assert_parity(inputs, cls=cls))
    assert_parity(tmp_path / "a.bmp", cls=cls, clean=picture())


@pytest.mark.parametrize("cls", [Fast, Pil])
def test_an_rgba_array_follows_upstream_or_else_goes_on_white(cls, engine):
    rgba = noise(45, 70, 4)
    try:
        expected = upstream(cls)(rgba)
    except ValueError:
        expected = upstream(cls)(on_white(Image.fromarray(rgba)))
    assert_same(ours(cls)(rgba), expected)


def test_transparent_frames_go_on_white(engine):
    frame = Image.fromarray(noise(56, 84, 4))
    config = budget(1, 10**6)
    assert_parity([frame] * 2, engine, Video2, config, clean=[on_white(frame)] * 2)
