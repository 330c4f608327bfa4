"""Patches that wait until their module is imported, so that we never import it ourselves."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Undo = Callable[[], object]

_waiting: dict[str, list[Callable[[ModuleType], None]]] = {}


class _PatchingLoader:
    """The real loader, until the module has been created."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        name = module.__spec__.name
        module.__spec__.loader = module.__loader__ = self._real
        self._real.exec_module(module)
        for apply in _waiting.pop(name, []):
            apply(sys.modules.get(name, module))  # a lazy module replaces itself


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _PatchingLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


def when_imported(name: str, patch: Callable[[ModuleType], Undo | None]) -> Undo:
    """Call `patch(module)` now if the module is loaded, and otherwise as soon as it is."""
    undos = ExitStack()

    def apply(module: ModuleType) -> None:
        if undo_patch := patch(module):
            undos.callback(undo_patch)

    def undo() -> None:
        if apply in _waiting.get(name, []):
            _waiting[name].remove(apply)
            if not _waiting[name]:
                del _waiting[name]
        if not _waiting and _Finder in sys.meta_path:
            sys.meta_path.remove(_Finder)
        undos.close()

    if module := sys.modules.get(name):
        apply(module)
    else:
        _waiting.setdefault(name, []).append(apply)
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)
    return undo
