"""One call of an image or video processor, and the errors that can end its fused pass."""

from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from ..common.wrapping import Function
from .class_state import ClassState
from .options import Options

Keywords: TypeAlias = dict[str, Any]


class SubProcessor(Protocol):
    """One of transformers' image or video processors, whose members differ between versions."""

    def __getattr__(self, name: str) -> Any: ...


class Unsupported(Exception):
    """The fused pass cannot serve this call, so upstream's code runs.

    The user is warned if `should_warn` is set. If upstream then raises an error too, `refusal`
    replaces its message.
    """

    def __init__(self, reason: str, should_warn: bool = False, refusal: str | None = None) -> None:
        self.reason, self.should_warn, self.refusal = reason, should_warn, refusal


class InvalidInput(ValueError, RuntimeError, ZeroDivisionError):
    """It has each of the types that upstream raises for an input that it cannot process."""


class InvalidSetting(ValueError):
    """No image could be processed with this setting."""


@dataclass(slots=True)
class Call:
    original: Function  # upstream's `preprocess`
    processor: SubProcessor
    state: ClassState
    args: tuple[object, ...]  # those after the images, such as annotations
    kwargs: Keywords  # as they were given, less our options
    options: Options = field(default_factory=Options)
    plans_only: bool = False  # no pixel values are wanted
    inputs: list[Any] = field(default_factory=list)  # the images or videos, once they are opened

    def setting(self, name: str) -> Any:
        return self.kwargs.get(name, getattr(self.processor, name, None))
