"""The files that `run` writes, and `load_result`, which opens them."""

import json
import math
import os
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from transformers import BatchFeature

from ..common.equality import identical
from ..engines.engine import forced
from ..engines.native.core import core, instruction_set
from ..engines.outputs import allocate
from ..plan.plans import CPU
from ..sources.locations import utf8_name
from ..sources.views import tensor_view

FORMAT = "hf-fastpatch/1"
UINT8_FORMAT = "hf-fastpatch-uint8/1"  # its values have another meaning
_SCRATCH = ".hf-fastpatch-"
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "U8": "uint8"}


class Header(NamedTuple):
    metadata: dict[str, str]
    is_video: bool
    dtype: str


def values_key(keys: Collection[str]) -> str:
    """Some video classes use the name that images have."""
    return "pixel_values_videos" if "pixel_values_videos" in keys else "pixel_values"


def read_header(path: Path) -> Header | None:
    """None unless it is a whole result."""
    with (
        suppress(KeyError, OSError, SafetensorError),
        utf8_name(path) as name,
        safe_open(name, "pt") as file,
    ):
        metadata = file.metadata() or {}
        if metadata["format"] in (FORMAT, UINT8_FORMAT) and "settings" in metadata:
            values = file.get_slice(values_key(file.keys()))
            return Header(metadata, "video" in metadata, _DTYPES[values.get_dtype()])
    return None


def earlier_results(folder: Path) -> Iterator[tuple[Path, Header]]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(_SCRATCH)]
        for path in (Path(parent, name) for name in names if name.endswith(".safetensors")):
            if header := read_header(path):
                yield path, header


def holds(path: Path, tensors: dict[str, torch.Tensor]) -> bool:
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
    """A folder for unfinished files. Those of runs that were killed go; those of live runs stay."""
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
    return (scratch / "EMPTY").exists()


def write(
    target: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str], scratch: Path
) -> None:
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
    """How many values in a row have one channel's table, where the three take turns."""
    if levels[0].equal(levels[1]) and levels[0].equal(levels[2]):
        return stored.numel() // 3
    in_turns = torch.arange(3, device=CPU).repeat_interleave(channels.numel() // 3)
    if channels.flatten().long().equal(in_turns):
        return math.prod(stored.shape[-channels.ndim :]) // 3
    return None


def _normalised(stored: torch.Tensor, levels: torch.Tensor, channels: torch.Tensor) -> torch.Tensor:
    isa, run = instruction_set(forced()), _run_length(stored, levels, channels)
    if isa is None or not run or levels.dtype != torch.float32:
        return levels[channels, stored.int()]
    out = allocate((1, stored.numel()), torch.float32, CPU)
    core.write_runs(isa, tensor_view(stored), run, tensor_view(levels), tensor_view(out))
    return out.view(stored.shape).detach()


def load_result(path: str | os.PathLike[str]) -> BatchFeature:
    """A result of `hf-fastpatch run`, as the processor gave it with `return_tensors="pt"`.

    One that was stored with `--dtype uint8` has its float32 values again, bit for bit.
    """
    if (header := read_header(Path(path))) is None:
        os.stat(path)  # its error says more, for a file that is missing
        raise ValueError(
            f"{path} is not a whole result of `hf-fastpatch run`, or is of a later one"
        )
    with utf8_name(path) as name:
        tensors = load_file(name)
    key = values_key(tensors)
    if header.metadata["format"] == UINT8_FORMAT:
        tensors[key] = _normalised(tensors[key], tensors.pop("levels"), tensors.pop("channels"))
    order = json.loads(header.metadata.get("keys", "null")) or [key, *tensors]
    return BatchFeature({name: tensors[name] for name in order})
