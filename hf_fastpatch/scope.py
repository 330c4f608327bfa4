"""What the call in progress tells the wrappers that it passes through.

A scope is set in a copy of the context, so it cannot outlive its call, even after an interrupt.
It is not inherited by other threads.
"""

import sys
from collections.abc import Callable
from contextvars import ContextVar, copy_context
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


_scope = ContextVar("hf_fastpatch", default=Scope())  # noqa: B039 (a tuple is immutable)
current_scope = _scope.get


def run_in_scope(run: Callable[[], Result], **changes: Any) -> Result:
    """Call `run` with some fields of the current scope changed."""
    context = copy_context()
    context.run(_scope.set, _scope.get()._replace(**changes))
    return context.run(run)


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
