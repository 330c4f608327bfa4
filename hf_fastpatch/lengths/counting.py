"""`count_tokens`: the real call, rehearsed without its pixel values."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from ..attach.loading import swapped_copy
from ..processors import compat
from ..processors.dispatch import plan_only

if TYPE_CHECKING:
    from transformers import ProcessorMixin


def ids_of(
    processor: "ProcessorMixin", conversation: Any, kwargs: dict[str, Any], decodes: bool = False
) -> list[int]:
    """One conversation's `input_ids`."""
    # Upstream writes into the nested ones.
    kwargs = {name: dict(v) if isinstance(v, dict) else v for name, v in kwargs.items()}
    kwargs.pop("return_tensors", None)
    compat.keywords_of_the_call(kwargs)["return_mm_token_type_ids"] = False  # a fifth of the time
    kwargs |= {"tokenize": True, "return_dict": True}
    run = partial(processor.apply_chat_template, conversation, **kwargs)
    result = run() if decodes else plan_only(run)[0]
    (ids,) = result["input_ids"]
    return ids if isinstance(ids, list) else ids.tolist()


def _named(error: Exception, index: int) -> Exception:
    message = f"conversation {index}: {error}"
    try:
        return type(error)(message)
    except TypeError:  # it takes other arguments
        return ValueError(message)


def count_tokens(
    processor: "ProcessorMixin", conversations: Iterable[Any], **kwargs: Any
) -> list[int]:
    """The length of each conversation's `input_ids`, from the headers of its files.

    For a fused model no pixels are decoded, whether or not hf_fastpatch is on. Any other model
    processes them.

    Args:
        processor: A full processor that has a chat template.
        conversations: Each is a list of messages, as `apply_chat_template` takes it.
        **kwargs: Those of `apply_chat_template`, such as `add_generation_prompt`.
    """
    if not hasattr(processor, "apply_chat_template") or not hasattr(processor, "tokenizer"):
        raise TypeError(
            f"{type(processor).__name__} is not a full processor; load one with AutoProcessor"
        )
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
            raise _named(error, index) from error
    return lengths
