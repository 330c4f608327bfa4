"""Finds what a chat template leaves out of a conversation, so that no count is silently short."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .keywords import with_call_keywords
from .turns import JsonObject

_SHAPES_KEPT = 4096


def _with_labels(messages: list[JsonObject]) -> tuple[list[JsonObject], dict[str, str]]:
    """A copy in which each text is a unique label, and what each label stands for."""
    copy, labels = [], dict[str, str]()
    for number, message in enumerate(messages, 1):
        copy.append({**message, "content": list(map(dict, message["content"]))})
        for part in copy[-1]["content"]:
            if part["type"] == "text" and part["text"]:
                part["text"] = f"label{len(labels)}end"
                labels[part["text"]] = f"the text of turn {number} ({message['role']})"
    return copy, labels


def _each_without_one(messages: list[JsonObject]) -> Iterator[tuple[str, list[JsonObject]]]:
    """Copies that lack one thing that is not text, with that thing's name.

    Only the first and the last of each role and type are tried, which keeps long rows quick.
    """
    places: dict[tuple[str, str], list[tuple[int, int | None]]] = {}
    for turn, message in enumerate(messages):
        for index, part in enumerate(message["content"]):
            if part["type"] != "text":
                places.setdefault((message["role"], part["type"]), []).append((turn, index))
        if message.get("tool_calls"):
            places.setdefault((message["role"], "tool_calls"), []).append((turn, None))
    for (role, what), found in places.items():
        for turn, left_out in dict.fromkeys((found[0], found[-1])):
            message = dict(messages[turn])
            message["content"] = [p for i, p in enumerate(message["content"]) if i != left_out]
            if left_out is None:
                del message["tool_calls"]
            name = f"the {what} of turn {turn + 1} ({role})"
            yield name, [*messages[:turn], message, *messages[turn + 1 :]]


@dataclass
class TemplateCheck:
    """Renders each shape of conversation once, and remembers what was missing from the prompt."""

    processor: Any
    _dropped: dict[object, tuple[str, ...]] = field(default_factory=dict)

    def _render(self, messages: list[JsonObject], kwargs: JsonObject) -> str:
        kwargs = with_call_keywords(kwargs) | {"tokenize": False}
        return self.processor.apply_chat_template(messages, **kwargs)

    def _find_dropped(self, messages: list[JsonObject], kwargs: JsonObject) -> Iterator[str]:
        messages, labels = _with_labels(messages)
        whole = self._render(messages, kwargs)
        yield from (name for label, name in labels.items() if label not in whole)
        trials = [(name, fewer, kwargs) for name, fewer in _each_without_one(messages)]
        if kwargs.get("tools"):
            trials.append(("the tools", messages, kwargs | {"tools": None}))
        for name, fewer, options in trials:
            try:
                is_dropped = self._render(fewer, options) == whole
            except Exception:  # a template that fails without it does read it
                is_dropped = False
            if is_dropped:
                yield name

    def require_all(self, messages: list[JsonObject], kwargs: JsonObject) -> None:
        """Raise an error that names each turn, part or tool that would produce no tokens."""
        turns = (
            (
                message["role"],
                bool(message.get("tool_calls")),
                *((part["type"], bool(part.get("text"))) for part in message["content"]),
            )
            for message in messages
        )
        if (shape := (bool(kwargs.get("tools")), *turns)) not in self._dropped:
            if len(self._dropped) >= _SHAPES_KEPT:
                self._dropped.clear()
            self._dropped[shape] = tuple(self._find_dropped(messages, kwargs))
        if dropped := self._dropped[shape]:
            raise ValueError(f"the model's chat template leaves out {', '.join(dropped)}")
