"""The ways of doing a workload that the benchmark compares."""

import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor
from workloads import IMAGE, WORKLOADS, Workload

import hf_fastpatch
from hf_fastpatch.engines import buffers
from hf_fastpatch.engines.native import core

Contender = Callable[[Any], Any]
RESIZERS = ("cykooz-resizer (resize only)", "Pillow (resize only)")
# Compiling takes about a minute for each set of shapes.
COMPILED_WORKLOADS = ("alpamayo-tensor", "photo")


def calling(name: str, processor: Any, ours: bool = False) -> Contender:
    kwargs = {**WORKLOADS[name].kwargs, "return_tensors": "pt"}

    def call(inputs: Any) -> torch.Tensor:
        if name == "vision-info":
            import qwen_vl_utils

            messages = [{"content": [{"image": image} for image in inputs]}]
            inputs, _ = (hf_fastpatch if ours else qwen_vl_utils).process_vision_info(messages)
        return next(iter(processor(inputs, **kwargs).values()))

    return call


def upstream_of(name: str) -> Contender:
    workload = WORKLOADS[name]
    return calling(name, workload.build(getattr(hf_fastpatch, workload.processor)._upstream))


def _with_variable(call: Contender, name: str, value: str) -> Contender:
    def forced(inputs: Any) -> Any:
        os.environ[name] = value
        try:
            return call(inputs)
        finally:
            del os.environ[name]

    return forced


def _without_pool(call: Contender) -> Contender:
    def fresh(inputs: Any) -> Any:
        saved = buffers._idle, buffers.POOL_BYTES
        buffers._idle, buffers.POOL_BYTES = {}, 0
        try:
            return call(inputs)
        finally:
            buffers._idle, buffers.POOL_BYTES = saved

    return fresh


def _on_one_thread(call: Contender) -> Contender:
    def alone(inputs: Any) -> Any:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return call(inputs)
        finally:
            torch.set_num_threads(threads)

    return alone


def _export_without_package(workload: Workload) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        hf_fastpatch.export("qwen3-vl", folder)
        sys.modules["hf_fastpatch"] = None  # type: ignore[assignment]
        cls = type(AutoImageProcessor.from_pretrained(folder, trust_remote_code=True))
        sys.modules["hf_fastpatch"] = hf_fastpatch
    assert not issubclass(cls, hf_fastpatch.FastPatchImageProcessor)
    return workload.build(cls)


def floor(inputs: list[Any], output_bytes: int) -> Contender:
    """One read of the input's bytes, or a decoding of its files, and a fill of a fresh output."""
    if isinstance(inputs[0], str):
        return lambda paths: (
            [Image.open(p).load() and 0 for p in paths],
            np.ones(output_bytes, "u1"),
        )
    sizes = (4 * i.width * i.height if isinstance(i, Image.Image) else i.nbytes for i in inputs)
    stand_in = np.ones(sum(sizes) // 8, np.uint64)
    return lambda _: (stand_in.max(), np.ones(output_bytes, "u1"))


def _resizers(size: tuple[int, int]) -> dict[str, Contender]:
    import cykooz_resizer as cykooz

    resizer = cykooz.Resizer()
    options = cykooz.ResizeOptions(cykooz.ResizeAlg.convolution(cykooz.FilterType.catmull_rom))

    def with_cykooz(image: Image.Image) -> Image.Image:
        result = Image.new("RGB", size[::-1])
        resizer.resize_pil(image, result, options)
        return result

    return {
        RESIZERS[0]: lambda images: list(map(with_cykooz, images)),
        RESIZERS[1]: lambda images: [image.resize(size[::-1]) for image in images],
    }


def contenders(name: str, inputs: list[Any], everything: bool) -> dict[str, Contender]:
    workload = WORKLOADS[name]
    processor = workload.build(getattr(hf_fastpatch, workload.processor))
    ours = calling(name, processor, ours=True)
    found = {"upstream": upstream_of(name), "ours": ours}
    if torch.get_num_threads() > 1:
        found["ours, one thread"] = _on_one_thread(ours)
    if not everything:
        return found
    found["ours, no pool"] = _without_pool(ours)
    if "avx2" in core.INSTRUCTION_SETS:
        found["ours, AVX2"] = _with_variable(ours, "HF_FASTPATCH_ISA", "avx2")
    found["ours, portable"] = _with_variable(ours, "HF_FASTPATCH_ENGINE", "portable")
    if workload.group == "images" and workload.processor == IMAGE:
        found["export without the package"] = calling(name, _export_without_package(workload))
        pillow_based = workload.build(hf_fastpatch.FastPatchImageProcessorPil._upstream)
        found["upstream, Pillow-based"] = calling(name, pillow_based)
        record = hf_fastpatch.explain(processor, inputs, **workload.kwargs)[0]
        fixed_size = not workload.new_input_each_turn and record.size != record.resized
        if fixed_size and isinstance(inputs[0], Image.Image):
            found |= _resizers(record.resized)
    if name in COMPILED_WORKLOADS:
        found["upstream, torch.compile"] = torch.compile(upstream_of(name))
    return found
