"""What the commands that process files share."""

import argparse
import sys
from typing import TextIO

from tqdm import tqdm

from ..engines.engine import forced
from ..hub.checkpoints import Checkpoint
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


def say(*lines: object, file: TextIO | None = None) -> None:
    """Clear of any progress bar."""
    for line in lines:
        tqdm.write(printable(line), file=file)


def complain(*lines: object) -> None:
    say(*lines, file=sys.stderr)
