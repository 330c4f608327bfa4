"""A processor's settings as its config file holds them."""

import json
from typing import Any

from .call import SubProcessor


def settings_of(processor: SubProcessor) -> dict[str, Any]:
    return json.loads(processor.to_json_string())


def pixel_budget(settings: dict[str, Any]) -> tuple[Any, Any]:
    """The fewest and the most pixels of a resized image, as the config has them, or None."""
    size = settings.get("size") or {}
    return (
        settings.get("min_pixels") or size.get("shortest_edge"),
        settings.get("max_pixels") or size.get("longest_edge"),
    )


def budget_settings(fewest: int, most: int) -> dict[str, Any]:
    """A pixel budget in both of its spellings, since versions of transformers read either."""
    size = {"shortest_edge": fewest, "longest_edge": most}
    return {"min_pixels": fewest, "max_pixels": most, "size": size}
