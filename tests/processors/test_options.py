"""`output_dtype`, `out` and `cpu_exact`."""

import copy
import pickle

import numpy as np
import pytest
import torch
from support import (
    Fast,
    Pil,
    Video3,
    assert_engine,
    assert_same,
    noise,
    ours,
    picture,
    upstream,
)
from transformers import AutoProcessor

from hf_fastpatch import enable, explain, swap_in

halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def cast(result, dtype):
    return {k: v.to(dtype) if k.startswith("pixel_values") else v for k, v in result.items()}


@halves
@pytest.mark.parametrize(
    ("cls", "inputs", "kwargs"),
    [
        (Fast, [picture(), picture(99, 64)], {}),
        (Fast, picture(), {"do_rescale": False, "do_normalize": False}),
        (Fast, noise(45, 70, 3).astype(np.float32), {}),
        (Pil, picture(), {}),
        (Video3, noise(3, 70, 90, 3), {"do_sample_frames": False}),
    ],
)
def test_output_dtype_equals_a_cast(engine, threads, dtype, cls, inputs, kwargs):
    kwargs = {**kwargs, "return_tensors": "pt"}
    assert_engine(ours(cls), inputs, engine, output_dtype=dtype, **kwargs)
    expected = cast(upstream(cls)(inputs, **kwargs), dtype)
    assert_same(ours(cls)(inputs, output_dtype=dtype, **kwargs), expected)


@halves
def test_rounding_of_every_kind_of_float(engine, dtype):
    """Ties, subnormals and overflow: each 16-bit value, and its float32 neighbours."""
    high = np.arange(65536, dtype=np.uint32)[:, None] << 16
    low = np.array([0, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001], np.uint32)
    floats = np.nan_to_num((high | low).view(np.float32), posinf=np.inf, neginf=-np.inf)
    pixels = np.resize(floats, (3, 28, 28 * 224))
    raw = {"do_resize": False, "do_rescale": False, "do_normalize": False}
    assert_same(ours()(pixels, output_dtype=dtype, **raw), cast(upstream()(pixels, **raw), dtype))


@pytest.mark.parametrize("how", ["enable", "swap_in"])
def test_output_dtype_through_the_full_processor(checkpoint, how):
    call = {
        "text": ["<|image_pad|><|vision_start|><|video_pad|><|vision_end|>"],
        "images": [picture()],
        "videos": [noise(4, 64, 64, 3)],
        "return_tensors": "pt",
    }
    processor = AutoProcessor.from_pretrained(checkpoint)
    plain = processor(**call)
    with enable():
        processor = (
            AutoProcessor.from_pretrained(checkpoint) if how == "enable" else swap_in(processor)
        )
    for each in (processor, pickle.loads(pickle.dumps(processor))):
        assert_same(each(**call, output_dtype=torch.bfloat16), cast(plain, torch.bfloat16))
    nested = processor(**call, images_kwargs={"output_dtype": torch.float16})
    assert nested["pixel_values"].dtype == torch.float16
    assert nested["pixel_values_videos"].dtype == torch.float32


@pytest.mark.parametrize("cls", [Fast, Pil, Video3])
def test_options_on_the_instance_are_copied_but_never_saved(cls):
    processor = ours(cls, output_dtype=torch.float16, cpu_exact=True)
    inputs = noise(4, 64, 64, 3)
    for each in (
        pickle.loads(pickle.dumps(processor)),
        copy.copy(processor),
        copy.deepcopy(processor),
    ):
        assert each(inputs, return_tensors="pt")[cls._family.values_key].dtype == torch.float16
    overridden = processor(inputs, output_dtype=torch.float32, return_tensors="pt")
    assert overridden[cls._family.values_key].dtype == torch.float32
    assert processor.to_json_string() == upstream(cls).to_json_string()


@pytest.mark.parametrize("offset", [0, 1, 7])
def test_out_is_filled_and_nothing_around_it(engine, threads, offset):
    images = [picture(), picture(99, 64)]
    expected = upstream()(images)
    shape = expected["pixel_values"].shape
    arena = torch.full((shape.numel() + 64,), 7.0).share_memory_()
    out = arena[offset : offset + shape.numel()].view(shape)
    result = ours()(images, out=out)
    assert result["pixel_values"] is out
    assert_same(result, expected)
    assert (arena[:offset] == 7).all() and (arena[offset + shape.numel() :] == 7).all()


def test_out_as_an_array_and_where_upstreams_code_runs():
    for cls, image in ((Pil, picture()), (Pil, noise(45, 70, 3).astype(np.float32))):
        expected = upstream(cls)(image)["pixel_values"]
        ours(cls)(image, out=(out := np.zeros_like(expected)))
        assert np.array_equal(out, expected)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (torch.empty(15, 1176), r"of shape \(16, 1176\).*of shape \(15, 1176\)"),
        (torch.empty(16, 1176, dtype=torch.float16), "must be torch.float32.*output_dtype="),
        (torch.empty(16, 1176, device="meta"), "on cpu.*on meta"),
        (torch.empty(1176, 16).T, "contiguous"),
        (torch.empty(16, 1176, requires_grad=True), "without gradients"),
        (np.broadcast_to(np.float32(0), (16, 1176)), "writable"),
        ([], "tensor or array"),
    ],
)
def test_a_wrong_out(out, message):
    with pytest.raises(ValueError, match=message):
        ours()(picture(56, 56), out=out)


def test_cpu_exact_without_a_kernel_for_the_device_computes_on_the_cpu():
    (record,) = explain(ours(), picture(), device="meta", cpu_exact=True)
    assert record.engine == "native" and "meta" in record.reason
    assert ours()(picture(), device="meta", cpu_exact=True)["pixel_values"].device.type == "meta"


def test_reusing_out_before_backward_raises():
    out, weight = torch.empty(16, 1176), torch.ones(1176, requires_grad=True)
    loss = (ours()(picture(56, 56), out=out)["pixel_values"] * weight).sum()
    ours()(picture(56, 56, seed=1), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("form", [lambda t: t, torch.Tensor.numpy, lambda t: t.numpy()[:, ::-1]])
def test_an_out_that_overlaps_the_input_is_refused(form):
    arena = torch.zeros(3 * 56 * 56 + 16 * 1176)
    image = form(arena[: 3 * 56 * 56].view(3, 56, 56))
    ours()(image, out=arena[-16 * 1176 :].view(16, 1176))
    with pytest.raises(ValueError, match="shares memory with the input"):
        ours()([image], out=arena[-16 * 1176 - 1 : -1].view(16, 1176))


@pytest.mark.parametrize("cls", [Fast, Video3])
@pytest.mark.slow
def test_options_hold_under_torch_compile(cls):
    frames = torch.from_numpy(noise(4, 3, 64, 64))
    processor = ours(cls, output_dtype=torch.float16, do_sample_frames=False)
    compiled = torch.compile(lambda x: processor(x)[cls._family.values_key], backend="eager")
    expected = processor(frames)[cls._family.values_key]
    assert expected.dtype == torch.float16 and torch.equal(compiled(frames), expected)
    assert compiled(frames).dtype == torch.float16


@pytest.mark.parametrize("cls", [Fast, Video3])
@pytest.mark.parametrize("size", [(70, 90), (448, 448)], ids=["resized", "unchanged"])
def test_input_divisor_equals_dividing_first(engine, threads, cls, size):
    frames, kwargs = torch.from_numpy(noise(4, 3, *size)), {"do_rescale": False}
    assert_engine(ours(cls), frames, engine, input_divisor=255, **kwargs)
    expected = upstream(cls)(frames.float() / 255, **kwargs)
    assert_same(ours(cls)(frames, input_divisor=255, **kwargs), expected)
    overridden = ours(cls, input_divisor=255)
    overridden.resize = overridden.resize
    assert_same(overridden(frames, **kwargs), expected)
