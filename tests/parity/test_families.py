"""Every family that cuts patches, against upstream."""

import copy
import functools
import inspect
import pickle
import sys

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import (
    INTEGER_BILINEAR,
    LAYOUTS,
    TRANSFORMERS,
    VALUE_OPTIONS,
    assert_parity,
    assert_same,
    budget,
    counted,
    noise,
    picture,
    seeds,
)

from hf_fastpatch import enable, explain, swap_in, unpatchify
from hf_fastpatch.attach.switching import attach_in_place
from hf_fastpatch.processors import compat
from hf_fastpatch.processors.classes import ours_for
from hf_fastpatch.processors.families import FAMILIES

CLASSES = [
    ours_for(cls)
    for family in FAMILIES
    for library in ("torch", "pillow")
    if not family.planar
    and (cls := compat.class_of(family, library))
    # This one adds an output where no dry run sees it, so the conformance check turns it down.
    and cls.__name__ != "VideoLlama3ImageProcessorFast"
]
every_class = pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
# One class for each way of filling the output, for the tests that run on every engine.
LAYOUT_NAMES = [
    "Glm5Next",
    "Kimi_K25",
    "Gemma4",
    "Gemma4Unified",
    "Siglip2",
    "NeoMME",
    "PaddleOCRVL",
]
each_layout = pytest.mark.parametrize(
    "cls",
    [c for c in CLASSES if c.__name__.split("Image")[0].split("Video")[0] in LAYOUT_NAMES],
    ids=lambda cls: cls.__name__,
)


# Some classes default to bilinear, which the kernel may have to leave to torch (test_selfcheck).
FUSED = {"do_resize": True} | ({} if INTEGER_BILINEAR else {"resample": Image.Resampling.BICUBIC})


def small(cls):
    """Settings under which test pictures are resized both up and down."""
    defaults = cls._upstream()
    wanted = {"max_soft_tokens": 70, "max_num_patches": 49, "max_patches": 60}
    wanted |= {"min_image_tokens": 6, "max_image_tokens": 30, "do_sample_frames": False}
    wanted |= {"min_pixels": 7000, "max_pixels": 30000}
    if (getattr(defaults, "size", None) or {}).get("longest_edge"):
        wanted |= budget(7000, 30000)
    return FUSED | {
        name: value for name, value in wanted.items() if getattr(defaults, name, None) is not None
    }


@functools.cache
def stacks_videos(cls):
    """Early versions of Gemma's classes do, and so take only videos of one length."""
    result = cls._upstream(**small(cls))(noise(2, 64, 64, 3), return_tensors="pt")
    return "video_position_ids" in result and result["video_position_ids"].ndim == 4


def sample(cls):
    if cls._family.is_video:
        return [noise(5, 70, 99, 3), noise(5 if stacks_videos(cls) else 2, 201, 130, 3)]
    return [picture(70, 99), picture(201, 130)]


sides = st.integers(64, 220)
options = st.fixed_dictionaries(
    {},
    optional={
        **VALUE_OPTIONS,
        "return_tensors": st.sampled_from(["pt", "np"] if TRANSFORMERS >= (5, 4) else ["pt"]),
    },
)


def check_any_batch(cls, engine, data):
    shapes = data.draw(st.lists(st.tuples(sides, sides, seeds), min_size=1, max_size=3))
    if cls._family.is_video:
        lengths = st.just(3) if stacks_videos(cls) else st.integers(2, 6)
        inputs = [noise(data.draw(lengths), h, w, 3, seed=s) for h, w, s in shapes[:2]]
    else:
        layouts = st.sampled_from([LAYOUTS[name] for name in ("pillow", "hwc", "chw-tensor")])
        inputs = [data.draw(layouts)(noise(h, w, 3, seed=s)) for h, w, s in shapes]
    assert_parity(inputs, engine, cls, small(cls), **data.draw(options))


@every_class
@settings(max_examples=settings().max_examples // 5)
@given(data=st.data())
@pytest.mark.sweep(keep_one_in=5)
def test_any_batch(cls, data):
    check_any_batch(cls, "native", data)


@each_layout
@settings(max_examples=settings().max_examples // 10)
@given(data=st.data())
@pytest.mark.sweep(keep_one_in=13)
def test_each_layout_on_each_engine(cls, engine, threads, data):
    check_any_batch(cls, engine, data)


@each_layout
def test_floats_and_sixteen_bit_output_into_a_used_buffer(cls, engine):
    inputs, pair = sample(cls), (cls(**small(cls)), cls._upstream(**small(cls)))
    expected = pair[1](inputs, return_tensors="pt")[cls._family.values_key].bfloat16()
    out = torch.full_like(expected, 7)
    pair[0](inputs, return_tensors="pt", output_dtype=torch.bfloat16, out=out)
    assert torch.equal(out, expected)
    if not compat.uses_pillow(cls):
        floats = [np.asarray(item, np.float32) * np.float32(0.9) for item in inputs]
        assert_parity(floats, engine, cls, small(cls))


@every_class
def test_the_default_settings_and_results_that_share_no_memory(cls):
    config = FUSED | ({"do_sample_frames": False} if cls._family.is_video else {})
    first = assert_parity(sample(cls), cls=cls, config=config, return_tensors="pt")
    for value in first.values():
        value.zero_()
    assert_parity(sample(cls), cls=cls, config=config, return_tensors="pt")


@every_class
def test_no_tool_can_tell_the_class_from_upstreams(cls):
    stock = cls._upstream
    mine, theirs = cls(), stock()
    for name in (
        ("__name__",) if "Qwen" in cls.__name__ else ("__name__", "__qualname__", "__doc__")
    ):
        assert getattr(cls, name) == getattr(stock, name)
    assert (repr(mine), vars(mine), mine.to_dict()) == (
        repr(theirs),
        vars(theirs),
        theirs.to_dict(),
    )
    for name, method in inspect.getmembers(stock, inspect.isfunction):
        assert inspect.signature(getattr(cls, name)) == inspect.signature(method)
    assert cls._auto_class is mine._auto_class is stock._auto_class
    assert cls.preprocess.__doc__ == stock.preprocess.__doc__
    inputs = sample(cls), small(cls)
    assert type(cls(**inputs[1])(inputs[0])) is type(stock(**inputs[1])(inputs[0]))
    assert type(pickle.loads(pickle.dumps(mine))) is type(copy.deepcopy(mine)) is cls


@every_class
def test_loading_swapping_and_unpatchifying(cls, tmp_path):
    stock = cls._upstream(**small(cls))
    stock.save_pretrained(tmp_path)
    with enable():
        assert type(cls._upstream.from_pretrained(tmp_path)) is cls
    inputs = sample(cls)[1]
    expected = stock(inputs, return_tensors="pt")
    assert type(swap_in(stock)) is cls
    assert_same(result := stock(inputs, return_tensors="pt"), expected)

    grid_names = ("grid_thw", "grid_hw", "position_ids", "spatial_shapes")
    grid = next(value for key, value in result.items() if key.endswith(grid_names))
    (seen,) = unpatchify(result[cls._family.values_key], grid, stock)
    height, width = explain(stock, inputs)[0].resized
    original = Image.fromarray(inputs[0]) if cls._family.is_video else inputs
    near = np.asarray(original.resize((width, height), stock.resample), int)
    actual = np.asarray(seen[0] if cls._family.is_video else seen)[:height, :width]
    assert np.abs(actual - near).mean() < 1


def test_a_class_that_needs_code_of_its_own_stays_upstreams(tmp_path):
    transformers.MaskFormerImageProcessor().save_pretrained(tmp_path)
    with enable():
        loaded = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    assert type(loaded).__module__.startswith("transformers.")
    assert not explain(loaded)[0].ours


def outcome(cls, config, inputs, **kwargs):
    try:
        return cls(**config)(inputs, return_tensors="pt", **kwargs)
    except Exception as error:
        return error


def assert_same_outcome(cls, inputs, config=None, **kwargs):
    config = small(cls) | (config or {})
    actual, expected = (outcome(c, config, inputs, **kwargs) for c in (cls, cls._upstream))
    if isinstance(expected, Exception):
        assert isinstance(actual, type(expected)), (actual, expected)
    else:
        assert not isinstance(actual, Exception), actual
        assert_same(actual, expected)
    return actual


@every_class
@pytest.mark.parametrize("name", ["temporal_patch_size", "merge_size", "pooling_kernel_size"])
@pytest.mark.sweep(keep_one_in=7)
def test_another_number_after_an_ordinary_call(cls, name):
    inputs = noise(6, 201, 130, 3) if cls._family.is_video else picture(201, 130)
    assert_same_outcome(cls, inputs)
    for value in (1, 2, 3) if getattr(cls(), name, None) else ():
        assert_same_outcome(cls, inputs, {name: value})
        if name in compat.declared_keywords(cls):
            assert_same_outcome(cls, inputs, **{name: value})


@every_class
def test_the_sizes_that_upstream_takes_without_resizing(cls):
    patch = cls().patch_size
    for size in [(6 * patch, 12 * patch), (5 * patch, 7 * patch), (6 * patch + 3, 6 * patch)]:
        inputs = noise(2, *size, 3) if cls._family.is_video else picture(*size)
        actual = assert_same_outcome(cls, inputs, do_resize=False)
        assert not isinstance(actual, Exception) or "multiples of" in str(actual)


@pytest.mark.parametrize(
    "cls", [c for c in CLASSES if c.__name__.startswith("Glm") and c._family.is_video]
)
@pytest.mark.parametrize("do_resize", [True, False])
def test_a_clip_so_short_that_no_frame_is_sampled(cls, do_resize):
    clip = torch.from_numpy(noise(1, 3, 56, 56))
    metadata = [{"total_num_frames": 1, "fps": 30, "duration": 1 / 30}]
    call = {"video_metadata": metadata, "do_resize": do_resize}
    try:
        is_empty = not cls._upstream()(clip, do_sample_frames=True, **call)["video_grid_thw"].all()
    except (ArithmeticError, RuntimeError, ValueError):
        is_empty = True
    if not is_empty:
        assert_same_outcome(cls, clip, do_sample_frames=True, **call)
    else:
        with pytest.raises(ValueError, match="do_sample_frames=False"):
            cls()(clip, do_sample_frames=True, **call)
        assert cls()(clip, do_sample_frames=False, **call)["video_grid_thw"][0, 0] == 1


@every_class
def test_its_module_offers_upstreams_names(cls):
    ours, theirs = (sys.modules[c.__module__] for c in (cls, cls._upstream))
    names = [name for name in vars(theirs) if not name.startswith("__") and name != cls.__name__]
    assert all(getattr(ours, name) is getattr(theirs, name) for name in names)
    assert set(names) <= set(dir(ours)) and getattr(ours, cls.__name__) is cls


@every_class
def test_in_place_it_is_upstreams_class_on_our_engine(cls):
    stock, inputs = cls._upstream(**small(cls)), sample(cls)
    expected, pickled = stock(inputs), pickle.dumps(stock)
    with attach_in_place():
        actual, ran = counted(lambda: stock(inputs))
        assert pickle.dumps(stock) == pickled
    assert_same(actual, expected)
    assert ran == [(cls.__name__, "native", None)]


def missing_rows(families):
    return [family.name for family in families if not compat.class_of(family)]


@pytest.mark.skipif(TRANSFORMERS < (5, 27), reason="older versions lack some of the families")
def test_every_row_names_a_class_and_its_settings():
    assert not missing_rows(FAMILIES)
    for misspelt in ({"name": "Qwen2VlImageProcessor"}, {"model": "qwen2vl"}):
        assert missing_rows([FAMILIES[0]._replace(**misspelt)])
    for family in FAMILIES:
        names = *family.patch, family.merge, family.temporal, family.token_side, family.token_depth
        processor = compat.class_of(family)()
        assert all(hasattr(processor, name) for name in names if name), family
