"""What the call in progress tells the wrappers that it passes through.

A scope is set in a copy of the context, so it cannot outlive its call, even after an interrupt.
Free-threaded Python copies the context into each new thread, which may go on to serve other calls.
So a scope holds only on the thread that has set it, and `carrying_scope` takes it to another.
"""

import sys
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple, TypeVar

Result = TypeVar("Result")


class Scope(NamedTuple):
    bypass: bool = False  # every wrapper calls its original, and does nothing else
    processor: object = None  # the image or video processor whose call is being dispatched
    steps: list[str] | None = None  # if it is a list, the fast steps are on and add their names
    planned: list[Any] | None = None  # if it is a list, calls make no pixels and add themselves
    trace: list[Any] | None = None  # what upstream's code has asked for, in a dry run
    events: list[Any] | None = None  # in a compared call: image counts, and deliberate differences
    off: bool = False  # as if HF_FASTPATCH_OFF were set
    keeps_uint8: bool = False  # the caller wants unscaled bytes, whatever `output_dtype` says


_OUTSIDE_CALLS = Scope()
_scope = ContextVar("hf_fastpatch", default=(0, _OUTSIDE_CALLS))  # a thread, and its scope


def current_scope() -> Scope:
    thread, scope = _scope.get()
    return scope if thread == get_ident() else _OUTSIDE_CALLS


def _run_with(context: Context, scope: Scope, run: Callable[[], Result]) -> Result:
    context = context.copy()
    context.run(_scope.set, (get_ident(), scope))
    return context.run(run)


def run_in_scope(run: Callable[[], Result], **changes: Any) -> Result:
    """Call `run` with some fields of the current scope changed."""
    return _run_with(copy_context(), current_scope()._replace(**changes), run)


def carrying_scope(run: Callable[[], Result]) -> Callable[[], Result]:
    """A function that calls `run` in the present context and scope, on whichever thread."""
    return partial(_run_with, copy_context(), current_scope(), run)


def upstream_only(run: Callable[[], Result]) -> Result:
    """Call `run` as if hf_fastpatch were not attached to anything."""
    return run_in_scope(run, bypass=True, steps=None, planned=None)


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing the caller. It cannot trace a scope."""
    compiler = sys.modules.get("torch.compiler")
    return bool(compiler and compiler.is_compiling())


def is_bypassed() -> bool:
    """Whether a wrapper has to call its original, and do nothing else."""
    return not is_compiling() and current_scope().bypass
