"""`export`: makes a processor repository, or a model's own folder, load us as remote code."""

import copy
import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from huggingface_hub import HfApi
from huggingface_hub.utils import validate_repo_id
from transformers import AutoImageProcessor, AutoProcessor, AutoVideoProcessor

from ..attach.switching import enable
from ..bundle.packing import LOADER, PACKAGE, Files, code_files, platforms_in
from ..common.equality import identical
from ..processors.configs import budget_settings, pixel_budget, settings_of
from ..processors.saving import MODULE, auto_map, derives_from_our_class
from ..scope import upstream_only
from .cards import card_for, inherited_metadata
from .checkpoints import (
    Checkpoint,
    MediaProcessor,
    differing_settings,
    reporting,
    source_kind,
    upstream_equivalent,
)
from .presets import PRESETS
from .processor_files import (
    CARD,
    IMAGE_CONFIG,
    NESTED_CONFIG,
    TOKENIZERS,
    VIDEO_CONFIG,
    Configs,
    configs_for,
    download,
    processor_files,
    read_configs,
)

# An export in place writes them in this order. A video processor without a config of its own uses
# that of images, and would load the wrong remote class from it.
_CONFIGS = VIDEO_CONFIG, IMAGE_CONFIG, NESTED_CONFIG
_EARLIER_CODE = "portable.py"  # a file that only the exports of 0.1.0 and 0.2.0 have
_PROCESSOR_AUTO_CLASSES = ("AutoImageProcessor", "AutoVideoProcessor", "AutoProcessor")


def _refuse_other_code(source: str | Path, configs: Configs, in_place: bool) -> None:
    for config in [
        *configs.values(),
        *configs_for("image", configs),
        *configs_for("video", configs),
    ]:
        for auto_class, target in dict(config.get("auto_map") or {}).items():
            stays = in_place and auto_class not in _PROCESSOR_AUTO_CLASSES
            if not stays and not str(target).startswith(f"{MODULE}.FastPatch"):
                raise ValueError(
                    f"{source} has remote code of its own ({target}), which an export would drop; "
                    "load it as it is, under hf_fastpatch.enable()"
                )


def _point_at_our_code(
    configs: Configs, image: MediaProcessor, video: MediaProcessor | None, new_budget: bool
) -> None:
    if video is not None and not any(configs_for("video", configs)):
        # The source has no video config, so upstream built that processor from the image config.
        settings = copy.deepcopy(next(configs_for("image", configs)))
        left_out = "image_processor_type", "auto_map"
        configs[VIDEO_CONFIG] = {k: v for k, v in settings.items() if k not in left_out}
    for name, processor in (("image", image), ("video", video)):
        for config in configs_for(name, configs) if processor is not None else ():
            kind = f"{name}_processor_type"  # this class is loaded if remote code is not trusted
            config[kind] = config.get(kind) or type(processor).__name__
            if derives_from_our_class(processor):
                config["auto_map"] = auto_map(processor)
    for config in configs_for("image", configs) if new_budget else ():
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


def _compare_processors(exported: MediaProcessor, source: MediaProcessor) -> None:
    name = type(source).__name__
    if names := differing_settings(settings_of(exported), settings_of(source)):
        raise ValueError(f"its {name} differs in {', '.join(names)}")
    if not derives_from_our_class(source):
        return
    pixels = np.random.default_rng(0).integers(0, 256, (4, 75, 101, 3), np.uint8)
    is_video = source._family.is_video
    kwargs = {"do_resize": True, "input_data_format": "channels_last", "return_tensors": "pt"}
    kwargs |= {"do_sample_frames": False} if is_video else {}
    inputs = [pixels if is_video else pixels[0]]
    expected = upstream_only(lambda: upstream_equivalent(source)(inputs, **kwargs))
    if not identical(exported(inputs, **kwargs), expected):
        raise ValueError(f"its {name} gives other values")


def _text_settings(folder: Path) -> dict[str, object]:
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    tokenizer = getattr(processor, "tokenizer", processor)
    return {
        "class": type(processor),
        "chat template": getattr(processor, "chat_template", None),
        "vocabulary": tokenizer.get_vocab() if hasattr(tokenizer, "get_vocab") else None,
    }


def _check_export(
    built: Path, name: str, image: MediaProcessor, video: MediaProcessor | None, source: Path | None
) -> None:
    """Load the finished export as its users will, and compare it with its source.

    `source` is the source's folder, if that has a tokenizer. No remote code but ours is run.
    """
    with enable():
        with reporting(f"transformers cannot load the processor of {name}"):
            expected = _text_settings(source) if source else {}
        with reporting(f"nothing was exported, because the export would not equal {name}"):
            for auto, processor in ((AutoImageProcessor, image), (AutoVideoProcessor, video)):
                for trust in (
                    {False, derives_from_our_class(processor)} if processor is not None else ()
                ):
                    loaded = auto.from_pretrained(built, trust_remote_code=trust)
                    if trust and not type(loaded).__name__.startswith("FastPatch"):
                        raise ValueError(f"{auto.__name__} does not load its remote code")
                    _compare_processors(loaded, processor)
            for what, value in _text_settings(built).items() if source else ():
                if value != expected[what]:
                    raise ValueError(f"its {what} differs")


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
    """Replace each file atomically, in an order that keeps the folder loadable throughout."""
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
    """Make a processor repository that loads hf_fastpatch's processors as remote code.

    The export includes this package, so its users need not install it. Before anything is written,
    the export is loaded and compared with its source.

    Args:
        source: A checkpoint's folder, a Hub id or the name of a preset. Its weights are left out.
        dest: A new or empty folder. Leave it out with `in_place`.
        push: The id of a Hub repository to upload the export to.
        in_place: Add the remote code to the folder `source`, which is otherwise only read.
        revision: A branch, tag or commit, if `source` is a Hub id.
        private: Whether a repository that `push` creates is private.
        min_pixels: The fewest pixels of a resized image, in place of the source's setting.
        max_pixels: The most pixels of a resized image, in place of the source's setting.
        source_only: Leave out the compiled core. By default, this platform's is included.
        wheels: Wheels of this same source, whose compiled cores are included too.

    Returns:
        The absolute path of the export's folder.

    Example:
        >>> from transformers import AutoImageProcessor
        >>> from hf_fastpatch import export
        >>> folder = export("Qwen/Qwen3-VL-2B-Instruct", "fast-processor")
        >>> processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=True)
        >>> type(processor).__name__
        'FastPatchQwen2VLImageProcessorFast'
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
        metadata = inherited_metadata(folder / CARD, str(source) if kind == "hub" else None)
    _refuse_other_code(source, configs, in_place)
    checkpoint = Checkpoint(
        folder or source, min_pixels=min_pixels, max_pixels=max_pixels, name=str(source)
    )
    image = checkpoint.image
    try:
        video = checkpoint.video_of_any_class
    except (OSError, ValueError):
        if any(configs_for("video", configs)):
            raise
        video = None  # the model takes only images
    _point_at_our_code(configs, image, video, new_budget=bool(min_pixels or max_pixels))
    has_tokenizer = not files.keys().isdisjoint(TOKENIZERS)

    # The export is built in a temporary folder, so that a failure leaves nothing to block a retry.
    dest.parent.mkdir(parents=True, exist_ok=True)
    beside = None if in_place else dest.parent
    with tempfile.TemporaryDirectory(dir=beside, prefix=".export-") as scratch:
        _write(built := Path(scratch, "hf_fastpatch_export"), files, configs, code)
        _check_export(built, checkpoint.name, image, video, folder if has_tokenizer else None)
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
