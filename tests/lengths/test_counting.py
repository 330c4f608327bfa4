"""`count_tokens`."""

import copy
import inspect

import pytest
import torch
import transformers
from PIL import Image, ImageFile
from support import TRANSFORMERS, counted, noise, picture, write_mp4
from support.tiny_models import KINDS
from transformers import AutoProcessor

from hf_fastpatch import count_tokens, enable, explain, swap_in
from hf_fastpatch.engines.native.engine import NativeEngine
from hf_fastpatch.processors.compat import class_of
from hf_fastpatch.processors.families import FAMILIES
from hf_fastpatch.sources.images.files import FileImage
from hf_fastpatch.sources.video.streams import Stream


def chat(*media, text="What is this?"):
    content = [{"type": kind, kind: source} for kind, source in media]
    return [{"role": "user", "content": [*content, {"type": "text", "text": text}]}]


def real_lengths(processor, conversations, **kwargs):
    return [
        len(processor.apply_chat_template(c, tokenize=True, return_dict=True, **k)["input_ids"][0])
        for c in conversations
        for k in [copy.deepcopy(kwargs)]
    ]


@pytest.fixture
def stock(checkpoints):
    return AutoProcessor.from_pretrained(checkpoints["qwen3_vl"])


@pytest.mark.parametrize("kind", KINDS)
def test_lengths_are_upstreams_by_every_route(checkpoints, tmp_path, kind):
    picture(300, 200).save(photo := str(tmp_path / "a.jpg"))
    conversations = [
        chat(("image", photo)),
        chat(),
        chat(("image", picture(90, 700)), ("video", write_mp4(tmp_path / "a.mp4")), text="Why?"),
        chat(("video", noise(9, 70, 130, 3)), ("image", photo), ("image", noise(50, 60, 3))),
    ]
    processor, kwargs = (
        AutoProcessor.from_pretrained(checkpoints[kind]),
        {"add_generation_prompt": True},
    )
    expected, attributes = real_lengths(processor, conversations, **kwargs), dict(vars(processor))
    assert counted(lambda: count_tokens(processor, iter(conversations), **kwargs)) == (expected, [])
    assert vars(processor) == attributes and not explain(processor)[0].ours
    with enable():
        assert count_tokens(processor, conversations, **kwargs) == expected
    assert count_tokens(swap_in(processor), conversations, **kwargs) == expected


def test_the_calls_keywords_count(stock):
    budget = {"max_length": 900, "padding": "max_length"}
    kwargs = {"processor_kwargs": dict(budget)} if TRANSFORMERS >= (5, 4) else dict(budget)
    assert count_tokens(stock, [chat(("image", picture()))], return_tensors="pt", **kwargs) == [900]
    assert kwargs.get("processor_kwargs", kwargs) == budget


def test_nothing_is_decoded(stock, tmp_path, monkeypatch):
    for name, mode in (("a.jpg", "RGB"), ("b.png", "RGBA"), ("c.webp", "RGB"), ("d.gif", "P")):
        picture(300, 200).convert(mode).save(tmp_path / name)
    paths, movie = sorted(map(str, tmp_path.iterdir())), write_mp4(tmp_path / "a.mp4")

    def conversations():
        sources = [*paths[:3], *map(Image.open, paths)]
        return [*(chat(("image", source)) for source in sources), chat(("video", movie))]

    expected, fresh = real_lengths(stock, conversations()), conversations()
    assert count_tokens(stock, conversations()) == expected  # the first checks decode their probes
    for owner, name in (
        (ImageFile.ImageFile, "load"),
        (FileImage, "decode"),
        (Stream, "_pictures"),
    ):
        monkeypatch.setattr(owner, name, lambda *_: pytest.fail("it was decoded"))
    monkeypatch.setattr(NativeEngine, "write", None)
    assert count_tokens(stock, fresh) == expected


def test_there_is_no_limit_on_the_count(stock):
    photos = [torch.zeros((), dtype=torch.uint8).expand(3, 3000, 4000)] * 2400
    (one,), (every,) = (
        count_tokens(stock, [chat(*[("image", p) for p in some], text="")])
        for some in (photos[:1], photos[:600])
    )
    assert every > 599 * (one - 20)
    assert len(explain(swap_in(stock), photos)) == 2400


def test_an_error_names_the_conversation(stock):
    with pytest.raises(FileNotFoundError, match=r"conversation 1: cannot read missing\.jpg"):
        count_tokens(stock, [chat(), chat(("image", "missing.jpg"))])
    with pytest.raises(TypeError, match=r"pass \[conversation\]"):
        count_tokens(stock, chat())
    with pytest.raises(TypeError, match="AutoProcessor"):
        count_tokens(stock.image_processor, [chat()])


MARKS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
MARKS |= dict.fromkeys(("boi_token", "eoi_token", "audio_token", "boa_token", "eoa_token"), "<|x|>")
TEMPLATE = "{% for part in messages[0].content %}{{ part.text or mark }}{% endfor %}"
PUBLIC_NAMES = set(transformers.__all__)


def full_processor(model, folder):
    """Its parts at their defaults, around the tiny tokenizer. None if that is not enough for it."""
    try:
        package = getattr(transformers.models, model)
        (name,) = (
            n
            for n in dir(package)
            if n.endswith("Processor")
            and n in PUBLIC_NAMES
            and not n.endswith(("ImageProcessor", "VideoProcessor"))
        )
        cls = getattr(package, name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=MARKS)
        rows = [family for family in FAMILIES if family.model == model]
        parts = {("video" if f.is_video else "image") + "_processor": class_of(f)() for f in rows}
        if "video_processor" in inspect.signature(cls).parameters:
            parts.setdefault("video_processor", transformers.Qwen2VLVideoProcessor())
        if "feature_extractor" in inspect.signature(cls).parameters:
            parts["feature_extractor"] = transformers.Gemma4AudioFeatureExtractor()
        processor = cls(tokenizer=tokenizer, **parts)
        processor.chat_template = TEMPLATE.replace("mark", repr(str(processor.image_token)))
        return processor, real_lengths(processor, [chat(("image", picture(301, 500)))])
    except Exception:
        return None


@pytest.mark.skipif(TRANSFORMERS < (5, 27), reason="older versions lack many of the families")
def test_the_other_families(checkpoints):
    models = dict.fromkeys(family.model for family in FAMILIES)
    built = {m: found for m in models if (found := full_processor(m, checkpoints["qwen3_vl"]))}
    assert {"gemma3", "gemma4", "glm4v", "kimi_k25", "paddleocr_vl"} <= built.keys()
    for model, (processor, expected) in built.items():
        assert count_tokens(processor, [chat(("image", picture(301, 500)))]) == expected, model


@pytest.mark.skipif(TRANSFORMERS < (5, 27), reason="older versions lack many of the families")
@pytest.mark.parametrize("model", ["idefics3", "lfm2_vl"])
def test_a_model_that_cuts_tiles_decodes_no_file(checkpoints, model, tmp_path, monkeypatch):
    processor, expected = full_processor(model, checkpoints["qwen3_vl"])
    picture(301, 500).save(path := tmp_path / "a.jpg")
    count_tokens(processor, [chat(("image", picture(40, 50)))])
    monkeypatch.setattr(FileImage, "decode", lambda *_, **__: pytest.fail("it was decoded"))
    assert count_tokens(processor, [chat(("image", str(path)))]) == expected


@pytest.mark.parametrize("size", [224, 336])  # with 224 it resizes its tiles, and is not fused
def test_a_model_that_cuts_tiles(checkpoints, size):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoints["qwen3_vl"])
    processor = transformers.LlavaNextProcessor(
        transformers.LlavaNextImageProcessor(size={"shortest_edge": size}, crop_size=size),
        tokenizer,
        14,
        "default",
        image_token="<|image_pad|>",
    )
    processor.chat_template = TEMPLATE.replace("mark", repr("<|image_pad|>"))
    conversations = [chat(("image", picture(*size))) for size in ((301, 500), (40, 90))]
    assert count_tokens(processor, conversations) == real_lengths(processor, conversations)
