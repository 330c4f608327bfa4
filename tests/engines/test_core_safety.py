"""The C++ core computes what it should, and stays inside its buffers."""

import ctypes
import mmap
from collections import Counter

import fuzz_binding
import numpy as np
import pytest
from support import SIZE_PER_CALL, Fast, Pil, assert_parity, budget, linux_only, noise

from hf_fastpatch import _core
from hf_fastpatch.engines.native.axes import integer_taps


def test_random_jobs_equal_the_numpy_reference_or_are_refused():
    outcomes = Counter(map(fuzz_binding.check, range(1000)))
    assert outcomes["equalled the reference"] == 500
    assert outcomes["refused"] > 50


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
    turned = planar.swapaxes(1, 2), packed.swapaxes(0, 1), padded.swapaxes(0, 1)
    for view in (planar, packed, padded, *turned):
        yield from (view, view[::-1], view[:, ::-1], view[..., ::-1])


@linux_only
@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize(("cls", "dtype"), [(Fast, np.uint8), (Fast, np.float32), (Pil, np.uint8)])
@pytest.mark.sweep(keep_one_in=5)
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


def frame(*parts, side_by_side=False, blend=None):
    return parts or (noise(3, 12, 12),), side_by_side, blend


def resize(**changes):
    arguments = {"isa": "scalar", "across": axis(isa="scalar"), "down": axis()}
    return tuple((arguments | {"divisor": 0, "factor": 0} | changes).values())


def write_bands(**changes):
    arguments = {
        "frames": (frame(),),
        "resize": resize(),
        "layout": (2, 2, 2, False),
        "canvas_width": 8,
        "bands": (0, 2),
        "element": "float32",
        "values": np.ones((3, 256), np.float32),
        "out": np.zeros(3 * 2 * 64, np.float32),
        "streaming": False,
    } | changes
    _core.write_bands(*arguments.values())
    return arguments["out"]


def write_planes(**changes):
    arguments = {
        "frame": frame(),
        "resize": resize(),
        "canvas": (9, 10),
        "rows": (0, 9),
        "element": "float32",
        "values": np.ones((3, 256), np.float32),
        "out": np.zeros(270, np.float32),
        "streaming": False,
    } | changes
    _core.write_planes(*arguments.values())
    return arguments["out"]


def pixels_of_four(rows=8, width=8):
    return np.ones((rows, width, 4), np.uint8).transpose(2, 0, 1)


def write_rows(**changes):
    arguments = {"frame": frame(), "resize": resize(), "first_row": 0, "out": pixels_of_four()}
    _core.write_rows(*(arguments | changes).values())
    return arguments["out"]


@pytest.mark.platforms
def test_the_unchanged_calls_are_valid():
    assert (write_bands() == 1).all()
    assert write_planes().sum() == 3 * 64
    assert (write_rows()[3] == 0).all()


BLEND = np.zeros((256, 256), np.uint8)
BAD_FRAMES = [
    noise(3, 12, 12),
    ((), False, None),
    frame(noise(3, 11, 12)),
    frame(noise(3, 12, 11)),
    frame(noise(2, 12, 12)),
    frame(noise(4, 12, 12)),
    frame(noise(12, 12)),
    frame(noise(3, 12, 12).astype(np.float32)),
    frame(noise(3, 12, 12).astype(np.int16)),
    frame(noise(3, 12, 12), noise(3, 0, 12)),
    frame(noise(3, 6, 11), noise(3, 6, 12)),
    frame(noise(3, 11, 6), noise(3, 12, 6), side_by_side=True),
    frame(noise(3, 6, 12), noise(3, 6, 12).astype(np.float32)),
    frame(blend=BLEND),
    frame(noise(4, 12, 12), blend=BLEND[1:]),
    frame(noise(4, 12, 12).astype(np.float32), blend=BLEND),
]
BAD_RESIZES = [
    resize(isa="mmx"),
    resize(across=None),
    resize(across=axis()),
    resize(down="taps"),
    resize(divisor=255),
    resize(factor=0.5),
]


@pytest.mark.parametrize(
    "changes",
    [
        *({"frames": (bad,)} for bad in BAD_FRAMES),
        *({"resize": bad} for bad in BAD_RESIZES),
        {"frames": ()},
        {"frames": (frame(),) * 3},
        {"frames": (frame(), frame(noise(3, 11, 12)))},
        {"frames": (frame(), frame(noise(3, 12, 12).astype(np.float32)))},
        {"layout": (3, 2, 2, False)},
        {"layout": (0, 2, 2, False)},
        {"layout": (2, 2, 2, True)},
        {"layout": (2**62, 2**62, 2, False)},
        {"canvas_width": 4, "out": np.zeros(192, np.float32)},
        {"canvas_width": 10, "out": np.zeros(480, np.float32)},
        {"bands": (1, 4)},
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
def test_the_binding_refuses_bands_that_do_not_fit(changes):
    with pytest.raises(ValueError):
        write_bands(**changes)


@pytest.mark.parametrize(
    "changes",
    [
        *({"frame": bad} for bad in BAD_FRAMES),
        *({"resize": bad} for bad in BAD_RESIZES),
        {
            "resize": ("scalar", None, None, 2, 2),
            "frame": frame(noise(3, 8, 8)),
            "values": np.ones(9, np.float32),
        },
        {"canvas": (15, 6)},
        {"canvas": (6, 15), "rows": (0, 6)},
        {"canvas": (2**62 + 9, 10)},
        {"canvas": (9, 2**62 + 10)},
        {"rows": (-1, 9)},
        {"rows": (0, 10)},
        {"rows": (5, 4)},
        {"element": "float16"},
        {"values": np.ones(767, np.float32)},
        {"out": np.zeros(269, np.float32)},
        {"out": np.zeros(540, np.float32)[::2]},
        {"out": np.zeros(1081, np.uint8)[1:]},
        {"out": np.frombuffer(bytes(1080), np.float32)},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_the_binding_refuses_planes_that_do_not_fit(changes):
    with pytest.raises(ValueError):
        write_planes(**changes)


@pytest.mark.parametrize(
    "changes",
    [
        *({"frame": bad} for bad in BAD_FRAMES),
        *({"resize": bad} for bad in BAD_RESIZES),
        {"first_row": 1},
        {"first_row": -1},
        {"out": pixels_of_four(rows=9)},
        {"out": pixels_of_four(width=7)},
        {"out": pixels_of_four()[:3]},
        {"out": pixels_of_four()[::-1]},
        {"out": pixels_of_four()[..., ::-1]},
        {"out": np.zeros((4, 8, 8), np.uint8)},
        {"out": np.zeros((3, 8, 8), np.float32)},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_the_binding_refuses_rows_that_do_not_fit(changes):
    with pytest.raises(ValueError):
        write_rows(**changes)


@pytest.mark.platforms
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


@pytest.mark.parametrize("isa", _core.instruction_sets())
@pytest.mark.parametrize(("rows", "run"), [(1, 1), (5, 7), (3, 392), (2, 1300)])
def test_runs_of_bytes_become_their_channels_values(isa, rows, run):
    random = np.random.default_rng(run)
    stored, table = random.integers(0, 256, (rows, 3, run), np.uint8), random.random((3, 256), "f")
    out = np.empty(stored.shape, np.float32)
    _core.write_runs(isa, stored, run, table, out)
    assert np.array_equal(out, table[np.arange(3)[:, None], stored])
    for wrong in (
        (0, table, out),
        (4 * run, table, out),
        (run, table[1:], out),
        (run, table, table),
    ):
        with pytest.raises(ValueError):
            _core.write_runs(isa, stored, *wrong)


@pytest.mark.parametrize(
    "sampling",
    [
        (0, 8, 0, 12, 2),
        (12, 0, 0, 12, 2),
        (12, 2**40, 0, 12, 2),
        (12, 8, -1, 12, 2),
        (12, 8, 1, 12, 2),
        (12, 8, 0, 0, 2),
        (12, 8, float("nan"), 12, 2),
        (12, 8, 0, float("inf"), 2),
        (12, 8, 0, 12, 4),
    ],
)
def test_the_binding_refuses_a_bad_sampling(sampling):
    assert len(_core.compute_taps(12, 8, 0, 12, 2, True)[0]) == 4 * 8
    with pytest.raises(ValueError, match=r"size|span|radius"):
        _core.compute_taps(*sampling, True)
