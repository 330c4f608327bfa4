"""Everything that we patch in other libraries. The manual's table is made from this one."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING

from ..common.wrapping import Function
from ..integrations.qwen_vl_utils.threads import install_executor
from ..integrations.vllm.connector import register_connector
from .import_hooks import Undo
from .patching import (
    COMPARE,
    COMPARE_PILLOW,
    PILLOW,
    PROCESSORS,
    REMOTE_CODE,
    SWAPPED,
    VLLM,
    LazyModule,
    Patch,
    apply,
    switch_off,
    switches_on,
)
from .registration import register_our_names

# These modules import torch and transformers, which must wait until the program imports them.
if TYPE_CHECKING:
    from ..integrations import pillow
    from ..integrations.qwen_vl_utils import functions as qwen
    from ..integrations.vllm import calling as vllm_calling
    from ..integrations.vllm import loading as vllm_loading
    from ..processors import dispatch, full, options
    from ..processors.inputs import images
    from ..processors.steps import conversion, normalising, resizing
    from ..processors.text import calling as text
    from . import loading
else:
    pillow = LazyModule("integrations.pillow")
    qwen = LazyModule("integrations.qwen_vl_utils.functions")
    vllm_calling = LazyModule("integrations.vllm.calling")
    vllm_loading = LazyModule("integrations.vllm.loading")
    dispatch, full, options, images, text, conversion, normalising, resizing = (
        LazyModule(f"processors.{name}")
        for name in (
            *("dispatch", "full", "options", "inputs.images", "text.calling"),
            *("steps.conversion", "steps.normalising", "steps.resizing"),
        )
    )
    loading = LazyModule("attach.loading")

_IMAGES = "transformers.image_processing_utils"
_OLD_IMAGES = "transformers.image_processing_utils_fast"
_QWEN_IMAGES = "transformers.models.qwen2_vl.image_processing_qwen2_vl"
_BACKENDS = "transformers.image_processing_backends"
_VIDEOS = "transformers.video_processing_utils"
_FULL = "transformers.processing_utils"

_WORKER = "a DataLoader's worker"
_ENTRY = "Runs the fused pass if the call allows it, and upstream's code otherwise"
_STEPS = "Turns the fast steps on for a class that is not fused"
_CONVERT = "Turns an image or a video into a tensor or an array with one copy"
_VALUES = "Rescales and normalises in one pass"
_FILES = "Reads every form of image file"
_LOADING = "Takes our options; under `enable()`, builds our subclass"
_SAVING = "Leaves out our options, and the name of remote code that is not saved. A trusted export sets this too"


def switch_on(switches: Iterable[str]) -> ExitStack:
    """Apply the patches of these switches. Closing the result turns off those that were not on."""
    restore = ExitStack()
    for switch in switches:
        if switch not in switches_on:
            undo = switches_on[switch] = ExitStack()
            restore.callback(switch_off, switch)
            for patch in PATCHES:
                is_remote = patch.wrapper in (loading.init_full_processor, options.to_dict)
                if patch.switch == switch or (switch == REMOTE_CODE and is_remote):
                    undo.callback(apply(patch))
    return restore


class _InheritedSwitches:
    """When it is unpickled in a child process, it turns on the switches that the parent has."""

    def __init__(self, switches: Iterable[str] = ()) -> None:
        switch_on(switches)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (
            [name for name in switches_on if name not in (SWAPPED, REMOTE_CODE, COMPARE)],
        )


def _propagate_to_children(process: ModuleType) -> Undo:
    """A spawned process is given a copy of its parent's `_config`, and reads it before its target."""
    config = process.current_process()._config
    config["hf_fastpatch"] = _InheritedSwitches()
    return partial(config.pop, "hf_fastpatch", None)


def _row(module: str, target: str, wrapper: Function, why: str, optional: bool = False) -> Patch:
    return Patch(PROCESSORS, module, (target,), wrapper, why, optional)


def _of_qwen_vl_utils(name: str, wrapper: Function, why: str) -> Patch:
    return Patch(PROCESSORS, "qwen_vl_utils", (name, f"vision_process.{name}"), wrapper, why)


# fmt: off
PATCHES = (
    _row(_IMAGES, "BaseImageProcessor.preprocess", dispatch.preprocess_images, _ENTRY),
    _row(_OLD_IMAGES, "BaseImageProcessorFast.preprocess", dispatch.preprocess_images, _ENTRY, True),
    _row(_QWEN_IMAGES, "Qwen2VLImageProcessor.preprocess", dispatch.preprocess_images, _ENTRY),
    _row(_VIDEOS, "BaseVideoProcessor.preprocess", dispatch.preprocess_videos, _ENTRY),
    _row(_IMAGES, "BaseImageProcessor.fetch_images", images.fetch_images, _FILES),
    _row(_BACKENDS, "TorchvisionBackend.fetch_images", images.fetch_images, _FILES),
    _row(_IMAGES, "BaseImageProcessor.from_dict", loading.from_dict, _LOADING),
    _row(_VIDEOS, "BaseVideoProcessor.from_dict", loading.from_dict, _LOADING),
    _row(_IMAGES, "BaseImageProcessor.to_dict", options.to_dict, _SAVING),
    _row(_VIDEOS, "BaseVideoProcessor.to_dict", options.to_dict, _SAVING),

    _row(_IMAGES, "BaseImageProcessor.__call__", dispatch.call_processor, _STEPS),
    _row(_VIDEOS, "BaseVideoProcessor.__call__", dispatch.call_processor, _STEPS),
    _row(_BACKENDS, "TorchvisionBackend.process_image", conversion.process_image, _CONVERT, True),
    _row(_BACKENDS, "PilBackend.process_image", conversion.process_image, _CONVERT, True),
    _row(_OLD_IMAGES, "BaseImageProcessorFast._process_image", conversion.process_image, _CONVERT, True),
    _row("transformers.video_utils", "convert_pil_frames_to_video", conversion.stack_frames, _CONVERT, True),
    _row(_VIDEOS, "BaseVideoProcessor._prepare_input_videos", conversion.prepare_videos, _CONVERT, True),
    _row(_BACKENDS, "PilBackend.resize", resizing.resize_array, "Resizes with our kernel", True),
    _row(_BACKENDS, "TorchvisionBackend.rescale_and_normalize", normalising.rescale_and_normalize, _VALUES, True),
    _row(_OLD_IMAGES, "BaseImageProcessorFast.rescale_and_normalize", normalising.rescale_and_normalize, _VALUES, True),
    _row(_BACKENDS, "PilBackend.rescale", normalising.rescale, _VALUES, True),
    _row(_BACKENDS, "PilBackend.normalize", normalising.normalize, _VALUES, True),
    # processors/steps/scope.py sets this.
    Patch("a call that is not fused, while it lasts", "torchvision.transforms.v2.functional", ("resize",), None, "Resizes with our kernel, on the calling thread alone"),

    _row(_FULL, "ProcessorMixin.__init__", loading.init_full_processor, "Gives our wrappers to a full processor that holds our subclasses. A trusted export sets this too"),
    # A model's own `__call__` gets the same wrapper when it is first called: see loading.py.
    _row(_FULL, "ProcessorMixin.__call__", text.call_full_processor, "Tokenizes a run of placeholders once. `swap_in` and a trusted export set this too"),
    _row(_FULL, "ProcessorMixin._merge_kwargs", loading.merge_kwargs, "Passes our options on to the image and video processors"),
    _row(_FULL, "ProcessorMixin.prepare_inputs_layout", full.prepare_inputs_layout, "Leaves files undecoded for the image and video processors", True),
    _row(_FULL, "ProcessorMixin.apply_chat_template", full.apply_chat_template, "Takes messages from OpenAI's API, Arrow and pandas"),
    Patch(PROCESSORS, "transformers.models.auto.image_processing_auto", ("AutoImageProcessor",), None, "Loads a config that names `FastPatchImageProcessor`", install=register_our_names),

    Patch(PROCESSORS, "qwen_vl_utils.vision_process", ("ThreadPoolExecutor",), None, "Fetches a video's frames in the caller's scope", True, install_executor),
    _of_qwen_vl_utils("fetch_image", qwen.fetch_image, "Reads and resizes with our code"),
    _of_qwen_vl_utils("fetch_video", qwen.fetch_video, "Streams frames into our kernel"),
    _of_qwen_vl_utils("process_vision_info", qwen.vision_info, "Fetches images in parallel"),
    Patch(PILLOW, "PIL.Image", ("Image.resize",), pillow.resize, "Resizes with our kernel"),
    Patch(PILLOW, "PIL.PngImagePlugin", ("PngImageFile.load_prepare",), pillow.load_prepare, "Decodes a plain PNG with the faster decoder"),
    Patch(COMPARE_PILLOW, "PIL.ImageFile", ("ImageFile.load",), pillow.load, "Compares the loading of a PNG"),

    Patch(VLLM, "vllm.multimodal.media", ("MEDIA_CONNECTOR_REGISTRY",), None, "Loads an image without copies, and decodes a known one only if its pixels are wanted", install=register_connector),
    Patch(VLLM, "vllm.multimodal.parse", ("normalize_image",), vllm_loading.normalize_image, "Does not copy an image that we loaded"),
    Patch(VLLM, "vllm.multimodal.processing.context", ("InputProcessingContext.call_hf_processor",), vllm_calling.call_processor, "Takes one tokenizer from vLLM's pool for the whole call. Ignores `output_dtype` if vLLM wants uint8"),

    # datasets starts its workers with the second.
    *(Patch(PROCESSORS, f"{package}.process", ("current_process()._config",), None, "Enables us in a spawned worker too", install=_propagate_to_children) for package in ("multiprocessing", "multiprocess")),
    # engines/dataloader.py sets these, when a DataLoader's worker first calls a processor.
    Patch(_WORKER, "multiprocessing.reduction", ("ForkingPickler",), None, "A reducer for torch's storages sends large ones through reused shared memory"),
    *(Patch(_WORKER, "torch", (name,), None, "Joins our outputs straight into reused shared memory") for name in ("cat", "concat", "concatenate", "stack")),
    Patch(_WORKER, "torch", ("UntypedStorage._new_shared",), None, "Gives the default collator reused shared memory"),
    Patch(_WORKER, "glibc", ("mallopt",), None, "Keeps up to 1 GiB of freed heap memory for reuse"),
)
# fmt: on
