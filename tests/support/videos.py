"""Tiny video files, made at test time."""

from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from hf_fastpatch.sources.video.decoder import torchcodec_decoders
from support import picture

av = pytest.importorskip("av")
needs_decoder = pytest.mark.skipif(not torchcodec_decoders(), reason="needs torchcodec and FFmpeg")
RATE = 12


def moving(count, height, width):
    scene = np.asarray(picture(12, 30).resize((width + 2 * count, height + count), Image.BICUBIC))
    return [scene[i : i + height, 2 * i : 2 * i + width].copy() for i in range(count)]


def write_video(
    path,
    settings="",
    codec="libx264",
    count=48,
    size=(48, 64),
    pixels="yuv420p",
    rotation=0,
    time=lambda index: index,
    edit=lambda packets: packets,
    audio=False,
    muxer=None,
    options=None,
):
    """`time` gives each frame's time in twelfths of a second; `edit` may change the packets."""
    if codec not in av.codecs_available:
        pytest.skip(f"this build of PyAV has no {codec}")
    if codec == "libx264":
        options = {"x264-params": f"b-adapt=0:scenecut=0:keyint=20:threads=1:{settings}".strip(":")}
    if codec == "libx265":
        plain = "log-level=0:b-adapt=0:scenecut=0:keyint=20:pools=none:frame-threads=1:ctu=16"
        options = {"x265-params": f"{plain}:{settings}".strip(":"), "preset": "veryfast"}
    with av.open(str(path), "w", options=muxer) as container:
        sound = container.add_stream("aac", rate=8000) if audio else None
        stream = container.add_stream(codec, rate=RATE, options=options)
        (stream.height, stream.width), stream.pix_fmt = size, pixels
        if rotation:
            stream.set_display_rotation(rotation)
        container.start_encoding()
        packets = []
        for index, array in enumerate(moving(count, *size)):
            frame = av.VideoFrame.from_ndarray(array)
            frame.pts, frame.time_base = time(index), Fraction(1, RATE)
            packets += stream.encode(frame)
        container.mux(edit(packets + stream.encode()))
        if sound:
            samples = np.zeros((1, 8000 * count // RATE), np.float32)
            silence = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(sound.encode(silence) + sound.encode())
    return str(path)


def with_bytes(packet, data):
    changed = av.Packet(data)
    for name in ("stream", "time_base", "pts", "dts", "is_keyframe"):
        setattr(changed, name, getattr(packet, name))
    return changed


def joined(path, parts, trims=None):
    """Clips joined without encoding them again. Each one's parameters go in its first packet.

    A trim is how many keyframes' worth to leave out at the start, and how many packets at the end.
    """
    kind, offset = av.packet.packet_sidedata_type_from_literal("new_extradata"), 0
    with av.open(str(path), "w") as out:
        stream = setup = None
        for part, (groups, tail) in zip(parts, trims or [(0, 0)] * len(parts), strict=True):
            with av.open(part) as source:
                video = source.streams.video[0]
                stream = stream or out.add_stream_from_template(video)
                packets = [packet for packet in source.demux(video) if packet.dts is not None]
                start = [at for at, packet in enumerate(packets) if packet.is_keyframe][groups]
                packets = packets[start : len(packets) - tail]
                if setup not in (None, video.codec_context.extradata):
                    side = av.packet.PacketSideData(kind, len(video.codec_context.extradata))
                    memoryview(side)[:] = video.codec_context.extradata
                    packets[0].set_sidedata(side)
                setup, shift = video.codec_context.extradata, offset - packets[0].dts
                offset = shift + max(packet.pts + packet.duration for packet in packets)
                for packet in packets:
                    packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                    packet.stream = stream
                    out.mux(packet)
    return str(path)
