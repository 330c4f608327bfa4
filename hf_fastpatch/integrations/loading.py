"""`enable` and `disable`. Nothing is imported here until the program itself imports it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from types import ModuleType
from typing import Any

from ..processors.families import family_of
from ..report.once import say_once
from .hooks import Undo, when_imported, wrap_classmethod
from .pillow import patch as patch_pillow
from .registration import AUTO_CLASSES, register_with

_switched_on: dict[str, ExitStack] = {}


def _build_ours(original: Any, cls: type, *args: Any, **kwargs: Any) -> Any:
    if family_of(cls):
        try:
            from ..processors.classes import ours_for

            cls = ours_for(cls) or cls
        except (AttributeError, ImportError) as error:
            say_once(f"transformers' own processors stay in place: {error}")
    return original(cls, *args, **kwargs)


def _build_connected(original: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    processor = result[0] if isinstance(result, tuple) else result
    if any(hasattr(type(part), "_family") for part in vars(processor).values()):
        from .swapping import connect

        connect(processor)
    return result


def _wrap(owner: str, method: str, wrapper: Callable[..., Any], module: ModuleType) -> Undo:
    return wrap_classmethod(getattr(module, owner), method, wrapper)


# Every loader ends in a class's `from_dict`. The Auto classes' registry is not consulted for a
# checkpoint that names its class, and replacing the classes' names in transformers would shadow
# checkpoints' own remote code and outlive `disable`.
_WRAPPED = {
    "transformers.image_processing_base": ("ImageProcessingMixin", "from_dict", _build_ours),
    "transformers.video_processing_utils": ("BaseVideoProcessor", "from_dict", _build_ours),
    "transformers.processing_utils": ("ProcessorMixin", "from_pretrained", _build_connected),
}


def _patch_qwen_vl_utils(package: ModuleType) -> Undo:
    from .qwen_vl_utils.functions import patch

    return patch(package)


def _patch_processors(undo: ExitStack) -> None:
    for module, wrapping in _WRAPPED.items():
        undo.callback(when_imported(module, partial(_wrap, *wrapping)))
    for module, names in AUTO_CLASSES.items():
        undo.callback(when_imported(module, partial(register_with, *names)))
    undo.callback(when_imported("qwen_vl_utils", _patch_qwen_vl_utils))
    for package in ("multiprocessing", "multiprocess"):  # the second is the one that datasets uses
        undo.callback(when_imported(f"{package}.process", _bequeath))


def _patch_pillow(undo: ExitStack) -> None:
    undo.callback(when_imported("PIL.Image", patch_pillow))


class _Inheritance:
    """Travels with a process that is started by spawn or forkserver, and switches us on there."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (list(_switched_on),)


def _inherit(names: list[str]) -> _Inheritance:
    if names:
        enable(pillow="pillow" in names)
    return _Inheritance()


def _bequeath(process: ModuleType) -> Undo:
    """A new process is given a copy of its parent's `_config`, before its target."""
    config = process.current_process()._config
    config["hf_fastpatch"] = _Inheritance()
    return partial(config.pop, "hf_fastpatch", None)


def _switch_off(name: str) -> None:
    if undo := _switched_on.pop(name, None):
        undo.close()


def enable(*, pillow: bool = False) -> AbstractContextManager[Any]:
    """From now on, every `from_pretrained` that would build a supported processor builds ours.

    With `pillow`, our kernel also serves `PIL.Image.Image.resize`, with the same bytes.
    In a `with` statement, the earlier state returns at its end.
    """
    scope = ExitStack()
    wanted = {"processors": _patch_processors}
    if pillow:
        wanted["pillow"] = _patch_pillow
    for name, patch in wanted.items():
        if name not in _switched_on:
            patch(_switched_on.setdefault(name, ExitStack()))
            scope.callback(_switch_off, name)
    return scope


def disable() -> None:
    """Undo `enable`. Processors that are loaded already stay as they are."""
    for name in list(_switched_on):
        _switch_off(name)
