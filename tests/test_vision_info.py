"""`process_vision_info` against qwen-vl-utils' own."""

import base64

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import noise, picture, pictures, write_mp4

import hf_fastpatch
from hf_fastpatch.engines.native.core import core

stock = pytest.importorskip("qwen_vl_utils")


def comparable(value):
    if isinstance(value, Image.Image):
        return type(value), value.mode, value.size, value.info, value.tobytes()
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.numpy().tobytes()
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    return type(value)(map(comparable, value)) if isinstance(value, list | tuple) else value


def assert_equal(content, **kwargs):
    messages = [{"role": "system", "content": "Hi"}, {"role": "user", "content": content}]
    for conversations in (messages, [messages, messages]):
        actual = hf_fastpatch.process_vision_info(conversations, **kwargs)
        same = comparable(actual) == comparable(stock.process_vision_info(conversations, **kwargs))
        assert same


sizing = st.one_of(
    st.just({}),
    st.fixed_dictionaries({"min_pixels": st.integers(1, 40000), "max_pixels": st.just(60000)}),
    st.fixed_dictionaries({"min_pixels": st.just(1), "max_pixels": st.integers(50000, 90000)}),
    st.fixed_dictionaries(
        {"resized_height": st.integers(20, 300), "resized_width": st.integers(20, 300)}
    ),
)


@given(
    image=pictures({"pillow": Image.fromarray}, 400), sizing=sizing, patch=st.sampled_from([14, 16])
)
def test_any_image(engine, image, sizing, patch):
    assert_equal([{"type": "image", "image": image, **sizing}], image_patch_size=patch)


def test_the_kernel_does_the_resizing(engine, monkeypatch):
    calls, write = [], core.write_rows
    monkeypatch.setattr(core, "write_rows", lambda *a: calls.append(a[1].isa) or write(*a))
    assert_equal([{"image": picture()}])
    assert set(calls) == (set() if engine == "portable" else {engine})


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P", "LA"])
def test_every_kind_of_source(threads, tmp_path, mode):
    path = tmp_path / "a.png"
    Image.fromarray(noise(45, 70, 4)).convert(mode).save(path, dpi=(72, 72))
    uri = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
    sources = [str(path), f"file://{path}", uri, Image.open(path), picture(56, 56)]
    assert_equal([*({"image": source} for source in sources), {"image_url": uri}])


@pytest.mark.parametrize("flags", [(False, False), (True, False), (True, True)])
def test_video_and_the_shape_of_the_results(flags):
    kwargs = dict(zip(("return_video_kwargs", "return_video_metadata"), flags, strict=True))
    assert_equal([{"type": "text", "text": "nothing to see"}], **kwargs)
    assert_equal(
        [{"video": [picture(), picture(seed=1), picture(seed=2)]}, {"image": picture()}], **kwargs
    )


def test_a_video_file(tmp_path):
    assert_equal([{"video": write_mp4(tmp_path / "a.mp4"), "nframes": 4}], return_video_kwargs=True)


def test_its_settings_are_read_live_and_its_errors_are_kept(monkeypatch):
    monkeypatch.setattr(stock.vision_process, "IMAGE_MAX_TOKEN_NUM", 6)
    assert_equal([{"image": picture(300, 400)}])
    for element in ({"type": "image"}, {"image": "data:image/png,x"}, {"image": picture(1, 300)}):
        with pytest.raises(ValueError):
            hf_fastpatch.process_vision_info([{"content": [element]}])
