"""Files that are damaged, ambiguous, dangerous or huge, and odd spellings of base64."""

import base64
import io
import os
import struct
import warnings
import zlib
from urllib.parse import quote

import numpy as np
import PIL
import pytest
import torch
from PIL import EpsImagePlugin, Image, ImageFile
from support import (
    Fast,
    Pil,
    assert_parity,
    assert_same,
    linux_only,
    noise,
    ours,
    picture,
    png_chunk,
    upstream,
)

from hf_fastpatch.processors.inputs.images import loader_for
from hf_fastpatch.sources.images.files import open_image

both = pytest.mark.parametrize("cls", [Fast, Pil])
RAMP = np.tile(np.linspace(0, 1, 70), (45, 1))


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def encoded(content):
    return base64.b64encode(content).decode()


def png(rows, size=(70, 45), depth=8, colour=2, interlace=0, edit=lambda stream: [stream]):
    """`edit` turns the compressed rows into the contents of their chunks."""
    header = struct.pack(">IIBBBBB", *size, depth, colour, 0, 0, interlace)
    stream = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    body = b"".join(png_chunk(b"IDAT", part) for part in edit(stream))
    chunks = png_chunk(b"IHDR", header) + body + png_chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


def interlaced_rows(pixels):
    passes = zip(
        (0, 0, 4, 0, 2, 0, 1),
        (8, 8, 8, 4, 4, 2, 2),
        (0, 4, 0, 2, 0, 1, 0),
        (8, 8, 4, 4, 2, 2, 1),
        strict=True,
    )
    return [row for top, down, left, across in passes for row in pixels[top::down, left::across]]


def said(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [str(w.message) for w in caught if "hf_fastpatch" in str(w.message)]


def theirs_or_none(cls, content):
    try:
        return upstream(cls)(encoded(content))
    except (OSError, ValueError, RuntimeError):
        return None


def flipped(stream):
    """Noise is stored without compression, so only the stream's checksum shows this."""
    return stream[:500] + bytes([stream[500] ^ 0x80]) + stream[501:]


PIXELS = noise(45, 70, 3)
WHOLE = png(PIXELS)
SMOOTH = saved(picture(8, 8).resize((112, 112)), "PNG")
DAMAGED = {
    "zero-tail": SMOOTH[: len(SMOOTH) // 2].ljust(len(SMOOTH), b"\0"),
    "stored-zero-tail": WHOLE[:-500].ljust(len(WHOLE), b"\0"),
    "half-the-rows": png(PIXELS[:20]),
    "no-last-row": png(PIXELS[:-1]),
    "interlaced": png(interlaced_rows(PIXELS)[:-1], interlace=1),
    "flipped-bit": png(PIXELS, edit=lambda stream: [flipped(stream)]),
    "grey-flipped-bit": png(PIXELS[..., 0], colour=0, edit=lambda stream: [flipped(stream)]),
}


@pytest.fixture(params=["kornia", "pillow", "no-libdeflate"])
def files(request, monkeypatch):
    """As many files in one call as choose each PNG decoder."""
    if request.param == "no-libdeflate":
        monkeypatch.setattr("hf_fastpatch.sources.images.png.deflate", None)
    torch.set_num_threads(count := 3 if request.param == "pillow" else 1)
    return count


@pytest.mark.parametrize("content", DAMAGED.values(), ids=DAMAGED)
def test_a_png_that_lost_rows_is_refused_by_both_decoders(content, files):
    with pytest.raises(OSError, match=r"cannot read a file of.*complete image file"):
        ours()([content] * files)


@pytest.mark.parametrize("files", ["kornia", "pillow"], indirect=True)
def test_a_checksum_that_pillow_does_not_reach_is_verified(files, tmp_path):
    content = png(PIXELS, edit=lambda stream: [flipped(stream)[:-4], stream[-4:]])
    assert not np.array_equal(Image.open(io.BytesIO(content)), PIXELS)
    (path := tmp_path / "a.png").write_bytes(content)
    with pytest.raises(OSError, match=r"a\.png.*damaged"):
        ours()([path] * files)


@pytest.mark.parametrize("black", [False, True])
@pytest.mark.parametrize(
    "fault", ["none", "checksum", "no-end", "interlaced", "surplus", "no-checksum", "late-header"]
)
def test_a_png_with_all_its_rows_is_read_by_both_decoders(fault, black, files):
    pixels = PIXELS.copy()
    pixels[-1] *= not black
    whole = png(pixels)
    content = {
        "none": whole,
        "checksum": whole[:-16] + bytes(4) + whole[-12:],
        "no-end": whole[:-12],
        "interlaced": png(interlaced_rows(pixels), interlace=1),
        "surplus": png([*pixels, *pixels[:2]]),
        "no-checksum": png(pixels, edit=lambda stream: [stream[:-4]]),
        "late-header": whole[:8] + png_chunk(b"tEXt", b"a\0" + b"\x08" * 30) + whole[8:],
    }[fault]
    assert_parity([content] * files, clean=[Image.fromarray(pixels)] * files)


def test_a_lenient_pillow_decides_what_a_failed_checksum_gives(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    content = DAMAGED["flipped-bit"]
    assert_parity(content, clean=Image.open(io.BytesIO(content)))


def test_the_switches_let_a_short_png_through(monkeypatch):
    content = DAMAGED["half-the-rows"]
    with monkeypatch.context() as patch:
        patch.setenv("HF_FASTPATCH_STRICT", "1")
        assert_parity(encoded(content), cls=Pil)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert_parity(content, clean=Image.open(io.BytesIO(content)))


def signed_tiff(values):
    unsigned = values.view(f"u{values.itemsize}")
    return saved(Image.fromarray(unsigned), "TIFF", tiffinfo={339: 2})


UNSCALED = {
    "float": (saved(Image.fromarray(RAMP.astype("f4")), "TIFF"), 0, 1),
    "32-bit": (saved(Image.fromarray((RAMP * 10**6).astype("i4")), "TIFF"), 0, 10**6),
    "signed-16": (signed_tiff((RAMP * 2000 - 1000).astype("i2")), -1000, 1000),
    "signed-8": (signed_tiff((RAMP * 254 - 127).astype("i1")), -127, 127),
}


@both
@pytest.mark.parametrize(("content", "black", "white"), UNSCALED.values(), ids=UNSCALED)
def test_values_on_no_known_scale_are_refused_with_advice_that_works(cls, content, black, white):
    with pytest.raises(OSError, match="which are black and white") as caught:
        ours(cls)(content)
    names = {"PIL": PIL, "numpy": np, "path": io.BytesIO(content), "black": black, "white": white}
    advised = eval(str(caught.value).split("`")[1], names)
    assert np.abs(np.asarray(advised) - RAMP * 255).max() < 3
    assert_parity(advised, cls=cls)


@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_wide_values_are_upstreams_if_they_are_bytes_or_under_strict(dtype, monkeypatch):
    assert_parity(encoded(saved(Image.fromarray((RAMP * 255).astype(dtype)), "TIFF")), cls=Pil)
    monkeypatch.setenv("HF_FASTPATCH_STRICT", "1")
    assert_parity(encoded(saved(Image.fromarray((RAMP * 999).astype(dtype)), "TIFF")), cls=Pil)


def small_frame_gif(**options):
    content = bytearray(saved(picture().quantize(16), "GIF", **options))
    content[6:10], content[11] = struct.pack("<HH", 100, 80), 5
    return bytes(content)


@both
def test_a_gif_whose_frame_is_smaller_than_its_canvas(cls):
    assert not said(lambda: assert_parity(encoded(small_frame_gif()), cls=cls))
    clear = small_frame_gif(transparency=3)
    (message,) = said(lambda: ours(cls)(clear))
    assert "canvas" in message


@both
@pytest.mark.parametrize("dtype", ["<u2", ">u2"])
def test_a_pillow_image_of_bytes_in_sixteen_bits_is_upstreams(cls, dtype):
    image = Image.fromarray(noise(45, 70).astype(dtype))
    assert not said(lambda: assert_parity(image, cls=cls))


def deep_tiff(samples):
    tags = {256: 70, 257: 45, 258: 16, 262: 2, 273: 98, 277: 3, 279: samples.size * 2}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0\x08\0\0\0\x07\0" + entries + bytes(4) + samples.astype("<u2").tobytes()


def deep_files(samples):
    """A colour picture and its first band, in each way of storing 16 bits."""
    grey, opaque = samples[..., 0], np.full((45, 70), 65535)
    return {
        "grey-png": png(grey.astype(">u2"), depth=16, colour=0),
        "grey-tiff": saved(Image.fromarray(grey), "TIFF"),
        "grey-pgm": saved(Image.fromarray(grey), "PPM"),
        "grey-alpha": png(np.dstack([grey, opaque]).astype(">u2"), depth=16, colour=4),
        "png": png(samples.astype(">u2"), depth=16),
        "alpha": png(np.dstack([samples, opaque]).astype(">u2"), depth=16, colour=6),
        "tiff": deep_tiff(samples),
    }


SHALLOW = deep_files(PIXELS.astype(np.uint16))


@both
@pytest.mark.parametrize("kind", SHALLOW)
def test_a_file_of_bytes_in_sixteen_bits_gives_its_picture(cls, kind):
    clean = Image.fromarray(PIXELS[..., 0] if "grey" in kind else PIXELS)
    messages = said(lambda: assert_parity(SHALLOW[kind], cls=cls, clean=clean))
    theirs, right = theirs_or_none(cls, SHALLOW[kind]), upstream(cls)(clean)
    misread = theirs is not None and not np.array_equal(theirs.pixel_values, right.pixel_values)
    assert ["stored in 16 bits" in message for message in messages] == [True] * misread


@pytest.mark.parametrize("kind", [*SHALLOW, "grey-pillow"])
def test_twelve_bits_in_sixteen_are_told_once(kind):
    samples = np.dstack([RAMP * 4095] * 3).astype(np.uint16)
    source = deep_files(samples).get(kind) or Image.fromarray(samples[..., 0])
    clean = Image.fromarray((samples >> 8).astype(np.uint8))
    messages = said(lambda: assert_parity([source] * 2, clean=[clean] * 2))
    (message,) = [message for message in messages if "nearly black" in message]
    assert "between 0 and 4095" in message


@linux_only
def test_only_regular_files_of_a_stated_size_are_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.jpg")
    for path in (pipe, str(pipe), pipe.as_uri(), os.devnull):
        with pytest.raises(ValueError, match="not a regular file"):
            ours()(path)
    with open(sparse := tmp_path / "sparse.jpg", "wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(OSError, match=r"sparse\.jpg.*2 GiB"):
        ours()(sparse)


def in_iptc(content):
    fields = {(3, 60): b"\1\0", (3, 20): b"\x46", (3, 30): b"\x2d", (3, 120): b"\5"}
    fields[8, 10] = content
    return b"".join(struct.pack(">BBBH", 28, *tag, len(v)) + v for tag, v in fields.items())


@both
@pytest.mark.parametrize("strict", ["0", "1"])
@pytest.mark.parametrize("wrap", [bytes, in_iptc])
def test_postscript_starts_no_program(cls, strict, wrap, monkeypatch):
    started = []
    monkeypatch.setattr(EpsImagePlugin, "Ghostscript", lambda *a, **k: started.append(a))
    monkeypatch.setenv("HF_FASTPATCH_STRICT", strict)
    with pytest.raises(ValueError, match=r"PostScript.*convert it"):
        ours(cls)("data:image/png;base64," + encoded(wrap(saved(picture(), "EPS"))))
    assert not started


def claiming(kind, width, height):
    if kind == "PNG":
        return png(PIXELS, (width, height))
    content = saved(picture(), "JPEG")
    return content.replace(struct.pack(">BHH", 8, 45, 70), struct.pack(">BHH", 8, height, width))


@both
@pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_the_pixel_guard_is_lifted_only_where_upstream_has_none(cls, kind, monkeypatch):
    loader, photo = loader_for(cls._upstream), claiming(kind, 16320, 12240)
    if isinstance(loader.decode(WHOLE), torch.Tensor):
        assert open_image(photo, loader).size == (16320, 12240)
        with pytest.raises(Image.DecompressionBombError, match="268,435,456 pixels"):
            open_image(claiming(kind, 16385, 16384), loader)
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 90_000_000)
    with pytest.raises(Image.DecompressionBombError, match="Pillow's guard"):
        open_image(photo, loader)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 20000 * 20000)
    assert open_image(claiming(kind, 20000, 20000), loader).size == (20000, 20000)


@pytest.mark.parametrize("extra", range(3))
def test_other_spellings_of_base64(extra):
    text = encoded(WHOLE + bytes(extra))
    safe, expected = text.replace("+", "-").replace("/", "_"), upstream()(text)
    for spelling in (text.rstrip("="), safe, safe.rstrip("="), quote(text, safe="")):
        for prefix in ("", "data:image/png;base64,"):
            assert_same(ours()(prefix + spelling), expected)


@pytest.mark.parametrize("extra", range(4))
def test_a_mistyped_path_that_could_be_base64(extra):
    with pytest.raises(ValueError, match=r"my_photos.*no such file exists"):
        ours()("my_photos/of-last-summer/at_the_beach" + "x" * extra)


@both
@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "it is empty"), (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull")],
)
def test_what_stands_in_a_files_place_is_named(cls, content, cause, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(Exception) as theirs:
        upstream(cls)(str(path))
    with pytest.raises(theirs.type, match=rf"a\.jpg.*{cause}"):
        ours(cls)(str(path))
