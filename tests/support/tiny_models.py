"""Checkpoints with the published processor settings and file layout, and a few random weights."""

import json

import tokenizers
import torch
import transformers

from hf_fastpatch.hub.presets import PRESETS

NAMES = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL", "qwen3_vl": "Qwen3VL"}
KINDS = list(NAMES)
MARKERS = [
    "endoftext",
    "im_start",
    "im_end",
    "vision_start",
    "vision_end",
    "image_pad",
    "video_pad",
]
TEMPLATE = """
{%- for turn in messages -%}
  <|im_start|>{{ turn.role }}:
  {%- for part in ([{"type": "text", "text": turn.content}] if turn.content is string else turn.content) -%}
    {%- if part.type == "text" %}{{ part.text }}
    {%- else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif -%}
  {%- endfor -%}
  <|im_end|>
{%- endfor -%}
{%- if add_generation_prompt %}<|im_start|>assistant:{% endif -%}
"""  # noqa: E501


def write_tokenizer(folder):
    byte_level = tokenizers.ByteLevelBPETokenizer()
    tokens = [f"<|{marker}|>" for marker in MARKERS]
    byte_level.train_from_iterator([], vocab_size=256, special_tokens=tokens, show_progress=False)
    byte_level.save_model(str(folder))
    byte_level.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE.strip())
    config = {"tokenizer_class": "Qwen2Tokenizer", "pad_token": tokens[0], "eos_token": tokens[2]}
    config["additional_special_tokens"] = tokens[1:]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return {m: byte_level.token_to_id(f"<|{m}|>") for m in MARKERS}, byte_level.get_vocab_size()


def model_config(kind, ids, vocabulary):
    language = dict(
        vocab_size=vocabulary,
        hidden_size=48,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        rope_scaling={"rope_type": "default", "mrope_section": [4, 4, 4]},
        bos_token_id=ids["endoftext"],
        eos_token_id=ids["im_end"],
    )
    vision = {
        "qwen2_vl": dict(embed_dim=16, hidden_size=48),
        "qwen2_5_vl": dict(hidden_size=16, fullatt_block_indexes=[0]),
        "qwen3_vl": dict(hidden_size=16, num_position_embeddings=9, deepstack_visual_indexes=[0]),
    }[kind]
    if kind != "qwen2_vl":
        vision.update(intermediate_size=16, out_hidden_size=48)
    return dict(
        {"text_config": dict(language, head_dim=24)} if kind == "qwen3_vl" else language,
        model_type=kind,
        architectures=[f"{NAMES[kind]}ForConditionalGeneration"],
        vision_config=dict(vision, depth=1, num_heads=2),
        image_token_id=ids["image_pad"],
        video_token_id=ids["video_pad"],
        vision_start_token_id=ids["vision_start"],
        vision_end_token_id=ids["vision_end"],
    )


def build(folder, kind, weights=True):
    config = json.dumps(model_config(kind, *write_tokenizer(folder)))
    (folder / "config.json").write_text(config)
    if weights:
        torch.manual_seed(1)
        auto_model = transformers.AutoModelForImageTextToText
        model = auto_model.from_config(transformers.AutoConfig.from_pretrained(folder))
        model.save_pretrained(folder)
        (folder / "config.json").write_text(config)

    owner = {"processor_class": f"{NAMES[kind]}Processor"}
    image = PRESETS["qwen2-vl"].image
    if kind == "qwen3_vl":
        image, video = PRESETS["qwen3-vl"]
        image = {**image, "image_processor_type": "Qwen2VLImageProcessorFast"}
        (folder / "video_preprocessor_config.json").write_text(json.dumps(video | owner))
    (folder / "preprocessor_config.json").write_text(json.dumps(image | owner))
    return str(folder)
