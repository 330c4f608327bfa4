"""The command line."""

import hashlib
import io
import json
import os
import shutil
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file
from support import (
    QWEN3,
    ROOT,
    TRANSFORMERS,
    Video3,
    assert_same,
    linux_only,
    noise,
    picture,
    run_python,
    stock_class,
    upstream,
    windows_only,
    write_mp4,
)

import hf_fastpatch
from hf_fastpatch.cli import main
from hf_fastpatch.engines.native.engine import NativeEngine
from hf_fastpatch.processors import dispatch
from hf_fastpatch.processors.compat import class_of
from hf_fastpatch.processors.families import family_named
from hf_fastpatch.tools import results, verify

STORED = ROOT / "tests/stored/0.1.0"
RUN = ["run", "in", "-o", "out"]


def written(folder="out"):
    """Each file, with what changes when it is replaced."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_ino for path in paths}


def assert_stored(path, expected):
    """Bytes are loaded by the tables alone, as the format promises."""
    stored = load_file(path)
    if "levels" in stored:
        key = "pixel_values" if "pixel_values" in stored else "pixel_values_videos"
        assert stored[key].dtype == torch.uint8
        stored[key] = stored.pop("levels")[stored.pop("channels"), stored[key].int()]
    assert_same(dict(sorted(stored.items())), dict(sorted(expected.items())))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/sub").mkdir(parents=True)
    for seed, name in enumerate(["in/a.png", "in/a.BMP", "in/sub/a.png"]):
        picture(90, 130, seed).save(name)
    for name in ("in/notes.txt", "in/._a.png"):
        Path(name).write_text("not a picture")
    return Path("in")


def spoil_one_row(monkeypatch):
    write = NativeEngine.write
    monkeypatch.setattr(
        NativeEngine, "write", lambda s, p, out: (write(s, p, out), out[200:201].add_(1))
    )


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


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"hf-fastpatch {hf_fastpatch.__version__}\n"


@pytest.mark.platforms
@pytest.mark.parametrize(
    ("words", "status"),
    [(["show", "é图.png"], 0), (["run", "é图.png", "-o", "é图"], 0), (["verify", "é图.jpg"], 1)],
    ids=["show", "run", "verify"],
)
def test_a_name_that_the_outputs_encoding_lacks_is_escaped(folder, words, status):
    picture().save("é图.png")
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252")) as output:
        assert main(words) == status
    output.seek(0)
    assert "é\\u56fe" in output.read()


@windows_only
@pytest.mark.platforms
def test_wildcards_are_expanded_and_brackets_are_not(folder, capsys):
    Path("in[1]").mkdir()
    for name in ("in[1]/b[1].png", "in[1]/b1.png", "in[1]/c.png"):
        picture().save(name)
    assert main(["run", "in[1]/b[1].png", "i?/*.png", "in[1]/c*", "-o", "out"]) == 0
    assert set(written()) == {f"{name}.png.safetensors" for name in ("a", "b[1]", "c")}
    assert main(["verify", "in[1]/*.png"]) == 0
    assert "3 of 3 identical" in capsys.readouterr().out
    assert main(["show", "in[1]/c*"]) == 0 and Path("c.png.tokens.png").exists()
    assert main(["show", "in[1]/b*"]) == 1
    assert "matches 2 files" in capsys.readouterr().err
    assert main(["run", "*.gif", "-o", "out"]) == 1
    assert "*.gif: no such file" in capsys.readouterr().err


def test_verify_a_generated_batch(capsys):
    assert main(["verify"]) == 0
    said = capsys.readouterr().out
    assert said.startswith("Checking that hf_fastpatch gives the same results as transformers on")
    assert "[11520, 1536]" in said and "identical bytes on the native engine" in said


@pytest.mark.parametrize("options", [[], ["--pillow", "--preset", "qwen2.5-vl"]])
def test_verify_a_folder(folder, capsys, options):
    Path("in/a.BMP").unlink()  # only some versions read it
    assert main(["verify", "in", *options]) == 0
    said = capsys.readouterr().out
    assert "2 with identical bytes on the native engine" in said and "a.png" not in said


def test_verify_names_a_deliberate_difference(folder, capsys, monkeypatch):
    Image.fromarray(noise(40, 50).astype("uint16") * 200).save("in/deep.png")
    picture().convert("RGBA").save("in/opaque.png")
    assert main(["verify", "in/deep.png", "in/opaque.png"]) == 0
    said = capsys.readouterr().out
    assert "deep.png: different on purpose: upstream misreads more than 8 bits" in said
    assert "HF_FASTPATCH_STRICT=1" in said and "1 of 2 identical" in said

    with monkeypatch.context() as patch:
        patch.setenv("HF_FASTPATCH_STRICT", "1")
        assert main(["verify", "in/deep.png"]) == 0
        assert "1 of 1 identical" in capsys.readouterr().out

    # It must not be taken to excuse a fault of ours.
    spoil_one_row(monkeypatch)
    assert main(["verify", "in/deep.png"]) == 1
    assert "deep.png: DIFFERENT" in capsys.readouterr().out


def test_verify_a_file_that_upstream_refuses(folder, capsys):
    picture().save("in/b.tga")
    try:
        upstream()("in/b.tga")
        expected = "1 of 1 identical"
    except Exception:
        expected = "0 of 1 identical; 1 read only by us"
    assert main(["verify", "in/b.tga"]) == 0
    assert expected in capsys.readouterr().out


def test_verify_fails_on_a_difference_or_a_bad_file(folder, capsys, monkeypatch):
    assert main(["verify", "in/notes.txt", "in/a.png"]) == 1
    assert "1 of 2 identical" in capsys.readouterr().out
    spoil_one_row(monkeypatch)
    assert main(["verify", "in/a.png"]) == 1
    assert "a.png: DIFFERENT" in capsys.readouterr().out


@pytest.mark.parametrize("options", [[], ["--pillow"]])
def test_verify_a_model_that_is_not_fused(folder, capsys, monkeypatch, options):
    stock_class("Donut")(size={"height": 320, "width": 320}).save_pretrained("model")
    picture(600, 700).save("large.png")
    command = ["verify", "--model", "model", *options]
    monkeypatch.setattr(verify, "_GENERATED", (2, 3, 600, 700))
    assert main(command) == main([*command, "large.png"]) == 0
    said = capsys.readouterr().out
    # Before 5.4, a Pillow-based class shares no steps, so its own code runs.
    engine = "upstream" if options and TRANSFORMERS < (5, 4) else "steps"
    assert f"1 with identical bytes on the {engine} engine" in said and "1 of 1 identical" in said
    assert main([*command, "--max-pixels", "9000"]) == 1
    assert "leave out min and max pixels" in capsys.readouterr().err

    # A fault in our steps shows only if they run on our side alone.
    run = dispatch.with_fast_steps

    def spoilt(*args):
        result, steps = run(*args)
        result["pixel_values"][0, 0, 0, 0] += 1
        return result, steps

    monkeypatch.setattr(dispatch, "with_fast_steps", spoilt)
    assert main([*command, "large.png"]) == 1
    assert "large.png: DIFFERENT" in capsys.readouterr().out


def test_verify_runs_remote_code_only_if_trusted(folder, capsys, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path.cwd()))
    monkeypatch.syspath_prepend(Path.cwd())
    Path("model").mkdir()
    code = "import transformers\nclass Mine(transformers.DonutImageProcessor):\n    pass\n"
    Path("model/mine.py").write_text(code)
    config = {"auto_map": {"AutoImageProcessor": "mine.Mine"}, "size": {"height": 64, "width": 64}}
    Path("model/preprocessor_config.json").write_text(json.dumps(config))
    command = ["verify", "in/a.png", "--model", "model"]
    assert main(command) == 1 and not list(Path().glob("transformers_modules/**/mine.py"))
    assert main([*command, "--trust-remote-code"]) == 0
    assert "Mine, transformers" in capsys.readouterr().out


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
        patch.setattr(results, "save_file", disk_full)
        assert main([*command, "--overwrite"]) == 1
    assert list(Path("out").iterdir()) == [result]
    assert load_file(result)["pixel_values"].dtype == torch.bfloat16
    assert main([*command, "--overwrite"]) == 0
    assert load_file(result)["pixel_values"].dtype == torch.float32


def test_run_resumes(folder, capsys, monkeypatch):
    assert main(RUN) == 0
    Path("out/a.BMP.safetensors").unlink()
    before, calls = written(), []
    os.utime("in/a.png", (0, 0))
    monkeypatch.setattr(results, "holds", calls.append)
    assert main(RUN) == 0
    assert "Wrote 1 of 3 to out; 2 already there" in capsys.readouterr().out
    assert before.items() < written().items() and not calls


NOT_UTF8 = os.fsdecode("照片".encode("gbk")) if os.name == "posix" else ""


@linux_only
@pytest.mark.parametrize("output", ["out", NOT_UTF8], ids=["plain", "not-utf8"])
@pytest.mark.parametrize(
    ("stem", "start"),
    [(NOT_UTF8, None), ("a" * 239, None), ("a" * 240, "a" * 200), ("照" * 83, "照" * 66)],
    ids=["not-utf8", "longest-whole", "one-byte-more", "wide-characters"],
)
def test_awkward_names(tmp_path, monkeypatch, capsys, output, stem, start):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    names = [f"{stem}.png", f"{stem}.bmp"]
    for name in names:
        picture().save(Path("in", name))
    run = ["run", "in", "-o", output]
    assert main(run) == 0
    if start:
        digests = [hashlib.sha256(name.encode()).hexdigest() for name in names]
        names = [f"{start}~{digest[:16]}" for digest in digests]
    first = written(output)
    assert set(first) == {f"{name}.safetensors" for name in names}
    shutil.copy(Path(output, min(first)), "copy")
    assert_stored("copy", upstream(config=QWEN3)(picture()))

    assert main(run) == 0 and "2 already there" in capsys.readouterr().out
    monkeypatch.setattr("hf_fastpatch.tools.results.__version__", "other")  # so values are compared
    assert main(run) == 0 and written(output) == first
    assert main([*run, "--dtype", "float16"]) == 1
    assert "2 result(s) of other settings" in capsys.readouterr().err

    assert main(["verify", "in"]) == main(["show", f"in/{stem}.png"]) == 0
    assert len(list(Path().glob("*.tokens.png"))) == 1


def test_run_replaces_nothing_unasked(folder, capsys):
    assert main(RUN) == 0
    os.truncate("out/a.png.safetensors", 5000)
    stat, before = os.stat("in/a.BMP"), written()
    picture(90, 130, seed=9).save("in/a.BMP")  # of the same size, and now of the same age
    os.utime("in/a.BMP", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert main(RUN) == 1 and written() == before
    said = capsys.readouterr().err
    assert "a.BMP.safetensors has other values" in said and "not a whole result" in said
    assert main([*RUN, "--overwrite"]) == 0
    assert "Wrote 2 of 3" in capsys.readouterr().out
    assert_stored("out/a.BMP.safetensors", upstream(config=QWEN3)(Image.open("in/a.BMP")))


@pytest.mark.parametrize(
    ("options", "name"),
    [
        (["--dtype", "uint8"], "dtype"),
        (["--max-pixels", "70000"], "the pixel budget"),
        (["--preset", "qwen2-vl"], "patch_size"),
        ([], "HF_FASTPATCH_STRICT"),
    ],
)
def test_run_does_not_mix_settings(folder, capsys, monkeypatch, options, name):
    assert main(["run", "in/a.png", "-o", "out"]) == 0
    monkeypatch.setenv("HF_FASTPATCH_STRICT", "0" if options else "1")
    command = ["run", "in/a.BMP", "-o", "out", *options]
    assert main(command) == 1 and len(written()) == 1
    assert name in capsys.readouterr().err
    assert main([*command, "--overwrite"]) == 0
    assert "1 result(s) of other settings remain" in capsys.readouterr().out


def test_a_result_of_the_first_release(folder, capsys):
    shutil.copytree(STORED / "run", "out")
    shutil.copy(STORED / "photo.png", "photo.png")
    settings = ["--preset", "qwen2-vl", "--min-pixels", "784", "--max-pixels", "1000"]
    command, before = ["run", "photo.png", "-o", "out", *settings], written()
    assert main(command) == 0
    assert "1 already there" in capsys.readouterr().out
    assert main(["run", "photo.png", "-o", "new", *settings]) == 0
    old, new = (results.read_header(Path(f, "photo.png.safetensors")) for f in ("out", "new"))
    assert old.metadata["format"] == new.metadata["format"] == "hf-fastpatch/1"
    assert_stored("new/photo.png.safetensors", load_file("out/photo.png.safetensors"))

    picture(20, 30, seed=1).save("photo.png")
    assert main(command) == 1 and written() == before


@linux_only
def test_run_accounts_for_everything(folder, capsys, monkeypatch):
    for name in ("elsewhere", "in/locked"):
        Path(name).mkdir()
    for name in ("elsewhere/b.png", "in/a.PNG", "in/bare", f"in/{'x' * 234}.png"):
        picture().save(name, "PNG")
    picture().save("in/raw.NEF", "TIFF")
    Path("in/linked").symlink_to("../elsewhere")
    Path("in/sub/loop").symlink_to("..")
    Path("in/code.ts").write_text("export const a = 1;")
    Path("in/\x1b[2J\n.jpg").write_text("broken")
    listing = Path.iterdir

    def locked(path):  # permissions do not stop root
        return listing(path) if path.name != "locked" else open("/")

    monkeypatch.setattr(Path, "iterdir", locked)
    umask = os.umask(0o027)
    try:
        assert main(["run", "in", "-o", "in/out"]) == 1
    finally:
        os.umask(umask)
    said = capsys.readouterr()
    assert "Wrote 7 of 8" in said.out and "linked/b.png.safetensors" in written("in/out")
    for kind in ("1 hidden", "1 .txt", "1 .nef", "1 .ts", "1 linked in a loop"):
        assert kind in said.out
    assert "locked: cannot read this folder" in said.err
    assert "\x1b" not in said.err and r"\x1b[2J\n.jpg" in said.err
    assert {Path("in/out", n).stat().st_mode & 0o777 for n in written("in/out")} == {0o640}
    assert main(["run", "in", "-o", "in/out"]) == 1
    assert "safetensors" not in capsys.readouterr().out


def test_names_clash_only_where_the_file_system_folds_them(folder, capsys, monkeypatch):
    picture().save("in/sub/A.png")
    monkeypatch.setattr(results, "ignores_case", lambda scratch: True)
    assert main(["run", "in/a.png", "in/sub/A.png", "-o", "out"]) == 1 and not written()
    assert "share an output name" in capsys.readouterr().err


def test_run_clears_up_after_a_kill_and_spares_a_live_run(folder):
    with results.scratch_in(Path("out")) as live:
        shutil.copytree(live, killed := Path("out/.hf-fastpatch-killed.partial"))
        killed.with_suffix(".lock").touch()
        assert main(RUN) == 0
        assert live.exists() and not killed.exists()
    assert not list(Path("out").glob(".*"))


@pytest.mark.parametrize(
    "name", ["Qwen2VL", "Glm4v", "Glm5Next", "Kimi_K25", "Gemma4", "Siglip2", "PaddleOCRVL"]
)
def test_the_commands_with_each_layout(folder, capsys, name):
    if not (cls := class_of(family_named(f"{name}ImageProcessor"))):
        pytest.skip("this version of transformers lacks it")
    stock = cls(**{"max_soft_tokens": 70} if name == "Gemma4" else {})
    stock.save_pretrained("model")
    expected, options = stock(Image.open("in/a.png"), return_tensors="pt"), ["--model", "model"]
    assert main(["verify", "in/a.png", *options]) == main(["show", "in/a.png", *options]) == 0
    assert "identical bytes on the native engine" in capsys.readouterr().out
    for dtype in ("float32", "uint8"):
        code = main(["run", "in/a.png", "-o", dtype, "--dtype", dtype, *options])
        if (name, dtype) == ("Siglip2", "uint8"):
            assert code == 1 and "cannot be had back" in capsys.readouterr().err
        else:
            assert_stored(f"{dtype}/a.png.safetensors", expected)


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
    Path("clips").mkdir()
    clip = write_mp4("clips/clip.ts")
    assert main(["run", "clips", "-o", "bytes", "--dtype", "uint8"]) == 0
    assert_stored("bytes/clip.ts.safetensors", upstream(Video3)(clip))


def test_show(folder, capsys):
    assert main(["show", "in/a.png", "--min-pixels", "1000", "--max-pixels", "7000"]) == 0
    assert "6 tokens" in capsys.readouterr().out
    Image.new("RGB", (256, 256), "red").save("red.png")
    assert main(["show", "red.png"]) == main(["show", "red.png"]) == 0
    drawn = np.asarray(Image.open("red.png.tokens.png"))[-256:, -256:].reshape(8, 32, 8, 32, 3)
    assert (drawn[:, 1:, :, 1:] == (255, 0, 0)).all() and (drawn[:, 0, ..., 2] > 0).all()

    assert main(["show", "in/a.png", "-o", "in/a.png", "--overwrite"]) == 1
    assert main(["show", "red.png", "-o", "in/a.png"]) == 1
    assert Image.open("in/a.png").size == (130, 90)
    assert main(["show", "red.png", "-o", "in/a.png", "--overwrite"]) == 0
    assert Image.open("in/a.png").width > 256


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["verify", "--model", "nowhere"], "not a folder or a preset"),
        (["verify", "--model", "in"], "cannot load the image processor of in"),
        ([*RUN, "--model", "quoted"], "'20000'"),
        ([*RUN, "--min-pixels", "9" * 30, "--max-pixels", "9" * 31], "more than any output"),
        ([*RUN, "--revision", "v1"], "only a Hub id"),
        (["show", "in/a.png", "-o", "a.nothing"], "suffix"),
        (["export", "--preset", "alpamayo", "--in-place"], "a model's folder"),
        (["show", "in/a.png", "--max-pixels", "100"], "above max pixels"),
        (["show", "in/notes.txt"], "cannot read in/notes.txt"),
        (["export", "new"], "exactly one of"),
        (["export", "--preset", "alpamayo", "in"], "not an empty folder"),
    ],
)
def test_mistakes_get_one_message(folder, capsys, arguments, message):
    Path("quoted").mkdir()
    Path("quoted/preprocessor_config.json").write_text(json.dumps(QWEN3 | {"max_pixels": "20000"}))
    assert main(arguments) == 1
    assert message in capsys.readouterr().err
