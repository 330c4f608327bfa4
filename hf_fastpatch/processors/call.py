"""A call in progress, and how our steps find it."""

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import torch

from ..common.probes import first_use
from ..common.wrapping import Function, run_with
from .options import Options
from .overrides import ClassState, Unsupported, state_of

if TYPE_CHECKING:
    from transformers import BatchFeature

    from .fused.job import Job
    from .fused.settings import Settings


class SubProcessor(Protocol):
    """One of transformers' image or video processors, whose members differ between versions."""

    def __getattr__(self, name: str) -> Any: ...


Keywords: TypeAlias = dict[str, Any]
NOT_FUSED = "this class is not a fused one"


class Medium(NamedTuple):
    """What differs between images and videos."""

    gather: Callable[["Call", Any], list[Any]]
    attempt: Callable[["Call"], "BatchFeature"]
    # The inputs and keywords in a form that upstream's own code reads rightly.
    for_upstream: Callable[["Call", list[Any], ExitStack], tuple[list[Any], Keywords]]
    check: Callable[["Call", "InputKind"], bool]  # the conformance check


class InputKind(NamedTuple):
    """What about the input can change the way through upstream's code."""

    floats: bool = False
    # Whether the channels are innermost in memory. None where upstream's strides do not follow it.
    interleaved: bool | None = None


class Outcome(NamedTuple):
    """How a call was made."""

    engine: str
    reason: str | None
    inputs: Any
    call: "Call | None" = None


@dataclass(slots=True)
class Call:
    processor: SubProcessor
    state: ClassState
    medium: Medium
    options: Options
    kwargs: Keywords  # as they were given, less the options
    upstream: Function  # the `preprocess` that ours stands before
    args: tuple[None, ...] = ()  # for maps or annotations, of which there are none
    is_probe: bool = False  # of the conformance check
    plans_only: bool = False
    settings: "Settings | None" = None
    job: "Job | None" = None
    declined: Unsupported | None = None
    inputs: list[Any] = field(default_factory=list)
    _resolving: bool = False

    def by_upstream(self, inputs: Any, kwargs: Keywords) -> "BatchFeature":
        return self.upstream(self.processor, inputs, *self.args, **kwargs)

    def resolve(self) -> "BatchFeature":
        """Upstream's validation imports a module at every call, so a fork waits for it."""
        if first_use._is_owned():  # type: ignore[attr-defined]
            return self.by_upstream(self.inputs, self.kwargs)
        try:
            self._resolving = True
            first_use.acquire()
            return self.by_upstream(self.inputs, self.kwargs)
        finally:
            # A signal's handler runs only around calls, so none may come before this one.
            try:  # noqa: SIM105
                first_use.release()
            except RuntimeError:  # `resolved` has released it
                pass

    def resolved(self) -> None:
        """For the first of our steps that upstream reaches."""
        if self._resolving:
            self._resolving = False
            first_use.release()

    def setting(self, name: str) -> Any:
        return self.kwargs.get(name, getattr(self.processor, name, None))

    def finish(self, job: "Job") -> "BatchFeature":
        """For the step that has made the job."""
        kind, checked = job.input_kind, job.settings.checked
        if not self.is_probe:
            if kind not in checked:
                checked[kind] = self.medium.check(self, kind)
            job.interleaves = checked[kind] and self.options.out is None
        self.job = job
        return job.without_values() if self.plans_only else job.result(self.options.out)


ASIDE = "aside"
# A fused call, a processor that is not fused, or `ASIDE`.
current: ContextVar[Call | SubProcessor | str | None] = ContextVar("call", default=None)
rehearsed_calls: ContextVar[list[Outcome] | None] = ContextVar("rehearsed", default=None)


def rehearse(run: Callable[[], Any]) -> tuple[Any, list[Outcome]]:
    """In `run`, a fused call makes all but its pixel values. Calls are listed, and not counted."""
    outcomes: list[Outcome] = []
    return run_with(rehearsed_calls, outcomes, run), outcomes


def is_aside() -> bool:
    return not torch.compiler.is_compiling() and current.get() is ASIDE


def call_on(processor: SubProcessor) -> Call | None:
    """The call in progress. A private step that is called from anywhere else stays upstream's."""
    call = None if torch.compiler.is_compiling() else current.get()
    return call if isinstance(call, Call) and call.processor is processor else None


def is_attached(part: object) -> bool:
    state = state_of(type(part))
    return state is not None and state.attached
