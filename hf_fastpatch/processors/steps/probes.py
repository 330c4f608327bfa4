"""What every step shares: when it stands aside, how it is checked, and how it is counted."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ...common.probes import first_use
from ...common.wrapping import Function, is_replaced, unpatched
from ...engines.engine import forced
from ...engines.native.core import instruction_set
from ...engines.threads import checking
from ...report.messages import say_once

Found = TypeVar("Found")
_MOST_REMEMBERED = 1024


@dataclass(slots=True)
class Taken:
    steps: int = 0  # how many of ours did the work


class Differs(Exception):
    """A step of ours has not given upstream's result on a probe."""


in_progress: ContextVar[Taken | None] = ContextVar("steps", default=None)
_learnt: dict[object, Any] = {}


def is_on() -> bool:
    return not torch.compiler.is_compiling() and in_progress.get() is not None


def can_run() -> bool:
    """The checks before a first use hold that lock, and must meet upstream's own steps."""
    is_checking = first_use._is_owned()  # type: ignore[attr-defined]
    return not is_checking and instruction_set(forced()) is not None


def counted(result: Found) -> Found:
    if taken := in_progress.get():
        taken.steps += 1
    return result


def is_stock(function: Function) -> bool:
    """Whether it is transformers' own, and so are the functions that it calls by name."""
    names, code = getattr(function, "__globals__", None), getattr(function, "__code__", None)
    if names is None or code is None or is_replaced(function):
        return False
    return not any(is_replaced(names[name]) for name in code.co_names if name in names)


def method_of(processor: object, name: str) -> Any:
    """The function behind a method, as this instance has it."""
    method = getattr(processor, name, None)
    return unpatched(getattr(method, "__func__", method))


def exact_key(value: Any) -> object:
    """Upstream treats equal numbers of different types differently. TypeError for other things."""
    if value is None or isinstance(value, (int, str)):
        return type(value), value
    if isinstance(value, float):
        return type(value), value.hex()  # 0.0 and -0.0 are equal, too
    if type(value) in (tuple, list):
        return type(value), *map(exact_key, value)
    if type(value) is dict:
        return dict, *value, *map(exact_key, value.values())
    raise TypeError


def learnt(key: object, probe: Callable[[], Found]) -> Found | None:
    """What `probe` found when this kind of input was first met. None leaves it to upstream."""
    key = key, forced(), torch.get_default_dtype()
    try:
        return _learnt[key]
    except KeyError:
        pass
    except TypeError:  # an argument that we do not know
        return None
    found = None
    try:
        with first_use, checking():
            found = probe()
    except Differs as step:
        say_once(f"our {step} failed its self-check, so transformers' own runs.")
    except Exception:  # if the input is at fault, upstream says so in its own words
        found = None
    if len(_learnt) >= _MOST_REMEMBERED:
        _learnt.clear()
    _learnt[key] = found
    return found
