"""A step that is replaced, or a transformers that has changed, never gives the old result."""

import functools
import inspect
import pickle
import sys
import textwrap
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import (
    QWEN2,
    TRANSFORMERS,
    Fast,
    Pil,
    Video2,
    Video3,
    assert_parity,
    assert_same,
    budget,
    noise,
    ours,
    picture,
    upstream,
)

from hf_fastpatch import enable, explain
from hf_fastpatch.engines.native import engine as native
from hf_fastpatch.processors.fused import patches
from hf_fastpatch.processors.fused import settings as resolving

INPUTS = noise(4, 70, 90, 3)
torch_classes = pytest.mark.parametrize("cls", [Fast, Video2, Video3])


def flipping(original):
    def flip(value):
        if isinstance(value, tuple):
            return flip(value[0]), *value[1:]
        if hasattr(value, "keys"):
            return type(value)({k: flip(v) if "pixel" in k else v for k, v in value.items()})
        return value.flip(-1) if isinstance(value, torch.Tensor) else value[..., ::-1].copy()

    @functools.wraps(original)
    def step(*args, **kwargs):
        return flip(original(*args, **kwargs))

    return step


@pytest.mark.parametrize("where", ["upstream's", "ours", "the back end"])
@pytest.mark.parametrize("first_use", [True, False])
@pytest.mark.parametrize(
    ("cls", "step"),
    [
        *((Fast, step) for step in ("resize", "rescale_and_normalize", "patchify", "_preprocess")),
        *((Video3, step) for step in ("resize", "normalize", "_preprocess", "preprocess")),
        (Pil, "normalize"),
    ],
)
def test_a_step_on_a_class_counts_from_when_it_is_set_until_it_is_removed(
    cls, step, where, first_use
):
    owner = {"upstream's": cls._upstream, "ours": cls, "the back end": cls._upstream.__base__}[
        where
    ]
    reaches = where != "the back end" or step not in vars(cls._upstream) or step == "resize"
    if not hasattr(owner, step) or not reaches or (where, step) == ("ours", "preprocess"):
        pytest.skip("there is no such step there")
    # A mean of its own gives the test caches of its own.
    settings = {"image_mean": [0.1 + hash((step, where, first_use)) % 1000 / 2000] * 3}
    processor, unpatched = ours(cls, **settings), upstream(cls, **settings)(INPUTS)
    if not first_use:
        processor(INPUTS)
    with pytest.MonkeyPatch.context() as patch:
        stock_owner = cls._upstream if where == "ours" else owner
        patch.setattr(stock_owner, step, flipping(getattr(stock_owner, step)))
        expected = upstream(cls, **settings)(INPUTS)
    assert not np.array_equal(expected[cls._family.values_key], unpatched[cls._family.values_key])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, step, flipping(getattr(owner, step)))
        with pytest.warns(UserWarning, match=f"own code runs.*overrides {step}"):
            assert_same(processor(INPUTS), expected)
        assert explain(processor, INPUTS)[0].engine == "upstream"
    assert explain(processor, INPUTS)[0].engine == "native"
    assert_same(processor(INPUTS), unpatched)


def later_version(monkeypatch, cls, name, body):
    """Replaces a method by one that, as far as anyone can tell, is transformers' own."""
    module = sys.modules[cls._upstream.__module__]
    monkeypatch.setattr(module, "_earlier", getattr(cls._upstream, name), raising=False)
    source = f"def {name}(self, *args, **kwargs):\n    result = _earlier(self, *args, **kwargs)\n"
    source += textwrap.indent(body.replace("KEY", repr(cls._family.values_key)), "    ")
    exec(source + "\n    return result", vars(module), defined := {})
    monkeypatch.setattr(cls._upstream, name, defined[name])


def assert_upstream_runs_and_says_so_once(cls):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for kwargs in ({}, {}, {"return_tensors": "pt"}):
            assert_same(ours(cls)(INPUTS, **kwargs), upstream(cls)(INPUTS, **kwargs))
    assert sum("own code runs" in str(warning.message) for warning in caught) == 1
    assert explain(ours(cls), INPUTS)[0].engine == "upstream"


@torch_classes
@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("_preprocess", "result[KEY] = result[KEY].flip(0)"),
        ("_preprocess", "result['brightness'] = result[KEY].sum()[None]"),
        ("_preprocess", "assert result[KEY].numel()"),
        ("_preprocess", "if not result[KEY].numel(): raise ValueError('no channels')"),
        ("preprocess", "result[KEY] = result[KEY] * 2"),
        ("resize", "result = result.flip(-1)"),
    ],
    ids=["patch-order", "key-from-values", "assertion", "refusal", "afterwards", "resize"],
)
def test_a_later_version_that_does_something_else(monkeypatch, cls, name, body):
    assert_parity(INPUTS, cls=cls)
    later_version(monkeypatch, cls, name, body)
    assert_upstream_runs_and_says_so_once(cls)


@torch_classes
def test_a_later_version_without_the_private_step(monkeypatch, cls):
    owner = next(base for base in cls._upstream.__mro__ if "_preprocess" in vars(base))
    monkeypatch.setattr(owner, "_work", owner._preprocess, raising=False)
    for base in cls._upstream.__mro__:
        for name, method in list(vars(base).items()):
            if inspect.isfunction(method) and "_preprocess" in method.__code__.co_names:
                names = ("_work" if n == "_preprocess" else n for n in method.__code__.co_names)
                monkeypatch.setattr(method, "__code__", method.__code__.replace(co_names=(*names,)))
            if name == "_preprocess":
                monkeypatch.delattr(base, name)
    assert_upstream_runs_and_says_so_once(cls)


@torch_classes
def test_a_new_output_that_follows_from_the_sizes_stays_native(monkeypatch, cls):
    body = "result['areas'] = next(v for k, v in result.items() if 'grid' in k).prod(1)"
    later_version(monkeypatch, cls, "_preprocess", body)
    assert "areas" in assert_parity(INPUTS, cls=cls)


@pytest.mark.parametrize("cls", [Fast, Pil, Video2])
def test_a_patched_size_rule_is_asked_at_every_call(monkeypatch, cls):
    sizes = [(56, 112), (84, 28)]
    assert_parity(INPUTS, cls=cls)
    module = sys.modules[cls._upstream.__module__]
    monkeypatch.setattr(module, "smart_resize", lambda *args, **kwargs: sizes[0])
    for _ in range(2):
        assert_parity(INPUTS, cls=cls)
        assert explain(ours(cls), INPUTS)[0].resized == sizes[0]
        sizes.reverse()


def test_a_loader_that_is_set_on_upstreams_class_is_asked(monkeypatch):
    def fetch(self, source):
        return picture() if source == "bucket://cat" else source

    monkeypatch.setattr(Fast._upstream, "fetch_images", fetch)
    assert_parity("bucket://cat")


@pytest.mark.skipif(TRANSFORMERS < (5, 19), reason="upstream does not warn yet")
def test_upstreams_warnings_come_as_often_as_upstreams():
    def count(processor):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(3):
                processor(picture(), max_pixels=4321)
        return [(warning.category, warning.filename) for warning in caught]

    assert count(ours()) == count(upstream()) != []


def test_settings_are_read_at_every_call():
    pair = ours(config=budget(1, 10**6)), upstream(config=budget(1, 10**6))
    for patch in (14, 5):
        for processor in pair:
            processor.patch_size = patch
            processor.size["longest_edge"] = patch * 100
        assert_same(*(processor(picture()) for processor in pair))


def test_a_repeated_call_asks_upstream_nothing(monkeypatch):
    processor = ours()
    expected = processor(picture())
    pickle.dumps(processor)
    enable()
    monkeypatch.setattr(resolving, "_capture_arguments", None)
    monkeypatch.setattr(patches, "dry_run", None)
    assert_same(processor(picture()), expected)
    assert explain(processor, picture())[0].engine == "native"


def test_a_subclass_may_fetch_from_places_of_its_own():
    class Fetching:
        def fetch_images(self, source):
            return picture() if isinstance(source, str) else super().fetch_images(source)

        def fetch_videos(self, source, sample_indices_fn=None):
            return {"bucket://clip": torch.from_numpy(INPUTS)}[source], None

    images, videos = (type("Mine", (Fetching, cls), {}) for cls in (Fast, Video2))
    assert_parity([["bucket://cat"]], cls=images, clean=picture())
    assert_parity([[["bucket://cat"] * 2]], cls=videos, config=QWEN2, clean=[picture()] * 2)
    assert_parity("bucket://clip", cls=videos, config=QWEN2, clean=INPUTS)


def test_the_check_may_load_its_probes_on_other_threads(monkeypatch):
    def elsewhere(function, items, threads):
        return ThreadPoolExecutor(1).submit(lambda: list(map(function, items))).result(60)

    monkeypatch.setattr(native, "parallel_map", elsewhere)
    assert_parity(picture(), cls=type("Fresh", (Fast,), {}))
