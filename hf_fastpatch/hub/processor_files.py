"""The files of a checkpoint that its processor is loaded from: never the weights."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from ..report.once import say_once
from .checkpoints import not_on_the_hub, reporting

IMAGE_CONFIG, VIDEO_CONFIG = "preprocessor_config.json", "video_preprocessor_config.json"
NESTED_CONFIG, CARD = "processor_config.json", "README.md"
TOKENIZERS = ("tokenizer.json", "tokenizer_config.json", "vocab.json")
_PATTERNS = [
    IMAGE_CONFIG,
    VIDEO_CONFIG,
    NESTED_CONFIG,
    "config.json",
    *TOKENIZERS,
    "tokenizer.model",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "LICENSE*",
    "NOTICE*",
]

Configs = dict[str, dict[str, Any]]


def processor_files(folder: Path) -> dict[str, Path]:
    paths = [path for name in _PATTERNS for path in folder.glob(name) if path.is_file()]
    return {path.relative_to(folder).as_posix(): path for path in paths}


def read_configs(files: dict[str, Path]) -> Configs:
    configs = {}
    for name, path in files.items():
        if name.endswith("config.json"):
            with reporting(f"cannot read {path} as a JSON object"):
                configs[name] = dict(json.loads(path.read_bytes()))
    return configs


def copies_of(part: str, configs: Configs) -> Iterator[dict[str, Any]]:
    """Every copy of the "image" or "video" settings. Versions differ in which they read."""
    if nested := configs.get(NESTED_CONFIG, {}).get(f"{part}_processor"):
        yield nested
    if (flat := IMAGE_CONFIG if part == "image" else VIDEO_CONFIG) in configs:
        yield configs[flat]


def _look_up(repo_id: str, name: str, revision: str | None) -> Path | bool:
    """The file, or else whether the repository is known to have none."""
    with suppress(EntryNotFoundError):
        return Path(hf_hub_download(repo_id, name, revision=revision))
    return try_to_load_from_cache(repo_id, name, revision=revision) is not None


def download(repo_id: str, revision: str | None) -> Path:
    """A folder with a repository's processor files. Offline, none that matters may be missing."""
    needed = IMAGE_CONFIG, NESTED_CONFIG, VIDEO_CONFIG, "tokenizer.json", "tokenizer_config.json"
    with reporting(not_on_the_hub(repo_id)):
        with suppress(LocalEntryNotFoundError):
            snapshot_download(repo_id, revision=revision, allow_patterns=[*_PATTERNS, CARD])
        found = {name: _look_up(repo_id, name, revision) for name in (*needed, CARD)}
        folders = [path.parent for path in found.values() if isinstance(path, Path)]
        if not folders:
            raise FileNotFoundError("no processor's files could be downloaded, and none is cached")
    if (folders[0] / ".gitattributes").exists():  # only a download of everything fetches that
        return folders[0]
    if unknown := [name for name in needed if not found[name]]:
        raise FileNotFoundError(
            f"the Hub is out of reach, and the cache holds only a part of {repo_id}: it lacks "
            f"{', '.join(unknown)}. Export it once while online, or give a folder with its files."
        )
    if not found[CARD]:
        say_once(f"the card of {repo_id} is not cached, so add its licence to the export yourself.")
    return folders[0]
