"""The benchmark's workloads. Pixels are noise: no engine's speed depends on their values."""

import copy
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from PIL import Image

from hf_fastpatch.hub.presets import PRESETS
from hf_fastpatch.processors import classes
from hf_fastpatch.processors.compat import class_of
from hf_fastpatch.processors.families import FAMILIES

QWEN2, QWEN3, ALPAMAYO = (PRESETS[name].image for name in ("qwen2-vl", "qwen3-vl", "alpamayo"))
PHONE = {**QWEN2, "max_pixels": 1003520}
VIDEO = {**PRESETS["qwen3-vl"].video, "size": {"shortest_edge": 4096, "longest_edge": 12582912}}
ALL_FRAMES = {"do_sample_frames": False}


class Workload(NamedTuple):
    group: str
    processor: str  # the name of our class
    config: dict[str, Any]
    make: Callable[[], Any]
    kwargs: dict[str, Any] = {}  # noqa: RUF012
    new_input_each_turn: bool = False

    def inputs(self, turn: int = 0) -> Any:
        global _seeds
        _seeds = itertools.count(1000 * turn)
        return self.make()

    @property
    def ours(self) -> Any:
        """A class that is not fused has no subclass of ours, and is called under `enable()`."""
        return getattr(transformers if self.group == "steps" else classes, self.processor)

    @property
    def upstream(self) -> Any:
        return getattr(self.ours, "_upstream", self.ours)

    def build(self, cls: Any) -> Any:
        return cls(**copy.deepcopy(self.config))


_seeds = itertools.count()


def noise(*shape: int) -> NDArray[np.uint8]:
    return np.random.default_rng(next(_seeds)).integers(0, 256, shape, np.uint8)


def pillow(count: int, height: int, width: int) -> Callable[[], list[Image.Image]]:
    return lambda: [Image.fromarray(noise(height, width, 3)) for _ in range(count)]


def tensors() -> list[torch.Tensor]:
    return [torch.from_numpy(noise(3, 1080, 1920)) for _ in range(16)]


def ragged() -> list[Image.Image]:
    sides = np.random.default_rng(next(_seeds)).integers(200, 1401, (32, 2))
    return [Image.fromarray(noise(height, width, 3)) for height, width in sides]


IMAGE, PIL = "FastPatchImageProcessor", "FastPatchImageProcessorPil"
CLIP = "FastPatchQwen3VLVideoProcessor"
WORKLOADS = {
    "alpamayo-tensor": Workload("images", IMAGE, ALPAMAYO, tensors),
    "alpamayo-pil": Workload("images", IMAGE, ALPAMAYO, pillow(16, 1080, 1920)),
    "photo": Workload("images", IMAGE, QWEN2, pillow(1, 1365, 2048)),
    "phone": Workload("images", IMAGE, PHONE, pillow(1, 3024, 4032)),
    "small": Workload("images", IMAGE, QWEN2, pillow(1, 480, 640)),
    "ragged": Workload("images", IMAGE, QWEN3, ragged, new_input_each_turn=True),
    "aligned": Workload("images", IMAGE, QWEN3, pillow(4, 1024, 1024), {"do_resize": False}),
    "serving": Workload(
        "images", IMAGE, QWEN3, pillow(1, 1080, 1920), {"do_rescale": False, "do_normalize": False}
    ),
    "clip": Workload("video", CLIP, VIDEO, lambda: [noise(32, 720, 1280, 3)], ALL_FRAMES),
    "clip-float": Workload(
        "video",
        CLIP,
        VIDEO,
        lambda: [torch.from_numpy(noise(32, 3, 448, 768)).float()],
        {**ALL_FRAMES, "do_resize": False},
    ),
    "train-float": Workload(
        "video", IMAGE, ALPAMAYO, lambda: [t / 255 for t in tensors()], {"do_rescale": False}
    ),
    "pil-photo": Workload("pillow", PIL, QWEN2, pillow(1, 1365, 2048)),
    "pil-alpamayo": Workload("pillow", PIL, ALPAMAYO, pillow(16, 1080, 1920)),
    "train-bytes": Workload("training", IMAGE, ALPAMAYO, tensors, {"do_rescale": False}),
}
WORKLOADS |= {
    cls.__name__: Workload("families", cls.__name__, {}, pillow(1, 1080, 1920))
    for family in FAMILIES
    for library in ("torch", "pillow")
    if not (family.is_video or family.planar) and (cls := class_of(family, library))
}
_PLANES = ["CLIP", "ViT", "Siglip", "Bit", "ConvNext", "DINOv3ViT", "Gemma3", "Sam2", "Sam3"]
_PLANES += ["RTDetr", "Pixtral", "VideoMAE"]
_CLASSES = {
    "planes": [*(f"{model}ImageProcessor" for model in _PLANES), "VJEPA2VideoProcessor"],
    "steps": [f"{m}ImageProcessor" for m in ("Idefics2", "Ovis2", "Aria", "MaskFormer", "Donut")],
}
WORKLOADS |= {
    name: Workload(group, name, {}, pillow(4, 1080, 1920))
    for group, names in _CLASSES.items()
    for name in names
}
WORKLOADS |= {
    f"{name}, VGA": Workload("planes-vga", name, {}, pillow(1, 480, 640))
    for name in _CLASSES["planes"]
}
