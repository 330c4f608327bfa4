"""The fused classes that cut no patches, against upstream."""

import pickle
import sys
import tracemalloc
from types import ModuleType

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file
from support import (
    INTEGER_BILINEAR,
    LAYOUTS,
    TRANSFORMERS,
    VALUE_OPTIONS,
    counted,
    needs_later_torchcodec,
    noise,
    on_white,
    orientation,
    picture,
    run_python,
    seeds,
    write_mp4,
)
from support.planes import assert_parity, named, outcome

from hf_fastpatch import enable, explain, export, swap_in
from hf_fastpatch.attach.switching import attach_in_place
from hf_fastpatch.cli import main
from hf_fastpatch.common.equality import identical
from hf_fastpatch.processors import compat
from hf_fastpatch.processors.classes import ours_for
from hf_fastpatch.processors.families import FAMILIES, family_named

pytestmark = pytest.mark.skipif(not INTEGER_BILINEAR, reason="most of them resize with bilinear")
FOUND = [f"{model}ImageProcessor" for model in ("CLIP", "ViT", "Bit", "Idefics", "Levit", "PI0")]
FOUND += [f"{model}VideoProcessor" for model in ("VJEPA2", "VideoMAE", "Vivit")]
ROWS = [
    *filter(None, map(family_named, FOUND)),
    *(family for family in FAMILIES if family.planar and not family.tiled),
]
ROWS.append(family_named("RTDetrImageProcessor"))
CLASSES = [
    c for row in ROWS for library in ("torch", "pillow") if (c := compat.class_of(row, library))
]
every_class = pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)


def sample(cls):
    is_video = "VideoProcessor" in cls.__name__
    return [noise(3, 70, 99, 3)] if is_video else [picture(70, 99), picture(70, 99, seed=1)]


def test_classes_are_found_by_their_steps():
    assert family_named("CLIPImageProcessorFast").planar and family_named("SiglipImageProcessor")
    assert not any(
        map(family_named, ("MaskFormerImageProcessor", "VivitImageProcessor", "BertModel"))
    )


sides = st.integers(20, 260)
options = st.fixed_dictionaries(
    {"return_tensors": st.sampled_from([None, "pt"] + ["np"] * (TRANSFORMERS >= (5, 4)))},
    optional=VALUE_OPTIONS,
)


@every_class
@settings(max_examples=settings().max_examples // 10)
@given(shapes=st.lists(st.tuples(sides, sides, seeds), min_size=1, max_size=3), data=st.data())
@pytest.mark.sweep(keep_one_in=3)
def test_any_batch(cls, shapes, data):
    if "VideoProcessor" in cls.__name__:
        inputs = [noise(2, h, w, 3, seed=s) for h, w, s in shapes]
    else:
        layouts = st.sampled_from([LAYOUTS[name] for name in ("pillow", "hwc", "chw-tensor")])
        inputs = [data.draw(layouts)(noise(h, w, 3, seed=s)) for h, w, s in shapes]
    kwargs = data.draw(options)
    # Ragged arrays become objects, and upstream's own code makes those.
    is_plain = kwargs["return_tensors"] != "np" or len(shapes) == 1
    assert_parity(cls, inputs, "native" if is_plain else None, **kwargs)


@pytest.mark.platforms
@pytest.mark.parametrize(
    ("model", "kwargs"),
    [
        ("CLIP", {"crop_size": {"height": 31, "width": 200}}),
        ("CLIP", {"do_resize": False, "crop_size": {"height": 33, "width": 40}}),
        ("CLIP", {"do_center_crop": False, "do_pad": True}),
        ("CLIP", {"do_pad": True, "pad_size": {"height": 230, "width": 241}}),
        ("ConvNext", {"size": {"shortest_edge": 100}, "crop_pct": 0.7}),
        ("DINOv3ViT", {"do_resize": False}),
        ("DINOv3ViT", {"do_center_crop": True, "crop_size": {"height": 101, "width": 64}}),
        ("Pixtral", {"size": {"longest_edge": 96}}),
        ("RTDetr", {"do_pad": True, "size": {"max_height": 90, "max_width": 90}}),
    ],
)
def test_crops_and_padding_on_each_engine(model, kwargs, engine, threads):
    result = assert_parity(named(model), [picture(70, 99), picture(201, 130)], engine, **kwargs)
    assert not isinstance(result, Exception)


@pytest.mark.parametrize(
    ("model", "inputs", "kwargs"),
    [
        ("CLIP", [picture()], {"crop_size": {"height": 300, "width": 300}}),
        ("ViT", [picture().convert("L")], {"image_mean": [0.5], "image_std": [0.5]}),
        ("ViT", [Image.fromarray(noise(40, 50).astype(np.uint16) * 200)], {"do_normalize": False}),
        ("ViT", [noise(5, 40, 50)], {"input_data_format": "channels_first", "do_normalize": False}),
        ("DINOv3ViT", [noise(40, 50, 3).astype(np.float32)], {}),
        ("Sam2", [picture()], {"segmentation_maps": [picture().convert("L")]}),
        (
            "Gemma3",
            [picture(60, 300)],
            {
                "do_pan_and_scan": True,
                "pan_and_scan_min_crop_size": 20,
                "pan_and_scan_max_num_crops": 3,
                "pan_and_scan_min_ratio_to_activate": 1.2,
            },
        ),
    ],
)
def test_what_is_not_fused_falls_to_upstreams_code(model, inputs, kwargs):
    assert_parity(cls := named(model), inputs, None, **kwargs)
    if not isinstance(outcome(cls(), inputs, **kwargs), Exception):
        assert explain(ours_for(cls)(), inputs, **kwargs)[0].engine in ("steps", "upstream")


@pytest.mark.platforms
def test_floats_nested_lists_and_whole_arrays():
    assert_parity(named("CLIP"), torch.rand(3, 3, 50, 80), do_rescale=False, return_tensors="pt")
    assert_parity(named("Gemma3"), [[picture()], [picture(), picture(30, 20)]])
    videos = [[picture(seed=seed) for seed in pair] for pair in ((0, 1), (2, 3))]
    cls = named("VideoMAE")
    assert assert_parity(cls, videos, return_tensors="pt").pixel_values.shape[:3] == (2, 2, 3)
    assert identical(ours_for(cls)().preprocess(videos=videos), cls().preprocess(videos=videos))


@every_class
def test_in_place_and_through_a_pickle(cls):
    expected = cls()(sample(cls), return_tensors="pt")
    with attach_in_place():
        actual, records = counted(lambda: cls()(sample(cls), return_tensors="pt"))
    assert identical(actual, expected) and records == [(cls.__name__, "native", None)]
    copy = pickle.loads(pickle.dumps(swap_in(cls())))
    assert (
        explain(copy, return_tensors="pt")[0].engine == "native"
        and copy.to_dict() == cls().to_dict()
    )


@pytest.mark.slow
def test_a_new_process_opens_a_pickle_of_a_class_that_has_no_row(tmp_path):
    (tmp_path / "p").write_bytes(pickle.dumps(swap_in(named("CLIP")())))
    code = """
        import pickle, sys
        processor = pickle.load(open(sys.argv[1], "rb"))
        import hf_fastpatch
        print(hf_fastpatch.explain(processor)[0].engine)
    """
    assert run_python(code, tmp_path / "p").stdout.split() == ["native"]


def test_diffusers_is_given_upstreams_type(tmp_path, monkeypatch):
    (cls := named("CLIP"))().save_pretrained(tmp_path)
    with enable():
        assert type(cls.from_pretrained(tmp_path)) is ours_for(cls)
        monkeypatch.setitem(sys.modules, "diffusers", ModuleType("diffusers"))
        loaded = cls.from_pretrained(tmp_path)
        assert type(loaded) is cls and explain(loaded)[0].engine == "native"


def test_the_options():
    cls, images = named("CLIP"), [picture(), picture(90, 40)]
    expected = cls()(images, return_tensors="pt").pixel_values.half()
    ours, out = ours_for(cls)(output_dtype="float16"), torch.zeros_like(expected)
    assert ours(images, return_tensors="pt", out=out).pixel_values is out and out.equal(expected)
    ragged = ours(images, do_center_crop=False).pixel_values
    for actual, wanted in zip(
        ragged, cls()(images, do_center_crop=False).pixel_values, strict=True
    ):
        assert actual.equal(wanted.half())
    pixels = torch.from_numpy(noise(3, 50, 60))
    actual = ours_for(cls)()(pixels, input_divisor=255, do_rescale=False)
    assert identical(actual, cls()(pixels / 255, do_rescale=False))


def test_files(tmp_path):
    picture().save(tmp_path / "turned.png", exif=orientation(6))
    (clear := Image.fromarray(noise(40, 50, 4))).save(tmp_path / "clear.png")
    clean = [picture().rotate(-90, expand=True), on_white(clear)]
    for model in ("ViT", "DINOv3ViT"):
        assert_parity(named(model), [tmp_path / "turned.png", tmp_path / "clear.png"], clean=clean)


@needs_later_torchcodec
def test_a_video_file(tmp_path):
    movie = write_mp4(tmp_path / "a.mp4")
    assert_parity(named("VJEPA2", "Video"), [movie], do_sample_frames=True, num_frames=5)


def test_a_call_needs_little_more_memory_than_its_output():
    ours, images = ours_for(named("Siglip"))(), [picture(1080, 1920)] * 16
    kept = ours(images, return_tensors="pt").pixel_values
    tracemalloc.start()
    try:
        ours(images, return_tensors="pt", out=kept)
        assert tracemalloc.get_traced_memory()[1] < kept.nbytes / 10
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("model", ["CLIP", "Sam2"])
def test_the_commands(model, tmp_path, capsys):
    (stock := named(model)()).save_pretrained(source := tmp_path / "source")
    picture().save(image := tmp_path / "a.png")
    expected = stock(picture(), return_tensors="pt").pixel_values
    assert main(["verify", "--model", str(source), str(image)]) == 0
    assert "identical bytes on the native engine" in capsys.readouterr().out
    for dtype in ("float32", "uint8"):
        words = ["run", "--model", source, image, "-o", tmp_path / dtype, "--dtype", dtype]
        assert main([*map(str, words)]) == 0
    assert load_file(tmp_path / "float32/a.png.safetensors")["pixel_values"].equal(expected)
    stored = load_file(tmp_path / "uint8/a.png.safetensors")
    assert stored["levels"][stored["channels"], stored["pixel_values"].int()].equal(expected)
    assert main(["show", "--model", str(source), str(image)]) == 1
    folder = export(source, tmp_path / "export")
    auto = transformers.AutoImageProcessor
    loaded = auto.from_pretrained(folder, trust_remote_code=True, use_fast=True)
    assert explain(loaded)[0].engine == "native"
    assert loaded(picture(), return_tensors="pt").pixel_values.equal(expected)


def test_a_channels_last_video_tensor_is_read_rightly_on_every_version():
    frames = noise(2, 40, 50, 3)
    assert_parity(named("VJEPA2", "Video"), [torch.from_numpy(frames)], clean=[frames])


@pytest.mark.parametrize("model", ["CLIP", "Siglip2"])
def test_a_list_of_pictures_pickles_to_upstreams_size(model):
    results = (cls()([picture()] * 8) for cls in (named(model), ours_for(named(model))))
    theirs, ours = (len(pickle.dumps(result.pixel_values)) for result in results)
    assert ours < 1.01 * theirs


def test_an_empty_batch_raises_what_upstream_does():
    assert isinstance(assert_parity(named("CLIP"), []), Exception)


@pytest.mark.skipif(TRANSFORMERS < (5, 4), reason="only Qwen's Pillow-based class is fused")
@pytest.mark.parametrize("layout", ["pillow", "hwc", "chw", "permuted-tensor"])
@pytest.mark.parametrize(
    ("kwargs", "engine"),
    [
        ({}, "native"),
        ({"do_resize": False, "crop_size": {"height": 33, "width": 40}}, "native"),
        ({"do_center_crop": False, "do_pad": True}, None),
        ({"do_rescale": False, "do_normalize": False}, None),
    ],
)
def test_arrays_have_upstreams_strides(layout, kwargs, engine):
    images = [LAYOUTS[layout](noise(*size, 3)) for size in ((70, 99), (70, 120))]
    for batch in (images, images[:1]):
        assert_parity(transformers.CLIPImageProcessorPil, batch, engine, **kwargs)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("return_tensors", [None, "pt"])
def test_a_decoders_frames_keep_upstreams_strides(tmp_path, count, return_tensors):
    frames = torch.from_numpy(noise(3, 70, 99, 3)).permute(0, 3, 1, 2)
    for video in (frames, write_mp4(tmp_path / "clip.mp4", 4)):
        assert_parity(named("VJEPA2", "Video"), [video] * count, return_tensors=return_tensors)
