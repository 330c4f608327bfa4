"""Our step before vLLM calls a processor."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import copy_context
from functools import lru_cache
from typing import Any

from ...attach.patching import cannot_attach
from ...common.wrapping import Function, is_replaced
from ...processors import compat
from ...processors.options import keeps_levels
from ...report.switches import is_off


@lru_cache(maxsize=16)
def _lender(tokenizer_class: type) -> Function | None:
    """What lends a tokenizer from vLLM's pool, if this class is the front of one."""
    call = vars(tokenizer_class).get("__call__")
    if not getattr(call, "__module__", "").startswith("vllm."):
        return None
    try:
        return inspect.getclosurevars(call).nonlocals["_borrow_from_pool"]  # type: ignore[arg-type]
    except (KeyError, TypeError) as error:
        cannot_attach("vLLM's pool of tokenizers", error)
        return None


@contextmanager
def _with_one_tokenizer(processor: Any) -> Iterator[Any]:
    """Our text step has to read a call's padding from the very tokenizer that made the call."""
    own = vars(processor) if isinstance(processor, compat.ProcessorMixin) else {}
    tokenizer_class: type = type(own.get("tokenizer"))
    if is_off() or not (lend := _lender(tokenizer_class)) or is_replaced(processor.__call__):
        yield processor
        return
    with lend() as tokenizer:
        before = {**own, "tokenizer": tokenizer}
        yield (copy := compat.copy_of(type(processor), **before))
    # A few classes keep something of a call.
    own.update({k: v for k, v in vars(copy).items() if k not in before or v is not before[k]})


def call_processor(upstream: Function, context: object, /, *args: Any, **kwargs: Any) -> Any:
    def call() -> Any:
        keeps_levels.set(True)
        if not args:
            return upstream(context, **kwargs)
        with _with_one_tokenizer(args[0]) as processor:
            return upstream(context, processor, *args[1:], **kwargs)

    # The variable is set in a copy of the context, so no interrupt can leave it set.
    return copy_context().run(call)
