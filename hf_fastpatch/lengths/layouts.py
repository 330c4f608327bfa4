"""Reads a dataset's row, in any usual layout, as conversations for `apply_chat_template`."""

import hashlib
import inspect
import json
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ..sources.search import is_video_name, media_suffixes
from .media import MediaLocator, is_media_name
from .readers import JsonLine, ReadFailure, TarSample
from .shards import Sample, Shard
from .turns import (
    FILE_KEYS,
    KINDS,
    JsonObject,
    files_of,
    is_turn,
    messages_of,
    parts_in,
    place_files,
)


class RowLayout(NamedTuple):
    """A row fits if it has a column of `starts` and one of `answers`, where those are given."""

    name: str
    starts: tuple[str, ...]  # the first of these holds the conversation, or its start
    answers: tuple[str, ...] = ()  # the first of these ends it
    is_pair: bool = False  # each of `answers` ends a conversation of its own
    is_start_whole: bool = False  # the start is one side already, and `answers` replace its answer


_CHATS = ("messages", "conversations", "conversation")
_QUESTIONS = ("prompt", "instruction", "query", "question", "problem")
_SIDES = ("chosen", "rejected", "chosen_messages", "rejected_messages")
_RESPONSES = ("completion", "response", "output", "solution", "answer")
# The first layout that fits is used.
LAYOUTS = (
    RowLayout("preference pairs", _CHATS + _QUESTIONS, _SIDES[:2], is_pair=True),
    RowLayout("preference pairs", _CHATS, ("rejected_response", "rejected_messages"), True, True),
    RowLayout("preference pairs", (), _SIDES, is_pair=True),
    RowLayout("conversations", _CHATS),
    RowLayout("Alpaca", ("instruction",), ("output",)),
    RowLayout("prompt and response", _QUESTIONS, _RESPONSES),
    RowLayout("user and assistant pairs", ("texts",)),
    RowLayout("user and assistant pairs", ("user",), ("assistant",)),
    RowLayout("prompts alone", ("prompt",)),
)
_MEDIA_ALONE = RowLayout("media alone", ())
_MEDIA_COLUMNS = {"image": ("images", "image", "file_name"), "video": ("videos", "video")}
_UNREAD_MEDIA = ("audios", "audio", "rejected_images", "rejected_videos")
_IDENTIFIERS = {"id", "uid", "key", "image_id", "video_id", "file_name", "url", "sha256"}
_ADVICE = (
    "Name them with --messages-column, --images-column or --videos-column, or pass "
    "--convert MODULE:FUNCTION, a function from a row to a conversation."
)
_TURNS_AS_JSON = re.compile(r'\s*\[\s*\{\s*(?=").*?"(role|from|user|human)"\s*:', re.DOTALL)
_ROWS_TO_CHECK = 100


class ColumnUsage(NamedTuple):
    """How a row was read."""

    layout: str
    unused_columns: tuple[str, ...]


class Reading(NamedTuple):
    """All that a row holds for the chat template."""

    conversations: list[list[JsonObject]]  # one, or each side of a preference pair
    kwargs: JsonObject
    usage: ColumnUsage


def describe_usage(usages: Iterable[ColumnUsage]) -> list[str]:
    """The summary's line for each layout that was met."""
    unused: dict[str, set[str]] = {}
    for layout, columns in sorted(usages):
        unused.setdefault(layout, set()).update(columns)
    return [
        f"Layout: {layout}" + (f"; columns not used: {', '.join(sorted(names))}" if names else "")
        for layout, names in unused.items()
    ]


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
    """The sample's files as columns, and the columns of its JSON file, which win unless empty."""
    row = _parsed(members.files["json"]) if "json" in members.files else {}
    files: JsonObject = {}
    for ending, content in members.files.items():
        name = f".{ending.rpartition('.')[2].lower()}"
        if name in media_suffixes():
            files.setdefault("video" if is_video_name(f"a{name}") else "image", []).append(content)
        elif ending != "json":
            files[ending] = content
    row = row if isinstance(row, dict) else {"messages": row}
    return row | {name: content for name, content in files.items() if not row.get(name)}


def _row_of(content: object) -> JsonObject:
    if isinstance(content, ReadFailure):
        raise OSError(content.cause)
    if isinstance(content, (JsonLine, TarSample)):
        content = (
            _parsed(content.text) if isinstance(content, JsonLine) else _row_of_tar_sample(content)
        )
    if not isinstance(content, dict):
        raise ValueError(f"it is a {type(content).__name__}, and not a row with named columns")
    return content


def _messages(value: Any, role: str) -> list[JsonObject]:
    """A column's value as new messages. Plain text becomes one turn of the given `role`."""
    # An answer may be JSON too, such as a list of boxes, so the keys tell whether these are turns.
    if isinstance(value, str) and _TURNS_AS_JSON.match(value):
        value = _parsed(value)
    if isinstance(value, (str, int, float)):
        value = [{"role": role, "content": str(value)}]
    elif is_turn(value) and isinstance(value.get("role"), str):
        value = [value]
    elif isinstance(value, Mapping):  # `datasets` used to store a list of dicts as a dict of lists
        columns = [item if isinstance(item, list) else [item] for item in value.values()]
        value = [dict(zip(value, items, strict=True)) for items in zip(*columns, strict=True)]
    if not isinstance(value, list) or not all(isinstance(turn, Mapping) for turn in value):
        raise ValueError("its conversation is not a list of messages; --convert can make one")
    return [message for turn in value for message in messages_of(turn)]


def _start(row: JsonObject, column: str | None) -> list[JsonObject]:
    """The turns of `column`. A question gains Alpaca's `history` before it and `input` after it."""
    if column is None:
        return []
    messages, history = _messages(row[column], "user"), row.get("history") or []
    if column not in _QUESTIONS:
        return messages
    if row.get("input") and messages:
        messages[-1]["content"].append({"type": "text", "text": f"\n{row['input']}"})
    history = _parsed(history) if isinstance(history, str) else history
    turns = [{"user": h[0], "assistant": h[1]} if _is_two_texts(h) else h for h in history]
    return _messages(turns, "user") + messages


def _is_two_texts(value: object) -> bool:
    return isinstance(value, list) and list(map(type, value)) == [str, str]


def _text_of(message: JsonObject) -> str:
    return "".join(part.get("text", "") for part in message["content"])


def _first_question(messages: list[JsonObject]) -> str | None:
    return next((_text_of(message) for message in messages if message["role"] == "user"), None)


def _texts_and_files(messages: list[JsonObject]) -> list[object]:
    files = [part[key] for part in parts_in(messages) for key in FILE_KEYS if key in part]
    return [*map(_text_of, messages), *files]


def _joined(start: list[JsonObject], end: list[JsonObject], layout: RowLayout) -> list[JsonObject]:
    prompt = start[:-1] if start and start[-1]["role"] == "assistant" else start
    question = _first_question(end)
    if layout.is_start_whole:
        return prompt + end if question is None else end
    if question is None or question != _first_question(start):
        return start + end
    repeated = _texts_and_files(end)  # it is a whole conversation
    if any(each and each not in repeated for each in _texts_and_files(prompt)):
        raise ValueError(
            "its answer repeats the prompt's question, but not all its turns and files"
        )
    return end


def _holds(value: object, is_wanted: Callable[[object], bool]) -> bool:
    if isinstance(value, (dict, list)):
        items = value.values() if isinstance(value, dict) else value
        return any(_holds(item, is_wanted) for item in items)
    return is_wanted(value)


def _is_text(value: object) -> bool:
    return isinstance(value, (str, bytes)) and bool(value)


def _is_file(value: object) -> bool:
    return isinstance(value, bytes) or is_media_name(value)


@cache
def _user_function(name: str, folder: Path) -> Callable[[JsonObject], Any]:
    """Import MODULE:FUNCTION. Each worker does so itself, since not every function pickles."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        function = pkgutil.resolve_name(name)
    except Exception as error:  # the user's module may raise anything
        raise ImportError(f"--convert {name} cannot be imported: {error}") from error
    if ":" not in name or not callable(function):
        raise ImportError(f"--convert {name} does not name a function, as MODULE:FUNCTION does")
    return function


@dataclass(frozen=True)
class DatasetLayout:
    """Which columns hold a row's messages and media, and where the media files are."""

    base: Path  # the folder at which the user's relative paths start
    named_columns: dict[str, str] = field(default_factory=dict)  # in place of the usual ones
    media_root: Path | None = None
    fetch_urls: bool = False
    convert: str | None = None  # the user's function, as MODULE:FUNCTION
    allows_leftovers: bool = False  # whether text or files may remain in columns that are not read

    def converter_digest(self) -> str | None:
        """It changes with the source of the user's module, so that old counts are not reused."""
        if not self.convert:
            return None
        _user_function(self.convert, self.base)
        source = ""
        with suppress(OSError, TypeError):  # a compiled module has no source
            source = inspect.getsource(sys.modules[self.convert.partition(":")[0]])
        return f"{self.convert} {hashlib.sha256(source.encode()).hexdigest()}"

    def _media_columns(self, row: JsonObject, kind: str) -> list[str]:
        names = [self.named_columns[kind]] if kind in self.named_columns else _MEDIA_COLUMNS[kind]
        found = [name for name in names if row.get(name)]
        # Beside another column of images, `file_name` is only a label.
        return found[:1] + [name for name in found[1:] if name != "file_name"]

    def _row(self, sample: Sample) -> JsonObject:
        row = _row_of(sample.content)
        if self.convert:
            media = {name: row[name] for kind in KINDS for name in self._media_columns(row, kind)}
            row = _user_function(self.convert, self.base)(row)
            if isinstance(row, list):
                row = media | {self.named_columns.get("messages", "messages"): row}
            elif not isinstance(row, dict):
                raise ValueError(f"{self.convert} returned {type(row).__name__}, and not messages")
        return {name: value for name, value in row.items() if value is not None}

    def _recognise(self, row: JsonObject) -> tuple[RowLayout, str | None, list[str]]:
        """The row's layout, the column that starts its conversation, and those that end it."""
        named = self.named_columns.get("messages")
        for layout in LAYOUTS:
            if named:
                fits = (
                    named in row and (named if named in _QUESTIONS else "messages") in layout.starts
                )
                start = named if fits else None
            else:
                start = next((name for name in layout.starts if name in row), None)
            answers = [name for name in layout.answers if name in row]
            if (start or not (layout.starts or named)) and (answers or not layout.answers):
                return layout, start, answers if layout.is_pair else answers[:1]
        if named in row:
            return LAYOUTS[-1], named, []
        if named or not any(self._media_columns(row, kind) for kind in KINDS):
            raise ValueError(f"it has no conversation; its columns are {', '.join(row)}. {_ADVICE}")
        return _MEDIA_ALONE, None, []

    def _usage(
        self, row: JsonObject, layout: RowLayout, start: str | None, ends: list[str]
    ) -> ColumnUsage:
        """Name the columns that are not read. Raise an error if they hold part of the sample."""
        media = [name for kind in KINDS for name in self._media_columns(row, kind)]
        used = {start, *ends, *media, "system", "tools"}
        used |= {"input", "history"} if start in _QUESTIONS else set()
        unused = tuple(
            name for name, value in row.items() if name not in used and value not in ("", [])
        )
        if layout is _MEDIA_ALONE and not self.allows_leftovers:
            texts = [n for n in unused if n not in _IDENTIFIERS and _holds(row[n], _is_text)]
            if texts:
                raise ValueError(
                    f"it has text in the unknown columns {', '.join(texts)}. {_ADVICE}"
                )
        return ColumnUsage(f"converted by {self.convert}" if self.convert else layout.name, unused)

    def _media(self, sample: Sample) -> MediaLocator:
        members: dict[str, bytes] = {}
        if isinstance(packed := sample.content, TarSample):
            for start in ("", f"{packed.key}.", f"{packed.key.rpartition('/')[2]}."):
                members |= {start + ending: content for ending, content in packed.files.items()}
        beside = (self.base / sample.file).parent
        roots = (self.base / self.media_root,) if self.media_root else (beside, self.base)
        return MediaLocator(roots, self.fetch_urls, members)

    def _refuse_leftovers(
        self, row: JsonObject, usage: ColumnUsage, parts: list[JsonObject], unplaced: list[Any]
    ) -> None:
        placed = [part[key] for part in parts for key in FILE_KEYS if key in part]
        if missing := sum(file not in placed for file in unplaced):
            raise ValueError(f"{missing} file(s) of its media columns have no place in its turns")
        # In a row that has its media, another file's name is usually a note of where they are from.
        is_suspect = not placed and not self.named_columns.keys() & KINDS
        for name in usage.unused_columns:
            is_file = is_suspect and name not in _IDENTIFIERS and _holds(row[name], _is_file)
            if is_file or name in _UNREAD_MEDIA:
                raise ValueError(f"the files in its column {name} are not read. {_ADVICE}")

    def read(self, sample: Sample) -> Reading:
        """Account for all of the sample's turns and files, or raise an error."""
        row, media = self._row(sample), self._media(sample)
        layout, start, ends = self._recognise(row)
        usage = self._usage(row, layout, start, ends)
        sides = [_joined(_start(row, start), _messages(row[e], "assistant"), layout) for e in ends]
        if layout.is_start_whole or not ends:
            sides.append(_start(row, start) if start else [{"role": "user", "content": []}])
        files, further = dict[str, list[JsonObject]](), list[JsonObject]()
        for kind in KINDS:
            columns = [files_of(row[name], kind) for name in self._media_columns(row, kind)]
            files[kind] = columns[0] if columns else []
            further += (file for column in columns[1:] for file in column)
        for messages in sides:
            if not messages:
                raise ValueError("its conversation is empty")
            if row.get("system"):
                system = messages_of({"role": "system", "content": row["system"]})
                if messages[0]["role"] != "system":
                    messages[:0] = system
                elif messages[0]["content"] != system[0]["content"]:
                    usage = usage._replace(unused_columns=(*usage.unused_columns, "system"))
            unplaced = place_files(messages, files) + further
            for part in (parts := parts_in(messages)):
                part |= {key: media.locate(part[key]) for key in FILE_KEYS if key in part}
            if not self.allows_leftovers and not self.convert:
                located = [media.locate(file[file["type"]]) for file in unplaced]
                self._refuse_leftovers(row, usage, parts, located)
        tools = _parsed(tools) if isinstance(tools := row.get("tools") or [], str) else tools
        return Reading(sides, {"tools": tools} if tools else {}, usage)

    def check(self, shard: Shard) -> str | None:
        """Raise an error if the file's first rows fit no layout. Otherwise return any warning."""
        if not next(shard.samples(), None):
            return f"{shard.paths[0]} holds no rows"
        if self.convert:  # only the workers run the user's function
            _user_function(self.convert, self.base)
            return None
        columns: JsonObject = {}
        is_known = False
        for sample in islice(shard.samples(), _ROWS_TO_CHECK):
            with suppress(OSError, ValueError):  # it is reported later, as that row's error
                columns |= (row := self._row(sample))
                self._usage(row, *self._recognise(row))
                is_known = True
            if is_known and columns.keys() >= {*self.named_columns.values()}:
                return None
        if not columns:
            return None
        if not is_known:
            raise ValueError(
                f"the layout of {sample.file} is unknown: its columns are {', '.join(columns)}. "
                + _ADVICE
            )
        missing = next(name for name in self.named_columns.values() if name not in columns)
        return f"{sample.file} has no {missing} in its first rows, only {', '.join(columns)}"
