"""The fused processors, one row each. Sizes and all other outputs come from upstream itself."""

from functools import cache
from importlib import import_module
from typing import Any, Literal, NamedTuple

LOCAL_VALUES_KEY = "pixel_values_local"  # DeepSeek-OCR returns its tiles apart from the thumbnails


class Family(NamedTuple):
    """A layout's fields name the settings that hold its numbers. None stands for 1."""

    model: str  # the package within transformers.models
    name: str  # without the "Fast" or "Pil" by which versions tell the two back ends apart
    title: str
    patch: tuple[str, ...] = ("patch_size",)  # multiplied together
    merge: str | None = "merge_size"  # with None, patches are in plain reading order
    temporal: str | None = "temporal_patch_size"
    channels_last: bool = False
    token_side: str | None = "merge_size"  # patches along each side of a token
    token_depth: str | None = None  # temporal patches in a token
    probe_scale: int = 1  # enlarges the conformance probes where the smallest budget is large
    planar: bool = False  # it returns whole pictures or tiles, and so has no grid of patches
    tiled: bool = False  # it makes several pictures of an image, or a mask of every pixel
    # What its `preprocess` passes on by position: each sample's count of images, or box labels.
    positional: Literal["counts", "annotations"] | None = None
    has_pillow_twin: bool = True  # the Pillow-based class of the same name fits this row too
    since: tuple[int, int] = (0, 0)  # the first version of transformers whose class is known to fit

    @property
    def is_video(self) -> bool:
        return self.name.endswith("VideoProcessor")

    @property
    def values_key(self) -> str:
        return "pixel_values_videos" if self.is_video else "pixel_values"


def _video_of(image: Family) -> Family:
    return image._replace(name=image.name.replace("ImageProcessor", "VideoProcessor"))


def _with_video(image: Family) -> tuple[Family, Family]:
    return image, _video_of(image)


_KIMI = Family("kimi_k25", "Kimi_K25ImageProcessor", "Kimi K2.5", merge=None, temporal=None)
_PIXEL_BY_PIXEL = Family("", "", "", merge=None, temporal=None, channels_last=True, token_side=None)
_GEMMA = _PIXEL_BY_PIXEL._replace(token_side="pooling_kernel_size", probe_scale=2)
_GEMMA_UNIFIED = _PIXEL_BY_PIXEL._replace(
    patch=("patch_size", "pooling_kernel_size"), probe_scale=2
)


def _like(layout: Family, model: str, name: str, title: str) -> Family:
    return layout._replace(model=model, name=name, title=title)


def _planar(model: str, name: str, title: str) -> Family:
    return Family(model, name, title, (), None, None, token_side=None, planar=True)


def _tiled(model: str, name: str, title: str, **fields: Any) -> Family:
    since = (0, 0) if fields.get("positional") == "annotations" else (5, 4)
    return _planar(model, f"{name}ImageProcessor", title)._replace(
        tiled=True, since=since, **fields
    )


QWEN_IMAGES = Family("qwen2_vl", "Qwen2VLImageProcessor", "Qwen-VL (every version)")
QWEN2_VIDEO = Family("qwen2_vl", "Qwen2VLVideoProcessor", "Qwen2-VL and Qwen2.5-VL")
QWEN3_VIDEO = Family("qwen3_vl", "Qwen3VLVideoProcessor", "Qwen3-VL and later")
FAMILIES = (
    QWEN_IMAGES,
    QWEN2_VIDEO,
    QWEN3_VIDEO,
    *_with_video(Family("cohere_compass", "CohereCompassImageProcessor", "Cohere Compass")),
    *_with_video(
        Family(
            "cosmos3_edge",
            "Cosmos3EdgeImageProcessor",
            "Cosmos3-Edge",
            temporal=None,
            channels_last=True,
        )
    ),
    _like(_GEMMA, "embedding_gemma2", "EmbeddingGemma2VideoProcessor", "EmbeddingGemma 2"),
    Family("ernie4_5_vl_moe", "Ernie4_5_VLMoeImageProcessor", "ERNIE 4.5 VL", temporal=None),
    *_with_video(_like(_GEMMA, "gemma4", "Gemma4ImageProcessor", "Gemma 4")),
    *_with_video(
        _like(_GEMMA_UNIFIED, "gemma4_unified", "Gemma4UnifiedImageProcessor", "Gemma 4 Unified")
    ),
    *_with_video(Family("glm4v", "Glm4vImageProcessor", "GLM-4.1V and GLM-4.5V")),
    *_with_video(Family("glm46v", "Glm46VImageProcessor", "GLM-4.6V and GLM-OCR")),
    *_with_video(Family("glm5_next", "Glm5NextImageProcessor", "GLM-5 Next")),
    Family("glm_image", "GlmImageImageProcessor", "GLM-Image"),
    *_with_video(Family("glmga", "GlmgaImageProcessor", "GLM-GA")),
    Family("hunyuan_vl", "HunYuanVLImageProcessor", "HunYuan-VL and HunyuanOCR", merge=None),
    *_with_video(Family("hy_v4_vl", "HYV4VLImageProcessor", "HY-V4-VL", merge=None)),
    _KIMI,
    _video_of(_KIMI)._replace(token_depth="temporal_patch_size"),
    *_with_video(Family("minimax_m3_vl", "MiniMaxM3VLImageProcessor", "MiniMax-M3")),
    _like(_PIXEL_BY_PIXEL, "neomme", "NeoMMEImageProcessor", "NeoMME"),
    *_with_video(Family("ovis2_5", "Ovis2_5ImageProcessor", "Ovis2.5")),
    Family("paddleocr_vl", "PaddleOCRVLImageProcessor", "PaddleOCR-VL", merge=None),
    _like(_PIXEL_BY_PIXEL, "siglip2", "Siglip2ImageProcessor", "SigLIP 2 NaFlex"),
    Family("video_llama_3", "VideoLlama3ImageProcessor", "VideoLLaMA 3"),
    # A class that keeps the base's `_preprocess` needs no row: `family_of` finds it.
    _planar("convnext", "ConvNextImageProcessor", "ConvNeXt, ResNet"),
    _planar("dinov3_vit", "DINOv3ViTImageProcessor", "DINOv3"),
    _planar("gemma3", "Gemma3ImageProcessor", "Gemma 3"),
    _planar("pixtral", "PixtralImageProcessor", "Pixtral, Mistral 3"),
    _planar("sam2", "Sam2ImageProcessor", "SAM 2"),
    _planar("sam2_video", "Sam2VideoVideoProcessor", "SAM 2"),
    _planar("sam3", "Sam3ImageProcessor", "SAM 3"),
    _planar("videomae", "VideoMAEImageProcessor", "VideoMAE"),
    _planar("beit", "BeitImageProcessor", "BEiT"),
    _planar("dpt", "DPTImageProcessor", "DPT"),
    _planar("llava", "LlavaImageProcessor", "LLaVA"),
    _planar("mobilenet_v2", "MobileNetV2ImageProcessor", "MobileNetV2"),
    _planar("poolformer", "PoolFormerImageProcessor", "PoolFormer")._replace(since=(5, 4)),
    _planar("segformer", "SegformerImageProcessor", "SegFormer"),
    _planar("textnet", "TextNetImageProcessor", "TextNet"),
    _tiled("deepseek_ocr2", "DeepseekOcr2", "DeepSeek-OCR 2", has_pillow_twin=False),
    _tiled("got_ocr2", "GotOcr2", "InternVL, GOT-OCR 2"),
    _tiled("idefics3", "Idefics3", "Idefics3"),
    _tiled("lfm2_vl", "Lfm2Vl", "LFM2-VL", patch=("encoder_patch_size",), channels_last=True),
    _tiled("llama4", "Llama4", "Llama 4"),
    _tiled("llava_next", "LlavaNext", "LLaVA-NeXT", has_pillow_twin=False),
    _tiled(
        "llava_onevision",
        "LlavaOnevision",
        "LLaVA-OneVision",
        positional="counts",
        has_pillow_twin=False,
    ),
    _tiled("mllama", "Mllama", "Llama 3.2 Vision", has_pillow_twin=False),
    _tiled("smolvlm", "SmolVLM", "SmolVLM"),
    _tiled("conditional_detr", "ConditionalDetr", "Conditional DETR", positional="annotations"),
    _tiled("deformable_detr", "DeformableDetr", "Deformable DETR", positional="annotations"),
    _tiled("detr", "Detr", "DETR", positional="annotations"),
    _tiled("grounding_dino", "GroundingDino", "Grounding DINO", positional="annotations"),
    _tiled("rt_detr", "RTDetr", "RT-DETR", positional="annotations"),
    _tiled("yolos", "Yolos", "YOLOS", positional="annotations"),
)
_BY_NAME = {family.name: family for family in FAMILIES}
_BASE_STEPS = ("_preprocess", "_preprocess_image_like_inputs", "_prepare_input_videos")


def _stem(class_name: str) -> str:
    return class_name.removesuffix("Fast").removesuffix("Pil")


def is_of_a_model(cls: type) -> bool:
    return cls.__module__.startswith("transformers.models.")


def _keeps_base_steps(cls: type) -> bool:
    # A class on neither back end inherits a `_preprocess` too, which only raises.
    has_steps = hasattr(cls, "rescale_and_normalize") or cls.__name__.endswith("Pil")
    own = {name for base in filter(is_of_a_model, cls.__mro__) for name in vars(base)}
    return has_steps and hasattr(cls, "_preprocess") and own.isdisjoint(_BASE_STEPS)


def family_of(cls: type) -> Family | None:
    """The row of one of transformers' own classes; not of a subclass, or of a namesake."""
    if not is_of_a_model(cls):
        return None
    model, name = cls.__module__.split(".")[2], _stem(cls.__name__)
    if family := _BY_NAME.get(name):
        return family if family.model == model else None
    if name.endswith(("ImageProcessor", "VideoProcessor")) and _keeps_base_steps(cls):
        return _planar(model, name, name[: -len("ImageProcessor")])
    return None


@cache
def _found(name: str) -> Family | None:
    transformers = import_module("transformers")
    for spelling in sorted({name, f"{name}Fast", f"{name}Pil"}.intersection(dir(transformers))):
        if family := family_of(getattr(transformers, spelling)):
            return family
    return None


def family_named(class_name: str) -> Family | None:
    if not (name := _stem(class_name)).endswith(("ImageProcessor", "VideoProcessor")):
        return None
    return _BY_NAME.get(name) or _found(name)
