"""Where upstream misreads a picture we differ on purpose: the one warning, and the switch."""

from collections.abc import Sequence

from .once import has_said, say_once
from .switches import is_off, is_set

_TOPIC = "deliberate difference"


def is_strict() -> bool:
    return is_set("HF_FASTPATCH_STRICT") or is_off()


def has_told_of_difference() -> bool:
    return has_said(_TOPIC)


def tell_of_difference(name: str, traits: Sequence[str], upstream: str) -> None:
    say_once(
        f"{name} has {' and '.join(traits)}, which {upstream} misreads, so the result differs "
        "from theirs on purpose. Set HF_FASTPATCH_STRICT=1 to get theirs. This is said only once.",
        topic=_TOPIC,
    )
