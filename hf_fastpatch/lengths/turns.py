"""Converts the turns of a dataset to chat messages, and puts the row's files in their places."""

import re
from collections.abc import Mapping
from typing import Any

from ..processors.inputs.messages import tidy_content
from ..sources.search import is_video_name
from .media import is_media_name

JsonObject = dict[str, Any]
KINDS = ("image", "video")
FILE_KEYS = ("image", "video", "audio", "url", "path", "base64")
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"human": "user"}
_ROLES |= dict.fromkeys(("gpt", "function_call", "tool_call"), "assistant")
_ROLES |= dict.fromkeys(("observation", "tool_response", "function_response"), "tool")
_TYPES_WITH_A_VALUE = {f"{kind}_url": kind for kind in (*KINDS, "audio")}
_TYPES_WITH_A_VALUE |= dict.fromkeys(("reasoning", "tool_call"), "text")
_MARK = re.compile("<(image|video)>")


def is_turn(value: object) -> bool:
    return isinstance(value, Mapping) and bool(value.keys() & {"role", "from", "user", "human"})


def _part(value: Any) -> JsonObject:
    part = {"type": "text", "text": value} if isinstance(value, str) else tidy_content(value)
    if not isinstance(part, dict) or "type" not in part:
        raise ValueError("a part of a message has no type")
    if "value" in part:
        kind = _TYPES_WITH_A_VALUE.get(part["type"], part["type"])
        if kind in part:
            raise ValueError(f"a part of a message has both {kind} and value")
        part |= {"type": kind, kind: part.pop("value")}
    if part["type"] == "text" and not isinstance(part.get("text"), str):
        raise ValueError(f"a text part has the keys {', '.join(part)}, and no text")
    if part["type"] == "text" and any(part.get(key) for key in FILE_KEYS):
        raise ValueError("a text part also holds a file, which would be left out")
    return part


def messages_of(turn: Mapping[str, Any]) -> list[JsonObject]:
    """The turn as new messages whose content is a list of parts. A pair of turns gives two."""
    turn = {key: item for key, item in turn.items() if item is not None}
    if "from" in turn:
        if (role := _ROLES.get(str(turn["from"]).strip().lower())) is None:
            raise ValueError(f"a turn is from {turn['from']!r}, and not from {', '.join(_ROLES)}")
        if "value" not in turn:
            raise ValueError("a turn has no value")
        del turn["from"]
        turn["content"] = turn.pop("value")
    elif "role" in turn:
        # Another role stays as it is, because some templates have roles of their own.
        role = _ROLES.get(str(turn["role"]).strip().lower(), str(turn["role"]))
        if "content" not in turn and "tool_calls" not in turn:
            raise ValueError(f"a message has the keys {', '.join(turn)}, and no content")
    elif is_turn(turn) and turn.keys() & {"assistant", "gpt"}:
        speakers = (key for key in ("system", "user", "human", "assistant", "gpt") if key in turn)
        return [m for key in speakers for m in messages_of({"role": key, "content": turn[key]})]
    else:
        raise ValueError(f"a message has the keys {', '.join(turn)}, and no role")
    if stray := [key for key in ("image", "images", "video", "videos") if turn.get(key)]:
        raise ValueError(f"a message has {stray[0]} beside its content, which would be left out")
    content = turn.get("content", "")
    parts = list(map(_part, content if isinstance(content, list) else [content]))
    return [{**turn, "role": role, "content": parts}]


def files_of(value: Any, kind: str) -> list[JsonObject]:
    """A media column's value as content parts, with any settings that stand beside each file."""
    files = value if isinstance(value, list) else [value]
    if kind == "video" and all(is_media_name(f) and not is_video_name(f) for f in files):
        files = [files]  # they are the frames of one video
    parts = []
    for file in files:
        if isinstance(file, Mapping):
            settings = tidy_content({**file, "type": kind})
            sources = [settings.pop(key, None) for key in ("bytes", kind, "path", "url", "base64")]
            if not any(sources):
                raise ValueError(f"a file with the keys {', '.join(file)} has no bytes or path")
            parts.append({**settings, kind: next(filter(None, sources))})
        else:
            parts.append({"type": kind, kind: file})
    return parts


def parts_in(messages: list[JsonObject]) -> list[JsonObject]:
    return [part for message in messages for part in message["content"]]


def _split_at_marks(part: JsonObject, meanings: dict[str, str]) -> list[JsonObject]:
    if part["type"] != "text":
        return [part]
    parts, text, done = [], part["text"], 0
    for mark in _MARK.finditer(text):
        if mark[1] in meanings:
            parts += [{**part, "text": text[done : mark.start()]}, {"type": meanings[mark[1]]}]
            done = mark.end()
    parts.append({**part, "text": text[done:]})
    return [each for each in parts if each.get("text") != ""] or parts


def _replace_marks(messages: list[JsonObject], files: dict[str, list[JsonObject]]) -> None:
    """Turn `<image>` and `<video>` into empty slots, except where they can only be text."""
    parts = parts_in(messages)
    marks = {mark for p in parts if p["type"] == "text" for mark in _MARK.findall(p["text"])}
    marks -= {part["type"] for part in parts}  # such a row has parts for its media
    meanings = {mark: mark for mark in marks}
    if marks == {"image"} and files["video"] and not files["image"]:
        meanings["image"] = "video"
    # An answer or a system prompt may speak of a tag. In a question, it asks for a missing file.
    with_files = {mark: kind for mark, kind in meanings.items() if files[kind]}
    for message in messages if marks else ():
        here = with_files if message["role"] in ("assistant", "system") else meanings
        message["content"] = [p for old in message["content"] for p in _split_at_marks(old, here)]


def place_files(messages: list[JsonObject], files: dict[str, list[JsonObject]]) -> list[JsonObject]:
    """Put each file into its slot or, if there are none, at the start of the user's turn.

    Returns the files that found no place, because the messages hold files of their own.
    """
    _replace_marks(messages, files)
    unplaced = []
    for kind, given in files.items():
        parts = [part for part in parts_in(messages) if part["type"] == kind]
        slots = [part for part in parts if not part.keys() & FILE_KEYS]
        if not parts and given:
            first = next((m for m in messages if m["role"] == "user"), messages[0])
            first["content"][:0] = slots = [{"type": kind} for _ in given]
        if not slots:
            unplaced += given
        elif len(slots) != len(given):
            advice = "" if given else f"; --{kind}s-column names their column"
            raise ValueError(f"it has {len(given)} {kind}(s), and places for {len(slots)}{advice}")
        for slot, file in zip(slots, given, strict=False):
            slot |= file
    return unplaced
