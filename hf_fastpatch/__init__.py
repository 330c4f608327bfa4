"""Fast, bit-exact image and video processors for Hugging Face transformers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .attach.swapping import swap_in as swap_in
    from .attach.switching import disable as disable
    from .attach.switching import enable as enable
    from .hub.exporting import export as export
    from .integrations.qwen_vl_utils.functions import process_vision_info as process_vision_info
    from .lengths.counting import count_tokens as count_tokens
    from .lengths.fitting import fit_tokens as fit_tokens
    from .processors.explain import explain as explain
    from .processors.qwen import FastPatchImageProcessor as FastPatchImageProcessor
    from .processors.qwen import FastPatchImageProcessorPil as FastPatchImageProcessorPil
    from .processors.qwen import FastPatchQwen2VLVideoProcessor as FastPatchQwen2VLVideoProcessor
    from .processors.qwen import FastPatchQwen3VLVideoProcessor as FastPatchQwen3VLVideoProcessor
    from .processors.unpatchify import unpatchify as unpatchify
    from .report.counting import stats as stats
    from .tools.results import load_result as load_result

__version__ = "0.4.0"

# Names load on first use, so that `--help`, `enable()` and an idle vLLM plugin never import torch.
_HOMES = {
    "FastPatchImageProcessor": ".processors.classes",
    "FastPatchImageProcessorPil": ".processors.classes",
    "FastPatchQwen2VLVideoProcessor": ".processors.classes",
    "FastPatchQwen3VLVideoProcessor": ".processors.classes",
    "count_tokens": ".lengths.counting",
    "disable": ".attach.switching",
    "enable": ".attach.switching",
    "explain": ".processors.explain",
    "export": ".hub.exporting",
    "fit_tokens": ".lengths.fitting",
    "load_result": ".tools.results",
    "process_vision_info": ".integrations.qwen_vl_utils.functions",
    "stats": ".report.counting",
    "swap_in": ".attach.swapping",
    "unpatchify": ".processors.unpatchify",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
