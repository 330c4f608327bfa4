"""Everything that we patch in other libraries. The manual's table is made from this one."""

from ..integrations.qwen_vl_utils.threads import install_executor
from ..integrations.vllm.connector import register_connector
from ..processors.families import FAMILIES
from .children import propagate_to_children
from .patching import Patch
from .registration import register_our_names

PROCESSORS, PILLOW, VLLM = "processors", "pillow", "vllm"
_IMAGES = "transformers.image_processing_utils"
_OLD_IMAGES = "transformers.image_processing_utils_fast"
_BACKENDS = "transformers.image_processing_backends"
_VIDEOS = "transformers.video_processing_utils"
_FULL = "transformers.processing_utils"

_ENTRY = "Takes our options, and counts the call"
_FUSED = "Resizes, normalises and lays out the values in one pass"
_STEPS = "Runs a class that is not fused over our steps"
_PICTURE = "Turns a picture into a tensor or an array with one copy"
_VALUES = "Rescales and normalises in one pass"
_KEYWORDS = "Checks the same keywords only once"
_FILES = "Reads every form of image file"
_LOADING = "Takes our options; under `enable()`, builds our subclass"
_SAVING = "Leaves out our options, and the name of remote code that is not saved. A trusted export sets this too"


def _row(module: str, target: str, step: str, why: str, optional: bool = False) -> Patch:
    return Patch(PROCESSORS, module, (target,), step, why, optional)


def _of_each_family() -> list[Patch]:
    """A video class has its own last step, and so have some image classes."""
    rows = []
    for family in FAMILIES:
        package, model, name = f"transformers.models.{family.model}", family.model, family.name
        if family.is_video:
            module, step = f"{package}.video_processing_{model}", "processors.inputs.videos:fuse"
            rows.append(_row(module, f"{name}._preprocess", step, _FUSED))
            continue
        for ending, suffix in (("", ""), ("_fast", "Fast")):  # since transformers 5.4, and before
            module, step = (
                f"{package}.image_processing_{model}{ending}",
                "processors.inputs.images:fuse",
            )
            target = f"{name}{suffix}._preprocess_image_like_inputs"
            rows.append(_row(module, target, step, _FUSED, True))
    return rows


def _of_qwen_vl_utils(name: str, step: str, why: str) -> Patch:
    step = f"integrations.qwen_vl_utils.functions:{step}"
    return Patch(PROCESSORS, "qwen_vl_utils", (name, f"vision_process.{name}"), step, why)


# fmt: off
# A model's own `__call__` gets the same when it is first called, and so does that of a processor
# which was swapped in.
FULL_CALL = _row(_FULL, "ProcessorMixin.__call__", "processors.text.calling:call", "Tokenizes a run of placeholders once. `swap_in` sets this too")
PATCHES = (
    _row(_IMAGES, "BaseImageProcessor.preprocess", "processors.inputs.images:preprocess", _ENTRY),
    _row(_OLD_IMAGES, "BaseImageProcessorFast.preprocess", "processors.inputs.images:preprocess", _ENTRY, True),
    _row("transformers.models.qwen2_vl.image_processing_qwen2_vl", "Qwen2VLImageProcessor.preprocess", "processors.inputs.images:preprocess", _ENTRY),
    _row(_IMAGES, "BaseImageProcessor._preprocess_image_like_inputs", "processors.inputs.images:fuse", _FUSED, True),
    _row(_OLD_IMAGES, "BaseImageProcessorFast._preprocess_image_like_inputs", "processors.inputs.images:fuse", _FUSED, True),
    _row(_IMAGES, "BaseImageProcessor.fetch_images", "processors.inputs.images:fetch_images", _FILES),
    _row(_BACKENDS, "TorchvisionBackend.fetch_images", "processors.inputs.images:fetch_images", _FILES),
    _row(_IMAGES, "BaseImageProcessor.from_dict", "attach.swapping:from_dict", _LOADING),
    _row(_IMAGES, "BaseImageProcessor.to_dict", "processors.options:to_dict", _SAVING),

    _row(_VIDEOS, "BaseVideoProcessor.preprocess", "processors.inputs.videos:preprocess", _ENTRY),
    _row(_VIDEOS, "BaseVideoProcessor._decode_and_sample_videos", "processors.inputs.videos:sample", "Chooses frames, and decodes none yet"),
    _row(_VIDEOS, "BaseVideoProcessor._prepare_input_videos", "processors.inputs.videos:prepare", "Lets those frames pass, and turns other videos with one copy"),
    _row(_VIDEOS, "BaseVideoProcessor._preprocess", "processors.inputs.videos:fuse", _FUSED),
    _row(_VIDEOS, "BaseVideoProcessor.from_dict", "attach.swapping:from_dict", _LOADING),
    _row(_VIDEOS, "BaseVideoProcessor.to_dict", "processors.options:to_dict", _SAVING),
    *_of_each_family(),

    _row(_IMAGES, "BaseImageProcessor.__call__", "processors.dispatch:call_unfused", _STEPS),
    _row(_VIDEOS, "BaseVideoProcessor.__call__", "processors.dispatch:call_unfused", _STEPS),
    _row(_BACKENDS, "TorchvisionBackend.process_image", "processors.steps.conversion:process_image", _PICTURE, True),
    _row(_BACKENDS, "PilBackend.process_image", "processors.steps.conversion:process_image", _PICTURE, True),
    _row(_OLD_IMAGES, "BaseImageProcessorFast._process_image", "processors.steps.conversion:process_image", _PICTURE, True),
    _row("transformers.video_utils", "convert_pil_frames_to_video", "processors.steps.conversion:stack_frames", _PICTURE, True),
    _row(_BACKENDS, "PilBackend.resize", "processors.steps.resizing:resize_array", "Resizes with our kernel", True),
    _row(_BACKENDS, "TorchvisionBackend.rescale_and_normalize", "processors.steps.normalising:rescale_and_normalize", _VALUES, True),
    _row(_OLD_IMAGES, "BaseImageProcessorFast.rescale_and_normalize", "processors.steps.normalising:rescale_and_normalize", _VALUES, True),
    _row(_BACKENDS, "PilBackend.rescale", "processors.steps.normalising:rescale", _VALUES, True),
    _row(_BACKENDS, "PilBackend.normalize", "processors.steps.normalising:normalize", _VALUES, True),
    _row(_IMAGES, "validate_typed_dict", "processors.steps.validating:validate", _KEYWORDS, True),
    _row(_VIDEOS, "validate_typed_dict", "processors.steps.validating:validate", _KEYWORDS, True),
    # processors/steps/scope.py sets this.
    Patch("a call that is not fused, while it lasts", "torchvision.transforms.v2.functional", ("resize",), None, "Resizes with our kernel, on the calling thread alone"),

    _row(_FULL, "ProcessorMixin.__init__", "attach.swapping:full_init", "Gives a processor whose parts are our subclasses its steps. A trusted export sets this too"),
    FULL_CALL,
    _row(_FULL, "ProcessorMixin._merge_kwargs", "attach.swapping:merge_kwargs", "Passes our options on to the parts, and checks the same keywords only once"),
    _row(_FULL, "ProcessorMixin.prepare_inputs_layout", "processors.full:prepare_inputs_layout", "Leaves files undecoded for the parts", True),
    _row(_FULL, "ProcessorMixin.apply_chat_template", "processors.full:apply_chat_template", "Takes messages from OpenAI's API, Arrow and pandas"),
    Patch(PROCESSORS, "transformers.models.auto.image_processing_auto", ("AutoImageProcessor",), register_our_names, "Loads a config that names `FastPatchImageProcessor`"),

    Patch(PROCESSORS, "qwen_vl_utils.vision_process", ("ThreadPoolExecutor",), install_executor, "Fetches a video's frames in the caller's context", True),
    _of_qwen_vl_utils("fetch_image", "fetch_image", "Reads and resizes with our code"),
    _of_qwen_vl_utils("fetch_video", "fetch_video", "Streams frames into our kernel"),
    _of_qwen_vl_utils("process_vision_info", "vision_info", "Fetches images in parallel"),
    Patch(PILLOW, "PIL.Image", ("Image.resize",), "integrations.pillow:resize", "Resizes with our kernel"),
    Patch(PILLOW, "PIL.PngImagePlugin", ("PngImageFile.load_prepare",), "integrations.pillow:load_prepare", "Decodes a plain PNG with the faster decoder"),

    Patch(VLLM, "vllm.multimodal.media", ("MEDIA_CONNECTOR_REGISTRY",), register_connector, "Loads a picture without copies, and decodes a known one only if its pixels are wanted"),
    Patch(VLLM, "vllm.multimodal.parse", ("normalize_image",), "integrations.vllm.loading:normalize_image", "Does not copy a picture that we loaded"),
    Patch(VLLM, "vllm.multimodal.processing.context", ("InputProcessingContext.call_hf_processor",), "integrations.vllm.calling:call_processor", "Borrows one pooled tokenizer for the whole call, and keeps `output_dtype` from widening uint8"),

    # datasets starts its workers with the second.
    *(Patch(PROCESSORS, f"{package}.process", ("current_process()._config",), propagate_to_children, "Switches a spawned worker on") for package in ("multiprocessing", "multiprocess")),
    # engines/memory/shared.py sets this, when a DataLoader's worker first makes an output.
    Patch("a DataLoader's worker", "multiprocessing.reduction", ("ForkingPickler",), None, "A reducer for torch's storages sends our outputs without a copy"),
)
# fmt: on
