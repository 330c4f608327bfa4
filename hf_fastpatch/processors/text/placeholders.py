"""Which of a tokenizer's tokens are matched in the same way however long their run is."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from ...common.wrapping import is_replaced

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast as Tokenizer
    from transformers import ProcessorMixin

_NAMES = ("image_token", "video_token", "audio_token")
_ENCODING = ("__call__", "_call_one", "_encode_plus", "_batch_encode_plus", "_convert_encoding")


@dataclass(slots=True, eq=False)
class Placeholders:
    named: tuple[object, ...]  # by the processor
    next_id: int  # that a token would get if it were added now
    ids: dict[str, int]
    types: dict[object, dict[int, int]] = field(default_factory=dict)  # of each multimodal id


_known: "WeakKeyDictionary[Tokenizer, Placeholders]" = WeakKeyDictionary()


def _find(tokenizer: "Tokenizer", named: tuple[object, ...]) -> Placeholders:
    backend = tokenizer.backend_tokenizer
    added = backend.get_added_tokens_decoder()
    # Some models repeat another token than the one that marks a picture's place.
    wanted = {str(token) for token in (*named, *(getattr(tokenizer, n, None) for n in _NAMES))}
    ids = {
        token.content: number
        for number, token in added.items()
        if token.content in wanted
        and not (token.lstrip or token.rstrip or token.single_word or token.normalized)
        # A longer token could match inside a long run, and not inside a short one.
        and sum(token.content in other.content for other in added.values()) == 1
    }
    return Placeholders(named, max(*added, backend.get_vocab_size(False) - 1, -1) + 1, ids)


def placeholders_of(processor: "ProcessorMixin") -> Placeholders | None:
    """None unless the tokenizer is one of the `tokenizers` library's, with nothing replaced."""
    tokenizer = vars(processor).get("tokenizer")
    if tokenizer is None or not hasattr(type(tokenizer), "backend_tokenizer"):
        return None
    cls, own = type(tokenizer), vars(tokenizer)
    if any(name in own or is_replaced(getattr(cls, name, None)) for name in _ENCODING):
        return None
    named = tuple([str(getattr(processor, name, None)) for name in _NAMES])
    known = _known.get(tokenizer)
    if not known or known.named != named or tokenizer.backend_tokenizer.id_to_token(known.next_id):
        known = _known[tokenizer] = _find(tokenizer, named)
    return known if known.ids else None
