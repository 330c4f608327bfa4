"""The video processors."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from transformers.feature_extraction_utils import BatchFeature

from ..engines.portable.patches import as_tensor
from ..pictures import Size
from ..plan import Frame
from ..sources.files import FileImage
from . import compat
from .base import FastPatchMixin
from .inputs import Reading, is_url, read_frame
from .planning import Call, Options, plan_call
from .settings import settings_from
from .video_inputs import batch_videos, look_up, numbered


@dataclass
class _Request:
    """Passes through upstream's `preprocess` as the videos, and collects what it resolves."""

    videos: list[Any]
    metadata_to_size: list[Any] = field(default_factory=list)
    preparation: dict[str, Any] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)


class _Sized(Exception):
    pass


class _SizeReporter(compat.BaseVideoProcessor):
    def resize(self, image: Any, size: Any, *args: Any, **kwargs: Any) -> Any:
        raise _Sized(size.height, size.width)


@cache
def _size_probe(upstream: Any) -> Any:
    """Upstream's class, stopped at the moment when its size rule has run."""
    return type("SizeProbe", (upstream, _SizeReporter), {})


def _frames(index: int, video: Any, reading: Reading) -> list[Frame]:
    return [read_frame(f"video {index}, frame {i}", f, reading) for i, f in enumerate(video)]


class _VideoMixin(FastPatchMixin):
    _values_key = "pixel_values_videos"
    _grid_key = "video_grid_thw"
    _type_key = "video_processor_type"

    def preprocess(self, videos: Any, **kwargs: Any) -> BatchFeature:
        """Upstream's `preprocess`, with the options `output_dtype`, `out` and `cpu_exact`."""
        if torch.compiler.is_compiling():
            return self._upstream.preprocess(self, videos, **kwargs)
        return self._run(videos, kwargs)

    def _gather(self, inputs: Any) -> list[Any]:
        def fetch(frame: Any) -> Any:
            if is_url(frame):
                return self._upstream.fetch_images(self, frame)
            return FileImage(frame, compat.to_rgb) if isinstance(frame, str) else frame

        return [v if isinstance(v, str) else list(map(fetch, v)) for v in batch_videos(inputs)]

    def _decode_and_sample_videos(self, videos: Any, *args: Any, **kwargs: Any) -> Any:
        decode_and_sample = self._upstream._decode_and_sample_videos
        if not isinstance(videos, _Request):
            return decode_and_sample(self, videos, *args, **kwargs)
        request, files = videos, [isinstance(video, str) for video in videos.videos]
        if all(files):
            request.videos, metadata = decode_and_sample(self, request.videos, *args, **kwargs)
            return request, metadata
        if any(files):
            raise ValueError(
                f"video {files.index(True)} is a file, among videos that are frames; "
                "decode it first, or pass it in a call of its own"
            )
        stand_ins = [numbered(0, len(video)) for video in request.videos]
        sampled, metadata = decode_and_sample(self, stand_ins, *args, **kwargs)
        request.videos = list(map(look_up, sampled, request.videos))
        if kwargs["video_metadata"] is None:
            request.metadata_to_size = metadata
        return request, metadata

    def _prepare_input_videos(self, videos: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(videos, _Request):
            return self._upstream._prepare_input_videos(self, videos, *args, **kwargs)
        videos.preparation = kwargs
        return videos

    def _preprocess(self, videos: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(videos, _Request):
            return self._upstream._preprocess(self, videos, *args, **kwargs)
        videos.arguments = kwargs
        return {}

    def _resized(self, arguments: dict[str, Any], frames: int, height: int, width: int) -> Size:
        probe = object.__new__(_size_probe(self._upstream))
        for cls in reversed(self._later_classes()):
            vars(probe).update((k, v) for k, v in vars(cls).items() if not callable(v))
        vars(probe).update(vars(self))
        # Upstream's Qwen3 rule refuses a video shorter than the patch that it would be padded to.
        frames = max(frames, arguments["temporal_patch_size"])
        shape_only = torch.empty((frames, 3, height, width), dtype=torch.uint8, device="meta")
        try:
            probe._preprocess(videos=[shape_only], **arguments)
        except _Sized as sized:
            return sized.args[0], sized.args[1]
        raise RuntimeError("this version of transformers does not fit hf_fastpatch; upgrade it")

    def _plan(self, inputs: list[Any], options: Options, kwargs: dict[str, Any]) -> Call:
        request = _Request(inputs)
        extras = self._upstream.preprocess(self, request, **kwargs)
        settings = settings_from({**request.arguments, **request.preparation}, video=True)
        clips = [_frames(i, video, settings.reading) for i, video in enumerate(request.videos)]
        for index, frames in enumerate(clips):
            if not frames:
                raise ValueError(f"no frame of video {index} was sampled; raise fps or num_frames")
        stills = len(clips) > 1 and isinstance(inputs[0], str) and max(map(len, clips)) == 1
        if stills and isinstance(self, compat.Qwen3Video):  # upstream refuses these as too short
            raise ValueError(
                f"{inputs[0]} and the other files hold one frame each; if they are the frames of "
                "one video, nest them three deep: videos=[[[first, second, ...]]]"
            )
        for metadata, frames, video in zip(request.metadata_to_size, clips, inputs, strict=False):
            from_paths = isinstance(video[0], FileImage)  # upstream reports no size for those
            metadata.height, metadata.width = (None, None) if from_paths else frames[0].size

        def rule(frames: int, height: int, width: int) -> Size:
            return self._resized(request.arguments, frames, height, width)

        call = plan_call(clips, settings, options, rule)
        call.extras = extras
        return call

    def _for_upstream(
        self, inputs: list[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        convert_rgb, data_format = (
            kwargs.get(name, getattr(self, name))
            for name in ("do_convert_rgb", "input_data_format")
        )
        reading = Reading(compat.ImageProcessor, convert_rgb, data_format, False, video=True)

        def stack(index: int, video: Any) -> torch.Tensor:
            frames = _frames(index, video, reading)
            return torch.stack([as_tensor(f.load(), f.device)[: f.channels] for f in frames])

        videos = [v if isinstance(v, str) else stack(i, v) for i, v in enumerate(inputs)]
        return videos, {**kwargs, "input_data_format": "channels_first"}


class FastPatchQwen2VLVideoProcessor(_VideoMixin, compat.Qwen2Video):
    """Upstream's Qwen2-VL and Qwen2.5-VL video processor, bit for bit, in one fused pass."""

    _upstream = compat.Qwen2Video
    valid_kwargs = compat.with_options(_upstream)


class FastPatchQwen3VLVideoProcessor(_VideoMixin, compat.Qwen3Video):
    """Upstream's Qwen3-VL video processor, bit for bit, in one fused pass."""

    _upstream = compat.Qwen3Video
    valid_kwargs = compat.with_options(_upstream)
