"""`load_result`."""

import json
import math
import os
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import BatchFeature

from ..engines.engine import forced
from ..engines.memory.outputs import allocate
from ..engines.native.core import core, instruction_set
from ..plan.plans import CPU
from ..sources.names import utf8_name
from ..sources.views import tensor_view
from .results import UINT8_FORMAT, read_header, values_key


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
