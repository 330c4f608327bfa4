"""The public classes. `classes.py` adds our wrappers to them, so import them from the package."""

from typing import TYPE_CHECKING

from .compat import class_of
from .families import QWEN2_VIDEO, QWEN3_VIDEO, QWEN_IMAGES
from .saving import FastPatchMixin

if TYPE_CHECKING:
    from transformers import Qwen2VLImageProcessor as _Images
    from transformers import Qwen2VLImageProcessorPil as _PillowImages
    from transformers import Qwen2VLVideoProcessor as _Qwen2Videos
    from transformers import Qwen3VLVideoProcessor as _Qwen3Videos
else:  # transformers 5.4 renamed the image classes
    _Images, _PillowImages = class_of(QWEN_IMAGES), class_of(QWEN_IMAGES, "pillow")
    _Qwen2Videos, _Qwen3Videos = class_of(QWEN2_VIDEO), class_of(QWEN3_VIDEO)


class FastPatchImageProcessor(FastPatchMixin, _Images):
    """Qwen-VL's image processor, which resizes, normalises and cuts patches in one pass.

    Its output is that of upstream's torchvision-based class, bit for bit.

    Args:
        output_dtype: Write the values in this type, such as `torch.bfloat16`.
        input_divisor: Count a uint8 picture as `picture.float() / input_divisor`.
        cpu_exact: On a GPU, give upstream's CPU bits.
        **kwargs: Upstream's settings, such as `size` and `patch_size`.

    A call takes the same arguments, and `out`, a tensor to write into.

    Returns:
        A processor whose calls return a `BatchFeature`, as upstream's do.

    Example:
        >>> from hf_fastpatch import FastPatchImageProcessor
        >>> from PIL import Image
        >>> processor = FastPatchImageProcessor(output_dtype="bfloat16")
        >>> processor(Image.new("RGB", (112, 56)))["pixel_values"].shape
        torch.Size([32, 1176])
    """


class FastPatchImageProcessorPil(FastPatchMixin, _PillowImages):
    """Qwen-VL's image processor with Pillow's arithmetic, which `use_fast=False` loads.

    Args:
        output_dtype: Write the values in this type, such as `torch.float16`.
        **kwargs: Upstream's settings, such as `size` and `patch_size`.

    Returns:
        A processor whose calls return a `BatchFeature`, as upstream's do.

    Example:
        >>> from hf_fastpatch import FastPatchImageProcessorPil
        >>> from PIL import Image
        >>> FastPatchImageProcessorPil()(Image.new("RGB", (112, 56)))["pixel_values"].shape
        (32, 1176)
    """


class FastPatchQwen2VLVideoProcessor(FastPatchMixin, _Qwen2Videos):
    """The video processor of Qwen2-VL and Qwen2.5-VL. It decodes a file one frame at a time.

    Args:
        output_dtype: Write the values in this type, such as `torch.bfloat16`.
        input_divisor: Count a uint8 frame as `frame.float() / input_divisor`.
        cpu_exact: On a GPU, give upstream's CPU bits.
        **kwargs: Upstream's settings, such as `size` and `do_sample_frames`.

    Returns:
        A processor whose calls return a `BatchFeature`, as upstream's do.

    Example:
        >>> from hf_fastpatch import FastPatchQwen2VLVideoProcessor
        >>> import torch
        >>> frames = torch.zeros((4, 3, 336, 448), dtype=torch.uint8)
        >>> FastPatchQwen2VLVideoProcessor()(frames)["video_grid_thw"].tolist()
        [[2, 24, 32]]
    """


class FastPatchQwen3VLVideoProcessor(FastPatchMixin, _Qwen3Videos):
    """The video processor of Qwen3-VL and later. It decodes a file one frame at a time.

    Args:
        output_dtype: Write the values in this type, such as `torch.bfloat16`.
        input_divisor: Count a uint8 frame as `frame.float() / input_divisor`.
        cpu_exact: On a GPU, give upstream's CPU bits.
        **kwargs: Upstream's settings, such as `size` and `fps`.

    Returns:
        A processor whose calls return a `BatchFeature`, as upstream's do.

    Example:
        >>> from hf_fastpatch import FastPatchQwen3VLVideoProcessor
        >>> import torch
        >>> frames = torch.zeros((4, 3, 320, 448), dtype=torch.uint8)
        >>> processor = FastPatchQwen3VLVideoProcessor(do_sample_frames=False)
        >>> processor(frames)["video_grid_thw"].tolist()
        [[2, 20, 28]]
    """
