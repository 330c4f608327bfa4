"""`load_result`."""

import pytest
import torch
from support import QWEN3, ROOT, SIZE_PER_CALL, assert_same, budget, picture, upstream, write_mp4
from transformers import AutoImageProcessor, AutoVideoProcessor

from hf_fastpatch import load_result
from hf_fastpatch.cli import main
from hf_fastpatch.processors.compat import class_of
from hf_fastpatch.processors.families import family_named


@pytest.mark.parametrize(
    "model", ["Qwen2VL", "Cosmos3Edge", "Gemma4", "PaddleOCRVL", "CLIP", "Sam3"]
)
def test_bytes_become_the_processors_values_again(model, tmp_path, engine):
    if not (cls := class_of(family_named(f"{model}ImageProcessor"))):
        pytest.skip("this version lacks the class")
    cls(image_mean=[0.0] * 3, image_std=[0.3, 0.4, 0.5]).save_pretrained(tmp_path)
    picture(100, 150).save(image := tmp_path / "a.png")
    words = ["run", image, "--model", tmp_path, "-o", tmp_path / "out", "--dtype", "uint8"]
    assert main([*map(str, words)]) == 0
    expected = cls.from_pretrained(tmp_path)(str(image), return_tensors="pt")
    assert_same(load_result(tmp_path / "out/a.png.safetensors"), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "uint8"])
def test_images_and_video_in_each_type(checkpoints, tmp_path, dtype):
    model = checkpoints["qwen3_vl"]
    picture().save(image := str(tmp_path / "a.png"))
    files = {image: AutoImageProcessor, write_mp4(tmp_path / "a.mp4"): AutoVideoProcessor}
    assert main(["run", *files, "--model", model, "-o", str(tmp_path), "--dtype", dtype]) == 0
    for path, auto in files.items():
        expected = auto.from_pretrained(model)(path, return_tensors="pt")
        expected = expected.to(torch.bfloat16) if dtype == "bfloat16" else expected
        assert_same(load_result(f"{path}.safetensors"), expected)


@pytest.mark.parametrize(
    ("release", "config"),
    [("0.1.0", SIZE_PER_CALL | budget(784, 1000)), ("0.2.0", QWEN3 | budget(1024, 4096))],
)
def test_the_results_of_earlier_releases(release, config):
    stored = ROOT / "tests/stored"
    processor = upstream(config=config)
    expected = processor(str(stored / "0.1.0/photo.png"), return_tensors="pt")
    assert_same(load_result(stored / release / "run/photo.png.safetensors"), expected)


def test_other_files_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError):
        load_result(tmp_path / "a")
    (tmp_path / "a").write_text("text")
    with pytest.raises(ValueError, match="not a whole result"):
        load_result(tmp_path / "a")
