"""The published checkpoints' settings, for use offline."""

from typing import Any, NamedTuple


class Preset(NamedTuple):
    image: dict[str, Any]
    video: dict[str, Any]


def _budget(fewest: int, most: int) -> dict[str, Any]:
    return {"size": {"shortest_edge": fewest, "longest_edge": most}}


_SHARED = {"merge_size": 2, "temporal_patch_size": 2}
_IMAGE = {"image_processor_type": "Qwen2VLImageProcessor"}
_QWEN2 = {
    **_SHARED,
    "patch_size": 14,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "min_pixels": 3136,
    "max_pixels": 12845056,
}
_QWEN3 = {**_SHARED, "patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_QWEN2_BOTH = Preset(
    {**_QWEN2, **_IMAGE}, {**_QWEN2, "video_processor_type": "Qwen2VLVideoProcessor"}
)
_QWEN3_VIDEO = {
    **_QWEN3,
    **_budget(4096, 25165824),
    "video_processor_type": "Qwen3VLVideoProcessor",
}

PRESETS = {
    "qwen2-vl": _QWEN2_BOTH,
    "qwen2.5-vl": _QWEN2_BOTH,
    "qwen3-vl": Preset({**_QWEN3, **_IMAGE, **_budget(65536, 16777216)}, _QWEN3_VIDEO),
    "alpamayo": Preset(
        {**_QWEN3, **_IMAGE, **_budget(163840, 196608), "min_pixels": 163840, "max_pixels": 196608},
        _QWEN3_VIDEO,
    ),
}
