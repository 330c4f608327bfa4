"""`count_tokens`: runs the real call, but skips computing the pixel values."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from ..attach.loading import swapped_copy
from ..processors import compat
from ..processors.dispatch import plan_only
from .keywords import with_call_keywords

if TYPE_CHECKING:
    from transformers import ProcessorMixin


def ids_of(
    processor: "ProcessorMixin", conversation: Any, kwargs: dict[str, Any], decodes: bool = False
) -> list[int]:
    """One conversation's `input_ids`. Its files are decoded only if `decodes` is set."""
    # Token types are slow to make, but in transformers 4 some processors refuse this keyword.
    no_types = {"return_mm_token_type_ids": False} if compat.VERSION >= (5, 0) else {}
    kwargs = with_call_keywords(kwargs, **no_types) | {"tokenize": True, "return_dict": True}
    kwargs.pop("return_tensors", None)
    run = partial(processor.apply_chat_template, conversation, **kwargs)
    result = run() if decodes else plan_only(run)[0]
    (ids,) = result["input_ids"]
    return ids if isinstance(ids, list) else ids.tolist()


def require_full_processor(processor: object) -> None:
    if not hasattr(processor, "apply_chat_template") or not hasattr(processor, "tokenizer"):
        raise TypeError(
            f"{type(processor).__name__} is not a full processor; load one with AutoProcessor"
        )


def _with_index(error: Exception, index: int) -> Exception:
    message = f"conversation {index}: {error}"
    try:
        return type(error)(message)
    except TypeError:  # it takes other arguments
        return ValueError(message)


def count_tokens(
    processor: "ProcessorMixin", conversations: Iterable[Any], **kwargs: Any
) -> list[int]:
    """Count the tokens of conversations, reading only the headers of their image and video files.

    For a model with a fused processor, no pixels are decoded, whether or not hf_fastpatch is on.
    Any other model's processor decodes and processes them as usual.

    Args:
        processor: A full processor that has a chat template.
        conversations: Each is a list of messages, as `apply_chat_template` takes it.
        **kwargs: Passed to `apply_chat_template`, such as `add_generation_prompt`.

    Returns:
        The length of each conversation's `input_ids`, in order.

    Example:
        >>> from transformers import AutoProcessor
        >>> from hf_fastpatch import count_tokens
        >>> processor = AutoProcessor.from_pretrained("Qwen/Qwen3-VL-2B-Instruct")
        >>> conversation = [{"role": "user", "content": [{"type": "image", "image": "photo.jpg"}]}]
        >>> (length,) = count_tokens(processor, [conversation])
        >>> inputs = processor.apply_chat_template(conversation, tokenize=True, return_dict=True)
        >>> length == len(inputs["input_ids"][0])
        True
    """
    require_full_processor(processor)
    processor, lengths = swapped_copy(processor), []
    for index, conversation in enumerate(conversations):
        if isinstance(conversation, (Mapping, str)):
            raise TypeError(
                f"conversation {index} is a {type(conversation).__name__}, and not a list of "
                "messages; to count one conversation, pass [conversation]"
            )
        try:
            lengths.append(len(ids_of(processor, conversation, kwargs)))
        except Exception as error:
            raise _with_index(error, index) from error
    return lengths
