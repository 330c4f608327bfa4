"""What the commands that process files share."""

import argparse
import json
import sys
from typing import Any, TextIO

import transformers
from tqdm import tqdm
from transformers import AutoProcessor

from .. import __version__
from ..attach.switching import enable
from ..engines.engine import forced
from ..hub.checkpoints import Checkpoint, reporting, source_kind
from .terminal import printable


def checkpoint_from(args: argparse.Namespace, default: str = "qwen3-vl") -> Checkpoint:
    forced()  # a mistake in the environment is one error, and not one for each file
    return Checkpoint(
        args.model or args.preset or default,
        args.revision,
        min_pixels=args.min_pixels,
        max_pixels=args.max_pixels,
        library="pillow" if getattr(args, "pillow", False) else "torch",
    )


def full_processor_from(args: argparse.Namespace) -> Any:
    """With our classes. None of the checkpoint's own code is run."""
    forced()
    source_kind(args.model, args.revision)
    revision = {"revision": args.revision} if args.revision else {}
    with reporting(f"cannot load the processor of {args.model}"), enable():
        processor = AutoProcessor.from_pretrained(args.model, trust_remote_code=False, **revision)
    if not hasattr(processor, "image_processor") or not getattr(processor, "chat_template", None):
        raise ValueError(f"{args.model} has no processor with a chat template and images")
    if args.min_pixels or args.max_pixels:
        processor.image_processor = checkpoint_from(args).image
    return processor


def made_by() -> str:
    """For the metadata of a stored result."""
    return json.dumps({"hf_fastpatch": __version__, "transformers": transformers.__version__})


def say(*lines: object, file: TextIO | None = None) -> None:
    """Clear of any progress bar."""
    for line in lines:
        tqdm.write(printable(line), file=file)


def complain(*lines: object) -> None:
    say(*lines, file=sys.stderr)
