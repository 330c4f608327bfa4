"""Compare the text side with upstream's on published tokenizers, which this downloads.

python scripts/check_tokenizers.py [HUB_ID ...]
"""

import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

import transformers
from hypothesis import HealthCheck, given, settings

import hf_fastpatch
from hf_fastpatch.processors.text import calling

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
prompts, tiny_models = (import_module(f"support.{name}") for name in ("prompts", "tiny_models"))

TOKENIZERS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "google-t5/t5-small",
    "google-bert/bert-base-uncased",
    "FacebookAI/xlm-roberta-base",
]


def check(name: str, checkpoint: str) -> int:
    """The number of calls that took our way."""
    pair, taken = [], []
    for _ in range(2):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        tokenizer.add_tokens(prompts.MARKERS, special_tokens=True)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        processor = transformers.AutoProcessor.from_pretrained(checkpoint)
        pair.append(prompts.with_tokenizer(processor, tokenizer))
    hf_fastpatch.swap_in(pair[0])
    # The check of a first call would mend a wrong result, so here it only counts.
    calling._Shortcut._conforms = lambda *_: not taken.append(1)  # type: ignore[func-returns-value, method-assign]

    @settings(
        max_examples=150, derandomize=True, deadline=None, suppress_health_check=[*HealthCheck]
    )
    @given(prompt=prompts.prompts(), options=prompts.text_options)
    def compare(prompt: dict[str, Any], options: dict[str, Any]) -> None:
        prompts.assert_same_outcome(*pair, **prompt, **options)

    compare()
    return len(taken)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = tiny_models.build(Path(folder), "qwen3_vl")
        for name in sys.argv[1:] or TOKENIZERS:
            print(f"{name}: identical; {check(name, checkpoint)} results were made in our way")
