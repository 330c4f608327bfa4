"""Loads a finished export as its users will, and compares it with its source."""

from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoImageProcessor, AutoProcessor, AutoVideoProcessor

from ..attach.switching import enable
from ..common.equality import identical
from ..common.scope import upstream_only
from ..processors.saving import covers
from .checkpoints import differing_settings, reporting, settings_of, upstream_twin


def _compare_parts(exported: Any, source: Any) -> None:
    name = type(source).__name__
    if names := differing_settings(settings_of(exported), settings_of(source)):
        raise ValueError(f"its {name} differs in {', '.join(names)}")
    if not covers(source):
        return
    pixels = np.random.default_rng(0).integers(0, 256, (4, 75, 101, 3), np.uint8)
    is_video = source._family.is_video
    kwargs = {"do_resize": True, "input_data_format": "channels_last", "return_tensors": "pt"}
    kwargs |= {"do_sample_frames": False} if is_video else {}
    inputs = [pixels if is_video else pixels[0]]
    expected = upstream_only(lambda: upstream_twin(source)(inputs, **kwargs))
    if not identical(exported(inputs, **kwargs), expected):
        raise ValueError(f"its {name} gives other values")


def _text_side(folder: Path) -> dict[str, Any]:
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    tokenizer = getattr(processor, "tokenizer", processor)
    return {
        "class": type(processor),
        "chat template": getattr(processor, "chat_template", None),
        "vocabulary": tokenizer.get_vocab() if hasattr(tokenizer, "get_vocab") else None,
    }


def check_export(built: Path, name: str, image: Any, video: Any, whole: Path | None) -> None:
    """`whole` is the source's folder, if it has a tokenizer. Only our own code is trusted."""
    with enable():
        with reporting(f"transformers cannot load the processor of {name}"):
            expected = _text_side(whole) if whole else {}
        with reporting(f"nothing was exported, because the export would not equal {name}"):
            for auto, part in ((AutoImageProcessor, image), (AutoVideoProcessor, video)):
                for trust in {False, covers(part)} if part is not None else ():
                    loaded = auto.from_pretrained(built, trust_remote_code=trust)
                    if trust and not type(loaded).__name__.startswith("FastPatch"):
                        raise ValueError(f"{auto.__name__} does not load its remote code")
                    _compare_parts(loaded, part)
            for what, value in _text_side(built).items() if whole else ():
                if value != expected[what]:
                    raise ValueError(f"its {what} differs")
