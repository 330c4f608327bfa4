"""`exec --compare` and `enable(compare=True)`."""

import io
import os
import random
import re
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from support import Fast, Unfused, Video3, assert_same, noise, ours, picture, upstream
from transformers import AutoProcessor

from hf_fastpatch import disable, enable
from hf_fastpatch.common.equality import identical
from hf_fastpatch.engines.native import core
from hf_fastpatch.report import ledger, summary
from hf_fastpatch.sources.images import png

PT = {"return_tensors": "pt"}
CHAT = {"tokenize": True, "return_dict": True, **PT}


def saved(image):
    image.save(file := io.BytesIO(), "PNG")
    return io.BytesIO(file.getvalue())


def loaded(image):
    image.load()
    return image


def chat(source):
    return [{"role": "user", "content": [{"type": "image", "image": source}]}]


@pytest.fixture
def report(capsys):
    """Ends the comparison. Returns the table's rows by route, and the whole text."""

    def finish():
        disable()
        text = capsys.readouterr().err
        rows = re.findall(r"^hf_fastpatch: (\S.*?) {2,}(\d+) +(\d+) .*?(\S+)$", text, re.M)
        return {route: (int(compared), int(same)) for route, compared, same, _ in rows}, text

    return finish


@pytest.fixture
def routes(checkpoints):
    full, large = AutoProcessor.from_pretrained(checkpoints["qwen3_vl"]), picture(450, 460)
    utils, unfused = pytest.importorskip("qwen_vl_utils"), Unfused(size={"height": 99, "width": 99})
    frames = [picture(64, 96)] * 2
    return {
        "Qwen3VLProcessor": lambda: full.apply_chat_template(chat(large), **CHAT),
        Fast.__name__: lambda: upstream()(large, **PT),
        Video3.__name__: lambda: upstream(Video3)(noise(4, 64, 96, 3)),
        Unfused.__name__: lambda: unfused(large, **PT),
        "qwen_vl_utils.process_vision_info": lambda: utils.process_vision_info(chat(large)),
        "qwen_vl_utils.fetch_video": lambda: utils.fetch_video({"video": frames}),
        "Image.resize": lambda: large.resize((99, 99)),
        "PNG loading": lambda: loaded(Image.open(saved(large))),
    }


def test_each_route_is_compared_once_and_only_at_the_outermost_call(routes, report):
    expected = [call() for call in routes.values()]
    enable(pillow=True, compare=3)
    for _ in range(4):
        assert identical([call() for call in routes.values()], expected)
    rows, text = report()
    assert rows == dict.fromkeys(routes, (3, 3))
    assert re.search(r" \d+\.\dx\n", text) and "Not measured: a DataLoader's" in text
    assert re.search(r"For each 1,000 images, [\d.]+ s of CPU time would be \w+.\n$", text)


def test_a_planted_fault_is_reported_in_each_route(routes, report, monkeypatch):
    expected = [call() for call in routes.values()]
    with enable(pillow=True):  # the fault comes after the first-use checks, which would catch it
        assert identical([call() for call in routes.values()], expected)

    def spoiling(write, out):
        def spoilt(*args):
            write(*args)
            args[out][..., :1] += 1

        return spoilt

    for name, out in (("write_bands", -2), ("write_planes", -2), ("write_rows", 3)):
        monkeypatch.setattr(core.core, name, spoiling(getattr(core.core, name), out))
    decode = png.decode_plain
    monkeypatch.setattr(png, "decode_plain", lambda *args: 255 - decode(*args))
    enable(pillow=True, compare=True)
    assert identical([call() for call in routes.values()], expected)
    rows, text = report()
    assert rows == dict.fromkeys(routes, (1, 0))
    assert all(f"{route}: 1 DIFFERENT: " in text for route in routes)
    assert re.search(r"\['pixel_values'\], torch.float32 of shape .*'patch_size': 14", text)


def test_a_deliberate_difference_names_its_cause_and_a_file(tmp_path, report):
    Image.fromarray(noise(45, 70, 4)).save(path := tmp_path / "clear.png")
    expected = upstream()(str(path))
    enable(compare=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for processor in (upstream(), upstream(), ours()):
            assert_same(processor(str(path)), expected)
        assert_same(ours().preprocess(str(path)), expected)
    assert re.search(
        r"1 different on purpose \(transparency\): for example .*clear.png", report()[1]
    )


def test_warnings_errors_and_random_state_are_those_of_one_call(report):
    class Noisy(Video3._upstream):
        def sample_frames(self, metadata, **_):
            warnings.warn("sampling", stacklevel=1)
            return np.array([random.randrange(9), np.random.randint(9), *torch.randint(9, (2,))])

    def calls():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            results = [Noisy()(noise(9, 64, 64, 3)) for _ in range(3)]
            with pytest.raises(ValueError) as error:
                upstream()(picture(5, 1005))
        after = random.random(), np.random.rand(), torch.rand(1)
        return results, sum("sampling" in str(w.message) for w in said), repr(error.value), after

    expected = calls()
    enable(compare=True)
    assert identical(calls(), expected)
    assert report()[0] == {"Noisy": (3, 3), Fast.__name__: (1, 1)}


def test_files_and_iterators_are_consumed_once(report):
    def run():
        results = [upstream()(Image.open(file := saved(picture()))) for _ in range(2)]
        with pytest.raises((TypeError, ValueError)):
            upstream()(rest := iter([picture()]))
        with pytest.raises((TypeError, ValueError)):
            upstream()(saved(picture()))
        return results, file.tell(), len(list(rest))

    expected = run()
    enable(compare=True)
    assert identical(run(), expected)
    rows, text = report()
    assert rows == {Fast.__name__: (3, 2)}
    assert "1 not compared (an iterator" in text and "1 read only by us" in text


def test_numpy_scalars_are_compared_by_their_bits():
    assert identical({"fps": [np.float64("nan")]}, {"fps": [np.float64("nan")]})
    assert not identical([np.float32(0.0)], [np.float32(-0.0)])
    assert not identical(np.int64(1), np.int64(2))


def test_a_result_that_cannot_be_read_still_reaches_the_program(report, monkeypatch):
    expected = upstream()(picture(64, 96), **PT)
    monkeypatch.setattr("hf_fastpatch.common.comparing.difference", lambda *_: 1 / 0)
    enable(compare=True)
    assert_same(upstream()(picture(64, 96), **PT), expected)
    assert "1 not compared (the results could not be read): ZeroDivisionError" in report()[1]


def test_our_options_still_work(report):
    expected = upstream()(picture(), **PT)["pixel_values"].half()
    enable(compare=1)
    for processor, kwargs in (
        (upstream(), {"output_dtype": "float16"}),
        (ours(output_dtype="float16"), {}),
    ):
        assert identical(processor(picture(), **PT, **kwargs)["pixel_values"], expected)
    assert report()[0] == {Fast.__name__: (1, 1)}


def test_the_command_adds_up_its_processes():
    code = "import os; from PIL import Image; pid = os.fork() if hasattr(os, 'fork') else 1\n"
    code += "for _ in range(3): Image.new('RGB', (600, 600)).resize((99, 99))\n"
    code += "if pid and hasattr(os, 'fork'): os.wait()"
    words = [sys.executable, "-m", "hf_fastpatch", "exec", "--compare-calls", "2", "--strict", "--"]
    code += "\nassert os.environ['HF_FASTPATCH_STRICT'] == '1'"
    done = subprocess.run([*words, sys.executable, "-c", code], capture_output=True, text=True)
    count = 2 if sys.platform == "win32" else 4
    assert not done.returncode and re.search(rf"Image.resize +{count} +{count} ", done.stderr)


def test_without_a_comparison_the_summary_counts_deliberate_differences(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv(ledger.VARIABLE, folder := summary.begin())
    for seed in range(4):
        Image.fromarray(noise(45, 70, 4, seed=seed)).save(tmp_path / f"{seed}.png")
    picture().convert("RGBA").save(tmp_path / "opaque.png")
    with pytest.warns(UserWarning, match="on purpose"):
        ours()(list(tmp_path.iterdir()))
    summary.finish(folder, os.getpid())
    assert "4 images differ on purpose (transparency); `exec --strict`" in capsys.readouterr().err
