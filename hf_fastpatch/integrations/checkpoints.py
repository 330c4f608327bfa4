"""A checkpoint's processor files, read from a preset, a folder or the Hub, and their settings."""

import copy
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..presets import PRESETS

IMAGE_CONFIG, VIDEO_CONFIG = "preprocessor_config.json", "video_preprocessor_config.json"
_NESTED_CONFIG = "processor_config.json"
_PROCESSOR_FILES = [
    IMAGE_CONFIG,
    VIDEO_CONFIG,
    _NESTED_CONFIG,
    "config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "LICENSE*",
    "NOTICE*",
]
_IMAGE_TYPES = [f"Qwen2VLImageProcessor{suffix}" for suffix in ("", "Fast", "Pil")]
_VIDEO_TYPES = ["Qwen2VLVideoProcessor", "Qwen3VLVideoProcessor"]


def pixel_budget(config: dict[str, Any]) -> tuple[Any, Any]:
    size = config.get("size") or {}
    return (
        config.get("min_pixels") or size.get("shortest_edge"),
        config.get("max_pixels") or size.get("longest_edge"),
    )


@dataclass
class Checkpoint:
    files: dict[str, Path]  # by their names within the checkpoint
    configs: dict[str, dict[str, Any]]  # those files that hold settings, parsed
    folder: Path | None = None
    repo_id: str | None = None

    def _copies(self, nested_key: str, flat_name: str) -> Iterator[dict[str, Any]]:
        if nested := self.configs.get(_NESTED_CONFIG, {}).get(nested_key):
            yield nested
        if flat_name in self.configs:
            yield self.configs[flat_name]

    @property
    def image_configs(self) -> list[dict[str, Any]]:
        """Every copy of the image settings; transformers reads the first."""
        return list(self._copies("image_processor", IMAGE_CONFIG))

    @property
    def video_configs(self) -> list[dict[str, Any]]:
        return list(self._copies("video_processor", VIDEO_CONFIG))

    def set_image_budget(self, min_pixels: int | None, max_pixels: int | None) -> None:
        if min_pixels is None and max_pixels is None:
            return
        for config in self.image_configs:
            fewest, most = pixel_budget(config)
            fewest, most = min_pixels or fewest, max_pixels or most
            if fewest is None or most is None:
                raise ValueError("the checkpoint has no pixel budget; give min and max pixels")
            if fewest > most:
                raise ValueError(f"min pixels ({fewest}) is above max pixels ({most}); give both")
            # Versions differ in which of the two spellings they read.
            config.update(min_pixels=fewest, max_pixels=most)
            config["size"] = {"shortest_edge": fewest, "longest_edge": most}


def _read_folder(folder: Path) -> Checkpoint:
    paths = [path for name in _PROCESSOR_FILES for path in folder.glob(name) if path.is_file()]
    files = {path.relative_to(folder).as_posix(): path for path in paths}
    configs = {}
    for name in files:
        if name.endswith("config.json"):
            try:
                configs[name] = json.loads(files[name].read_bytes())
            except ValueError as error:
                raise ValueError(f"{files[name]} is not valid JSON: {error}") from error
    return Checkpoint(files, configs, folder)


def read_checkpoint(source: str | Path) -> Checkpoint:
    """`source` is a folder, the name of a preset, or a Hub id, tried in that order."""
    if Path(source).is_dir():
        checkpoint = _read_folder(Path(source))
    elif source in PRESETS:
        image, video = copy.deepcopy(PRESETS[str(source)])
        checkpoint = Checkpoint({}, {IMAGE_CONFIG: image, VIDEO_CONFIG: video})
    else:
        from huggingface_hub import snapshot_download

        try:
            folder = snapshot_download(str(source), allow_patterns=_PROCESSOR_FILES)
        except Exception as error:  # the client's types differ by version
            raise OSError(
                f"{source} is not a folder or a preset ({', '.join(PRESETS)}), and the Hub did "
                f"not provide it: {error}"
            ) from error
        checkpoint = _read_folder(Path(folder))
        checkpoint.repo_id = str(source)

    images = checkpoint.image_configs
    kind = images[0].get("image_processor_type") if images else None
    if kind not in _IMAGE_TYPES:
        raise ValueError(f"{source} has no Qwen-VL image processor (its type is {kind})")
    if not checkpoint.video_configs:  # Qwen2-VL and Qwen2.5-VL read video settings from the images'
        video = {
            k: v for k, v in images[0].items() if k not in ("image_processor_type", "auto_map")
        }
        model_type = checkpoint.configs.get("config.json", {}).get("model_type", "qwen2")
        newer = model_type.startswith("qwen3") and "omni" not in model_type
        checkpoint.configs[VIDEO_CONFIG] = copy.deepcopy(video)
        checkpoint.configs[VIDEO_CONFIG]["video_processor_type"] = _VIDEO_TYPES[newer]
    return checkpoint


def our_video_class(config: dict[str, Any]) -> str | None:
    kind = config.get("video_processor_type")
    return f"FastPatch{kind}" if kind in _VIDEO_TYPES else None
