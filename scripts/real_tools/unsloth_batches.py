"""Batches from Unsloth's vision collator. Arguments: route, Qwen3-VL checkpoint, samples."""

import statistics
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from probe import digests, record
from unsloth_zoo.vision_utils import UnslothVisionDataCollator

import hf_fastpatch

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
    seconds = []
    for photo in photos:
        question = [{"type": "image", "image": photo}, {"type": "text", "text": "What is this?"}]
        messages = [
            {"role": "user", "content": question},
            {"role": "assistant", "content": [{"type": "text", "text": "A photo."}]},
        ]
        start = time.process_time()
        collated = collator([{"messages": messages}])
        seconds.append(time.process_time() - start)
        batch = dict(digests(collated))
        if "/pixel_values" not in batch:
            sys.exit(f"the batch has no pixels: {list(batch)}")
        record(f"{config.model_type} batches", batch)
    print(f"{config.model_type}: {statistics.median(seconds) * 1e3:.1f} ms of CPU time a photo")


if __name__ == "__main__":
    route, qwen, *photos = sys.argv[1:]
    gemma = write_gemma4(Path("gemma4"), Path(qwen, "tokenizer.json"))
    with hf_fastpatch.enable() if route == "enable" else nullcontext():
        for checkpoint in (gemma, Path(qwen)):
            before = sum(row.pictures for row in hf_fastpatch.stats() if row.engine == "native")
            collate(checkpoint, photos)
            after = sum(row.pictures for row in hf_fastpatch.stats() if row.engine == "native")
            if (after - before >= len(photos)) != (route != "plain"):
                sys.exit(f"{checkpoint.name} met other engines:\n{hf_fastpatch.stats()}")
