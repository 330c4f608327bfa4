"""`export`: a processor repository, or a model's own folder, that loads us as remote code."""

import copy
import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.utils import validate_repo_id

from ..bundle.packing import LOADER, PACKAGE, Files, code_files, platforms_in
from ..processors.saving import MODULE, auto_map, covers
from .cards import card_for, inherited
from .checkpoints import Checkpoint, budget_settings, pixel_budget, settings_of, source_kind
from .export_check import check_export
from .presets import PRESETS
from .processor_files import (
    CARD,
    IMAGE_CONFIG,
    NESTED_CONFIG,
    TOKENIZERS,
    VIDEO_CONFIG,
    Configs,
    copies_of,
    download,
    processor_files,
    read_configs,
)

# With images pointed at remote code, video would follow, so its own config has to be there first.
_CONFIGS = VIDEO_CONFIG, IMAGE_CONFIG, NESTED_CONFIG
_EARLIER_CODE = "portable.py"  # of the exports of 0.1.0 and 0.2.0
_PROCESSOR_AUTO_CLASSES = ("AutoImageProcessor", "AutoVideoProcessor", "AutoProcessor")


def _refuse_other_code(source: str | Path, configs: Configs, in_place: bool) -> None:
    for config in [*configs.values(), *copies_of("image", configs), *copies_of("video", configs)]:
        for auto_class, target in dict(config.get("auto_map") or {}).items():
            stays = in_place and auto_class not in _PROCESSOR_AUTO_CLASSES
            if not stays and not str(target).startswith(f"{MODULE}.FastPatch"):
                raise ValueError(
                    f"{source} has remote code of its own ({target}), which an export would drop; "
                    "load it as it is, under hf_fastpatch.enable()"
                )


def _point_at_our_code(configs: Configs, image: Any, video: Any, new_budget: bool) -> None:
    if video is not None and not any(copies_of("video", configs)):
        # Upstream has built it from the images' settings.
        settings = copy.deepcopy(next(copies_of("image", configs)))
        left_out = "image_processor_type", "auto_map"
        configs[VIDEO_CONFIG] = {k: v for k, v in settings.items() if k not in left_out}
    for name, part in (("image", image), ("video", video)):
        for config in copies_of(name, configs) if part is not None else ():
            kind = f"{name}_processor_type"  # which is what loads without trust
            config[kind] = config.get(kind) or type(part).__name__
            if covers(part):
                config["auto_map"] = auto_map(part)
    for config in copies_of("image", configs) if new_budget else ():
        config.update(budget_settings(*pixel_budget(settings_of(image))))


def _write(folder: Path, files: dict[str, Path], configs: Configs, code: Files) -> None:
    folder.mkdir()
    for name, path in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)
    for name in configs.keys() & _CONFIGS:
        if name not in files or json.loads(files[name].read_bytes()) != configs[name]:
            (folder / name).write_text(json.dumps(configs[name], indent=2) + "\n", "utf-8")
    for name, content in code.items():
        (folder / name).write_bytes(content)


def _push(folder: Path, repo_id: str, private: bool) -> None:
    api = HfApi()
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    there = set(api.list_repo_files(repo_id)) - {".gitattributes"}
    here = {path.relative_to(folder).as_posix() for path in folder.rglob("*")}
    if there and not {LOADER} <= there <= {*here, _EARLIER_CODE}:
        raise ValueError(
            f"{repo_id} holds something other than an earlier export, which pushing would "
            "overwrite; push to a new repository"
        )
    api.upload_folder(
        repo_id=repo_id,
        folder_path=folder,
        commit_message="Export the processor",
        delete_patterns=sorted(there - here) or None,
    )


def _install(built: Path, folder: Path) -> None:
    """Each file is replaced whole, in an order that leaves the folder loadable at every step."""
    for name in (PACKAGE, LOADER):
        if (folder / name).exists() and b"hf_fastpatch" not in (folder / name).read_bytes():
            raise FileExistsError(f"{folder / name} is not from an export; rename it first")
    partial = folder / ".hf-fastpatch-partial"
    try:
        for name in (PACKAGE, LOADER, *_CONFIGS):
            new, old = built / name, folder / name
            if new.exists() and not (old.exists() and old.read_bytes() == new.read_bytes()):
                shutil.copyfile(new, partial)
                if old.exists():
                    shutil.copymode(old, partial)
                partial.replace(old)
    finally:
        partial.unlink(missing_ok=True)
    earlier = folder / _EARLIER_CODE
    if earlier.exists() and b"Hub exports carry this file unchanged" in earlier.read_bytes():
        earlier.unlink()


def _same_repo(push: str, source: str) -> bool:
    full_name = push if "/" in push else HfApi().get_full_repo_name(push)
    return full_name.lower() == source.lower()


def _destination(source: str | Path, kind: str, dest: str | Path | None, push: str | None) -> Path:
    if dest is None:
        raise ValueError("give a folder to export to, or export in place")
    dest = Path(dest).resolve()
    if dest.exists() and (not dest.is_dir() or any(dest.iterdir())):
        raise FileExistsError(f"{dest} exists and is not an empty folder; export to a new one")
    if kind == "folder" and dest.is_relative_to(Path(source).resolve()):
        raise ValueError(f"{dest} lies inside the source; export to a folder outside it")
    if push is not None:
        validate_repo_id(push)
        if kind == "hub" and _same_repo(push, str(source)):
            raise ValueError(f"{push} is the source; push to a new repository")
    return dest


def export(
    source: str | Path,
    dest: str | Path | None = None,
    push: str | None = None,
    *,
    in_place: bool = False,
    revision: str | None = None,
    private: bool = True,
    min_pixels: int | None = None,
    max_pixels: int | None = None,
    source_only: bool = False,
    wheels: Sequence[str | Path] = (),
) -> Path:
    """Write a processor repository to `dest`, a new or empty folder, and push it if asked.

    `source` is a checkpoint's folder or Hub id, or the name of a preset. It is only read, and its
    weights are left out. `private` applies to a repository that the push creates.
    With `in_place` there is no `dest`: the remote code is added to the folder `source` itself.

    The export carries this package, with the compiled core for this platform and those of any
    `wheels`. `source_only` leaves the core out.
    """
    code = code_files(source_only, wheels)
    kind = source_kind(source, revision)
    if in_place and (kind != "folder" or dest is not None or push is not None):
        raise ValueError(
            "an export in place takes a model's folder, and no destination or push; "
            "download a repository first, and upload it afterwards"
        )
    dest = Path(source).resolve() if in_place else _destination(source, kind, dest, push)

    if kind == "preset":
        folder, files, metadata = None, {}, {"license": "apache-2.0"}
        preset = copy.deepcopy(PRESETS[str(source)])
        configs = {IMAGE_CONFIG: preset.image, VIDEO_CONFIG: preset.video}
    else:
        folder = download(str(source), revision) if kind == "hub" else Path(source)
        configs = read_configs(files := processor_files(folder))
        metadata = inherited(folder / CARD, str(source) if kind == "hub" else None)
    _refuse_other_code(source, configs, in_place)
    checkpoint = Checkpoint(
        folder or source, min_pixels=min_pixels, max_pixels=max_pixels, name=str(source)
    )
    image = checkpoint.image
    try:
        video = checkpoint.any_video
    except (OSError, ValueError):
        if any(copies_of("video", configs)):
            raise
        video = None  # it serves images alone
    _point_at_our_code(configs, image, video, new_budget=bool(min_pixels or max_pixels))
    has_tokenizer = not files.keys().isdisjoint(TOKENIZERS)

    # Built aside, and pushed from there, so that a failure leaves nothing in the way of a retry.
    dest.parent.mkdir(parents=True, exist_ok=True)
    beside = None if in_place else dest.parent
    with tempfile.TemporaryDirectory(dir=beside, prefix=".export-") as scratch:
        _write(built := Path(scratch, "hf_fastpatch_export"), files, configs, code)
        check_export(built, checkpoint.name, image, video, folder if has_tokenizer else None)
        if in_place:
            _install(built, dest)
            return dest
        model_type = configs.get("config.json", {}).get("model_type", str(source))
        card = card_for(
            settings_of(image), model_type, metadata, push, has_tokenizer, platforms_in(code)
        )
        (built / CARD).write_text(card, "utf-8")
        if push:
            _push(built, push, private)
        dest.mkdir(exist_ok=True)
        for path in built.iterdir():
            path.rename(dest / path.name)
    return dest
