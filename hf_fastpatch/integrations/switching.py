"""`enable` and `disable`. Nothing is imported here until the program itself imports it."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack

from .patches import PATCHES, PILLOW, PROCESSORS
from .patching import apply

SUBCLASSES = "subclasses"  # it has no patches of its own, and changes what loading builds
_on: dict[str, ExitStack] = {}


def switched_on() -> list[str]:
    return list(_on)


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


def attach_in_place(*, pillow: bool = False) -> AbstractContextManager[object]:
    """Put our steps on upstream's own classes, and change the type of nothing."""
    return switch_on([PROCESSORS, *[PILLOW] * pillow])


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
    for switch in reversed(switched_on()):
        _switch_off(switch)
