"""The Triton engine: on a GPU where there is one, and otherwise in Triton's interpreter."""

import os
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from benchmark_gpu import peak_bytes
from PIL import Image
from support import (
    ALPAMAYO,
    INTEGER_BILINEAR,
    LAYOUTS,
    SIZE_PER_CALL,
    TORCH_HAS_LANCZOS,
    Fast,
    Video3,
    assert_engine,
    assert_same,
    budget,
    noise,
    ours,
    pattern,
    picture,
    plan_of,
    run_python,
    upstream,
)
from torchvision.transforms.v2.functional import _geometry

pytest.importorskip("triton")

from hf_fastpatch.common.caching import Cache
from hf_fastpatch.engines import choice, running, selfcheck
from hf_fastpatch.engines import portable as portable
from hf_fastpatch.engines.engine import Arithmetic, forced
from hf_fastpatch.engines.native.axes import integer_taps
from hf_fastpatch.engines.triton import engine as gpu
from hf_fastpatch.engines.triton import staging
from hf_fastpatch.plan.pictures import Stored
from hf_fastpatch.sources.arrays import plain

CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"
needs_gpu = pytest.mark.skipif(not CUDA, reason="needs a CUDA GPU")
SMALL = SIZE_PER_CALL | budget(784, 3136)


@pytest.fixture(autouse=True)
def triton_engine(monkeypatch):
    monkeypatch.setenv("HF_FASTPATCH_ENGINE", "triton")


@pytest.fixture
def launches(monkeypatch):
    modes, launch = [], gpu._launch
    monkeypatch.setattr(gpu, "_launch", lambda *args: (modes.append(args[-1]), launch(*args)))
    return modes


def assert_cpu_bits(inputs, cls=Fast, config=SMALL, clean=None, dtype=None, **kwargs):
    options = {"device": DEVICE, "cpu_exact": True, "output_dtype": dtype}
    assert_engine(ours(cls, config), inputs, "triton", **options, **kwargs)
    expected = upstream(cls, config)(inputs if clean is None else clean, **kwargs)
    expected[cls._family.values_key] = expected[cls._family.values_key].to(DEVICE, dtype)
    assert_same(ours(cls, config)(inputs, **options, **kwargs), expected)


def test_every_layout():
    pixels = [
        pattern("saturated", 30 + 7 * seed, 99 - 5 * seed, seed) for seed in range(len(LAYOUTS))
    ]
    assert_cpu_bits([layout(p) for layout, p in zip(LAYOUTS.values(), pixels, strict=True)])
    assert_cpu_bits(pixels[0][::-1, :, ::-1], clean=pixels[0][::-1, :, ::-1].copy())


@pytest.mark.parametrize(
    "kwargs",
    [
        pytest.param(
            {"resample": Image.Resampling.BILINEAR},
            marks=pytest.mark.skipif(not INTEGER_BILINEAR, reason="torchvision uses floats here"),
        ),
        pytest.param(
            {"resample": Image.Resampling.LANCZOS},
            marks=pytest.mark.skipif(not TORCH_HAS_LANCZOS, reason="torchvision has no Lanczos"),
        ),
        {"patch_size": 5, "merge_size": 3, "temporal_patch_size": 3},
        {"do_rescale": False, "do_normalize": False},
        {"dtype": torch.bfloat16},
        {"dtype": torch.float16},
    ],
    ids=str,
)
@pytest.mark.slow
def test_settings(kwargs):
    assert_cpu_bits([picture(9, 13), picture(56, 56), picture(150, 260)], **kwargs)


@pytest.mark.parametrize("size", [(300, 500), (140, 141), (23, 31)])
@pytest.mark.sweep(keep_one_in=3)
def test_several_tiles_each_way(size):
    config = SIZE_PER_CALL | budget(12000, 12000)
    assert_cpu_bits(pattern("saturated", *size, 0), config=config)


def test_the_largest_weights():
    """At this scale a weight passes 32639, which two signed bytes hold only when it is negated."""
    assert integer_taps("torch", "bicubic", 244, 28).weights.max() > 32639
    assert_cpu_bits(pattern("saturated", 244, 244, 0), config=SIZE_PER_CALL | budget(784, 900))


@pytest.mark.slow
def test_video():
    config = budget(1024, 20000)
    assert_cpu_bits(
        [noise(3, 70, 90, 3), noise(2, 32, 64, 3)], Video3, config, do_sample_frames=False
    )


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_floats_at_their_final_size(dtype):
    assert_cpu_bits(noise(2, 3, 28, 56).astype(np.float32) / np.float32(1.3), dtype=dtype)


def test_out():
    expected = upstream(config=SMALL)(picture())["pixel_values"]
    out = torch.zeros_like(expected, device=DEVICE)
    assert (
        ours(config=SMALL)(picture(), device=DEVICE, cpu_exact=True, out=out)["pixel_values"] is out
    )
    assert torch.equal(out.cpu(), expected)


def test_a_resident_ragged_batch_takes_one_launch(launches):
    images = [torch.from_numpy(noise(3, 28 + 3 * n, 56 - 2 * n)).to(DEVICE) for n in range(8)]
    ours(config=SMALL)(images[1], cpu_exact=True)
    launches.clear()
    ours(config=SMALL)(images, cpu_exact=True)
    assert len(launches) == 1


def test_a_batch_split_over_launches(monkeypatch):
    monkeypatch.setattr(gpu, "_MOST_FRAMES", 3)
    assert_cpu_bits(noise(7, 40, 50, 3), Video3, budget(1024, 9000), do_sample_frames=False)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("resample", [Image.Resampling.BICUBIC, Image.Resampling.BILINEAR])
@pytest.mark.sweep(keep_one_in=4)
def test_the_default_gives_upstreams_gpu_arithmetic(monkeypatch, dtype, resample):
    sizes = [(90, 130), (56, 56), (90, 130), (11, 17)]
    images = [pattern("saturated", *size, seed).astype(dtype) for seed, size in enumerate(sizes)]
    processor, kwargs = ours(config=SMALL), {"device": DEVICE, "resample": resample}
    plan = plan_of(processor, images, **kwargs)
    if not CUDA:  # this sends upstream down its GPU route: to float32, resize, clamp and round
        monkeypatch.setattr(_geometry, "_do_native_uint8_resize_on_cpu", lambda _: False)
    expected = upstream(config=SMALL)(images, **kwargs)
    plan.cpu_exact = False
    out = torch.zeros(plan.shape, device=DEVICE)
    gpu.TritonEngine().write(plan, out)
    assert_same({"pixel_values": out}, {"pixel_values": expected["pixel_values"]})


@pytest.fixture
def failing_checks(monkeypatch):
    """A list of errors, of which each self-check of the Triton engine raises the first."""
    errors, passes = [], choice.passes

    def check(engine, *args):
        if errors and isinstance(engine, gpu.TritonEngine):
            raise errors.pop(0)
        return passes(engine, *args)

    monkeypatch.setattr(choice, "passes", check)
    monkeypatch.setattr(choice, "choices", Cache(99))
    monkeypatch.setattr(choice, "_call_counters", Cache(99))
    return errors


def test_a_triton_that_cannot_launch_costs_only_speed(failing_checks):
    failing_checks += [RuntimeError("no C compiler")] * 20
    expected = upstream(config=SMALL)(picture(), device=DEVICE)
    with pytest.warns(UserWarning, match="no C compiler") as warnings:
        for _ in range(20):
            assert_same(ours(config=SMALL)(picture(), device=DEVICE), expected)
    assert len(warnings) == 1
    assert len(failing_checks) == 20 - len([1, 2, 3, 5, 9, 17])


@pytest.mark.parametrize("cpu_exact", [True, False])
@pytest.mark.sweep(keep_one_in=2)
def test_triton_comes_back_after_a_passing_error(failing_checks, launches, cpu_exact):
    failing_checks.append(torch.OutOfMemoryError("CUDA out of memory"))
    call = partial(ours(config=SMALL), picture(), device=DEVICE, cpu_exact=cpu_exact)
    with pytest.warns(UserWarning, match="out of memory"):
        first = call()
    assert not launches
    assert_same(call(), first)
    launches.clear()
    call()
    assert len(launches) == 1


def plan_for(images, cpu_exact=True, dtype=torch.float32, **kwargs):
    plan = plan_of(ours(config=SMALL), images, device=DEVICE, **kwargs)
    plan.cpu_exact, plan.output_dtype = cpu_exact, dtype
    return plan


@pytest.mark.parametrize(
    ("cpu_exact", "source", "dtype"),
    [
        (True, np.uint8, torch.float32),
        (False, np.uint8, torch.bfloat16),
        (False, np.float32, torch.float16),
    ],
)
@pytest.mark.slow
def test_a_call_launches_only_variants_that_were_checked(
    failing_checks, monkeypatch, cpu_exact, source, dtype
):
    if not CUDA and not cpu_exact:
        monkeypatch.setattr(_geometry, "_do_native_uint8_resize_on_cpu", lambda _: False)
    variants, launch = set(), gpu._launch

    def watched(plan, out, sources, mode):
        variants.add((mode, out.dtype, plan.layout))
        launch(plan, out, sources, mode)

    monkeypatch.setattr(gpu, "_launch", watched)
    images = [noise(*size, 3).astype(source) for size in [(28, 56), (30, 50)]]
    for merge in (1, 2):
        plan = plan_for(images, cpu_exact, dtype, merge_size=merge)
        assert choice.choose(plan).name == "triton"
        checked = variants.copy()
        variants.clear()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gpu, "_MOST_FRAMES", 1)
            gpu.TritonEngine().write(plan, torch.empty(plan.shape, dtype=dtype, device=DEVICE))
        assert len(variants) == (2 if source == np.uint8 else 1) and variants <= checked


@pytest.mark.parametrize("mode", [gpu.kernel.BYTES.value, gpu.kernel.RESIZE_BYTES.value])
def test_a_variant_that_does_not_compile_costs_only_speed(failing_checks, monkeypatch, mode):
    launch = gpu._launch

    def compile_and_launch(plan, out, sources, launched):
        if (launched, plan.layout.patch) == (mode, 14):
            raise RuntimeError("ptxas failed")
        launch(plan, out, sources, launched)

    monkeypatch.setattr(gpu, "_launch", compile_and_launch)
    monkeypatch.setattr(gpu, "_MOST_FRAMES", 9)
    images = [picture(28, 56)] * 9 + [picture()]
    with pytest.warns(UserWarning, match="ptxas failed"):
        actual = ours(config=SMALL)(images, device=DEVICE, cpu_exact=True)["pixel_values"]
    assert torch.equal(actual.cpu(), upstream(config=SMALL)(images)["pixel_values"])


@pytest.mark.parametrize(("capability", "name"), [((7, 5), "native"), ((8, 0), "triton")])
def test_cpu_exact_on_an_older_gpu_goes_to_the_cpu(failing_checks, monkeypatch, capability, name):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(choice, "passes", lambda *_: True)
    monkeypatch.setattr(gpu, "INTERPRETED", False)
    plan = plan_for([picture()])
    work = Arithmetic(plan.ops, torch.uint8, torch.float32, torch.device("cuda"), True, True)
    chosen = choice._choose(work, forced(), plan.layout)
    assert (chosen.name, chosen.provisional) == (name, False)
    assert chosen.on_cpu == ("sm_80" in str(chosen.reason)) == (name == "native")


def test_the_cpus_resize_needs_the_core_for_its_weights(failing_checks, monkeypatch):
    plan = plan_for([picture()])
    monkeypatch.setattr(gpu, "INTERPRETED", False)
    monkeypatch.setattr(choice.core, "MISSING", "no core")
    work = Arithmetic(plan.ops, torch.uint8, torch.float32, torch.device("cuda"), True, True)
    chosen = choice._choose(work, forced(), plan.layout)
    assert (chosen.name, chosen.on_cpu, chosen.reason) == ("portable", True, "no core")


@pytest.mark.parametrize(("cpu_exact", "name"), [(True, "native"), (False, "portable")])
def test_the_interpreter_is_never_given_a_gpus_memory(failing_checks, monkeypatch, cpu_exact, name):
    assert (os.environ.get("TRITON_INTERPRET") == "1") == gpu.INTERPRETED
    monkeypatch.setattr(gpu, "INTERPRETED", True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(choice, "passes", lambda *_: True)
    plan = plan_for([picture()])
    work = Arithmetic(plan.ops, torch.uint8, torch.float32, torch.device("cuda"), cpu_exact, True)
    chosen = choice._choose(work, forced(), plan.layout)
    assert (chosen.name, chosen.on_cpu) == (name, cpu_exact) and "interpreter" in chosen.reason


@pytest.mark.parametrize(("device", "threads"), [("cpu", 2), ("cuda", 1)])
def test_a_gpus_pixels_are_divided_on_the_callers_thread(monkeypatch, tmp_path, device, threads):
    """A stream belongs to a thread. A file in the batch makes parallel loading worthwhile."""
    picture().save(file := str(tmp_path / "a.png"))
    plan, used = plan_for([file, noise(30, 50, 3)], input_divisor=255), []
    plan.clips[1].frames[0].device = torch.device(device)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(
        portable, "parallel_map", lambda load, slabs, count: used.append(count) or map(load, slabs)
    )
    assert len(list(gpu.loaded_slabs(list(plan.slabs())))) == 2 and set(used) == {threads}


def test_the_cpu_reads_a_gpus_pixels_only_once_the_callers_stream_has_made_them(monkeypatch):
    plan, events = plan_of(ours(config=SMALL), [picture()]), []
    plan.clips[0].frames[0].device = torch.device("cuda:1")

    def stream(device):
        return SimpleNamespace(synchronize=lambda: events.append(str(device)))

    monkeypatch.setattr(torch.cuda, "current_stream", stream)
    engine = SimpleNamespace(write=lambda *_: events.append("write"))
    running.run(plan, choice.Choice(engine, "native"))
    assert events == ["cuda:1", "write"]


def test_cpu_exact_divides_bytes_as_the_cpu_does(monkeypatch):
    if not CUDA:
        divide = torch.Tensor.__truediv__

        def as_on_cuda(a, b):
            return divide(a, b) if torch.is_tensor(b) else a * float(np.float32(1) / np.float32(b))

        monkeypatch.setattr(torch.Tensor, "__truediv__", as_on_cuda)
    every_byte = np.resize(np.arange(256, dtype=np.uint8), (3, 16, 16))
    resident = torch.from_numpy(every_byte).to(DEVICE)
    for cpu_exact in (True, False):
        divided = plain(Stored(resident, divisor=255, cpu_exact=cpu_exact)).cpu().numpy()
        assert np.array_equal(divided, every_byte / np.float32(255)) == cpu_exact


@pytest.mark.parametrize(("cpu_exact", "homes"), [(True, ["meta", "cpu"]), (False, ["meta"] * 2)])
def test_the_self_check_divides_bytes_on_the_device(monkeypatch, cpu_exact, homes):
    plan, divided = plan_for([picture()]), []
    engine = SimpleNamespace(write=lambda plan, _: divided.append(plan.clips[-1].frames[0].load()))
    monkeypatch.setattr(selfcheck, "PortableEngine", lambda: engine)
    monkeypatch.setattr(selfcheck, "identical", lambda *_: True)
    floats = torch.float32, torch.float32
    selfcheck.passes(engine, Arithmetic(plan.ops, *floats, torch.device("meta"), cpu_exact, False))
    assert [stored.pixels.device.type for stored in divided] == homes
    assert {(stored.divisor, stored.cpu_exact) for stored in divided} == {(255, cpu_exact)}


def test_staged_frames_are_let_go_as_their_kernels_are_queued(monkeypatch):
    alive, most_alive, resident = weakref.WeakValueDictionary(), [], staging.Staging.resident

    def watched(self, picture, dtype):
        alive[len(most_alive)] = pixels = resident(self, picture, dtype)
        most_alive.append(len(alive))
        return pixels

    processor = ours(config=SMALL, cpu_exact=True)
    processor(picture(), device=DEVICE)
    monkeypatch.setattr(staging.Staging, "resident", watched)
    monkeypatch.setattr(gpu, "_launch", lambda *_: None)
    processor([noise(1000, 1000, 3)] * 9, device=DEVICE)
    assert len(most_alive) == 9 and max(most_alive) == 2


class BusyStream:
    """Stands in for CUDA, with the meta device as the GPU. No copy ends until the host waits."""

    def __init__(self, monkeypatch):
        self.events, self.ended, self.pinned_copies = [], 0, []
        monkeypatch.setattr(torch.cuda, "Event", self.event)
        monkeypatch.setattr(staging, "_pinned", self.pinned)
        self.staging = staging.Staging(torch.device("meta"))

    def event(self):
        number = len(self.events) + 1
        return SimpleNamespace(
            record=lambda: self.events.append(number),
            synchronize=lambda: setattr(self, "ended", max(self.ended, number)),
        )

    def pinned(self, array, dtype, device):
        self.pinned_copies.append(array.nbytes)
        return torch.empty(array.shape, dtype=dtype)


def test_pinned_memory_is_bounded_behind_a_busy_stream(monkeypatch):
    stream, held = BusyStream(monkeypatch), []
    monkeypatch.setattr(staging, "_MOST_PINNED_BYTES", 1000)
    for _ in range(6):
        assert stream.staging.resident(noise(3, 10, 10), torch.uint8).is_meta
        held.append(sum(stream.pinned_copies[stream.ended :]))
    assert held == [300, 600, 900, 900, 900, 900]
    stream.staging.close()
    assert stream.ended == 3


def test_pinned_input_is_sent_as_it_is_and_waited_for(monkeypatch):
    stream = BusyStream(monkeypatch)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: True)
    for frame in torch.from_numpy(noise(2, 10, 12, 3)).permute(0, 3, 1, 2):
        sent = stream.staging.resident(frame, torch.uint8)
        assert sent.is_meta and (sent.shape, sent.stride()) == (frame.shape, frame.stride())
    assert not stream.pinned_copies and stream.ended == 0
    stream.staging.close()
    assert stream.ended == 2


@pytest.mark.slow
def test_the_kernel_compiles_for_an_h100():
    """The interpreter accepts more than the compiler does, and compiling needs no GPU."""
    code = """
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource
        from hf_fastpatch.engines.triton import kernel as k
        from hf_fastpatch.engines.triton.engine import INTERPRETED

        assert not INTERPRETED
        assert [p.name for p in k.write_tiles.params if p.do_not_specialize_on_alignment] == ["out"]
        cases = [(0, "uint8", "u8"), (1, "float32", "i32"), (2, "bfloat16", "i16")]
        cases += [(3, "float32", "i32"), (3, "float16", "i16"), (3, "bfloat16", "i16")]
        for mode, element, stored in cases:
            names = k.write_tiles.arg_names
            constants = dict(zip(names[4:], (mode, element, 14, 2, 2, k.TILE_ROWS, k.TILE_COLUMNS)))
            types = dict(zip(names, ["*i64", "*i32", "*i32", f"*{stored}"] + ["constexpr"] * 7))
            source = ASTSource(k.write_tiles, types, constants)
            options = {"enable_fp_fusion": False}
            ptx = triton.compile(source, GPUTarget("cuda", 90, 32), options).asm["ptx"]
            assert ("div.rn." in ptx) == (mode == 3) and "fma." not in ptx
            assert (".s32.s8.s8" in ptx) == (mode == 1)
            # Older releases flush subnormals, which the self-check catches.
            assert ".ftz" not in ptx or tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6)
    """
    env = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": os.environ["HF_HOME"]}
    run_python(code, env=env)


@needs_gpu
@pytest.mark.parametrize("engine", ["triton", "portable"])
@pytest.mark.parametrize("resident", [True, False])
def test_full_sizes_on_a_gpu(monkeypatch, engine, resident):
    monkeypatch.setenv("HF_FASTPATCH_ENGINE", engine)
    on_host = [picture(1080, 1920), picture(333, 777), picture(3024, 4032), picture(320, 576)] * 2
    images = [torch.from_numpy(np.array(i)).cuda() for i in on_host] if resident else on_host
    processor, stock = ours(config=ALPAMAYO), upstream(config=ALPAMAYO)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_engine(processor, images, engine, device="cuda")
        assert_same(processor(images, device="cuda"), stock(images, device="cuda"))
        exact = processor(images, device="cuda", cpu_exact=True)["pixel_values"]
        assert exact.is_cuda and torch.equal(exact.cpu(), stock(on_host)["pixel_values"])


@needs_gpu
@pytest.mark.parametrize("cpu_exact", [True, False])
def test_new_sizes_neither_synchronise_nor_compile(cpu_exact):
    import triton

    images = [torch.from_numpy(noise(3, 500 + n, 777 + 3 * n)).cuda() for n in range(9)]
    processor, compiled = ours(config=ALPAMAYO, cpu_exact=cpu_exact), []
    processor(images[0])
    torch.cuda.set_sync_debug_mode("error")
    try:
        with triton.knobs.runtime.scope():
            triton.knobs.runtime.jit_post_compile_hook = lambda **info: compiled.append(info)
            for count in range(2, 9):
                processor(images[1:count])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not compiled


@needs_gpu
@pytest.mark.parametrize("resident", [True, False])
def test_peak_memory_with_cpu_exact(resident):
    frame = torch.from_numpy(noise(3, 1080, 1920)).cuda() if resident else picture(1080, 1920)
    call = partial(ours(config=ALPAMAYO), [frame] * 16, device="cuda", cpu_exact=True)
    output_bytes = call()["pixel_values"].nbytes
    assert peak_bytes(call, torch.device("cuda")) <= 1.5 * output_bytes


@needs_gpu
def test_pinned_input_may_be_reused_at_once():
    frame = torch.from_numpy(noise(3, 1080, 1920)).pin_memory()
    call = partial(ours(config=ALPAMAYO), frame, device="cuda", cpu_exact=True)
    expected = upstream(config=ALPAMAYO)(frame)["pixel_values"]
    call()
    torch.cuda._sleep(10**9)
    actual = call()["pixel_values"]
    frame.zero_()
    assert torch.equal(actual.cpu(), expected)
