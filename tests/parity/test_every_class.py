"""Every image and video processor that the installed transformers has, against its own result."""

import copy
import os
import random
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers.models
from PIL import Image
from support import ARRAY_LAYOUTS, TRANSFORMERS, counted, noise
from transformers import BaseImageProcessor, BaseVideoProcessor

import hf_fastpatch
from hf_fastpatch.processors.class_state import state_of

pytestmark = pytest.mark.filterwarnings("ignore")
ROUNDS = max(1, int(os.environ.get("HF_FASTPATCH_TEST_EXAMPLES", 40)) // 40)
MODULES = sorted(
    f"{path.parent.name}.{path.stem}"
    for kind in ("image", "video")
    for path in Path(transformers.models.__file__).parent.glob(f"*/{kind}_processing_*.py")
)

# These tables go by a class's name, less its back end's suffix.
TAKE_PAIRS = {f"{model}ImageProcessor" for model in ("EfficientLoFTR", "LightGlue", "SuperGlue")}
# What a class cannot run without, from a frame: its settings, and a call's keywords.
NEEDS = {
    # The published size. The default one does not divide the default canvases.
    "LlavaNextImageProcessor": lambda _: ({"size": {"shortest_edge": 336}, "crop_size": 336}, {}),
    "Ernie4_5_VLMoeVideoProcessor": lambda frame: ({"draw_on_frames": False}, {}),
    "ImageGPTImageProcessor": lambda frame: ({"clusters": frame[0, :8] / 127.5 - 1}, {}),
    "LayoutLMv2ImageProcessor": lambda frame: ({"apply_ocr": False}, {}),
    "LayoutLMv3ImageProcessor": lambda frame: ({"apply_ocr": False}, {}),
    "NemotronH_Omni_Reasoning_V3VideoProcessor": lambda frame: (
        {"norm_mean": [0.4, 0.5, 0.6], "norm_std": [0.2, 0.3, 0.4]},
        {},
    ),
    "VitMatteImageProcessor": lambda frame: ({}, {"trimaps": [frame[..., 0].copy()]}),
    "VitPoseImageProcessor": lambda frame: ({}, {"boxes": [[[2.0, 3.0, 90.0, 120.0]]]}),
}
# Upstream raises at their defaults, so only the error is compared.
CANNOT_RUN = {"TimmWrapperImageProcessor"}  # needs timm, and a checkpoint's settings
if TRANSFORMERS < (5, 4):
    CANNOT_RUN |= {
        *("ChineseCLIPImageProcessor", "DonutImageProcessor", "OneFormerImageProcessor"),
        *("PerceptionLMImageProcessor", "Swin2SRImageProcessor", "VitMatteImageProcessor"),
    }
# They are on neither back end, and use none of the shared steps.
OWN_STEPS = {"Emu3ImageProcessor", "VideoLlavaImageProcessor", "VivitImageProcessor"}


def name_of(cls):
    return cls.__name__.removesuffix("Pil").removesuffix("Fast")


def classes_in(name):
    try:
        module = import_module(f"transformers.models.{name}")
    except ImportError as error:
        pytest.skip(str(error))
    return [
        cls
        for cls in vars(module).values()
        if isinstance(cls, type) and cls.__module__ == module.__name__
        if issubclass(cls, BaseImageProcessor | BaseVideoProcessor)
    ]


def frozen(value, strides=False):
    """What a caller can tell of a result, in a form that `==` compares."""
    if isinstance(value, torch.Tensor):
        data = value.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        return type(value), value.dtype, value.shape, strides and value.stride(), data
    if isinstance(value, np.ndarray) and value.dtype != object:
        return type(value), value.dtype, value.shape, strides and value.strides, value.tobytes()
    if isinstance(value, Image.Image):
        return value.mode, value.size, value.tobytes()
    if hasattr(value, "keys"):
        return type(value), [(key, frozen(item, strides)) for key, item in value.items()]
    if isinstance(value, list | tuple | np.ndarray):
        return type(value), [frozen(item, strides) for item in value]
    return repr(value)


def outcome(cls, settings, inputs, options):
    """The result or the error, of a processor and arguments that no other call has touched."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):  # some classes draw masks
        seed(0)
    try:
        result = cls(**copy.deepcopy(settings))(inputs, **copy.deepcopy(options))
    except Exception as error:
        return error
    return frozen(result, strides=state_of(cls) is None)


def compare(cls, settings, inputs, options):
    """Upstream's outcome, and the engines that ran for ours."""
    expected, before = outcome(cls, settings, inputs, options), frozen(inputs)
    with hf_fastpatch.enable():
        actual, records = counted(lambda: outcome(cls, settings, inputs, options))
    # An assertion on the values themselves would print megabytes.
    is_untouched, is_same = frozen(inputs) == before, actual == expected
    assert is_untouched, cls.__name__
    if not isinstance(expected, Exception):
        if isinstance(actual, Exception):
            raise actual
        assert is_same, (cls.__name__, options)
    elif isinstance(actual, Exception) or state_of(cls) is None:  # a fused class may accept more
        assert isinstance(actual, type(expected)), (cls.__name__, options, expected, actual)
    return expected, {engine for _, engine, _ in records}


def is_video(cls):
    return issubclass(cls, BaseVideoProcessor)


def pixels(draw, fewest, most):
    size = draw.randint(fewest, most), draw.randint(fewest, most)
    return noise(*size, 3, seed=draw.getrandbits(16))


def video_of(draw, frame):
    return np.stack([np.roll(frame, shift, 1) for shift in range(draw.choice([2, 4]))])


def ordinary(draw, cls):
    """Settings, inputs and keywords, for RGB images that are large enough for every step."""
    frame = pixels(draw, 445, 500)
    settings, options = NEEDS.get(name_of(cls), lambda frame: ({}, {}))(frame)
    if not is_video(cls):
        images = [Image.fromarray(frame)] * (1 + (name_of(cls) in TAKE_PAIRS))
        return settings, images, {**options, "return_tensors": "pt"}
    frames = [Image.fromarray(frame) for frame in video_of(draw, frame)]
    return settings, [frames], {**options, "do_sample_frames": False, "return_tensors": "pt"}


def any_image(draw):
    frame = pixels(draw, *draw.choice([(8, 200), (330, 560), (440, 560)]))
    if draw.random() < 0.5:
        return ARRAY_LAYOUTS[draw.choice(list(ARRAY_LAYOUTS))](frame)
    mode = draw.choice(["RGB", "RGB", "RGB", "L", "RGBA", "P", "CMYK"])
    if mode == "RGBA":
        return Image.fromarray(np.dstack([frame, frame[::-1, :, 0]]))
    return Image.fromarray(frame).convert(mode, dither=Image.Dither.NONE)


def any_video(draw):
    video = video_of(draw, pixels(draw, *draw.choice([(8, 200), (440, 480)])))
    forms = [
        lambda: video,
        lambda: torch.from_numpy(video) if TRANSFORMERS >= (5, 0) else video,  # 4.57 misreads it
        lambda: torch.from_numpy(video).permute(0, 3, 1, 2),
        lambda: torch.from_numpy(video).permute(0, 3, 1, 2).contiguous(),
        lambda: [Image.fromarray(frame) for frame in video],
    ]
    return draw.choice(forms)()


def unusual(draw, cls):
    choices = {
        "resample": [0, 1, 2, 3, Image.Resampling.BICUBIC],
        "do_rescale": [True, False],
        "do_normalize": [True, False],
        "do_convert_rgb": [True, False],
        "rescale_factor": [1 / 127.5, 0.3],
        "image_mean": [0.4, [draw.random() for _ in range(3)]],
        "image_std": [0.3, [draw.uniform(0.1, 2) for _ in range(3)]],
    }
    options = {name: draw.choice(choices[name]) for name in draw.sample(list(choices), 2)}
    options["return_tensors"] = draw.choice(["pt", "pt", None])
    if is_video(cls):
        return [any_video(draw)], {**options, "do_sample_frames": False}
    count = 2 if name_of(cls) in TAKE_PAIRS else draw.choice([1, 1, 2])
    return [any_image(draw) for _ in range(count)], options


def engines_for(cls):
    # That one adds an output where no dry run sees it, so the conformance check turns it down.
    if state_of(cls) is not None and cls.__name__ != "VideoLlama3ImageProcessorFast":
        return {"native"}
    # Before 5.4, every class that is based on Pillow has a whole `preprocess` of its own.
    is_old = TRANSFORMERS < (5, 4) and not (is_video(cls) or cls.__name__.endswith("Fast"))
    if is_old and cls.__name__.startswith(("InstructBlipVideo", "LlavaNextVideo")):
        return {"steps"}  # they stack their frames by the shared step
    if is_old and cls.__name__.startswith("Mask"):
        return set()  # they have a whole `__call__` of their own, too
    return {"upstream" if is_old or name_of(cls) in OWN_STEPS else "steps"}


def test_the_sweep_finds_the_modules():
    assert len(MODULES) > 150


@pytest.mark.parametrize("module", MODULES)
@pytest.mark.sweep(keep_one_in=7)
def test_a_class_gives_upstreams_bytes_on_its_tier(module):
    for cls in classes_in(module):
        draw = random.Random(cls.__name__)
        settings, inputs, options = ordinary(draw, cls)
        expected, engines = compare(cls, settings, inputs, options)
        if isinstance(expected, Exception):
            assert name_of(cls) in CANNOT_RUN, f"{cls.__name__}: {expected!r}"
        else:
            assert engines == engines_for(cls), cls.__name__
        for _ in range(0 if engines == {"upstream"} else ROUNDS):
            inputs, changes = unusual(draw, cls)
            compare(cls, settings, inputs, options | changes)
