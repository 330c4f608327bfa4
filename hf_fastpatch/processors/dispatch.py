"""The course of a call of an image or video processor. `dispatch` tells it from top to bottom."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import torch

from ..common.comparing import by_class, compared
from ..common.wrapping import ORIGINALS, Function, run_on_copy
from ..engines.dataloader import prepare_worker
from ..engines.engine import forced
from ..report.counting import note
from ..report.messages import has_said, say_once
from ..report.switches import OFF, is_off
from ..scope import Result, current_scope, run_in_scope
from . import compat
from .call import Call, InvalidInput, InvalidSetting, Keywords, SubProcessor, Unsupported
from .class_state import state_of
from .fused.conformance import check_conformance
from .fused.job import InputKind, Job
from .fused.planning import plan_call
from .fused.settings import resolve_settings
from .inputs import images, videos
from .inputs.messages import listed
from .options import apply_options, divided, leaves, refuse_overlap, take_options
from .steps.scope import with_fast_steps

NOT_FUSED = "this class is not a fused one"


class Outcome(NamedTuple):
    """How a call was made."""

    engine: str
    reason: str | None
    inputs: object
    call: Call | None = None  # None for a class that is not fused
    job: Job | None = None  # None if upstream's code ran


def dispatch(
    original: Function,
    processor: SubProcessor,
    inputs: object,
    args: tuple[object, ...],
    kwargs: Keywords,
) -> Any:
    """Run the fused pass if this call allows it, and upstream's code otherwise."""
    if torch.compiler.is_compiling():
        return _run_traceably(original, processor, inputs, args, kwargs)
    if _is_dispatched(processor):
        return original(processor, inputs, *args, **kwargs)
    if (state := state_of(type(processor))) is None:
        return _run_unfused(original, processor, (inputs, *args), kwargs)

    start, inputs, options = perf_counter(), listed(inputs), take_options(processor, kwargs)
    plans_only = current_scope().planned is not None
    call = Call(original, processor, state, args, kwargs, options, plans_only)
    try:
        if not _open_inputs(call, inputs):  # files are measured here, and decoded by the engine
            return compat.no_result()
        _check_supported(call)
        with _falling_back_if_incompatible(call):
            settings = resolve_settings(call)  # by upstream's own validation, cached by value
            if state.family.tiled:  # its dry run is slow, so settings that never fit go first
                check_conformance(call, InputKind(), settings)
            job = plan_call(call, settings)  # sizes come from a dry run of upstream's code
        # Once for each kind of call, our result for a small probe is compared with upstream's.
        # That also shows the order of the axes in upstream's memory.
        job.interleaves = check_conformance(call, job.input_kind, settings)
    except Unsupported as error:
        reason = Unsupported(error.reason, error.should_warn, error.refusal)  # with no traceback
    else:
        result = job.without_values() if plans_only else job.run(options.out)
        _record(processor, Outcome(job.choice.name, job.choice.reason, inputs, call, job), start)
        return result
    result, engine = _run_upstream(call, inputs, reason)
    _record(processor, Outcome(engine, reason.reason, call.inputs or inputs, call), start)
    return result


@compared(by_class)
def preprocess_images(
    original: Function, processor: SubProcessor, /, images: object, *args: object, **kwargs: object
) -> Any:
    """The wrapper of an image processor's `preprocess`."""
    return dispatch(original, processor, images, args, kwargs)


@compared(by_class)
def preprocess_videos(
    original: Function, processor: SubProcessor, /, videos: object, **kwargs: object
) -> Any:
    """The wrapper of a video processor's `preprocess`."""
    return dispatch(original, processor, videos, (), kwargs)


@compared(by_class)
def call_processor(
    original: Function, processor: SubProcessor, /, *args: object, **kwargs: object
) -> Any:
    """The wrapper of `__call__`, for a class whose own `preprocess` may never reach the base's."""
    cls: Any = type(processor)
    reaches_dispatch = torch.compiler.is_compiling() or cls.preprocess in ORIGINALS
    if reaches_dispatch or _is_dispatched(processor) or state_of(cls):
        return original(processor, *args, **kwargs)
    return _run_unfused(original, processor, args, kwargs)


def plan_only(run: Callable[[], Result]) -> tuple[Result, list[Outcome]]:
    """Call `run`, in which fused calls make no pixel values. Calls are listed, and not counted."""
    outcomes: list[Outcome] = []
    return run_in_scope(run, planned=outcomes), outcomes


def _is_dispatched(processor: SubProcessor) -> bool:
    """A call can meet several of our wrappers, on a subclass and on its base. The first decides."""
    scope = current_scope()
    return scope.bypass or scope.processor is processor


def _open_inputs(call: Call, inputs: object) -> bool:
    """Fills in `call.inputs`. False for a batch in which no sample has an image."""
    forced()  # here, so that a mistake in the environment is not taken for a reason to fall back
    # The dry run takes the first of a row's positional arguments as it is. Masks need real pixels.
    others = list(call.args[bool(call.state.family.positional) :])
    others += map(call.kwargs.get, ("videos", "image_like_kwargs", "annotations"))
    if any(other is not None for other in others):
        raise Unsupported("the call has maps, annotations or positional settings")
    if call.state.overrides_loading:  # that code expects the inputs as the user gave them
        return True
    call.inputs = (videos if call.state.family.is_video else images).open_inputs(call, inputs)
    if call.options.out is not None:
        refuse_overlap(call.options.out, leaves(call.inputs))
    return bool(call.inputs)


def _check_supported(call: Call) -> None:
    if is_off():
        raise Unsupported(OFF)
    if override := call.state.override_in(call.processor):
        raise Unsupported(*override)
    if isinstance(resample := call.setting("resample"), int) and not 0 <= resample <= 5:
        raise InvalidSetting(f"resample={resample} is not a filter; use a PIL.Image.Resampling")


@contextmanager
def _falling_back_if_incompatible(call: Call) -> Iterator[None]:
    """After an unexpected error, fall back if the conformance check fails, and else re-raise."""
    try:
        yield
    except (InvalidSetting, Unsupported):
        raise
    except Exception:
        check_conformance(call, InputKind())
        raise


def _run_with_steps(
    original: Function, processor: SubProcessor, args: tuple[object, ...], kwargs: Keywords
) -> tuple[Any, str]:
    """The result of upstream's code over our fast steps, and the engine to name for it."""
    run = partial(original, processor, *args, **kwargs)
    inputs = args[0] if args else kwargs.get("images")
    with images.naming_colour_modes(inputs, kwargs.get("do_convert_rgb"), processor):
        if is_off():
            return run_in_scope(run, processor=processor), "upstream"
        result, steps = with_fast_steps(run, processor)
    return result, "steps" if steps else "upstream"


def _run_unfused(
    original: Function, processor: SubProcessor, args: tuple[object, ...], kwargs: Keywords
) -> Any:
    start = perf_counter()
    args, kwargs = tuple(map(listed, args)), {name: listed(v) for name, v in kwargs.items()}
    result, engine = _run_with_steps(original, processor, args, kwargs)
    inputs = args[0] if args else kwargs.get("images", kwargs.get("videos"))
    _record(processor, Outcome(engine, NOT_FUSED, inputs), start)
    return result


def _on_cpu(value: object) -> object:
    if isinstance(value, list):
        return [_on_cpu(item) for item in value]
    return value.cpu() if isinstance(value, torch.Tensor) else value


def _run_upstream(call: Call, inputs: object, reason: Unsupported) -> tuple[Any, str]:
    """The fallback of a fused class. Our options and our forms of input still work."""
    kwargs, options, device = dict(call.kwargs), call.options, None
    methods: Keywords = {}
    with ExitStack() as temporary_files:
        if not call.inputs:
            inputs = divided(inputs, options)
        elif call.state.family.is_video:
            inputs, methods = videos.to_upstream_input(call, kwargs, temporary_files)
        else:
            inputs = images.to_upstream_input(call)
        if options.cpu_exact and not compat.uses_pillow(call.state.upstream):
            first = next(iter(leaves(inputs)), None)
            device = call.setting("device") or getattr(first, "device", "cpu")
            inputs, kwargs["device"] = _on_cpu(inputs), "cpu"
        run = partial(_run_with_steps, call.original, args=(inputs, *call.args), kwargs=kwargs)
        try:
            result, engine = (
                run_on_copy(call.processor, run, **methods) if methods else run(call.processor)
            )
        except (ArithmeticError, RuntimeError, ValueError) as error:
            if reason.refusal:
                raise InvalidInput(reason.refusal) from error
            raise
    if reason.should_warn and not has_said("attaching"):
        name = type(call.processor).__name__
        message = f"transformers' own code runs for {name}, which is slower: {reason.reason}."
        say_once(message, topic=call.state.upstream)
    return apply_options(options, result, device), engine


def _run_traceably(
    original: Function,
    processor: SubProcessor,
    inputs: object,
    args: tuple[object, ...],
    kwargs: Keywords,
) -> Any:
    """Upstream's call on the inputs as they are, which `torch.compile` can trace."""
    options = take_options(processor, kwargs)
    return apply_options(options, original(processor, divided(inputs, options), *args, **kwargs))


def _record(processor: SubProcessor, outcome: Outcome, start: float) -> None:
    if (planned := current_scope().planned) is not None:
        return planned.append(outcome)
    prepare_worker()
    count = outcome.job.pictures if outcome.job else len(leaves(outcome.inputs))
    note(type(processor).__name__, outcome.engine, outcome.reason, count, perf_counter() - start)
