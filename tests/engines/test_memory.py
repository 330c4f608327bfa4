"""Memory stays near the output's size, and flat over time."""

import gc
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ALPAMAYO, SIZE_PER_CALL, Fast, Video3, budget, linux_only, noise, ours, picture

from hf_fastpatch.sources import kept_memory

pytestmark = linux_only


def resident(field="VmRSS"):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def peak_over_output(processor, inputs, **kwargs):
    gc.collect()
    kept_memory._idle.clear()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident()
    values = processor(inputs, **kwargs)[processor._family.values_key]
    return (resident("VmHWM") - before) / values.nbytes


@pytest.mark.parametrize("form", ["tensor", "pillow", "bgr"])
@pytest.mark.sweep(keep_one_in=5)
def test_160_alpamayo_frames(threads, form):
    frame = {
        "tensor": torch.from_numpy(noise(3, 1080, 1920)),
        "pillow": picture(1080, 1920),
        "bgr": noise(1080, 1920, 3)[..., ::-1],
    }[form]
    assert peak_over_output(ours(Fast, ALPAMAYO), [frame] * 160) <= 1.1


@pytest.mark.parametrize("form", ["array", "pillow"])
@pytest.mark.sweep(keep_one_in=2)
def test_a_768_frame_clip(form):
    frame = picture(720, 1280)
    clip = [frame] * 768 if form == "pillow" else np.broadcast_to(frame, (768, 720, 1280, 3))
    processor = ours(Video3)
    processor(clip[:2])
    assert peak_over_output(processor, clip, num_frames=768, fps=None) <= 1.1


@pytest.mark.slow
def test_flat_over_10000_new_sizes():
    processor, pixels = ours(Fast, SIZE_PER_CALL | budget(784, 3136)), noise(160, 260, 3)
    sizes = [(height, width) for height in range(60, 160) for width in range(160, 260)]
    for index, (height, width) in enumerate(sizes):
        if index == 1000:
            before = resident()
        processor(pixels[:height, :width])
    assert resident() - before < 4 << 20


@pytest.mark.slow
def test_an_output_past_two_billion_values():
    pixels = noise(3, 1024, 1024)
    raw = {"do_resize": False, "do_rescale": False, "do_normalize": False, "patch_size": 16}
    one = ours()(pixels, **raw)["pixel_values"]
    batch = ours()([pixels] * 345, **raw)["pixel_values"]
    assert batch.numel() > 2**31 and torch.equal(batch[-len(one) :], one)
    del batch

    # One image, so that a single call of the kernel crosses the boundary.
    tall = np.broadcast_to(pixels[:, :1], (3, 351_008, 1024))
    values = ours()(tall, **raw)["pixel_values"]
    assert values.numel() > 2**31 and torch.equal(
        values[-128:], ours()(tall[:, :32], **raw)["pixel_values"]
    )
