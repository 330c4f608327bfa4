"""`enable` and `disable`. Nothing is imported here until the program itself imports it."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack

from .patches import FULL_CALL, PATCHES, PILLOW, PROCESSORS, VLLM
from .patching import apply, unpatched

SUBCLASSES = "subclasses"  # it has no patches of its own, and changes what loading builds
_SWAPPED = "swapped"  # holds what processors with our subclasses need while nothing else is on
_REMOTE = "remote code"
_on: dict[str, ExitStack] = {}
_called: set[type] = set()


def switched_on() -> list[str]:
    return [switch for switch in _on if switch not in (_SWAPPED, _REMOTE)]


def _switch_off(switch: str) -> None:
    if undo := _on.pop(switch, None):
        undo.close()


def switch_on(switches: Iterable[str]) -> ExitStack:
    """Closing the result turns off those that were not on before."""
    scope = ExitStack()
    for switch in switches:
        if switch not in _on:
            undo = _on[switch] = ExitStack()
            scope.callback(_switch_off, switch)
            for patch in PATCHES:
                if patch.switch == switch:
                    undo.callback(apply(patch))
    return scope


def attach_to_call(cls: type) -> None:
    """For a full processor's class, whose `__call__` may be its model's own."""
    for owner in cls.__mro__:
        if (call := vars(owner).get("__call__")) and owner.__module__.startswith("transformers."):
            if unpatched(call) is call and owner not in _called:
                undo = _on.get(PROCESSORS) or _on.setdefault(_SWAPPED, ExitStack())
                _called.add(owner)
                undo.callback(_called.discard, owner)
                target = f"{owner.__name__}.__call__"
                undo.callback(apply(FULL_CALL._replace(module=owner.__module__, targets=(target,))))
            return


def attach_for_remote_code() -> None:
    """An export holds only the parts, and the full processor is built after them."""
    if not _on.keys() & {PROCESSORS, _REMOTE}:
        undo = _on[_REMOTE] = ExitStack()
        for patch in PATCHES:
            if str(patch.step).endswith((":full_init", ":to_dict")):
                undo.callback(apply(patch))


def attach_in_place(*, pillow: bool = False) -> AbstractContextManager[object]:
    """Put our steps on upstream's own classes, and change the type of nothing."""
    return switch_on([PROCESSORS, VLLM, *[PILLOW] * pillow])


def enable(*, pillow: bool = False) -> AbstractContextManager[object]:
    """Make every supported processor fast, however it was made, and qwen-vl-utils too.

    What `from_pretrained` loads from now on is our subclass, which stays fast after `disable`.
    In a `with` statement, the earlier state returns at its end.

    Args:
        pillow: Also put our kernel behind `PIL.Image.Image.resize`, with the same bytes.
    """
    return switch_on([PROCESSORS, SUBCLASSES, *[PILLOW] * pillow])


def disable() -> None:
    """Undo `enable`. Processors that were loaded as our subclasses stay as they are."""
    for switch in reversed(list(_on)):
        _switch_off(switch)
