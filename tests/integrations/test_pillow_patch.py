"""`enable(pillow=True)` gives Pillow's bytes and attributes, from our kernel where it can."""

import inspect
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import Pil, assert_engine, noise, ours, pattern, picture, run_python, seeds

import hf_fastpatch
from hf_fastpatch.common import probes
from hf_fastpatch.common.caching import Cache
from hf_fastpatch.engines.native import pillow_resize as ops

PILLOWS = Image.Image.resize
LARGE = picture(300, 400)
FILTERS = 1, 2, 3
BAD_BOXES = (-1, 0, 400, 300), (0, 0, 400.5, 300), (400, 300, 0, 0), (0, 0, 400), "abcd"


def kernel_calls(patch):
    calls, resize_image = [], ops.resize_image

    def recorded(*args):
        calls.append(resize_image(*args))
        return calls[-1]

    patch.setattr(ops, "resize_image", recorded)
    return calls


def outcome(resize, image, *args, **kwargs):
    try:
        result = resize(image, *args, **kwargs)
    except Exception as error:
        return type(error), str(error)
    attributes = {name: value for name, value in vars(result).items() if name != "_im"}
    assert result.info is not image.info
    # Even the padding byte can be seen, through Arrow or a raw export.
    data = result.tobytes("raw", "RGBX" if result.mode == "RGB" else result.mode)
    return type(result), attributes, data


def check(make_image, *args, fast, **kwargs):
    with pytest.MonkeyPatch.context() as patch, hf_fastpatch.enable(pillow=True):
        calls = kernel_calls(patch)
        actual = outcome(Image.Image.resize, make_image(), *args, **kwargs)
    assert any(calls) == fast
    assert actual == outcome(PILLOWS, make_image(), *args, **kwargs)


def opened(format="JPEG", cut=None):
    LARGE.save(file := io.BytesIO(), format, dpi=(300, 300))
    return Image.open(io.BytesIO(file.getvalue()[:cut]))


@given(
    st.tuples(st.integers(256, 420), st.integers(256, 420)),
    st.tuples(st.integers(16, 255), st.integers(16, 600)),
    st.booleans(),
    st.sampled_from([None, *FILTERS, *map(Image.Resampling, FILTERS)]),
    st.sampled_from(["noise", "saturated", "bars"]),
    seeds,
)
def test_random_sizes(size, resized, turned, resample, kind, seed):
    image = Image.fromarray(pattern(kind, *size, seed))
    check(image.copy, resized[::-1] if turned else resized, resample, fast=True)


def in_mode(mode, height, width, seed=0):
    return Image.frombytes(mode, (width, height), noise(height, width, len(mode), seed=seed))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
@pytest.mark.parametrize("seed", range(12))
def test_modes_and_boxes(mode, seed):
    random = np.random.default_rng(seed)
    image = in_mode(mode, *random.integers(1000, 1200, 2).tolist(), seed)
    size = random.integers(16, 1300, 2).tolist()
    size[0] = image.width if seed % 4 == 1 else size[0]
    margins = random.uniform(0, 100, 4) * random.integers(0, 2, 4)
    box = (np.array([0, 0, *image.size]) + margins * [1, 1, -1, -1]).tolist()
    check(image.copy, size, FILTERS[seed % 3], box if seed % 4 else None, fast=True)


@given(
    st.tuples(st.integers(16, 500), st.integers(16, 500)),
    st.tuples(st.floats(0, 20), st.floats(0, 20), st.floats(380, 400), st.floats(280, 300)),
    st.sampled_from(FILTERS),
)
def test_random_boxes(size, box, resample):
    is_a_crop = np.allclose(np.subtract(box[2:], box[:2]), size, rtol=0, atol=0.01)
    check(LARGE.copy, size, resample, box, fast=not is_a_crop)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
@pytest.mark.parametrize("gap", [1, 1.1, 2.0, 3])
def test_reducing_gap(mode, gap):
    image = in_mode(mode, 2003, 2101)
    check(image.copy, (901, 640), 1, (3.5, 0, 2100, 1999.9), gap, fast=True)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("options", [{}, {"resample": 1}, {"reducing_gap": None}], ids=str)
@pytest.mark.parametrize("side", [200, 333, 900])
def test_thumbnail(format, options, side, monkeypatch):
    picture(1101, 1403).save(file := io.BytesIO(), format, compress_level=0)
    actual, expected = (Image.open(io.BytesIO(file.getvalue())) for _ in range(2))
    calls = kernel_calls(monkeypatch)
    with hf_fastpatch.enable(pillow=True):
        actual.thumbnail((side, side), **options)
    expected.thumbnail((side, side), **options)
    assert any(calls)
    assert actual == expected


def test_lanczos_weights_on_many_size_pairs():
    random = np.random.default_rng(0)
    for inputs, outputs in random.integers(2, 2500, (600, 2)).tolist():
        image = picture(8, inputs, outputs)
        actual = ops.resize_image(image, (8, outputs), "lanczos")
        assert actual.tobytes() == PILLOWS(image, (outputs, 8), 1).tobytes(), (inputs, outputs)


@pytest.mark.parametrize("size", [(400, 100), (100, 300), [640, 480]])
def test_each_engine(engine, size):
    check(LARGE.copy, size=size, reducing_gap=None, fast=engine != "portable")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP", "TIFF"])
def test_a_file_that_is_not_loaded_yet(format):
    check(lambda: opened(format), (200, 100), fast=True)


def test_images_of_several_memory_blocks():
    check(lambda: Image.fromarray(np.tile(LARGE, (8, 5, 1))), (2100, 2300), fast=True)


@pytest.mark.parametrize(
    "call",
    [
        {"size": (400, 300)},
        {"size": np.array([200, 100])},
        {"size": (200, 100), "resample": Image.Resampling.HAMMING},
        {"size": (200, 100), "resample": Image.Resampling.NEAREST},
        {"size": (380, 280), "box": (1, 2, 381, 282)},
        *({"size": (200, 100), "box": box} for box in BAD_BOXES),
        *({"size": (200, 100), "reducing_gap": gap} for gap in (0.5, "2", float("nan"))),
        {"size": (50, 40), "reducing_gap": 2.0},
        *({"size": size} for size in [(0, 9), (-50, 50), (50.0, 50), (50,), (50,) * 3, 50, None]),
        *({"size": (200, 100), "resample": bad} for bad in (99, 3.0, "bicubic", [])),
        {"size": (200, 100), "unknown": None},
        {},
    ],
    ids=str,
)
def test_other_calls_and_their_errors_are_pillows(call):
    check(LARGE.copy, fast=False, **call)


def closed():
    image = LARGE.copy()
    image.close()
    return image


def shrinks_as_it_loads():
    image = LARGE.copy()

    def load():
        image.im, image._size = LARGE.reduce(2).im, (200, 150)

    image.load = load
    return image


@pytest.mark.parametrize(
    "make_image",
    [
        *(lambda mode=mode: LARGE.convert(mode) for mode in ("L", "CMYK", "YCbCr", "F")),
        lambda: picture(120, 160),
        lambda: picture(5000, 16),
        lambda: opened(cut=5000),
        closed,
        shrinks_as_it_loads,
    ],
)
def test_other_images_and_their_errors_are_pillows(make_image):
    check(make_image, (100, 80), fast=False)


def test_it_is_asked_for_and_undone():
    hf_fastpatch.enable()
    assert Image.Image.resize is PILLOWS
    for _ in range(2):
        hf_fastpatch.enable(pillow=True)
    assert Image.Image.resize.__wrapped__ is PILLOWS
    assert inspect.signature(Image.Image.resize) == inspect.signature(PILLOWS)
    hf_fastpatch.disable()
    assert Image.Image.resize is PILLOWS


def test_a_wrong_kernel_is_caught_against_the_real_pillow(monkeypatch):
    monkeypatch.setattr(ops, "_resized", lambda *args: Image.new("RGB", args[3][::-1]))
    monkeypatch.setattr(probes, "results", Cache(99))
    monkeypatch.setattr("hf_fastpatch.report.messages._said", {})
    with pytest.warns(UserWarning, match="self-check"):
        check(LARGE.copy, (200, 100), fast=False)


def test_the_checks_of_a_first_call_never_meet_the_patch(monkeypatch):
    hf_fastpatch.enable(pillow=True)
    calls = kernel_calls(monkeypatch)
    # Patches this large make the probes large enough for the kernel.
    assert_engine(ours(Pil, patch_size=41), picture())
    assert not calls


def test_a_script_that_only_uses_pillow_loads_no_torch():
    run_python("""
        import sys, hf_fastpatch
        hf_fastpatch.enable(pillow=True)
        from PIL import Image
        Image.new("RGB", (400, 300)).resize((200, 100))
        assert "hf_fastpatch._core" in sys.modules
        assert not {"torch", "transformers"} & set(sys.modules)
    """)
