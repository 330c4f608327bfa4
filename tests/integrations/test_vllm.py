"""Our wrappers in vLLM, against a mock with its names. `scripts/real_tools` runs the real one."""

import io
import os
import pickle
import re
import subprocess
import sys
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageFile, ImageOps
from support.interrupts import interrupt_everywhere
from transformers import AutoProcessor

from hf_fastpatch import disable, enable
from hf_fastpatch.attach.loading import wrap_call
from hf_fastpatch.attach.switching import attach_in_place, vllm_plugin
from hf_fastpatch.common.wrapping import rebound
from hf_fastpatch.integrations.vllm import loading
from hf_fastpatch.processors.text import calling as text
from hf_fastpatch.scope import current_scope, upstream_only
from integrations.test_pillow_png import with_a_failing_checksum

PIXELS = np.random.default_rng(0).integers(0, 256, (60, 90, 4), np.uint8)
RGBA = Image.fromarray(PIXELS)
RGB = RGBA.convert("RGB")


@dataclass
class Loaded:
    media: object
    original_bytes: bytes
    io_config: object = None


def normalize_image(image):
    try:
        return ImageOps.exif_transpose(image)
    except Exception:
        return image


class Loader:
    def __init__(self, image_mode="RGB", background="white", decoded_budget=None):
        self.image_mode, self.background = image_mode, background
        self.decoded_budget = decoded_budget

    def _convert_image_mode(self, image):
        if self.image_mode is None:
            return image
        if not image.has_transparency_data:
            return image if image.mode == "RGB" else image.convert("RGB")
        canvas, clear = Image.new("RGB", image.size, self.background), image.convert("RGBA")
        canvas.paste(clear, mask=clear.getchannel("A"))
        return canvas

    def load_bytes(self, data):
        try:
            image = Image.open(io.BytesIO(data))
            if self.decoded_budget is not None:
                self.decoded_budget(image.size)
            (image := normalize_image(image)).load()
        except OSError as error:
            raise ValueError("bad picture") from error
        final = self._convert_image_mode(image)
        return Loaded(final, data, None if final is image else {"on": self.background})


class Connector:
    def _image_io(self, **settings):
        return Loader(**settings)


class Context:
    def call_hf_processor(self, processor, data, kwargs):
        return processor(**data, **kwargs)


@pytest.fixture
def vllm(monkeypatch):
    classes = {"http": Connector}
    registry = SimpleNamespace(
        name2class=classes, register=lambda name: lambda cls: classes.update({name: cls})
    )
    media = SimpleNamespace(
        MEDIA_CONNECTOR_REGISTRY=registry,
        MediaConnector=Connector,
        ImageMediaIO=Loader,
        MediaWithBytes=Loaded,
    )
    parse = SimpleNamespace(normalize_image=normalize_image)
    context = SimpleNamespace(InputProcessingContext=Context)
    for name, module in {"media": media, "parse": parse, "processing.context": context}.items():
        monkeypatch.setitem(sys.modules, f"vllm.multimodal.{name}", module)

    def load(data, **settings):
        return classes["http"]()._image_io(**settings).load_bytes(data)

    return SimpleNamespace(classes=classes, media=media, parse=parse, load=load)


@pytest.fixture
def decoded(monkeypatch):
    """The JPEGs that have been decoded."""
    images, load = [], ImageFile.ImageFile.load

    def counted(image):
        images.extend([image] * bool(image.tile))
        return load(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load", counted)
    return images


def encoded(image, kind, orientation=None, **options):
    if orientation is not None:
        options["exif"] = Image.Exif()
        options["exif"][ExifTags.Base.Orientation] = orientation
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def facts(loaded):
    image = loaded.media
    header = image.mode, image.size, dict(image.info), dict(image.getexif()), loaded.io_config
    return header, image.tobytes(), image.getpalette(), type(image), loaded.original_bytes


JPEG = encoded(RGB, "JPEG")
ALMOST_OPAQUE = RGB.convert("RGBA")
ALMOST_OPAQUE.putpixel((89, 59), (0, 0, 0, 254))
FILES = {
    "jpeg": JPEG,
    "turned": encoded(RGB, "JPEG", 6),
    "no such orientation": encoded(RGB, "JPEG", 9),
    "turned png": encoded(RGB, "PNG", 8),
    "cmyk": encoded(RGB.convert("CMYK"), "JPEG"),
    "opaque": encoded(RGB.convert("RGBA"), "PNG", dpi=(72, 72)),
    "almost opaque": encoded(ALMOST_OPAQUE, "PNG"),
    "clear": encoded(RGBA, "PNG"),
    "palette": encoded(RGB.convert("P"), "PNG"),
    "gif": encoded(RGB, "GIF"),
    "tiff": encoded(RGB, "TIFF", 6),
    # Pillow raises only at the first attempt to load it, and vLLM ignores that one.
    "failing checksum": with_a_failing_checksum(),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_same_picture_every_time(vllm, name):
    settings = [{}, {"background": "red"}, {"image_mode": None}]
    expected = [facts(vllm.load(FILES[name], **each)) for each in settings]
    attach_in_place(pillow=True)
    assert vllm.classes["http"] is not Connector
    for _ in range(3):
        assert [facts(vllm.load(FILES[name], **each)) for each in settings] == expected


@pytest.mark.parametrize("data", [JPEG[:-300], FILES["clear"][:-300], b"text"], ids=len)
def test_a_bad_file_fails_in_the_loader_every_time(vllm, data):
    attach_in_place(pillow=True)
    for _ in range(2):
        with pytest.raises(ValueError, match="bad picture"):
            vllm.load(data)


def test_a_known_file_waits_until_its_pixels_are_wanted(vllm, decoded):
    attach_in_place()
    charges = []
    first, second = (vllm.load(JPEG, decoded_budget=charges.append).media for _ in range(2))
    assert (second.size, dict(second.getexif()), len(decoded)) == (RGB.size, {}, 1)
    assert (second.tobytes(), len(decoded), charges) == (first.tobytes(), 2, [RGB.size] * 2)
    vllm.load(JPEG)  # waiting did not pay
    assert len(decoded) == 3


@pytest.mark.parametrize(
    "use",
    [
        deepcopy,
        lambda image: pickle.loads(pickle.dumps(image)),
        lambda image: Image.fromarray(np.asarray(image)),
        lambda image: image._new(image.im),
    ],
)
def test_a_waiting_picture_serves_as_a_plain_one(vllm, use):
    attach_in_place()
    first, second = vllm.load(JPEG).media, use(vllm.load(JPEG).media)
    assert type(second) is Image.Image and second.tobytes() == first.tobytes()


def test_limits_hold_for_a_known_file(vllm):
    def refuse(_):
        raise ValueError("too large")

    attach_in_place()
    vllm.load(JPEG)
    with pytest.raises(ValueError, match="too large"):
        vllm.load(JPEG, decoded_budget=refuse)


def test_only_a_callers_own_picture_is_copied(vllm):
    attach_in_place()
    loaded = vllm.load(JPEG).media
    assert vllm.parse.normalize_image(loaded).im is loaded.im
    assert vllm.parse.normalize_image(RGB).im is not RGB.im


@pytest.mark.parametrize("comment", [b"", b"large" * 999])
def test_the_number_of_known_files_is_bounded(vllm, monkeypatch, decoded, comment):
    monkeypatch.setattr(loading, "_SMALL_HEADERS", 2)
    monkeypatch.setattr(loading, "_LARGE_HEADERS", 2)
    attach_in_place()
    files = [encoded(RGB, "JPEG", quality=quality, comment=comment) for quality in (50, 60, 70)]
    counts = [vllm.load(files[index]) and len(decoded) for index in (0, 1, 0, 2, 2, 0)]
    assert counts == [1, 2, 2, 3, 3, 4]


def test_a_file_with_huge_metadata_is_not_remembered(vllm, decoded):
    attach_in_place()
    data = encoded(RGB, "JPEG", icc_profile=bytes(1 << 20))
    assert [vllm.load(data) and len(decoded) for _ in range(2)] == [1, 2]


def test_an_interrupt_leaves_the_loader_working(vllm):
    expected = facts(vllm.load(JPEG))
    attach_in_place()
    vllm.load(JPEG)
    for _ in interrupt_everywhere(lambda: vllm.load(JPEG)):
        assert vllm.load(JPEG).media.size == RGB.size
    assert facts(vllm.load(JPEG)) == expected


def test_under_a_bypass_it_is_vllms_own_loader(vllm, decoded):
    attach_in_place()
    assert type(upstream_only(vllm.classes["http"]()._image_io)) is Loader
    loader = vllm.classes["http"]()._image_io()
    loader.load_bytes(JPEG)
    upstream_only(lambda: loader.load_bytes(JPEG))
    assert len(decoded) == 2


def test_a_users_connector_wins(vllm):
    vllm.classes["http"] = theirs = type("Theirs", (Connector,), {})
    attach_in_place()
    assert vllm.classes["http"] is theirs and type(theirs()._image_io()) is Loader


def test_switched_off_it_is_vllms_own_loader(vllm, monkeypatch):
    attach_in_place()
    monkeypatch.setenv("HF_FASTPATCH_OFF", "1")
    assert type(vllm.classes["http"]()._image_io()) is Loader
    disable()
    assert vllm.classes["http"] is Connector


@pytest.mark.parametrize("change", ["name", "parameters", "steps"])
def test_a_later_vllm_runs_its_own_code(vllm, monkeypatch, change):
    if change == "name":
        del vllm.media.ImageMediaIO, vllm.parse.normalize_image
    else:
        later = (lambda self, data: None) if change == "steps" else (lambda self, data, more: None)
        monkeypatch.setattr(Loader, "load_bytes", later)
    with pytest.warns(UserWarning, match="cannot attach to vllm") as warnings:
        attach_in_place()
    assert len(warnings) == 1 and vllm.classes["http"] is Connector


@pytest.mark.parametrize("switch_on", [attach_in_place, vllm_plugin])
def test_an_older_vllm_is_told_which_version_is_needed(vllm, monkeypatch, switch_on):
    monkeypatch.setenv("HF_FASTPATCH_VLLM", "1")
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version_tuple__=(0, 33, 0)))
    monkeypatch.delattr(Connector, "_image_io")
    del vllm.parse.normalize_image
    with pytest.warns(UserWarning, match=r"needs vLLM 0\.34 or later, and this is 0\.33") as said:
        switch_on()
    assert len(said) == 1 and vllm.classes["http"] is Connector


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("version", [(0, 34, 0), (1, 0, 0), (0, 1, "dev7"), (0, 0, "dev")])
def test_the_plugin_says_that_it_ran(vllm, monkeypatch, capsys, version):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version_tuple__=version))
    vllm_plugin()
    assert not capsys.readouterr().err
    monkeypatch.setenv("HF_FASTPATCH_VLLM", "1")
    vllm_plugin()
    assert f"vLLM plugin ran in process {os.getpid()}" in capsys.readouterr().err
    assert vllm.classes["http"] is not Connector


def test_an_interrupted_call_leaves_the_type_option_in_force(vllm):
    def call():
        assert Context().call_hf_processor(lambda: current_scope().keeps_uint8, {}, {})

    attach_in_place()
    call()
    for _ in interrupt_everywhere(call):
        assert not current_scope().keeps_uint8


@pytest.mark.parametrize(("scales", "dtype"), [(False, torch.uint8), (True, torch.bfloat16)])
def test_a_type_option_does_not_widen_uint8(vllm, checkpoints, scales, dtype):
    attach_in_place()
    processor = AutoProcessor.from_pretrained(checkpoints["qwen3_vl"], output_dtype="bfloat16")
    data = {"images": [RGB], "text": processor.image_token}
    kwargs = {"do_rescale": scales, "do_normalize": scales, "return_tensors": "pt"}
    assert Context().call_hf_processor(processor, data, kwargs)["pixel_values"].dtype == dtype
    assert processor(**data, **kwargs)["pixel_values"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    "padding", [{}, {"padding": True}, {"padding": "max_length", "max_length": 400}]
)
def test_a_pooled_tokenizer_is_given_short_runs(vllm, checkpoints, monkeypatch, padding):
    processor = AutoProcessor.from_pretrained(checkpoints["qwen3_vl"])
    pooled, lent = deepcopy(processor.tokenizer), []

    @contextmanager
    def _borrow_from_pool():
        lent.append(pooled)
        yield pooled

    def call(_, *args, **kwargs):
        with _borrow_from_pool() as tokenizer:
            return tokenizer(*args, **kwargs)

    call = rebound(call, __name__="vllm.tokenizers.hf")
    processor.tokenizer.__class__ = type("Pool", (type(pooled),), {"__call__": call})
    data = {"images": [RGB, RGB.resize((300, 300))], "text": [processor.image_token] * 2}
    expected = Context().call_hf_processor(processor, data, padding)["input_ids"]
    attach_in_place()
    wrap_call(type(processor))  # a model's own `__call__` would get it only in its first call
    counts, shortened = [], text.shortened
    monkeypatch.setattr(
        text,
        "shortened",
        lambda *args: counts.append(not current_scope().bypass) or shortened(*args),
    )
    for _ in range(2):
        assert Context().call_hf_processor(processor, data, padding)["input_ids"] == expected
    assert (sum(counts), len(lent)) == (4, 3)  # the texts of probes are not counted


def test_the_plugin_is_not_a_general_one_and_imports_nothing():
    tomllib = pytest.importorskip("tomllib")  # new in Python 3.11
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert [*project["entry-points"]] == ["vllm.platform_plugins"]
    code = (
        "import os, pkgutil, sys; os.environ['HF_FASTPATCH_VLLM'] = '1';"
        "assert pkgutil.resolve_name(sys.argv[1])() is None;"
        "assert not {'torch', 'transformers', 'vllm', 'PIL'} & sys.modules.keys()"
    )
    entry = project["entry-points"]["vllm.platform_plugins"]["hf_fastpatch"]
    assert subprocess.run([sys.executable, "-c", code, entry]).returncode == 0


@pytest.mark.parametrize("verdict", ["identical", "DIFFERENT"])
def test_a_comparison_gives_vllms_image_and_finds_a_planted_fault(
    vllm, monkeypatch, capsys, verdict
):
    data = encoded(Image.new("RGBA", (70, 45), "red"), "PNG")
    expected = facts(vllm.load(data))
    if verdict == "DIFFERENT":
        monkeypatch.setattr(loading, "_opaque_as_rgb", lambda image: Image.new("RGB", image.size))
    enable(compare=True), attach_in_place()
    assert [facts(vllm.load(data)) for _ in range(2)] == [expected] * 2
    disable()
    row = "2 +2" if verdict == "identical" else "2 +0 .*2 DIFFERENT"
    assert re.search(f"vLLM image loading +{row}", capsys.readouterr().err, re.S)
