"""Each video's frames, as upstream's sampler chooses them."""

from typing import Any

import numpy as np
from transformers import video_utils

from ...plan.plans import MAX_FRAMES, Frame
from ...sources.video.streams import as_numbers
from ..calls import Call
from ..guards.overrides import Refused
from .frames import Reading, read_frame, with_divisor
from .video_batches import FrameFiles
from .video_files import Sampler, read_video


def frames_of(index: int, video: list[Any], reading: Reading) -> list[Frame]:
    return [read_frame(f"video {index}, frame {i}", f, reading) for i, f in enumerate(video)]


def _stand_in(video: object, frames: list[Frame] | None) -> object:
    """What upstream would take a video's default metadata from. Of files it knows no size."""
    if frames is None:
        return [""]
    if isinstance(video, FrameFiles):
        return [""] * len(frames)
    return np.broadcast_to(np.uint8(0), (len(frames), 3, *frames[0].size))


def _check_count(count: object) -> None:
    if isinstance(count, (int, float)) and count > MAX_FRAMES:
        raise ValueError(
            f"{count:,} frames of one video are past the output's limit of {MAX_FRAMES:,}; "
            "lower num_frames or fps"
        )


def _within_limit(call: Call, sampler: Sampler) -> Sampler:
    _check_count(call.setting("num_frames"))

    def sample(**arguments: Any) -> Any:
        _check_count(len(indices := sampler(**arguments)))
        return indices

    return sample


def _chosen(index: int, frames: list[Frame], metadata: "video_utils.VideoMetadata") -> list[Frame]:
    try:
        return [frames[int(number)] for number in as_numbers(metadata.frames_indices)]
    except IndexError:
        raise IndexError(
            f"video {index} has {len(frames)} frames, and its metadata says "
            f"{metadata.total_num_frames}. If they are sampled already, pass "
            "do_sample_frames=False."
        ) from None


def sampled(
    call: Call, videos: list[Any], given_metadata: object, sampler: Sampler | None
) -> tuple[list[list[Frame]], Any]:
    """Each video's chosen frames, and the metadata."""
    sampler = sampler and _within_limit(call, sampler)
    reading = Reading.of(call, sum(len(v) for v in videos if isinstance(v, FrameFiles)))
    whole = [
        frames_of(i, v, reading) if isinstance(v, list) else None for i, v in enumerate(videos)
    ]
    stand_ins = list(map(_stand_in, videos, whole))
    metadata, clips = list(video_utils.make_batched_metadata(stand_ins, given_metadata)), []
    for index, frames in enumerate(whole):
        if frames is None:
            frames, metadata[index] = read_video(
                call.processor.fetch_videos, videos[index], sampler, is_alone=len(videos) == 1
            )
            frames = [with_divisor(frame, call.options) for frame in frames]
        elif sampler:
            metadata[index].frames_indices = sampler(metadata=metadata[index])
            frames = _chosen(index, frames, metadata[index])
        if not frames:
            raise Refused(
                f"video {index} is so short that no frame of it was sampled; pass "
                "do_sample_frames=False to use every frame"
            )
        clips.append(frames)
    return clips, metadata if any(whole) else tuple(metadata)
