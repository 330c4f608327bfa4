"""Byte equality with the installed upstream video processors."""

import base64
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import (
    QWEN3,
    TRANSFORMERS,
    Video2,
    Video3,
    assert_parity,
    assert_same,
    budget,
    call_settings,
    noise,
    on_white,
    ours,
    picture,
    seeds,
    upstream,
    write_mp4,
)
from transformers import AutoProcessor

from hf_fastpatch import explain, swap_in

both = pytest.mark.parametrize("cls", [Video2, Video3])
ALL = {"do_sample_frames": False}
FORMS = {
    "thwc": lambda video: video,
    "tchw": lambda video: video.transpose(0, 3, 1, 2).copy(),
    "tchw-tensor": lambda video: torch.from_numpy(video).permute(0, 3, 1, 2).contiguous(),
    "thwc-tensor": torch.from_numpy,
    "arrays": list,
    "pillow": lambda video: [Image.fromarray(frame) for frame in video],
}
clean = FORMS["tchw-tensor"]
shapes = st.tuples(st.integers(1, 7), st.integers(96, 130), st.integers(96, 150), st.just(3))


def padded(video, temporal):
    return np.concatenate([video, video[-1:].repeat(-len(video) % temporal, 0)])


@both
@given(
    batch=st.lists(st.tuples(shapes, seeds, st.sampled_from(list(FORMS))), min_size=1, max_size=2),
    settings=call_settings(),
    floats=st.booleans(),
)
@pytest.mark.sweep(keep_one_in=7)
def test_any_batch_with_any_settings(cls, engine, threads, batch, settings, floats):
    temporal = settings.setdefault("temporal_patch_size", 2)
    videos = [noise(*shape, seed=seed) for shape, seed, _ in batch]
    # Upstream refuses Qwen3 videos shorter than a patch, and at first padded by a fixed amount.
    videos = [padded(v, temporal) if temporal > 2 or len(v) < temporal else v for v in videos]
    forms = [FORMS["arrays" if floats and form == "pillow" else form] for *_, form in batch]
    if floats:
        videos = [video.astype(np.float32) * np.float32(0.9) for video in videos]
    inputs = [form(video) for form, video in zip(forms, videos, strict=True)]
    config = {"temporal_patch_size": temporal}
    assert_parity(inputs, engine, cls, config, [clean(v) for v in videos], **settings, **ALL)


@both
@pytest.mark.parametrize(("frames", "temporal"), [(1, 2), (1, 3), (4, 3), (5, 3), (5, 4), (3, 1)])
def test_the_last_frame_fills_the_temporal_patch(cls, engine, frames, temporal):
    video = noise(frames, 64, 96, 3)
    config = {"temporal_patch_size": temporal, **budget(1, 10**7)}
    assert_parity(video, engine, cls, config, padded(video, temporal), **ALL)


@both
@pytest.mark.parametrize("form", ["thwc", "tchw-tensor", "pillow"])
@pytest.mark.parametrize(
    "kwargs",
    [
        {},
        ALL,
        {"do_sample_frames": True, "num_frames": 6, "fps": None},
        {
            "do_sample_frames": True,
            "fps": 3,
            "video_metadata": [{"total_num_frames": 21, "fps": 7}],
        },
    ],
    ids=["default", "all", "count", "rate"],
)
def test_sampling_and_metadata(cls, form, kwargs):
    assert_parity([FORMS[form](noise(21, 70, 90, 3))], cls=cls, return_metadata=True, **kwargs)


@pytest.mark.platforms
@both
def test_the_size_rule_counts_frames(cls):
    for frames in (2, 3, 5, 8, 31):
        assert_parity(noise(frames, 200, 300, 3), cls=cls, config=budget(4096, 150_000), **ALL)


@both
@pytest.mark.skipif(TRANSFORMERS < (5, 19), reason="upstream has no per-frame cap")
def test_the_per_frame_cap(cls):
    config = {**budget(1024, 10**7), "max_video_tokens": 20}
    assert_parity(noise(6, 200, 300, 3), cls=cls, config=config, cap_pixels_per_frame=True, **ALL)


@pytest.mark.platforms
def test_float_video_at_its_final_size(engine, threads):
    video = clean(noise(5, 64, 96, 3)).float()
    assert_parity([video], engine, Video3, do_resize=False, **ALL)


@both
def test_five_dimensions_negative_strides_and_a_lone_frame(cls):
    batch = noise(2, 4, 64, 96, 3)
    assert_parity(batch, cls=cls, clean=list(batch), **ALL)
    assert_parity(batch[0, ::-1, ..., ::-1], cls=cls, clean=batch[0, ::-1, ..., ::-1].copy(), **ALL)
    assert_parity(Image.fromarray(batch[0, 0]), cls=cls, clean=padded(batch[0, :1], 2), **ALL)


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "LA", "YCbCr", "CMYK", "I;16", "rgba-array"])
def test_a_frame_gives_what_the_same_image_gives(engine, mode):
    rgba = Image.fromarray(noise(64, 96, 4))
    if mode == "I;16":
        frame = Image.fromarray(noise(64, 192).view(np.uint16))
    elif mode == "rgba-array":
        frame = np.array(rgba)
    else:
        frame = (rgba if "A" in mode else rgba.convert("RGB")).convert(mode)
    image = on_white(frame) if mode in ("RGBA", "LA") else frame
    as_image = ours(config=QWEN3)(image, do_resize=False)["pixel_values"]
    as_video = ours(Video3)([frame, frame], do_resize=False, **ALL)["pixel_values_videos"]
    assert torch.equal(as_video, as_image)


@both
def test_frame_paths(cls, tmp_path):
    frames = [picture(64, 96, seed) for seed in range(8)]
    paths = [tmp_path / f"{index}.png" for index in range(8)]
    for frame, path in zip(frames, paths, strict=True):
        frame.save(path)
    assert_parity([[list(map(str, paths))]], cls=cls, return_metadata=True, **ALL)
    assert_parity([[paths]], cls=cls, clean=[frames], do_sample_frames=True, num_frames=4, fps=None)


@both
def test_an_mp4(cls, tmp_path):
    path = write_mp4(tmp_path / "clip.mp4")
    assert_parity(path, cls=cls, return_metadata=True)
    assert_parity([tmp_path / "clip.mp4"] * 2, cls=cls, clean=[path] * 2)


@both
def test_what_is_left_to_upstream(cls):
    mixed = [clean(noise(2, 64, 96, 3)), clean(noise(2, 70, 96, 3)).float()]
    assert "mixes dtypes" in explain(ours(cls), mixed, **ALL)[0].reason
    assert_same(ours(cls)(mixed, **ALL), upstream(cls)(mixed, **ALL))
    assert_parity(clean(noise(2, 64, 96, 1)), cls=cls, **ALL)


def test_frame_paths_nested_too_shallowly_are_not_taken_for_short_videos(tmp_path):
    write_mp4(tmp_path / "needs-a-decoder.mp4")
    paths = [str(tmp_path / f"{index}.png") for index in range(2)]
    for path in paths:
        picture(64, 64).save(path)
    try:
        expected = upstream(Video3)([paths], **ALL)
    except ValueError:
        with pytest.raises(ValueError, match=r"0\.png .* three deep"):
            ours(Video3)([paths], **ALL)
    else:
        assert_same(ours(Video3)([paths], **ALL), expected)


def test_frame_files_are_never_sampled_by_a_made_up_rate(checkpoints, tmp_path):
    picture(64, 64).save(path := tmp_path / "0.png")
    processor = swap_in(AutoProcessor.from_pretrained(checkpoints["qwen3_vl"]))
    chat = [{"role": "user", "content": [{"type": "video", "video": [str(path)] * 40}]}]
    for kwargs in ({}, {"fps": 2}):
        with pytest.raises(ValueError, match=r"40 frame files.*do_sample_frames=False"):
            processor.apply_chat_template(chat, tokenize=True, **kwargs)
    result = processor.apply_chat_template(chat, tokenize=True, return_dict=True, **ALL)
    assert result["video_grid_thw"][0][0] == 20


@both
def test_an_opened_animation_gives_all_its_frames(cls, tmp_path):
    frames = [picture(64, 96, seed).quantize(64).convert("RGB") for seed in range(6)]
    frames[0].save(path := tmp_path / "a.gif", save_all=True, append_images=frames[1:])
    opened = Image.open(path)
    for videos, count in ((opened, 1), ([opened], 1), ([[opened], [Image.open(path)]], 2)):
        assert_parity(videos, cls=cls, clean=[frames] * count, **ALL)
    assert opened.tell() == 0


def test_every_form_of_video_file_through_the_full_processor(checkpoint, tmp_path):
    path, stock = Path(write_mp4(tmp_path / "a.mp4")), AutoProcessor.from_pretrained(checkpoint)
    call = {"text": ["<|vision_start|><|video_pad|><|vision_end|>"], "return_tensors": "pt"}
    expected, processor = stock(videos=[str(path)], **call), swap_in(stock)
    data_url = "data:video/mp4;base64," + base64.b64encode(path.read_bytes()).decode()
    for source in (path, path.as_uri(), path.read_bytes(), data_url):
        assert_same(processor(videos=[source], **call), expected)
    with path.open("rb") as file:
        assert_same(processor(videos=file, **call), expected)
    with pytest.raises(FileNotFoundError, match=r"gone\.mp4"):
        processor(videos=[tmp_path / "gone.mp4"], **call)
    processor.video_processor.resize = processor.video_processor.resize  # upstream's code runs
    assert_same(processor(videos=[path.read_bytes()], **call), expected)


@both
def test_a_batch_may_mix_files_and_frames_whatever_their_layout(cls, tmp_path):
    path, frames = write_mp4(tmp_path / "a.mp4"), noise(4, 64, 64, 3)
    mixed = ours(cls)([path, [], frames], input_data_format="channels_last")
    apart = upstream(cls)(path), upstream(cls)(frames)
    assert_same(mixed, {key: torch.cat([part[key] for part in apart]) for key in apart[0]})


@pytest.mark.parametrize("size", [(1, 1), (1, 50), (3, 50)])
def test_pillow_frames_whose_height_upstream_takes_for_channels(size, monkeypatch):
    frames = [picture(*size)] * 2
    with pytest.warns(UserWarning, match=f"a height of {size[0]}.*HF_FASTPATCH_STRICT"):
        actual = ours(Video2)(frames)
    assert_same(actual, upstream(Video2)(np.stack(frames), input_data_format="channels_last"))
    monkeypatch.setenv("HF_FASTPATCH_STRICT", "1")
    assert_parity(frames, cls=Video2)


def test_a_batch_in_which_no_sample_has_a_picture(checkpoint):
    stock, call = AutoProcessor.from_pretrained(checkpoint), {"text": ["a", "b"]}
    expected, processor = stock(**call), swap_in(stock)
    assert_same(processor(images=[[], []], **call), expected)


@pytest.mark.parametrize("key", ["video_start", "video_end", "max_pixels"])
def test_a_key_that_upstream_ignores_is_told_once(checkpoints, recwarn, key):
    processor = swap_in(AutoProcessor.from_pretrained(checkpoints["qwen2_vl"]))
    content = np.array([{"type": "video", "video": noise(2, 56, 56, 3), key: 1}])
    chat, told = [{"role": "user", "content": content}], []
    for tokenize in (False, True, True):  # without tokenizing, qwen-vl-utils is what loads it
        processor.apply_chat_template(chat, tokenize=tokenize)
        told.append(sum(f"{key} is ignored" in str(warning.message) for warning in recwarn))
    assert told == [0, 1, 1]
