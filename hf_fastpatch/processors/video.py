"""Our steps of a video processor."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch

from ..attaching import Step
from ..engines.portable.writing import as_tensor
from ..plan.plans import Frame
from ..report.once import say_once
from ..sources.arrays import plain
from ..sources.video.files import as_path, locate_video
from . import compat, image
from .calls import Call, Keywords, Medium, Part, call_on
from .course import enter
from .fusing.planning import plan_job
from .fusing.settings import resolve
from .guards import conformance
from .guards.overrides import is_foreign
from .inputs.frames import Reading
from .inputs.sampling import frames_of, sampled
from .inputs.video_batches import Batch as Batch
from .inputs.video_batches import FrameFiles, Unstacked, batch_videos
from .inputs.video_files import download_video, is_left_to
from .steps.pictures import prepare_videos

if TYPE_CHECKING:
    from transformers import BatchFeature


class _Clips(list[list[Frame]]):
    """Each video's sampled frames, on their way through upstream's `preprocess`."""

    preparation: Keywords


def batched(processor: Part, videos: Any) -> list[Any]:
    def open_frame(source: Any) -> Any:
        is_theirs = isinstance(source, str) and is_foreign(processor.fetch_images)
        return processor.fetch_images(source) if is_theirs else image.opened(processor, source)

    return batch_videos(videos, open_frame)


def _is_channels_last_tensor(video: object) -> bool:
    whole = video.whole if isinstance(video, Unstacked) else None
    return isinstance(whole, torch.Tensor) and whole.shape[3] == 3 and whole.shape[1] > 4


def _gather(call: Call, inputs: Any) -> list[Any]:
    videos = batched(call.processor, inputs)
    if compat.VERSION < (5, 0) and any(map(_is_channels_last_tensor, videos)):
        say_once(
            "transformers 4.57 takes the rows of a channels-last video tensor for its channels. "
            "We read it as 5.x does, and so the result differs."
        )
    # Without a count or a frame rate to go by, sampling would drop most of the files.
    guided = call.kwargs.get("num_frames") or call.kwargs.get("video_metadata")
    for index, video in enumerate(
        videos if call.setting("do_sample_frames") and not guided else ()
    ):
        if isinstance(video, FrameFiles):
            raise ValueError(
                f"video {index} is {len(video)} frame files, which have no frame rate to sample "
                "by. Pass do_sample_frames=False to use them all, or give num_frames or "
                "video_metadata."
            )
    return videos


def _stacked(frames: list[Frame]) -> torch.Tensor:
    return torch.stack([as_tensor(plain(f.load()), f.device)[: f.channels] for f in frames])


def sample(upstream: Step, processor: Part, /, videos: Any, *args: Any, **kwargs: Any) -> Any:
    """In the place of `_decode_and_sample_videos`."""
    if (call := call_on(processor)) is None:
        return upstream(processor, videos, *args, **kwargs)
    call.resolved()
    if call.declined and not (call.inputs and videos is call.inputs):
        return upstream(processor, videos, *args, **kwargs)
    clips, metadata = sampled(call, videos, kwargs["video_metadata"], kwargs["sample_indices_fn"])
    return [*map(_stacked, clips)] if call.declined else _Clips(clips), metadata


def prepare(upstream: Step, processor: Part, /, videos: Any, *args: Any, **kwargs: Any) -> Any:
    """In the place of `_prepare_input_videos`. The kernel converts frames as it reads them."""
    if isinstance(videos, _Clips):
        videos.preparation = kwargs
        return videos
    if (call := call_on(processor)) and call.inputs and isinstance(videos[0], torch.Tensor):
        kwargs["input_data_format"] = "channels_first"  # as we have stacked them
    return prepare_videos(upstream, processor, videos, *args, **kwargs)


def fuse(upstream: Step, processor: Part, /, videos: Any, *args: Any, **arguments: Any) -> Any:
    """In the place of `_preprocess`, which is given resolved settings."""
    if not isinstance(videos, _Clips) or (call := call_on(processor)) is None:
        return upstream(processor, videos, *args, **arguments)
    job = plan_job(call, resolve(call, arguments, videos.preparation), videos)
    all_files = not any(isinstance(video, list) for video in call.inputs)
    if all_files and len(videos) > 1 and job.was_too_short:
        raise ValueError(
            f"{videos[0][0].name.rpartition(',')[0]} and the other files hold one frame each; "
            "if they are the frames of one video, nest them three deep: "
            "videos=[[[first, second, ...]]]"
        )
    return call.finish(job)


def _for_upstream(call: Call, videos: list[Any], scope: ExitStack) -> tuple[list[Any], Keywords]:
    """Paths alone, or arrays alone. `sample` reads whatever upstream has no form for."""
    fetch, reading = call.processor.fetch_videos, Reading.of(call)

    def as_array(index: int, video: list[Any]) -> Any:
        whole = video.whole if isinstance(video, Unstacked) else None
        is_plain = isinstance(whole, torch.Tensor) and whole.shape[1] == 3
        if is_plain and reading.data_format != "channels_last" and not call.options.input_divisor:
            return whole
        return _stacked(frames_of(index, video, reading))

    if all(isinstance(video, list) for video in videos):
        return [as_array(*numbered) for numbered in enumerate(videos)], call.kwargs
    paths = []
    for video in videos:
        if is_left_to(fetch, video):
            paths.append(video)
        elif isinstance(video, list) or not (file := locate_video(video, download_video)):
            return videos, call.kwargs
        else:
            paths.append(scope.enter_context(as_path(file)))
    return videos if call.options.input_divisor else paths, call.kwargs


VIDEOS = Medium(_gather, Call.resolve, _for_upstream, conformance.check)


def preprocess(upstream: Step, processor: Part, /, videos: Any, **kwargs: Any) -> "BatchFeature":
    return enter(VIDEOS, upstream, processor, videos, (), kwargs)


STEPS: dict[str, Step] = {
    "preprocess": preprocess,
    "_decode_and_sample_videos": sample,
    "_prepare_input_videos": prepare,
    "_preprocess": fuse,
}
