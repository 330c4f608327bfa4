"""What a visitor does with an export, in a Python that cannot import hf_fastpatch."""

import sys
import warnings

import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoProcessor


def engines():
    package = sys.modules.get("hf_fastpatch")
    return sorted({row.engine for row in package.stats()}) if package else ["upstream"]


class Collator:
    def __init__(self, processor):
        self.processor = processor

    def __call__(self, images):
        return self.processor(images, return_tensors="pt")["pixel_values"], engines()


if __name__ == "__main__":
    source, *steps = sys.argv[1:]
    assert "hf_fastpatch" not in sys.modules
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 130, 3), np.uint8))
    auto = AutoProcessor if "whole" in steps else AutoImageProcessor
    for earlier in (step.removeprefix("after=") for step in steps if step.startswith("after=")):
        auto.from_pretrained(earlier, trust_remote_code=True)(images=[image], return_tensors="pt")
        assert engines() == ["portable"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours, stock = (auto.from_pretrained(source, trust_remote_code=t) for t in (True, False))
        call = {"text": ["<|image_pad|>"]} if "whole" in steps else {}
        for _ in range(2):
            actual, expected = (
                p(images=[image], **call, return_tensors="pt") for p in (ours, stock)
            )
            assert all(torch.equal(actual[key], expected[key]) for key in expected)
    if "spawn" in steps:
        options = {"num_workers": 1, "multiprocessing_context": "spawn"}
        collate = Collator(getattr(ours, "image_processor", ours))
        ((values, ran),) = torch.utils.data.DataLoader([image], collate_fn=collate, **options)
        assert torch.equal(values, expected["pixel_values"]) and list(ran) == ["native"]
    if "save" in steps:
        ours.save_pretrained("saved")
    print(*engines(), *(w.message for w in caught if "hf_fastpatch:" in str(w.message)), sep="\n")
