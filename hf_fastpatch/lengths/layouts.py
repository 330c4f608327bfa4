"""A row, in any of the usual layouts, as a conversation that `apply_chat_template` takes."""

import argparse
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ..processors.inputs.messages import tidy_content
from ..sources.search import is_video_name, media_suffixes
from .media import Media
from .rows import Line, Members, Unreadable
from .shards import Sample, Shard

Row = dict[str, Any]
USUAL_COLUMNS = {
    "messages": ("messages", "conversations", "conversation", "prompt"),
    "image": ("images", "image", "file_name"),
    "video": ("videos", "video"),
}
_KINDS = ("image", "video")
FILE_KEYS = ("image", "video", "audio", "url", "path", "base64")
_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_ROLES |= {role: role for role in ("system", "user", "assistant", "tool")}
_MARK = re.compile("<(image|video)>")
_ROWS_TO_RECOGNISE = 100


class Conversation(NamedTuple):
    messages: list[Row]
    kwargs: Row  # for the template


def _parsed(text: str | bytes) -> Any:
    try:
        if isinstance(text, str):
            text.encode()
        return json.loads(text)
    except UnicodeError:
        raise ValueError("it is not UTF-8; save the file in that encoding") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error.msg}, at character {error.pos}") from None


def _of_members(members: Members) -> Row:
    """Its JSON holds the other columns. They may name its media, which are otherwise in order."""
    row = _parsed(members.files["json"]) if "json" in members.files else {}
    media: dict[str, list[bytes]] = {}
    for ending, content in members.files.items():
        name = f".{ending.rpartition('.')[2].lower()}"
        if name in media_suffixes():
            media.setdefault("video" if is_video_name(f"a{name}") else "image", []).append(content)
    return {**media, **(row if isinstance(row, dict) else {"messages": row})}


def _row_of(content: Any) -> Row:
    if isinstance(content, Unreadable):
        raise OSError(f"the file cannot be read from here on: {content.cause}")
    if isinstance(content, (Line, Members)):
        content = _parsed(content.text) if isinstance(content, Line) else _of_members(content)
    if not isinstance(content, dict):
        raise ValueError(f"it is a {type(content).__name__}, and not a row with named columns")
    return {name: value for name, value in content.items() if value is not None}


def _turns(value: Any, role: str) -> list[Row]:
    """`role` is that of bare text."""
    if isinstance(value, str):
        if not re.match(r'\s*\[\s*\{\s*"', value):
            return [{"role": role, "content": value}]
        value = _parsed(value)
    if isinstance(value, Mapping):  # `datasets` used to store a list of dicts as a dict of lists
        columns = [item if isinstance(item, list) else [item] for item in value.values()]
        value = [dict(zip(value, items, strict=True)) for items in zip(*columns, strict=True)]
    if not isinstance(value, list) or not all(isinstance(turn, Mapping) for turn in value):
        raise ValueError("its conversation is not a list of messages")
    return [{key: item for key, item in turn.items() if item is not None} for turn in value]


def _parts(content: Any, marked: set[str]) -> list[Any]:
    if not isinstance(content, str):
        parts = content if isinstance(content, list) else [content]
        return [
            {"type": "text", "text": p} if isinstance(p, str) else tidy_content(p) for p in parts
        ]
    parts, done = [], 0
    for mark in _MARK.finditer(content):
        if mark[1] in marked:
            parts += [{"type": "text", "text": content[done : mark.start()]}, {"type": mark[1]}]
            done = mark.end()
    parts.append({"type": "text", "text": content[done:]})
    return [part for part in parts if part.get("text") != ""] or parts


def _message(turn: Row, marked: set[str]) -> Row:
    if "from" in turn:
        # A template would leave out a turn whose role it does not know.
        if (role := _ROLES.get(str(turn["from"]).strip().lower())) is None:
            raise ValueError(f"a turn is from {turn['from']!r}, and not from {', '.join(_ROLES)}")
        if "value" not in turn:
            raise ValueError("a turn has no value")
        return {"role": role, "content": _parts(turn["value"], set(_KINDS))}
    if "role" not in turn:
        raise ValueError(f"a message has the keys {', '.join(turn)}, and no role")
    return {**turn, "content": _parts(turn.get("content", ""), marked)}


def _fill(messages: list[Row], kind: str, files: list[Any]) -> None:
    """Each file goes into an empty slot. With no slots at all, they open the user's first turn."""
    parts = [part for message in messages for part in message["content"] if part["type"] == kind]
    slots = [part for part in parts if not part.keys() & FILE_KEYS]
    if not parts and files:
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first["content"][:0] = slots = [{"type": kind} for _ in files]
    if slots and len(slots) != len(files):
        raise ValueError(f"it has {len(files)} {kind}(s), and places for {len(slots)}")
    for slot, file in zip(slots, files, strict=False):
        slot[kind] = file


@dataclass(frozen=True)
class Layout:
    base: Path  # the folder in which the user named the files
    named_columns: dict[str, str] = field(default_factory=dict)  # in place of the usual ones
    media_root: Path | None = None
    fetches_urls: bool = False

    def _column(self, row: Row, what: str) -> str | None:
        names = [self.named_columns[what]] if what in self.named_columns else USUAL_COLUMNS[what]
        return next((name for name in names if name in row), None)

    def _files(self, row: Row, kind: str) -> list[Any]:
        value = row.get(self._column(row, kind) or "") or []
        return value if isinstance(value, list) else [value]

    def _messages(self, row: Row) -> list[Row]:
        if (name := self._column(row, "messages")) is None:
            if "messages" in self.named_columns or not any(self._files(row, k) for k in _KINDS):
                raise ValueError(f"it has no conversation; its columns are {', '.join(row)}")
            return [{"role": "user", "content": []}]
        turns = _turns(row[name], "user")
        if name == "prompt" and "completion" in row:
            turns += _turns(row["completion"], "assistant")
        marked = {kind for kind in _KINDS if self._column(row, kind)}
        if not (messages := [_message(turn, marked) for turn in turns]):
            raise ValueError("its conversation is empty")
        if row.get("system") and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": _parts(row["system"], set())})
        return messages

    def _media(self, sample: Sample) -> Media:
        members: dict[str, bytes] = {}
        if isinstance(packed := sample.content, Members):
            for start in ("", f"{packed.key}.", f"{packed.key.rpartition('/')[2]}."):
                members |= {start + ending: content for ending, content in packed.files.items()}
        beside = (self.base / sample.file).parent
        roots = (self.base / self.media_root,) if self.media_root else (beside, self.base)
        return Media(roots, self.fetches_urls, members)

    def conversation(self, sample: Sample) -> Conversation:
        row, media = _row_of(sample.content), self._media(sample)
        messages = self._messages(row)
        parts = [part for message in messages for part in message["content"]]
        if not all(isinstance(part, dict) and "type" in part for part in parts):
            raise ValueError("a part of a message has no type")
        for kind in _KINDS:
            _fill(messages, kind, self._files(row, kind))
        for message in messages:
            for part in message["content"]:
                part |= {key: media.located(part[key]) for key in FILE_KEYS if key in part}
        tools = _parsed(tools) if isinstance(tools := row.get("tools") or [], str) else tools
        return Conversation(messages, {"tools": tools} if tools else {})

    def recognise(self, shard: Shard) -> str | None:
        """Refuses a file whose first rows fit no layout. It may return a remark."""
        columns: Row = {}
        if not next(shard.samples(), None):
            return f"{shard.paths[0]} holds no rows"
        for sample in islice(shard.samples(), _ROWS_TO_RECOGNISE):
            try:
                columns |= _row_of(sample.content)
            except (OSError, ValueError):  # the row's own error says why
                continue
            if self._column(columns, "messages") and columns.keys() >= {
                *self.named_columns.values()
            }:
                return None
        if not columns:
            return None
        media = [name for kind in _KINDS if (name := self._column(columns, kind))]
        is_media_alone = media and "messages" not in self.named_columns
        if not is_media_alone and not self._column(columns, "messages"):
            raise ValueError(
                f"the layout of {sample.file} is unknown: its columns are {', '.join(columns)}. "
                "Name them with --messages-column, --images-column or --videos-column."
            )
        if missing := [name for name in self.named_columns.values() if name not in columns]:
            return f"{sample.file} has no {missing[0]} in its first rows, only {', '.join(columns)}"
        others = ", ".join(name for name in columns if name not in media)
        return others and f"{sample.file} has no conversations, so these are left out: {others}"


def layout_from(args: argparse.Namespace) -> Layout:
    named = {"messages": args.messages_column, "image": args.images_column}
    named["video"] = args.videos_column
    if args.media_root and not args.media_root.is_dir():
        raise FileNotFoundError(f"--media-root {args.media_root} is not a folder")
    columns = {what: name for what, name in named.items() if name}
    return Layout(Path.cwd(), columns, args.media_root, args.fetch_urls)
