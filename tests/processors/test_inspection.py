"""`explain` and `unpatchify`."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support import Fast, Pil, Video2, Video3, assert_same, noise, ours, picture, upstream
from transformers import AutoProcessor

from hf_fastpatch import explain, swap_in, unpatchify
from hf_fastpatch.engines.native.core import INSTRUCTION_SETS


def test_explain_prints_a_table():
    records = explain(ours(), [picture(1365, 2048), picture()])
    assert isinstance(records, list) and records[0].tokens == records[0]["tokens"] == 3577
    assert [line.split() for line in str(records).splitlines()] == [
        ["#", "size", "resized", "grid", "tokens", "engine", "isa", "reason"],
        ["0", "1365x2048", "1372x2044", "1x98x146", "3577", "native", INSTRUCTION_SETS[0], "-"],
        ["1", "45x70", "56x56", "1x4x4", "4", "native", INSTRUCTION_SETS[0], "-"],
    ]


def test_explain_counts_the_tokens_that_the_processor_emits(checkpoint):
    processor = swap_in(AutoProcessor.from_pretrained(checkpoint))
    media = {"images": [picture(90, 130)], "videos": [noise(9, 70, 90, 3)]}
    ids = processor(text=["<|image_pad|><|video_pad|>"], **media)["input_ids"][0]
    counts = [list(ids).count(processor.image_token_id), list(ids).count(processor.video_token_id)]
    assert [record.tokens for record in explain(processor, **media)] == counts


def test_explain_needs_one_of_ours():
    with pytest.raises(TypeError, match="swap_in"):
        explain(upstream(), picture())


@pytest.mark.parametrize("cls", [Fast, Pil])
@pytest.mark.parametrize(
    "kwargs",
    [{}, {"do_normalize": False}, {"do_rescale": False, "do_normalize": False}, {"patch_size": 7}],
)
def test_unpatchify_inverts_images(cls, kwargs):
    images = [picture(56, 84), picture(112, 28, 1)]
    result = ours(cls)(images, do_resize=False, **kwargs)
    seen = unpatchify(result["pixel_values"], result["image_grid_thw"], ours(cls), **kwargs)
    assert seen == images


@pytest.mark.parametrize("cls", [Video2, Video3])
def test_unpatchify_inverts_video(cls):
    video = noise(3, 224, 448, 3)
    result = ours(cls)(video, do_resize=False, do_sample_frames=False, output_dtype=torch.float16)
    (frames,) = unpatchify(result["pixel_values_videos"], result["video_grid_thw"], ours(cls))
    assert np.array_equal(frames, video[[0, 1, 2, 2]])


def test_unpatchify_with_a_full_processor(checkpoints):
    processor = AutoProcessor.from_pretrained(checkpoints["qwen2_vl"])
    video, image = noise(2, 56, 84, 3), picture(56, 84)
    result = processor(text=["<|image_pad|><|video_pad|>"], images=[image], videos=[video])
    assert unpatchify(result["pixel_values"], result["image_grid_thw"], processor) == [image]
    frames = unpatchify(result["pixel_values_videos"], result["video_grid_thw"], processor)
    assert frames == [list(map(Image.fromarray, video))]
    with pytest.raises(ValueError, match="same call's grids"):
        unpatchify(result["pixel_values"], [[1, 2, 2]], processor)


def test_explain_without_input_says_what_is_ready(checkpoints):
    processor = AutoProcessor.from_pretrained(checkpoints["qwen3_vl"])
    swap_in(processor.video_processor)
    images, videos = explain(processor)
    assert (images.ours, images.engine, "swap_in" in images.reason) == (False, "upstream", True)
    assert (videos.ours, videos.engine, videos.isa) == (True, "native", INSTRUCTION_SETS[0])
    assert "Qwen3VLVideoProcessor" in str(explain(processor.video_processor))


def test_explain_knows_an_omni_processors_own_defaults(checkpoints):
    parts = AutoProcessor.from_pretrained(checkpoints["qwen2_5_vl"])
    tokens = {"image": "image_pad", "video": "video_pad", "audio": "im_start"}
    tokens |= dict.fromkeys(("vision_bos", "audio_bos"), "vision_start")
    tokens |= dict.fromkeys(("vision_eos", "audio_eos"), "vision_end")
    for name, marker in tokens.items():
        token = vars(parts.tokenizer)[f"{name}_token"] = f"<|{marker}|>"
        vars(parts.tokenizer)[f"{name}_token_id"] = parts.tokenizer.convert_tokens_to_ids(token)
    omni = transformers.Qwen2_5OmniProcessor(
        image_processor=parts.image_processor,
        video_processor=parts.video_processor,
        feature_extractor=transformers.WhisperFeatureExtractor(),
        tokenizer=parts.tokenizer,
    )
    videos = [np.zeros((2, 1080, 1920, 3), np.uint8)]
    expected = omni(text=["<|video_pad|>"], videos=videos, return_tensors="pt")
    (record,) = explain(swap_in(omni), videos=videos)
    assert list(record.grid) == expected["video_grid_thw"][0].tolist()
    assert_same(omni(text=["<|video_pad|>"], videos=videos, return_tensors="pt"), expected)
