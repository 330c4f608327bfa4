"""The command line."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file
from support import (
    QWEN3,
    Video3,
    assert_same,
    picture,
    run_python,
    upstream,
    write_mp4,
)

from hf_fastpatch.cli import main, run
from hf_fastpatch.engines.native.engine import NativeEngine


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/sub").mkdir(parents=True)
    for seed, name in enumerate(["in/a.png", "in/a.BMP", "in/sub/a.png"]):
        picture(90, 130, seed).save(name)
    for name in ("in/notes.txt", "in/._a.png"):
        Path(name).write_text("not a picture")
    return Path("in")


def test_help_imports_no_torch():
    code = """
        import runpy, sys
        for command in ([], ["verify"], ["run"], ["show"], ["export"]):
            sys.argv = ["hf-fastpatch", *command, "--help"]
            try:
                runpy.run_module("hf_fastpatch", run_name="__main__")
            except SystemExit as done:
                assert done.code == 0
        assert not {"torch", "transformers", "numpy"} & set(sys.modules)
    """
    assert run_python(code).stdout.count("--max-pixels N ") == 4


def test_verify_a_generated_batch(capsys):
    assert main(["verify"]) == 0
    said = capsys.readouterr().out
    assert "[11520, 1536]" in said and "identical bytes on the native engine" in said


@pytest.mark.parametrize("options", [[], ["--pillow", "--preset", "qwen2.5-vl"]])
def test_verify_a_folder(folder, capsys, options):
    assert main(["verify", "in", *options]) == 0
    assert capsys.readouterr().out.count("identical bytes on the native engine") == 3


def test_verify_fails_on_a_difference_or_a_bad_file(folder, capsys, monkeypatch):
    assert main(["verify", "in/notes.txt", "in/a.png"]) == 1
    assert "1 of 2 identical" in capsys.readouterr().out
    write = NativeEngine.write
    monkeypatch.setattr(
        NativeEngine, "write", lambda s, p, out: (write(s, p, out), out[0, 0].add_(1))
    )
    assert main(["verify", "in/a.png"]) == 1
    assert "DIFFERENT BYTES" in capsys.readouterr().out


def test_run(folder, threads, checkpoints, capsys):
    Path("in/broken.jpg").write_bytes(b"\xff\xd8")
    assert main(["run", "in", "absent.png", "-o", "out", "--model", checkpoints["qwen3_vl"]]) == 1
    said = capsys.readouterr()
    assert "broken.jpg" in said.err and "absent.png" in said.err and "Wrote 3 of 5" in said.out
    written = sorted(path for path in Path("out").rglob("*") if path.is_file())
    assert len(written) == 3
    for path in written:
        expected = upstream(config=QWEN3)(
            Image.open(folder / path.relative_to("out").with_suffix(""))
        )
        stored = load_file(path)
        assert_same({key: stored[key] for key in expected}, expected)
        with safe_open(path, "pt") as file:
            assert file.metadata()["format"] == "hf-fastpatch/1"


def test_run_loses_no_result(folder, capsys, monkeypatch):
    assert main(["run", "in/a.png", "in/sub/a.png", "-o", "out"]) == 1
    assert "share an output name" in capsys.readouterr().err
    command, result = ["run", "in/a.png", "-o", "out"], Path("out/a.png.safetensors")
    assert main([*command, "--dtype", "bfloat16"]) == 0
    assert main(command) == 1
    assert "--overwrite" in capsys.readouterr().err

    def disk_full(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(run, "save_file", disk_full)
        assert main([*command, "--overwrite"]) == 1
    assert list(Path("out").iterdir()) == [result]
    assert load_file(result)["pixel_values"].dtype == torch.bfloat16
    assert main([*command, "--overwrite"]) == 0
    assert load_file(result)["pixel_values"].dtype == torch.float32


def test_run_and_verify_a_video(folder, capsys):
    clip = write_mp4("clip.mp4")
    assert main(["verify", clip]) == 0
    assert "identical bytes on the native engine" in capsys.readouterr().out
    assert main(["run", clip, "-o", "out"]) == 0
    expected = upstream(Video3)(clip)["pixel_values_videos"]
    with safe_open("out/clip.mp4.safetensors", "pt") as file:
        assert torch.equal(file.get_tensor("pixel_values_videos"), expected)
        assert json.loads(file.metadata()["video"]) == {
            "fps": 8,
            "frames_indices": [0, 5, 9, 14, 18, 23],
        }


def test_show(folder, capsys):
    assert main(["show", "in/a.png", "--min-pixels", "1000", "--max-pixels", "7000"]) == 0
    assert "6 tokens" in capsys.readouterr().out
    assert Image.open("a.png.tokens.png").size == (96, 64)
    assert main(["show", "in/a.png", "-o", "in/a.png"]) == 1
    assert Image.open("in/a.png").size == (130, 90)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["verify", "--model", "nowhere"], "not a folder or a preset"),
        (["verify", "--model", "in"], "no Qwen-VL image processor"),
        (["show", "in/a.png", "--max-pixels", "100"], "above max pixels"),
        (["show", "in/notes.txt"], "cannot read in/notes.txt"),
        (["export", "new"], "exactly one of"),
        (["export", "--preset", "alpamayo", "in"], "not an empty folder"),
    ],
)
def test_mistakes_get_one_message(folder, capsys, arguments, message):
    assert main(arguments) == 1
    assert message in capsys.readouterr().err
