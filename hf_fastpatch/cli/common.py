"""What the commands share: finding files, and building processors from the settings options."""

import argparse
import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

import hf_fastpatch

from ..integrations.checkpoints import our_video_class, read_checkpoint

_VIDEO_SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm"}
# Pictures that Pillow opens only with a plugin. Reporting them beats passing over them in silence.
_PLUGIN_SUFFIXES = {".heic", ".heif", ".jxl"}
# Pillow claims these, but they are seldom pictures.
_DATA_SUFFIXES = {".bufr", ".grib", ".h5", ".hdf", ".pdf"}
# Decoders raise RuntimeError for a broken video; a missing decoder is an ImportError.
BAD_FILE = (ImportError, OSError, RuntimeError, ValueError)


class Found(NamedTuple):
    path: Path
    relative: Path  # to the folder that the user named


def is_video(path: Path) -> bool:
    return path.suffix.lower() in _VIDEO_SUFFIXES


def find_files(paths: Sequence[Path]) -> list[Found]:
    """Named files as they are, and the images and videos within folders, hidden ones aside."""
    known = {*Image.registered_extensions(), *_VIDEO_SUFFIXES, *_PLUGIN_SUFFIXES} - _DATA_SUFFIXES
    found: dict[Path, Found] = {}
    for named in paths:
        inside = [Found(named, Path(named.name))]
        if named.is_dir():
            everything = (Found(path, path.relative_to(named)) for path in sorted(named.rglob("*")))
            inside = [
                Found(path, relative)
                for path, relative in everything
                if path.suffix.lower() in known and not path.is_dir()
                if not any(part.startswith(".") for part in relative.parts)
            ]
            if not inside:
                raise FileNotFoundError(f"{named} holds no images or videos")
        for file in inside:
            found.setdefault(file.path.absolute(), file)
    return list(found.values())


class Processors:
    """Ours and upstream's, for images and for video, with the settings that the options name."""

    def __init__(self, args: argparse.Namespace, default: str = "qwen3-vl") -> None:
        self.name = args.model or args.preset or default
        checkpoint = read_checkpoint(self.name)
        checkpoint.set_image_budget(args.min_pixels, args.max_pixels)
        suffix = "Pil" if getattr(args, "pillow", False) else ""
        video = checkpoint.video_configs[0]
        self._kinds = {
            False: (f"FastPatchImageProcessor{suffix}", checkpoint.image_configs[0]),
            True: (our_video_class(video), video),
        }
        self._built: dict[tuple[bool, bool], Any] = {}

    def get(self, video: bool = False, upstream: bool = False) -> Any:
        if (video, upstream) not in self._built:
            name, config = self._kinds[video]
            if name is None:
                raise ValueError(f"{self.name} has no Qwen-VL video processor")
            ours = getattr(hf_fastpatch, name)
            cls = ours._upstream if upstream else ours
            self._built[video, upstream] = cls(**copy.deepcopy(config))
        return self._built[video, upstream]
