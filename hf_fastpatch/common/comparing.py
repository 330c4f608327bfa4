"""`exec --compare`: the first calls of each route run both ways, and the program gets upstream's.

A *route* is a kind of call that we speed up, such as a processor's or Pillow's resize. Only the
outermost of our wrappers compares, so nothing counts twice.
"""

import os
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial, wraps
from time import process_time
from typing import Any, NamedTuple

from ..report import ledger
from ..report.verdicts import CALLS, DELIBERATE, DIFFERENT, ONLY_OURS, SAME, SKIPPED, TIMES
from ..scope import current_scope, is_compiling, run_in_scope, upstream_only
from . import probes
from .equality import difference
from .replay import Unrepeatable, replica, save_random_state, without_warnings
from .wrapping import Function

VARIABLE, DEFAULT_LIMIT = "HF_FASTPATCH_COMPARE", 50
# Our options that a processor can also have as settings. A call with one needs our wrappers.
INSTANCE_OPTIONS = ("output_dtype", "cpu_exact", "input_divisor")
_SUB_PROCESSORS = ("image_processor", "video_processor")

limit = int(os.environ.get(VARIABLE) or 0)  # calls of each route in each process; 0 is off
calls: Counter[str] = Counter()
_examples: dict[tuple[str, str], str] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=calls.clear)


class _Attempt(NamedTuple):
    result: Any
    error: Exception | None
    seconds: float
    args: tuple[object, ...] = ()  # as the call left them


def _attempt(run: Callable[[], Any]) -> _Attempt:
    start = process_time()
    try:
        return _Attempt(run(), None, process_time() - start)
    except Exception as error:
        return _Attempt(None, error, process_time() - start)


def _owners(args: tuple[object, ...]) -> list[object]:
    """The processor whose method is called, if it is one, and its sub-processors."""
    if not (args and hasattr(args[0], "save_pretrained")):
        return []
    return [args[0], *(vars(args[0])[name] for name in _SUB_PROCESSORS if vars(args[0]).get(name))]


def _uses_our_options(args: tuple[object, ...], kwargs: dict[str, Any]) -> bool:
    groups = [kwargs, *map(vars, _owners(args))]
    for group in groups:  # which grows: keywords nest, as in `processor_kwargs`
        groups += [
            v
            for k, v in group.items()
            if k.endswith("s_kwargs") or k == "processor_kwargs"
            if isinstance(v, dict)
        ]
    return any(
        group.get(name) is not None for group in groups for name in (*INSTANCE_OPTIONS, "out")
    )


def _settings(args: tuple[object, ...], kwargs: dict[str, Any]) -> str:
    """What a report of a fault needs. Images and texts are the user's, and are left out."""
    names = ("size", "patch_size", "merge_size", "resample", "do_resize", "do_convert_rgb")
    given = {
        k: v
        for k, v in kwargs.items()
        if k.endswith("_kwargs") or k in names or isinstance(v, (int, float))
    }
    parts = [
        f"{type(owner).__name__} with {settings}"
        for owner in _owners(args)
        if (settings := {name: vars(owner)[name] for name in names if name in vars(owner)})
    ]
    libraries = (sys.modules.get(name) for name in ("hf_fastpatch", "transformers", "torch", "PIL"))
    versions = ", ".join(f"{m.__name__} {m.__version__}" for m in libraries if m)
    return "; ".join([versions, f"arguments {given}", *parts])


def _verdict(ours: _Attempt, theirs: _Attempt, events: list[Any]) -> tuple[str, str]:
    """The verdict, and an example or a description."""
    if theirs.error:
        if ours.error is None:
            return ONLY_OURS, f"upstream says {theirs.error!r:.200}"
        if isinstance(ours.error, type(theirs.error)):
            return SAME, ""
    if ours.error:
        # Our own error classes are refusals of input that upstream misreads.
        if theirs.error is None and type(ours.error).__module__.startswith("hf_fastpatch."):
            return f"{DELIBERATE} (refused)", f"{ours.error!s:.200}"
        return (
            DIFFERENT,
            f"we raise {ours.error!r:.200}, and upstream {theirs.error or 'does not'!r:.100}",
        )
    if (found := difference(ours.result, theirs.result)) is None:
        return SAME, ""
    for cause, name in (event for event in events if isinstance(event, tuple)):
        return f"{DELIBERATE} ({cause})", f"for example {name}"
    return DIFFERENT, found


def _record(route: str, verdict: str, example: str = "") -> None:
    ledger.add(route, ledger.COMPARED + verdict, _examples.setdefault((route, verdict), example), 1)


def _compare(
    route: str | None,
    ours: Function,
    original: Function,
    observe: Function,
    args: tuple[object, ...],
    kwargs: dict[str, Any],
) -> Any:
    def theirs(*args: object, **kwargs: object) -> Any:
        if _uses_our_options(args, kwargs):
            return run_in_scope(partial(ours, *args, **kwargs), off=True, events=[])
        return upstream_only(partial(original, *args, **kwargs))

    if route is None:
        return theirs(*args, **kwargs)
    _record(route, CALLS)
    with ledger.lock:
        number = calls[route] = calls[route] + 1
    if number > limit:
        return theirs(*args, **kwargs)
    urls: list[str] = []
    try:
        if "out" in kwargs:
            raise Unrepeatable("both sides would write to `out`")
        copies = [
            upstream_only(partial(replica, (args, kwargs), urls)) for _ in range(2 + (number == 1))
        ]
    except Unrepeatable as reason:
        _record(route, f"{SKIPPED} ({reason})")
        return theirs(*args, **kwargs)

    rewind, events = save_random_state(), list[Any]()

    def unnoticed(function: Function) -> _Attempt:
        """A run on a copy of the arguments. It starts from the call's random state."""
        (args, kwargs), restore = copies.pop(), save_random_state()
        events.clear()
        try:
            rewind()
            attempt = partial(_attempt, partial(function, *args, **kwargs))
            done = run_in_scope(partial(without_warnings, attempt), events=events)
            return done._replace(args=args)
        finally:
            restore()

    def our_side() -> _Attempt:
        """It runs again if the first run had to check or import something."""
        before, attempt = probes.count, unnoticed(ours)
        return unnoticed(ours) if number == 1 or probes.count != before else attempt

    # The sides take turns to go first, but a URL may be good for only one download.
    if number == 1 and not urls:
        unnoticed(theirs)  # upstream has first-use costs too
    mine = our_side() if number % 2 == 0 and not urls else None
    real = _attempt(partial(theirs, *args, **kwargs))
    mine = mine or our_side()

    def seen(attempt: _Attempt) -> _Attempt:
        if attempt.error:
            return attempt
        return attempt._replace(result=observe(attempt.result, *attempt.args))

    try:
        real = real._replace(args=args)
        verdict, example = upstream_only(lambda: _verdict(seen(mine), seen(real), events))
    except Exception as error:  # a result of a kind that we cannot read must not end the program
        verdict, example = f"{SKIPPED} (the results could not be read)", f"{error!r:.200}"
    _record(
        route, verdict, f"{example}; {_settings(args, kwargs)}" if verdict == DIFFERENT else example
    )
    if real.error:
        raise real.error
    if not mine.error and not verdict.startswith(SKIPPED):
        images = sum(event for event in events if isinstance(event, int)) or 1
        ledger.add(route, ledger.COMPARED + TIMES, "", images, real.seconds, mine.seconds)
    return real.result


def compared(
    route_of: Callable[..., str | None], observe: Function = lambda result, *_: result
) -> Callable[[Function], Function]:
    """Marks a wrapper whose work could change what the program gets.

    `route_of` names the route from a call's arguments. For None, the original runs alone.
    `observe` picks what to compare, from a result and the call's positional arguments.
    """

    def decorate(wrapper: Function) -> Function:
        @wraps(wrapper)
        def comparing(original: Function, /, *args: object, **kwargs: object) -> Any:
            if (
                not limit
                or is_compiling()
                or current_scope().bypass
                or current_scope().events is not None
            ):
                return wrapper(original, *args, **kwargs)
            route = route_of(*args, **kwargs)
            return _compare(route, partial(wrapper, original), original, observe, args, kwargs)

        return comparing

    return decorate


def by_class(instance: object, /, *_: object, **__: object) -> str:
    """The route of a method that is named after its class."""
    return type(instance).__name__


def never(*_: object, **__: object) -> None:
    """The route of a wrapper that only prepares for another."""
