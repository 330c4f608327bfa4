"""Makes a processor use every frame of a video that a dataset stores as a list of files."""

from copy import deepcopy
from typing import Any

from ..processors import compat
from .turns import FILE_KEYS, JsonObject, parts_in

_SAMPLING = {"do_sample_frames", "num_frames", "video_metadata"}


def _sets_sampling(kwargs: JsonObject) -> bool:
    groups = (kwargs.get(name) for name in ("processor_kwargs", "videos_kwargs"))
    return bool(kwargs.keys() & _SAMPLING) or any(map(_sets_sampling, filter(None, groups)))


def _is_sampled_again(video: Any, frames: int) -> bool:
    most = getattr(video, "max_frames", None) or frames
    return bool(video.do_sample_frames) and (video.num_frames or min(frames, most)) != frames


def with_all_listed_frames(
    processor: Any, messages: list[JsonObject], kwargs: JsonObject
) -> JsonObject:
    """The call's keywords. Listed frames were sampled already, unless `kwargs` says otherwise."""
    parts = (part for part in parts_in(messages) if part["type"] == "video")
    videos = [part[key] for part in parts for key in FILE_KEYS if key in part]
    counts = [len(video) if isinstance(video, list) else 0 for video in videos]
    if not any(counts) or _sets_sampling(kwargs):
        return kwargs
    keywords = compat.keywords_of_the_call(kwargs := deepcopy(kwargs))
    if all(counts):
        keywords["do_sample_frames"] = False
    elif any(_is_sampled_again(processor.video_processor, count) for count in counts if count):
        raise ValueError(
            "it has both a video file and a list of frames, and the limit on the file's frames "
            "would also drop listed ones"
        )
    elif rate := keywords.get("fps", kwargs.get("fps", processor.video_processor.fps)):
        # The files beside them must be sampled, so the lists are said to have the wanted rate.
        # A file's own metadata replaces its entry.
        keywords["video_metadata"] = [{"total_num_frames": n, "fps": rate} for n in counts]
    return kwargs
