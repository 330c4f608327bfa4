"""The second tier: each step by itself, and the scope within which the steps run."""

import os
import threading
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support import (
    ARRAY_LAYOUTS,
    INTEGER_BILINEAR,
    LAYOUTS,
    TORCH_HAS_LANCZOS,
    TRANSFORMERS,
    assert_same,
    counted,
    linux_only,
    noise,
    pattern,
    picture,
)
from torch.fx.experimental.proxy_tensor import make_fx
from torchvision.transforms.v2 import InterpolationMode, functional
from transformers import video_utils
from transformers.image_utils import SizeDict

import hf_fastpatch
from hf_fastpatch.common import probes
from hf_fastpatch.common.caching import Cache
from hf_fastpatch.processors.steps import conversion as pictures
from hf_fastpatch.processors.steps import normalising, strides
from hf_fastpatch.processors.steps.scope import with_fast_steps
from hf_fastpatch.processors.steps.writing import pack

IS_OLD = TRANSFORMERS < (5, 4)
has_back_ends = pytest.mark.skipif(IS_OLD, reason="the Pillow-based classes share no steps")
SIZE = 451, 467
MEAN, STD = (0.48, 0.45, 0.4), (0.26, 0.25, 0.27)
BICUBIC = InterpolationMode.BICUBIC
TENSORS = {
    "planes": lambda batch: batch.permute(0, 3, 1, 2).contiguous(),
    "interleaved": lambda batch: batch.permute(0, 3, 1, 2),
    "one": lambda batch: batch[0].permute(2, 0, 1).contiguous(),
    "one-interleaved": lambda batch: batch[0].permute(2, 0, 1),
    "batch-of-one": lambda batch: batch[0].permute(2, 0, 1)[None],
    "cropped": lambda batch: batch.permute(0, 3, 1, 2).contiguous()[..., 2:-1, 3:],
    "videos": lambda batch: batch.permute(0, 3, 1, 2).contiguous()[None],
}


def class_of(model):
    return getattr(transformers, f"{model}ImageProcessor{'Fast' * IS_OLD}")


Tiling = class_of("Ovis2")


@pytest.fixture(autouse=True)
def nothing_learnt(monkeypatch):
    monkeypatch.setattr(probes, "results", Cache(4096))
    monkeypatch.setattr(normalising, "_FEWEST_IN_PLANES", 0)


def batch(layout):
    return TENSORS[layout](torch.from_numpy(noise(2, *SIZE, 3)))


def array_of(value):
    return value.numpy() if isinstance(value, torch.Tensor) else np.asarray(value)


def traits(result, source):
    values = array_of(result)
    layout = result.stride() if isinstance(result, torch.Tensor) else result.strides
    aliases = np.may_share_memory(values, array_of(source))
    return type(result), result.dtype, result.shape, layout, aliases, values.flags.writeable


def steps_taken(step, source):
    """How many of ours did the work, once the result is known to be upstream's in every way."""
    expected, before = step(source), array_of(source).copy()
    with hf_fastpatch.enable():
        (actual, again), steps = with_fast_steps(lambda: (step(source), step(source)))
    assert traits(actual, source) == traits(expected, source)
    assert array_of(actual).tobytes() == array_of(expected).tobytes()
    assert np.array_equal(array_of(source), before)
    if steps:
        assert not np.may_share_memory(array_of(actual), array_of(again))
        assert getattr(actual, "_base", None) is None  # `detach_` refuses a view
    return steps // 2


def engines_of_call(processor, *inputs):
    call = partial(processor, *inputs, return_tensors="pt")
    expected = call()
    with hf_fastpatch.enable():
        actual, records = counted(call)
    assert_same(actual, expected)
    return [engine for _, engine, _ in records]


def converter(processor, **kwargs):
    name = "_process_image" if IS_OLD else "process_image"
    return lambda image: getattr(processor, name)(image, **kwargs)


def resizer(size=(97, 530), filter=BICUBIC, **kwargs):
    return lambda image: functional.resize(image, size, filter, **kwargs)


def resize_kernel():
    return functional._utils._KERNEL_REGISTRY[functional.resize][torch.Tensor]


@pytest.mark.parametrize("do_convert_rgb", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_picture_becomes_upstreams_tensor(layout, do_convert_rgb):
    convert = converter(Tiling(), do_convert_rgb=do_convert_rgb)
    steps = steps_taken(convert, LAYOUTS[layout](noise(*SIZE, 3)))
    assert steps == 1 or layout not in ("pillow", "hwc", "hwc-tensor")


@has_back_ends
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_picture_becomes_upstreams_array(layout):
    convert = converter(transformers.LlavaNextImageProcessorPil(), do_convert_rgb=True)
    assert steps_taken(convert, LAYOUTS[layout](noise(*SIZE, 3))) == 1 or layout != "pillow"


@pytest.mark.parametrize("mode", ["L", "1", "P", "RGBA", "LA", "CMYK", "YCbCr"])
def test_other_modes(mode):
    image = picture(*SIZE).convert(mode)
    taken = steps_taken(converter(Tiling(), do_convert_rgb=True), image)
    assert taken == (mode in ("L", "1", "P", "CMYK"))
    if len(image.getbands()) == 1:  # not every version takes two or four as they are
        assert not steps_taken(converter(Tiling(), do_convert_rgb=False), image)


@pytest.mark.parametrize("width", [2, 3, 17, 64, 1001])
def test_packing_writes_its_own_rows_alone(width):
    wide, out = noise(9, width, 4), np.full((11, width, 3), 7, np.uint8)
    pack([wide[:4].transpose(2, 0, 1), wide[4:].transpose(2, 0, 1)], out[1:])
    assert np.array_equal(out[1:-1], wide[..., :3])
    assert (out[[0, -1]] == 7).all()


def test_frames_are_stacked_as_upstream_does():
    def stack(first):
        return video_utils.convert_pil_frames_to_video([[first, picture(*SIZE, seed=1)]])[0]

    assert steps_taken(stack, picture(*SIZE)) == 1


@pytest.mark.parametrize("form", [np.asarray, torch.from_numpy])
def test_a_video_becomes_upstreams_planes(form):
    processor = transformers.InternVLVideoProcessor()
    upstream = type(processor)._prepare_input_videos
    steps = steps_taken(
        lambda video: pictures.prepare_videos(upstream, processor, [video])[0],
        form(noise(3, *SIZE, 3)),
    )
    assert steps == 1 or (IS_OLD and form is torch.from_numpy)  # which is left as it is


@pytest.mark.parametrize("layout", TENSORS)
def test_a_tensor_is_resized_as_by_torchvision(layout, threads):
    assert steps_taken(resizer(), batch(layout)) == 1


@pytest.mark.platforms
@pytest.mark.parametrize("size", [(16, 16), (SIZE[0], 100), (100, SIZE[1]), (600, 700)])
@pytest.mark.parametrize(
    "filter", ["bicubic", *["bilinear"] * INTEGER_BILINEAR, *["lanczos"] * TORCH_HAS_LANCZOS]
)
def test_every_filter_and_direction(filter, size):
    image = torch.from_numpy(pattern("saturated", *SIZE, 0)).permute(2, 0, 1)
    assert steps_taken(resizer(size, InterpolationMode(filter)), image) == 1


def test_every_engine_gives_the_same_call(engine):
    expected = "upstream" if engine == "portable" else "steps"
    assert engines_of_call(Tiling(), picture(*SIZE)) == [expected]


def test_a_size_may_have_been_worked_out_with_torch():
    assert steps_taken(resizer((np.int64(90), torch.tensor(70))), batch("planes")) == 1


@pytest.mark.parametrize(
    "resize",
    [
        resizer(SIZE),
        resizer([100]),
        resizer((40, 1)),
        resizer(antialias=False),
        resizer(filter=InterpolationMode.NEAREST_EXACT),
        lambda image: resizer()(image.float()),
        lambda image: resizer()(image[:, :1]),
        lambda image: resizer()(image[:, :1].expand(-1, 3, -1, -1)),
    ],
)
def test_other_resizes_are_torchvisions(resize):
    assert not steps_taken(resize, batch("planes"))


@has_back_ends
@pytest.mark.parametrize("resample", range(6))
@pytest.mark.parametrize("layout", ["hwc", "strided", "fortran"])
def test_an_array_is_resized_as_by_pillow(layout, resample):
    processor, size = transformers.LlavaNextImageProcessorPil(), SizeDict(height=60, width=500)
    image = ARRAY_LAYOUTS[layout](noise(*SIZE, 3)).transpose(2, 0, 1)
    steps = steps_taken(lambda image: processor.resize(image, size, resample), image)
    assert steps == (resample in (1, 2, 3))


@pytest.mark.parametrize("do_normalize", [False, True])
@pytest.mark.parametrize("do_rescale", [False, True])
@pytest.mark.parametrize("layout", TENSORS)
def test_a_tensor_is_normalised_as_by_upstream(layout, do_rescale, do_normalize):
    processor, settings = Tiling(), (do_rescale, 1 / 255, do_normalize, MEAN, STD)
    steps = steps_taken(lambda x: processor.rescale_and_normalize(x, *settings), batch(layout))
    assert steps == (do_rescale or do_normalize)


@has_back_ends
@pytest.mark.parametrize("layout", ["one", "one-interleaved"])
def test_an_array_is_normalised_as_by_upstream(layout):
    processor, image = transformers.LlavaNextImageProcessorPil(), batch(layout).numpy()
    assert steps_taken(lambda image: processor.rescale(image, 1 / 255), image) == 1
    steps = steps_taken(lambda x: processor.normalize(x, MEAN, STD), image / np.float32(255))
    assert steps == (layout == "one-interleaved")


def test_an_error_is_upstreams():
    call = partial(Tiling(), picture(*SIZE), do_rescale=False, image_std=[0.0, 1.0, 1.0])
    with pytest.raises(ValueError, match="zero") as expected:
        call()
    with hf_fastpatch.enable(), pytest.raises(ValueError, match="zero") as actual:
        call()
    assert str(actual.value) == str(expected.value)


def test_the_scope_ends_with_the_call_even_one_that_fails():
    kernel, processor = resize_kernel(), Tiling()
    with hf_fastpatch.enable():
        processor(picture(*SIZE), return_tensors="pt")
        with pytest.raises((TypeError, ValueError)):
            processor(object())
        assert resize_kernel() is kernel
        probes.results.clear()
        converter(processor)(picture(*SIZE))
        processor.rescale_and_normalize(batch("planes"), True, 1 / 255, True, MEAN, STD)
    assert not probes.results._values


def test_another_threads_resize_is_torchvisions():
    results = []
    thread = threading.Thread(target=lambda: results.append(resizer()(batch("planes"))))
    _, steps = with_fast_steps(lambda: (thread.start(), thread.join()))
    assert len(results) == 1
    assert not steps
    assert not probes.results._values


def test_calls_may_overlap_in_threads():
    kernel, processor, results = resize_kernel(), Tiling(), {}
    images = [picture(SIZE[0] + seed, SIZE[1], seed) for seed in range(4)]

    def call(index):
        results[index] = processor(images[index], return_tensors="pt")

    with hf_fastpatch.enable():
        threads = [threading.Thread(target=call, args=[index]) for index in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert resize_kernel() is kernel
    for index, image in enumerate(images):
        assert_same(results[index], processor(image, return_tensors="pt"))


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_inherit_another_threads_call():
    kernel, entered, forked = resize_kernel(), threading.Event(), threading.Event()

    def call():
        with_fast_steps(lambda: (entered.set(), forked.wait()))

    thread = threading.Thread(target=call)
    thread.start()
    entered.wait()
    if (child := os.fork()) == 0:
        os._exit(resize_kernel() is not kernel)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", [torch.jit.trace, lambda f, example: make_fx(f)(example)])
def test_a_tracer_records_upstreams_operations(trace):
    def resize(image):
        return with_fast_steps(lambda: resizer()(image))[0]

    image = batch("planes")
    assert torch.equal(trace(resize, image)(255 - image), resizer()(255 - image))


def test_a_compiler_meets_upstreams_steps():
    processor, image = Tiling(), batch("planes")

    def steps(image):
        return processor.normalize(resizer()(image).float(), MEAN, STD)

    with hf_fastpatch.enable():
        compiled = torch.compile(steps, backend="eager", fullgraph=True)
        actual, count = with_fast_steps(lambda: compiled(image))
    assert not count
    assert torch.equal(actual, steps(image))


class OwnConversion(Tiling):
    def convert_to_rgb(self, image, *args, **kwargs):
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)


class OwnResize(Tiling):
    def resize(self, image, *args, **kwargs):
        return super().resize(image, *args, **kwargs).flip(-1)


class OwnNormalisation(Tiling):
    def normalize(self, image, *args, **kwargs):
        return image - image.mean()


@pytest.mark.parametrize("cls", [OwnConversion, OwnResize, OwnNormalisation])
def test_a_subclass_keeps_its_step_and_gains_the_others(cls):
    assert engines_of_call(Tiling(), picture(*SIZE)) == ["steps"]  # what this learns is not used
    assert engines_of_call(cls(), picture(*SIZE)) == ["steps"]


def test_a_step_that_fails_its_self_check_is_left_to_upstream(monkeypatch):
    filled = strides.OutputStrides.filled

    def wrong(*args):
        result = filled(*args)
        result[..., 5, 5] += 1
        return result

    monkeypatch.setattr(strides.OutputStrides, "filled", wrong)
    with pytest.warns(UserWarning, match="failed its self-check") as warnings:
        assert engines_of_call(Tiling(), picture(*SIZE)) == ["upstream"]
    for step in ("conversion", "resize", "normalisation"):
        assert sum(step in str(warning.message) for warning in warnings) == 1


def test_switched_off_no_step_runs(monkeypatch):
    monkeypatch.setenv("HF_FASTPATCH_OFF", "1")
    assert "steps" not in engines_of_call(Tiling(), picture(*SIZE))
    assert not probes.results._values


def test_segmentation_maps_are_upstreams():
    labels = Image.fromarray(noise(*SIZE) % 9)
    processor = class_of("Segformer")(do_reduce_labels=True)
    assert engines_of_call(processor, picture(*SIZE), labels) == ["steps"]


def test_annotations_are_upstreams():
    box = {"bbox": [10, 20, 200, 100], "category_id": 3, "area": 20000, "iscrowd": 0}
    annotations = {"image_id": 1, "annotations": [box]}
    call = partial(
        class_of("Detr")(),
        picture(*SIZE),
        annotations=annotations,
        return_tensors="pt",
        masks_path=".",
    )
    expected = call()
    with hf_fastpatch.enable():
        actual, [(_, engine, _)] = counted(call)
    assert engine == "steps"
    assert_same(actual.pop("labels")[0], expected.pop("labels")[0])
    assert_same(actual, expected)
