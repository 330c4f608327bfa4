"""A checkpoint's image and video processors, from transformers' Auto classes or from a preset."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import transformers

from ..attach.switching import enable
from ..plan.plans import MAX_OUTPUT_VALUES
from ..processors import compat
from ..processors.classes import ours_for
from ..processors.configs import budget_settings, pixel_budget, settings_of
from ..processors.explain import explain
from ..processors.families import family_named
from .presets import PRESETS

MediaProcessor: TypeAlias = transformers.BaseImageProcessor | transformers.BaseVideoProcessor
# Comparisons ignore these settings: only some versions save them, or they do not affect the output.
_WITHOUT_EFFECT = (
    *("auto_map", "image_processor_type", "processor_class", "video_processor_type"),
    *("data_format", "default_to_square"),
)


def _in_effect(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that affect the output, in a form that is the same in every version."""
    result = {k: v for k, v in settings.items() if k not in _WITHOUT_EFFECT}
    kind = settings.get("video_processor_type") or settings.get("image_processor_type", "")
    result["the processor"] = family_named(kind) or kind
    if None not in (budget := pixel_budget(settings)):
        for key, value in budget_settings(*budget).items():
            if result.get(key) == value:
                del result[key]
        result["the pixel budget"] = budget
    return result


def differing_settings(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    first, second = _in_effect(first), _in_effect(second)
    return sorted(key for key in first | second if first.get(key) != second.get(key))


def is_fused(processor: MediaProcessor) -> bool:
    """Whether it is one of our subclasses. Any other is fast only while hf_fastpatch is on."""
    return hasattr(processor, "_upstream")


def upstream_equivalent(processor: MediaProcessor) -> MediaProcessor:
    """A new processor of upstream's own class, with the same settings as ours."""
    if not is_fused(processor):
        return copy.deepcopy(processor)
    return processor._upstream(**settings_of(processor))


@contextmanager
def reporting(failure: str) -> Iterator[None]:
    """Re-raise any error as an OSError or a ValueError, whose message starts with `failure`."""
    try:
        yield
    except Exception as error:  # for a bad config, transformers raises almost any type
        kind = OSError if isinstance(error, OSError) else ValueError
        raise kind(f"{failure}: {error or type(error).__name__}") from error


def source_kind(source: str | Path, revision: str | None) -> str:
    """A source is a folder, the name of a preset, or a Hub id, tried in that order."""
    kind = "folder" if Path(source).is_dir() else "preset" if source in PRESETS else "hub"
    if revision is not None and kind != "hub":
        raise ValueError(f"{source} is a {kind}, and only a Hub id has revisions")
    return kind


def not_on_the_hub(source: str | Path) -> str:
    presets = ", ".join(PRESETS)
    return f"{source} is not a folder or a preset ({presets}), and it did not load from the Hub"


class Checkpoint:
    """A checkpoint's processors, loaded as our subclasses.

    A class that is not fused is an error, unless `any_class` lets it load as it is.
    """

    def __init__(
        self,
        source: str | Path,
        revision: str | None = None,
        *,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
        library: str = "torch",
        name: str | None = None,
        any_class: bool = False,
        trust_remote_code: bool = False,
    ) -> None:
        self.name, self._source, self.revision = name or str(source), str(source), revision
        self.kind = source_kind(source, revision)
        self._any_class, self.trust_remote_code = any_class, trust_remote_code
        if self.kind == "folder":  # a worker on Ray has another current folder
            self._source = str(Path(source).absolute())
        loaded = self._load("image")
        cls = self._our_class(loaded, library)
        if cls is None and library == "pillow":
            loaded = self._load("image", use_fast=False)
        elif cls and type(loaded) is not cls:
            loaded = self._load("image", cls)
        if min_pixels is not None or max_pixels is not None:
            if cls is None:
                raise ValueError(f"{self.name} is not a fused model; leave out min and max pixels")
            settings = settings_of(loaded)
            loaded = cls(**settings | self._budget(settings, min_pixels, max_pixels))
        self.image = self._validated(loaded)

    def _load(self, modality: str, cls: Any = None, **kwargs: Any) -> MediaProcessor:
        """Load the "image" or "video" processor, as `cls` or as the class in its config."""
        if self.kind == "preset":
            settings = copy.deepcopy(getattr(PRESETS[self._source], modality))
            family = family_named(settings[f"{modality}_processor_type"])
            assert family
            return (cls or ours_for(compat.class_of(family)))(**settings)
        auto = getattr(transformers, f"Auto{modality.title()}Processor")
        failure = f"cannot load the {modality} processor of {self.name}"
        on_hub = self.kind == "hub" and modality == "image"
        # Without `enable`, upstream's constructors would change their class's default budget.
        with reporting(not_on_the_hub(self.name) if on_hub else failure), enable():
            kwargs |= {"revision": self.revision} if self.revision else {}
            if cls:
                return cls.from_pretrained(self._source, **kwargs)
            return auto.from_pretrained(
                self._source, trust_remote_code=self.trust_remote_code, **kwargs
            )

    def _our_class(self, loaded: MediaProcessor, library: str = "torch") -> Any:
        name = type(loaded).__name__
        # A checkpoint's own class may have the name of one of upstream's.
        is_remote = type(loaded).__module__.startswith("transformers_modules.")
        family = None if is_remote and not is_fused(loaded) else family_named(name)
        if cls := family and compat.class_of(family, library):
            return ours_for(cls)
        if self._any_class:
            return None
        form = " in a Pillow-based form" if family and library == "pillow" else ""
        raise ValueError(
            f"{self.name} has a {name}, which this command does not support{form}, as it is not "
            "a fused class; `hf-fastpatch exec` speeds up any class"
        )

    def _budget(
        self, settings: dict[str, Any], min_pixels: int | None, max_pixels: int | None
    ) -> dict[str, Any]:
        fewest, most = pixel_budget(settings)
        family = family_named(settings.get("image_processor_type") or "")
        # DETR has settings of the same names, which are the lengths of sides.
        if fewest is None or most is None or (family and family.planar):
            raise ValueError(
                f"{self.name} does not size its images by a pixel budget; leave out min and max "
                "pixels, and change the settings in its config"
            )
        fewest, most = min_pixels or fewest, max_pixels or most
        self._check_budget(fewest, most)
        if fewest > most:
            raise ValueError(f"min pixels ({fewest}) is above max pixels ({most}); give both")
        return budget_settings(fewest, most)

    def _check_budget(self, fewest: Any, most: Any) -> None:
        for bound, value in (("min", fewest), ("max", most)):
            if not (value is None or isinstance(value, (int, float))):
                raise ValueError(
                    f"the {bound} pixels of {self.name} must be a number, not {value!r}; "
                    "correct its processor's config"
                )
        if 3 * (fewest or 0) > MAX_OUTPUT_VALUES:
            raise ValueError(f"min pixels ({fewest}) is more than any output can hold; lower it")

    def _validated(self, processor: MediaProcessor) -> MediaProcessor:
        """Try the processor now, so that bad settings give one error and not one for each file."""
        if not is_fused(processor):
            return processor
        self._check_budget(*pixel_budget(settings_of(processor)))
        with reporting(f"the settings of {self.name} do not work"):
            explain(processor)
        return processor

    @cached_property
    def video_of_any_class(self) -> MediaProcessor:
        """The video processor, which is of upstream's class if we have no subclass of that."""
        return self._load("video")

    @cached_property
    def video(self) -> MediaProcessor:
        """The video processor. Without `any_class`, it is an error if we have no subclass."""
        self._our_class(self.video_of_any_class)
        return self._validated(self.video_of_any_class)

    def processor_for(self, is_video: bool) -> MediaProcessor:
        return self.video if is_video else self.image


def load_full_processor(
    source: str,
    revision: str | None,
    min_pixels: int | None = None,
    max_pixels: int | None = None,
    *,
    trust_remote_code: bool = False,
) -> transformers.ProcessorMixin:
    """A checkpoint's processor with its tokenizer and chat template, and with our subclasses."""
    source_kind(source, revision)  # refuses a revision of anything but a Hub id
    kwargs = {"revision": revision} if revision else {}
    with reporting(f"cannot load the processor of {source}"), enable():
        loaded = transformers.AutoProcessor.from_pretrained(
            source, trust_remote_code=trust_remote_code, **kwargs
        )
    if not hasattr(loaded, "image_processor") or not getattr(loaded, "chat_template", None):
        raise ValueError(f"{source} has no processor with a chat template and images")
    if min_pixels or max_pixels:
        resized = Checkpoint(
            source,
            revision,
            min_pixels=min_pixels,
            max_pixels=max_pixels,
            trust_remote_code=trust_remote_code,
        )
        loaded.image_processor = resized.image
    return loaded
