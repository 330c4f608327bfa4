"""The course of a call, which images and videos share.

Our `preprocess` takes the options and gathers the inputs. Upstream's then resolves and checks the
settings, and hands them to a private step, where ours makes a job of them. If that is declined,
upstream's `preprocess` runs again, over our fast versions of its shared steps.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch

from ..common.wrapping import ORIGINALS, Function, run_with
from ..engines.engine import forced
from ..report.counting import note
from ..report.messages import has_said, say_once
from ..report.switches import OFF, is_off
from . import compat
from .call import (
    ASIDE,
    NOT_FUSED,
    Call,
    InputKind,
    Keywords,
    Medium,
    Outcome,
    SubProcessor,
    current,
    rehearsed_calls,
)
from .inputs.images import naming_colour_modes
from .inputs.messages import listed
from .options import applied, divided, leaves, refuse_overlap, take_options
from .overrides import BadSetting, Doubted, InvalidInput, Unsupported, state_of
from .steps.scope import with_fast_steps

if TYPE_CHECKING:
    from transformers import BatchFeature


_MORE_THAN_PICTURES = "the call has maps, annotations or positional settings"


def _fused(call: Call, inputs: Any) -> "BatchFeature":
    forced()  # here, so that no check can take its error for a reason to fall back
    if not call.state.overrides_loading:
        call.inputs = call.medium.gather(call, inputs)
        if not call.inputs:
            return compat.no_result()
        if call.options.out is not None:
            refuse_overlap(call.options.out, leaves(call.inputs))
    if is_off():
        raise Unsupported(OFF)
    call.state.refuse_overrides(call.processor)
    if isinstance(resample := call.setting("resample"), int) and not 0 <= resample <= 5:
        raise BadSetting(f"resample={resample} is not a filter; use a PIL.Image.Resampling")
    try:
        result = call.medium.attempt(call)
    except (BadSetting, Unsupported):
        raise
    except Exception:
        call.medium.check(call, InputKind())  # the cause may be a later transformers
        raise
    if call.job is None:
        raise Unsupported("this version of transformers does not call our step", surprising=True)
    return result


def _on_cpu(value: Any) -> Any:
    if isinstance(value, list):
        return [_on_cpu(item) for item in value]
    return value.cpu() if isinstance(value, torch.Tensor) else value


def _over_steps(run: Callable[[], Any]) -> tuple[Any, str]:
    """The result of upstream's code, and the engine to name for it."""
    if is_off():
        return run(), "upstream"
    result, steps = with_fast_steps(run)
    return result, "steps" if steps else "upstream"


def _by_upstream(call: Call, inputs: Any) -> tuple["BatchFeature", str]:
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
            with naming_colour_modes(inputs, kwargs.get("do_convert_rgb"), call.processor):
                result, engine = _over_steps(lambda: call.by_upstream(inputs, kwargs))
        except (ArithmeticError, RuntimeError, ValueError) as error:
            if isinstance(call.declined, Doubted):
                raise InvalidInput(call.declined.refusal) from error
            raise
    if (key := call.state.family.values_key) in result:
        result[key] = applied(options, result[key], device)
    return result, engine


def _make(call: Call, inputs: Any) -> tuple["BatchFeature", Outcome | None]:
    try:
        result, job = _fused(call, inputs), call.job
        outcome = Outcome(job.choice.name, job.choice.reason, inputs, call) if job else None
        return result, outcome
    except Unsupported as declined:
        call.job, call.declined = None, declined.with_traceback(None)
        declined.__context__ = declined.__cause__ = None  # their tracebacks hold this call
    result, engine = _by_upstream(call, inputs)
    if call.declined.surprising and not has_said("attaching"):
        name, reason = type(call.processor).__name__, call.declined.reason
        message = f"transformers' own code runs for {name}, which is slower: {reason}."
        say_once(message, topic=call.state.upstream)
    return result, Outcome(engine, call.declined.reason, call.inputs or inputs, call)


def _traced(
    upstream: Function, part: SubProcessor, inputs: Any, args: tuple[Any, ...], kwargs: Keywords
) -> Any:
    """Upstream's call on the inputs as they are, which a compiler can trace."""
    options = take_options(part, kwargs)
    result = upstream(part, divided(inputs, options), *args, **kwargs)
    for key in ("pixel_values", "pixel_values_videos"):
        if key in result:
            result[key] = applied(options, result[key])
    return result


def _record(part: SubProcessor, outcome: Outcome, start: float) -> None:
    if (rehearsed := rehearsed_calls.get()) is not None:
        return rehearsed.append(outcome)
    job = outcome.call and outcome.call.job
    pictures = job.pictures if job else len(leaves(outcome.inputs))
    note(type(part).__name__, outcome.engine, outcome.reason, pictures, perf_counter() - start)


def _unfused(part: SubProcessor, run: Callable[[], Any], inputs: Any, kwargs: Keywords) -> Any:
    start = perf_counter()
    with naming_colour_modes(inputs, kwargs.get("do_convert_rgb"), part):
        result, engine = run_with(current, part, partial(_over_steps, run))
    _record(part, Outcome(engine, NOT_FUSED, inputs), start)
    return result


def _has_entered(part: SubProcessor) -> bool:
    """We may be attached in both ways, and before `__call__` as well as `preprocess`."""
    call = current.get()
    return call is ASIDE or call is part or (isinstance(call, Call) and call.processor is part)


def call_unfused(upstream: Function, part: SubProcessor, /, *args: Any, **kwargs: Any) -> Any:
    """Our `__call__`, for a class whose own `preprocess` may never reach the base's."""
    is_ours = torch.compiler.is_compiling() or type(part).preprocess in ORIGINALS  # type: ignore[attr-defined]
    if is_ours or _has_entered(part) or state_of(type(part)):
        return upstream(part, *args, **kwargs)
    args, kwargs = tuple(map(listed, args)), {name: listed(v) for name, v in kwargs.items()}
    inputs = args[0] if args else kwargs.get("images", kwargs.get("videos"))
    return _unfused(part, partial(upstream, part, *args, **kwargs), inputs, kwargs)


def enter(
    medium: Medium,
    upstream: Function,
    part: SubProcessor,
    inputs: Any,
    args: tuple[Any, ...],
    kwargs: Keywords,
) -> "BatchFeature":
    """Our `preprocess`."""
    if torch.compiler.is_compiling():
        return _traced(upstream, part, inputs, args, kwargs)
    if _has_entered(part):
        return upstream(part, inputs, *args, **kwargs)
    start, inputs = perf_counter(), listed(inputs)
    if (state := state_of(type(part))) is None:
        return _unfused(part, partial(upstream, part, inputs, *args, **kwargs), inputs, kwargs)
    others = *args, kwargs.get("videos"), kwargs.get("image_like_kwargs")
    if any(other is not None for other in others):
        run = partial(_traced, upstream, part, inputs, args, kwargs)
        result, engine = run_with(current, ASIDE, partial(_over_steps, run))
        _record(part, Outcome(engine, _MORE_THAN_PICTURES, inputs), start)
        return result
    call = Call(part, state, medium, take_options(part, kwargs), kwargs, upstream, args)
    call.plans_only = rehearsed_calls.get() is not None
    result, outcome = run_with(current, call, partial(_make, call, inputs))
    if outcome:
        _record(part, outcome, start)
    return result
