"""Exports: with the package, without it, without trust, and through a stand-in Hub."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import stand_in_hub
from huggingface_hub import ModelCard
from support import (
    ROOT,
    Fast,
    assert_same,
    budget,
    noise,
    ours,
    picture,
    run_python,
    upstream,
)
from transformers import AutoImageProcessor, AutoProcessor

import hf_fastpatch
from hf_fastpatch import explain, export
from hf_fastpatch.presets import PRESETS

CALL = {
    "text": ["<|image_pad|><|image_pad|><|vision_start|><|video_pad|><|vision_end|>"],
    "images": [picture(90, 130), picture().convert("L")],
    "videos": [noise(5, 70, 90, 3)],
    "return_tensors": "pt",
}


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def class_names(processor):
    return [type(part).__name__ for part in (processor.image_processor, processor.video_processor)]


def assert_trusted_load_is_ours(folder, stock):
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    assert class_names(processor) == [
        "FastPatchImageProcessor",
        f"FastPatch{class_names(stock)[1]}",
    ]
    assert_same(processor(**CALL), stock(**CALL))
    return processor


@pytest.fixture
def without_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "hf_fastpatch", None)


@pytest.mark.parametrize("resaved", [False, True], ids=["published", "resaved"])
def test_trusted_untrusted_and_saved_again(checkpoint, tmp_path, resaved):
    stock = AutoProcessor.from_pretrained(checkpoint)
    if resaved:
        stock.save_pretrained(checkpoint := tmp_path / "resaved")
    before, plain_json = contents(checkpoint), ours().to_json_string()
    folder = export(checkpoint, tmp_path / "export")
    assert contents(checkpoint) == before
    assert not list(folder.glob("*.safetensors"))
    assert (
        contents(folder)["portable.py"]
        == (ROOT / "hf_fastpatch/engines/portable/patches.py").read_bytes()
    )

    processor = assert_trusted_load_is_ours(folder, stock)
    assert {r.engine for r in explain(processor, CALL["images"], videos=CALL["videos"])} == {
        "native"
    }
    processor.save_pretrained(tmp_path / "again")
    assert_trusted_load_is_ours(tmp_path / "again", stock)
    for source in (folder, tmp_path / "again"):
        for trust in ({}, {"trust_remote_code": False}):
            untrusted = AutoProcessor.from_pretrained(source, **trust)
            assert class_names(untrusted) == class_names(stock)
            assert_same(untrusted(**CALL), stock(**CALL))

    ours().save_pretrained(tmp_path / "other")
    assert contents(tmp_path / "other") == {"preprocessor_config.json": plain_json.encode()}


def test_options_are_refused_where_they_would_spoil_a_later_save(checkpoints, tmp_path):
    folder = export(checkpoints["qwen3_vl"], tmp_path / "export")
    with pytest.raises(ValueError, match="output_dtype while loading"):
        AutoProcessor.from_pretrained(folder, trust_remote_code=True, output_dtype="bfloat16")


def test_without_the_package(checkpoint, tmp_path, request, monkeypatch):
    stock, folder = (
        AutoProcessor.from_pretrained(checkpoint),
        export(checkpoint, tmp_path / "export"),
    )
    # The module cache is keyed by content, and must not hand back one that found the package.
    with (folder / "fastpatch.py").open("a") as code:
        code.write(f"# {request.node.name}\n")
    request.getfixturevalue("without_the_package")
    processor = assert_trusted_load_is_ours(folder, stock)
    assert not isinstance(processor.image_processor, Fast)
    processor.save_pretrained(tmp_path / "again")
    assert class_names(AutoProcessor.from_pretrained(tmp_path / "again")) == class_names(stock)
    assert_trusted_load_is_ours(tmp_path / "again", stock)

    module, calls = sys.modules[type(processor.image_processor).__module__], []
    videos = sys.modules[type(processor.video_processor).__module__]
    real = module.write_patches
    for each in {module, videos}:
        monkeypatch.setattr(each, "write_patches", lambda *args: (calls.append(1), real(*args)))
    grid = processor(**CALL)["video_grid_thw"]
    assert len(calls) == 2 + grid[0, 0]

    for kwargs in (
        {"do_rescale": False, "do_normalize": False},
        {"resample": 0},
        budget(900, 2000),
    ):
        images = [picture(90, 130), noise(3, 50, 60)]
        assert_same(
            processor.image_processor(images, **kwargs), stock.image_processor(images, **kwargs)
        )

    # A later transformers that no longer fits, whether it fails or silently differs.
    for misfit in (None, lambda *args: args[-1].zero_()):
        for each in {module, videos}:
            monkeypatch.setattr(each, "write_patches", misfit)
            each._fits.cache_clear()
        assert_same(processor(**CALL), stock(**CALL))


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_and_their_cards(tmp_path, preset):
    title = ModelCard.load(ROOT / "model_cards" / f"{preset}.md").text.strip().splitlines()[0]
    card = ModelCard.load(export(preset, tmp_path) / "README.md")
    assert card.data.library_name == "transformers" and title in card.text and "$" not in card.text
    processor = AutoImageProcessor.from_pretrained(tmp_path, trust_remote_code=True)
    assert_same(processor(picture()), upstream(config=PRESETS[preset].image)(picture()))


def test_a_pixel_budget_and_no_local_path_in_the_card(checkpoint, tmp_path):
    folder = export(checkpoint, tmp_path, min_pixels=4000, max_pixels=9000)
    assert "| 4,000 | 9,000 |" in (card := (folder / "README.md").read_text())
    assert checkpoint not in card
    processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=True)
    height, width = explain(processor, picture(500, 500))[0].resized
    assert 4000 <= height * width <= 9000


def test_refusals_leave_everything_as_it_was(checkpoints, tmp_path):
    source = Path(shutil.copytree(checkpoints["qwen2_vl"], tmp_path / "source"))
    (tmp_path / "link").symlink_to(source)
    before = contents(source)
    for dest in (source, tmp_path / "link", source / "config.json", source / "inner"):
        with pytest.raises((FileExistsError, ValueError), match="export to"):
            export(source, dest)
    with pytest.raises(ValueError, match="Repo id"):
        export(source, tmp_path / "new", push='a/b"); import os #')
    assert contents(source) == before

    config = json.loads(before["preprocessor_config.json"])
    for change, message in [
        ({"auto_map": {"AutoImageProcessor": "mine.Mine"}}, "remote code of its own"),
        ({"image_processor_type": "CLIPImageProcessor"}, "no Qwen-VL image processor"),
    ]:
        (source / "preprocessor_config.json").write_text(json.dumps(config | change))
        with pytest.raises(ValueError, match=message):
            hf_fastpatch.export(source, tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_push_and_download_with_the_real_client(checkpoints, tmp_path):
    code = """
        import os, pickle, sys
        from transformers import AutoProcessor
        from hf_fastpatch import explain
        from hf_fastpatch.cli import main
        from support import assert_same, picture

        os.chdir(sys.argv[1])
        assert main(["export", "me/model", "a", "--push", "me/fast"]) == 0
        assert main(["export", "me/model", "b", "--push", "me/fast"]) == 0
        assert main(["export", "qwen3-vl", "c", "--push", "me/open", "--public"]) == 0
        assert main(["export", "me/model", "d", "--push", "Me/Model"]) == 1
        assert main(["export", "qwen3-vl", "d", "--push", "me/model"]) == 1
        assert main(["export", "me/absent", "d"]) == 1 and not os.path.exists("d")
        ours = AutoProcessor.from_pretrained("me/fast", trust_remote_code=True)
        assert explain(ours, picture())[0].engine == "native"
        stock = AutoProcessor.from_pretrained("me/model")
        assert_same(pickle.loads(pickle.dumps(ours.image_processor))(picture()), stock.image_processor(picture()))
    """  # noqa: E501
    model = contents(checkpoints["qwen2_5_vl"])
    with stand_in_hub.serve() as hub:
        hub.repos["me/model"] = dict(model)
        env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": "stand-in", "HF_HOME": str(tmp_path / "home")}
        env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        run_python(
            code, tmp_path, env=os.environ | env | {"NO_PROXY": "127.0.0.1"}, cwd=ROOT / "tests"
        )
    assert hub.repos["me/model"] == model
    assert hub.repos["me/fast"] == {".gitattributes": b"", **contents(tmp_path / "b")}
    assert (hub.private["me/fast"], hub.private["me/open"]) == (True, False)
    assert b'from_pretrained("me/fast"' in hub.repos["me/fast"]["README.md"]
    assert not list((tmp_path / "home").rglob("*.safetensors"))
