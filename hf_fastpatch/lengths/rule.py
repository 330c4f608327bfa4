"""Who picks a row's sizes and frames: the processor alone, or qwen-vl-utils before it."""

import os
from dataclasses import asdict, dataclass
from importlib.metadata import distributions
from inspect import signature
from typing import Any

from transformers import ProcessorMixin

from ..integrations.qwen_vl_utils.fetching import tidied
from ..integrations.qwen_vl_utils.functions import package, process_vision_info
from ..integrations.qwen_vl_utils.sizes import blank_image, blank_video
from ..processors.configs import budget_settings, pixel_budget, settings_of
from ..processors.families import family_named
from ..processors.inputs.messages import QWEN_VL_UTILS_KEYS
from .keywords import SAMPLING_KEYWORDS, check_keywords, given_keywords, with_call_keywords
from .turns import FILE_KEYS, KINDS, JsonObject, parts_in


def _option(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _patch_size(processor: ProcessorMixin) -> int:
    if not isinstance(size := getattr(processor.image_processor, "patch_size", None), int):
        raise ValueError(
            f"qwen-vl-utils cannot size the media of a {type(processor).__name__}, which has no "
            "patch size"
        )
    return size


def _refuse_sampling_keywords(kwargs: JsonObject) -> None:
    if ignored := sorted(given_keywords(kwargs).keys() & SAMPLING_KEYWORDS):
        raise ValueError(
            f"the keyword {ignored[0]} would be ignored, since qwen-vl-utils picks the frames; "
            "use --fps, --num-frames or --max-frames"
        )


def _with_all_listed_frames(
    processor: ProcessorMixin, parts: list[JsonObject], kwargs: JsonObject
) -> JsonObject:
    """The call's keywords. Listed frames were sampled already, unless `kwargs` says otherwise."""
    videos = [p[key] for p in parts if p["type"] == "video" for key in FILE_KEYS if key in p]
    counts = [len(video) if isinstance(video, list) else 0 for video in videos]
    given = given_keywords(kwargs)
    if not any(counts) or given.keys() & {"do_sample_frames", "num_frames", "video_metadata"}:
        return kwargs
    if all(counts):
        return with_call_keywords(kwargs, do_sample_frames=False)
    video = processor.video_processor
    most = given.get("max_frames") or getattr(video, "max_frames", None) or max(counts)
    if video.do_sample_frames and (video.num_frames or max(counts) > most):
        raise ValueError(
            "it has both a video file and a list of frames, and the limit on the file's frames "
            "would also drop listed ones"
        )
    if not (rate := given.get("fps", video.fps)):
        return kwargs
    # The files beside them must be sampled, so the lists are said to have the wanted rate.
    # A file's own metadata replaces its entry.
    metadata = [{"total_num_frames": count, "fps": rate} for count in counts]
    return with_call_keywords(kwargs, video_metadata=metadata)


@dataclass(frozen=True)
class CountingRule:
    """The options of `scan` that say how media are sized and sampled. None is a default."""

    qwen_vl_utils: bool = False  # for every row, and not only for those that have its keys
    fps: float | None = None
    num_frames: int | None = None
    max_frames: int | None = None
    video_min_pixels: int | None = None
    video_max_pixels: int | None = None

    def _given(self, *names: str) -> JsonObject:
        return {name: value for name in names if (value := getattr(self, name))}

    def _sampling_settings(self, video: Any) -> JsonObject:
        if self.qwen_vl_utils or not (given := self._given("fps", "num_frames", "max_frames")):
            return {}
        known = {*signature(video.sample_frames).parameters} - {"max_frames"}
        if getattr(video, "max_frames", None):
            known.add("max_frames")
        if ignored := sorted(given.keys() - known):
            raise ValueError(f"{type(video).__name__} would ignore {_option(ignored[0])}")
        if self.max_frames and not (self.fps or getattr(video, "fps", None)):
            raise ValueError(f"{type(video).__name__} would ignore --max-frames without --fps")
        other = "fps" if self.num_frames else "num_frames"  # the two exclude each other
        return {**given, other: None, "do_sample_frames": True}

    def _pixel_settings(self, video: Any) -> JsonObject:
        if not (self.video_min_pixels or self.video_max_pixels):
            return {}
        fewest, most = pixel_budget(settings_of(video))
        family = family_named(type(video).__name__)
        if fewest is None or most is None or not family or family.planar:
            raise ValueError(f"{type(video).__name__} has no pixel budget that scan can set")
        fewest, most = self.video_min_pixels or fewest, self.video_max_pixels or most
        if fewest > most:
            raise ValueError(
                f"a video's min pixels ({fewest}) is above its max ({most}); give both"
            )
        return budget_settings(fewest, most)

    def configure(self, processor: ProcessorMixin, kwargs: JsonObject) -> None:
        """Give the processor the settings for video. Refuse whatever would have no effect."""
        if self.num_frames and (self.fps or self.max_frames):
            raise ValueError("--num-frames cannot be combined with --fps or --max-frames")
        if self.qwen_vl_utils:
            package()  # if it is missing, say so once and not for each row
            _patch_size(processor)
            _refuse_sampling_keywords(kwargs)
        keywords = given_keywords(kwargs).keys()
        overridden = (
            self._given("fps", "num_frames", "max_frames") if keywords & SAMPLING_KEYWORDS else {}
        )
        if keywords & {"size", "min_pixels", "max_pixels", "do_resize"}:
            overridden |= self._given("video_min_pixels", "video_max_pixels")
        if overridden:
            raise ValueError(f"--kwargs may override {_option(min(overridden))}; use one of them")
        if options := self._options():
            if (video := getattr(processor, "video_processor", None)) is None:
                raise ValueError(f"{options[0]} would be ignored, as this model takes no video")
            changes = self._sampling_settings(video) | self._pixel_settings(video)
            processor.video_processor = type(video)(**settings_of(video) | changes)
        check_keywords(processor, kwargs)

    def _element(self, part: JsonObject) -> JsonObject:
        """The part as the library reads it. Its own keys take precedence over the options."""
        if part["type"] != "video" or "nframes" in part:
            return tidied(part)
        defaults = self._given("fps", "max_frames")
        if self.num_frames and "fps" not in part:
            defaults["nframes"] = self.num_frames
        return defaults | tidied(part)

    def _fetched(self, part: JsonObject, patch_size: int, decodes: bool) -> tuple[Any, Any]:
        """The resized image or video, and a video's metadata."""
        element, is_video = self._element(part), part["type"] == "video"
        if not decodes:
            if is_video:
                return blank_video(element, patch_size)
            return blank_image(element, patch_size), None
        images, videos = process_vision_info(
            [{"content": [element]}], image_patch_size=patch_size, return_video_metadata=True
        )
        return videos[0] if is_video else (images[0], None)

    def applied(
        self,
        processor: ProcessorMixin,
        messages: list[JsonObject],
        kwargs: JsonObject,
        decodes: bool,
    ) -> tuple[list[JsonObject], JsonObject]:
        """The messages and keywords that the processor is to get.

        The library loads a whole conversation, so one part with its keys decides for all the parts.
        """
        media = [part for part in parts_in(messages) if part["type"] in KINDS]
        if not any(self.qwen_vl_utils or part.keys() & QWEN_VL_UTILS_KEYS for part in media):
            return messages, _with_all_listed_frames(processor, media, kwargs)
        patch_size, resized, metadata = _patch_size(processor), {}, []
        for part in media:
            pixels, facts = self._fetched(part, patch_size, decodes)
            resized[id(part)] = {"type": part["type"], part["type"]: pixels}
            metadata += [facts] if facts else []
        if metadata:
            _refuse_sampling_keywords(kwargs)
            kwargs = with_call_keywords(kwargs, video_metadata=metadata, do_sample_frames=False)
        return [
            m | {"content": [resized.get(id(p), p) for p in m["content"]]} for m in messages
        ], kwargs

    def settings(self) -> JsonObject:
        """All that the rule's counts depend on, including what the library reads by itself."""
        return asdict(self) | {
            "library": next((each.version for each in distributions(name="qwen-vl-utils")), None),
            "MODEL_SEQ_LEN": os.environ.get("MODEL_SEQ_LEN"),
        }

    def _options(self) -> list[str]:
        given = self._given(*(name for name in asdict(self) if name != "qwen_vl_utils"))
        return [f"{_option(name)} {value}" for name, value in given.items()]

    def description(self) -> str:
        """The line of the summary that states the rule."""
        rule = "the processor sizes the media, after qwen-vl-utils in rows that have its keys"
        if self.qwen_vl_utils:
            rule = "qwen-vl-utils sizes the media of every row, and then the processor does"
        return "; ".join([f"Rule: {rule}", *self._options()])
