"""Turns chat messages from the OpenAI API or an Arrow table into the form that upstream reads."""

from collections.abc import Mapping
from typing import Any

# OpenAI's types of content, and the keys under which each may hold its file.
_OPENAI_TYPES = {"image_url": "image", "input_image": "image", "video_url": "video"}
_FILE_KEYS = ("image_url", "video_url")


def tidy_content(content: Any) -> Any:
    """One element of a message's content."""
    if not isinstance(content, Mapping):
        return content
    # Arrow gives every element the keys of all the others, with None in them.
    tidy = {key: value for key, value in content.items() if value is not None}
    if tidy.get("type") == "input_text":
        tidy["type"] = "text"
    kind = _OPENAI_TYPES.get(tidy.get("type", ""), tidy.get("type"))
    if kind in ("image", "video") and not tidy.keys() & {kind, "url", "path", "base64"}:
        for key in tidy.keys() & _FILE_KEYS:
            file = tidy.pop(key)
            tidy |= {"type": kind, "url": file.get("url") if isinstance(file, Mapping) else file}
    return tidy


def tidy_conversations(value: Any) -> Any:
    """A conversation, or a batch of them. Whatever needs no change is the object that was given."""
    if isinstance(value, (list, tuple)):
        items = [tidy_conversations(item) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    content = value.get("content") if isinstance(value, Mapping) else None
    if not isinstance(content, (list, tuple)):
        return value
    tidy = [tidy_content(element) for element in content]
    unchanged = all(
        new is old or (new.keys() == old.keys() and new.get("type") == old.get("type"))
        for new, old in zip(tidy, content, strict=True)
    )
    return value if unchanged else {**value, "content": tidy}
