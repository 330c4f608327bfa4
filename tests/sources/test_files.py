"""The deliberate differences: a file gives what its picture gives, and odd forms are accepted."""

import base64
import copy
import pickle
import struct
import threading
import weakref
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, ImageOps, features
from support import (
    Fast,
    Pil,
    Video2,
    assert_parity,
    assert_same,
    budget,
    noise,
    orientation,
    ours,
    picture,
    png_chunk,
    tiny_models,
    upstream,
)
from transformers import AutoProcessor

from hf_fastpatch import swap_in
from hf_fastpatch.processors.inputs.images import opened
from hf_fastpatch.sources.images.files import FileImage


@pytest.fixture(scope="module")
def processor_files(tmp_path_factory):
    return tiny_models.build(tmp_path_factory.mktemp("processor"), "qwen2_5_vl", weights=False)


@pytest.fixture(params=["fast", "pillow", "processor", "chat", "base64", "url"])
def check(request, processor_files, served):
    """Asserts that a path gives what upstream gives for a clean picture, by one route."""
    route = request.param

    def assert_reads_as(path, clean):
        encoded = base64.b64encode(path.read_bytes()).decode()
        source = {"base64": encoded, "url": served(path)}.get(route, path)
        if route not in ("processor", "chat"):
            return assert_parity(source, cls=Pil if route == "pillow" else Fast, clean=clean)
        stock = AutoProcessor.from_pretrained(processor_files)

        def call(processor, image):
            if route == "processor":
                return processor(text=["<|image_pad|>"], images=[image], return_tensors="pt")
            chat = [{"role": "user", "content": [{"type": "image", "image": image}]}]
            return processor.apply_chat_template(
                chat, tokenize=True, return_dict=True, return_tensors="pt"
            )

        expected = call(stock, clean)
        assert_same(call(swap_in(stock), str(path)), expected)

    return assert_reads_as


@pytest.mark.platforms
@pytest.mark.parametrize("suffix", ["png", "webp", "tiff", "gif"])
def test_black_marks_on_a_clear_ground(check, tmp_path, suffix):
    marks = np.zeros((56, 84, 4), np.uint8)
    marks[10:20, :, 3] = 255
    Image.fromarray(marks).save(path := tmp_path / f"a.{suffix}", lossless=True, exact=True)
    on_white = np.where(marks[..., 3:] > 0, 0, 255).astype(np.uint8).repeat(3, 2)
    check(path, Image.fromarray(on_white))


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "big-endian.tiff", "a.pgm"])
def test_sixteen_bit_grey(check, tmp_path, name):
    samples = noise(45, 140).view(np.uint16)
    Image.fromarray(samples.astype(">u2") if "big" in name else samples).save(tmp_path / name)
    check(tmp_path / name, Image.fromarray((samples >> 8).astype(np.uint8)))


def test_sixteen_bit_colour(check, tmp_path):
    samples = noise(45, 70, 6).view(">u2")
    header = struct.pack(">IIBBBBB", 70, 45, 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in samples))
    chunks = png_chunk(b"IHDR", header) + png_chunk(b"IDAT", rows) + png_chunk(b"IEND", b"")
    (path := tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    check(path, Image.fromarray((samples >> 8).astype(np.uint8)))


@pytest.mark.parametrize("cls", [Fast, Pil])
def test_sixteen_bit_pillow_images(cls):
    samples = noise(45, 140).view(np.uint16)
    image, grey = Image.fromarray(samples), Image.fromarray((samples >> 8).astype(np.uint8))
    assert_parity(image, cls=cls, clean=grey)
    image.info["transparency"] = int(samples[0, 0])
    grey.putalpha(Image.fromarray((samples != samples[0, 0]) * np.uint8(255)))
    assert_parity(image, cls=cls, clean=grey)


@pytest.mark.parametrize("suffix", ["gif", "webp", "png"])
def test_an_animation_gives_its_first_frame(check, tmp_path, suffix):
    first, *rest = (picture(seed=seed).quantize(64).convert("RGB") for seed in range(3))
    first.save(path := tmp_path / f"a.{suffix}", save_all=True, append_images=rest, lossless=True)
    check(path, first)


@pytest.mark.parametrize("suffix", ["jpg", "webp", "png", "tiff"])
@pytest.mark.parametrize("value", range(1, 10))
def test_exif_orientation(tmp_path, suffix, value):
    picture().save(path := tmp_path / f"a.{suffix}", exif=orientation(value))
    assert_parity(path, clean=ImageOps.exif_transpose(Image.open(path)))


def test_orientation_stored_after_the_pixels(check, tmp_path):
    picture().save(path := tmp_path / "a.png")
    data = path.read_bytes()
    path.write_bytes(data[:-12] + png_chunk(b"eXIf", orientation(6).tobytes()[6:]) + data[-12:])
    upright = picture().transpose(Image.Transpose.ROTATE_270)
    assert_same(ours()([path, path]), upstream()([upright, upright]))
    check(path, upright)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    "exif", [b"Exif\0\0not a TIFF header", b"Exif\0\0II*\0", b"Exif\0\0II*\0\xff\xff\0\0"]
)
def test_unreadable_exif_counts_as_none(tmp_path, suffix, exif):
    picture().save(path := tmp_path / f"a.{suffix}", exif=exif)
    assert_parity(path, clean=Image.open(path))


@pytest.mark.platforms
@pytest.mark.parametrize("suffix", ["bmp", "tiff", "avif", "ppm", "tga", "jp2", "ico"])
def test_whatever_pillow_opens(tmp_path, suffix):
    if suffix == "avif" and not features.check("avif"):
        pytest.skip("this Pillow has no AVIF")
    picture().save(path := tmp_path / f"ünïcode and spaces.{suffix}")
    assert_parity(path, clean=Image.open(path))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_ordinary_files_give_upstreams_result_for_the_path(engine, threads, tmp_path, name, mode):
    picture(90, 130).convert(mode).save(tmp_path / name)
    assert_parity([str(tmp_path / name)] * 3, engine)


@pytest.mark.parametrize("cls", [Fast, Pil])
def test_negative_strides_tuples_and_two_dimensions(cls, engine):
    pixels = noise(45, 70, 4)
    for view in (pixels[..., 2::-1], pixels[..., :3].copy()[..., ::-1], pixels[::-1, ::-1, :3]):
        assert_parity(view, engine, cls, clean=view.copy())
    assert_parity((picture(), picture(60)), engine, cls, clean=[picture(), picture(60)])
    for grey in (pixels[..., 0], torch.from_numpy(pixels[..., 0].copy())):
        assert_parity(grey, engine, cls, clean=Image.fromarray(pixels[..., 0]))


def test_two_dimensions_and_paths_through_the_full_processor(checkpoint, tmp_path):
    processor, grey = AutoProcessor.from_pretrained(checkpoint), Image.fromarray(noise(45, 70))
    grey.save(tmp_path / "a.bmp")
    call = {"text": ["<|image_pad|>"], "return_tensors": "pt"}
    expected = processor(images=[grey], **call)
    for images in (np.array(grey), (grey,), tmp_path / "a.bmp"):
        assert_same(swap_in(processor)(images=images, **call), expected)


@pytest.mark.parametrize("height", [1, 3])
def test_a_pillow_images_layout_is_never_guessed(height):
    image = picture(height, 70)
    expected = upstream(Pil)(np.array(image), input_data_format="channels_last")
    assert_same(ours(Pil)(image), expected)


@pytest.mark.parametrize("cls", [Fast, Pil, Video2])
def test_the_constructor_changes_no_dict_but_its_own(cls):
    size, default = budget(3136, 50000)["size"], copy.deepcopy(cls._upstream().size)
    processors = cls(size=size, max_pixels=9999), cls(max_pixels=9999)
    assert [processor.size["longest_edge"] for processor in processors] == [9999, 9999]
    assert size == budget(3136, 50000)["size"]
    assert cls._upstream().size == cls().size == default


def test_pillows_own_switches_apply(tmp_path, monkeypatch):
    picture(200, 200).save(path := tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes()[:9000])
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert_parity(path, clean=Image.open(path))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(OSError, match=r"a\.jpg.*decompression bomb"):
        ours()(path)


@pytest.mark.parametrize("route", ["part", "full"])
@pytest.mark.sweep(keep_one_in=5)
def test_files_decode_in_parallel_and_few_at_once(
    engine, checkpoints, tmp_path, monkeypatch, route
):
    picture(400, 400).save(path := tmp_path / "a.png")
    processor = swap_in(AutoProcessor.from_pretrained(checkpoints["qwen2_vl"]))
    decoded, most, decode = [], [], FileImage.decode
    two_at_once = threading.Barrier(2, timeout=60)

    def watched(file, files):
        if len(decoded) < 1:
            two_at_once.wait()
        image = decode(file, files)
        decoded.append(weakref.ref(image.pixels))
        most.append(sum(ref() is not None for ref in decoded))
        return image

    monkeypatch.setattr(FileImage, "decode", watched)
    torch.set_num_threads(2)
    if route == "full":
        processor(images=[str(path)] * 20, text=["<|image_pad|>" * 20])
    else:
        processor.image_processor([path] * 20)
    assert len(decoded) == 20 and max(most) <= 4


@pytest.mark.parametrize("cls", [Fast, Pil])
def test_a_fetched_file_is_of_upstreams_type(tmp_path, cls):
    picture().save(path := tmp_path / "a.png")
    (actual,), (expected,) = (p.fetch_images([str(path)]) for p in (ours(cls), upstream(cls)))
    assert type(actual) is type(expected) and np.array_equal(actual, expected)


def test_an_opened_file_is_an_ordinary_pillow_image(tmp_path):
    picture().save(path := tmp_path / "a.png")
    for use in (np.array, Image.Image.copy, copy.deepcopy, lambda i: pickle.loads(pickle.dumps(i))):
        assert np.array_equal(use(opened(ours(), str(path))), picture())
    edited, expected = opened(ours(), path), picture()
    for image in (edited, expected):
        image.paste("red", (0, 0, 9, 9))
    assert_parity(edited, clean=expected)


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"exif": orientation(6)}])
@pytest.mark.sweep(keep_one_in=5)
def test_a_large_jpeg_is_decoded_into_kept_memory(engine, tmp_path, mode, options):
    paths = [tmp_path / f"{seed}.jpg" for seed in range(3)]
    for seed, path in enumerate(paths):
        picture(1001, 1103, seed).convert(mode).save(path, **options)
    clean = [ImageOps.exif_transpose(Image.open(path)) for path in paths]
    assert_parity(paths, engine, config=budget(1, 10**4), clean=clean)
    held = opened(ours(), paths[0]).decode().pixels
    address, snapshot = held.ctypes.data, held.copy()
    assert opened(ours(), paths[1]).decode().pixels.ctypes.data != address
    assert np.array_equal(held, snapshot)
    del held
    assert opened(ours(), paths[2]).decode().pixels.ctypes.data == address


def test_a_truncated_jpeg_never_shows_an_earlier_picture(tmp_path, monkeypatch):
    picture(700, 700).save(path := tmp_path / "a.jpg")
    ours()(path)
    path.write_bytes(path.read_bytes()[:90000])
    with pytest.raises(OSError, match="truncated"):
        ours()(path)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert_parity(path, clean=Image.open(path))
