"""The wrapper of the method by which vLLM calls a transformers processor."""

import inspect
from functools import lru_cache, partial
from typing import Any

from ...common.wrapping import Function, home_of, is_replaced, run_on_copy
from ...processors import compat
from ...report.messages import cannot_attach
from ...report.switches import is_off
from ...scope import run_in_scope


@lru_cache(maxsize=16)
def _pool_borrower(tokenizer_class: type) -> Function | None:
    """If the class is vLLM's pool of tokenizers, the context manager that borrows one of them."""
    call = vars(tokenizer_class).get("__call__")
    if not home_of(call).startswith("vllm."):
        return None
    try:
        return inspect.getclosurevars(call).nonlocals["_borrow_from_pool"]  # type: ignore[arg-type]
    except (KeyError, TypeError) as error:
        cannot_attach("vLLM's pool of tokenizers", error)
        return None


def _with_one_tokenizer(call: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Give the processor, which is `args[0]`, one tokenizer of the pool for the whole call.

    Our wrapper of `__call__` needs the tokenizer itself, and not vLLM's front of the pool.
    """
    if args and isinstance(processor := args[0], compat.ProcessorMixin) and not is_off():
        borrow = _pool_borrower(type(vars(processor).get("tokenizer")))  # type: ignore[arg-type]
        if borrow and not is_replaced(processor.__call__):
            with borrow() as tokenizer:
                return run_on_copy(
                    processor, lambda copy: call(copy, *args[1:], **kwargs), tokenizer=tokenizer
                )
    return call(*args, **kwargs)


def call_processor(original: Function, context: object, /, *args: Any, **kwargs: Any) -> Any:
    """If vLLM asks for unscaled bytes, it gets them whatever `output_dtype` says."""
    call = partial(_with_one_tokenizer, partial(original, context), *args, **kwargs)
    return run_in_scope(call, keeps_uint8=True)
