"""Finds and downloads the files that a checkpoint's processor needs, but never its weights."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import (
    cached_assets_path,
    list_repo_files,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import HFValidationError, RevisionNotFoundError
from huggingface_hub.utils import filter_repo_objects

from ..report.messages import say_once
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


def configs_for(modality: str, configs: Configs) -> Iterator[dict[str, Any]]:
    """Each config that holds "image" or "video" settings. Versions differ in which they read."""
    if nested := configs.get(NESTED_CONFIG, {}).get(f"{modality}_processor"):
        yield nested
    if (flat := IMAGE_CONFIG if modality == "image" else VIDEO_CONFIG) in configs:
        yield configs[flat]


def _saved_listing(repo_id: str, snapshot: Path) -> Path:
    """The names of a commit's processor files are kept here, for a later export offline."""
    return cached_assets_path("hf_fastpatch", repo_id, "listings") / f"{snapshot.name}.json"


def _missing(folder: Path, names: list[str]) -> list[str]:
    return [name for name in names if not (folder / name).is_file()]


def _fetch(repo_id: str, revision: str | None, listing: list[str]) -> Path:
    """Download the processor files in `listing`. A mirror's 404 would not prove a file absent."""
    patterns = [*_PATTERNS, CARD]
    names = list(filter_repo_objects(listing, allow_patterns=patterns))
    folder = Path(snapshot_download(repo_id, revision=revision, allow_patterns=patterns))
    if missing := _missing(folder, names):  # offline, the client returns just what is cached
        raise FileNotFoundError(f"{', '.join(missing)} could not be downloaded; try again")
    with suppress(OSError):  # the cache may be read-only
        _saved_listing(repo_id, folder).write_text(json.dumps(names), "utf-8")
    return folder


def _from_cache(repo_id: str, revision: str | None, error: Exception) -> Path:
    """The cached folder, if it is known to be complete. `error` is why the Hub gave no listing."""
    needed = IMAGE_CONFIG, NESTED_CONFIG, VIDEO_CONFIG, "tokenizer.json", "tokenizer_config.json"
    # Each is a path, a mark that the repository has no such file, or None if that is not known.
    found = {n: try_to_load_from_cache(repo_id, n, revision=revision) for n in (*needed, CARD)}
    folder = next((Path(path).parent for path in found.values() if isinstance(path, str)), None)
    if folder is None:
        raise OSError(f"{not_on_the_hub(repo_id)}: {error}") from error
    with suppress(OSError, ValueError):  # there may be no listing, or only a part of one
        if not _missing(folder, json.loads(_saved_listing(repo_id, folder).read_bytes())):
            return folder
    if (folder / ".gitattributes").exists():  # only a download of everything fetches that
        return folder
    if unknown := [name for name in needed if not found[name]]:
        raise FileNotFoundError(
            f"the Hub is out of reach, and the cache holds only a part of {repo_id}: it lacks "
            f"{', '.join(unknown)}. Export it once while online, or give a folder with its files."
        ) from error
    if not found[CARD]:
        say_once(f"the card of {repo_id} is not cached, so add its licence to the export yourself.")
    return folder


def download(repo_id: str, revision: str | None) -> Path:
    """A folder with a repository's processor files."""
    with reporting(not_on_the_hub(repo_id)):
        try:
            listing = list_repo_files(repo_id, revision=revision)
        except (HFValidationError, RevisionNotFoundError):
            raise
        except Exception as error:  # the types of network errors depend on the client's version
            unreachable = error
        else:
            return _fetch(repo_id, revision, listing)
    return _from_cache(repo_id, revision, unreachable)
