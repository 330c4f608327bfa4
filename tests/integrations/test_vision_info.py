"""qwen-vl-utils with our patch, and our `process_vision_info`, against that library's own code."""

import base64
import functools
import inspect
import io
import pickle
import re
import sys
import types
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from support import ROOT, assert_same, noise, picture, pictures, run_python, write_mp4
from support.videos import needs_decoder, write_video

import hf_fastpatch
from hf_fastpatch.common.equality import difference
from hf_fastpatch.engines.native.core import core
from hf_fastpatch.integrations.qwen_vl_utils import fetching, functions
from hf_fastpatch.integrations.qwen_vl_utils.rounded_float import checked_kernel
from hf_fastpatch.integrations.qwen_vl_utils.threads import install_executor
from hf_fastpatch.report import counting, switches
from hf_fastpatch.scope import upstream_only
from hf_fastpatch.sources.video import streams

stock = pytest.importorskip("qwen_vl_utils")
NAMES = ["fetch_image", "fetch_video", "process_vision_info"]
FEWEST_PIXELS = fetching._FEWEST_PIXELS
SMALL = {"min_pixels": 3000, "max_pixels": 7000}
EVERYTHING = {"return_video_kwargs": True, "return_video_metadata": True}
pytestmark = pytest.mark.filterwarnings("error:hf_fastpatch. (qwen-vl-utils|this release)")
no_second_reader = pytest.mark.skipif(
    hasattr(torchvision.io, "read_video"), reason="this torchvision still reads video"
)


@pytest.fixture(autouse=True)
def kernel_for_any_size(monkeypatch):
    """The pictures here are small, so that the tests are quick."""
    monkeypatch.setattr(fetching, "_FEWEST_PIXELS", 0)


@pytest.fixture(scope="module")
def movie(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("videos") / "movie.mp4", size=(90, 120))


@pytest.fixture
def resizes(monkeypatch):
    """The instruction set of each of the kernel's resizes."""
    calls, write = [], core.write_rows
    monkeypatch.setattr(core, "write_rows", lambda *a: calls.append(a[1].isa) or write(*a))
    return calls


def ours(*content, **kwargs):
    return hf_fastpatch.process_vision_info([{"content": list(content)}], **kwargs)


def assert_equal(content, clean=None, **kwargs):
    def messages(content):
        return [{"role": "system", "content": "Hi"}, {"role": "user", "content": content}]

    actual = hf_fastpatch.process_vision_info(messages(content), **kwargs)
    expected = stock.process_vision_info(messages(clean or content), **kwargs)
    assert not difference(actual, expected)


def data_url(kind, path):
    return f"data:{kind};base64," + base64.b64encode(Path(path).read_bytes()).decode()


sizing = st.one_of(
    st.just({}),
    st.fixed_dictionaries({"min_pixels": st.integers(1, 40000), "max_pixels": st.just(60000)}),
    st.fixed_dictionaries({"min_pixels": st.just(1), "max_pixels": st.integers(50000, 90000)}),
    st.fixed_dictionaries(
        {"resized_height": st.integers(20, 300), "resized_width": st.integers(20, 300)}
    ),
)
patches = st.sampled_from([14, 16])


@given(image=pictures({"pillow": Image.fromarray}, 400), sizing=sizing, patch=patches)
def test_any_image(engine, image, sizing, patch):
    assert_equal([{"type": "image", "image": image, **sizing}], image_patch_size=patch)


@settings(max_examples=12)
@given(image=pictures({"pillow": Image.fromarray}, 80), sizing=sizing, patch=patches)
def test_any_list_of_frames(engine, image, sizing, patch):
    frames = [image, ImageOps.invert(image), ImageOps.flip(image).convert("L")]
    assert_equal([{"video": frames, **sizing}], image_patch_size=patch, **EVERYTHING)


@needs_decoder
def test_the_kernel_does_the_resizing(engine, threads, resizes, movie):
    frames = {"video": [picture()] * 2, **SMALL}
    for element, count in [({"image": picture()}, 1), (frames, 4), ({"video": movie, **SMALL}, 8)]:
        assert_equal([element])
        resizes.clear()  # of the checks before a first use
        ours(element)
        if engine != "portable" and "video" in element and not checked_kernel():
            pytest.skip("the kernel lacks this build's float arithmetic")
        assert resizes == ([] if engine == "portable" else [engine] * count)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P", "LA"])
def test_every_kind_of_source(threads, tmp_path, mode):
    path, image = tmp_path / "a.png", Image.fromarray(noise(45, 70, 4))
    opaque = image if mode == "RGBA" else image.convert("RGB")
    opaque.convert(mode).save(path, dpi=(72, 72))
    url = data_url("image/png", path)
    sources = [str(path), f"file://{path}", url, Image.open(path), image.convert(mode)]
    assert_equal([*({"image": source} for source in sources), {"image_url": url}])
    assert_equal([{"video": sources[:3], "sample_fps": 4, "raw_fps": 24, **SMALL}], **EVERYTHING)


def test_sources_and_messages_that_it_refuses(tmp_path):
    picture().save(path := tmp_path / "a.jpg")
    data, url = path.read_bytes(), data_url("image/jpeg", path)
    arrow = dict.fromkeys(["text", "image", "video", "resized_height", "resized_width"])
    elements = [
        *({"image": s} for s in (path, data, io.BytesIO(data), {"bytes": data, "path": None})),
        {"type": "image_url", "image_url": {"url": url, "detail": "high"}},
        {"type": "image", "url": url},
        {"type": "image", "path": str(path)},
        {**arrow, "type": "image", "image": str(path)},
    ]
    text = {**arrow, "type": "text", "text": "Hi"}
    assert_equal([*elements, text], clean=[{"image": str(path)}] * len(elements))
    frames = {"video": [str(path)] * 2, **SMALL}
    assert_equal([{**arrow, **frames, "video": [path, data]}], clean=[frames])


def test_an_image_by_url(tmp_path, served):
    picture().save(tmp_path / "a.jpg")
    assert_equal([{"image": served(tmp_path / "a.jpg")}])
    with pytest.raises(stock.vision_process.requests.HTTPError, match="gone"):
        ours({"image": served(tmp_path / "gone.jpg")})


def turned(path):
    (exif := Image.Exif())[0x0112] = 6
    picture().save(path, exif=exif)
    return picture().transpose(Image.Transpose.ROTATE_270)


def deep(path):
    Image.fromarray(noise(45, 70).astype(np.uint16) * 257).save(path)
    return Image.fromarray(noise(45, 70))


def clear_grey(path):
    marks = noise(45, 70) > 127
    Image.fromarray(np.dstack([marks * np.uint8(0), marks * np.uint8(255)])).save(path)
    return Image.fromarray(~marks)


def clear_palette(path):
    marks = noise(45, 70) > 127
    (image := Image.fromarray(marks.astype(np.uint8))).putpalette([0] * 6)
    image.save(path, transparency=0)
    return Image.fromarray(~marks)


@pytest.mark.parametrize("write", [turned, deep, clear_grey, clear_palette])
def test_a_file_gives_its_picture_unless_strict(tmp_path, monkeypatch, write):
    right = write(path := str(tmp_path / "odd.png"))
    with pytest.warns(UserWarning, match=r"odd\.png.*HF_FASTPATCH_STRICT") as said:
        assert_equal([{"image": path}], clean=[{"image": right}])
        assert_equal([{"video": [path], **SMALL}], clean=[{"video": [right], **SMALL}])
    assert sum("hf_fastpatch" in str(warning.message) for warning in said) == 1
    monkeypatch.setenv("HF_FASTPATCH_STRICT", "1")
    assert_equal([{"image": path}, {"image": Image.open(path)}])


def test_a_sixteen_bit_pillow_image_is_not_white(tmp_path):
    right = deep(tmp_path / "a.png")
    with pytest.warns(UserWarning, match="more than 8 bits"):
        assert_equal([{"image": Image.open(tmp_path / "a.png")}], clean=[{"image": right}])


@pytest.mark.parametrize("flags", [(False, False), (True, False), (True, True)])
def test_the_shape_of_the_results(flags):
    kwargs = dict(zip(EVERYTHING, flags, strict=True))
    assert_equal([{"type": "text", "text": "nothing to see"}], **kwargs)
    assert_equal([{"video": [picture(), picture(seed=1)], **SMALL}, {"image": picture()}], **kwargs)
    batch = [[{"content": [{"image": picture(seed=seed)}]}] for seed in range(2)]
    actual = hf_fastpatch.process_vision_info(batch, *flags)
    assert not difference(actual, stock.process_vision_info(batch, *flags))


@needs_decoder
@pytest.mark.parametrize(
    "options",
    [
        {"nframes": 2},
        {"fps": 12, **SMALL},
        {"video_start": 1.1, "video_end": 3, "fps": 3, **SMALL},
        {"nframes": 6, "resized_height": 84, "resized_width": 200},
    ],
)
def test_a_video_file(movie, monkeypatch, options):
    monkeypatch.setattr(streams, "_SKIPPING_FROM_PIXELS", 0)
    assert_equal([{"video": movie, **options}], **EVERYTHING)
    assert_equal([{"video": movie, **options}], return_video_kwargs=True, image_patch_size=16)


@needs_decoder
def test_a_video_that_needs_no_resizing_or_is_turned(tmp_path):
    for name, rotation in [("a.mp4", 0), ("b.mp4", 90)]:
        path = write_video(tmp_path / name, size=(56, 84), rotation=rotation, count=12)
        assert_equal([{"video": path, **SMALL}], **EVERYTHING)


@needs_decoder
def test_every_way_of_naming_a_video(movie, served):
    data = Path(movie).read_bytes()
    for source in (Path(movie), f"file://{movie}", data, data_url("video/mp4", movie)):
        assert_equal([{"video": source, **SMALL}], [{"video": movie, **SMALL}], **EVERYTHING)
    assert_equal([{"video": served(movie), **SMALL}], **EVERYTHING)


@needs_decoder
def test_a_video_is_decoded_a_frame_at_a_time(movie, monkeypatch):
    ours({"video": movie, **SMALL})
    decoder, counts = functions.torchcodec_decoders().VideoDecoder, []
    decode = decoder.get_frames_at
    monkeypatch.setattr(
        decoder, "get_frames_at", lambda s, i: counts.append(len(i)) or decode(s, i)
    )
    ours({"video": movie, "nframes": 6, **SMALL})
    assert counts == [1] * 6


@needs_decoder
def test_another_reader_keeps_its_place(movie, monkeypatch):
    video = torch.from_numpy(noise(4, 30, 40, 3)).permute(0, 3, 1, 2)
    ours({"video": movie, **SMALL})
    monkeypatch.setattr(stock.vision_process, "get_video_reader_backend", lambda: "decord")
    monkeypatch.setitem(
        stock.vision_process.VIDEO_READER_BACKENDS, "decord", lambda ele: (video, {}, 2.0)
    )
    assert_equal([{"video": movie, **SMALL}], **EVERYTHING)


def test_its_settings_are_read_live(monkeypatch):
    monkeypatch.setattr(stock.vision_process, "IMAGE_MAX_TOKEN_NUM", 6)
    monkeypatch.setattr(stock.vision_process, "VIDEO_MIN_TOKEN_NUM", 30)
    assert_equal([{"image": picture(300, 400)}, {"video": [picture()]}])


@pytest.mark.parametrize(
    ("element", "message"),
    [
        ({"type": "image"}, "should in content"),
        ({"image": "data:image/png,x"}, "data:image/png,x"),
        ({"image": "data:image/png;base64,AAAA"}, "no known image format"),
        ({"image": "gone.png"}, r"gone\.png"),
        ({"image": picture(1, 300)}, "300x1.*aspect ratio"),
        ({"image": picture(20, 2000), **SMALL}, "2000x20.*max_pixels=7000"),
        ({"video": [picture(), picture(90, 45)]}, "frame 1 of a video"),
    ],
)
def test_errors_say_more_and_keep_their_types(element, message):
    with pytest.raises(Exception) as theirs:
        stock.process_vision_info([{"content": [element]}])
    with pytest.raises(theirs.type, match=message):
        ours(element)


@needs_decoder
@no_second_reader
def test_the_real_error_of_a_video_is_raised(movie, tmp_path):
    with pytest.raises(ValueError, match=r"nframes should in interval \[2, 48\]"):
        ours({"video": movie, "nframes": 100})
    with pytest.raises(FileNotFoundError, match=r"gone\.mp4"):
        ours({"video": str(tmp_path / "gone.mp4")})
    (tmp_path / "text.mp4").write_text("no video")
    with pytest.raises(RuntimeError, match=r"text\.mp4"):
        ours({"video": str(tmp_path / "text.mp4")})
    with pytest.raises(RuntimeError, match=r"movie\.mp4 is 120x90.*max_pixels=800"):
        ours({"video": movie, "min_pixels": 1, "max_pixels": 800})


@no_second_reader
def test_with_no_decoder_the_error_names_it(movie, monkeypatch, release):
    module = release()
    monkeypatch.setattr(functions, "torchcodec_decoders", lambda: None)
    module.get_video_reader_backend = lambda: "torchvision"
    with pytest.raises(AttributeError, match=r"movie\.mp4.*pip install .torchcodec"):
        functions.fetch_video(module.fetch_video, {"video": movie})


def test_enable_covers_every_name_and_disable_restores_them(resizes):
    owners = stock, stock.vision_process
    before = [getattr(owner, name) for owner in owners for name in NAMES]
    element = {"video": [picture()], **SMALL}
    expected = stock.fetch_video(element)
    with hf_fastpatch.enable():
        after = [getattr(owner, name) for owner in owners for name in NAMES]
        assert [function.__wrapped__ for function in after] == before
        assert pickle.loads(pickle.dumps(stock.fetch_image)) is stock.fetch_image
        assert torch.equal(stock.fetch_video(ele=element), expected)
        resizes.clear()
        before[2]([{"content": [{"image": picture()}]}])  # a name imported before enable()
        assert len(resizes) == 1
    assert [getattr(owner, name) for owner in owners for name in NAMES] == before


def test_enable_does_not_import_it_but_waits_for_it():
    run_python("""
        import sys, hf_fastpatch
        hf_fastpatch.enable()
        assert "qwen_vl_utils" not in sys.modules
        from qwen_vl_utils.vision_process import fetch_image
        import qwen_vl_utils
        assert qwen_vl_utils.fetch_image is fetch_image
        hf_fastpatch.disable()
        assert qwen_vl_utils.fetch_image is fetch_image.__wrapped__
    """)


@pytest.fixture
def release(monkeypatch):
    """Installs a copy of `vision_process`, with one change."""
    source = inspect.getsource(stock.vision_process)

    def install(old="", new="", replace=str.replace):
        if old not in source:
            pytest.skip("qwen-vl-utils has changed")
        module = types.ModuleType(stock.vision_process.__name__)
        exec(replace(source, old, new), vars(module))
        monkeypatch.setitem(sys.modules, module.__name__, module)
        return module

    return install


def attach(module):
    """Sets each wrapper in place of its function, as `enable()` does."""
    install_executor(module)
    steps = functions.fetch_image, functions.fetch_video, functions.vision_info
    for name, step in zip(NAMES, steps, strict=True):
        if function := getattr(module, name, None):
            wrapper = functools.partial(step, function)
            setattr(module, name, functools.wraps(function)(wrapper))


def warnings_of_two_equal_calls(module, messages):
    expected = module.process_vision_info(messages)
    attach(module)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(2):
            assert not difference(module.process_vision_info(messages), expected)
    return [str(w.message) for w in said if "hf_fastpatch" in str(w.message)]


@needs_decoder
@pytest.mark.parametrize(
    "change",
    [
        ("(resized_width, resized_height))", "(resized_width, resized_height), Image.LANCZOS)"),
        ("Image.open(bio)", "Image.open(bio).rotate(180)"),
        ("InterpolationMode.BICUBIC", "InterpolationMode.BILINEAR"),
        ("    nframes, _, height, width =", "    video = video / 2; nframes, _, height, width ="),
        ("indices=idx).data", "indices=idx).data.flip(1)"),
        (
            "    if len(image_inputs) == 0:",
            "    image_inputs = [i.size for i in image_inputs]\n    if 0:",
        ),
        ("    ## resize", "    image = image.rotate(180) if 'turn' in ele else image"),
    ],
)
def test_a_later_release_is_not_changed_by_us(movie, tmp_path, release, change):
    picture().save(tmp_path / "a.png")
    images = [{"image": data_url("image/png", tmp_path / "a.png"), "turn": True}]
    messages = [{"content": [*images, {"video": [picture()], **SMALL}, {"video": movie, **SMALL}]}]
    ours_said = warnings_of_two_equal_calls(release(*change), messages)
    assert ours_said and len(set(ours_said)) == len(ours_said)


def renamed(source, name, _):
    imported = {"ThreadPoolExecutor", "requests", "torch", "transforms"}
    source = re.sub(rf"(?<![.\w]){name}\b", "other", source)
    return (
        re.sub(r"(import (io, )?)other", rf"\1{name} as other", source)
        if name in imported
        else source
    )


@needs_decoder
@pytest.mark.parametrize("name", sorted(functions._NAMES))
def test_a_renamed_name_means_its_own_code_and_one_warning(movie, release, counted, name):
    content = [{"image": picture()}, {"video": [picture()], **SMALL}, {"video": movie, **SMALL}]
    module = release(name, replace=renamed)
    assert len(warnings_of_two_equal_calls(module, [{"content": content}])) == 1
    assert {engine for _, engine, _, _ in counted} == {"upstream"}


@pytest.fixture
def counted(monkeypatch):
    """(function, engine, reason, pictures) of each of its calls that is counted."""
    calls = []

    def note(route, engine, reason, pictures, seconds):
        if route.startswith("qwen_vl_utils."):
            calls.append((route.removeprefix("qwen_vl_utils."), engine, reason, pictures))

    monkeypatch.setattr(counting, "note", note)
    return calls


@needs_decoder
def test_each_call_is_counted_once_and_no_probe_is(engine, movie, release, counted):
    attach(module := release())  # whose checks are yet to run
    content = [{"video": [picture()] * 4, **SMALL}, {"video": movie, "nframes": 6, **SMALL}]
    module.process_vision_info([{"content": [*content, {"image": picture()}]}], True, True)
    name = "portable" if engine == "portable" else "native"
    frames = name if checked_kernel() else "portable"
    videos = [("fetch_video", frames, None, count) for count in (4, 6)]
    assert counted == [*videos, ("fetch_image", name, None, 1)]


def test_a_bypass_holds_on_the_librarys_threads(counted, resizes):
    element, executor = {"video": [picture()] * 4, **SMALL}, stock.vision_process.ThreadPoolExecutor
    expected = stock.fetch_video(element)
    with hf_fastpatch.enable():
        assert torch.equal(upstream_only(lambda: stock.fetch_video(element)), expected)
        assert not resizes and not counted
        stock.fetch_video(element)
        assert resizes and [name for name, *_ in counted] == ["fetch_video"]
    assert stock.vision_process.ThreadPoolExecutor is executor


def test_another_tools_wrapper_around_ours_keeps_the_kernel(release, counted):
    attach(module := release())
    inner, element = module.fetch_image, {"image": picture()}
    module.fetch_image = lambda ele, **kwargs: inner(ele, **kwargs)
    (actual,), _ = module.process_vision_info([{"content": [element]}])
    assert not difference(actual, stock.fetch_image(element))
    assert counted == [("fetch_image", "native", None, 1)]


@needs_decoder
def test_switched_off_it_reads_what_it_can_itself(movie, tmp_path, monkeypatch, counted, resizes):
    turned(path := tmp_path / "a.png")
    monkeypatch.setenv("HF_FASTPATCH_OFF", "1")
    content = [{"video": [str(path)] * 2, **SMALL}, {"video": movie, "nframes": 4, **SMALL}]
    ours({"type": "text", "text": "Hi"})
    resizes.clear()
    assert_equal([*content, {"image": str(path)}])
    calls = [("fetch_video", 2), ("fetch_video", 4), ("fetch_image", 1)]
    assert counted == [(name, "upstream", switches.OFF, count) for name, count in calls]
    assert not resizes
    assert_equal([{"image": path.read_bytes()}], clean=[{"image": str(path)}])
    assert_equal([{"video": [path] * 2, **SMALL}, {**content[1], "video": Path(movie)}], content)


@pytest.fixture
def recipe(checkpoints, tmp_path, monkeypatch):
    """Runs a recipe from the manual on four seconds of video, with other sampling if given."""
    monkeypatch.chdir(tmp_path)
    write_video("clip.mp4", size=(96, 128))
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/video.md").read_text("utf-8"), re.S)

    def run(model, kind, videos='{"type": "video", "video": "clip.mp4"}'):
        (code,) = [block for block in blocks if model in block and "qwen_vl_utils" in block]
        code = code.replace(f'"Qwen/{model}"', repr(checkpoints[kind]))
        code = code.replace('{"type": "video", "video": "clip.mp4"}', videos)
        exec(code, fast := {"picture": picture})
        hf_fastpatch.disable()
        exec(code.replace("hf_fastpatch.enable()", ""), slow := {"picture": picture})
        assert_same(fast["inputs"], slow["inputs"])
        return fast["inputs"], fast["processor"]

    return run


THREE_VIDEOS = """
    {"type": "video", "video": "clip.mp4", "fps": 1},
    {"type": "video", "video": "clip.mp4", "nframes": 4, "video_start": 2},
    {"type": "video", "video": [picture(112, 112)] * 4, "sample_fps": 4}
"""


@needs_decoder
def test_the_recipe_for_qwen2_5(recipe):
    inputs, _ = recipe("Qwen2.5-VL-3B-Instruct", "qwen2_5_vl")
    assert inputs["second_per_grid_ts"].tolist() == [1.0]
    assert inputs["video_grid_thw"].tolist() == [[4, 20, 28]]
    inputs, _ = recipe("Qwen2.5-VL-3B-Instruct", "qwen2_5_vl", THREE_VIDEOS)
    assert inputs["second_per_grid_ts"].tolist() == [2.0, 1.0, 0.5]
    assert inputs["video_grid_thw"].tolist() == [[2, 20, 28], [2, 20, 28], [2, 24, 24]]


@needs_decoder
def test_the_recipe_for_qwen3(recipe):
    def times(inputs, processor):
        text = processor.tokenizer.decode(inputs["input_ids"][0])
        return list(map(float, re.findall(r"<([\d.]+) seconds>", text)))

    inputs, processor = recipe("Qwen3-VL-2B-Instruct", "qwen3_vl")
    assert times(inputs, processor) == [0.3, 1.4, 2.5, 3.6]
    assert inputs["video_grid_thw"].tolist() == [[4, 20, 28]]
    inputs, processor = recipe("Qwen3-VL-2B-Instruct", "qwen3_vl", THREE_VIDEOS)
    assert times(inputs, processor) == [0.7, 3.2, 2.3, 3.6, 0.1, 0.6]
    assert inputs["video_grid_thw"].tolist() == [[2, 20, 28], [2, 20, 28], [2, 24, 24]]


def test_a_video_url_in_openais_form(tmp_path):
    path = write_mp4(tmp_path / "a.mp4")
    content = {"type": "video_url", "video_url": {"url": f"file://{path}"}}
    _, (actual,) = hf_fastpatch.process_vision_info([{"content": [content]}])
    _, (expected,) = stock.process_vision_info([{"content": [{"video": path}]}])
    assert torch.equal(actual, expected)


def test_messages_from_pandas(tmp_path):
    pandas = pytest.importorskip("pandas")
    picture().save(path := tmp_path / "a.png")
    content = [{"type": "image", "image": str(path)}, {"type": "text", "text": "Hi"}]
    messages = [{"role": "user", "content": [*content, {"video": [str(path)] * 2, **SMALL}]}]
    pandas.DataFrame({"messages": [messages]}).to_parquet(tmp_path / "a.parquet")
    (row,) = pandas.read_parquet(tmp_path / "a.parquet")["messages"]
    assert isinstance(row[0]["content"], np.ndarray)
    expected = stock.process_vision_info(messages)
    assert not difference(hf_fastpatch.process_vision_info(row), expected)


def test_a_part_of_a_list_of_frames_is_said_to_be_ignored():
    with pytest.warns(UserWarning, match="video_start is ignored"):
        assert_equal([{"video": [picture()] * 2, "video_start": 1, **SMALL}])


@pytest.mark.parametrize(("side", "by_kernel"), [(150, False), (250, True)])
def test_pillow_resizes_a_small_picture(monkeypatch, resizes, side, by_kernel):
    monkeypatch.setattr(fetching, "_FEWEST_PIXELS", FEWEST_PIXELS)
    assert_equal([{"image": picture(side, side)}])  # which also runs the probes
    resizes.clear()
    assert_equal([{"image": picture(side, side)}])
    assert bool(resizes) == by_kernel
