"""Random prompts and tokenizer options, and small tokenizers of each kind."""

import copy
from functools import cache

import tokenizers
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from hf_fastpatch.common.equality import identical
from support import noise, picture

MARKERS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_WORDS = ["Describe", " this.", " ", "  ", "\n", "é🙂", "照片", "<|", "_pad|>", "1.5 seconds"]


def trained(kind):
    return copy.deepcopy(_trained(kind))


@cache  # training gives other ids each time
def _trained(kind):
    """Each has a normaliser, a way of splitting and a template of its own."""
    model = {
        "bpe": lambda: tokenizers.ByteLevelBPETokenizer(add_prefix_space=True, trim_offsets=True),
        "wordpiece": tokenizers.BertWordPieceTokenizer,
        "unigram": tokenizers.SentencePieceBPETokenizer,
    }[kind]()
    special = ["[UNK]", "<unk>", "[PAD]", "[CLS]", "[SEP]"]
    model.train_from_iterator(_WORDS * 9, 300, special_tokens=special, show_progress=False)
    if kind != "bpe":
        ends = [(name, model.token_to_id(name)) for name in ("[SEP]", "[CLS]")]
        model.post_processor = tokenizers.processors.BertProcessing(*ends)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=model._tokenizer, pad_token="[PAD]")
    tokenizer.add_special_tokens({"additional_special_tokens": MARKERS})
    return tokenizer


@st.composite
def prompts(draw):
    image, video, start, end = MARKERS
    pieces = st.sampled_from([*_WORDS, image, image, start + image + end, start + video + end])
    texts = draw(
        st.lists(st.lists(pieces, min_size=1, max_size=6).map("".join), min_size=1, max_size=3)
    )
    sides, whole = st.integers(64, 400), "".join(texts)
    images = [picture(draw(sides), 300) for _ in range(whole.count(image))]
    videos = [noise(4, draw(sides) // 2 + 32, 96, 3) for _ in range(whole.count(video))]
    return {"text": texts, "images": images or None, "videos": videos or None}


text_options = st.fixed_dictionaries(
    {},
    optional={
        "padding": st.sampled_from([True, True, False, "longest", "max_length"]),
        "padding_side": st.sampled_from(["left", "right"]),
        "pad_to_multiple_of": st.sampled_from([8, 5]),
        "truncation": st.booleans(),
        "return_tensors": st.sampled_from(["pt", "pt", "np"]),
        **{
            name: st.booleans()
            for name in (
                *("add_special_tokens", "return_token_type_ids", "return_attention_mask"),
                *("return_special_tokens_mask", "return_offsets_mapping", "return_length"),
                "return_mm_token_type_ids",
            )
        },
    },
).flatmap(
    lambda options: (
        st.sampled_from([40, 120, 400, 1600]).map(lambda n: {**options, "max_length": n})
        if options.get("truncation") or options.get("padding") == "max_length"
        else st.just(options)
    )
)


def _comparable(value):
    """NumPy keeps rows of different lengths as objects."""
    return list(value) if str(getattr(value, "dtype", None)) == "object" else value


def assert_same_outcome(ours, theirs, **call):
    outcomes = []
    for processor in (ours, theirs):
        try:
            result = processor(**copy.deepcopy(call))
            outcomes.append({key: _comparable(value) for key, value in result.items()})
        except Exception as error:
            outcomes.append(repr(error))
    assert identical(*outcomes), outcomes


def with_tokenizer(processor, tokenizer):
    processor.tokenizer = tokenizer
    processor.image_token_id, processor.video_token_id = tokenizer.convert_tokens_to_ids(
        MARKERS[:2]
    )
    return processor
