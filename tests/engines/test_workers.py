"""Copies, worker processes, threads, and the lifetime of outputs."""

import copy
import gc
import multiprocessing
import os
import pickle
import random
import sys
import sysconfig
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from support import (
    QWEN3,
    Fast,
    Pil,
    Unfused,
    Video2,
    Video3,
    assert_engine,
    assert_same,
    linux_only,
    noise,
    ours,
    picture,
    run_python,
    stock_class,
    tiny_models,
    upstream,
)
from transformers import AutoProcessor

import hf_fastpatch
from engines.test_shared_buffers import buffer_of
from hf_fastpatch.common import probes
from hf_fastpatch.engines import choice
from hf_fastpatch.engines.native import engine as native
from hf_fastpatch.processors import class_state
from hf_fastpatch.processors.fused.settings import settings_cache
from hf_fastpatch.sources import kept_memory


@pytest.mark.parametrize("cls", [Fast, Pil, Video2, Video3])
def test_copies(cls):
    inputs, original = noise(4, 64, 96, 3), ours(cls)
    pickled = pickle.dumps(original)
    original(inputs)
    assert pickle.dumps(original) == pickled
    for clone in (pickle.loads(pickled), copy.copy(original), copy.deepcopy(original)):
        assert_engine(clone, inputs)
        assert_same(clone(inputs), upstream(cls)(inputs))


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.sweep(keep_one_in=2)
def test_data_loader(method):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"no {method} here")
    images = [picture(400, 500, seed) for seed in range(6)]
    torch.set_num_threads(2)
    ours()(images)
    loader = torch.utils.data.DataLoader(
        images, 1, num_workers=2, collate_fn=ours(), multiprocessing_context=method, timeout=200
    )
    batches = list(loader)
    for batch, image in zip(batches, images, strict=True):
        assert_same(batch, upstream()(image))
    assert sys.platform != "linux" or buffer_of(batches[-1]["pixel_values"])


@linux_only
def test_a_raw_fork_after_the_parent_has_used_threads():
    big = picture(900, 1100)
    cases = [
        (Fast, [big, big.convert("L"), big.convert("RGBA"), np.array(big)]),
        (Fast, [torch.from_numpy(noise(3, 900, 2100)).float()]),
        (Pil, [big]),
        (Video3, [noise(4, 500, 600, 3)]),
    ]
    torch.set_num_threads(2)
    expected = [np.asarray(upstream(cls)(inputs)[cls._family.values_key]) for cls, inputs in cases]
    ours()(big)

    def child():
        choice.choices.clear()  # so that the self-check runs here too
        for (cls, inputs), values in zip(cases, expected, strict=True):
            assert np.array_equal(ours(cls)(inputs)[cls._family.values_key], values)
            assert_engine(ours(cls), inputs)
        assert any(thread.name == "hf_fastpatch" for thread in threading.enumerate())

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(120)
    process.kill()
    assert process.exitcode == 0


def test_datasets_map_with_a_stable_fingerprint():
    datasets = pytest.importorskip("datasets", exc_type=ImportError)
    data = datasets.Dataset.from_dict({"seed": list(range(4))})

    def mapped(processor):
        def values(row):
            return {
                "values": processor(picture(seed=row["seed"]))["pixel_values"].numpy().tobytes()
            }

        return data.map(values, num_proc=2)

    used = ours()
    used(picture(99, 99))
    first, second = mapped(ours()), mapped(used)
    assert first._fingerprint == second._fingerprint != mapped(ours(config=QWEN3))._fingerprint
    for row in first:
        assert (
            row["values"] == upstream()(picture(seed=row["seed"]))["pixel_values"].numpy().tobytes()
        )


def test_eight_python_threads_on_one_processor(engine, threads):
    images = [picture(200 + 9 * seed, 300, seed) for seed in range(16)] * 3
    with ThreadPoolExecutor(8) as executor:
        results = list(executor.map(ours(), images))
    for result, image in zip(results, images, strict=True):
        assert_same(result, upstream()(image))


def mixed_calls(folder):
    """A call of each kind. They share their processors, and run upstream's code until `enable`."""
    whole = AutoProcessor.from_pretrained(tiny_models.build(folder, "qwen3_vl", weights=False))
    qwen, clip, large = upstream(), stock_class("CLIP")(), picture(300, 340)
    for name in ("a.png", "a.jpg"):
        large.save(folder / name)
    frames = [picture(64, 96, seed) for seed in range(4)]
    prompt = {"text": ["a<|image_pad|>b"], "images": [picture(100, 130)], "return_tensors": "pt"}

    def with_pillow():
        with Image.open(folder / "a.png") as image:
            return {"pixels": np.array(image.resize((200, 150)))}

    return [
        partial(qwen, [picture(60, 90), picture(120, 70)]),
        partial(qwen, picture(620, 620)),  # whose output comes from the pool of buffers
        partial(qwen, [str(folder / "a.png"), str(folder / "a.jpg")]),
        partial(upstream(Pil), picture(90, 110)),
        partial(upstream(Video3), [frames], do_sample_frames=False),
        partial(clip, picture(80, 100)),
        partial(Unfused(size={"height": 64, "width": 96}), picture(450, 450)),
        lambda: whole(**prompt),
        with_pillow,
    ]


def counts():
    total = Counter()
    for row in hf_fastpatch.stats():
        total[row.route, row.engine, "calls"] += row.calls
        total[row.route, row.engine, "pictures"] += row.pictures
    return total


@pytest.mark.platforms
def test_eight_threads_on_every_route_from_cold_caches(tmp_path, monkeypatch):
    """HF_FASTPATCH_TEST_ROUNDS makes it longer. It matters most in Python without the GIL."""
    calls = mixed_calls(tmp_path)
    cases = [(call, call()) for call in calls]
    monkeypatch.setattr(native, "_BYTES_PER_THREAD", 1)  # so that the helper threads take part
    hf_fastpatch.enable(pillow=True)
    start = threading.Barrier(8, timeout=300)

    def run_all(seed):
        torch.set_num_threads(1 + seed % 2)
        start.wait()
        for call, expected in random.Random(seed).sample(cases, len(cases)):
            assert_same(call(), expected)

    before, rounds = counts(), int(os.environ.get("HF_FASTPATCH_TEST_ROUNDS", 1))
    for number in range(rounds):
        if number % 10 == 0:
            for cache in (probes.results, choice.choices, settings_cache, class_state._states):
                cache.clear()
        with ThreadPoolExecutor(8) as executor:
            list(executor.map(run_all, range(8 * number, 8 * number + 8)))
    threaded, before = counts() - before, counts()
    for call in calls:
        call()
    alone = counts() - before
    assert threaded == {key: 8 * rounds * count for key, count in alone.items()}
    engines = {(route, engine) for route, engine, _ in alone if route != "PNG loading"}
    assert {pair for pair in engines if pair[1] != "native"} == {(Unfused.__name__, "steps")}
    assert len(engines) == 6 and alone["Image.resize", "native", "calls"] == 1


@pytest.mark.platforms
@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="this Python has a GIL")
def test_the_core_and_the_png_decoder_leave_the_gil_off(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHON_GIL", raising=False)
    picture(300, 400).save(tmp_path / "a.png")
    code = """
        import sys, hf_fastpatch
        from PIL import Image
        hf_fastpatch.enable(pillow=True)
        Image.open(sys.argv[1]).resize((200, 100))
        assert {row.engine for row in hf_fastpatch.stats()} == {"native", "kornia-rs"}
        assert not sys._is_gil_enabled()
    """
    run_python(code, tmp_path / "a.png")


def test_no_more_threads_than_torch_allows(monkeypatch):
    from hf_fastpatch import _core

    write_bands, seen = _core.write_bands, set()
    monkeypatch.setattr(
        _core, "write_bands", lambda *args: (seen.add(threading.get_ident()), write_bands(*args))
    )
    for allowed in (3, 2, 1):
        torch.set_num_threads(allowed)
        seen.clear()
        ours()([picture(700, 700)] * 12)
        assert 1 <= len(seen) <= allowed


@pytest.mark.parametrize(
    "keep",
    [
        lambda values: values,
        lambda values: values[5:],
        lambda values: values.detach().T,
        lambda values: values.numpy()[3:],
        np.from_dlpack,
        lambda values: torch.empty(0).set_(values.untyped_storage()),
    ],
)
def test_no_later_call_overwrites_any_view_of_an_output(keep):
    kept = keep(ours()(picture(400, 400))["pixel_values"])
    snapshot = copy.deepcopy(kept)
    gc.collect()
    for seed in (1, 2, 3):
        ours()(picture(400, 400, seed))
    assert np.array_equal(kept, snapshot)


def test_released_outputs_are_reused_and_the_pool_is_bounded(monkeypatch):
    monkeypatch.setattr(kept_memory, "POOL_BYTES", 10 << 20)
    kept_memory._idle.clear()
    address = ours()(picture(400, 400))["pixel_values"].data_ptr()
    assert len(kept_memory._idle) == 1
    outputs = [ours()(picture(400, 400)) for _ in range(8)]
    assert outputs[0]["pixel_values"].data_ptr() == address
    del outputs
    assert 0 < sum(buffer.size for buffer in kept_memory._idle.values()) <= 10 << 20
