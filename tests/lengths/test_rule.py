"""The rule by which `scan` sizes media, against live qwen-vl-utils and upstream's processor."""

import copy
import json
import shutil
from pathlib import Path

import pytest
from support import needs_later_torchcodec, picture, write_mp4
from transformers import AutoProcessor

from hf_fastpatch.cli import main
from hf_fastpatch.hub.checkpoints import load_full_processor
from hf_fastpatch.lengths.counting import ids_of
from hf_fastpatch.lengths.rule import CountingRule
from hf_fastpatch.sources.images.files import FileImage
from hf_fastpatch.sources.video.streams import Stream

library = pytest.importorskip("qwen_vl_utils")
parquet = pytest.importorskip("pyarrow.parquet")
both_models = pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])


def image(**keys):
    return {"type": "image", "image": "a.jpg", **keys}


def video(source="a.mp4", **keys):
    return {"type": "video", "video": source, **keys}


def chat(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture(300, 500).save("a.jpg")
    write_mp4("a.mp4")


def with_the_library(model, messages):
    processor = AutoProcessor.from_pretrained(model)
    images, videos = library.process_vision_info(
        messages, image_patch_size=processor.image_processor.patch_size, return_video_metadata=True
    )
    kwargs = {}
    if videos:
        videos, metadata = map(list, zip(*videos, strict=True))
        kwargs = {"videos": videos, "video_metadata": metadata, "do_sample_frames": False}
    text = processor.apply_chat_template(messages, tokenize=False)
    return list(processor(text=[text], images=images, **kwargs)["input_ids"][0])


def by_rule(model, messages, decodes=False, kwargs=None, **options):
    processor, rule = load_full_processor(model, None), CountingRule(**options)
    rule.configure(processor, kwargs or {})
    return ids_of(processor, *rule.applied(processor, messages, kwargs or {}, decodes), decodes)


@both_models
@pytest.mark.parametrize(
    "parts",
    [
        [image(max_pixels=90_000), image(), image(min_pixels=400_000), image(max_pixels=5000)],
        [image(resized_height=200, resized_width=700), video()],
        [video(fps=4, max_frames=8), video(nframes=4, min_pixels=4096, max_pixels=9000)],
        [video(video_start=1, video_end=2.5, total_pixels=300_000, min_pixels=10_000)],
        [video(["a.jpg"] * 3, sample_fps=0.1, max_pixels=140_000), video()],
    ],
)
def test_keys_count_as_in_the_library(checkpoints, kind, parts, monkeypatch):
    messages = chat(*parts)
    expected, before = with_the_library(checkpoints[kind], messages), copy.deepcopy(messages)
    assert by_rule(checkpoints[kind], messages, decodes=True) == expected
    monkeypatch.setattr(FileImage, "decode", None)
    frames = Stream.frames

    def unloadable(*args):
        made = frames(*args)
        for frame in made:
            frame.load = None
        return made

    monkeypatch.setattr(Stream, "frames", unloadable)
    assert by_rule(checkpoints[kind], messages) == expected
    assert messages == before


@pytest.mark.parametrize(
    ("options", "given", "meant"),
    [
        ({}, {}, {}),
        ({"fps": 4, "max_frames": 10}, {}, {"fps": 4, "max_frames": 10}),
        ({"num_frames": 2}, {}, {"nframes": 2}),
        ({"num_frames": 2}, {"fps": 3}, {"fps": 3}),
        ({"fps": 4}, {"nframes": 2}, {"nframes": 2}),
    ],
)
def test_the_library_for_every_row(checkpoints, options, given, meant):
    model = checkpoints["qwen3_vl"]
    ours = by_rule(model, chat(video(**given)), qwen_vl_utils=True, **options)
    assert ours == with_the_library(model, chat(video(**meant)))


@pytest.mark.parametrize(
    "kind", [pytest.param("qwen2_5_vl", marks=needs_later_torchcodec), "qwen3_vl"]
)
@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({"fps": 4}, {"fps": 4}),
        ({"fps": 6, "max_frames": 8}, {"fps": 6, "max_frames": 8}),
        ({"num_frames": 10}, {"num_frames": 10, "fps": None}),
    ],
)
def test_frame_options_reach_the_processor(checkpoints, kind, options, settings):
    processor = AutoProcessor.from_pretrained(checkpoints[kind])
    vars(processor.video_processor).update(settings, do_sample_frames=True)
    inputs = processor.apply_chat_template(chat(video()), tokenize=True, return_dict=True)
    ours = by_rule(checkpoints[kind], chat(video()), **options)
    assert ours == list(inputs["input_ids"][0]) != by_rule(checkpoints[kind], chat(video()))


@both_models
def test_pixel_options_reach_the_processor(checkpoints, kind):
    processor = AutoProcessor.from_pretrained(checkpoints[kind])
    size = {"shortest_edge": 200_000, "longest_edge": 300_000}
    processor.video_processor = type(processor.video_processor).from_pretrained(
        checkpoints[kind], size=size, min_pixels=200_000, max_pixels=300_000
    )
    inputs = processor.apply_chat_template(chat(video()), tokenize=True, return_dict=True)
    options = {"video_min_pixels": 200_000, "video_max_pixels": 300_000}
    ours = by_rule(checkpoints[kind], chat(video()), **options)
    assert ours == list(inputs["input_ids"][0]) != by_rule(checkpoints[kind], chat(video()))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("qwen3_vl", {"kwargs": {"max_pixel": 9}}, "max_pixel would be ignored"),
        ("qwen3_vl", {"kwargs": {"videos_kwargs": {"nframes": 4}}}, "nframes would be ignored"),
        ("qwen3_vl", {"kwargs": {"max_frames": 4}}, "max_frames would be ignored"),
        ("qwen3_vl", {"kwargs": {"fps": 4}, "qwen_vl_utils": True}, "fps would be ignored"),
        ("qwen3_vl", {"kwargs": {"fps": 4}, "num_frames": 2}, "override --num-frames"),
        ("qwen3_vl", {"fps": 4, "num_frames": 2}, "cannot be combined"),
        ("qwen3_vl", {"video_max_pixels": 1}, "give both"),
        ("qwen2_5_vl", {"kwargs": {"videos_kwargs": {"fps": 4}}}, "fps would be ignored"),
        ("qwen2_5_vl", {"max_frames": 4}, "without --fps"),
    ],
)
def test_what_would_be_ignored_is_refused(checkpoints, kind, options, message):
    with pytest.raises(ValueError, match=message):
        by_rule(checkpoints[kind], chat(), **options)


def test_keywords_that_are_read_pass(checkpoints):
    model, template = checkpoints["qwen3_vl"], "{{ greeting }}"
    assert len(by_rule(model, chat(), kwargs={"chat_template": template, "greeting": "abc"})) == 3
    plain = len(by_rule(model, chat(video())))
    assert len(by_rule(model, chat(video()), kwargs={"add_generation_prompt": True})) > plain
    assert len(by_rule(model, chat(video()), kwargs={"fps": 4})) > plain
    with pytest.raises(ValueError, match="fps would be ignored"):
        by_rule(model, chat(video(max_frames=4)), kwargs={"fps": 4})


def scan(model, *words):
    return main(["scan", "a.jsonl", "--model", model, "-o", "o.parquet", "--workers", "1", *words])


def test_scan_states_the_rule_and_keeps_to_it(checkpoints, capsys, monkeypatch):
    model, rows = checkpoints["qwen3_vl"], [chat(image(max_pixels=90_000)), chat(video())]
    Path("a.jsonl").write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    assert scan(model, "--qwen-vl-utils") == 0
    assert "Rule: qwen-vl-utils sizes the media of every row" in capsys.readouterr().out
    expected = [len(with_the_library(model, row)) for row in rows]
    assert parquet.read_table("o.parquet")["tokens"].to_pylist() == expected
    assert scan(model, "--qwen-vl-utils") == 0
    for other in (["--fps", "1"], ["--video-max-pixels", "900000"], ["--trust-remote-code"]):
        assert scan(model, "--qwen-vl-utils", *other)
    assert scan(model)
    monkeypatch.setenv("MODEL_SEQ_LEN", "1000")
    assert scan(model, "--qwen-vl-utils")
    assert capsys.readouterr().err.count("other data, settings or versions") == 5


def test_scan_runs_a_checkpoints_code_only_if_trusted(checkpoints):
    shutil.copytree(checkpoints["qwen3_vl"], "own")
    Path("own/own.py").write_text(
        "from transformers import Qwen3VLProcessor\n"
        "class OwnProcessor(Qwen3VLProcessor):\n"
        "    def apply_chat_template(self, *args, **kwargs):\n"
        "        return super().apply_chat_template(*args, add_generation_prompt=True, **kwargs)\n"
    )
    own = {"auto_map": {"AutoProcessor": "own.OwnProcessor"}, "processor_class": "OwnProcessor"}
    Path("own/processor_config.json").write_text(json.dumps(own))
    Path("a.jsonl").write_text(json.dumps({"messages": chat(image())}))
    assert scan("own")
    assert scan("own", "--trust-remote-code") == 0
    expected = by_rule(
        checkpoints["qwen3_vl"], chat(image()), kwargs={"add_generation_prompt": True}
    )
    assert parquet.read_table("o.parquet")["tokens"].to_pylist() == [len(expected)]
