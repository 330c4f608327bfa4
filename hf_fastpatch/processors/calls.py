"""The course of a call, which images and videos share.

Our `preprocess` takes the options and gathers the inputs. Upstream's then resolves and checks the
settings, and hands them to a private step, where ours makes a job of them. If that is declined,
upstream's `preprocess` runs again, with our steps standing aside.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import torch

from ..attaching import Step
from ..engines.engine import forced
from ..report.counting import note
from ..report.once import first_use, has_said, say_once
from ..report.switches import OFF, is_off
from . import compat
from .guards.overrides import BadSetting, ClassState, Declined, Doubted, Refused, state_of
from .options import Options, applied, divided, leaves, refuse_overlap, take_options

if TYPE_CHECKING:
    from transformers import BatchFeature

    from .fusing.job import Job


class Part(Protocol):
    """One of transformers' image or video processors, whose members differ between versions."""

    def __getattr__(self, name: str) -> Any: ...


Keywords: TypeAlias = dict[str, Any]
Preprocess: TypeAlias = Callable[..., "BatchFeature"]  # upstream's, bound to the processor
UNSUPPORTED = "hf_fastpatch does not support this class"


class Medium(NamedTuple):
    """What differs between images and videos."""

    gather: Callable[["Call", Any], list[Any]]
    attempt: Callable[["Call", Preprocess], "BatchFeature"]
    # The inputs and keywords in a form that upstream's own code reads rightly.
    for_upstream: Callable[["Call", list[Any], ExitStack], tuple[list[Any], Keywords]]
    check: Callable[["Call", bool], None]  # the conformance check; True is for floats


class _Planned(Exception):
    """Ends a call that was only to make its job."""


@dataclass(slots=True)
class Call:
    processor: Part
    state: ClassState
    medium: Medium
    options: Options
    kwargs: Keywords  # as they were given, less the options
    is_probe: bool = False  # of the conformance check
    plans_only: bool = False
    job: "Job | None" = None
    declined: Declined | None = None
    inputs: list[Any] = field(default_factory=list)
    _resolving: bool = False

    def resolve(self, preprocess: Preprocess) -> "BatchFeature":
        """Upstream's validation imports a module at every call, so a fork waits for it."""
        first_use.acquire()
        self._resolving = True
        try:
            return preprocess(self.inputs, **self.kwargs)
        finally:
            self.resolved()

    def resolved(self) -> None:
        """For the first of our steps that upstream reaches."""
        if self._resolving:
            self._resolving = False
            first_use.release()

    def setting(self, name: str) -> Any:
        return self.kwargs.get(name, getattr(self.processor, name, None))

    def finish(self, job: "Job") -> "BatchFeature":
        """For the step that has made the job."""
        floats, checked = job.plan.input_dtype != torch.uint8, job.settings.checked
        if not self.is_probe and floats not in checked:
            self.medium.check(self, floats)
            checked.add(floats)
        self.job = job
        if self.plans_only:
            raise _Planned
        return job.result(self.options.out)


ASIDE = "aside"
_current: ContextVar[Call | str | None] = ContextVar("call", default=None)


@contextmanager
def within(call: Call | str) -> Iterator[None]:
    """Within `ASIDE`, every processor is upstream's and nothing else."""
    token = _current.set(call)
    try:
        yield
    finally:
        _current.reset(token)


def is_aside() -> bool:
    return not torch.compiler.is_compiling() and _current.get() is ASIDE


def call_on(processor: Part) -> Call | None:
    """The call in progress. A private step that is called from anywhere else stays upstream's."""
    call = None if torch.compiler.is_compiling() else _current.get()
    return call if isinstance(call, Call) and call.processor is processor else None


def is_attached(part: object) -> bool:
    state = state_of(type(part))
    return state is not None and state.attached


def _fused(call: Call, preprocess: Preprocess, inputs: Any) -> "BatchFeature":
    forced()  # here, so that no check can take its error for a reason to fall back
    if not call.state.reads_in_its_own_way:
        call.inputs = call.medium.gather(call, inputs)
        if not call.inputs:
            return compat.no_result()
        if call.options.out is not None:
            refuse_overlap(call.options.out, leaves(call.inputs))
    if is_off():
        raise Declined(OFF)
    call.state.refuse_overrides(call.processor)
    if isinstance(resample := call.setting("resample"), int) and not 0 <= resample <= 5:
        raise BadSetting(f"resample={resample} is not a filter; use a PIL.Image.Resampling")
    try:
        result = call.medium.attempt(call, preprocess)
    except _Planned:
        return compat.no_result()
    except (BadSetting, Declined):
        raise
    except Exception:
        call.medium.check(call, False)  # the cause may be a later transformers, and not the input
        raise
    if call.job is None:
        raise Declined("this version of transformers does not call our step", surprising=True)
    return result


def _on_cpu(value: Any) -> Any:
    if isinstance(value, list):
        return [_on_cpu(item) for item in value]
    return value.cpu() if isinstance(value, torch.Tensor) else value


def _by_upstream(call: Call, preprocess: Preprocess, inputs: Any) -> "BatchFeature":
    kwargs, options, device = call.kwargs, call.options, None
    with ExitStack() as scope:
        if call.inputs:
            inputs, kwargs = call.medium.for_upstream(call, call.inputs, scope)
        else:
            inputs = divided(inputs, options)
        if options.cpu_exact and not compat.uses_pillow(call.state.upstream):
            first = next(iter(leaves(inputs)), None)
            device = call.setting("device") or getattr(first, "device", "cpu")
            inputs, kwargs = _on_cpu(inputs), {**kwargs, "device": "cpu"}
        try:
            result = preprocess(inputs, **kwargs)
        except (ArithmeticError, RuntimeError, ValueError) as error:
            if isinstance(call.declined, Doubted):
                raise Refused(call.declined.refusal) from error
            raise
    if (key := call.state.family.values_key) in result:
        result[key] = applied(options, result[key], device)
    return result


def make(call: Call, preprocess: Preprocess, inputs: Any) -> "BatchFeature":
    token = _current.set(call)
    try:
        try:
            return _fused(call, preprocess, inputs)
        except Declined as declined:
            call.job, call.declined = None, declined.with_traceback(None)
        result = _by_upstream(call, preprocess, inputs)
    finally:
        _current.reset(token)
    if call.declined.surprising and not has_said("attaching"):
        name, reason = type(call.processor).__name__, call.declined.reason
        message = f"transformers' own code runs for {name}, at its own speed: {reason}."
        say_once(message, topic=call.state.upstream)
    return result


def _traced(
    upstream: Step, part: Part, inputs: Any, args: tuple[Any, ...], kwargs: Keywords
) -> Any:
    """Upstream's call on the inputs as they are, which a compiler can trace."""
    options = take_options(part, kwargs)
    result = upstream(part, divided(inputs, options), *args, **kwargs)
    for key in ("pixel_values", "pixel_values_videos"):
        if key in result:
            result[key] = applied(options, result[key])
    return result


def enter(
    medium: Medium, upstream: Step, part: Part, inputs: Any, args: tuple[Any, ...], kwargs: Keywords
) -> "BatchFeature":
    """Our `preprocess`."""
    if torch.compiler.is_compiling():
        return _traced(upstream, part, inputs, args, kwargs)
    if is_aside() or call_on(part):  # the second, where we are attached in both ways
        return upstream(part, inputs, *args, **kwargs)
    start, route = perf_counter(), type(part).__name__
    if (state := state_of(type(part))) is None:
        with within(ASIDE):
            result = upstream(part, inputs, *args, **kwargs)
        note(route, "upstream", UNSUPPORTED, len(leaves(inputs)), perf_counter() - start)
        return result
    # Positional settings and `videos` belong to older versions.
    if any(arg is not None for arg in args) or kwargs.get("videos") is not None:
        with within(ASIDE):
            return _traced(upstream, part, inputs, args, kwargs)

    call = Call(part, state, medium, take_options(part, kwargs), kwargs)
    result = make(call, lambda inputs, **kwargs: upstream(part, inputs, *args, **kwargs), inputs)
    if job := call.job:
        note(route, job.choice.name, job.choice.reason, job.pictures, perf_counter() - start)
    elif call.declined:
        pictures = len(leaves(call.inputs or inputs))
        note(route, "upstream", call.declined.reason, pictures, perf_counter() - start)
    return result
