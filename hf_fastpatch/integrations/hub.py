"""`export`: a processor repository that loads our classes as remote code."""

import json
import shutil
import tempfile
from importlib.resources import files
from pathlib import Path
from string import Template

from huggingface_hub import HfApi
from huggingface_hub.utils import validate_repo_id

from ..presets import PRESETS
from .checkpoints import Checkpoint, our_video_class, pixel_budget, read_checkpoint

_MODULE = "fastpatch"
_TOKENIZERS = {"tokenizer.json", "tokenizer_config.json", "vocab.json"}
_PACKAGE = Path(__file__).parent.parent
_CODE = {
    f"{_MODULE}.py": _PACKAGE / "integrations" / "remote_code.py",
    "portable.py": _PACKAGE / "engines" / "portable" / "patches.py",
}


def _card_name(source: str | Path, checkpoint: Checkpoint) -> str:
    image = checkpoint.image_configs[0]
    if image.get("patch_size") == 16:
        return (
            "alpamayo"
            if pixel_budget(image) == pixel_budget(PRESETS["alpamayo"].image)
            else "qwen3-vl"
        )
    model_type = checkpoint.configs.get("config.json", {}).get("model_type", str(source))
    return "qwen2.5-vl" if model_type.startswith(("qwen2_5", "qwen2.5")) else "qwen2-vl"


def _card(source: str | Path, checkpoint: Checkpoint, repo_id: str | None) -> str:
    """Only numbers and validated Hub ids go in. A local path would publish the user's folders."""
    image = checkpoint.image_configs[0]
    numbers = dict(zip(("min_pixels", "max_pixels"), pixel_budget(image), strict=True))
    numbers["patch_size"] = image.get("patch_size")
    cards = files("hf_fastpatch.model_cards")
    family = cards.joinpath(f"{_card_name(source, checkpoint)}.md").read_text("utf-8")
    return Template(family + "\n" + cards.joinpath("usage.md").read_text("utf-8")).substitute(
        {name: f"{n:,}" if isinstance(n, int) else "default" for name, n in numbers.items()},
        repo_id=repo_id or "path/to/this/folder",
        origin=f"`{checkpoint.repo_id}`" if checkpoint.repo_id else "the source checkpoint",
        auto_class="AutoProcessor"
        if checkpoint.files.keys() & _TOKENIZERS
        else "AutoImageProcessor",
    )


def _point_at_our_code(source: str | Path, checkpoint: Checkpoint) -> None:
    nested = [*checkpoint.image_configs, *checkpoint.video_configs]
    for config in [*checkpoint.configs.values(), *nested]:
        for target in dict(config.get("auto_map") or {}).values():
            if not str(target).startswith(f"{_MODULE}.FastPatch"):
                raise ValueError(
                    f"{source} has remote code of its own ({target}), which an export would drop; "
                    "load it as it is, under hf_fastpatch.enable()"
                )
    for config in checkpoint.image_configs:
        config["auto_map"] = {"AutoImageProcessor": f"{_MODULE}.FastPatchImageProcessor"}
    for config in checkpoint.video_configs:
        if name := our_video_class(config):
            config["auto_map"] = {"AutoVideoProcessor": f"{_MODULE}.{name}"}


def _write(folder: Path, checkpoint: Checkpoint, card: str) -> None:
    for name, path in {**checkpoint.files, **_CODE}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
    for name, config in checkpoint.configs.items():
        if name.endswith("processor_config.json"):
            (folder / name).write_text(json.dumps(config, indent=2) + "\n", "utf-8")
    (folder / "README.md").write_text(card, "utf-8")


def _push(folder: Path, repo_id: str, private: bool) -> None:
    api = HfApi()
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    there = set(api.list_repo_files(repo_id)) - {".gitattributes"}
    here = {path.relative_to(folder).as_posix() for path in folder.rglob("*")}
    if there and not _CODE.keys() <= there <= here:
        raise ValueError(
            f"{repo_id} holds something other than an earlier export, which pushing would "
            "overwrite; push to a new repository"
        )
    api.upload_folder(repo_id=repo_id, folder_path=folder, commit_message="Export the processor")


def export(
    source: str | Path,
    dest: str | Path,
    push: str | None = None,
    *,
    private: bool = True,
    min_pixels: int | None = None,
    max_pixels: int | None = None,
) -> Path:
    """Write a processor repository to `dest`, a new or empty folder, and push it if asked.

    `source` is a checkpoint's folder or Hub id, or the name of a preset. It is only read, and its
    weights are left out. `private` applies to a repository that the push creates.
    """
    dest = Path(dest).resolve()
    if dest.exists() and (not dest.is_dir() or any(dest.iterdir())):
        raise FileExistsError(f"{dest} exists and is not an empty folder; export to a new one")
    if push is not None:
        validate_repo_id(push)
    checkpoint = read_checkpoint(source)
    if checkpoint.folder and dest.is_relative_to(checkpoint.folder.resolve()):
        raise ValueError(f"{dest} lies inside the source; export to a folder outside it")
    if push and checkpoint.repo_id and _same_repo(push, checkpoint.repo_id):
        raise ValueError(f"{push} is the source; push to a new repository")
    checkpoint.set_image_budget(min_pixels, max_pixels)
    _point_at_our_code(source, checkpoint)

    # Built aside, and pushed from there, so that a failure leaves nothing in the way of a retry.
    dest.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=dest.parent, prefix=".export-") as scratch:
        built = Path(scratch, "export")
        _write(built, checkpoint, _card(source, checkpoint, push))
        if push:
            _push(built, push, private)
        dest.mkdir(exist_ok=True)
        for path in built.iterdir():
            path.rename(dest / path.name)
    return dest


def _same_repo(push: str, source: str) -> bool:
    full_name = push if "/" in push else HfApi().get_full_repo_name(push)
    return full_name.lower() == source.lower()
