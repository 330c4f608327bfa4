"""`enable`, `disable`, `swap_in`, subclasses and saving."""

import copy
import inspect
import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from support import (
    TRANSFORMERS,
    Fast,
    Pil,
    Video2,
    Video3,
    assert_same,
    noise,
    ours,
    picture,
    run_python,
    upstream,
)
from transformers import AutoImageProcessor, AutoProcessor, AutoVideoProcessor
from transformers.models.auto.image_processing_auto import (
    IMAGE_PROCESSOR_MAPPING,
    IMAGE_PROCESSOR_MAPPING_NAMES,
)
from transformers.processing_utils import ProcessorMixin

from hf_fastpatch import disable, enable, explain, swap_in
from hf_fastpatch.attach.switching import attach_in_place, vllm_plugin

MODEL_TYPES = [k for k, v in IMAGE_PROCESSOR_MAPPING_NAMES.items() if "Qwen2VLImage" in str(v)]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def loads_ours(checkpoint):
    return type(AutoImageProcessor.from_pretrained(checkpoint)) is Fast


def test_they_are_subclasses_of_upstreams():
    from transformers.image_processing_utils_fast import BaseImageProcessorFast

    assert issubclass(Fast, transformers.Qwen2VLImageProcessorFast)
    assert issubclass(Fast, BaseImageProcessorFast)
    assert issubclass(Video2, transformers.Qwen2VLVideoProcessor)
    assert issubclass(Video3, transformers.Qwen3VLVideoProcessor)


def test_importing_changes_nothing_and_says_nothing(checkpoints):
    code = """
        import sys, hf_fastpatch
        assert "torch" not in sys.modules
        from hf_fastpatch import FastPatchImageProcessor, enable
        import torch, transformers
        loaded = transformers.AutoProcessor.from_pretrained(sys.argv[1])
        assert not isinstance(loaded.image_processor, FastPatchImageProcessor)
        print("ours:", file=sys.stderr)
        FastPatchImageProcessor()(torch.zeros(3, 45, 70, dtype=torch.uint8))
        assert not torch.cuda.is_initialized() and "hf_fastpatch.engines.triton" not in sys.modules
    """
    said = run_python(code, checkpoints["qwen3_vl"]).stderr
    assert said.endswith("ours:\n") and "deprecated" not in said


def test_every_way_of_loading(checkpoint):
    stock = AutoProcessor.from_pretrained(checkpoint)
    video = Video3 if "Qwen3" in type(stock).__name__ else Video2
    enable()
    for processor in (
        AutoProcessor.from_pretrained(checkpoint),
        type(stock).from_pretrained(checkpoint),
        transformers.pipeline("image-text-to-text", checkpoint).processor,
    ):
        assert type(processor) is type(stock)
        assert (type(processor.image_processor), type(processor.video_processor)) == (Fast, video)
    assert loads_ours(checkpoint)
    assert type(AutoVideoProcessor.from_pretrained(checkpoint)) is video
    assert type(AutoProcessor.from_pretrained(checkpoint, use_fast=False).image_processor) is Pil
    if TRANSFORMERS >= (5, 4):
        assert type(AutoImageProcessor.from_pretrained(checkpoint, backend="pil")) is Pil


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_model_type_that_maps_to_this_processor(tmp_path, model_type):
    (tmp_path / "preprocessor_config.json").write_text("{}")
    config = object.__new__(transformers.CONFIG_MAPPING[model_type])
    stock = AutoImageProcessor.from_pretrained(tmp_path, config=config, use_fast=True)
    with enable():
        loaded = AutoImageProcessor.from_pretrained(tmp_path, config=config, use_fast=True)
    assert type(loaded)._upstream is type(stock)


def test_other_models_and_their_remote_code_are_untouched(checkpoints, tmp_path):
    (tmp_path / "preprocessor_config.json").write_text(
        '{"image_processor_type": "CLIPImageProcessor"}'
    )
    enable()
    assert type(AutoImageProcessor.from_pretrained(tmp_path)).__name__.startswith("CLIP")

    custom = Path(shutil.copytree(checkpoints["qwen3_vl"], tmp_path / "custom"))
    stock = Fast._upstream
    (custom / "mine.py").write_text(
        f"from {stock.__module__} import {stock.__name__} as Base\nclass Mine(Base): pass"
    )
    config = json.loads((custom / "preprocessor_config.json").read_text())
    config["auto_map"] = {"AutoImageProcessor": "mine.Mine"}
    (custom / "preprocessor_config.json").write_text(json.dumps(config))
    assert (
        type(AutoImageProcessor.from_pretrained(custom, trust_remote_code=True)).__name__ == "Mine"
    )


def test_enable_is_idempotent_and_exactly_reversible(checkpoints):
    checkpoint = checkpoints["qwen2_vl"]
    parts = [cls._upstream for cls in (Fast, Pil, Video2, Video3)]
    touched = [ProcessorMixin, *(base for cls in parts for base in cls.__mro__)]
    AutoProcessor.from_pretrained(checkpoint)  # which leaves marks of its own
    before = [dict(vars(cls)) for cls in touched]
    enable()
    enable()
    with enable():
        assert loads_ours(checkpoint)
    assert loads_ours(checkpoint)
    disable()
    assert not loads_ours(checkpoint)
    disable()
    with pytest.raises(KeyError), enable():
        assert loads_ours(checkpoint)
        raise KeyError
    assert not loads_ours(checkpoint)
    assert [dict(vars(cls)) for cls in touched] == before


@pytest.mark.parametrize("use_fast", [True, False])
def test_swap_in_keeps_the_arithmetic(checkpoint, use_fast):
    processor = AutoProcessor.from_pretrained(checkpoint, use_fast=use_fast)
    call = {"text": ["<|image_pad|>"], "images": [picture(300, 400)], "return_tensors": "pt"}
    expected = processor(**call)
    assert swap_in(swap_in(processor)) is processor
    assert type(processor.image_processor) is (Fast if use_fast else Pil)
    assert [r.engine for r in explain(processor, picture(), videos=noise(4, 64, 64, 3))] == [
        "native"
    ] * 2
    assert_same(processor(**call), expected)


def test_swap_in_refuses_and_changes_nothing(checkpoints):
    with pytest.raises(TypeError, match="does not support MaskFormer"):
        swap_in(transformers.MaskFormerImageProcessor())

    class Custom(Video3._upstream):
        pass

    processor = AutoProcessor.from_pretrained(checkpoints["qwen3_vl"])
    processor.video_processor = Custom()
    with pytest.raises(TypeError, match=r"Custom is a subclass.*FastPatchQwen3VLVideoProcessor"):
        swap_in(processor)
    assert type(processor.image_processor) is Fast._upstream


@pytest.mark.parametrize("cls", [Fast, Pil, Video3])
@pytest.mark.parametrize("step", ["resize", "normalize"])
def test_a_subclass_is_obeyed(cls, step):
    if not hasattr(cls, step):
        pytest.skip("this version has no such step")

    def darkening(base):
        def method(self, *args, **kwargs):
            return getattr(base, step)(self, *args, **kwargs) // 2

        return type("Dark", (base,), {step: method})

    config = ours(cls).to_dict()
    inputs = noise(4, 45, 70, 3)
    processor = ours(darkening(cls), config)
    assert_same(processor(inputs), ours(darkening(cls._upstream), config)(inputs))
    assert f"Dark overrides {step}" in explain(processor, inputs)[0].reason
    assert "Dark" in processor.to_dict().values()


def test_an_override_on_the_instance_is_obeyed_and_files_still_read_right(tmp_path):
    picture().save(tmp_path / "a.bmp")
    pair = ours(), upstream()
    for processor in pair:
        processor.normalize = lambda image, *args, **kwargs: -image
    expected = pair[1]([picture()] * 2)["pixel_values"].half()
    flipped = noise(45, 70, 3)[..., ::-1].copy()[..., ::-1]
    actual = pair[0]([tmp_path / "a.bmp", flipped], output_dtype=torch.float16)["pixel_values"]
    assert torch.equal(actual, expected)


def test_a_subclass_that_only_sets_defaults_stays_native():
    defaults = {"patch_size": 8, "max_video_tokens": 9, "cap_pixels_per_frame": True}
    pair = [type("Small", (base,), defaults)() for base in (Video3, Video3._upstream)]
    assert explain(pair[0], noise(4, 64, 64, 3))[0].engine == "native"
    assert_same(*(processor(noise(4, 64, 64, 3)) for processor in pair))


@pytest.mark.parametrize("use_fast", [True, False])
@pytest.mark.parametrize("how", ["enable", "swap_in"])
def test_saved_files_are_byte_identical(checkpoint, tmp_path, use_fast, how):
    def save(name, processor):
        processor(text=["<|image_pad|>"], images=[picture()])
        processor.save_pretrained(tmp_path / name / "full")
        processor.image_processor.save_pretrained(tmp_path / name / "parts")
        processor.video_processor.save_pretrained(tmp_path / name / "parts")
        return contents(tmp_path / name / "full"), contents(tmp_path / name / "parts")

    expected = save("upstream", AutoProcessor.from_pretrained(checkpoint, use_fast=use_fast))
    if how == "enable":
        enable()
        options = {"output_dtype": torch.float16, "cpu_exact": True}
        processor = AutoProcessor.from_pretrained(checkpoint, use_fast=use_fast, **options)
        assert processor.image_processor.output_dtype == torch.float16
    else:
        processor = swap_in(AutoProcessor.from_pretrained(checkpoint, use_fast=use_fast))
        processor.image_processor.output_dtype = torch.float16
    assert save("ours", processor) == expected


@pytest.mark.parametrize(("value", "on"), [(None, False), ("0", False), ("1", True)])
def test_the_vllm_plugin_is_opt_in(checkpoints, monkeypatch, value, on):
    monkeypatch.setattr(os, "environ", {**os.environ, "HF_FASTPATCH_VLLM": value or ""})
    assert vllm_plugin() is None  # anything else would claim to be a platform
    loaded = AutoImageProcessor.from_pretrained(checkpoints["qwen3_vl"])
    assert type(loaded) is Fast._upstream and explain(loaded)[0].ours == on


@pytest.mark.parametrize("switch", [enable, attach_in_place])
def test_a_config_that_names_our_class(tmp_path, switch):
    config = {"image_processor_type": "FastPatchImageProcessor", "patch_size": 16}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    before = dict(IMAGE_PROCESSOR_MAPPING._extra_content)
    with switch():
        loaded = AutoImageProcessor.from_pretrained(tmp_path, merge_size=1)
    assert (type(loaded), loaded.patch_size, loaded.merge_size) == (Fast, 16, 1)
    assert IMAGE_PROCESSOR_MAPPING._extra_content == before


def test_enable_imports_nothing_and_acts_on_later_imports(checkpoints):
    code = """
        import sys, hf_fastpatch
        finders = list(sys.meta_path)
        with hf_fastpatch.enable():
            assert not {"torch", "transformers", "qwen_vl_utils"} & sys.modules.keys()
        assert sys.meta_path == finders
        hf_fastpatch.enable()
        from transformers import AutoProcessor
        parts = hf_fastpatch.explain(AutoProcessor.from_pretrained(sys.argv[1]))
        assert [(part.ours, part.engine) for part in parts] == [(True, "native")] * 2
        assert "transformers.models.glm4v.image_processing_glm4v" not in sys.modules
    """
    run_python(code, checkpoints["qwen3_vl"])


def test_the_name_by_which_verl_chooses_position_ids(checkpoint):
    stock = AutoProcessor.from_pretrained(checkpoint)
    with enable():
        processor = AutoProcessor.from_pretrained(checkpoint)
    assert "Qwen2VLImageProcessor" in type(processor.image_processor).__name__
    assert repr(processor) == repr(stock)
    assert inspect.signature(processor.apply_chat_template) == inspect.signature(
        stock.apply_chat_template
    )


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))]
)
def test_a_copy_of_a_full_processor_uses_its_own_attributes(checkpoints, duplicate):
    twin = duplicate(swap_in(AutoProcessor.from_pretrained(checkpoints["qwen2_vl"])))
    twin.chat_template = "{{ messages[0].content[0].type }}"
    content = [{"type": "input_text", "text": ""}]
    assert twin.apply_chat_template([{"role": "user", "content": content}]) == "text"
