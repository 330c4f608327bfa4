"""Placeholders that are tokenized once give upstream's result, with any options."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TRANSFORMERS, noise, picture
from support.prompts import (
    MARKERS,
    assert_same_outcome,
    prompts,
    text_options,
    trained,
    with_tokenizer,
)
from transformers import AutoProcessor

from hf_fastpatch import disable, enable, swap_in
from hf_fastpatch.attach.switching import attach_in_place
from hf_fastpatch.common.probes import fork_lock
from hf_fastpatch.processors.text import calling
from hf_fastpatch.processors.text import encoding as runs

IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
CALL = {"text": [f"Hi {IMAGE} there"], "images": [picture(200, 300)], "return_tensors": "pt"}


@pytest.fixture
def expansions(monkeypatch):
    """Whether each call that had long runs was expanded by us."""
    done, expanded = [], calling.expanded

    def spy(*args):
        result = expanded(*args)
        if not fork_lock._is_owned():  # as it is for a probe
            done.append(result is not None)
        return result

    monkeypatch.setattr(calling, "expanded", spy)
    return done


@pytest.fixture(scope="module", params=["bytes", "bpe", "wordpiece", "unigram"])
def pair(request, checkpoints):
    processors = [AutoProcessor.from_pretrained(checkpoints["qwen3_vl"]) for _ in range(2)]
    for processor in processors if request.param != "bytes" else ():
        with_tokenizer(processor, trained(request.param))
    swap_in(processors[0])(**CALL)
    return processors


@given(st.lists(st.sampled_from(["<a>", "<b>", "<a>" * 5, "<b>" * 77, "<", "x", "é"]), max_size=12))
def test_shortening_loses_nothing(pieces):
    text, found = runs.shortened("".join(pieces), ["<a>", "<b>"])
    assert "<a>" * 4 not in text and "<b>" * 4 not in text
    for token, at, left_out in reversed(found):
        text = text[:at] + token * left_out + text[at:]
    assert text == "".join(pieces)


@settings(max_examples=3 * settings().max_examples)
@given(prompt=prompts(), options=text_options)
@pytest.mark.sweep(keep_one_in=3)
def test_any_prompts_and_options(pair, prompt, options, monkeypatch):
    # Without the check of a first call, which would mend a wrong result.
    monkeypatch.setattr(calling._Shortcut, "_conforms", lambda *_: True)
    assert_same_outcome(*pair, **prompt, **options)


@pytest.mark.parametrize("route", ["exec", "enable", "after enable", "swap_in", "pickled"])
def test_every_route_tokenizes_a_run_once(checkpoint, expansions, route):
    stock = AutoProcessor.from_pretrained(checkpoint)
    content = [{"type": "image", "image": picture(200, 300)}, {"type": "text", "text": "Hi"}]
    chat = [
        {"role": "user", "content": [*content, {"type": "video", "video": noise(4, 99, 99, 3)}]}
    ]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    expected = stock(**CALL), stock.apply_chat_template(copy.deepcopy(chat), **options)
    {"exec": attach_in_place, "enable": enable, "after enable": enable}.get(route, bool)()
    processor = AutoProcessor.from_pretrained(checkpoint)
    if route == "after enable":
        disable()
    elif route in ("swap_in", "pickled"):
        processor = swap_in(processor)
        processor = pickle.loads(pickle.dumps(processor)) if route == "pickled" else processor
    processor(**CALL)
    expansions.clear()
    actual = processor(**CALL), processor.apply_chat_template(chat, **options)
    assert expansions == [True, True]
    assert all(map(calling.identical, actual, expected))
    processor.tokenizer(["<|image_pad|>" * 9]).word_ids()
    assert expansions == [True, True]


@pytest.mark.parametrize("side", ["left", "right"])
def test_assistant_masks(pair, expansions, side):
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}" + IMAGE + "Why?{% else %}"
        "{% generation %}{{ m.content[0].text }}{% endgeneration %}{% endif %} end {% endfor %}"
    )
    answer = {"role": "assistant", "content": [{"type": "text", "text": "Because it is."}]}
    chats = [
        [{"role": "user", "content": [{"type": "image", "image": picture(side_, 300)}]}, answer] * n
        for side_, n in ((200, 1), (400, 2))
    ]
    padding = {"padding": True, "padding_side": side}
    options = {"processor_kwargs": padding} if TRANSFORMERS >= (5, 4) else padding
    options |= {"tokenize": True, "return_dict": True, "return_assistant_tokens_mask": True}
    pair[0](**CALL)
    expansions.clear()
    calls = (partial(p.apply_chat_template, chat_template=template) for p in pair)
    assert_same_outcome(*calls, conversation=chats, **options, return_tensors="pt")
    assert expansions == [True]


@pytest.fixture
def fresh(checkpoints):
    processors = [AutoProcessor.from_pretrained(checkpoints["qwen2_vl"]) for _ in range(2)]
    swap_in(processors[0])(**CALL), processors[0](**CALL)
    return processors


@pytest.mark.parametrize(
    "token",
    [
        tokenizers.AddedToken("<|image_pad|>", lstrip=True, rstrip=True, normalized=False),
        tokenizers.AddedToken("<|image_pad|>", single_word=True, normalized=False),
        tokenizers.AddedToken("<|image_pad|>" * 5, normalized=False),
        tokenizers.AddedToken("|><|image", normalized=False),
    ],
    ids=["strips", "single-word", "longer", "overlaps"],
)
def test_a_token_that_is_added_after_the_first_call(fresh, token):
    for processor in fresh:
        processor.tokenizer.add_tokens([token])
    call = {**CALL, "text": [f"a  <|image_pad|>  b {IMAGE}"], "images": CALL["images"] * 2}
    assert_same_outcome(*fresh, **call, return_offsets_mapping=True)
    assert_same_outcome(*fresh, **call)


def test_a_token_that_strips_its_neighbours_is_left_to_upstream(checkpoints, expansions):
    processor = swap_in(AutoProcessor.from_pretrained(checkpoints["qwen2_vl"]))
    processor.tokenizer.add_tokens([tokenizers.AddedToken("<|image_pad|>", lstrip=True)])
    processor(**CALL), processor(**CALL)
    assert not expansions


def test_a_wrong_expansion_is_caught_and_told(fresh, monkeypatch):
    def losing_copies(text, tokens):
        short, found = runs.shortened(text, tokens)
        return short, [run._replace(left_out=1) for run in found]

    monkeypatch.setattr(calling, "shortened", losing_copies)
    with pytest.warns(UserWarning, match="placeholders"):
        assert_same_outcome(*fresh, **CALL, padding=True)


def test_the_tokenizer_is_left_as_upstream_leaves_it(fresh, tmp_path):
    for index, processor in enumerate(fresh):
        for _ in range(2):
            processor(**CALL, padding=True, truncation=True, max_length=4096)
        processor.tokenizer.save_pretrained(tmp_path / str(index))
    assert len({(tmp_path / n / "tokenizer.json").read_bytes() for n in "01"}) == 1
    assert list(vars(fresh[0].tokenizer)) == list(vars(fresh[1].tokenizer))


def test_threads_share_one_processor(fresh):
    call = {**CALL, "padding": True, "truncation": True, "max_length": 4096}
    expected = fresh[1](**call)
    fresh[0](**call)
    with ThreadPoolExecutor(4) as executor:
        results = executor.map(lambda _: fresh[0](**call), range(40))
    assert all(calling.identical(result, expected) for result in results)


def test_a_changed_setting_or_a_wrong_type_still_counts(fresh):
    call = {**CALL, "text": [*CALL["text"], "Hi"], "padding": True}
    for change in (lambda p: None, lambda p: setattr(p.tokenizer, "padding_side", "left")):
        for processor in fresh:
            processor.tokenizer.init_kwargs["padding_side"] = "right"
            change(processor)
        for value in (True, True, 1, 1.0, "1"):
            assert_same_outcome(*fresh, **call, do_resize=value)
    for processor in fresh:
        processor.images_kwargs = {"do_normalize": False}
    assert_same_outcome(*fresh, **call, do_resize=True)


def test_a_model_whose_pictures_are_left_to_upstream(expansions):
    tokenizer = trained("bpe")
    tokenizer.image_token = MARKERS[0]
    images = transformers.CLIPImageProcessor()
    processor = transformers.LlavaProcessor(images, tokenizer, 14, image_token=MARKERS[0])
    call = {"text": [f"{MARKERS[0]} Why?"], "images": [picture()], "return_tensors": "pt"}
    expected = processor(**call)
    with attach_in_place():
        processor(**call)
        assert torch.equal(processor(**call)["input_ids"], expected["input_ids"])
    assert expansions and all(expansions)


@pytest.mark.parametrize("return_tensors", ["pt", "np"])
def test_ragged_texts_of_which_the_first_is_empty(fresh, return_tensors):
    call = {**CALL, "text": ["", IMAGE], "return_tensors": return_tensors}
    assert_same_outcome(*fresh, **call)


def test_the_first_check_tokenizes_a_small_probe(checkpoints, monkeypatch):
    processor, lengths = AutoProcessor.from_pretrained(checkpoints["qwen2_vl"]), []
    name = "_eventual_warn_about_too_long_sequence"
    monkeypatch.setattr(processor.tokenizer, name, lambda ids, *_: lengths.append(len(ids)))
    swap_in(processor)(text=["Hi"])
    assert processor(**CALL | {"images": [picture(700, 700)]})["input_ids"].shape[1] > 600
    assert 0 < max(lengths) < 40
