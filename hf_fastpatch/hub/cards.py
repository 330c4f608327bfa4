"""An export's model card. Only numbers, licences and Hub ids go in, and never a local path."""

import re
from contextlib import suppress
from pathlib import Path
from string import Template
from typing import Any

from huggingface_hub import ModelCardData, metadata_load

from .. import __version__
from ..processors.configs import pixel_budget
from .presets import PRESETS

_PACKAGE = Path(__file__).parent.parent
_TAG = "hf-fastpatch"
_WORD = r"\w[\w.+-]*"
_INHERITED = {
    "license": _WORD,
    "license_name": _WORD,
    "license_link": r"https://\S+|LICENSE[\w.-]*",
    "base_model": f"{_WORD}/{_WORD}",
}


def _template(name: str) -> str:
    installed, in_a_clone = (parent / "model_cards" for parent in (_PACKAGE, _PACKAGE.parent))
    return ((installed if installed.is_dir() else in_a_clone) / f"{name}.md").read_text("utf-8")


def _family(settings: dict[str, Any], model_type: str) -> str:
    if "Qwen2VL" not in settings["image_processor_type"]:
        return "other"
    if settings["patch_size"] == 16:
        is_alpamayo = pixel_budget(settings) == pixel_budget(PRESETS["alpamayo"].image)
        return "alpamayo" if is_alpamayo else "qwen3-vl"
    return "qwen2.5-vl" if model_type.startswith(("qwen2_5", "qwen2.5")) else "qwen2-vl"


def inherited_metadata(card: Path, repo_id: str | None) -> dict[str, Any]:
    """The licence and the base model that an export takes from its source's card."""
    source: dict[str, Any] = {}
    with suppress(Exception):  # there may be no card, or no valid YAML in it
        source = metadata_load(card) or {}
    if repo_id and _TAG not in (source.get("tags") or ()):
        source["base_model"] = repo_id

    def is_valid(key: str, value: Any) -> bool:
        valid = isinstance(value, str) and re.fullmatch(_INHERITED[key], value)
        # Trainers write the folder that they started from as the base model.
        return bool(valid) and not (key == "base_model" and Path(value).exists())

    found = {}
    for key in _INHERITED.keys() & source.keys():
        values = source[key] if isinstance(source[key], list) else [source[key]]
        if kept := [value for value in values if is_valid(key, value)]:
            found[key] = kept[0] if len(kept) == 1 else kept
    return found


def card_for(
    settings: dict[str, Any],
    model_type: str,
    metadata: dict[str, Any],
    repo_id: str | None,
    has_tokenizer: bool,
    platforms: list[str],
) -> str:
    family = _family(settings, model_type)
    tags = ["image-processor", _TAG]
    tags += [] if family == "other" else [family.replace("-", "_").replace(".", "_")]
    header = ModelCardData(library_name="transformers", tags=tags, **metadata).to_yaml()
    fewest, most = pixel_budget(settings)
    has_budget = fewest and most and most > 4096  # smaller numbers are lengths of an edge
    parts = {
        "$example": _template("example-chat" if has_tokenizer else "example-image").strip(),
        "$code": _template("compiled" if platforms else "source-only").strip(),
        "$budget": f"Images are resized to between {fewest:,.0f} and {most:,.0f} pixels."
        if has_budget
        else "",
    }
    text = f"{_template(family)}\n{_template('usage')}"
    for mark, part in parts.items():
        text = text.replace(mark, part)
    base_model = metadata.get("base_model")
    body = Template(text).substitute(
        repo_id=repo_id or "path/to/this/folder",
        origin=f"`{base_model}`" if isinstance(base_model, str) else "the source checkpoint",
        platforms=", ".join(f"`{name}`" for name in platforms),
        version=__version__,
    )
    return f"---\n{header}\n---\n\n{body}"
