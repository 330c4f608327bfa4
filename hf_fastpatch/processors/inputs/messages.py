"""Turns chat messages from the OpenAI API, Arrow or pandas into the form that upstream reads."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...report.messages import say_once

# OpenAI's types of content, and the keys under which each may hold its file.
_OPENAI_TYPES = {"image_url": "image", "input_image": "image", "video_url": "video"}
_FILE_KEYS = ("image_url", "video_url")

# qwen-vl-utils reads these from an element of a message. transformers does not.
_INSTEAD = {
    **dict.fromkeys(("video_start", "video_end"), "cut the video first"),
    **dict.fromkeys(("min_pixels", "max_pixels"), "give the call a `size`"),
    "total_pixels": "give the call a `size`",
    **dict.fromkeys(("resized_height", "resized_width"), "resize it first"),
    **dict.fromkeys(("nframes", "min_frames", "max_frames"), "give the call `num_frames`"),
    "fps": "give the call `fps`",
    **dict.fromkeys(("sample_fps", "raw_fps"), "give the call `video_metadata`"),
}
QWEN_VL_UTILS_KEYS = frozenset(_INSTEAD)


def listed(value: Any) -> Any:
    """A list in place of a `datasets` column, or of the array of objects that pandas gives."""
    if type(value).__module__.startswith("datasets.") and isinstance(value, Sequence):
        return value[:]
    is_array_of_objects = getattr(getattr(value, "dtype", None), "kind", None) == "O"
    return value.tolist() if is_array_of_objects and value.ndim == 1 else value


def tidy_content(content: Any) -> Any:
    """One element of a message's content."""
    if not isinstance(content, Mapping):
        return content
    # Arrow gives every element the keys of all the others, with None in them.
    tidy = {key: listed(value) for key, value in content.items() if value is not None}
    if tidy.get("type") == "input_text":
        tidy["type"] = "text"
    kind = _OPENAI_TYPES.get(tidy.get("type", ""), tidy.get("type"))
    if kind in ("image", "video") and not tidy.keys() & {kind, "url", "path", "base64"}:
        for key in tidy.keys() & _FILE_KEYS:
            file = tidy.pop(key)
            tidy |= {"type": kind, "url": file.get("url") if isinstance(file, Mapping) else file}
    return tidy


def tidy_conversations(value: Any) -> Any:
    """A conversation, or a batch of them. Whatever needs no change is the object that was given."""
    if isinstance(value := listed(value), (list, tuple)):
        items = [tidy_conversations(item) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    content = listed(value.get("content")) if isinstance(value, Mapping) else None
    if not isinstance(content, (list, tuple)):
        return value
    tidy = [tidy_content(element) for element in content]
    unchanged = content is value["content"] and all(
        new is old or (new.keys() == old.keys() and all(new[key] is old[key] for key in new))
        for new, old in zip(tidy, content, strict=True)
    )
    return value if unchanged else {**value, "content": tidy}


def tell_of_ignored_keys(value: Any) -> None:
    """Of tidy conversations whose pictures transformers is to load."""
    if isinstance(value, (list, tuple)):
        for item in value:
            tell_of_ignored_keys(item)
    elif isinstance(value, Mapping):
        tell_of_ignored_keys(value.get("content"))
        for key in sorted(value.keys() & _INSTEAD):
            say_once(
                f"a message's {key} is ignored, as transformers ignores it; {_INSTEAD[key]}, or "
                "load the message with process_vision_info."
            )
