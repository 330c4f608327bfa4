"""One tiny model of each patch layout, loaded as a user would, and run through `generate`."""

import pytest
import torch
import transformers
from support import assert_same, noise, picture
from support.tiny_models import write_tokenizer
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from hf_fastpatch import enable, explain

LANGUAGE = {"vocab_size": 300, "hidden_size": 48, "intermediate_size": 48, "num_hidden_layers": 2}
LANGUAGE |= {"num_attention_heads": 2, "num_key_value_heads": 2}
VISION = {"hidden_size": 16, "intermediate_size": 16}
LAYERS = {"num_hidden_layers": 1, "num_attention_heads": 2}
THREE_AXES = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 4, 4]}
MODELS = {
    "Glm4v": {  # merged blocks
        "text_config": {**LANGUAGE, "rope_parameters": THREE_AXES},
        "vision_config": {**VISION, "depth": 1, "num_heads": 2, "out_hidden_size": 48},
    },
    "PaddleOCRVL": {  # plain reading order
        "text_config": {**LANGUAGE, "head_dim": 24, "rope_parameters": THREE_AXES},
        "vision_config": {**VISION, **LAYERS},
    },
    "Kimi_K25": {  # a canvas larger than the picture
        "text_config": {**LANGUAGE, "kv_lora_rank": 8, "q_lora_rank": 8},
        "vision_config": {**VISION, **LAYERS},
        "projection_hidden_size": 16,
    },
    "Gemma4": {  # channels last, and rows of zeros
        "text_config": {**LANGUAGE, "vocab_size_per_layer_input": 300},
        "vision_config": {**VISION, **LAYERS, "num_key_value_heads": 2, "head_dim": 8},
    },
}
TOKENS = {"image": "image_pad", "video": "video_pad", "boi": "vision_start", "eoi": "vision_end"}
TOKENS |= {"audio": "audio_pad", "boa": "vision_start", "eoa": "vision_end"}


def build(folder, name):
    ids, _ = write_tokenizer(folder)
    special = {f"{kind}_token": f"<|{marker}|>" for kind, marker in TOKENS.items()}
    parts = {"tokenizer": AutoTokenizer.from_pretrained(folder, extra_special_tokens=special)}
    parts["image_processor"] = getattr(transformers, f"{name}ImageProcessor")()
    if name != "PaddleOCRVL":
        parts["video_processor"] = getattr(transformers, f"{name}VideoProcessor")()
    if name == "Gemma4":
        parts["feature_extractor"] = transformers.Gemma4AudioFeatureExtractor()
    getattr(transformers, f"{name}Processor")(**parts).save_pretrained(folder)
    markers = {"image_token_id": ids["image_pad"], "video_token_id": ids["video_pad"]}
    torch.manual_seed(1)
    config = getattr(transformers, f"{name}Config")(**MODELS[name], **markers)
    return AutoModelForImageTextToText.from_config(config).eval()


@pytest.mark.parametrize("name", MODELS)
def test_the_same_inputs_logits_and_tokens(tmp_path, name):
    if not hasattr(transformers, "TorchvisionBackend") or not hasattr(
        transformers, f"{name}Config"
    ):
        pytest.skip("this version of transformers lacks the model, or builds it otherwise")
    model = build(tmp_path, name)
    picture(90, 130).save(path := tmp_path / "a.png")
    chat = [{"role": "user", "content": [{"type": "image", "image": str(path)}]}]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}

    def answer(processor):
        inputs = processor.apply_chat_template(chat, add_generation_prompt=True, **options)
        with torch.no_grad():
            logits = model(**inputs).logits
        return {**inputs, "logits": logits, "tokens": model.generate(**inputs, max_new_tokens=4)}

    stock = AutoProcessor.from_pretrained(tmp_path)
    with enable():
        processor = AutoProcessor.from_pretrained(tmp_path)
    assert_same(actual := answer(processor), answer(stock))
    (record,) = explain(processor, path)
    assert record.engine == "native"
    assert record.tokens == (actual["input_ids"] == processor.image_token_id).sum()

    if name != "PaddleOCRVL":
        call = {"text": [processor.video_token], "videos": [noise(6, 70, 90, 3)]}
        call |= {"do_sample_frames": False, "return_tensors": "pt"}
        metadata = {"total_num_frames": 6, "fps": 2, "frames_indices": list(range(6))}
        call["video_metadata"] = [metadata]
        assert_same(processor(**call), stock(**call))
        assert explain(processor)[1].engine == "native"
