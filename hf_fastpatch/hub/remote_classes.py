"""The classes of an export's `fastpatch.py`.

Published exports import this module by its path and call `attribute_of`, so neither can ever
change. In turn, this module may use only the function `upstream_class` of an export's loader.
"""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from ..attach.loading import needs_upstreams_type
from ..attach.switching import attach_for_remote_code
from ..engines import choice
from ..engines.native import core as native
from ..processors import compat
from ..processors.classes import ours_for
from ..processors.families import family_named
from ..processors.saving import remote_name

_PREFIX = "FastPatch"


def _from_dict(cls: Any, *args: Any, **kwargs: Any) -> Any:
    loader = sys.modules[cls.__module__]
    if vars(cls).get("_is_remote"):  # and not someone's subclass
        upstream = loader.upstream_class(cls.__name__)
        if needs_upstreams_type() or not ours_for(upstream):
            return upstream.from_dict(*args, **kwargs)
        cls = _class_for(loader, upstream)
        cls.register_for_auto_class()
    attach_for_remote_code()
    return cls._upstream.from_dict.__func__(cls, *args, **kwargs)


def _class_for(loader: ModuleType, upstream: type) -> Any:
    """A subclass for this loader, since transformers marks a loaded class as remote for good."""
    if (name := remote_name(upstream)) not in vars(loader):
        body = {"__module__": loader.__name__, "_is_remote": True}
        cls = type(name, (ours_for(upstream),), {**body, "from_dict": classmethod(_from_dict)})
        vars(loader).setdefault(name, cls)
    return vars(loader)[name]


def attribute_of(loader: ModuleType, name: str) -> object:
    """The loader's attribute of this name, or None.

    It is a processor class, or something from upstream's module that tools look up beside one.
    """
    if not name.startswith(_PREFIX):
        loaded = [cls for cls in vars(loader).values() if getattr(cls, "_is_remote", False)]
        found = (getattr(sys.modules[cls._upstream.__module__], name, None) for cls in loaded[::-1])
        return next(filter(None, found), None)
    stem = "Qwen2VLImageProcessor" if name == "FastPatchImageProcessor" else name[len(_PREFIX) :]
    family = family_named(stem)
    upstream = family and compat.class_of(family, "pillow" if name.endswith("Pil") else "torch")
    return upstream and _class_for(loader, upstream)


def add_core(folder: Path) -> None:
    """Give a copy of the package that was imported without its core the one in `folder`.

    Only an export of exactly this source calls this function, so a later release may change it.
    """
    sys.modules["hf_fastpatch"].__path__.append(str(folder))
    try:
        core = import_module("hf_fastpatch._core")
    except ImportError:  # as on a system with an older C library; the portable engine says so
        return
    for name, module in sys.modules.copy().items():
        if name.startswith("hf_fastpatch.") and vars(module).get("core", core) is None:
            vars(module)["core"] = core
    native.INSTRUCTION_SETS = core.instruction_sets()
    native.MISSING = None  # other threads may use the core from here on
    choice.choices.clear()
