"""The self-check catches wrong arithmetic, and so does this suite."""

import os
import warnings

import numpy as np
import pytest
import torch
from support import (
    ROOT,
    Fast,
    Pil,
    assert_parity,
    assert_same,
    noise,
    ours,
    picture,
    plan_of,
    run_python,
    upstream,
)
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional
from torchvision.transforms.v2.functional import _geometry

from hf_fastpatch import explain
from hf_fastpatch.common import probes
from hf_fastpatch.engines import choice, selfcheck
from hf_fastpatch.engines.engine import Arithmetic
from hf_fastpatch.engines.native import axes, core, variants
from hf_fastpatch.engines.native import engine as native
from hf_fastpatch.engines.native.pillow_resize import resize_image
from hf_fastpatch.report import ledger, summary


@pytest.fixture(autouse=True)
def forgetful():
    clears = axes.integer_axis.cache_clear, choice.choices.clear, probes.results.clear
    for clear in clears:
        clear()
    yield
    for clear in clears:
        clear()


def weight_off_by_one(monkeypatch):
    real = axes.integer_taps

    def wrong(*args):
        taps = real(*args)
        taps.weights[:, 0] += 1
        return taps

    monkeypatch.setattr(axes, "integer_taps", wrong)


def reciprocal_for_division(monkeypatch):
    def wrong(steps, *_):
        _, mean, deviation = steps.affine().T[:, :, None]
        return (np.arange(256, dtype=np.float32) - mean) * (1 / deviation)

    monkeypatch.setattr(native, "kernel_values", wrong)


faults = pytest.mark.parametrize("fault", [weight_off_by_one, reciprocal_for_division])


@faults
def test_a_fault_that_slips_past_the_self_check_turns_parity_red(monkeypatch, fault):
    assert_parity(picture(90, 130))
    axes.integer_axis.cache_clear()
    fault(monkeypatch)
    monkeypatch.setattr(choice, "passes", lambda *_: True)
    with pytest.raises(AssertionError, match="values differ"):
        assert_parity(picture(90, 130))


@faults
def test_the_portable_engine_takes_over_and_says_so_once(monkeypatch, fault):
    fault(monkeypatch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same(ours()(picture(90, 130)), upstream()(picture(90, 130)))
    assert ["failed its self-check" in str(warning.message) for warning in caught] == [True]
    with pytest.raises(AssertionError, match="self-check"):  # a fallback cannot pass for the kernel
        assert_parity(picture(90, 130))


@pytest.mark.platforms
@pytest.mark.parametrize(("cls", "dtype"), [(Pil, np.uint8), (Fast, np.float32)])
def test_exactly_one_variant_matches(cls, dtype):
    processor = ours(cls)
    plan = plan_of(processor, [noise(45, 70, 3).astype(dtype)])
    work = Arithmetic(plan.ops, plan.input_dtype, torch.float32, plan.device, True, True)
    candidates = variants.candidates(plan.ops.library, "bicubic", dtype == np.float32)
    fused = [v for v in candidates if not v.torch_resizes]
    assert sum(selfcheck.passes(native.NativeEngine("scalar", v), work) for v in fused) == 1


def test_an_unknown_float_order_leaves_only_the_resize_to_torch(monkeypatch):
    monkeypatch.setattr(variants, "_FLOAT", variants._FLOAT[-1:])
    pixels = noise(45, 70, 3).astype(np.float32)
    with pytest.warns(UserWarning, match="torch resizes"):
        (record,) = explain(ours(), pixels)
    assert record.engine == "native" and "torch resizes" in record.reason
    assert_same(ours()(pixels), upstream()(pixels))


def resize_floats():
    ours()(noise(45, 70, 3).astype(np.float32))


@pytest.mark.parametrize(
    ("variants_left", "call", "message"),
    [
        (
            {"_FLOAT": variants._FLOAT[-1:]},
            resize_floats,
            "torch",
        ),
        ({"_FLOAT": ()}, resize_floats, "the native engine"),
        ({"_PILLOW": ()}, lambda: resize_image(picture(), (20, 20)), "the kernel failed"),
    ],
)
def test_a_self_check_without_a_match_is_in_the_log_and_the_summary(
    variants_left, call, message, monkeypatch, caplog, capsys
):
    for name, value in variants_left.items():
        monkeypatch.setattr(variants, name, value)
    monkeypatch.setenv(ledger.VARIABLE, folder := summary.begin())
    with caplog.at_level("INFO", "hf_fastpatch"), pytest.warns(UserWarning, match=message):
        call(), call()
    summary.finish(folder, os.getpid())
    ledger.forget_pages()
    assert sum(line.startswith(message) for line in caplog.messages) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith(f"hf_fastpatch: {message}")


def test_bilinear_through_floats_leaves_only_the_resize_to_torch(monkeypatch):
    monkeypatch.setattr(_geometry, "_do_native_uint8_resize_on_cpu", lambda _: False)
    (record,) = explain(ours(), picture(), resample=2)
    assert record.engine == "native" and "torch resizes" in record.reason
    assert_same(ours()(picture(), resample=2), upstream()(picture(), resample=2))


def without_lanczos(monkeypatch, instead):
    """The filter is remembered for equal settings, so each user has a scale of its own."""
    real = functional.resize

    def resize(pixels, size, interpolation, **kwargs):
        used = instead() if interpolation == InterpolationMode.LANCZOS else interpolation
        return real(pixels, size, used, **kwargs)

    monkeypatch.setattr(functional, "resize", resize)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_the_kernel_follows_an_upstream_that_answers_lanczos_with_bicubic(monkeypatch, dtype):
    without_lanczos(monkeypatch, lambda: InterpolationMode.BICUBIC)
    pixels = noise(45, 70, 3).astype(dtype)
    actual = assert_parity(pixels, resample=1, rescale_factor=0.0123)
    assert_same(actual, upstream()(pixels, resample=3, rescale_factor=0.0123))


def test_an_upstream_that_refuses_lanczos_gives_a_clear_error(monkeypatch):
    def refuse():
        raise NotImplementedError

    without_lanczos(monkeypatch, refuse)
    with pytest.raises(ValueError, match="resample=lanczos is not a filter"):
        ours()(picture(), resample=1, rescale_factor=0.0124)


@pytest.mark.slow
def test_torchs_default_capability():
    code = """
        from support import *
        assert_parity(noise(300, 500, 3), config=ALPAMAYO, **budget(1, 9000))
        assert_parity(noise(300, 500, 3).astype("float32"), config=ALPAMAYO, **budget(1, 9000))
        if TORCH_HAS_LANCZOS:
            assert_parity(noise(300, 500, 3), resample=1)
        assert_same(ours()(picture(), resample=2), upstream()(picture(), resample=2))
        assert hf_fastpatch.explain(ours(), picture(), resample=2)[0].engine == "native"
    """
    run_python(code, env={**os.environ, "ATEN_CPU_CAPABILITY": "default"}, cwd=ROOT / "tests")


def test_an_install_without_the_core(monkeypatch):
    monkeypatch.setattr(core, "MISSING", "the C++ core is missing; reinstall with a C++ compiler")
    with pytest.warns(UserWarning, match="core is missing"):
        (record,) = explain(ours(), picture())
    assert record.engine == "portable" and "C++ compiler" in record.reason
    assert_same(ours()(picture()), upstream()(picture()))
