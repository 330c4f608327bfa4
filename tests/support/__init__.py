"""Inputs and assertions that the tests share."""

import copy
import struct
import subprocess
import sys
import textwrap
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2.functional._geometry import _do_native_uint8_resize_on_cpu

import hf_fastpatch
from hf_fastpatch.hub.presets import PRESETS
from hf_fastpatch.processors.dispatch import plan_only

ROOT = Path(__file__).parents[2]
TRANSFORMERS = tuple(int(part) for part in transformers.__version__.split(".")[:2])
QWEN2, QWEN3, ALPAMAYO = (PRESETS[name].image for name in ("qwen2-vl", "qwen3-vl", "alpamayo"))
Fast, Pil = hf_fastpatch.FastPatchImageProcessor, hf_fastpatch.FastPatchImageProcessorPil
Video2 = hf_fastpatch.FastPatchQwen2VLVideoProcessor
Video3 = hf_fastpatch.FastPatchQwen3VLVideoProcessor


def stock_class(model):
    """Upstream's torchvision-based image processor."""
    return getattr(transformers, f"{model}ImageProcessor" + "Fast" * (TRANSFORMERS < (5, 4)))


Unfused = stock_class("MaskFormer")
VIDEO_CONFIGS = {Video2: PRESETS["qwen2-vl"].video, Video3: PRESETS["qwen3-vl"].video}
# Where torchvision takes bytes through floats, the kernel leaves bilinear to it (test_selfcheck).
INTEGER_BILINEAR = _do_native_uint8_resize_on_cpu(InterpolationMode.BILINEAR)
FILTERS = [Image.Resampling.BICUBIC, 3] + [Image.Resampling.BILINEAR, 2] * INTEGER_BILINEAR
TORCH_HAS_LANCZOS = _do_native_uint8_resize_on_cpu(InterpolationMode.LANCZOS)
FILTERS += [Image.Resampling.LANCZOS, 1] * TORCH_HAS_LANCZOS
OLDEST_TORCH = torch.__version__.startswith("2.6.")
# Upstream itself then fails on a URL, on a sampler that returns a tensor, and on some containers.
needs_later_torchcodec = pytest.mark.skipif(OLDEST_TORCH, reason="torch 2.6 has torchcodec 0.2")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
windows_only = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")


def ours(cls=Fast, config=None, **changes):
    """Ours and upstream's take a private copy of the settings, which upstream may change."""
    return cls(**copy.deepcopy({**(config or VIDEO_CONFIGS.get(cls, QWEN2)), **changes}))


def upstream(cls=Fast, config=None, **changes):
    return ours(cls._upstream, config or VIDEO_CONFIGS.get(cls, QWEN2), **changes)


def budget(fewest, most):
    return {"size": {"shortest_edge": fewest, "longest_edge": most}}


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def picture(height=45, width=70, seed=0):
    return Image.fromarray(noise(height, width, 3, seed=seed))


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def orientation(value):
    exif = Image.Exif()
    exif[0x0112] = value
    return exif


def on_white(image):
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def assert_same(actual, expected):
    assert list(actual.keys()) == list(expected.keys())
    for key, want in expected.items():
        got = actual[key]
        assert type(got) is type(want), key
        if isinstance(want, list) and want and isinstance(want[0], torch.Tensor | np.ndarray):
            assert_same(dict(enumerate(got)), dict(enumerate(want)))
            continue
        if not isinstance(want, torch.Tensor | np.ndarray):
            assert repr(got) == repr(want), key
            continue
        got, want = torch.as_tensor(got), torch.as_tensor(want)
        assert (got.dtype, got.shape, got.device) == (want.dtype, want.shape, want.device), key
        same = torch.equal(*(t.contiguous().view(torch.uint8) for t in (got, want)))
        assert same, f"{key}: {int((got != want).sum())} of {got.numel()} values differ"


def assert_engine(processor, inputs, engine="native", **kwargs):
    """`engine` is an engine's name, or an instruction set's."""
    records = hf_fastpatch.explain(processor, inputs, **kwargs)
    assert records
    for record in records:
        assert engine in (record.engine, record.isa), record
        assert record.reason == ("HF_FASTPATCH_ENGINE=portable" if engine == "portable" else None)


def assert_parity(inputs, engine="native", cls=Fast, config=None, clean=None, **kwargs):
    """Ours on `inputs` equals upstream on them, or on their `clean` equivalent, on `engine`."""
    processor = ours(cls, config)
    assert_engine(processor, inputs, engine, **copy.deepcopy(kwargs))
    actual = processor(inputs, **copy.deepcopy(kwargs))
    assert_same(actual, upstream(cls, config)(inputs if clean is None else clean, **kwargs))
    return actual


def pattern(kind, height, width, seed):
    """Saturated patterns make the cubic overshoot, so that clamping matters."""
    pixels = noise(height, width, 3, seed=seed)
    if kind == "saturated":
        return (pixels > 127) * np.uint8(255)
    if kind == "bars":
        y, x, c = np.ogrid[:height, :width, :3]
        return ((y // (1 + seed % 5) + x // (1 + seed % 7) + c) % 2 * 255).astype(np.uint8)
    return pixels


def _inside_larger(pixels):
    larger = np.full((pixels.shape[0] * 2 + 1, pixels.shape[1] * 2 + 3, 3), 77, pixels.dtype)
    larger[1::2, 3::2] = pixels
    return larger[1::2, 3::2]


ARRAY_LAYOUTS = {
    "hwc": lambda pixels: pixels,
    "chw": lambda pixels: pixels.transpose(2, 0, 1).copy(),
    "chw-tensor": lambda pixels: torch.from_numpy(pixels.transpose(2, 0, 1).copy()),
    "hwc-tensor": torch.from_numpy,
    "permuted-tensor": lambda pixels: torch.from_numpy(pixels).permute(2, 0, 1),
    "cropped-tensor": lambda p: torch.from_numpy(np.pad(p, 2).transpose(2, 0, 1).copy())[
        2:5, 2:-2, 2:-2
    ],
    "rgb-of-rgba": lambda pixels: np.dstack([pixels, pixels[..., :1]])[..., :3],
    "fortran": np.asfortranarray,
    "strided": _inside_larger,
}
LAYOUTS = {"pillow": Image.fromarray, **ARRAY_LAYOUTS}
seeds = st.integers(0, 2**16)
constants = st.lists(st.floats(0.05, 2), min_size=3, max_size=3)
VALUE_OPTIONS = {
    "resample": st.sampled_from(FILTERS),
    "do_rescale": st.booleans(),
    "do_normalize": st.booleans(),
    "image_mean": constants,
    "image_std": constants,
}


@st.composite
def pictures(draw, layouts=LAYOUTS, largest=200):
    # From 5 up, no side can be taken for the channels.
    height, width = draw(st.integers(5, largest)), draw(st.integers(5, largest))
    kind = draw(st.sampled_from(["noise", "saturated", "bars"]))
    return layouts[draw(st.sampled_from(list(layouts)))](pattern(kind, height, width, draw(seeds)))


@st.composite
def call_settings(draw):
    patch, merge = draw(st.sampled_from([14, 16, 2, 5, 17, 32])), draw(st.sampled_from([2, 1, 3]))
    fewest = draw(st.integers(1, 200)) ** 2
    optional = {
        "resample": st.sampled_from(FILTERS),
        "temporal_patch_size": st.integers(1, 4),
        "do_rescale": st.booleans(),
        "do_normalize": st.booleans(),
        "rescale_factor": st.sampled_from([1 / 255, 1 / 127.5, 0.3]),
        "image_mean": constants,
        "image_std": constants,
        "return_tensors": st.just("pt"),
    }
    return {
        "patch_size": patch,
        "merge_size": merge,
        **budget(fewest, fewest + draw(st.integers(0, 200)) ** 2),
        **draw(st.fixed_dictionaries({}, optional=optional)),
    }


# Before 5.4, min_pixels and max_pixels on the instance win over a call's `size`.
SIZE_PER_CALL = {k: v for k, v in QWEN2.items() if not k.endswith("_pixels")} | budget(3136, 10**6)


# The garbage collector takes a quarter of the time of a process that only imports transformers.
COLLECT_SELDOM = "import atexit, gc; gc.set_threshold(200_000); atexit.register(gc.freeze)\n"


def run_python(code, *args, env=None, cwd=None):
    command = [sys.executable, "-c", COLLECT_SELDOM + textwrap.dedent(code), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, env=env, cwd=cwd, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def write_mp4(path, frames=24, height=64, width=96):
    av = pytest.importorskip("av")
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=8)
        stream.height, stream.width = height, width
        for seed in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_image(picture(height, width, seed))))
        container.mux(stream.encode())
    try:
        upstream(Video2).fetch_videos(str(path))
    except (AttributeError, ImportError, OSError, RuntimeError) as error:
        pytest.skip(f"upstream has no working video decoder here: {str(error)[:80]}")
    return str(path)


def plan_of(processor, images, **kwargs):
    _, outcomes = plan_only(lambda: processor(images, **kwargs))
    return outcomes[0].job.plan


def counted(call):
    """The result, and the (route, engine, reason) of each record of `stats` that it added to."""
    before = {(r.route, r.engine, r.reason): r.calls for r in hf_fastpatch.stats()}
    result = call()
    after = {(r.route, r.engine, r.reason): r.calls for r in hf_fastpatch.stats()}
    return result, [key for key in after if after[key] != before.get(key)]
