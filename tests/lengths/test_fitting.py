"""`fit_tokens`."""

import copy
import io

import pytest
import transformers
from PIL import Image, ImageFile
from support import TRANSFORMERS, noise, picture, write_mp4
from support.tiny_models import KINDS
from transformers import AutoProcessor, AutoTokenizer, PixtralProcessor

from hf_fastpatch import count_tokens, enable, explain, fit_tokens
from hf_fastpatch.engines.native.engine import NativeEngine
from hf_fastpatch.lengths import fitting
from hf_fastpatch.processors.compat import class_of, keywords_of_the_call
from hf_fastpatch.processors.families import FAMILIES
from hf_fastpatch.sources.images.files import FileImage
from hf_fastpatch.sources.video.streams import Stream

from .test_counting import TEMPLATE, chat, full_processor, real_lengths

GRIDS = {"images_kwargs": "image_grid_thw", "videos_kwargs": "video_grid_thw"}


@pytest.fixture
def stock(checkpoints):
    return AutoProcessor.from_pretrained(checkpoints["qwen3_vl"])


def of_the_call(**kwargs):
    return {"processor_kwargs": kwargs} if TRANSFORMERS >= (5, 4) else kwargs


def processed(processor, conversation, kwargs):
    return processor.apply_chat_template(conversation, tokenize=True, return_dict=True, **kwargs)


def length(processor, conversation, kwargs):
    return len(processed(processor, conversation, kwargs)["input_ids"][0])


def one_step_larger(processor, kwargs, group):
    call = keywords_of_the_call(kwargs := copy.deepcopy(kwargs))
    step = (processor.image_processor.patch_size * 2) ** 2
    call[group]["size"]["longest_edge"] += step
    if "max_pixels" in call[group]:
        call[group]["max_pixels"] += step
    return kwargs


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("media", ["image", "images", "video", "image and video"])
def test_it_fits_and_the_next_larger_size_does_not(checkpoints, kind, media):
    processor = AutoProcessor.from_pretrained(checkpoints[kind])
    sources = [("image", picture(600, 800))] * ("image" in media)
    sources += [("image", picture(90, 700)), ("image", picture(300, 200))] * ("images" in media)
    sources += [("video", noise(6, 330, 450, 3))] * ("video" in media)
    conversation, given = chat(*sources), of_the_call(do_sample_frames=False)
    (whole,) = real_lengths(processor, [conversation], **given)
    for most in (whole - 1, whole * 2 // 3, whole // 4):
        kwargs = fit_tokens(processor, conversation, most, **given)
        fitted = length(processor, conversation, kwargs)
        assert most * 0.8 < fitted <= most
        assert length(processor, conversation, kwargs) == fitted  # they can be used again
        groups = [g for g in GRIDS if "size" in keywords_of_the_call(kwargs).get(g, ())]
        assert groups
        for group in groups:
            assert length(processor, conversation, one_step_larger(processor, kwargs, group)) > most


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
def test_the_search_takes_few_counts(checkpoints, monkeypatch, kind):
    processor, given = (
        AutoProcessor.from_pretrained(checkpoints[kind]),
        of_the_call(do_sample_frames=False),
    )
    photo, video = ("image", picture(480, 640)), ("video", noise(6, 330, 450, 3))
    counts, ids_of = [], fitting.ids_of
    monkeypatch.setattr(fitting, "ids_of", lambda *a, **k: counts.append(1) or ids_of(*a, **k))
    for media, most in (([photo], 3), ([photo, ("image", picture(700, 300))], 3), ([video], 4)):
        for max_tokens in (170, 211, 290):
            counts.clear()
            fit_tokens(processor, chat(*media), max_tokens, **given)
            assert 1 < len(counts) <= most


@pytest.mark.parametrize("factor", [0, 0.1, 10])
def test_wrong_estimates_do_not_change_the_result(stock, monkeypatch, factor):
    conversation, estimate = chat(("image", picture(600, 800))), fitting._estimated_tokens
    expected = fit_tokens(stock, conversation, 300)
    monkeypatch.setattr(fitting, "_estimated_tokens", lambda *given: factor * estimate(*given))
    assert fit_tokens(stock, conversation, 300) == expected


def test_images_and_videos_shrink_alike(stock):
    conversation = chat(("image", picture(900, 1200)), ("video", noise(4, 480, 640, 3)))
    given = of_the_call(do_sample_frames=False)
    kwargs = fit_tokens(stock, conversation, 850, **given)
    before, after = (processed(stock, conversation, k) for k in (given, kwargs))
    for key in GRIDS.values():
        assert 0.4 < after[key].prod() / before[key].prod() < 0.6


def test_a_conversation_that_fits_gets_its_own_keywords(stock):
    conversation, given = chat(("image", picture(300, 400))), {"add_generation_prompt": True}
    whole = length(stock, conversation, given)
    assert fit_tokens(stock, conversation, whole, **given) == given
    assert fit_tokens(stock, conversation, whole - 1, **given) != given
    assert fit_tokens(stock, chat(), 100) == {}


@pytest.mark.parametrize("nests", [False, True])
def test_the_callers_keywords_keep_their_effect(stock, tmp_path, nests):
    movie = write_mp4(tmp_path / "a.mp4", height=256, width=320)
    conversation = chat(("video", movie), ("image", picture(600, 800)))
    given = {"fps": 4, "size": {"shortest_edge": 4096, "longest_edge": 400_000}}
    given |= {"padding": "max_length", "max_length": 400, "truncation": True}
    given = of_the_call(**given) if nests else given
    result = processed(stock, conversation, kwargs := fit_tokens(stock, conversation, 400, **given))
    assert keywords_of_the_call(kwargs)["max_length"] == 400
    assert result["video_grid_thw"][0][0] == 6  # three seconds, in pairs of frames
    assert len(result["input_ids"][0]) == 400 and 360 < sum(result["attention_mask"][0]) <= 400


def test_nothing_is_changed(stock):
    conversation = chat(("image", picture(600, 800)))
    given = of_the_call(images_kwargs={"size": {"shortest_edge": 4096, "longest_edge": 400_000}})
    before = copy.deepcopy((conversation, given, stock.image_processor.to_dict()))
    attributes, kwargs = dict(vars(stock)), fit_tokens(stock, conversation, 100, **given)
    assert length(stock, conversation, kwargs) <= 100
    assert (conversation, given, stock.image_processor.to_dict()) == before
    assert vars(stock) == attributes and not explain(stock)[0].ours
    with enable():
        assert fit_tokens(stock, conversation, 100, **given) == kwargs


def test_nothing_is_decoded(stock, tmp_path, monkeypatch):
    picture(600, 800).save(photo := str(tmp_path / "a.jpg"))
    conversation = chat(("image", photo), ("video", write_mp4(tmp_path / "a.mp4", 24, 256, 320)))
    expected = fit_tokens(stock, conversation, 300)  # the first checks decode their probes
    assert length(stock, conversation, expected) <= 300
    decoders = (ImageFile.ImageFile, "load"), (FileImage, "decode"), (Stream, "_pictures")
    for owner, name in (*decoders, (NativeEngine, "write")):
        monkeypatch.setattr(owner, name, lambda *_: pytest.fail("it was decoded"))
    assert fit_tokens(stock, conversation, 300) == expected


def test_what_cannot_fit_is_refused_with_both_numbers(stock):
    conversation = chat(("image", picture(600, 600)), text="word " * 40)
    tiny = of_the_call(size={"shortest_edge": 1, "longest_edge": 1})
    least = length(stock, conversation, tiny)
    assert length(stock, conversation, fit_tokens(stock, conversation, least)) == least
    with pytest.raises(ValueError, match=f"has {least} tokens .* max_tokens is {least - 1}"):
        fit_tokens(stock, conversation, least - 1)
    with pytest.raises(ValueError, match="max_tokens is 5"):
        fit_tokens(stock, chat(), 5)
    with pytest.raises(TypeError, match="one conversation"):
        fit_tokens(stock, [chat()], 5)
    with pytest.raises(TypeError, match="AutoProcessor"):
        fit_tokens(stock.image_processor, chat(), 5)


def test_an_opened_image_can_still_be_read(stock):
    picture(600, 800).save(file := io.BytesIO(), "JPEG")
    conversation = chat(("image", Image.open(file)))
    assert 160 < length(stock, conversation, fit_tokens(stock, conversation, 200)) <= 200


def processor_for(family, folder):
    """The family's own full processor or, where the tiny tokenizer lacks its marks, a stand-in."""
    kind = "video" if family.is_video else "image"
    if family.model not in IN_A_STAND_IN[kind]:
        processor, _ = full_processor(family.model, folder)
    else:
        processor = AutoProcessor.from_pretrained(folder)
        setattr(processor, f"{kind}_processor", class_of(family)())
    if family.model == "pixtral":
        marks = dict.fromkeys(("image_token", "image_break_token", "image_end_token"), IMAGE)
        processor = PixtralProcessor(class_of(family)(), processor.tokenizer, **marks)
    mark = str(getattr(processor, f"{kind}_token"))
    processor.chat_template = TEMPLATE.replace("mark", repr(mark))
    return processor


IMAGE = "<|image_pad|>"
STAND_INS = {"cohere_compass", "ernie4_5_vl_moe", "glm_image", "glmga", "hunyuan_vl", "pixtral"}
STAND_INS |= {"minimax_m3_vl", "ovis2_5", "qwen3_vl"}
IN_A_STAND_IN = {"image": STAND_INS, "video": {*STAND_INS, "cosmos3_edge"}}
WITHOUT_A_CHAT = {"embedding_gemma2", "neomme", "siglip2"}
PLANAR_WITH_A_BUDGET = {"deepseek_ocr2", "idefics3", "lfm2_vl", "pixtral"}
WITH_A_BUDGET = [
    family
    for family in FAMILIES
    if family.model in PLANAR_WITH_A_BUDGET or not (family.planar or family.model in WITHOUT_A_CHAT)
]


@pytest.mark.skipif(TRANSFORMERS < (5, 27), reason="older versions lack many of the families")
@pytest.mark.parametrize("family", WITH_A_BUDGET, ids=lambda family: family.name)
def test_every_family_with_a_budget(checkpoints, family):
    processor = processor_for(family, checkpoints["qwen2_vl"])
    conversation, given = chat(("image", picture(700, 900))), {}
    if family.is_video:
        conversation = chat(("video", noise(4, 300, 400, 3)))
        metadata = [{"total_num_frames": 4, "fps": 2, "frames_indices": [0, 1, 2, 3]}]
        larger = {"max_soft_tokens": 280} if "gemma" in family.model else {}  # 70 is its least
        given = of_the_call(do_sample_frames=False, video_metadata=metadata, **larger)
    most = count_tokens(processor, [conversation], **given)[0] * 2 // 3
    fitted = length(processor, conversation, fit_tokens(processor, conversation, most, **given))
    is_coarse = family.tiled or "gemma" in family.model
    assert most * (0.5 if is_coarse else 0.85) < fitted <= most
    with pytest.raises(ValueError, match="max_tokens is 3"):
        fit_tokens(processor, conversation, 3, **given)


def tiling_processor(model, folder):
    """The model's own full processor, with small tiles, around the tiny tokenizer."""
    marks = {"start_image_token": "<|vision_start|>", "end_image_token": "<|vision_end|>"}
    marks |= {"context_image_token": IMAGE, "video_token": "<|video_pad|>"}
    tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens=marks)
    tokenizer.add_tokens(["<image>", "<|image|>", "<|patch|>"], special_tokens=True)
    name = {"InternVL": "GotOcr2"}.get(model, model)
    suffix = "Fast" if TRANSFORMERS < (5, 4) and model != "SmolVLM" else ""
    cls = getattr(transformers, f"{name}ImageProcessor{suffix}")
    if model == "SmolVLM":
        parts = {
            "image_processor": cls(size={"longest_edge": 224}, max_image_size={"longest_edge": 56})
        }
    else:
        parts = {"image_processor": cls(size={"height": 56, "width": 56})}
    if model != "Llama4":
        parts["video_processor"] = getattr(transformers, f"{model}VideoProcessor")()
    processor = getattr(transformers, f"{model}Processor")(tokenizer=tokenizer, **parts)
    processor.chat_template = TEMPLATE.replace("mark", repr(str(processor.image_token)))
    return processor


@pytest.mark.parametrize("model", ["InternVL", "Llama4", "SmolVLM"])
def test_a_tiling_model_gets_the_most_tiles_that_fit(checkpoints, monkeypatch, model):
    # SmolVLM's processor insists on this package, which it needs only for videos.
    monkeypatch.setattr("transformers.models.smolvlm.processing_smolvlm.num2words", str)
    processor = tiling_processor(model, checkpoints["qwen2_vl"])
    conversation = chat(("image", picture(300, 400)))
    budgets = [{"max_patches": count} for count in range(1, 17)]
    if model == "SmolVLM":
        budgets = [{"size": {"longest_edge": edge}} for edge in range(14, 225, 14)]
    whole = length(processor, conversation, {})
    possible = {length(processor, conversation, of_the_call(images_kwargs=b)) for b in budgets}
    shorter = sorted(each for each in possible if each < whole)
    assert len(shorter) > 1
    for wanted, longer in zip(shorter, [*shorter[1:], whole], strict=True):
        kwargs = fit_tokens(processor, conversation, longer - 1)
        assert wanted <= length(processor, conversation, kwargs) < longer
    with pytest.raises(ValueError, match=f"has {shorter[0]} tokens"):
        fit_tokens(processor, conversation, shorter[0] - 1)
