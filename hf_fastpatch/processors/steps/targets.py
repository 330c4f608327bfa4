"""Where our steps are set. Nothing here needs torch.

torchvision's resize has no row: `scope.py` reaches it, for the length of a call.
"""
# ruff: noqa: E501

_BACKENDS = "transformers.image_processing_backends"
_OLD = "transformers.image_processing_utils_fast"
_PICTURE = "Turns a picture into a tensor or an array with one copy"
_VALUES = "Rescales and normalises in one pass"
_KEYWORDS = "Checks the same keywords only once"

# The module, the name in it, our step, what that does, and whether some versions lack the name.
# fmt: off
TARGETS: tuple[tuple[str, str, str, str, bool], ...] = (
    (_BACKENDS, "TorchvisionBackend.process_image", "processors.steps.pictures:process_image", _PICTURE, True),
    (_BACKENDS, "PilBackend.process_image", "processors.steps.pictures:process_image", _PICTURE, True),
    (_OLD, "BaseImageProcessorFast._process_image", "processors.steps.pictures:process_image", _PICTURE, True),
    ("transformers.video_utils", "convert_pil_frames_to_video", "processors.steps.pictures:stack_frames", _PICTURE, True),
    (_BACKENDS, "PilBackend.resize", "processors.steps.resizing:resize_array", "Resizes with our kernel", True),
    (_BACKENDS, "TorchvisionBackend.rescale_and_normalize", "processors.steps.normalising:rescale_and_normalize", _VALUES, True),
    (_OLD, "BaseImageProcessorFast.rescale_and_normalize", "processors.steps.normalising:rescale_and_normalize", _VALUES, True),
    (_BACKENDS, "PilBackend.rescale", "processors.steps.normalising:rescale", _VALUES, True),
    (_BACKENDS, "PilBackend.normalize", "processors.steps.normalising:normalize", _VALUES, True),
    ("transformers.image_processing_utils", "validate_typed_dict", "processors.steps.validating:validate", _KEYWORDS, True),
    ("transformers.video_processing_utils", "validate_typed_dict", "processors.steps.validating:validate", _KEYWORDS, True),
)
# fmt: on
