"""Run published models, which this downloads, with and without `hf-fastpatch exec`.

python scripts/check_models.py [HUB_ID ...]

Exits 1 unless the outputs are the same bytes and our code ran. DETR needs timm, and SmolVLM's
processor needs num2words.
"""

import hashlib
import json
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import transformers
from PIL import Image
from sample_files import photo, screenshot

AS_A_USER = "--as-a-user"


def see(auto_class: str, name: str, images: list[Image.Image]) -> Mapping[str, Any]:
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    model = getattr(transformers, auto_class).from_pretrained(name)
    return dict(model(**processor(images, return_tensors="pt")))


def describe(name: str, images: list[Image.Image]) -> Mapping[str, Any]:
    processor = transformers.AutoProcessor.from_pretrained(name)
    model: Any = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    content = [{"type": "image", "image": images[0]}, {"type": "text", "text": "Describe it."}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    answer = model.generate(
        **inputs,
        max_new_tokens=8,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return {"tokens": answer.sequences, "logits": torch.stack(answer.logits)}


MODELS: dict[str, Callable[[str, list[Image.Image]], Mapping[str, Any]]] = {
    "google/vit-base-patch16-224": partial(see, "AutoModelForImageClassification"),
    "facebook/dinov2-small": partial(see, "AutoModel"),
    "facebook/detr-resnet-50": partial(see, "AutoModelForObjectDetection"),
    "HuggingFaceTB/SmolVLM-256M-Instruct": describe,
}


def as_a_user(name: str) -> None:
    """A program that knows nothing of us until its work is done."""
    with torch.inference_mode():
        outputs = MODELS[name](name, [screenshot(), photo(480, 640)])
    digests = {
        key: [list(value.shape), hashlib.sha256(value.numpy().tobytes()).hexdigest()]
        for key, value in outputs.items()
        if isinstance(value, torch.Tensor)
    }
    import hf_fastpatch

    print(json.dumps([digests, {record.route: record.engine for record in hf_fastpatch.stats()}]))


def run(name: str, *launcher: str) -> Any:
    command = [*launcher, sys.executable, __file__, AS_A_USER, name]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{name} did not run:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def check(name: str) -> bool:
    expected, unasked = run(name)
    actual, engines = run(name, sys.executable, "-m", "hf_fastpatch", "exec", "--")
    is_same = bool(expected) and actual == expected
    ran = ", ".join(f"{route} on {engine}" for route, engine in engines.items()) or "nothing ran"
    print(f"{name}: {'the same' if is_same else 'DIFFERENT'} {', '.join(expected)}; {ran}")
    if unasked:
        print("  hf_fastpatch was on in the plain run too, so this proves nothing")
    pictures = (engine for route, engine in engines.items() if "ImageProcessor" in route)
    return is_same and not unasked and any(engine != "upstream" for engine in pictures)


if __name__ == "__main__":
    if sys.argv[1:2] == [AS_A_USER]:
        as_a_user(sys.argv[2])
    elif unknown := set(sys.argv[1:]) - set(MODELS):
        sys.exit(f"{', '.join(unknown)}: choose among {', '.join(MODELS)}")
    else:
        results = [check(name) for name in sys.argv[1:] or MODELS]
        sys.exit(not all(results))
