"""A process that is started by spawn or a fork server agrees with its parent, as a fork does."""

from functools import partial
from types import ModuleType

from .import_hooks import Undo


class _Inheritance:
    def __reduce__(self) -> tuple[object, ...]:
        from .switching import switched_on

        return _inherit, (switched_on(),)


def _inherit(switches: list[str]) -> _Inheritance:
    from .switching import switch_on

    switch_on(switches)
    return _Inheritance()


def propagate_to_children(process: ModuleType) -> Undo:
    """A new process is given a copy of its parent's `_config`, which it reads before its target."""
    config = process.current_process()._config
    config["hf_fastpatch"] = _Inheritance()
    return partial(config.pop, "hf_fastpatch", None)
