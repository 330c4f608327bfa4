"""Our steps on upstream's own classes, as `exec` and the vLLM plugin attach them."""

import copy
import doctest
import inspect
import json
import pickle
import shutil
import sys
import types
from pathlib import Path

import pytest
import torch
from support import (
    Fast,
    Pil,
    Unfused,
    Video2,
    Video3,
    assert_same,
    counted,
    noise,
    ours,
    picture,
    run_python,
    upstream,
)
from transformers import AutoImageProcessor, AutoProcessor

import hf_fastpatch
from hf_fastpatch import disable, enable, explain, swap_in
from hf_fastpatch.attach.switching import attach_in_place
from hf_fastpatch.processors import qwen

public = pytest.mark.parametrize("cls", [Fast, Pil, Video2, Video3])
INPUTS = noise(4, 70, 90, 3)
CALL = {
    "text": ["<|image_pad|><|vision_start|><|video_pad|><|vision_end|>"],
    "images": [picture()],
    "videos": [INPUTS],
    "return_tensors": "pt",
}


def engines(call):
    result, ran = counted(call)
    return result, {
        engine for route, engine, _ in ran if route.endswith(("Processor", "Pil", "Fast", "Mine"))
    }


@pytest.mark.parametrize("use_fast", [True, False])
def test_nothing_about_a_processor_changes_but_its_speed(checkpoint, use_fast):
    hasher = pytest.importorskip("datasets.fingerprint", exc_type=ImportError).Hasher

    def looks(processor):
        parts = processor.image_processor, processor.video_processor
        return (
            [(type(p), list(vars(p)), dir(p), repr(p)) for p in (processor, *parts)],
            [
                (p.valid_kwargs if hasattr(p, "valid_kwargs") else None, pickle.dumps(p))
                for p in parts
            ],
            [hasher.hash(p) for p in (processor, *parts, parts[0].preprocess)],
            type(copy.deepcopy(processor).image_processor),
        )

    stock = AutoProcessor.from_pretrained(checkpoint, use_fast=use_fast)
    looks(stock)  # copying leaves a mark on a class
    expected, before = stock(**CALL), looks(stock)
    with attach_in_place():
        processor = AutoProcessor.from_pretrained(checkpoint, use_fast=use_fast)
        actual, ran = engines(lambda: processor(**CALL))
        assert looks(processor) == before
    assert_same(actual, expected)
    assert ran == {"native"} and engines(lambda: processor(**CALL))[1] == set()


@public
@pytest.mark.parametrize("switch", [enable, attach_in_place])
def test_any_instance_is_fast_however_it_was_made(cls, switch):
    class Mine(cls._upstream):
        def preprocess(self, *args, **kwargs):
            return {**super().preprocess(*args, **kwargs), "mine": 1}

    processors = [upstream(cls), ours(Mine, upstream(cls).to_dict())]
    expected = [processor(INPUTS) for processor in processors]
    with switch():
        for processor, theirs in zip(processors, expected, strict=True):
            actual, ran = engines(lambda: processor(INPUTS))  # noqa: B023
            assert_same(actual, theirs)
            assert ran == {"native"} == {explain(processor)[0].engine}


def test_remote_code_that_derives_from_a_supported_class(checkpoints, tmp_path):
    folder, stock = Path(shutil.copytree(checkpoints["qwen3_vl"], tmp_path / "m")), Fast._upstream
    code = f"from {stock.__module__} import {stock.__name__} as Base\nclass Mine(Base): pass"
    (folder / "mine.py").write_text(code)
    config = json.loads((folder / "preprocessor_config.json").read_text())
    config["auto_map"] = {"AutoImageProcessor": "mine.Mine"}
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    with attach_in_place():
        loaded = AutoImageProcessor.from_pretrained(folder, trust_remote_code=True)
        assert counted(lambda: loaded(picture()))[1] == [("Mine", "native", None)]


@pytest.mark.parametrize(
    ("cls", "step"),
    [
        (Fast, "_preprocess"),
        (Fast, "_prepare_image_like_inputs"),
        (Video3, "_preprocess"),
        (Video3, "_prepare_input_videos"),
        (Video3, "_decode_and_sample_videos"),
    ],
)
def test_a_tools_own_step_runs_on_what_upstream_would_give_it(cls, step):
    seen = []

    def own(self, *args, **kwargs):
        first = args[0] if args else kwargs.get("videos", kwargs.get("images"))
        seen.append(
            (type(first), type(first[0]) if "decode" in step or step == "_preprocess" else None)
        )
        return getattr(cls._upstream, step)(self, *args, **kwargs)

    processor = ours(type("Mine", (cls._upstream,), {step: own}), upstream(cls).to_dict())
    expected = processor(INPUTS)
    with attach_in_place():
        actual, ran = counted(lambda: processor(INPUTS))
    assert_same(actual, expected)
    assert ran == [("Mine", "upstream", f"Mine overrides {step}")] and seen[0] == seen[1]


def test_a_private_step_that_a_tool_calls_itself_stays_upstreams():
    processor, video = upstream(Video2), torch.from_numpy(noise(2, 3, 56, 56))
    with attach_in_place():
        (prepared,) = processor._prepare_input_videos([video])
    assert torch.equal(prepared, video)


@pytest.mark.parametrize("off", ["", "1"])
def test_our_options_work_and_are_never_saved(checkpoint, tmp_path, monkeypatch, off):
    stock = AutoProcessor.from_pretrained(checkpoint)
    expected = {k: v.half() if "pixel" in k else v for k, v in stock(**CALL).items()}
    stock.save_pretrained(tmp_path / "stock")
    monkeypatch.setenv("HF_FASTPATCH_OFF", off)
    with attach_in_place():
        actual, ran = engines(lambda: stock(**CALL, output_dtype=torch.float16))
        assert_same(actual, expected)
        assert ran == {"upstream" if off else "native"}
        loaded = AutoProcessor.from_pretrained(checkpoint, output_dtype="float16")
        assert_same(loaded(**CALL), expected)
        loaded(**CALL), loaded.save_pretrained(tmp_path / "ours")
        built = Fast._upstream(output_dtype=torch.float16)
        assert built(picture())["pixel_values"].dtype == torch.float16
        assert "output_dtype" not in built.to_json_string()
    for saved in (tmp_path / "stock").glob("*config.json"):
        assert saved.read_bytes() == (tmp_path / "ours" / saved.name).read_bytes()


def test_off_gives_upstreams_result_and_the_program_still_runs(tmp_path, monkeypatch):
    from PIL import Image

    Image.fromarray(noise(45, 70, 4)).save(path := tmp_path / "clear.png")
    monkeypatch.setenv("HF_FASTPATCH_OFF", "1")
    actual, ran = counted(lambda: ours()([path, path.read_bytes()]))
    assert_same(actual, upstream()([str(path)] * 2))
    assert ran == [(Fast.__name__, "upstream", "HF_FASTPATCH_OFF=1")]
    with enable(pillow=True):
        assert counted(lambda: picture(300, 400).resize((99, 99)))[1] == []


def test_a_block_under_exec_leaves_exec_on(checkpoints):
    attach_in_place(pillow=True)
    with enable():
        assert type(AutoImageProcessor.from_pretrained(checkpoints["qwen2_vl"])) is Fast
    loaded = AutoImageProcessor.from_pretrained(checkpoints["qwen2_vl"])
    assert type(loaded) is Fast._upstream and explain(loaded)[0].engine == "native"
    disable()
    assert not explain(loaded)[0].ours


def test_a_patch_that_someone_has_wrapped_does_nothing_once_it_is_off(monkeypatch):
    enable()
    stock, inner = Video2._upstream, Video2._upstream.preprocess
    monkeypatch.setattr(stock, "preprocess", lambda *args, **kwargs: inner(*args, **kwargs))
    disable()
    assert counted(lambda: upstream(Video2)(INPUTS))[1] == []


def test_in_sglang_every_route_keeps_upstreams_type(checkpoints, monkeypatch):
    monkeypatch.setitem(sys.modules, "sglang", types.ModuleType("sglang"))
    swapped = swap_in(AutoProcessor.from_pretrained(checkpoints["qwen3_vl"]))
    assert explain(swapped)[0].engine == "native"
    enable()
    for processor in (swapped, AutoProcessor.from_pretrained(checkpoints["qwen3_vl"])):
        assert type(processor.image_processor) is Fast._upstream


def test_the_advice_of_explain_works():
    mine = type("Mine", (Fast._upstream,), {})()
    assert "swap_in" not in explain(mine)[0].reason and "enable()" in explain(mine)[0].reason
    with enable():
        assert explain(mine)[0].engine == "native"
    assert "swap_in" in explain(upstream())[0].reason
    assert explain(swap_in(upstream()))[0].engine == "native"
    other = Unfused()
    assert "swap_in" not in explain(other)[0].reason and "enable()" in explain(other)[0].reason
    with enable():
        assert explain(other)[0].engine == explain(other, picture(600, 900))[0].engine == "steps"


def test_a_class_that_is_left_to_upstream_is_counted():
    with attach_in_place():
        (record,) = counted(lambda: Unfused(do_resize=False)([picture()] * 2))[1]
    assert record == (Unfused.__name__, "upstream", "this class is not a fused one")


@public
def test_the_public_classes_are_plain_statements(cls):
    source = inspect.getsource(cls)
    assert f"class {cls.__qualname__}(" in source and inspect.getsourcefile(cls) == qwen.__file__
    assert getattr(hf_fastpatch.processors.classes, cls.__qualname__) is cls
    example = doctest.DocTestParser().get_doctest(cls.__doc__, dict(vars(qwen)), "", None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert "Args:" in cls.__doc__ and attempted and not failed


@pytest.mark.slow
def test_a_users_own_full_processor_is_published(checkpoints, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from transformers import Qwen2VLProcessor\nclass Mine(Qwen2VLProcessor): pass"
    )
    code = """
        import sys, hf_fastpatch
        from mine import Mine
        from transformers import AutoProcessor
        with hf_fastpatch.enable():
            processor = Mine.from_pretrained(sys.argv[1])
            processor.register_for_auto_class()
            processor.save_pretrained("saved")
        loaded = AutoProcessor.from_pretrained("saved", trust_remote_code=True)
        assert type(loaded).__name__ == "Mine"
    """
    run_python(code, checkpoints["qwen2_vl"], cwd=tmp_path)
