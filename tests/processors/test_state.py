"""Nothing that outlives a call can change a later one, or keep the call's memory alive."""

import contextlib
import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule
from support import (
    TRANSFORMERS,
    Fast,
    Pil,
    Unfused,
    Video3,
    assert_engine,
    assert_same,
    budget,
    counted,
    noise,
    ours,
    picture,
    stock_class,
    upstream,
    write_mp4,
)
from support.interrupts import interrupt_everywhere
from torchvision.transforms.v2 import functional
from transformers import AutoProcessor

import hf_fastpatch
from hf_fastpatch import enable, swap_in
from hf_fastpatch.common.probes import fork_lock

PT = {"return_tensors": "pt"}
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"


class EditedSettings(RuleBasedStateMachine):
    """Pairs of processors, ours and upstream's, that get the same edits between calls."""

    which = st.integers(0, 3)
    areas = st.sampled_from([3136, 12544, 50176])

    def __init__(self):
        super().__init__()
        config = budget(784, 50176) | {"image_mean": [0.5] * 3}
        self.pairs = [(ours(c, config), upstream(c, config)) for c in (Fast, Fast, Pil, Pil)]
        self.sizes = [budget(784, 50176)["size"] for _ in range(2)]

    @rule(index=which, area=areas)
    def edit_the_size_in_place(self, index, area):
        for processor in self.pairs[index]:
            processor.size["longest_edge"] = area

    @rule(index=which, area=areas)
    def replace_the_size(self, index, area):
        for processor in self.pairs[index]:
            processor.size = budget(784, area)["size"]

    @rule(index=which)
    def share_the_callers_size(self, index):
        for processor, size in zip(self.pairs[index], self.sizes, strict=True):
            processor.size = size

    @rule(area=areas)
    def edit_the_callers_size(self, area):
        for size in self.sizes:
            size["longest_edge"] = area

    @rule(index=which, value=st.sampled_from([0.5, 0.25]), in_place=st.booleans())
    def edit_the_mean(self, index, value, in_place):
        for processor in self.pairs[index]:
            if not (in_place and isinstance(processor.image_mean, list)):
                processor.image_mean = list(processor.image_mean)
            processor.image_mean[1] = value

    @rule(index=which, name=st.sampled_from(["do_normalize", "do_rescale"]), value=st.booleans())
    def set_a_switch(self, index, name, value):
        for processor in self.pairs[index]:
            setattr(processor, name, value)

    @rule(index=which, to=which, how=st.sampled_from([copy.copy, copy.deepcopy]))
    def copy_one(self, index, to, how):
        self.pairs[to] = tuple(map(how, self.pairs[index]))

    @rule(index=which, height=st.integers(60, 300), own_size=st.booleans())
    def call(self, index, height, own_size):
        kwargs = [{"size": size} if own_size else {} for size in self.sizes]
        pair = zip(self.pairs[index], kwargs, strict=True)
        actual, expected = (processor(picture(height, 230), **k, **PT) for processor, k in pair)
        assert_same(actual, expected)
        assert_engine(self.pairs[index][0], picture(height, 230))
        actual["image_grid_thw"] += 1  # a result is the caller's to change, too


TestEditedSettings = EditedSettings.TestCase
TestEditedSettings.settings = settings(max_examples=25, stateful_step_count=30)


def test_one_processors_edit_does_not_reach_another():
    first, second = (ours(config=budget(3136, 1003521)) for _ in range(2))
    first(picture())
    first.size["longest_edge"] = 3136
    expected = upstream(config=budget(3136, 1003521))(picture(200, 300))
    assert_same(second(picture(200, 300)), expected)


def test_a_tensor_of_constants_that_is_edited():
    pair = ours(do_rescale=False), upstream(do_rescale=False)
    mean = pair[0].image_mean = pair[1].image_mean = torch.zeros(3)
    for _ in range(2):
        mean += 1
        assert_same(*(processor(picture()) for processor in pair))


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


STATES = {
    "float64": lambda: default_dtype(torch.float64),
    "bfloat16": lambda: default_dtype(torch.bfloat16),
    "autocast": lambda: torch.autocast("cpu"),
    "inference": torch.inference_mode,
}


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("model", ["Qwen2VL", "DINOv3ViT", "CLIP", "Siglip2", "LlavaNext"])
@pytest.mark.sweep(keep_one_in=3)
def test_torchs_global_state(model, state):
    cls, floats = stock_class(model), torch.rand(3, 90, 90)
    calls = [(picture(), {}), (picture(), {"do_normalize": False}), (floats * 255, {})]
    for image, kwargs in [*calls, (floats, {"do_rescale": False})]:
        for scope in (contextlib.nullcontext, STATES[state], contextlib.nullcontext):
            with scope():
                expected = cls()(image, **kwargs, **PT)
                with enable():
                    actual = cls()(image, **kwargs, **PT)
            assert_same(actual, expected)
            assert actual["pixel_values"].is_inference() == expected["pixel_values"].is_inference()


@pytest.mark.skipif(TRANSFORMERS < (5, 4), reason="only Qwen's Pillow-based class is fused")
@pytest.mark.parametrize("number", [2, 3])
def test_a_numpy_integer_for_resample(number):
    processor = transformers.ViTImageProcessorPil(size=32)
    processor.resample = np.int64(number)
    expected = processor(picture(), **PT)
    assert_same(swap_in(processor)(picture(), **PT), expected)


def routes(checkpoint, folder):
    """Each is a call of one input, and how to make that input."""
    full, small = AutoProcessor.from_pretrained(checkpoint), {"height": 16, "width": 16}
    vit, unfused, qwen = stock_class("ViT")(size=small), Unfused(size=small), upstream()
    picture(300, 400).save(file := folder / "photo.jpg")

    def frames():
        return torch.from_numpy(noise(4, 3, 64, 64))

    return {
        "patches": (lambda image: qwen(image, **PT), picture),
        "planes": (lambda image: vit(image, **PT), picture),
        "a list of planes": (vit, picture),
        "transparency": (qwen, lambda: picture().convert("LA")),
        "a file": (lambda _: qwen(str(file), **PT), picture),
        "declined": (lambda image: qwen([image, noise(3, 40, 40) / 1], **PT), picture),
        "steps": (lambda image: unfused(image, **PT), lambda: picture(450, 450)),
        "video": (lambda video: upstream(Video3)(video, do_sample_frames=False), frames),
        "text": (lambda image: full(text=[IMAGE], images=[image], **PT), picture),
    }


ROUTES = ["patches", "planes", "a list of planes", "transparency", "a file", "declined", "steps"]
ROUTES += ["video", "text"]


@pytest.fixture
def without_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("route", [*ROUTES, "a video file"])
def test_inputs_and_outputs_are_freed_at_once(checkpoints, tmp_path, without_collector, route):
    enable(pillow=True)
    if route == "a video file":
        path = write_mp4(tmp_path / "clip.mp4")
        call, make = (lambda _: upstream(Video3)(path)), picture
    else:
        call, make = routes(checkpoints["qwen3_vl"], tmp_path)[route]
    call(make())
    result = call(given := make())
    held = [given, *(v[0] if isinstance(v, list) else v for v in result.values())]
    held += [value.untyped_storage() for value in held if torch.is_tensor(value)]
    references = list(map(weakref.ref, held))
    del result, given, held
    assert not any(reference() is not None for reference in references)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.sweep(keep_one_in=4)
def test_an_interrupt_at_any_moment_leaves_nothing_behind(checkpoints, tmp_path, route):
    call, make = routes(checkpoints["qwen3_vl"], tmp_path)[route]
    given, kernels = make(), functional._utils._KERNEL_REGISTRY[functional.resize]
    expected, resize = call(given), kernels[torch.Tensor]
    enable()
    _, engines = counted(lambda: call(given))
    for moment, _ in enumerate(interrupt_everywhere(lambda: call(given), ours_only=True)):
        assert not fork_lock._is_owned() and kernels[torch.Tensor] is resize, moment
        if moment % 7 == 0:  # whatever is left behind stays until this
            actual, records = counted(lambda: call(given))
            assert records == engines, moment
            assert_same(actual, expected)
    assert_same(call(given), expected)


def test_no_copy_runs_a_finaliser(checkpoints):
    finalised, processor = [], AutoProcessor.from_pretrained(checkpoints["qwen3_vl"])
    for part in (processor, processor.image_processor, processor.video_processor):
        part.__class__ = type("Mine", (type(part),), {"__del__": lambda _: finalised.append(1)})
    enable()
    chat = [{"role": "user", "content": [{"type": "image", "image": picture()}]}]
    processor(text=[IMAGE], images=[picture()]), hf_fastpatch.count_tokens(processor, [chat])
    processor.video_processor(noise(4, 64, 64, 3))
    gc.collect()
    assert not finalised


def test_padding_follows_the_call_and_not_another_thread(checkpoints, monkeypatch):
    processor = AutoProcessor.from_pretrained(checkpoints["qwen2_vl"])
    call = {"text": [IMAGE, "Hi"], "images": [picture(200, 300)], "padding": True}
    expected = processor(**call)
    swap_in(processor)(**call), processor(**call)
    warn, main = processor.tokenizer._eventual_warn_about_too_long_sequence, threading.get_ident()

    def after_encoding(*args):
        if threading.get_ident() == main:
            ThreadPoolExecutor(1).submit(processor.tokenizer, "not padded").result()
        warn(*args)

    monkeypatch.setattr(
        processor.tokenizer, "_eventual_warn_about_too_long_sequence", after_encoding
    )
    assert_same(processor(**call), expected)
