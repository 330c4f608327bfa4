"""Batches from Unsloth's vision collator. Arguments: route, Qwen3-VL checkpoint, samples."""

import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from unsloth_zoo.vision_utils import UnslothVisionDataCollator

_GEMMA_TEMPLATE = """
{%- for turn in messages -%}
  <|im_start|>{{ turn.role }}:
  {%- for part in turn.content %}{{ part.text if part.type == "text" else "<|image|>" }}{% endfor -%}
  <|im_end|>
{%- endfor -%}
"""  # noqa: E501


def write_gemma4(folder: Path, tokenizer_file: Path) -> Path:
    marks = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    marks |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tokenizer_file), pad_token="<|endoftext|>", extra_special_tokens=marks
    )
    transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(),
        tokenizer,
        transformers.Gemma4VideoProcessor(),
        _GEMMA_TEMPLATE.strip(),
    ).save_pretrained(folder)
    transformers.Gemma4Config(vision_config={}).save_pretrained(folder)
    return folder


def collate(checkpoint: Path, photos: list[str]) -> None:
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    processor = transformers.AutoProcessor.from_pretrained(checkpoint)
    # Of a model, it reads only the config and the weights' type.
    model = SimpleNamespace(config=config, get_input_embeddings=lambda: torch.nn.Embedding(1, 1))
    collator = UnslothVisionDataCollator(model, processor)
    for photo in photos:
        question = [{"type": "image", "image": photo}, {"type": "text", "text": "What is this?"}]
        messages = [
            {"role": "user", "content": question},
            {"role": "assistant", "content": [{"type": "text", "text": "A photo."}]},
        ]
        if "pixel_values" not in (batch := collator([{"messages": messages}])):
            sys.exit(f"the batch has no pixels: {list(batch)}")


if __name__ == "__main__":
    route, qwen, *photos = sys.argv[1:]
    gemma = write_gemma4(Path("gemma4"), Path(qwen, "tokenizer.json"))
    for checkpoint in (gemma, Path(qwen)):
        collate(checkpoint, photos)
