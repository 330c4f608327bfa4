"""Records what a tool feeds its model.

It is the `sitecustomize` of the tool's processes, with and without `exec`, and changes no value.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import dataloader


def record(topic: str, value: Any) -> None:
    with open(os.environ["PROBE_LOG"], "a") as log:
        log.write(json.dumps([topic, value]) + "\n")


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor) and value.is_nested:
        value = value.unbind()
    elif type(value).__name__ == "NonTensorStack":  # in which verl's collator puts the pixels
        value = value.tolist()
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{path}/{key}")
    else:
        yield path, value


def digests(batch: Any) -> Iterator[tuple[str, str]]:
    for path, value in leaves(batch):
        if isinstance(value, torch.Tensor):
            data = value.detach().contiguous().view(-1).view(torch.uint8).numpy().data
            yield path, f"{value.dtype} {list(value.shape)} {hashlib.sha256(data).hexdigest()}"
        elif isinstance(value, str | int | float):
            yield path, repr(value)


def watch_loaders() -> None:
    next_batch = dataloader._BaseDataLoaderIter.__next__

    def recorded(*args: Any) -> Any:
        batch = next_batch(*args)
        record("inputs", dict(digests(batch)))
        return batch

    dataloader._BaseDataLoaderIter.__next__ = recorded  # type: ignore[method-assign, assignment]


def watch_chat_template() -> None:
    from transformers import ProcessorMixin

    apply = ProcessorMixin.apply_chat_template

    def recorded(*args: Any, **kwargs: Any) -> Any:
        inputs = apply(*args, **kwargs)
        record("inputs", dict(digests(inputs)))
        return inputs

    ProcessorMixin.apply_chat_template = recorded


def record_positions(module: torch.nn.Module, args: tuple[Any, ...]) -> None:
    if type(module).__name__.endswith("TextRotaryEmbedding") and len(args) > 1:
        record("positions", dict(digests(args[1])))


if __name__ == "sitecustomize":  # a tool's script may import it too, to record for itself
    torch.nn.modules.module.register_module_forward_pre_hook(record_positions)
    if os.environ["PROBE_TOOL"] == "serve":
        watch_chat_template()
    else:
        watch_loaders()
