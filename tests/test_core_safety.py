"""The C++ core stays inside its buffers."""

import ctypes
import mmap

import numpy as np
import pytest
from support import SIZE_PER_CALL, Fast, Pil, assert_parity, budget, linux_only, noise

from hf_fastpatch import _core
from hf_fastpatch.taps import integer_taps


def guarded(pixels, at_end):
    """A copy whose last byte, or first, touches a page that nothing may read."""
    page = mmap.PAGESIZE
    usable = -(-pixels.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, usable + 2 * page), np.uint8)
    for offset in (0, page + usable):
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), page, 0) == 0
        )
    start = page + usable - pixels.nbytes if at_end else page
    copy = memory[start : start + pixels.nbytes].view(pixels.dtype).reshape(pixels.shape)
    copy[...] = pixels
    return copy


def layouts(height, width, dtype, at_end):
    planar = guarded(noise(3, height, width).astype(dtype), at_end)
    packed = guarded(noise(height, width, 3).astype(dtype), at_end)
    # Four-byte pixels, of which the very last unused byte does not exist.
    flat = guarded(noise(height * width * 4 - 1).astype(dtype), at_end)
    strides = [step * flat.itemsize for step in (4 * width, 4, 1)]
    padded = np.lib.stride_tricks.as_strided(flat, (height, width, 3), strides)
    for view in (planar, packed, padded):
        yield from (view, view[::-1], view[:, ::-1], view[..., ::-1])


@linux_only
@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize(("cls", "dtype"), [(Fast, np.uint8), (Fast, np.float32), (Pil, np.uint8)])
def test_no_load_passes_either_end_of_an_input(engine, at_end, cls, dtype):
    cases = [
        (5, 5, 900),
        (28, 28, 784),
        (28, 140, 3920),
        (9, 64, 900),
        (33, 129, 900),
        (300, 517, 900),
    ]
    for height, width, pixels in cases:
        for view in layouts(height, width, dtype, at_end):
            assert_parity(view, engine, cls, SIZE_PER_CALL, view.copy(), **budget(pixels, pixels))


def axis(inputs=12, outputs=8, isa=None, **changes):
    return _core.make_axis(
        inputs, *integer_taps("torch", "bicubic", 12, outputs)._replace(**changes), None, isa
    )


def write(**changes):
    arguments = {
        "isa": "scalar",
        "frames": (noise(3, 12, 12),),
        "first_row": 0,
        "horizontal": axis(isa="scalar"),
        "vertical": axis(),
        "layout": (2, 2, 2, 2),
        "bands": (0, 2),
        "element": "float32",
        "values": np.ones((3, 256), np.float32),
        "out": np.zeros(3 * 2 * 64, np.float32),
        "streaming": False,
    } | changes
    _core.write_bands(*arguments.values())
    return arguments["out"]


def test_the_unchanged_call_is_valid():
    assert (write() == 1).all()


@pytest.mark.parametrize(
    "changes",
    [
        {"isa": "mmx"},
        {"frames": ()},
        {"frames": (noise(3, 12, 12),) * 3},
        {"frames": (noise(3, 11, 12),)},
        {"frames": (noise(3, 12, 11),)},
        {"frames": (noise(2, 12, 12),)},
        {"frames": (noise(12, 12),)},
        {"frames": (noise(3, 12, 12).astype(np.float32),)},
        {"frames": (noise(3, 12, 12), noise(3, 12, 12).astype(np.int16))},
        {"first_row": 1},
        {"first_row": -1},
        {"horizontal": None},
        {"horizontal": axis()},
        {"vertical": "taps"},
        {"layout": (2, 3, 2, 2)},
        {"layout": (0, 2, 2, 2)},
        {"layout": (2**62, 2, 2**62, 2)},
        {"bands": (1, 3)},
        {"bands": (-1, 1)},
        {"element": "float16"},
        {"values": np.ones(767, np.float32)},
        {"out": np.zeros(383, np.float32)},
        {"out": np.zeros(768, np.float32)[::2]},
        {"out": np.zeros(1537, np.uint8)[1:]},
        {"out": np.frombuffer(bytes(1536), np.float32)},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_the_binding_refuses_a_job_that_does_not_fit(changes):
    with pytest.raises(ValueError):
        write(**changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"inputs": 11},
        {"starts": np.full(8, -1, np.int32)},
        {"starts": np.array([1, 0, 0, 0, 0, 0, 0, 0], np.int32)},
        {"starts": np.zeros(7, np.int32)},
        {"starts": np.zeros(8, np.int64)},
        {"counts": np.zeros(8, np.int32)},
        {"counts": np.full(8, 9, np.int32)},
        {"weights": np.full((8, 6), 2**23, np.int32)},
        {"weights": np.zeros(48, np.int32)},
        {"precision": 0},
        {"precision": 40},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_the_binding_refuses_bad_taps(changes):
    with pytest.raises(ValueError):
        axis(**changes)
