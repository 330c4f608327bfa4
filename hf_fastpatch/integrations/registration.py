"""Keeps our classes in the public mappings of `AutoImageProcessor` and `AutoVideoProcessor`.

A mapping's keys are configuration classes. Each is registered once the program has imported it.
"""

import copy
import sys
import threading
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import Any

from ..processors.families import family_named
from .hooks import Undo, when_imported, wrap_classmethod

AUTO_CLASSES = {
    "transformers.models.auto.image_processing_auto": ("AutoImageProcessor", "IMAGE"),
    "transformers.models.auto.video_processing_auto": ("AutoVideoProcessor", "VIDEO"),
}


def _members(entry: Any) -> list[Any]:
    """By version, an entry is a dict by back end, a (slow, fast) pair or one class."""
    if isinstance(entry, dict):
        return list(entry.values())
    return list(entry) if isinstance(entry, tuple) else [entry]


class _Registry:
    def __init__(self, auto: Any, mapping: Any, names: dict[str, Any]) -> None:
        from transformers.models.auto import configuration_auto as configs

        self._auto, self._mapping = auto, mapping
        self.config_modules: dict[str, list[str]] = {}  # and the names of their classes
        for model_type, entry in names.items():
            config = configs.CONFIG_MAPPING_NAMES.get(model_type)
            if config and any(family_named(name) for name in _members(entry) if name):
                package = configs.model_type_to_module_name(model_type)
                module = f"transformers.models.{package}.configuration_{package}"
                self.config_modules.setdefault(module, []).append(config)
        self._ours: dict[type, Any] = {}
        self._loads = 0
        self._counting = threading.Lock()

    def _register(self, config: type) -> None:
        from ..processors.classes import ours_for
        from ..processors.compat import registered_in

        if config in registered_in(self._mapping):  # ours already, or the user's own
            return
        entry = self._mapping[config]
        classes = [(cls and ours_for(cls)) or cls for cls in _members(entry)]
        if isinstance(entry, dict):
            keyword = "image" if self._auto.__name__ == "AutoImageProcessor" else "video"
            by_back_end = {f"{keyword}_processor_classes": dict(zip(entry, classes, strict=True))}
            self._auto.register(config, **by_back_end, exist_ok=True)
        elif isinstance(entry, tuple):
            # One at a time: given both, `register` reads an attribute that neither class has.
            for speed, cls in zip(("slow", "fast"), classes, strict=True):
                if cls:
                    keywords = {f"{speed}_image_processor_class": cls, "exist_ok": True}
                    self._auto.register(config, **keywords)
        else:
            self._auto.register(config, classes[0], exist_ok=True)
        self._ours[config] = copy.copy(self._mapping[config])

    def fill(self, _: object = None) -> None:
        for module, configs in self.config_modules.items():
            for config in configs if module in sys.modules and not self._loads else ():
                # Amid a circular import, a class may not be there yet. The next load tries again.
                with suppress(AttributeError, ImportError, KeyError, ValueError):
                    self._register(getattr(sys.modules[module], config))

    def empty(self) -> None:
        while self._ours:
            from ..processors.compat import registered_in

            config, entry = self._ours.popitem()
            if registered_in(self._mapping).get(config) == entry:
                del registered_in(self._mapping)[config]

    def load(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """A registered class would win over a checkpoint's remote code, so ours step aside."""
        with self._counting:
            self._loads += 1
        try:
            self.empty()
            return original(*args, **kwargs)
        finally:
            with self._counting:
                self._loads -= 1
            self.fill()

    def close(self) -> None:
        self.config_modules = {}
        self.empty()


def register_with(auto_name: str, kind: str, module: ModuleType) -> Undo:
    auto = getattr(module, auto_name)
    mapping, names = (getattr(module, f"{kind}_PROCESSOR_MAPPING{end}") for end in ("", "_NAMES"))
    registry, undo = _Registry(auto, mapping, names), ExitStack()
    undo.callback(registry.close)
    undo.callback(wrap_classmethod(auto, "from_pretrained", registry.load))
    for name in registry.config_modules.keys() - sys.modules.keys():
        undo.callback(when_imported(name, registry.fill))
    registry.fill()
    return undo.close
