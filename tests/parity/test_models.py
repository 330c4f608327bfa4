"""Whole pipelines on tiny models: identical tensors, logits and tokens, with and without us."""

import pytest
import torch
from support import TRANSFORMERS, assert_same, noise, picture
from transformers import AutoModelForImageTextToText, AutoProcessor

import hf_fastpatch


def answer(checkpoint, inputs):
    model = AutoModelForImageTextToText.from_pretrained(checkpoint)
    if TRANSFORMERS == (5, 3) and "video_grid_thw" in inputs:
        pytest.skip("in 5.3 upstream's own models fail on video")
    with torch.no_grad():
        logits = model(**inputs).logits
    tokens = model.generate(**inputs, max_new_tokens=6, min_new_tokens=6, do_sample=False)
    return {**inputs, "logits": logits, "tokens": tokens}


def chat(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is this?"}]}]


@pytest.mark.parametrize("kind", ["image", "video"])
def test_chat_template(checkpoint, kind):
    def run(seed):
        media = picture(90, 130, seed) if kind == "image" else noise(6, 70, 90, 3, seed=seed)
        processor = AutoProcessor.from_pretrained(checkpoint)
        inputs = processor.apply_chat_template(
            chat({"type": kind, kind: media}),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        return processor, media, answer(checkpoint, inputs)

    *_, expected = run(0)
    assert not torch.equal(run(1)[2]["logits"], expected["logits"])
    with hf_fastpatch.enable():
        processor, media, actual = run(0)
    assert hf_fastpatch.explain(processor, **{f"{kind}s": media})[0].engine == "native"
    assert_same(actual, expected)


@pytest.mark.parametrize("use_fast", [True, False])
def test_the_model_cards_flow(checkpoints, use_fast):
    stock = pytest.importorskip("qwen_vl_utils")
    checkpoint = checkpoints["qwen2_5_vl"]
    frames = [picture(70, 90, seed) for seed in range(4)]
    messages = chat(
        {"type": "image", "image": picture(190, 130)},
        {"type": "video", "video": frames, "min_pixels": 3136, "max_pixels": 9000},
    )

    def run(process_vision_info):
        processor = AutoProcessor.from_pretrained(checkpoint, use_fast=use_fast)
        text = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        images, videos = process_vision_info(messages)
        inputs = processor(text=[text], images=images, videos=videos, return_tensors="pt")
        return answer(checkpoint, inputs)

    expected = run(stock.process_vision_info)
    with hf_fastpatch.enable():
        assert_same(run(hf_fastpatch.process_vision_info), expected)
