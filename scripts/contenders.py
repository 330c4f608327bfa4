"""The ways of doing a workload that the benchmark compares."""

import json
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from workloads import WORKLOADS

import hf_fastpatch
from hf_fastpatch.engines.native import core
from hf_fastpatch.tools.results import values_key

Contender = Callable[[Any], Any]
RESIZERS = ("cykooz-resizer, resizing only", "Pillow, resizing only")
COMPARED_WORKLOADS = ("alpamayo-pil", "photo", "phone")
COMPILED_WORKLOAD = "photo"  # compiling takes about a minute


def calling(name: str, processor: Any) -> Contender:
    kwargs = {**WORKLOADS[name].kwargs, "return_tensors": "pt"}
    is_ours = hasattr(processor, "input_divisor")
    if name == "train-bytes" and is_ours:
        kwargs["input_divisor"] = 255

    def call(inputs: Any) -> torch.Tensor:
        if name == "train-bytes" and not is_ours:
            inputs = [frame.float() / 255 for frame in inputs]
        result = processor(inputs, **kwargs)
        return result[values_key(result)]

    return call


def upstream_of(name: str) -> Contender:
    return calling(name, WORKLOADS[name].build(WORKLOADS[name].upstream))


def _with_variable(call: Contender, name: str, value: str) -> Contender:
    def forced(inputs: Any) -> Any:
        os.environ[name] = value
        try:
            return call(inputs)
        finally:
            del os.environ[name]

    return forced


def _on_one_thread(call: Contender) -> Contender:
    def alone(inputs: Any) -> Any:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return call(inputs)
        finally:
            torch.set_num_threads(threads)

    return alone


def floor(inputs: list[Any], output_bytes: int) -> Contender:
    """One read of the input's bytes, and one fill of an output."""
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


def _rust_peer(processor: Any) -> Contender:
    import hf_processors_rs

    peer = hf_processors_rs.ImageProcessor.from_dict(json.loads(processor.to_json_string()))
    return lambda images: peer(images, "pt", torch.get_num_threads())


def _other_ways(name: str, processor: Any, inputs: list[Any]) -> dict[str, Contender]:
    workload = WORKLOADS[name]
    pillow_based = workload.build(hf_fastpatch.FastPatchImageProcessorPil._upstream)
    found = {
        "Upstream's Pillow-based processor": calling(name, pillow_based),
        **_resizers(hf_fastpatch.explain(processor, inputs)[0].resized),
    }
    if name == COMPILED_WORKLOAD:
        found["Upstream under torch.compile"] = torch.compile(upstream_of(name))
    return found


def contenders(name: str, inputs: list[Any], everything: bool) -> dict[str, Contender]:
    workload = WORKLOADS[name]
    processor = workload.build(workload.ours)
    ours = calling(name, processor)
    found = {"upstream": upstream_of(name), "ours": ours}
    if torch.get_num_threads() > 1:
        found["ours, one thread"] = _on_one_thread(ours)
    if everything and name == "CLIPImageProcessor":
        found["hf-processors-rs"] = _rust_peer(processor)
    if not everything or workload.group not in ("images", "video", "pillow", "training"):
        return found
    if "avx2" in core.INSTRUCTION_SETS[1:]:
        found["ours, AVX2"] = _with_variable(ours, "HF_FASTPATCH_ISA", "avx2")
    found["ours, portable"] = _with_variable(ours, "HF_FASTPATCH_ENGINE", "portable")
    return found | (_other_ways(name, processor, inputs) if name in COMPARED_WORKLOADS else {})
