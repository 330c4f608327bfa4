"""Lets `AutoImageProcessor` load a config that names one of our public image classes."""

import inspect
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any

from .import_hooks import Undo

_NAMES = {"torchvision": "FastPatchImageProcessor", "pil": "FastPatchImageProcessorPil"}


def _from_dict(cls: type, *args: Any, **kwargs: Any) -> Any:
    return getattr(import_module("hf_fastpatch"), cls.__name__).from_dict(*args, **kwargs)


@cache
def _entry() -> tuple[type, dict[str, type]]:
    """The registry goes by `__name__`, and our classes have upstream's. These have only ours."""
    from transformers import BaseImageProcessor, PretrainedConfig

    body = {"from_dict": classmethod(_from_dict), "__module__": __name__}
    names = {key: type(name, (BaseImageProcessor,), body) for key, name in _NAMES.items()}
    return type("FastPatchConfig", (PretrainedConfig,), {"__module__": __name__}), names


def register_our_names(module: ModuleType) -> Undo:
    """For a config class of our own, so that no checkpoint's remote code is shadowed."""
    (config, classes), register = _entry(), module.AutoImageProcessor.register
    # `register` has no public undo.
    undo = partial(module.IMAGE_PROCESSOR_MAPPING._extra_content.pop, config, None)
    if "image_processor_classes" in inspect.signature(register).parameters:
        register(config, image_processor_classes=dict(classes))
    else:  # older versions look up a name that lacks "Fast" at its end as a slow class
        register(config, slow_image_processor_class=classes["torchvision"])
    return undo
