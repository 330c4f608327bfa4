"""The files that `run` writes, and `load_result`, which opens them."""

import json
import math
import os
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from .. import __version__
from ..common.equality import identical
from ..engines.engine import forced
from ..engines.native.core import core, instruction_set
from ..engines.outputs import allocate
from ..plan.plans import CPU
from ..sources.locations import utf8_name
from ..sources.views import tensor_view

FORMAT = "hf-fastpatch/1"
UINT8_FORMAT = "hf-fastpatch-uint8/1"  # its values are unnormalised, and come with lookup tables
Tensors = dict[str, torch.Tensor]
_SCRATCH = ".hf-fastpatch-"
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "U8": "uint8"}


class ResultHeader(NamedTuple):
    metadata: dict[str, str]
    dtype: str


def made_by() -> str:
    """The versions that a stored result records in its metadata."""
    return json.dumps({"hf_fastpatch": __version__, "transformers": transformers.__version__})


def as_dict(result: transformers.BatchFeature | torch.Tensor) -> dict[str, Any]:
    """A processor's result by key. That of Idefics is a plain tensor."""
    return {"pixel_values": result} if torch.is_tensor(result) else dict(result)


def values_key(keys: Collection[str]) -> str:
    """The key of the pixel values. Some video processors use the same key as for images."""
    return "pixel_values_videos" if "pixel_values_videos" in keys else "pixel_values"


def read_header(path: Path) -> ResultHeader | None:
    """A result's metadata and dtype. None if the file is missing, damaged or something else."""
    with (
        suppress(KeyError, OSError, SafetensorError),
        utf8_name(path) as name,
        safe_open(name, "pt") as file,
    ):
        metadata = file.metadata() or {}
        if metadata["format"] in (FORMAT, UINT8_FORMAT) and "settings" in metadata:
            values = file.get_slice(values_key(file.keys()))
            return ResultHeader(metadata, _DTYPES[values.get_dtype()])
    return None


def results_in(folder: Path) -> Iterator[tuple[Path, ResultHeader]]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(_SCRATCH)]
        for path in (Path(parent, name) for name in names if name.endswith(".safetensors")):
            if header := read_header(path):
                yield path, header


def holds(path: Path, tensors: Tensors) -> bool:
    """Whether the file holds exactly these tensors."""
    with utf8_name(path) as name:
        stored = load_file(name)
    return stored.keys() == tensors.keys() and all(
        identical(stored[key], tensors[key]) for key in tensors
    )


def _remove(scratch: Path) -> None:
    shutil.rmtree(scratch, ignore_errors=True)
    with suppress(OSError):
        scratch.with_suffix(".lock").unlink()


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """Make a locked folder for unfinished files, and remove any that a killed run left behind."""
    folder.mkdir(parents=True, exist_ok=True)
    for other in folder.glob(f"{_SCRATCH}*.partial"):
        with suppress(OSError), FileLock(other.with_suffix(".lock"), timeout=0):
            _remove(other)
    scratch = folder / f"{_SCRATCH}{uuid.uuid4().hex}.partial"
    try:
        with FileLock(scratch.with_suffix(".lock")):
            scratch.mkdir()
            (scratch / "empty").touch()
            yield scratch
    finally:
        _remove(scratch)


def ignores_case(scratch: Path) -> bool:
    """Whether the file system ignores case. `scratch_in` has made a file named "empty"."""
    return (scratch / "EMPTY").exists()


def write(target: Path, tensors: Tensors, metadata: dict[str, str], scratch: Path) -> None:
    """Write the file in `scratch` and then move it, so that `target` is never incomplete."""
    partial = scratch / uuid.uuid4().hex
    try:
        with utf8_name(scratch) as folder:
            save_file(tensors, Path(folder, partial.name), metadata)
        shutil.copymode(scratch / "empty", partial)  # safetensors ignores the umask
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _run_length(stored: torch.Tensor, levels: torch.Tensor, channels: torch.Tensor) -> int | None:
    """How many consecutive values belong to one channel. None if the channels do not alternate."""
    if levels[0].equal(levels[1]) and levels[0].equal(levels[2]):
        return stored.numel() // 3
    alternating = torch.arange(3, device=CPU).repeat_interleave(channels.numel() // 3)
    if channels.flatten().long().equal(alternating):
        return math.prod(stored.shape[-channels.ndim :]) // 3
    return None


def _normalised(stored: torch.Tensor, levels: torch.Tensor, channels: torch.Tensor) -> torch.Tensor:
    """`levels[channels, stored]`, computed by the compiled core where it can be."""
    isa, run = instruction_set(forced()), _run_length(stored, levels, channels)
    if isa is None or not run or levels.dtype != torch.float32:
        return levels[channels, stored.int()]
    out = allocate((1, stored.numel()), torch.float32, CPU)
    core.write_runs(isa, tensor_view(stored), run, tensor_view(levels), tensor_view(out))
    return out.view(stored.shape).detach()


def load_result(path: str | os.PathLike[str]) -> transformers.BatchFeature:
    """Open a result of `hf-fastpatch run`.

    Args:
        path: One of the safetensors files that the command wrote, in any release.

    Returns:
        What the processor returned with `return_tensors="pt"`. A result that was stored with
        `--dtype uint8` has its float32 values again, bit for bit.

    Example:
        After `hf-fastpatch run photos -o tensors --dtype uint8`:

        >>> from hf_fastpatch import load_result
        >>> result = load_result("tensors/one.png.safetensors")
        >>> list(result), result["pixel_values"].dtype
        (['pixel_values', 'image_grid_thw'], torch.float32)
    """
    if (header := read_header(Path(path))) is None:
        os.stat(path)  # raises a clearer error if the file is missing
        raise ValueError(
            f"{path} is not a whole result of `hf-fastpatch run`, or is of a later one"
        )
    with utf8_name(path) as name:
        tensors = load_file(name)
    key = values_key(tensors)
    if header.metadata["format"] == UINT8_FORMAT:
        tensors[key] = _normalised(tensors[key], tensors.pop("levels"), tensors.pop("channels"))
    order = json.loads(header.metadata.get("keys", "null")) or [key, *tensors]
    return transformers.BatchFeature({name: tensors[name] for name in order})
