"""Each layout's conversations, and the rows that are refused because part of them would be lost."""

import json
import re
from pathlib import Path

import pytest

from hf_fastpatch.lengths.layouts import DatasetLayout
from hf_fastpatch.lengths.readers import TarSample
from hf_fastpatch.lengths.shards import Sample

Q, A, B = ({"role": r, "content": c} for r, c in [("user", "Q"), ("assistant", "A"), ("gpt", "B")])
QA, QB, SEEN = "user:Q assistant:A", "user:Q assistant:B", "user:[image a.jpg]Q"


@pytest.fixture
def read(tmp_path):
    for name in ("a.jpg", "b.jpg", "c.mp4"):
        (tmp_path / name).touch()
    return lambda row, **named: DatasetLayout(tmp_path, named).read(Sample(Path("d.json"), 0, row))


def shown(part):
    if (kind := part["type"]) == "text":
        return part["text"]
    files = part[kind] if isinstance(part[kind], list) else [part[kind]]
    return f"[{kind} {'+'.join(Path(file).name for file in files)}]"


def written(reading):
    return sorted(
        " ".join(f"{m['role']}:{''.join(map(shown, m['content']))}" for m in messages)
        for messages in reading.conversations
    )


def said(*turns):
    return [{"from": who, "value": what} for who, what in turns]


def asked(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [Q], "chosen": [A], "rejected": [B]},
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"chosen": [Q, A], "rejected": [Q, B]},
        {"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]},
        {"chosen_messages": [Q, A], "rejected_messages": [Q, B]},
        {"conversations": said(("human", "Q")), "chosen": said(("gpt", "A"))[0], "rejected": B},
        {"instruction": "Q", "input": "", "chosen": "A", "rejected": "B"},
        {"messages": [Q, A], "rejected_response": "B"},
        {"messages": [Q, A], "rejected_messages": [Q, B]},
    ],
)
def test_both_sides_of_a_pair(read, row):
    assert written(read(row)) == [QA, QB] and read(row).usage.layout == "preference pairs"
    assert written(read(row | {"image": "a.jpg"})) == [f"{SEEN} assistant:{x}" for x in "AB"]


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        ({"instruction": "Q", "input": "", "output": "A"}, QA),
        (
            {
                "instruction": "Q",
                "input": "I",
                "output": "A",
                "history": [["Q", "B"]],
                "system": "S",
            },
            f"system:S {QB} user:Q\nI assistant:A",
        ),
        ({"query": "Q", "response": "A"}, QA),
        ({"question": "Q", "answer": 4}, "user:Q assistant:4"),
        ({"prompt": "Q", "completion": '[{"box": 1}]'}, 'user:Q assistant:[{"box": 1}]'),
        ({"user": "Q", "assistant": "A"}, QA),
        ({"texts": [{"user": "Q", "assistant": x, "source": "s"} for x in "AB"]}, f"{QA} {QB}"),
        ({"messages": json.dumps([Q, A])}, QA),
        ({"messages": {"role": ["human", "gpt"], "content": ["Q", "A"]}}, QA),
        ({"messages": said(("function_call", "F"), ("observation", "O"))}, "assistant:F tool:O"),
        ({"messages": [{"role": "tool_response", "content": "O"}]}, "tool:O"),
        (
            {
                "messages": asked(
                    {"type": "image_url", "value": "a.jpg"}, {"type": "text", "value": "Q"}
                )
            },
            SEEN,
        ),
        ({"messages": asked({"type": "text", "text": "<image>Q"}), "images": ["a.jpg"]}, SEEN),
        ({"prompt": "<image>Q", "images": [], "image": "a.jpg"}, SEEN),
        ({"prompt": "<image>Q", "images": ["a.jpg"], "image": "a.jpg"}, SEEN),
        ({"prompt": "<image>Q", "video": "c.mp4"}, "user:[video c.mp4]Q"),
        ({"prompt": "<video>", "video": ["a.jpg", "b.jpg"]}, "user:[video a.jpg+b.jpg]"),
        (
            {"prompt": "<video><video>", "videos": [["a.jpg"], "c.mp4"]},
            "user:[video a.jpg][video c.mp4]",
        ),
        ({"prompt": "Q", "response": "<video> plays"}, "user:Q assistant:<video> plays"),
    ],
)
def test_a_row_gives_one_conversation(read, row, wanted):
    before = json.dumps(row)
    assert written(read(row)) == [wanted] and json.dumps(row) == before


def test_settings_stay_beside_their_file(read):
    reading = read({"prompt": "<image>Q", "images": [{"image": "a.jpg", "max_pixels": 9}]})
    assert written(reading) == [SEEN]
    assert reading.conversations[0][0]["content"][0]["max_pixels"] == 9


def test_an_empty_column_does_not_hide_a_tars_image(read):
    sample = TarSample("0", {"jpg": b"pixels", "json": b'{"prompt": "Q", "image": null}'})
    assert read(sample).conversations[0][0]["content"][0] == {"type": "image", "image": b"pixels"}


def test_a_named_column_replaces_the_usual_ones(read):
    reading = read({"chat": [Q, A], "messages": [Q], "answer": "B"}, messages="chat")
    assert written(reading) == [QA] and reading.usage.unused_columns == ("messages", "answer")
    assert written(read({"question": "Q"}, messages="question")) == ["user:Q"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "<image>Q", "image_path": "a.jpg"}, "0 image(s), and places for 1"),
        ({"prompt": "Q", "image_path": "a.jpg"}, "column image_path"),
        ({"prompt": "Q", "photo": {"bytes": b"x"}}, "column photo"),
        ({"prompt": "Q", "image": "a.jpg", "audios": ["a.wav"]}, "column audios"),
        ({"image": "a.jpg", "frage": "Q", "antwort": ["A"]}, "unknown columns frage, antwort"),
        (TarSample("0", {"jpg": b"x", "txt": b"A caption"}), "unknown columns txt"),
        ({"prompt": "Q", "images": ["a.jpg"], "image": "b.jpg"}, "1 file(s)"),
        ({"messages": asked({"type": "image", "image": "a.jpg"}), "image": "b.jpg"}, "1 file(s)"),
        ({"messages": [{"role": "user", "text": "Q"}]}, "no content"),
        ({"messages": [Q | {"images": ["a.jpg"]}]}, "images beside its content"),
        ({"messages": asked({"type": "text", "content": "Q"})}, "no text"),
        ({"messages": asked({"type": "text", "text": "Q", "image": "a.jpg"})}, "holds a file"),
        ({"prompt": [{"role": "system", "content": "S"}, Q], "chosen": [Q, A]}, "all its turns"),
        (
            {"prompt": asked({"type": "image", "image": "a.jpg"}, "Q"), "completion": [Q, A]},
            "all its turns and files",
        ),
        ({"frage": "Q"}, "--convert"),
    ],
)
def test_a_row_that_would_lose_something_is_refused(read, row, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        read(row)
