"""Records what a tool feeds its model, and the CPU time that it takes to prepare.

It is the `sitecustomize` of the tool's processes, with and without `exec`, and changes no value.
"""

import hashlib
import json
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import dataloader
from torch.utils.data._utils import fetch


def record(topic: str, value: Any) -> None:
    with open(os.environ["PROBE_LOG"], "a") as log:
        log.write(json.dumps([topic, value]) + "\n")


def digests(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from digests(item, f"{path}/{key}")
    elif isinstance(value, torch.Tensor):
        data = value.detach().contiguous().view(-1).view(torch.uint8).numpy().data
        yield path, f"{value.dtype} {list(value.shape)} {hashlib.sha256(data).hexdigest()}"
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from digests(item, f"{path}/{index}")
    elif isinstance(value, str | int | float):
        yield path, repr(value)


def medium(inputs: Mapping[str, Any]) -> str:
    return "video" if "pixel_values_videos" in inputs.get("multi_modal_inputs", inputs) else "photo"


def watch_loaders() -> None:
    """A sample's time runs until the worker's next one starts, so that sending it counts."""
    fetch_batch, next_batch = (
        fetch._MapDatasetFetcher.fetch,
        dataloader._BaseDataLoaderIter.__next__,
    )
    previous: list[tuple[str, float]] = []

    def timed(*args: Any) -> Any:
        now = time.process_time()
        if previous:
            topic, start = previous.pop()
            record(topic, now - start)
        batch = fetch_batch(*args)
        previous.append((medium(batch), now))
        return batch

    def recorded(*args: Any) -> Any:
        batch = next_batch(*args)
        record("inputs", dict(digests(batch)))
        return batch

    fetch._MapDatasetFetcher.fetch = timed  # type: ignore[method-assign]
    dataloader._BaseDataLoaderIter.__next__ = recorded  # type: ignore[method-assign, assignment]


def watch_chat_template() -> None:
    from transformers import ProcessorMixin

    apply = ProcessorMixin.apply_chat_template

    def timed(*args: Any, **kwargs: Any) -> Any:
        start = time.process_time()
        inputs = apply(*args, **kwargs)
        record(medium(inputs), time.process_time() - start)
        record("inputs", dict(digests(inputs)))
        return inputs

    ProcessorMixin.apply_chat_template = timed


def record_positions(module: torch.nn.Module, args: tuple[Any, ...]) -> None:
    if type(module).__name__.endswith("TextRotaryEmbedding") and len(args) > 1:
        record("positions", dict(digests(args[1])))


if __name__ == "sitecustomize":  # a tool's script may import it too, to record for itself
    torch.nn.modules.module.register_module_forward_pre_hook(record_positions)
    if os.environ["PROBE_TOOL"] == "serve":
        watch_chat_template()
    else:
        watch_loaders()
