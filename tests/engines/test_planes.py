"""Planar plans give the bytes of upstream's steps, cropped and padded."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from support import Fast, Pil, noise, ours, picture, plan_of

from hf_fastpatch.common.equality import identical
from hf_fastpatch.engines import choice, selfcheck
from hf_fastpatch.engines.engine import Arithmetic
from hf_fastpatch.engines.native import axes, core
from hf_fastpatch.engines.native.engine import NativeEngine
from hf_fastpatch.engines.native.variants import PLAIN
from hf_fastpatch.engines.running import run
from hf_fastpatch.plan.pictures import Stored, size_of
from hf_fastpatch.plan.plans import CPU, Clip, Frame, Geometry, Layout, Plan, Window
from hf_fastpatch.sources.arrays import plain
from hf_fastpatch.sources.views import View

PLANAR = Layout(1, 1, 1, planar=True)
KINDS = [(Fast, "bytes"), (Pil, "bytes"), (Fast, "floats"), (Fast, "factor")]


def steps_of(cls=Fast, **settings):
    return plan_of(ours(cls), [picture()], **settings).ops


def clip_of(source, geometry, dtype=torch.uint8, frames=1):
    return Clip([Frame("picture", size_of(source), lambda: source, dtype=dtype)] * frames, geometry)


def random_clip(draw, kind):
    size = draw.randint(1, draw.choice([40, 400])), draw.randint(2, draw.choice([40, 400]))
    pixels = noise(*size, 3, seed=draw.randrange(1000))
    if kind == "floats":
        source = pixels.transpose(2, 0, 1) / np.float32(1.7)
    else:
        stored = draw.choice([Image.fromarray(pixels), pixels.transpose(2, 0, 1).copy()])
        orientation = draw.choice([1, draw.randint(1, 8)]) if size[0] > 1 else 1
        source = Stored(stored, orientation, factor=1 / 255 if kind == "factor" else 0)
    resized = tuple(draw.choice([side, *draw.sample(range(2, 120), 2)]) for side in size_of(source))
    kept = [draw.choice([side, draw.randint(1, side)]) for side in resized]
    corner = (draw.randint(0, side - length) for side, length in zip(resized, kept, strict=True))
    canvas = tuple(side + draw.choice([0, draw.randint(1, 40)]) for side in kept)
    window = None if tuple(kept) == resized else Window(*corner, *kept)
    dtype = torch.uint8 if kind == "bytes" else torch.float32
    return clip_of(source, Geometry(resized, canvas, window=window), dtype, draw.randint(1, 2))


def expected(plan):
    slabs = []
    for (frame,), geometry, _ in plan.slabs():
        resized = plan.ops.resize(plain(frame.load()), geometry.resized, CPU)
        top, left, height, width = geometry.window or (0, 0, *geometry.resized)
        values = plan.ops.normalize(resized)[:, top : top + height, left : left + width]
        canvas = torch.zeros(3, *geometry.canvas, dtype=plan.output_dtype)
        canvas[:, :height, :width] = values
        slabs.append(canvas.view(-1, 3))
    return torch.cat(slabs)


def written(plan, name="native"):
    chosen = choice.choose(plan)
    assert chosen.name == name, chosen.reason
    return run(plan, chosen, torch.full(plan.shape, 7, dtype=plan.output_dtype))


@pytest.mark.parametrize(("cls", "kind"), KINDS)
@pytest.mark.sweep(keep_one_in=5)
def test_random_plans(engine, threads, cls, kind):
    for seed in range(24):
        draw = random.Random(seed)
        dtypes = [torch.float32, torch.float16, torch.bfloat16, torch.uint8]
        dtype = dtypes[seed % (4 if kind == "bytes" else 3)]
        values = dtype != torch.uint8
        steps = steps_of(cls, resample=draw.choice([2, 3]), do_rescale=values, do_normalize=values)
        plan = Plan([random_clip(draw, kind) for _ in range(3)], PLANAR, steps, dtype, CPU)
        actual = written(plan, "portable" if engine == "portable" else "native")
        assert identical(actual, expected(plan)), seed


@pytest.mark.parametrize("pixels", [noise(3, 16, 16), torch.from_numpy(noise(3, 16, 16))])
def test_a_factor_multiplies_as_torch_does(pixels):
    floats = torch.as_tensor(plain(Stored(pixels, factor=1 / 255)))
    assert identical(floats, torch.as_tensor(pixels) * (1 / 255))


@pytest.mark.parametrize("side_by_side", [False, True])
def test_a_crop_runs_across_the_parts_of_a_view(side_by_side):
    pixels, axis = noise(3, 20, 20), 1 + side_by_side
    view = View(tuple(np.split(pixels, 5, axis)), side_by_side)
    parts = view.cropped((range(5, 12), range(7, 14))).parts
    assert all(part.size for part in parts)
    assert np.array_equal(np.concatenate(parts, axis), pixels[:, 5:12, 7:14])


def test_a_crop_reads_only_what_it_keeps(monkeypatch):
    geometry = Geometry((20, 100), (10, 20), window=Window(5, 40, 10, 20))
    plan = Plan([clip_of(noise(3, 100, 500), geometry)], PLANAR, steps_of(), torch.float32, CPU)
    written(plan)
    shapes = []
    monkeypatch.setattr(core.core, "write_planes", lambda v, *_: shapes.append(v.parts[0].shape))
    written(plan)
    assert shapes == [(3, 65, 115)]


def test_the_self_check_sees_a_misplaced_window(monkeypatch):
    work = Arithmetic(steps_of(), torch.uint8, torch.float32, CPU, False, True)
    assert selfcheck.passes(NativeEngine("scalar", PLAIN), work, PLANAR)
    real = axes.integer_axis
    monkeypatch.setattr(axes, "integer_axis", lambda *a: real(*a[:4], range(len(a[4])), *a[5:]))
    assert not selfcheck.passes(NativeEngine("scalar", PLAIN), work, PLANAR)


def test_the_self_check_sees_a_division_in_place_of_the_factor(monkeypatch):
    work = Arithmetic(
        steps_of(do_rescale=False, do_normalize=False), *[torch.float32] * 2, CPU, False, False
    )
    engine, real = NativeEngine("scalar", PLAIN), core.core.write_planes
    assert selfcheck.passes(engine, work, PLANAR)

    def dividing(view, resize, *rest):
        real(view, resize._replace(divisor=255, factor=0) if resize.factor else resize, *rest)

    monkeypatch.setattr(core.core, "write_planes", dividing)
    assert not selfcheck.passes(engine, work, PLANAR)


@pytest.mark.parametrize("cpu_exact", [False, True])
def test_a_gpu_leaves_planes_to_another_engine(cpu_exact):
    clips = [clip_of(noise(3, 9, 9), Geometry((4, 4), (5, 5)))]
    plan = Plan(clips, PLANAR, steps_of(), torch.float32, CPU, cpu_exact)
    chosen = choice.choose(replace(plan, device=torch.device("cuda")))
    assert (chosen.name, chosen.on_cpu) == ("native" if cpu_exact else "portable", cpu_exact)
    assert "Triton" in chosen.reason
