"""Byte equality with the installed upstream image processors."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import (
    ALPAMAYO,
    ARRAY_LAYOUTS,
    QWEN2,
    QWEN3,
    SIZE_PER_CALL,
    TORCH_HAS_LANCZOS,
    TRANSFORMERS,
    Fast,
    Pil,
    assert_parity,
    assert_same,
    budget,
    call_settings,
    noise,
    on_white,
    ours,
    pattern,
    picture,
    pictures,
    upstream,
)

from hf_fastpatch import explain
from hf_fastpatch.engines.native.axes import byte_resize
from hf_fastpatch.engines.native.core import INSTRUCTION_SETS, core
from hf_fastpatch.sources.views import view_of

both = pytest.mark.parametrize("cls", [Fast, Pil])
FLOAT_LAYOUTS = {
    name: lambda pixels, layout=layout: layout(pixels.astype(np.float32) / np.float32(1.7) - 9)
    for name, layout in ARRAY_LAYOUTS.items()
}


@both
@given(images=st.lists(pictures(), min_size=1, max_size=3), settings=call_settings())
@pytest.mark.sweep(keep_one_in=5)
def test_any_batch_with_any_settings(cls, engine, threads, images, settings):
    assert_parity(images, engine, cls, SIZE_PER_CALL, **settings)


@given(images=st.lists(pictures(FLOAT_LAYOUTS), min_size=1, max_size=3), settings=call_settings())
@pytest.mark.sweep(keep_one_in=5)
def test_float32(engine, threads, images, settings):
    assert_parity(images, engine, Fast, SIZE_PER_CALL, **settings)


@pytest.mark.platforms
def test_float32_infinities_spread_as_upstreams_do(engine):
    pixels = noise(3, 168, 252).astype(np.float32)
    pixels[:, 50::31, 40::37] = np.inf
    settings = {
        "config": SIZE_PER_CALL,
        **budget(1, 56 * 84),
    }  # by exactly 3, so some weights are 0
    actual = ours(config=settings.pop("config"))(pixels, **settings)["pixel_values"]
    expected = upstream(config=SIZE_PER_CALL)(pixels, **settings)["pixel_values"]
    assert actual.isnan().any()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@both
@pytest.mark.parametrize(
    ("height", "width", "fewest", "most"),
    [
        (1, 1, 3136, 10**6),
        (2, 2, 500_000, 10**6),
        (2, 399, 3136, 10**6),
        (1500, 8, 784, 3136),
        (1100, 1700, 1, 784),
        (30, 5900, 1, 784),
        (56, 84, 1, 10**6),
        (56, 90, 1, 10**6),
        (61, 84, 1, 10**6),
    ],
)
def test_extreme_sizes(cls, engine, threads, height, width, fewest, most):
    image = Image.fromarray(pattern("saturated", height, width, 1))
    # The older Pillow-based processor takes a first side of 1 for the channels.
    kwargs = {"input_data_format": "channels_last"} if cls is Pil else {}
    assert_parity(image, engine, cls, SIZE_PER_CALL, **budget(fewest, most), **kwargs)


@pytest.mark.platforms
@both
@pytest.mark.parametrize("scale", [3.9, 4.1, 7.9, 8.3, 12.5, 16.4, 31, 33, 70])
def test_each_way_of_splitting_taps_over_lanes(cls, engine, scale):
    pixels = pattern("saturated", int(28 * scale) + 1, int(56 * scale) + 3, 2)
    assert_parity(pixels, engine, cls, SIZE_PER_CALL, **budget(1, 28 * 57))


@both
@pytest.mark.sweep(keep_one_in=5)
def test_twelve_megapixels_in_several_pillow_blocks(cls, engine):
    torch.set_num_threads(2)
    assert_parity(picture(3024, 4032), engine, cls, {**QWEN2, "max_pixels": 1003520})


@both
@pytest.mark.parametrize("config", [QWEN2, QWEN3, ALPAMAYO], ids=["qwen2", "qwen3", "alpamayo"])
def test_photographs(cls, engine, config):
    data = pytest.importorskip("skimage.data")
    photos = [data.astronaut(), data.chelsea(), data.coffee()]
    assert_parity([*map(Image.fromarray, photos), data.rocket()], engine, cls, config)


def test_alpamayo(engine):
    result = assert_parity(list(torch.from_numpy(noise(16, 3, 1080, 1920))), engine, Fast, ALPAMAYO)
    assert result["pixel_values"].shape == (11520, 1536)
    assert result["image_grid_thw"].tolist() == [[1, 20, 36]] * 16
    assert explain(ours(Fast, ALPAMAYO), picture(1080, 1920))[0].resized == (320, 576)


def test_qwen2_5_vl_and_its_patch_order(engine):
    result = assert_parity(picture(1365, 2048), engine)
    assert result["pixel_values"].shape == (14308, 1176)
    assert result["image_grid_thw"].tolist() == [[1, 98, 146]]

    numbers = np.arange(98 * 146).reshape(98, 146).repeat(14, 0).repeat(14, 1)
    labelled = np.dstack([numbers % 256, numbers // 256, numbers * 0]).astype(np.uint8)
    rows = ours()(labelled, do_rescale=False, do_normalize=False)["pixel_values"].long()
    assert (rows[:8, 0] + 256 * rows[:8, 392]).tolist() == [0, 1, 146, 147, 2, 3, 148, 149]


@both
@pytest.mark.parametrize(
    "mode", ["1", "L", "LA", "P", "PA", "RGBA", "RGBX", "CMYK", "YCbCr", "HSV", "I", "F"]
)
def test_pillow_modes(cls, engine, mode):
    image = Image.fromarray(noise(45, 70, 4)).convert("RGB" if "A" not in mode else "RGBA")
    assert_parity((image.convert("P") if mode == "PA" else image).convert(mode), engine, cls)


@both
@pytest.mark.parametrize("mode", ["RGB", "L", "P"])
def test_transparency_by_colour_key(cls, mode):
    image = picture().convert(mode)
    image.info["transparency"] = image.getpixel((3, 3))
    assert_parity(image, cls=cls)


def test_pillow_images_on_borrowed_memory(engine):
    pixels = noise(40, 50, 4)
    assert_parity(Image.frombuffer("RGBX", (50, 40), pixels, "raw", "RGBX", 0, -1), engine)
    assert_parity(Image.fromarrow(picture(40, 50), "RGB", (50, 40)), engine)


@pytest.mark.platforms
@both
def test_batch_shapes(cls, engine):
    a, b, c = picture(), picture(90, 33, 1), picture(45, 70, 2)
    for images in ([[a, b], [], [c]], noise(2, 40, 50, 3), [noise(2, 3, 40, 50)] * 2, [a, a]):
        assert_parity(images, engine, cls)


@pytest.mark.platforms
@both
def test_without_resizing(cls, engine, threads):
    assert_parity([picture(56, 84), noise(3, 28, 140)], engine, cls, do_resize=False)


@both
@pytest.mark.parametrize("data_format", ["channels_first", "channels_last", None])
def test_ambiguous_layout(cls, data_format):
    assert_parity(noise(3, 40, 3), cls=cls, input_data_format=data_format)


@pytest.mark.parametrize(
    "kwargs",
    [
        {"min_pixels": 9000, "max_pixels": 12000},
        {"max_pixels": 2000},
        {"min_pixels": 40000},
        {"image_mean": 0.4, "image_std": 0.2},
        {"do_convert_rgb": False},
        {"device": "cpu"},
        {"disable_grouping": True},
        pytest.param(
            {"return_tensors": "np"},
            marks=pytest.mark.skipif(TRANSFORMERS < (5, 4), reason="upstream refuses it"),
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("config", [QWEN2, QWEN3], ids=["qwen2", "qwen3"])
def test_other_arguments(kwargs, config):
    assert_parity([picture(), picture(80, 80)], config=config, **kwargs)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_equal_constants_of_different_types(dtype):
    for number in (float, np.float64, np.float32):
        constants = {k: list(map(number, QWEN2[k])) for k in ("image_mean", "image_std")}
        assert_parity(noise(45, 70, 3).astype(dtype), config=QWEN2 | constants)


@both
def test_settings_are_read_at_every_call(cls):
    pair = ours(cls, SIZE_PER_CALL), upstream(cls, SIZE_PER_CALL)
    for change in [
        lambda p: None,
        lambda p: p.size.__setitem__("longest_edge", 3136),
        lambda p: setattr(p, "size", budget(20000, 30000)["size"]),
        lambda p: setattr(p, "image_mean", [0.1, 0.2, 0.3]),
        lambda p: p.image_mean.__setitem__(0, 0.9),
        lambda p: setattr(p, "patch_size", 8),
    ]:
        for processor in pair:
            change(processor)
        assert_same(*(processor(picture(90, 120)) for processor in pair))


needs_lanczos = pytest.mark.skipif(not TORCH_HAS_LANCZOS, reason="torchvision has no Lanczos")


@pytest.mark.platforms
@pytest.mark.parametrize(
    ("cls", "dtype"),
    [
        (Pil, np.uint8),
        *(pytest.param(Fast, t, marks=needs_lanczos) for t in (np.uint8, np.float32)),
    ],
)
def test_lanczos(engine, cls, dtype):
    images = [pattern("saturated", *size, 0).astype(dtype) for size in [(300, 500), (9, 13)]]
    assert_parity(images, engine, cls, SIZE_PER_CALL | budget(3136, 9000), resample=1)


@needs_lanczos
def test_lanczos_weights_on_many_size_pairs():
    for inputs, outputs in np.random.default_rng(0).integers(2, 2500, (600, 2)).tolist():
        pixels, actual = noise(3, 8, inputs, seed=outputs), np.empty((8, outputs, 4), np.uint8)
        resize = byte_resize(INSTRUCTION_SETS[0], "torch", "lanczos", (8, inputs), (8, outputs))
        core.write_rows(view_of(pixels), resize, 0, actual.transpose(2, 0, 1))
        expected = torch.nn.functional.interpolate(
            torch.from_numpy(pixels)[None], (8, outputs), mode="lanczos", antialias=True
        )
        assert np.array_equal(actual[..., :3], expected[0].permute(1, 2, 0)), (inputs, outputs)


@pytest.mark.parametrize(
    ("cls", "images", "kwargs", "why"),
    [
        (Fast, picture(), {"resample": Image.Resampling.NEAREST}, "no nearest"),
        (Pil, picture(), {"resample": Image.Resampling.HAMMING}, "no hamming filter"),
        (Fast, noise(45, 70, 3) / 2, {}, "float64"),
        (Fast, noise(45, 70, 3).astype(np.int32), {}, "int32"),
        (Pil, noise(45, 70, 3).astype(np.float32), {}, "only uint8"),
        (Fast, [noise(45, 70, 3), noise(45, 70, 3).astype(np.float32)], {}, "mixes dtypes"),
        (Fast, noise(1, 45, 70), {"do_normalize": False}, "three channels"),
        pytest.param(
            Fast,
            picture().convert("L"),
            {"do_convert_rgb": False},
            "three channels",
            marks=pytest.mark.skipif((5, 18) <= TRANSFORMERS < (5, 27), reason="upstream raises"),
        ),
        (
            Fast,
            picture().convert("L"),
            {"do_convert_rgb": False, "do_normalize": False},
            "three channels",
        ),
        (Fast, picture(50, 9), {"patch_size": 1, "merge_size": 1, **budget(1, 6)}, "width 1"),
    ],
)
def test_what_the_kernel_passes_over(cls, images, kwargs, why):
    processor = ours(cls, SIZE_PER_CALL)
    record = explain(processor, images, **kwargs)[0]
    assert record.engine == ("upstream" if "own code" in record.reason else "portable")
    assert why in record.reason
    assert_same(processor(images, **kwargs), upstream(cls, SIZE_PER_CALL)(images, **kwargs))


def test_gradients_flow_as_upstream_lets_them():
    pixels = torch.rand(3, 40, 50, requires_grad=True)
    gradients = [
        torch.autograd.grad(p(pixels, do_rescale=False)["pixel_values"].square().sum(), pixels)[0]
        for p in (ours(), upstream())
    ]
    assert torch.equal(*gradients)


def test_grey_and_rgba_arrays(engine):
    grey = noise(45, 70, 1)
    upstream_raises = (5, 18) <= TRANSFORMERS < (5, 21)
    assert_parity(grey, engine, clean=grey.repeat(3, 2) if upstream_raises else grey)
    rgba = noise(45, 70, 4)
    assert_parity(
        rgba, engine, clean=rgba if TRANSFORMERS >= (5, 21) else on_white(Image.fromarray(rgba))
    )


def test_another_device_gets_the_portable_engine():
    (record,) = explain(ours(), picture(), device="meta")
    assert record.engine == "portable" and "meta" in record.reason
    actual, expected = (p(picture(), device="meta")["pixel_values"] for p in (ours(), upstream()))
    assert (actual.device, actual.shape) == (expected.device, expected.shape)


@pytest.mark.parametrize("cls", [Fast, Pil])
def test_every_way_in_which_a_pillow_image_holds_transparency(cls):
    rgba, keyed, indexed = Image.fromarray(noise(45, 70, 4)), picture(), picture().convert("P")
    keyed.info["transparency"], indexed.info["transparency"] = keyed.getpixel((0, 0)), 3
    in_palette = rgba.quantize(20)
    assert_parity([rgba, rgba.convert("LA"), keyed, indexed, in_palette], cls=cls)


def test_a_first_call_under_another_default_device_spoils_no_later_one():
    cls = type("Fresh", (Fast,), {})
    with torch.device("meta"):
        assert explain(ours(cls), picture())[0].engine == "native"
    assert_parity(picture(), cls=cls)
    with torch.device("meta"):
        assert ours(cls)(picture())["image_grid_thw"].is_meta
        assert upstream()(picture())["image_grid_thw"].is_meta


@pytest.mark.parametrize("mode", ["L", "1"])
@pytest.mark.parametrize("size", [(257, 300), (4100, 4200)])  # Pillow keeps the second in blocks
def test_grey_scans_are_read_in_place(mode, size, tmp_path):
    scan = Image.fromarray(noise(*size)).convert(mode, dither=Image.Dither.NONE)
    scan.save(tmp_path / "a.tiff")
    for cls in (Fast, Pil):
        config = SIZE_PER_CALL | budget(3136, 90_000)
        assert_parity([scan, tmp_path / "a.tiff"], cls=cls, config=config, clean=[scan, scan])
