"""Video files against upstream's reader: the same frames and metadata, decoded late and less."""

import base64
import dataclasses
import io
import os
import re
import shutil
import sys
import threading
import weakref
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import event, given, settings
from hypothesis import strategies as st
from PIL import Image
from support import (
    OLDEST_TORCH,
    Video2,
    Video3,
    assert_parity,
    assert_same,
    needs_later_torchcodec,
    noise,
    ours,
    picture,
    upstream,
)
from support.videos import av, joined, needs_decoder, with_bytes, write_video
from transformers import AutoProcessor, video_processing_utils, video_utils

import hf_fastpatch
from hf_fastpatch.processors.inputs import video_files as reading
from hf_fastpatch.processors.inputs.video_files import read_video
from hf_fastpatch.sources.video import decoder, files, groups, headers, skipping, streams

pytestmark = needs_decoder
fetch_videos = upstream(Video2).fetch_videos
decoders = decoder.torchcodec_decoders()
CAN_SKIP = decoder.reads_packets()


def every(step, first=0):
    return lambda metadata: np.arange(first, metadata.total_num_frames, step)


@pytest.fixture(scope="module")
def movie(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("videos") / "a movie.mp4")


@pytest.fixture
def plain_decodes(monkeypatch):
    """How many frames each `get_frames_at` was asked for. Tiny files now skip too."""
    counts, decode = [], decoders.VideoDecoder.get_frames_at

    def spy(self, indices):
        counts.extend([len(indices)] if len(indices) else [])
        return decode(self, indices)

    assert reading._can_stream(fetch_videos) and reading._can_stream(ours(Video2).fetch_videos)
    assert reading._can_stream(ours(Video3).fetch_videos)  # these checks decode too
    monkeypatch.setattr(decoders.VideoDecoder, "get_frames_at", spy)
    monkeypatch.setattr(streams, "_SKIPPING_FROM_PIXELS", 0)
    return counts


def loaded(frames):
    pictures = [frame.load() for frame in frames]
    assert [(3, *frame.size) for frame in frames] == [p.shape for p in pictures]
    return torch.stack(pictures)


def assert_as_upstream(source, sampler, path=None, streams=True):
    frames, metadata = read_video(fetch_videos, source, sampler)
    assert all(frame.in_order == streams for frame in frames)
    video = loaded(frames)
    expected, expected_metadata = fetch_videos(path or source, sample_indices_fn=sampler)
    assert torch.equal(video, expected)
    assert repr(dataclasses.asdict(metadata)) == repr(dataclasses.asdict(expected_metadata))


def ways_of_reading(path, plain_decodes, samplers):
    """Compares with upstream, and says whether each reading skipped or was plain, or failed."""
    ways = set()
    for sampler in samplers:
        try:
            expected, _ = fetch_videos(path, sample_indices_fn=sampler)
        except RuntimeError:
            with pytest.raises(RuntimeError, match=re.escape(path)):
                loaded(read_video(fetch_videos, path, sampler)[0])
            ways.add("failed")
            continue
        plain_decodes.clear()
        assert torch.equal(loaded(read_video(fetch_videos, path, sampler)[0]), expected)
        assert set(plain_decodes) <= {1}
        ways.add("plain" if plain_decodes else "skipped")
    return ways


def times_as_stored(packets):
    """As a raw stream is given, when it is copied into a container."""
    for index, packet in enumerate(packets):
        packet.pts = packet.dts = index
    return packets


def times_without_pyramid(packets):
    """As FFmpeg guesses them for an AVI file: right, but for the order among B-frames."""
    for first in range(1, len(packets) - 3, 4):
        times = sorted(packet.pts for packet in packets[first + 1 : first + 4])
        for packet, time in zip(packets[first + 1 : first + 4], times, strict=True):
            packet.pts = time
    return packets


def with_unit(unit):
    """Adds a NAL unit to each keyframe."""
    prefix = b"\0\0\0\1" + unit
    return lambda packets: [with_bytes(p, prefix * p.is_keyframe + bytes(p)) for p in packets]


HEVC = {"codec": "libx265"}
VP9 = {"codec": "libvpx-vp9", "options": {"deadline": "realtime", "cpu-used": "8", "g": "20"}}
SKIPPED = {
    "default.mp4": {},
    "default.mov": {},
    "default.mkv": {},
    "default.flv": {},
    "audio-first.mp4": {"audio": True},
    "fragments.mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "negative-offsets.mp4": {"muxer": {"movflags": "negative_cts_offsets"}},
    "no-edit-list.mp4": {"muxer": {"use_editlist": "0"}},
    "hidden-start.mp4": {"time": lambda i: i - 7},
    "hidden-group.mp4": {"time": lambda i: i - 23},
    "late-start.mp4": {"time": lambda i: i + 30},
    "uneven.mp4": {"time": lambda i: 3 * i + i % 3 + 40 * (i > 30)},
    "uneven.mkv": {"time": lambda i: 3 * i + i % 3 + 40 * (i > 30)},
    "one-b.mp4": {"settings": "bframes=1"},
    "sixteen-b.mp4": {"settings": "bframes=16:ref=16"},
    "no-pyramid.mp4": {"settings": "b-pyramid=none"},
    "strict-pyramid.mp4": {"settings": "b-pyramid=strict"},
    "temporal-direct.mp4": {"settings": "direct=temporal:weightp=2"},
    "cavlc-main.mp4": {"settings": "cabac=0:8x8dct=0"},
    "slices.mp4": {"settings": "slices=3:aud=1"},
    "repeated-headers.mp4": {"settings": "repeat-headers=1"},
    "short-groups.mp4": {"settings": "keyint=9"},
    "one-long-group.mp4": {"settings": "keyint=500", "count": 150},
    "full-range.mp4": {"settings": "fullrange=on:colormatrix=bt709"},
    "bt2020.mp4": {"settings": "colormatrix=bt2020nc:sar=4/3", "size": (46, 70)},
    "cropped.mp4": {"size": (38, 50)},
    "annotated.mp4": {"settings": "pic-struct=1"},
    "turned-90.mp4": {"rotation": 90},
    "turned-180.mp4": {"rotation": 180},
    "turned-270.mov": {"rotation": -90, "size": (38, 50)},
    "hevc.mp4": HEVC,
    "hevc.mkv": HEVC,
    "hevc-closed.mov": {**HEVC, "settings": "open-gop=0"},
    "hevc-leading.mp4": {**HEVC, "settings": "keyint=18"},
    "hevc-closed-leading.mp4": {**HEVC, "settings": "open-gop=0:min-keyint=20:radl=2"},
    "hevc-layers.mp4": {**HEVC, "settings": "temporal-layers=3:keyint=24"},
    "hevc-slices.mp4": {**HEVC, "settings": "slices=2:aud=1:repeat-headers=1:pools=1"},
    "hevc-long-group.mp4": {**HEVC, "settings": "keyint=500:log2-max-poc-lsb=5", "count": 150},
    "hevc-phone.mov": {
        **HEVC,
        "pixels": "yuv420p10le",
        "rotation": 90,
        "settings": "colorprim=bt2020:transfer=arib-std-b67:colormatrix=bt2020nc",
    },
}
PLAIN = {
    "no-b.mp4": {"settings": "bframes=0"},
    "intra.mp4": {"settings": "keyint=1"},
    "open-groups.mp4": {"settings": "open-gop=1"},
    "refresh.mp4": {"settings": "intra-refresh=1"},
    "interlaced.mp4": {"settings": "interlaced=1"},
    "ten-bit.mp4": {"pixels": "yuv420p10le"},
    "444.mp4": {"pixels": "yuv444p"},
    "grey.mp4": {"pixels": "gray"},
    "times-as-stored.mp4": {"edit": times_as_stored},
    "times-without-pyramid.mp4": {
        "edit": times_without_pyramid,
        "settings": "keyint=99",
        "count": 49,
    },
    "lost-reference.mp4": {"edit": lambda packets: packets[:5] + packets[6:]},
    "annex-b.ts": {},
    "no-times.avi": {},
    "hevc-444.mp4": {**HEVC, "pixels": "yuv444p"},
    "hevc-no-b.mp4": {**HEVC, "settings": "bframes=0"},
    "hevc-times-as-stored.mp4": {**HEVC, "edit": times_as_stored},
    "hevc-film-grain.mp4": {**HEVC, "edit": with_unit(bytes([39 << 1, 1, 19, 1, 128, 128]))},
    "hevc-second-view.mp4": {**HEVC, "edit": with_unit(bytes([2, 9, 128, 128]))},
    "film-grain.mp4": {"edit": with_unit(bytes([6, 19, 1, 192, 128]))},
    "old-x264.mp4": {
        "edit": with_unit(b"\6\5\x20" + bytes(range(1, 17)) + b"x264 - core 43 -\x80")
    },
    "vp9.webm": VP9,
    "mpeg4.mp4": {"codec": "mpeg4", "options": {"bf": "2"}},
    "mpeg2.mkv": {"codec": "mpeg2video", "options": {"bf": "2"}},
    "mjpeg.avi": {"codec": "mjpeg", "pixels": "yuvj420p"},
    "lossless.mkv": {"codec": "ffv1", "pixels": "yuva420p"},
    "animated.gif": {"codec": "gif", "pixels": "rgb8"},
}


@pytest.mark.parametrize("name", [*SKIPPED, *PLAIN])
@pytest.mark.sweep(keep_one_in=3)
def test_every_kind_of_file(tmp_path, plain_decodes, name):
    if OLDEST_TORCH and name == "no-times.avi":
        pytest.skip("torchcodec 0.2 cannot open it")
    path = write_video(tmp_path / name, **{**SKIPPED, **PLAIN}[name])
    samplers = [every(3), every(3, 1), every(5, 2), every(14, 10), lambda metadata: [7, 7, 22]]
    ways = ways_of_reading(path, plain_decodes, samplers)
    if name in ("annex-b.ts", "no-times.avi") or (name == "refresh.mp4" and not CAN_SKIP):
        ways.discard("failed")  # upstream cannot reach its last frames
    assert ways == {"skipped" if name in SKIPPED and CAN_SKIP else "plain"}


@pytest.mark.parametrize("name", ["a.flv", "a.mkv", "a.mp4"])
def test_keyframes_so_close_that_a_seek_may_overshoot(tmp_path, plain_decodes, name):
    path = write_video(tmp_path / name, "keyint=3:min-keyint=1:bframes=3")
    assert ways_of_reading(path, plain_decodes, [every(3, 2), every(15, 14)])


def test_joined_clips_whose_parameters_change_in_side_data(tmp_path, plain_decodes):
    parts = [write_video(tmp_path / f"{crf}.mp4", f"crf={crf}") for crf in (23, 18)]
    path = joined(tmp_path / "joined.mp4", parts)
    assert ways_of_reading(path, plain_decodes, [every(23, 5), every(7)]) == {"plain"}
    path = joined(tmp_path / "alike.mp4", parts[:1] * 2)
    assert ways_of_reading(path, plain_decodes, [every(7)]) == {"skipped" if CAN_SKIP else "plain"}


def test_parameters_that_only_a_decoder_reading_ahead_would_meet(tmp_path, plain_decodes):
    """They change in one packet of a group that holds no wanted frame."""
    with av.open(write_video(tmp_path / "b.h264", "crf=17")) as other:
        later = [bytes(packet) for packet in other.demux()]
    # The third group loses its parameter sets, and so relies on those of the second.
    later[40] = later[40][later[40].rindex(b"\0\0\1") :]

    def splice(packets):
        return packets[:20] + list(map(with_bytes, packets[20:], later[20:]))

    path = write_video(tmp_path / "a.mp4", edit=splice)
    assert ways_of_reading(path, plain_decodes, [lambda metadata: [19, 46]]) == {"plain"}


COMMON = ["", "crf=17", "bframes=1:ref=1", "bframes=7", "bframes=0", "keyint=9", "repeat-headers=1"]
SETTINGS = {
    "libx264": [*COMMON, "cabac=0", "fullrange=on", "open-gop=1", "b-pyramid=0", "slices=2"],
    "libx265": [*COMMON, "open-gop=0", "keyint=18", "temporal-layers=3", "b-pyramid=0", "tmvp=0"],
}
TIMES = [lambda i: i, lambda i: i - 7, lambda i: i + 30, lambda i: 3 * i + i % 3 + 40 * (i > 30)]


@pytest.fixture(scope="module")
def encoded(tmp_path_factory):
    @cache
    def encode(codec, first, second, times):
        chosen = f"{SETTINGS[codec][first]}:{SETTINGS[codec][second]}".strip(":")
        path = tmp_path_factory.mktemp("encodes") / "a.mp4"
        return write_video(path, chosen, codec, time=TIMES[times])

    return encode


@pytest.fixture
def divides(monkeypatch):
    """Short files are divided among three decoders too. Lists the threads that have decoded."""
    used, decode = set(), skipping._decode

    def spy(*args):
        used.add(threading.current_thread().name)
        yield from decode(*args)

    monkeypatch.setattr(skipping, "_SHORTEST_TO_DIVIDE", 0)
    monkeypatch.setattr(skipping, "cores", lambda: 3)
    monkeypatch.setattr(skipping, "_decode", spy)
    return used


@settings(max_examples=2 * settings().max_examples)
@given(
    codec=st.sampled_from(list(SETTINGS)),
    encode=st.tuples(st.integers(0, 11), st.sampled_from([0, 0, 3, 5, 7]), st.integers(0, 3)),
    clips=st.lists(
        st.tuples(st.none() | st.integers(0, 11), st.integers(0, 1), st.integers(0, 9)),
        min_size=1,
        max_size=3,
    ),
    suffix=st.sampled_from(["mp4", "mov", "mkv", "flv", None]),
    step=st.integers(2, 30),
    first=st.integers(0, 12),
)
def test_any_joined_trimmed_and_remuxed_encodes(
    encoded, tmp_path, plain_decodes, divides, codec, encode, clips, suffix, step, first
):
    """A clip with a number has other settings. Without a suffix, the first encode is read as is."""
    if suffix == "flv" and codec == "libx265":  # FFmpeg reads that only from version 6.1
        suffix = "mp4"
    # Matroska's muxer drops new parameters, which leaves the later pictures damaged.
    others = [None if suffix == "mkv" else clip[0] for clip in clips]
    parts = [encoded(codec, encode[0] if o is None else o, *encode[1:]) for o in others]
    trims = [clip[1:] for clip in clips]
    path = joined(tmp_path / f"joined.{suffix}", parts, trims) if suffix else parts[0]
    event(f"{codec}: {ways_of_reading(path, plain_decodes, [every(step, first)]).pop()}")


@pytest.mark.skipif(not CAN_SKIP, reason="needs torchcodec 1.0")
@pytest.mark.parametrize(
    "options",
    [{}, {"settings": "bframes=0"}, HEVC, VP9, {"codec": "libsvtav1", "options": {"g": "20"}}],
)
def test_groups_are_decoded_on_several_threads(tmp_path, plain_decodes, divides, options):
    path = write_video(tmp_path / "a.mp4", count=60, size=(64, 64), **options)
    assert ways_of_reading(path, plain_decodes, [every(3), every(7, 2)]) == {"skipped"}
    assert divides and divides <= {f"hf_fastpatch_{number}" for number in range(3)}


@pytest.mark.skipif(not CAN_SKIP, reason="needs torchcodec 1.0")
def test_memory_is_bounded(movie, plain_decodes, divides, monkeypatch):
    monkeypatch.setattr(skipping, "_WAITING_PIXELS", 5 * 48 * 64)
    assert ways_of_reading(movie, plain_decodes, [every(3)]) == {"skipped"}
    assert divides == {threading.current_thread().name}
    monkeypatch.setattr(groups, "_LARGEST_GROUP", 100)
    assert ways_of_reading(movie, plain_decodes, [every(3)]) == {"plain"}


@pytest.mark.skipif(not CAN_SKIP, reason="needs torchcodec 1.0")
def test_the_packets_read_do_not_grow_with_the_file(tmp_path, plain_decodes, monkeypatch):
    counts, read = [], headers.H264Parser.read
    spy = lambda *args: counts.append(counts.pop() + 1) or read(*args)  # noqa: E731
    monkeypatch.setattr(headers.H264Parser, "read", spy)
    for count in (200, 600):
        counts.append(0)
        path = write_video(tmp_path / f"{count}.mp4", count=count)
        assert ways_of_reading(path, plain_decodes, [lambda metadata: [7, 107]]) == {"skipped"}
    assert counts[0] == counts[1] < 200


@pytest.mark.parametrize("codec", SETTINGS)
@pytest.mark.parametrize("damage", ["truncated", "wrong length", "no slice", "zeros"])
def test_a_damaged_file_that_upstream_refuses_is_refused(tmp_path, plain_decodes, codec, damage):
    path = write_video(tmp_path / "a.mp4", "", codec, muxer={"movflags": "faststart"})
    with av.open(path) as container:  # nothing depends on the fourth packet
        start, size = [(packet.pos, packet.size) for packet in container.demux()][3]
    data = bytearray(Path(path).read_bytes())
    if damage == "truncated":
        del data[-9:]
    elif damage == "wrong length":
        data[start] = 1
    else:
        kept = 5 if damage == "no slice" else 9
        data[start + kept : start + size] = bytes(size - kept)
    Path(path).write_bytes(data)
    samplers = [lambda metadata: [12, metadata.total_num_frames - 1]]
    assert ways_of_reading(path, plain_decodes, samplers) <= {"failed", "plain"}


def test_a_change_of_size_fails_as_upstream_does_or_gives_its_frames(tmp_path, plain_decodes):
    with av.open(write_video(tmp_path / "b.h264", "repeat-headers=1", size=(32, 32))) as other:
        smaller = [bytes(packet) for packet in other.demux()]

    def splice(packets):
        return packets[:20] + list(map(with_bytes, packets[20:], smaller[20:]))

    path = write_video(tmp_path / "a.mp4", edit=splice)
    assert ways_of_reading(path, plain_decodes, [every(5)]) == {"failed"}
    assert ways_of_reading(path, plain_decodes, [lambda metadata: [3, 12]]) == {"plain"}


@pytest.mark.skipif(not CAN_SKIP, reason="needs torchcodec 1.0")
def test_only_the_packets_that_matter_are_decoded(movie, plain_decodes, monkeypatch):
    times, decode = [], decoders.VideoPacketDecoder.decode
    spy = lambda self, packet: times.append(packet.pts // 1024) or decode(self, packet)  # noqa: E731
    monkeypatch.setattr(decoders.VideoPacketDecoder, "decode", spy)
    assert_as_upstream(movie, lambda metadata: [7, 42])
    assert times == [0, 4, 2, 8, 6, 7, 40, 44, 42]


@pytest.mark.skipif(not CAN_SKIP, reason="needs torchcodec 1.0")
@pytest.mark.parametrize("surprise", [headers.UnsafeToSkip, AttributeError, KeyError, OSError])
def test_a_surprise_hands_over_to_the_plain_decoder(movie, plain_decodes, monkeypatch, surprise):
    sparsely = streams.decode_sparsely

    def doubting(*args):
        yield next(sparsely(*args))
        raise surprise

    monkeypatch.setattr(streams, "decode_sparsely", doubting)
    assert ways_of_reading(movie, plain_decodes, [every(7)]) == {"plain"}


def test_the_strict_switch_decodes_what_upstream_decodes(movie, plain_decodes, monkeypatch):
    monkeypatch.setenv("HF_FASTPATCH_STRICT", "1")
    assert ways_of_reading(movie, plain_decodes, [every(7)]) == {"plain"}


def test_nothing_is_decoded_until_it_is_loaded(movie, plain_decodes):
    frames, _ = read_video(fetch_videos, movie, every(1))
    assert (len(frames), frames[0].size, plain_decodes) == (48, (48, 64), [])
    first = weakref.ref(frames[0].load())
    frames[1].load()
    assert plain_decodes == [1, 1] and first() is None


@pytest.mark.parametrize("step", [1, 5])
def test_a_batch_keeps_no_decoder_open(movie, plain_decodes, monkeypatch, step):
    alive, create = weakref.WeakSet(), decoders.VideoDecoder.__init__

    def spy(self, *args, **kwargs):
        alive.add(self)
        create(self, *args, **kwargs)

    expected, _ = fetch_videos(movie, sample_indices_fn=every(step))
    monkeypatch.setattr(decoders.VideoDecoder, "__init__", spy)
    batch = [read_video(fetch_videos, movie, every(step), is_alone=False)[0] for _ in range(7)]
    assert not alive
    assert all(torch.equal(loaded(frames), expected) for frames in batch)
    assert not alive


@pytest.mark.parametrize("step", [1, 5])
def test_frames_load_in_any_order(movie, plain_decodes, step):
    frames, _ = read_video(fetch_videos, movie, every(step))
    expected, _ = fetch_videos(movie, sample_indices_fn=every(step))
    for position in (3, 3, 1, -1, -1, 0, 2):
        assert torch.equal(frames[position].load(), expected[position])


@pytest.mark.parametrize("cls", [pytest.param(Video2, marks=needs_later_torchcodec), Video3])
def test_a_processor_decodes_each_frame_once_and_explain_decodes_none(
    movie, plain_decodes, threads, monkeypatch, cls
):
    monkeypatch.setattr(streams, "_SKIPPING_FROM_PIXELS", 10**9)
    sampling = {"do_sample_frames": True, "fps": 1.75, "return_metadata": True}
    assert_parity([movie, movie], cls=cls, **sampling)
    plain_decodes.clear()
    hf_fastpatch.explain(ours(cls), movie, **sampling)
    assert not plain_decodes
    (metadata,) = ours(cls)(movie, **sampling)["video_metadata"]
    assert plain_decodes == [1] * len(metadata.frames_indices)


def test_a_batch_may_mix_files_and_frames(movie, plain_decodes):
    decoded, frames = fetch_videos(movie)[0], torch.from_numpy(noise(4, 3, 40, 60))
    mixed = ours(Video2)([movie, frames, Path(movie).read_bytes()])
    assert_same(mixed, upstream(Video2)([decoded, frames, decoded]))


@needs_later_torchcodec
def test_any_sampler(movie):
    assert_as_upstream(movie, None)
    assert_as_upstream(movie, lambda metadata: torch.tensor([0, 0, 9, 47], dtype=torch.int32))
    assert_as_upstream(movie, lambda metadata: [30, 2, -1], streams=False)
    with pytest.raises((IndexError, RuntimeError), match=r"a movie\.mp4"):
        read_video(fetch_videos, movie, lambda metadata: [48])
    with pytest.raises(TypeError, match="unexpected keyword"):
        read_video(fetch_videos, movie, lambda: [0])


def test_every_way_of_naming_a_file(movie, plain_decodes):
    data = Path(movie).read_bytes()
    uri = "data:video/mp4;base64," + base64.b64encode(data).decode()
    names = [Path(movie), Path(movie).as_uri(), f"file://{movie}", {"path": movie, "bytes": None}]
    for source in [*names, data, io.BytesIO(data), uri, {"bytes": data, "path": "a.mp4"}]:
        assert_as_upstream(source, every(5), movie)
    assert (1 not in plain_decodes) == CAN_SKIP
    assert_as_upstream(data, None, movie)


@needs_later_torchcodec
def test_a_url(movie, served):
    assert_as_upstream(served(movie), every(5))


def test_a_subclass_keeps_its_own_reader(movie):
    class WithPyAV(Video2._upstream):
        def fetch_videos(self, path, sample_indices_fn):
            return video_utils.load_video(path, backend="pyav", sample_indices_fn=sample_indices_fn)

    frames, metadata = read_video(WithPyAV().fetch_videos, movie, every(5))
    expected, _ = WithPyAV().fetch_videos(movie, every(5))
    assert metadata.video_backend == "pyav"
    assert np.array_equal([frame.load() for frame in frames], expected.transpose(0, 3, 1, 2))


def test_a_later_reader_that_touches_the_pixels_still_runs(movie, monkeypatch):
    def reader(path, sample_indices_fn):
        from torchcodec.decoders import VideoDecoder

        return VideoDecoder(path).get_frames_at([0, 1]).data.flip(1), video_utils.VideoMetadata(2)

    monkeypatch.setitem(video_utils.VIDEO_DECODERS, "torchcodec", reader)
    with pytest.warns(UserWarning, match="decoded whole"):
        assert_as_upstream(movie, None, streams=False)


@pytest.mark.parametrize("spell", [str, Path, lambda path: path.as_uri()])
def test_a_missing_file_is_named(tmp_path, spell):
    with pytest.raises(TypeError, match=r"no video file .*gone\.mp4") as caught:
        read_video(fetch_videos, spell(tmp_path / "gone.mp4"), None)
    assert isinstance(caught.value, FileNotFoundError)


def test_a_file_that_is_no_video_is_named(movie, tmp_path):
    (path := tmp_path / "cut.mp4").write_bytes(Path(movie).read_bytes()[:2000])
    with pytest.raises(Exception) as theirs:
        fetch_videos(str(path))
    with pytest.raises(theirs.type, match=r"cut\.mp4.*whole"):
        read_video(fetch_videos, path, None)


@pytest.mark.filterwarnings("ignore:.*torchcodec")
def test_with_no_decoder_the_error_names_it(movie, monkeypatch):
    for module in (reading, files):
        monkeypatch.setattr(module, "torchcodec_decoders", lambda: None)
    for probe in ("is_torchcodec_available", "is_torchcodec_usable"):
        monkeypatch.setattr(video_processing_utils, probe, lambda **_: False, raising=False)
    advice = r"torchcodec is missing.*pip install .torchcodec"
    try:
        fetch_videos(movie)
    except (AttributeError, ImportError) as error:
        with pytest.raises(type(error), match=r"a movie\.mp4: " + advice):
            read_video(fetch_videos, movie, None)
        with pytest.raises(type(error), match=advice):
            read_video(fetch_videos, Path(movie).read_bytes(), None)
    else:  # torchvision still decodes
        assert_as_upstream(movie, every(5), streams=False)


@pytest.mark.parametrize(
    ("torchs", "advice"),
    [("2.7.1", "torchcodec==0.5.*"), ("2.10.0+cpu", "torchcodec==0.10.*"), ("2.14.1", ">=0.12")],
)
def test_the_advised_torchcodec_fits_torch(monkeypatch, torchs, advice):
    monkeypatch.setattr(torch, "__version__", torchs)
    assert advice in decoder.no_decoder()


def write_sound(path):
    with av.open(str(path), "w") as container:
        sound = container.add_stream("aac", rate=8000)
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        silence.sample_rate, silence.pts = 8000, 0
        container.mux(sound.encode(silence) + sound.encode())


@needs_later_torchcodec
@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (Path.touch, "it is empty"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (write_sound, "sound and no video"),
    ],
)
def test_the_cause_is_named(tmp_path, write, cause):
    write(path := tmp_path / "a.mp4")
    with pytest.raises(Exception) as theirs:
        fetch_videos(str(path))
    for source in (path, path.read_bytes()):
        with pytest.raises(theirs.type, match=cause):
            ours(Video2)([source])
        with pytest.raises(theirs.type, match=cause):
            hf_fastpatch.process_vision_info([{"content": [{"video": source}]}])


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_name_that_is_not_utf8_and_a_pipe(movie, tmp_path, plain_decodes):
    path = shutil.copy(movie, tmp_path / os.fsdecode("视频.mp4".encode("gbk")))
    for sampler in (every(5), None):
        assert_as_upstream(path, sampler, movie)
    os.mkfifo(tmp_path / "pipe.mp4")
    with pytest.raises(FileNotFoundError, match="regular file"):
        ours(Video2)(tmp_path / "pipe.mp4")


@pytest.fixture(scope="module")
def fast(checkpoints):
    return hf_fastpatch.swap_in(AutoProcessor.from_pretrained(checkpoints["qwen3_vl"]))


def assert_equal_by_every_route(fast, source, path):
    def results(video):
        chat = [{"role": "user", "content": [{"type": "video", "video": video, "fps": 1}]}]
        _, ((frames, metadata),) = hf_fastpatch.process_vision_info(
            chat, return_video_metadata=True
        )
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return {**fast.apply_chat_template(chat, **options), "frames": frames, "metadata": metadata}

    assert_same(actual := results(source), results(path))
    return actual


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_an_opened_decoder_equals_its_file(fast, movie, order):
    assert_equal_by_every_route(fast, decoders.VideoDecoder(movie, dimension_order=order), movie)


def test_a_row_of_a_datasets_video_column(fast, movie):
    datasets = pytest.importorskip("datasets", "4", exc_type=ImportError)
    rows = datasets.Dataset.from_dict({"video": [movie]}).cast_column("video", datasets.Video())
    assert_equal_by_every_route(fast, rows[0]["video"], movie)
    assert_parity([rows[0]["video"]], cls=Video3, clean=[movie], return_metadata=True)


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
@pytest.mark.parametrize("in_memory", [False, True])
def test_an_opened_animation_keeps_its_times(fast, tmp_path, suffix, in_memory):
    first, *rest = (picture(64, 96, seed) for seed in range(20))
    first.save(path := tmp_path / f"a.{suffix}", save_all=True, append_images=rest, duration=500)
    opened = Image.open(io.BytesIO(path.read_bytes()) if in_memory else path)
    opened.seek(3)
    result = assert_equal_by_every_route(fast, opened, str(path))
    assert (result["video_grid_thw"][0, 0], result["metadata"]["fps"], opened.tell()) == (10, 2, 3)


@pytest.mark.parametrize(
    ("name", "options", "count"),
    [
        ("a.mov", {"codec": "png", "pixels": "rgba"}, int(not OLDEST_TORCH)),
        ("a.webm", {"codec": "libvpx-vp9", "pixels": "yuva420p"}, int(CAN_SKIP)),
        ("a.gif", {"codec": "gif", "pixels": "rgb8"}, 0),
        ("a.mp4", {}, 0),
    ],
)
def test_dropped_transparency_is_told_once(tmp_path, recwarn, name, options, count):
    path = write_video(tmp_path / name, count=6, **options)
    assert_parity([path, path], cls=Video2)
    assert sum("transparency is dropped" in str(warning.message) for warning in recwarn) == count


@pytest.mark.parametrize("count", [2**20 + 1, 10**7, 10**12])
def test_too_many_frames_are_refused_before_they_are_sampled(movie, monkeypatch, count):
    monkeypatch.setattr(np, "linspace", None)
    with pytest.raises(ValueError, match="limit of 1,048,576; lower num_frames"):
        ours(Video3)(movie, num_frames=count, fps=None)


def test_a_lone_video_is_opened_once(movie, monkeypatch):
    expected = loaded(read_video(fetch_videos, movie, every(1), is_alone=False)[0])
    monkeypatch.setattr(streams, "opened", lambda *_, **__: pytest.fail("it was opened again"))
    assert torch.equal(loaded(read_video(fetch_videos, movie, every(1))[0]), expected)
