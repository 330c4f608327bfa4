"""Where upstream misreads a picture we differ on purpose: the one warning, and the switch."""

import os
from collections.abc import Sequence

from .once import has_said, say_once

_TOPIC = "deliberate difference"


def is_strict() -> bool:
    return os.environ.get("HF_FASTPATCH_STRICT", "").lower() in ("1", "true", "yes", "on")


def has_told_of_difference() -> bool:
    return has_said(_TOPIC)


def tell_of_difference(name: str, traits: Sequence[str], upstream: str) -> None:
    say_once(
        f"{name} has {' and '.join(traits)}, which {upstream} misreads, so the result differs "
        "from theirs on purpose. Set HF_FASTPATCH_STRICT=1 to get theirs. This is said only once.",
        topic=_TOPIC,
    )
