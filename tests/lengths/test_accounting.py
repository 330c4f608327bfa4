"""What a chat template leaves out is named."""

import re

import pytest
from transformers import AutoProcessor

from hf_fastpatch.lengths.accounting import TemplateCheck

TEMPLATE = (
    "{{ tools }}{% for m in messages %}{{ m.role }}{{ m.tool_calls }}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else p.type }}{% endfor %}{% endfor %}"
)
TOOLS = [{"type": "function", "function": {"name": "look"}}]


def conversation():
    media = [{"type": kind, kind: "file"} for kind in ("image", "image", "video")]
    same = {"type": "text", "text": "Again."}
    return [
        {"role": "user", "content": [same, *media]},
        {"role": "assistant", "content": [], "tool_calls": TOOLS},
        {"role": "critic", "content": [same]},
    ]


@pytest.fixture
def check(checkpoints):
    return TemplateCheck(AutoProcessor.from_pretrained(checkpoints["qwen3_vl"]))


@pytest.mark.parametrize(
    ("old", "new", "dropped"),
    [
        ("in messages", "in messages if m.role != 'critic'", "the text of turn 3 (critic)"),
        ("in m.content", "in m.content if p.type != 'video'", "the video of turn 1 (user)"),
        ("{{ m.tool_calls }}", "", "the tool_calls of turn 2 (assistant)"),
        ("{{ tools }}", "", "the tools"),
    ],
)
def test_what_is_dropped_is_named(check, old, new, dropped):
    kwargs = {"chat_template": TEMPLATE.replace(old, new), "tools": TOOLS}
    check.require_all([{"role": "user", "content": []}], kwargs | {"tools": None})
    for _ in range(2):
        with pytest.raises(ValueError, match=f"leaves out {re.escape(dropped)}$"):
            check.require_all(conversation(), kwargs)


def test_a_whole_conversation_passes_unchanged(check):
    check.require_all(messages := conversation(), {"chat_template": TEMPLATE, "tools": TOOLS})
    assert messages == conversation()
