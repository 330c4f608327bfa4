"""One sample's length. It is the same code on this machine and on Ray."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..attach.switching import enable
from ..cli.terminal import describe
from ..processors.class_state import state_of
from ..processors.inputs.images import loader_for
from ..sources.images.files import open_image
from .counting import ids_of
from .layouts import Layout
from .result_file import Length
from .shards import Sample


def as_text(value: object) -> str:
    """Arrow takes only UTF-8, which a file's name need not be."""
    return str(value).encode(errors="backslashreplace").decode()


def failed(sample: Sample, error: str = "it crashed the process that read it") -> Length:
    return Length(as_text(sample.file), sample.row, None, None, as_text(error))


@dataclass
class Measure:
    processor: Any
    layout: Layout
    kwargs: dict[str, Any]
    decodes: bool

    @cached_property
    def _vision_ids(self) -> set[int]:
        owners = self.processor.tokenizer, self.processor  # Gemma 3's own marks a picture's start
        found = (
            next(
                (i for o in owners if (i := getattr(o, f"{kind}_token_id", None)) is not None), None
            )
            for kind in ("image", "video")
        )
        return {number for number in found if number is not None}

    def _open_images(self, messages: list[dict[str, Any]]) -> None:
        """A class that is not fused takes no bytes."""
        cls: type = type(self.processor.image_processor)
        for part in (part for message in messages for part in message["content"]):
            if isinstance(part.get("image"), bytes) and not state_of(cls):
                part["image"] = open_image(part["image"], loader_for(cls))

    def _length(self, sample: Sample) -> Length:
        try:
            messages, kwargs = self.layout.conversation(sample)
            self._open_images(messages)
            ids = ids_of(self.processor, messages, self.kwargs | kwargs, self.decodes)
        except Exception as error:  # one sample must not cost the rest
            return failed(sample, describe(error))
        vision_tokens = sum(map(ids.count, self._vision_ids))
        return Length(as_text(sample.file), sample.row, len(ids), vision_tokens, None)

    def __call__(self, samples: list[Sample]) -> list[Length]:
        enable()  # only workers come here
        return list(map(self._length, samples))
