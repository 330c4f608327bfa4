"""A later transformers cannot break a program through us."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import linux_only, picture, write_mp4

from hf_fastpatch.attach.patches import PATCHES

# Besides those that we patch, every name of transformers that we use, public or not.
USED = [
    *("_preprocess_image_like_inputs", "_preprocess", "_decode_and_sample_videos"),
    *("rescale_and_normalize", "VIDEO_DECODERS", "SizeDict", "httpx", "requests", "tvF"),
    *("ImageProcessingMixin", "IMAGE_PROCESSOR_MAPPING_NAMES", "IMAGE_PROCESSOR_MAPPING"),
    *("model_type_to_module_name", "_extra_content", "process_image", "_process_image"),
    *("load_image", "load_image_as_tensor", "load_video", "make_batched_metadata", "VideoMetadata"),
    *("infer_channel_dimension_format", "fetch_videos", "sample_frames", "convert_to_rgb"),
    *("BaseVideoProcessor", "BaseImageProcessor", "TorchvisionBackend", "BaseImageProcessorFast"),
]
PUBLIC = {"from_pretrained", "preprocess", "to_dict", "AutoImageProcessor", "apply_chat_template"}
PUBLIC |= {"__call__", "__init__", "resize", "rescale", "normalize"}
PATCHED = {
    target.rpartition(".")[2]
    for patch in PATCHES
    if patch.module.startswith("transformers.")
    for target in patch.targets
}
NAMES = sorted({*USED, *PATCHED} - PUBLIC)
FEW = ["rescale_and_normalize", "load_image", "fetch_videos"]
OTHERS = [name for name in NAMES if name not in FEW]


@linux_only
@pytest.mark.parametrize(
    "names", [FEW, pytest.param(OTHERS, marks=pytest.mark.slow)], ids=["few", "others"]
)
def test_each_name_that_we_use_may_be_renamed(checkpoints, tmp_path, served, names):
    picture().save(tmp_path / "a.png")
    media = served(tmp_path / "a.png"), write_mp4(tmp_path / "a.mp4", frames=4)
    script = Path(__file__).with_name("renaming.py")
    command = [sys.executable, script, checkpoints["qwen3_vl"], *media, *names]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(done.stdout.splitlines()) > len(names) // 2
