"""The fused classes that cut tiles or make masks, against upstream."""

import gc
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file
from support import (
    TORCH_HAS_LANCZOS,
    TRANSFORMERS,
    VALUE_OPTIONS,
    counted,
    noise,
    on_white,
    orientation,
    picture,
    seeds,
)
from support.planes import assert_parity, named

from hf_fastpatch import explain
from hf_fastpatch.cli import main
from hf_fastpatch.common.equality import identical
from hf_fastpatch.engines import choice
from hf_fastpatch.processors import class_state, classes, compat, families
from hf_fastpatch.processors.classes import ours_for
from hf_fastpatch.processors.fused import assembling, tiles
from hf_fastpatch.sources.images.files import FileImage

pytestmark = pytest.mark.skipif(
    TRANSFORMERS < (5, 27) or not TORCH_HAS_LANCZOS, reason="older versions lack many of them"
)
PT = {"return_tensors": "pt"}


def square(side):
    return {"height": side, "width": side}


PINPOINTS = [[rows * 70, columns * 70] for rows in (1, 2, 3) for columns in (1, 2, 3)]
SMALL = {
    "DeepseekOcr2": {"size": square(100), "tile_size": 70},
    "GotOcr2": {"size": {"height": 70, "width": 84}, "crop_to_patches": True},
    "Idefics3": {"size": {"longest_edge": 200}, "max_image_size": {"longest_edge": 70}},
    "Lfm2Vl": {"tile_size": 64, "min_image_tokens": 2, "max_image_tokens": 6},
    "Llama4": {"size": square(70), "max_patches": 9},
    "LlavaNext": {
        "size": {"shortest_edge": 70},
        "crop_size": square(70),
        "image_grid_pinpoints": PINPOINTS,
    },
    "LlavaOnevision": {"size": square(70), "image_grid_pinpoints": PINPOINTS},
    "Mllama": {"size": square(70), "max_image_tiles": 6},
    "SmolVLM": {"size": {"longest_edge": 120}, "max_image_size": {"longest_edge": 40}},
}
DETR = {"size": {"shortest_edge": 80, "longest_edge": 133}}
ROWS = {row.name.removesuffix("ImageProcessor"): row for row in families.FAMILIES if row.tiled}
WIDE, TALL, TINY = picture(150, 233), picture(260, 101, seed=1), picture(31, 45, seed=2)


def config(model):
    return SMALL.get(model, {"size": square(90)} if model == "RTDetr" else DETR)


def check(model, images, engine="native", cls=None, **kwargs):
    result = assert_parity(cls or named(model), images, engine, config=config(model), **kwargs)
    assert not isinstance(result, Exception), result
    return result


@pytest.mark.parametrize("model", ROWS)
def test_a_batch_of_unequal_images_on_each_engine(model, engine):
    check(model, [WIDE, TALL, TINY], engine, **PT)


@pytest.mark.parametrize(
    "model", [name for name, row in ROWS.items() if compat.class_of(row, "pillow")]
)
def test_the_pillow_based_twins(model):
    check(model, [WIDE, TALL], cls=compat.class_of(ROWS[model], "pillow"), **PT)


sides = st.integers(20, 300) | st.sampled_from([40, 64, 70, 140, 210])


@pytest.mark.parametrize("model", [*SMALL, "Detr"])
@settings(max_examples=settings().max_examples // 4)
@given(shapes=st.lists(st.tuples(sides, sides, seeds), min_size=1, max_size=3), data=st.data())
@pytest.mark.sweep(keep_one_in=3)
def test_any_batch(model, shapes, data):
    images = [Image.fromarray(noise(h, w, 3, seed=seed)) for h, w, seed in shapes]
    wanted = {"return_tensors": st.sampled_from(["pt", "pt", None])}
    kwargs = data.draw(st.fixed_dictionaries(wanted, optional=VALUE_OPTIONS))
    engine = "native" if kwargs == PT else None
    assert_parity(named(model), images, engine, config=config(model), **kwargs)


@pytest.mark.parametrize("model", SMALL)
def test_images_that_need_no_resizing(model, threads):
    check(model, [picture(*size) for size in ((70, 70), (140, 210), (70, 84), (64, 64))], **PT)


@pytest.mark.parametrize("model", ["SmolVLM", "Mllama"])
def test_samples_with_several_images_or_none(model):
    check(model, [[WIDE], [], [TALL, TINY]], **PT)
    assert_parity(named(model), [[], [WIDE]], None, config=config(model), **PT)


@pytest.mark.parametrize(
    ("model", "kwargs"),
    [
        ("SmolVLM", {"do_image_splitting": False}),
        ("SmolVLM", {"return_row_col_info": True, "disable_grouping": False}),
        ("GotOcr2", {"crop_to_patches": False}),
        ("DeepseekOcr2", {"crop_to_patches": False}),
        ("Lfm2Vl", {"use_thumbnail": False, "return_row_col_info": True}),
        ("Llama4", {"resize_to_max_canvas": True}),
        ("Detr", {"pad_size": square(140)}),
    ],
)
def test_settings(model, kwargs):
    check(model, [WIDE, TALL], **kwargs, **PT)


def test_margins_have_the_configured_colour():
    coloured = {**SMALL["DeepseekOcr2"], "background_color": [9, 99, 200]}
    assert_parity(named("DeepseekOcr2"), [WIDE, TALL], config=coloured, **PT)


def test_what_does_not_fit_is_left_to_upstream_without_a_warning(recwarn):
    for model, images in (("LlavaOnevision", [[WIDE, TALL]]), ("GotOcr2", noise(90, 200, 3) / 1.0)):
        check(model, images, None, **PT)
        assert explain(ours_for(named(model))(**config(model)), images)[0].engine != "native"
    assert_parity(named("LlavaNext"), picture(700, 1100), None, **PT)  # it resizes its tiles
    assert not [warning for warning in recwarn if "slower" in str(warning.message)]


@pytest.mark.parametrize("model", [m for m, row in ROWS.items() if row.positional == "annotations"])
def test_boxes(model):
    for left in (10, 30):  # the second call must not get the first one's labels
        box = {"bbox": [left, 20, 50, 70], "category_id": 3, "area": 3500, "iscrowd": 0}
        labels = [{"image_id": number, "annotations": [box] * number} for number in (1, 0)]
        assert len(check(model, [WIDE, TALL], annotations=labels, **PT)["labels"]) == 2


def test_results_share_nothing_with_later_ones():
    processor = ours_for(named("Detr"))(**DETR)
    for value in processor([WIDE, TALL], **PT).values():
        value.fill_(7)
    assert identical(processor([WIDE, TALL], **PT), named("Detr")(**DETR)([WIDE, TALL], **PT))


@pytest.mark.parametrize("model", ["SmolVLM", "DeepseekOcr2"])
def test_files_are_read_by_our_rules_and_planning_decodes_none(model, tmp_path, monkeypatch):
    WIDE.transpose(Image.ROTATE_90).save(turned := tmp_path / "a.png", exif=orientation(6))
    (logo := Image.fromarray(noise(90, 200, 4))).save(translucent := tmp_path / "b.png")
    check(model, [str(turned), str(translucent)], clean=[WIDE, on_white(logo)], **PT)
    monkeypatch.setattr(FileImage, "decode", lambda *_, **__: pytest.fail("it was decoded"))
    (record,) = explain(ours_for(named(model))(**config(model)), str(turned), **PT)
    assert (record.size, record.engine, record.tokens) == ((150, 233), "native", None)


@pytest.mark.parametrize("given", [WIDE, noise(150, 233, 3) / 1.0])
def test_output_dtype_covers_both_tensors_of_deepseek(given):
    cls, small = named("DeepseekOcr2"), SMALL["DeepseekOcr2"]
    expected, actual = (
        cls(**small)(given, **PT),
        ours_for(cls)(**small)(given, output_dtype="bfloat16", **PT),
    )
    for key in ("pixel_values", "pixel_values_local"):
        assert identical(actual[key], expected[key].bfloat16())


def test_the_intermediate_pictures_are_freed_with_the_call(monkeypatch):
    processor = ours_for(named("SmolVLM"))(size={"longest_edge": 1456})
    monkeypatch.setattr(tiles, "kept_array", lambda shape: np.empty(shape, np.uint8))
    processor(WIDE, **PT)
    gc.disable()
    tracemalloc.start()
    try:
        processor(WIDE, **PT)
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held < 1 << 20 < peak


@pytest.mark.parametrize("model", ["SmolVLM", "Lfm2Vl", "DeepseekOcr2"])
def test_the_commands(model, tmp_path, capsys):
    (theirs := named(model)(**config(model))).save_pretrained(checkpoint := tmp_path / "model")
    WIDE.save(file := tmp_path / "a.png")
    given = ["--model", str(checkpoint), str(file)]
    assert main(["verify", *given]) == 0
    assert main(["run", *given, "--output", str(tmp_path / "out")]) == 0
    (stored,) = map(load_file, (tmp_path / "out").rglob("*.safetensors"))
    assert all(stored[key].equal(value) for key, value in theirs(WIDE, **PT).items())
    assert main(["run", *given, "--output", str(tmp_path / "bytes"), "--dtype", "uint8"]) != 0
    assert "choose another --dtype" in "".join(capsys.readouterr())


def test_detrs_edge_lengths_are_not_taken_for_a_pixel_budget(tmp_path, capsys):
    named("Detr")().save_pretrained(tmp_path)
    WIDE.save(file := tmp_path / "a.png")
    assert main(["verify", "--model", str(tmp_path), "--max-pixels", "9000", str(file)]) != 0
    assert "does not size its images by a pixel budget" in capsys.readouterr().err


@pytest.fixture
def engine_of(monkeypatch):
    """What serves a class that has learnt nothing yet. Its result must be upstream's either way."""

    def run(model, cls=None):
        monkeypatch.setattr(class_state, "_states", {})
        cls = cls or named(model)
        call = lambda processor: processor(**config(model))([WIDE, TALL], **PT)  # noqa: E731
        actual, [(_, engine, _)] = counted(lambda: call(ours_for(cls)))
        assert identical(actual, call(cls))
        return engine

    return run


@pytest.mark.filterwarnings("ignore:.*which is slower")
@pytest.mark.parametrize(
    ("model", "mistake"),
    [
        ("GotOcr2", {"tiled": False}),
        ("Lfm2Vl", {"patch": ("downsample_factor",)}),
        ("Lfm2Vl", {"channels_last": False}),
        ("LlavaOnevision", {"positional": "annotations"}),
    ],
)
def test_a_wrong_row_is_caught(model, mistake, engine_of, monkeypatch):
    assert engine_of(model) == "native"
    monkeypatch.setitem(families._BY_NAME, ROWS[model].name, ROWS[model]._replace(**mistake))
    assert engine_of(model) != "native"


def test_no_helper_thread_runs_a_self_check(engine_of, monkeypatch):
    """It would wait for ever for the lock that the conformance check holds."""
    is_making, make, passes = [], tiles.TileMaker.make, choice.passes
    spy = lambda *args, **kw: (is_making.append(1), make(*args, **kw), is_making.pop())  # noqa: E731
    during = []
    monkeypatch.setattr(tiles.TileMaker, "make", spy)
    monkeypatch.setattr(
        choice, "passes", lambda *args: during.append(any(is_making)) or passes(*args)
    )
    assert engine_of("Llama4") == "native"
    assert during and not any(during)


def test_a_twin_that_does_not_fit_is_caught(engine_of, monkeypatch):
    row = ROWS["Mllama"]._replace(has_pillow_twin=True)
    monkeypatch.setitem(families._BY_NAME, row.name, row)
    monkeypatch.setattr(classes, "_made", {})
    assert engine_of("Mllama", compat.class_of(row, "pillow")) != "native"


@pytest.mark.filterwarnings("ignore:.*which is slower")
@pytest.mark.parametrize(
    ("model", "module", "name", "mistake"),
    [
        (
            "GotOcr2",
            tiles,
            "_cut",
            lambda cut, *a: sorted(cut(*a), key=lambda t: t.window and t.window.left),
        ),
        (
            "LlavaNext",
            tiles,
            "_applied",
            lambda f, op, *a: f(op._replace(detail=(0, 0)) if op.name == "pad" else op, *a),
        ),
        ("DeepseekOcr2", tiles, "_applied", lambda f, op, *a: f(op._replace(colour=(0,)), *a)),
        ("Mllama", tiles, "_applied", lambda f, op, *a: f(op._replace(colour=(1,)), *a)),
        ("Detr", assembling, "_mask", lambda mask, *a: torch.ones_like(mask(*a))),
    ],
)
def test_a_wrong_order_margin_or_mask_is_caught(
    model, module, name, mistake, engine_of, monkeypatch
):
    right = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: mistake(right, *args))
    assert engine_of(model) != "native"
