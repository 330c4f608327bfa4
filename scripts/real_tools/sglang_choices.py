"""What SGLang's checks of a processor choose. Arguments: route, checkpoint, photos."""

import os
import sys
from unittest import mock

from PIL import Image
from probe import digests, record
from sglang.srt.multimodal import exact_gpu_image_preprocess as exact_gpu
from sglang.srt.rust_server import multimodal as rust
from sglang.srt.utils.hf_transformers_patches import apply_all_hf_patches
from transformers import AutoImageProcessor, AutoProcessor

import hf_fastpatch


def full_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def observe(route: str, checkpoint: str, photos: list[Image.Image], backend: str) -> None:
    processor = AutoProcessor.from_pretrained(checkpoint)
    if backend == "pil":  # which no video processor has
        processor.image_processor = AutoImageProcessor.from_pretrained(checkpoint, backend=backend)
    if route == "swap_in":
        processor = hf_fastpatch.swap_in(processor)
    chosen = exact_gpu.with_exact_gpu_image_preprocess(processor).image_processor
    (family,) = (family for family in rust.RUST_MM_FAMILIES if family.name == "qwen_vl")
    record("GPU class", full_name(chosen))
    record("Rust images", family.image_processors[type(processor.image_processor).__name__])
    record("Rust video", rust._video_processor_mismatch(processor.video_processor))
    record("cache identity", full_name(processor))
    for topic, image_processor in ("pixels", processor.image_processor), ("chosen pixels", chosen):
        record(topic, dict(digests(image_processor(photos, return_tensors="pt"))))

    if backend == "torchvision":  # its GPU kernel is in this step, so ours must not go around it
        with mock.patch.object(exact_gpu, "_preprocess", wraps=exact_gpu._preprocess) as step:
            chosen(photos[0])
        if not step.called:
            sys.exit("SGLang's own step did not run")


if __name__ == "__main__":
    route, checkpoint, *paths = sys.argv[1:]
    if route == "enable":
        hf_fastpatch.enable()
    elif route == "plugin":
        from hf_fastpatch.attach.switching import vllm_plugin

        os.environ["HF_FASTPATCH_VLLM"] = "1"
        vllm_plugin()
    apply_all_hf_patches()  # as its server does before it loads anything
    for backend in ("torchvision", "pil"):
        observe(route, checkpoint, [Image.open(path) for path in paths[:2]], backend)
    native = any(row.engine == "native" for row in hf_fastpatch.stats())
    if route != "compare" and native != (route != "plain"):
        sys.exit(f"other engines ran:\n{hf_fastpatch.stats()}")
