"""The supported processors, one row each. Sizes and all other outputs come from upstream itself."""

from typing import NamedTuple


class Family(NamedTuple):
    """A layout's fields name the settings that hold its numbers. None stands for 1."""

    model: str  # the package within transformers.models
    name: str  # without the "Fast" or "Pil" by which versions tell the two back ends apart
    title: str
    patch: tuple[str, ...] = ("patch_size",)  # multiplied together
    merge: str | None = "merge_size"  # with None, patches are in plain reading order
    temporal: str | None = "temporal_patch_size"
    channels_last: bool = False
    token_side: str | None = "merge_size"  # patches along each side of a token
    token_depth: str | None = None  # temporal patches in a token
    probe_scale: int = 1  # enlarges the conformance probes where the smallest budget is large

    @property
    def is_video(self) -> bool:
        return self.name.endswith("VideoProcessor")


QWEN_IMAGES = Family("qwen2_vl", "Qwen2VLImageProcessor", "Qwen-VL, every version")
QWEN2_VIDEO = Family("qwen2_vl", "Qwen2VLVideoProcessor", "Qwen2-VL and Qwen2.5-VL")
QWEN3_VIDEO = Family("qwen3_vl", "Qwen3VLVideoProcessor", "Qwen3-VL and later")
FAMILIES = (QWEN_IMAGES, QWEN2_VIDEO, QWEN3_VIDEO)
_BY_NAME = {family.name: family for family in FAMILIES}


def family_named(class_name: str) -> Family | None:
    return _BY_NAME.get(class_name.removesuffix("Fast").removesuffix("Pil"))


def family_of(cls: type) -> Family | None:
    """The row of one of transformers' own classes; not of a subclass, or of a namesake."""
    family = family_named(cls.__name__)
    if family and cls.__module__.startswith(f"transformers.models.{family.model}."):
        return family
    return None
