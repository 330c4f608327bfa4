"""The video processors' side of a call."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from transformers.video_utils import make_batched_metadata

from ..engines.portable.writing import as_tensor
from ..plan.plans import MAX_FRAMES, Frame
from ..sources.arrays import plain
from ..sources.images.files import open_image
from ..sources.video.files import as_path, locate_video
from ..sources.video.streams import as_numbers
from . import compat
from .base import FastPatchMixin
from .fusing.job import Job, plan_job
from .fusing.settings import Settings, resolve
from .guards.overrides import ClassState, Declined, Doubted, is_foreign, state_of
from .inputs.frames import Reading, read_frame, with_divisor
from .inputs.loader import loader_for
from .inputs.video_batches import FrameFiles, batch_videos
from .inputs.video_files import download_video, is_left_to, read_video
from .options import Options


def _frames(index: int, video: list[Any], reading: Reading) -> list[Frame]:
    return [read_frame(f"video {index}, frame {i}", f, reading) for i, f in enumerate(video)]


def _stand_in(video: Any, frames: list[Frame] | None) -> Any:
    """What upstream would take a video's default metadata from. Of files it knows no size."""
    if frames is None:
        return [""]
    if isinstance(video, FrameFiles):
        return [""] * len(frames)
    return np.broadcast_to(np.uint8(0), (len(frames), 3, *frames[0].size))


def _check_count(count: Any) -> None:
    if isinstance(count, (int, float)) and count > MAX_FRAMES:
        raise ValueError(
            f"{count:,} frames of one video are past the output's limit of {MAX_FRAMES:,}; "
            "lower num_frames or fps"
        )


def _within_limit(sampler: Callable[..., Any]) -> Callable[..., Any]:
    _check_count(getattr(sampler, "keywords", {}).get("num_frames"))

    def sample(**arguments: Any) -> Any:
        _check_count(len(indices := sampler(**arguments)))
        return indices

    return sample


def _chosen(index: int, frames: list[Frame], metadata: Any) -> list[Frame]:
    try:
        return [frames[int(number)] for number in as_numbers(metadata.frames_indices)]
    except IndexError:
        raise IndexError(
            f"video {index} has {len(frames)} frames, and its metadata says "
            f"{metadata.total_num_frames}. If they are sampled already, pass "
            "do_sample_frames=False."
        ) from None


def _sampled(
    processor: Any, videos: list[Any], settings: Settings, options: Options
) -> tuple[list[list[Frame]], Any]:
    """Each video's chosen frames, and the metadata."""
    try:
        given = settings.heard.preparation["video_metadata"]
        sampler = settings.heard.preparation["sample_indices_fn"]
    except KeyError as error:
        raise Declined(f"this version of transformers has no setting {error}", True) from error
    sampler = sampler and _within_limit(sampler)
    files = sum(len(video) for video in videos if isinstance(video, FrameFiles))
    reading = Reading.of(settings, options, files)
    whole = [_frames(i, v, reading) if isinstance(v, list) else None for i, v in enumerate(videos)]
    metadata = list(make_batched_metadata(list(map(_stand_in, videos, whole)), given))
    clips = []
    for index, frames in enumerate(whole):
        if frames is None:
            frames, metadata[index] = read_video(processor.fetch_videos, videos[index], sampler)
            frames = [with_divisor(frame, options) for frame in frames]
        elif sampler:
            metadata[index].frames_indices = sampler(metadata=metadata[index])
            frames = _chosen(index, frames, metadata[index])
        if not frames:
            raise Doubted(
                "no frame was sampled",
                f"video {index} is so short that no frame of it was sampled; pass "
                "do_sample_frames=False to use every frame",
            )
        clips.append(frames)
    return clips, metadata if any(whole) else tuple(metadata)


def _as_path(fetch_videos: Any, source: Any, scope: ExitStack) -> Any:
    file = None if is_left_to(fetch_videos, source) else locate_video(source, download_video)
    return scope.enter_context(as_path(file)) if file else source


class VideoMixin(FastPatchMixin):
    _values_key = "pixel_values_videos"

    def preprocess(self, videos: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._pass_through(videos, (), kwargs)
        return self._run(videos, kwargs)

    def _setting(self, name: str, kwargs: dict[str, Any]) -> Any:
        return kwargs.get(name, getattr(self, name, None))

    def _receives_calls_directly(self) -> bool:
        """Someone else's `preprocess` or `__call__` would expect videos as the user gave them."""
        entries = self.preprocess, type(self).__call__
        return not any(map(is_foreign, entries))

    def _batch(self, inputs: Any) -> list[Any]:
        def open_frame(source: Any) -> Any:
            fetch = self.fetch_images  # type: ignore[attr-defined]
            if isinstance(source, str) and (
                is_foreign(fetch) or state_of(type(self)).has_own_loader
            ):
                return fetch(source)
            return open_image(source, loader_for(self._upstream))

        return batch_videos(inputs, open_frame)

    def _gather(self, inputs: Any, kwargs: dict[str, Any]) -> list[Any]:
        videos = self._batch(inputs)
        # Without a count or a frame rate to go by, sampling would drop most of the files.
        guided = kwargs.get("num_frames") or kwargs.get("video_metadata")
        if self._setting("do_sample_frames", kwargs) and not guided:
            for index, video in enumerate(videos):
                if isinstance(video, FrameFiles):
                    raise ValueError(
                        f"video {index} is {len(video)} frame files, which have no frame rate to "
                        "sample by. Pass do_sample_frames=False to use them all, or give "
                        "num_frames or video_metadata."
                    )
        return videos

    def _job(
        self, state: ClassState, inputs: list[Any], options: Options, kwargs: dict[str, Any]
    ) -> Job:
        settings = resolve(self, state, kwargs)
        clips, metadata = _sampled(self, inputs, settings, options)
        job = plan_job(self, settings, clips, options)
        all_files = not any(isinstance(video, list) for video in inputs)
        if all_files and len(clips) > 1 and all(o.was_too_short for o in job.outlines):
            raise ValueError(
                f"{clips[0][0].name.rpartition(',')[0]} and the other files hold one frame each; "
                "if they are the frames of one video, nest them three deep: "
                "videos=[[[first, second, ...]]]"
            )
        for key, value in settings.heard.additions.items():
            job.additions[key] = metadata if value is compat.METADATA else value
        return job

    def _for_upstream(
        self, inputs: list[Any], options: Options, kwargs: dict[str, Any], scope: ExitStack
    ) -> tuple[list[Any], dict[str, Any]]:
        convert_rgb, layout = (
            self._setting(n, kwargs) for n in ("do_convert_rgb", "input_data_format")
        )
        reading = Reading(state_of(type(self)), True, convert_rgb, layout, options=options)
        fetch = self.fetch_videos  # type: ignore[attr-defined]

        def stack(index: int, video: list[Any]) -> torch.Tensor:
            frames = _frames(index, video, reading)
            return torch.stack([as_tensor(plain(f.load()), f.device)[: f.channels] for f in frames])

        videos = [
            stack(index, video) if isinstance(video, list) else _as_path(fetch, video, scope)
            for index, video in enumerate(inputs)
        ]
        return videos, {**kwargs, "input_data_format": "channels_first"}
