"""Exports: with the package, without it, without trust, and through a stand-in Hub."""

import itertools
import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from support import (
    ROOT,
    Fast,
    Pil,
    Video2,
    Video3,
    assert_same,
    noise,
    ours,
    picture,
    run_python,
    stand_in_hub,
    stock_class,
    upstream,
)
from transformers import AutoImageProcessor, AutoProcessor, AutoVideoProcessor

import hf_fastpatch
from hf_fastpatch import explain, export, swap_in
from hf_fastpatch.attach.switching import attach_in_place
from hf_fastpatch.hub import exporting
from hf_fastpatch.hub.presets import PRESETS
from hf_fastpatch.processors.compat import class_of
from hf_fastpatch.processors.families import FAMILIES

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
        "FastPatchQwen2VLImageProcessorFast",
        f"FastPatch{class_names(stock)[1]}",
    ]
    assert class_names(stock)[0] in class_names(processor)[0]
    assert_same(processor(**CALL), stock(**CALL))
    return processor


def change(path, **changes):
    """A value of None removes its key."""
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({k: v for k, v in config.items() if v is not None}))


@pytest.fixture
def source(checkpoints, tmp_path):
    return Path(shutil.copytree(checkpoints["qwen2_vl"], tmp_path / "source"))


@pytest.fixture
def hide_the_package(monkeypatch, request):
    def hide(folder):
        # The module cache is keyed by content, and must not hand back one that found the package.
        with (folder / "fastpatch.py").open("a") as code:
            code.write(f"# {request.node.name}\n")
        monkeypatch.setattr(sys, "path", sys.path.copy())  # the loader adds to it
        monkeypatch.setitem(sys.modules, "hf_fastpatch", None)
        monkeypatch.setitem(sys.modules, "hf_fastpatch.hub.remote_classes", None)
        return folder

    return hide


@pytest.mark.parametrize("resaved", [False, True], ids=["published", "resaved"])
@pytest.mark.sweep(keep_one_in=5)
def test_trusted_untrusted_and_saved_again(checkpoint, tmp_path, resaved):
    stock = AutoProcessor.from_pretrained(checkpoint)
    if resaved:
        stock.save_pretrained(checkpoint := tmp_path / "resaved")
    before, plain_json = contents(checkpoint), ours().to_json_string()
    folder = export(checkpoint, tmp_path / "export")
    assert contents(checkpoint) == before
    assert not list(folder.glob("*.safetensors"))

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


def test_options_while_loading_and_in_a_call(checkpoints, tmp_path):
    folder = export(checkpoints["qwen3_vl"], tmp_path / "export")
    processor = AutoProcessor.from_pretrained(
        folder, trust_remote_code=True, output_dtype="bfloat16"
    )
    assert processor(**CALL)["pixel_values"].dtype == torch.bfloat16
    assert processor(**CALL, output_dtype="float16")["pixel_values"].dtype == torch.float16
    processor.save_pretrained(tmp_path / "again")
    assert not any(
        b"output_dtype" in data
        for name, data in contents(tmp_path / "again").items()
        if name.endswith(".json")
    )


@pytest.mark.parametrize("installed", [True, False])
def test_use_fast_false_gives_pillows_bits(checkpoints, tmp_path, hide_the_package, installed):
    # transformers 4.57 keeps remote code by its folder's name.
    folder = export(checkpoints["qwen3_vl"], tmp_path / f"export_{installed}")
    if not installed:  # then nothing can be imported, and upstream's code runs
        hide_the_package(folder)
    for use_fast in (False, True, False):
        stock, loaded = (
            AutoProcessor.from_pretrained(folder, trust_remote_code=trust, use_fast=use_fast)
            for trust in (False, True)
        )
        assert_same(loaded(**CALL), stock(**CALL))
        assert isinstance(loaded.image_processor, Fast if use_fast else Pil) == installed
    assert Fast._upstream._auto_class is None


def test_in_sglang_a_trusted_load_is_upstreams_class(checkpoints, tmp_path, monkeypatch):
    folder = export(checkpoints["qwen3_vl"], tmp_path / "export")
    monkeypatch.setitem(sys.modules, "sglang", object())
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    assert type(processor.image_processor) is Fast._upstream


@pytest.mark.parametrize("present", ["exec", "enable", "swap_in", "a trusted load"])
def test_an_untrusted_load_is_saved_as_a_plain_checkpoint(checkpoints, tmp_path, present):
    folder = export(checkpoints["qwen3_vl"], tmp_path / "export")
    {"exec": attach_in_place, "enable": hf_fastpatch.enable}.get(present, bool)()
    if present == "a trusted load":
        AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    (swap_in(processor) if present == "swap_in" else processor).save_pretrained(tmp_path / "again")
    hf_fastpatch.disable()
    again = AutoProcessor.from_pretrained(tmp_path / "again", trust_remote_code=True)
    assert type(again.image_processor) is Fast._upstream


@pytest.mark.parametrize(
    "family", [f for f in FAMILIES if not f.is_video and class_of(f)], ids=lambda f: f.name
)
@pytest.mark.sweep(keep_one_in=7)
def test_every_family(family, tmp_path):
    (stock := class_of(family)()).save_pretrained(tmp_path / "source")
    folder = export(tmp_path / "source", tmp_path / family.model)
    loaded = AutoImageProcessor.from_pretrained(folder, trust_remote_code=True, use_fast=True)
    assert type(loaded).__name__.startswith(f"FastPatch{family.name}")
    assert_same(loaded(picture(90, 130)), stock(picture(90, 130)))
    assert (
        sys.modules[type(loaded).__module__].BatchFeature
        is sys.modules[type(stock).__module__].BatchFeature
    )
    assert "$" not in (folder / "README.md").read_text()


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_and_their_cards(tmp_path, preset):
    title = (ROOT / "model_cards" / f"{preset}.md").read_text().splitlines()[0]
    card = ModelCard.load(export(preset, tmp_path) / "README.md")
    assert card.data.library_name == "transformers" and title in card.text and "$" not in card.text
    processor = AutoImageProcessor.from_pretrained(tmp_path, trust_remote_code=True)
    assert_same(processor(picture()), upstream(config=PRESETS[preset].image)(picture()))


def test_a_pixel_budget_and_no_local_path_in_the_card(checkpoint, tmp_path):
    folder = export(checkpoint, tmp_path, min_pixels=4000, max_pixels=9000)
    assert "between 4,000 and 9,000 pixels" in (card := (folder / "README.md").read_text())
    assert checkpoint not in card
    processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=True)
    height, width = explain(processor, picture(500, 500))[0].resized
    assert 4000 <= height * width <= 9000


def test_refusals_leave_everything_as_it_was(source, tmp_path):
    (tmp_path / "link").symlink_to(source)
    before = contents(source)
    for dest in (source, tmp_path / "link", source / "config.json", source / "inner"):
        with pytest.raises((FileExistsError, ValueError), match="export to"):
            export(source, dest)
    with pytest.raises(ValueError, match="Repo id"):
        export(source, tmp_path / "new", push='a/b"); import os #')
    for arguments in ({"dest": tmp_path / "new"}, {"push": "a/b"}, {"revision": "v1"}):
        with pytest.raises(ValueError, match=r"no destination or push|only a Hub id"):
            export(source, in_place=True, **arguments)
    assert contents(source) == before

    config = json.loads(before["preprocessor_config.json"])
    for changes, message in [
        ({"auto_map": {"AutoImageProcessor": "mine.Mine"}}, "remote code of its own"),
        ({"image_processor_type": "MaskFormerImageProcessor"}, "does not support"),
        ({"max_pixels": "20000"}, "'20000'"),
    ]:
        (source / "preprocessor_config.json").write_text(json.dumps(config | changes))
        with pytest.raises(ValueError, match=message):
            hf_fastpatch.export(source, tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_an_export_that_differs_from_its_source_is_not_written(source, tmp_path, monkeypatch):
    write = exporting._write
    for damage, message in [
        (lambda f: change(f / "video_preprocessor_config.json", patch_size=7), "patch_size"),
        (lambda f: (f / "chat_template.jinja").unlink(), "chat template"),
        (lambda f: (f / "fastpatch.py").write_text("1 / 0"), "division by zero"),
    ]:
        monkeypatch.setattr(
            exporting, "_write", lambda f, *a, damage=damage: (write(f, *a), damage(f))
        )
        with pytest.raises(ValueError, match=f"nothing was exported.*{message}"):
            export(source, tmp_path / "new")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("kind", ["Qwen2VLImageProcessor", "Qwen2VLImageProcessorFast", None])
def test_without_a_video_config_the_class_is_upstreams_choice(checkpoints, tmp_path, kind):
    source = Path(shutil.copytree(checkpoints["qwen3_vl"], tmp_path / "source"))
    (source / "video_preprocessor_config.json").unlink()
    change(source / "preprocessor_config.json", image_processor_type=kind)
    expected = AutoVideoProcessor.from_pretrained(source)
    folder = export(source, tmp_path / "export")
    for trust in (True, False):
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=trust)
        assert class_names(processor)[1].removeprefix("FastPatch") == type(expected).__name__
        assert_same(processor.video_processor(CALL["videos"]), expected(CALL["videos"]))


def test_in_place(source, checkpoints):
    (source / "README.md").write_text("Mine")
    change(source / "config.json", auto_map={"AutoModel": "mine.Mine"})
    (source / "preprocessor_config.json").chmod(0o640)
    stock, before = AutoProcessor.from_pretrained(checkpoints["qwen2_vl"]), contents(source)
    assert export(source, in_place=True) == source
    after = contents(source)
    assert {name for name in after if after[name] != before.get(name)} == {
        "fastpatch.py",
        "fastpatch_package.py",
        "preprocessor_config.json",
        "video_preprocessor_config.json",
    }
    assert (source / "preprocessor_config.json").stat().st_mode & 0o777 == 0o640
    (source / ".hf-fastpatch-partial").write_text("left by a kill")
    export(source, in_place=True)
    assert contents(source) == after
    change(source / "config.json", auto_map=None)
    assert_trusted_load_is_ours(source, stock)
    transformers.AutoModelForImageTextToText.from_pretrained(source, trust_remote_code=True)

    (source / "fastpatch_package.py").write_text("mine = 1")
    with pytest.raises(FileExistsError, match="not from an export"):
        export(source, in_place=True)


@pytest.mark.parametrize("replaced", range(4))
def test_an_interrupted_export_in_place_still_loads(source, monkeypatch, replaced):
    expected, replace, budget = AutoProcessor.from_pretrained(source)(**CALL), Path.replace, []

    def interrupted(path, target):
        if target.parent == source and (budget.append(1) or len(budget) > replaced):
            raise KeyboardInterrupt
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        export(source, in_place=True)
    assert_same(AutoProcessor.from_pretrained(source, trust_remote_code=True)(**CALL), expected)


def test_the_card_inherits_and_its_example_runs(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs/base").mkdir(parents=True)
    picture().save("photo.jpg")
    header = f"license: other\nlicense_name: qwen\nbase_model: [Qwen/Base, runs/base, {source}]"
    (source / "README.md").write_text(f"---\n{header}\n---\nText")
    for origin, expected in [
        (source, ("other", "qwen", "Qwen/Base")),
        ("alpamayo", ("apache-2.0", None, None)),
    ]:
        card = ModelCard.load(export(origin, "path/to/this/folder") / "README.md")
        assert (card.data.license, card.data.license_name, card.data.base_model) == expected
        exec(card.text.split("```python")[1].split("```")[0], names := {})
        assert len(names["inputs"]["pixel_values"])
        shutil.rmtree("path")


@pytest.mark.parametrize(
    ("cls", "auto"), [(Fast, AutoImageProcessor), (Video3, AutoVideoProcessor)]
)
def test_registering_a_class(cls, auto, tmp_path, monkeypatch):
    monkeypatch.setattr(cls, "_published", False, raising=False)
    inputs = picture() if cls is Fast else CALL["videos"]
    cls.register_for_auto_class()
    (part := ours(cls)).save_pretrained(tmp_path / "saved")
    pickle.loads(pickle.dumps(part)).save_pretrained(tmp_path / "again")
    saved, exported = (
        contents(tmp_path / "saved"),
        contents(export("qwen3-vl", tmp_path / "export")),
    )
    assert saved == contents(tmp_path / "again") and len(saved) == 3
    assert all(saved[name] == exported[name] for name in ("fastpatch.py", "fastpatch_package.py"))
    for trust in (True, False):
        loaded = auto.from_pretrained(tmp_path / "saved", trust_remote_code=trust)
        assert isinstance(loaded, cls) == trust
        assert_same(loaded(inputs), upstream(cls)(inputs))
    assert explain(part, inputs)[0].engine == "native"
    for other in (upstream(cls), ours(Video2), ours(type("Mine", (cls,), {}), {"patch_size": 14})):
        assert len(other.save_pretrained(tmp_path / "other")) == 1
        assert not list((tmp_path / "other").glob("*.py")) and "auto_map" not in other.to_dict()


def test_registering_a_full_processor_marks_it_alone(checkpoint, tmp_path):
    stock, processor, other = (AutoProcessor.from_pretrained(checkpoint) for _ in range(3))
    swap_in(processor).register_for_auto_class()
    processor.save_pretrained(tmp_path / "registered")
    assert_trusted_load_is_ours(tmp_path / "registered", stock)
    assert class_names(AutoProcessor.from_pretrained(tmp_path / "registered")) == class_names(stock)
    swap_in(other).save_pretrained(tmp_path / "other")
    stock.save_pretrained(tmp_path / "stock")
    assert contents(tmp_path / "other") == contents(tmp_path / "stock")


def test_a_wrong_auto_class_is_refused():
    with pytest.raises(ValueError, match="not through AutoModel"):
        Fast.register_for_auto_class("AutoModel")


@pytest.mark.parametrize("installed", [True, False])
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_an_export_of_an_earlier_release(tmp_path, hide_the_package, installed, release):
    (folder := tmp_path / "stored").mkdir()
    for name, content in contents(ROOT / "tests/stored" / release / "export").items():
        (folder / name.removesuffix(".txt")).write_bytes(content)
    folders = [
        folder,
        export(folder, tmp_path / "again"),
        shutil.copytree(folder, tmp_path / "copy"),
    ]
    export(folders[2], in_place=True)
    assert (
        contents(folders[1])["fastpatch.py"]
        == contents(folders[2])["fastpatch.py"]
        != contents(folder)["fastpatch.py"]
    )
    parts = [
        (AutoImageProcessor, Fast, upstream(config=PRESETS["qwen3-vl"].image), picture()),
        (AutoVideoProcessor, Video3, upstream(Video3), CALL["videos"]),
    ]
    assert not (folders[2] / "portable.py").exists()
    for each in folders if installed else [hide_the_package(folder)]:
        for (auto, cls, stock, inputs), trust in itertools.product(parts, (True, False)):
            loaded = auto.from_pretrained(each, trust_remote_code=trust)
            assert isinstance(loaded, cls) == (trust and installed)
            assert type(loaded).__name__.startswith("FastPatch") == trust
            assert_same(loaded(inputs), stock(inputs))


def test_push_and_download_with_the_real_client(checkpoints, tmp_path):
    code = """
        import os, pickle, sys
        import huggingface_hub
        from transformers import AutoImageProcessor, AutoProcessor
        from hf_fastpatch import explain, swap_in
        from hf_fastpatch.cli import main
        from support import assert_same, picture

        os.chdir(sys.argv[1])
        assert main(["export", "me/model", "a", "--push", "me/fast"]) == 0
        assert main(["export", "me/model", "b", "--push", "me/fast"]) == 0
        assert main(["export", "qwen3-vl", "c", "--push", "me/open", "--public"]) == 0
        assert main(["export", "me/model", "d", "--push", "Me/Model"]) == 1
        assert main(["export", "qwen3-vl", "d", "--push", "me/model"]) == 1
        assert main(["export", "me/absent", "d"]) == 1 and not os.path.exists("d")
        assert main(["export", "me/model", "v1", "--revision", "v1"]) == 0
        assert main(["export", "me/model", "d", "--revision", "v2"]) == 1
        assert main(["export", "me/fast", "again"]) == 0
        ours = AutoProcessor.from_pretrained("me/fast", trust_remote_code=True)
        assert explain(ours, picture())[0].engine == "native"
        stock = AutoProcessor.from_pretrained("me/model")
        assert_same(pickle.loads(pickle.dumps(ours.image_processor))(picture()), stock.image_processor(picture()))

        swap_in(stock).register_for_auto_class()
        stock.push_to_hub("me/registered")
        stock.image_processor.push_to_hub("me/images")
        for auto, repo in (AutoProcessor, "me/registered"), (AutoImageProcessor, "me/images"):
            assert explain(auto.from_pretrained(repo, trust_remote_code=True))[0].engine == "native"

        huggingface_hub.snapshot_download("me/own", local_dir="own", ignore_patterns="*.safetensors")
        assert main(["export", "own", "--in-place"]) == 0
        huggingface_hub.upload_folder(repo_id="me/own", folder_path="own")
        assert explain(AutoProcessor.from_pretrained("me/own", trust_remote_code=True))[1].ours

        AutoImageProcessor.from_pretrained("me/partial")
        AutoProcessor.from_pretrained("me/loaded")
        huggingface_hub.snapshot_download("me/whole")
        huggingface_hub.constants.HF_HUB_OFFLINE = True
        getattr(huggingface_hub.utils._http, "reset_sessions", int)()  # 0.x reads it per session
        assert main(["export", "me/partial", "d"]) == 1 and not os.path.exists("d")
        assert main(["export", "me/loaded", "loaded"]) == main(["export", "me/whole", "whole"]) == 0
    """  # noqa: E501
    model = contents(checkpoints["qwen2_5_vl"])
    model |= {"README.md": b"---\nlicense: mit\n---\n", "LICENSE": b"Terms"}
    with stand_in_hub.serve() as hub:
        hub.repos["me/model"], hub.repos["me/own"] = dict(model), dict(model)
        hub.tags["me/model", "v1"] = model | {"LICENSE": b"Earlier terms"}
        hub.repos["me/partial"] = hub.repos["me/loaded"] = contents(checkpoints["qwen3_vl"]) | {
            "LICENSE": b"Terms"
        }
        hub.repos["me/whole"] = {n: d for n, d in model.items() if n != "model.safetensors"} | {
            ".gitattributes": b""
        }
        env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": "stand-in", "HF_HOME": str(tmp_path / "home")}
        env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        done = run_python(
            code, tmp_path, env=os.environ | env | {"NO_PROXY": "127.0.0.1"}, cwd=ROOT / "tests"
        )
    assert hub.repos["me/model"] == model
    assert len(hub.repos["me/own"].items() - model.items()) == 4
    assert hub.repos["me/fast"] == {".gitattributes": b"", **contents(tmp_path / "b")}
    assert (hub.private["me/fast"], hub.private["me/open"]) == (True, False)
    assert b'from_pretrained("me/fast"' in hub.repos["me/fast"]["README.md"]
    assert not list((tmp_path / "home").rglob("*.safetensors"))
    assert contents(tmp_path / "v1")["LICENSE"] == b"Earlier terms"
    for name in ("b", "again"):
        card = ModelCard.load(tmp_path / name / "README.md").data
        assert (card.license, card.base_model) == ("mit", "me/model")
    for name in ("fastpatch.py", "fastpatch_package.py"):
        assert (
            len({hub.repos[f"me/{repo}"][name] for repo in ("fast", "registered", "images")}) == 1
        )
    assert "holds only a part of me/partial" in done.stderr
    assert "the card of me/loaded is not cached" in done.stderr
    assert (
        b"Qwen3VLVideoProcessor" in contents(tmp_path / "loaded")["video_preprocessor_config.json"]
    )


@pytest.mark.slow
def test_through_a_mirror_and_then_offline(tmp_path):
    code = """
        import os, pathlib, sys
        import huggingface_hub
        from hf_fastpatch.cli import main

        os.chdir(sys.argv[1])
        assert main(["export", "me/vit", "online"]) == 0
        assert main(["export", "me/absent", "absent"]) == 1
        huggingface_hub.constants.HF_HUB_OFFLINE = True
        getattr(huggingface_hub.utils._http, "reset_sessions", int)()  # 0.x reads it per session
        assert main(["export", "me/vit", "offline"]) == 0
        next(pathlib.Path("home").rglob("LICENSE")).unlink()
        assert main(["export", "me/vit", "partial"]) == 1
    """
    with stand_in_hub.serve(is_mirror=True) as hub:
        hub.repos["me/vit"] = {
            "config.json": b'{"model_type": "vit"}',
            "preprocessor_config.json": json.dumps(
                {"image_processor_type": stock_class("ViT").__name__}
            ).encode(),
            "LICENSE": b"Terms",
            "model.safetensors": b"Weights",
        }
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
        done = run_python(code, tmp_path, env=os.environ | env)
    online, offline = (contents(tmp_path / name) for name in ("online", "offline"))
    assert online["LICENSE"] == b"Terms" and "model.safetensors" not in online
    assert online.keys() == offline.keys()
    assert online["preprocessor_config.json"] == offline["preprocessor_config.json"]
    assert "me/absent is not a folder or a preset" in done.stderr
    assert "holds only a part of me/vit" in done.stderr
