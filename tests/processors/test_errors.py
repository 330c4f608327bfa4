"""A refusal names the input and the cause, and leaves the processor working."""

import copy
import os
import signal
import sys
import threading
import time
import warnings

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support import (
    SIZE_PER_CALL,
    TRANSFORMERS,
    Fast,
    Pil,
    Video2,
    Video3,
    assert_parity,
    assert_same,
    budget,
    counted,
    linux_only,
    noise,
    ours,
    picture,
    run_python,
    stock_class,
    upstream,
    write_mp4,
)

from hf_fastpatch import enable, swap_in
from hf_fastpatch.engines.native import core as native

GOOD = picture(56, 56)


@pytest.mark.parametrize("cls", [Fast, Pil])
@pytest.mark.parametrize(
    ("images", "kwargs", "message"),
    [
        ([GOOD, picture(45, 70)], {"do_resize": False}, "image 1 is 45x70.*multiples of 28"),
        ([], {}, "images is empty"),
        ([GOOD, Image.new("RGB", (0, 9))], {}, "image 1 is 9x0.*no pixels"),
        ([GOOD, noise(0, 9, 3)], {}, "image 1 is 0x9.*no pixels"),
        ([GOOD, picture(5, 1005)], {}, "image 1 is 5x1005.*aspect ratio.*crop or pad"),
        ([GOOD, noise(9, 9, 7)], {}, r"image 1 has shape \(9, 9, 7\)"),
        ([GOOD, noise(9)], {}, r"image 1 has shape \(9,\)"),
        ([GOOD, np.empty((9, 9, 3), object)], {}, "image 1 holds object"),
        (GOOD, {"image_std": [0.5, 0.0, 0.5]}, "image_std.*holds a zero"),
        (GOOD, {"image_mean": [0.5, 0.5]}, "image_mean.*one for each"),
        (GOOD, {"rescale_factor": 0.0}, "rescale_factor is 0"),
        (GOOD, {"resample": 17}, "resample=17 is not a filter"),
        (GOOD, {"patch_size": 0}, "patch_size must be a positive"),
        (GOOD, budget(10**12, 10**13), "the limit is 34,359,738,368.*image 0"),
        (GOOD, {"output_dtype": torch.int8}, "output_dtype must be"),
    ],
)
def test_bad_images_and_settings(cls, images, kwargs, message):
    processor = ours(cls, SIZE_PER_CALL)
    with pytest.raises(ValueError, match=message):
        processor(images, **kwargs)
    assert_same(processor(GOOD), upstream(cls, SIZE_PER_CALL)(GOOD))


@pytest.mark.parametrize("resample", [Image.Resampling.BOX, Image.Resampling.HAMMING])
def test_a_filter_that_torch_lacks(resample):
    with pytest.raises(ValueError, match=f"resample={resample.name.lower()}.*BICUBIC"):
        ours()(picture(), resample=resample)


@pytest.mark.parametrize("cls", [Video2, Video3])
@pytest.mark.parametrize(
    ("videos", "kwargs", "message"),
    [
        ([], {}, "empty list"),
        (noise(0, 64, 64, 3), {}, "has no frames"),
        ([[GOOD, picture(64, 64)]], {}, "video 0, frame 1 is 64x64.*frame 0 is 56x56"),
        (noise(2, 45, 70, 3), {"do_resize": False}, "video 0, frame 0 is 45x70.*multiples of"),
        (noise(2, 33, 6700, 3), {}, "video 0.*aspect ratio"),
        (noise(2, 64, 64, 3), budget(10**12, 10**13), "the limit is"),
        ([noise(2, 64, 64, 3), 7], {}, "videos holds a int"),
    ],
)
def test_bad_videos(cls, videos, kwargs, message):
    with pytest.raises(ValueError, match=message):
        ours(cls, budget(4096, 10**6))(videos, do_sample_frames=False, **kwargs)


@pytest.mark.parametrize("damage", ["truncated", "text", "empty", "missing", "folder"])
def test_bad_files(engine, threads, tmp_path, damage):
    picture(200, 200).save(good := tmp_path / "good.jpg")
    bad = tmp_path / "bad.jpg"
    contents = {"truncated": good.read_bytes()[:5000], "text": b"<html>", "empty": b""}
    if damage in contents:
        bad.write_bytes(contents[damage])
    elif damage == "folder":
        bad.mkdir()
    with pytest.raises(FileNotFoundError if damage == "missing" else OSError, match=r"bad\.jpg"):
        ours()([str(good), str(bad), str(good)])
    assert_parity(str(good), engine)


def test_a_truncated_pillow_image(tmp_path):
    picture(200, 200).save(path := tmp_path / "bad.png")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(OSError, match=r"image 1 \(.*bad\.png\).*truncated"):
        ours()([GOOD, Image.open(path)])


@pytest.mark.parametrize(
    ("variable", "value"), [("ISA", "amx"), ("ISA", "sse9"), ("ENGINE", "fastest")]
)
def test_forcing_what_the_machine_lacks(monkeypatch, variable, value):
    monkeypatch.setenv(f"HF_FASTPATCH_{variable}", value)
    with pytest.raises(ValueError, match=f"HF_FASTPATCH_{variable}={value}"):
        ours()(GOOD)


@linux_only
def test_no_thread_writes_after_ctrl_c(monkeypatch):
    write_bands, running, helper_started = native.core.write_bands, [], threading.Event()

    def interrupted(*args):
        if threading.current_thread() is threading.main_thread():
            helper_started.wait(60)
            raise KeyboardInterrupt
        running.append(1)
        helper_started.set()
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGINT)  # a second one, while the call is cleaning up
        time.sleep(0.2)
        write_bands(*args)
        running.pop()

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals reach only the main thread")
    images = [picture(600, 600)] * 8
    assert_parity(images)
    torch.set_num_threads(2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(native.core, "write_bands", interrupted)
        ours()(images)
    assert helper_started.is_set() and not running
    assert_parity(images)


def test_inputs_are_never_modified(engine):
    tensors = [
        torch.from_numpy(noise(3, 56, 56)).to(t, copy=True) for t in (torch.uint8, torch.float32)
    ]
    for image in [*tensors, noise(56, 56, 3).astype(np.float32), picture(56, 56)]:
        before = copy.deepcopy(image)
        ours()(image)
        if isinstance(image, torch.Tensor):
            assert image.untyped_storage().resizable()
        assert np.array_equal(image, before)


def test_floats_in_0_to_1_keep_upstreams_bits_and_warn_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours()(torch.rand(3, 45, 70) * 255)
        ours()(torch.rand(3, 45, 70), do_rescale=False)
        assert not caught
        for _ in range(2):
            assert_parity(torch.rand(3, 45, 70))
    assert ["do_rescale=False" in str(warning.message) for warning in caught] == [True]


def test_an_older_transformers_gets_a_clear_message():
    run_python("""
        import sys, types, pytest, hf_fastpatch
        sys.modules["transformers"] = types.SimpleNamespace(__version__="4.51.3")
        for name in ("FastPatchImageProcessor", "explain", "swap_in", "unpatchify"):
            with pytest.raises(ImportError, match="needs transformers 4.57 or later, and 4.51.3"):
                getattr(hf_fastpatch, name)
    """)


def test_frames_that_are_sampled_already():
    frames, processor = noise(4, 64, 96, 3), ours(Video3)
    metadata = [{"total_num_frames": 100, "fps": 25, "frames_indices": [0, 33, 66, 99]}]
    with pytest.raises(IndexError, match=r"has 4 frames.*says 100.*do_sample_frames=False"):
        processor([frames], video_metadata=metadata)
    assert_parity([frames], cls=Video3, video_metadata=metadata, do_sample_frames=False)


@pytest.mark.parametrize("model", ["ViT", "MaskFormer"])
def test_images_that_are_not_converted_name_the_setting(model):
    processor = stock_class(model)()
    expected = processor(picture().convert("P"))
    enable()
    with pytest.warns(UserWarning, match="image 0 has a palette.*do_convert_rgb"):
        assert_same(processor(picture().convert("P")), expected)
    for error in (RuntimeError, ValueError):
        with pytest.raises(error, match=r"image 1 has the mode RGBA.*do_convert_rgb=True"):
            processor([GOOD, picture().convert("RGBA")])


def test_pillow_frames_with_a_declared_layout():
    frames = [picture(64, 96)] * 2
    with pytest.warns(UserWarning, match="input_data_format.*on purpose"):
        actual = ours(Video2)(frames, input_data_format="channels_first")
    assert_same(actual, upstream(Video2)(frames))


def test_a_clip_of_which_no_frame_is_sampled(tmp_path):
    cls = getattr(transformers, "Glm5NextVideoProcessor", None) or pytest.skip("no such class")
    with enable(), pytest.raises(ValueError, match="do_sample_frames=False"):
        cls()([write_mp4(tmp_path / "clip.mp4", 3)], return_tensors="pt")


@pytest.mark.parametrize("key", ["nframes", "fps", "total_pixels", "max_frames", "resized_width"])
def test_keys_that_a_message_ignores(checkpoints, key):
    processor = swap_in(transformers.AutoProcessor.from_pretrained(checkpoints["qwen2_vl"]))
    chat = [{"role": "user", "content": [{"type": "video", "video": noise(4, 64, 64, 3), key: 2}]}]
    with pytest.warns(UserWarning, match=f"message's {key} is ignored"):
        processor.apply_chat_template(chat, tokenize=True)


def test_a_column_of_a_dataset_is_a_batch(checkpoints):
    images, text = [picture(), GOOD], ["<|image_pad|>"] * 2
    rows = pytest.importorskip("datasets").Dataset.from_dict({"image": images, "text": text})
    full = transformers.AutoProcessor.from_pretrained(checkpoints["qwen2_vl"])
    expected = full(text=text, images=images), stock_class("MaskFormer")()(images)
    assert_parity(rows["image"], clean=images)
    enable()
    # In transformers 4, the model's own `__call__` reads the text before any wrapper of ours.
    texts = rows["text"] if TRANSFORMERS >= (5, 0) else text
    assert_same(full(text=texts, images=rows["image"]), expected[0])
    assert_same(stock_class("MaskFormer")()(rows["image"]), expected[1])


def test_enable_names_the_version_of_transformers_that_it_needs(monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.51.3")
    with pytest.warns(UserWarning, match="needs transformers 4.57 or later, and 4.51.3") as said:
        enable()
    assert len(said) == 1 and counted(lambda: upstream()(GOOD))[1] == []
