"""Converts a dataset's row, in any usual layout, to a conversation for `apply_chat_template`."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from ..processors.inputs.messages import tidy_content
from ..sources.search import is_video_name, media_suffixes
from .media import MediaLocator
from .readers import JsonLine, ReadFailure, TarSample
from .shards import Sample, Shard

JsonObject = dict[str, Any]
USUAL_COLUMNS = {
    "messages": ("messages", "conversations", "conversation", "prompt"),
    "image": ("images", "image", "file_name"),
    "video": ("videos", "video"),
}
_KINDS = ("image", "video")
FILE_KEYS = ("image", "video", "audio", "url", "path", "base64")
_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_ROLES |= {role: role for role in ("system", "user", "assistant", "tool")}
_PLACEHOLDER = re.compile("<(image|video)>")
_ROWS_TO_CHECK = 100


def _parsed(text: str | bytes) -> Any:
    try:
        if isinstance(text, str):
            text.encode()  # fails if the reader met bytes that it could not decode
        return json.loads(text)
    except UnicodeError:
        raise ValueError("it is not UTF-8; save the file in that encoding") from None
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error.msg}, at character {error.pos}") from None


def _row_of_tar_sample(members: TarSample) -> JsonObject:
    """The sample's media files, in order, and the columns of its JSON file, which override them."""
    row = _parsed(members.files["json"]) if "json" in members.files else {}
    media: dict[str, list[bytes]] = {}
    for ending, content in members.files.items():
        name = f".{ending.rpartition('.')[2].lower()}"
        if name in media_suffixes():
            media.setdefault("video" if is_video_name(f"a{name}") else "image", []).append(content)
    return {**media, **(row if isinstance(row, dict) else {"messages": row})}


def _row_of(content: object) -> JsonObject:
    if isinstance(content, ReadFailure):
        raise OSError(content.cause)
    if isinstance(content, (JsonLine, TarSample)):
        content = (
            _parsed(content.text) if isinstance(content, JsonLine) else _row_of_tar_sample(content)
        )
    if not isinstance(content, dict):
        raise ValueError(f"it is a {type(content).__name__}, and not a row with named columns")
    return {name: value for name, value in content.items() if value is not None}


def _turns(value: Any, role: str) -> list[JsonObject]:
    """A column's value as a list of turns. Plain text becomes one turn of the given `role`."""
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


def _parts(content: Any, placeholder_kinds: set[str]) -> list[Any]:
    """A message's content as a list of parts. `<image>` and `<video>` become empty slots."""
    if not isinstance(content, str):
        parts = content if isinstance(content, list) else [content]
        return [
            {"type": "text", "text": p} if isinstance(p, str) else tidy_content(p) for p in parts
        ]
    parts, done = [], 0
    for placeholder in _PLACEHOLDER.finditer(content):
        if placeholder[1] in placeholder_kinds:
            parts += [
                {"type": "text", "text": content[done : placeholder.start()]},
                {"type": placeholder[1]},
            ]
            done = placeholder.end()
    parts.append({"type": "text", "text": content[done:]})
    return [part for part in parts if part.get("text") != ""] or parts


def _message(turn: JsonObject, placeholder_kinds: set[str]) -> JsonObject:
    if "from" in turn:
        # A template would leave out a turn whose role it does not know.
        if (role := _ROLES.get(str(turn["from"]).strip().lower())) is None:
            raise ValueError(f"a turn is from {turn['from']!r}, and not from {', '.join(_ROLES)}")
        if "value" not in turn:
            raise ValueError("a turn has no value")
        return {"role": role, "content": _parts(turn["value"], set(_KINDS))}
    if "role" not in turn:
        raise ValueError(f"a message has the keys {', '.join(turn)}, and no role")
    return {**turn, "content": _parts(turn.get("content", ""), placeholder_kinds)}


def _insert_files(messages: list[JsonObject], kind: str, files: list[Any]) -> None:
    """Put each file into an empty slot or, if there are none, at the start of the user's turn."""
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
class DatasetLayout:
    """Which columns hold a row's messages and media, and where the media files are."""

    base: Path  # the folder at which the user's relative paths start
    named_columns: dict[str, str] = field(default_factory=dict)  # in place of the usual ones
    media_root: Path | None = None
    fetch_urls: bool = False

    def _column(self, row: JsonObject, what: str) -> str | None:
        names = [self.named_columns[what]] if what in self.named_columns else USUAL_COLUMNS[what]
        return next((name for name in names if name in row), None)

    def _files(self, row: JsonObject, kind: str) -> list[Any]:
        value = row.get(self._column(row, kind) or "") or []
        return value if isinstance(value, list) else [value]

    def _messages(self, row: JsonObject) -> list[JsonObject]:
        if (name := self._column(row, "messages")) is None:
            if "messages" in self.named_columns or not any(self._files(row, k) for k in _KINDS):
                raise ValueError(f"it has no conversation; its columns are {', '.join(row)}")
            return [{"role": "user", "content": []}]
        turns = _turns(row[name], "user")
        if name == "prompt" and "completion" in row:
            turns += _turns(row["completion"], "assistant")
        placeholder_kinds = {kind for kind in _KINDS if self._column(row, kind)}
        if not (messages := [_message(turn, placeholder_kinds) for turn in turns]):
            raise ValueError("its conversation is empty")
        if row.get("system") and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": _parts(row["system"], set())})
        return messages

    def _media(self, sample: Sample) -> MediaLocator:
        members: dict[str, bytes] = {}
        if isinstance(packed := sample.content, TarSample):
            for start in ("", f"{packed.key}.", f"{packed.key.rpartition('/')[2]}."):
                members |= {start + ending: content for ending, content in packed.files.items()}
        beside = (self.base / sample.file).parent
        roots = (self.base / self.media_root,) if self.media_root else (beside, self.base)
        return MediaLocator(roots, self.fetch_urls, members)

    def conversation(self, sample: Sample) -> tuple[list[JsonObject], JsonObject]:
        """The sample's messages, and the keyword arguments that it has for the chat template."""
        row, media = _row_of(sample.content), self._media(sample)
        messages = self._messages(row)
        parts = [part for message in messages for part in message["content"]]
        if not all(isinstance(part, dict) and "type" in part for part in parts):
            raise ValueError("a part of a message has no type")
        for kind in _KINDS:
            _insert_files(messages, kind, self._files(row, kind))
        for message in messages:
            for part in message["content"]:
                part |= {key: media.locate(part[key]) for key in FILE_KEYS if key in part}
        tools = _parsed(tools) if isinstance(tools := row.get("tools") or [], str) else tools
        return messages, {"tools": tools} if tools else {}

    def check(self, shard: Shard) -> str | None:
        """Raise an error if the file's first rows fit no layout. Otherwise return any warning."""
        columns: JsonObject = {}
        if not next(shard.samples(), None):
            return f"{shard.paths[0]} holds no rows"
        for sample in islice(shard.samples(), _ROWS_TO_CHECK):
            try:
                columns |= _row_of(sample.content)
            except (OSError, ValueError):  # it is reported later, as that row's error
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
