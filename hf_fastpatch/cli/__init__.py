"""The command line's parser and entry point. Neither `--help` nor `exec` imports torch."""

import argparse
import json
import math
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from .. import __version__
from ..attach.launcher import launch
from ..common.comparing import DEFAULT_LIMIT
from ..hub.presets import PRESETS
from ..report.messages import printable


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _rate(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def _json_object(text: str) -> dict[str, object]:
    try:
        return {**json.loads(text)}
    except (TypeError, ValueError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object") from None


def _add_dataset_options(command: argparse.ArgumentParser) -> None:
    """The options that say how to read a dataset, which `scan` and `verify` share."""
    layout = command.add_argument_group("datasets")
    for what in ("messages", "images", "videos"):
        text = f"the column that holds the {what}, if it has an unusual name"
        layout.add_argument(f"--{what}-column", metavar="NAME", help=text)
    text = "your function that turns a row into a conversation, if its layout is not recognised"
    layout.add_argument("--convert", metavar="MODULE:FUNCTION", help=text)
    text = "where relative paths start (default: the data file's folder, then the current one)"
    layout.add_argument("--media-root", type=Path, metavar="DIR", help=text)
    layout.add_argument("--fetch-urls", action="store_true", help="download files given as URLs")
    text = "keyword arguments for the processor's apply_chat_template"
    layout.add_argument("--kwargs", type=_json_object, default={}, metavar="JSON", help=text)


def _add_rule_options(command: argparse.ArgumentParser) -> None:
    rule = command.add_argument_group("sizes and frames")
    text = "count as if qwen-vl-utils had loaded and resized every row's files, as verl does"
    rule.add_argument("--qwen-vl-utils", action="store_true", help=text)
    text = "the number of frames to take from each second of a video file"
    rule.add_argument("--fps", type=_rate, metavar="RATE", help=text)
    for name, text in {
        "num-frames": "the number of frames to take from each video file, in place of --fps",
        "max-frames": "the most frames to take from a video file",
        "video-min-pixels": "the fewest pixels of a resized video",
        "video-max-pixels": "the most pixels: per frame for Qwen2-VL, and per video for Qwen3-VL",
    }.items():
        rule.add_argument(f"--{name}", type=_positive, metavar="N", help=text)


def _add_trust(command: argparse.ArgumentParser) -> None:
    text = "allow the processor code in the checkpoint to run"
    command.add_argument("--trust-remote-code", action="store_true", help=text)


def _add_ray(command: argparse.ArgumentParser) -> None:
    text = "run on the Ray cluster at ADDRESS or RAY_ADDRESS, or else on a new local one"
    command.add_argument("--ray", nargs="?", const="", metavar="ADDRESS", help=text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hf-fastpatch",
        description="Faster image and video preprocessing for transformers, with the same results.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, default: str | None) -> argparse.ArgumentParser:
        """A command without a `default` needs a tokenizer, so it offers no presets."""
        sub = commands.add_parser(name, help=summary, description=summary)
        settings = sub.add_argument_group(
            f"processor settings (default: {default})" if default else "processor settings"
        )
        source = settings.add_mutually_exclusive_group(required=not default)
        text = "the model whose processor to use, on the Hub or in a folder"
        source.add_argument("--model", metavar="ID_OR_DIR", help=text)
        if default:
            text = "a built-in copy of a published model's settings, which needs no network"
            source.add_argument("--preset", choices=list(PRESETS), help=text)
        text = "the branch, tag or commit of a model on the Hub"
        settings.add_argument("--revision", metavar="REV", help=text)
        for bound, extreme in (("min", "fewest"), ("max", "most")):
            text = f"the {extreme} pixels of a resized image"
            settings.add_argument(f"--{bound}-pixels", type=_positive, metavar="N", help=text)
        return sub

    summary = "Run a command with hf_fastpatch enabled in every Python process that it starts."
    execute = commands.add_parser(
        "exec", help=summary, description=summary, usage="%(prog)s [options] -- COMMAND ..."
    )
    text = (
        "run the first calls with and without hf_fastpatch, and report their times and any "
        "differences; the command gets the results of transformers"
    )
    execute.add_argument("--compare", action="store_true", help=text)
    text = (
        "how many calls of each class or function to compare in each process "
        "(default: 50); implies --compare"
    )
    execute.add_argument("--compare-calls", type=_positive, metavar="N", help=text)
    text = "match transformers even for images that it misreads, such as transparent ones"
    execute.add_argument("--strict", action="store_true", help=text)
    execute.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND ...")

    verify = command(
        "verify",
        "Compare results and speed with transformers, and exit with 1 on an unintended difference.",
        "the preset qwen3-vl, or alpamayo if no files are given",
    )
    text = "images, videos or datasets (default: a batch of generated images)"
    verify.add_argument("paths", nargs="*", type=Path, metavar="FILE_OR_FOLDER", help=text)
    text = "check the model's image processor that resizes with Pillow"
    verify.add_argument("--pillow", action="store_true", help=text)
    verify.add_argument(
        "--limit", type=_positive, metavar="N", help="check only the first N samples"
    )
    _add_trust(verify)
    _add_dataset_options(verify)

    scan = command("scan", "Count the tokens of each sample of a dataset, and find bad ones.", None)
    text = "a data file, a folder, or the id of a dataset on the Hub"
    scan.add_argument("paths", nargs="+", type=Path, metavar="DATA", help=text)
    text = "the Parquet file to write, with a row for each sample"
    scan.add_argument("-o", "--output", required=True, type=Path, metavar="FILE", help=text)
    text = "report how many samples have more than N tokens"
    scan.add_argument("--max-length", type=_positive, metavar="N", help=text)
    text = "write the rows that have no error and fit --max-length, as .jsonl or .parquet"
    scan.add_argument("--keep", type=Path, metavar="FILE", help=text)
    text = "also decode each image and video, to find truncated files"
    scan.add_argument("--decode", action="store_true", help=text)
    text = "the number of worker processes (default: one for each CPU core)"
    scan.add_argument("--workers", type=_positive, metavar="N", help=text)
    scan.add_argument("--overwrite", action="store_true", help="replace an earlier result")
    _add_ray(scan)
    _add_dataset_options(scan)
    _add_rule_options(scan)
    _add_trust(scan)

    run = command("run", "Preprocess each image or video into a safetensors file.", "qwen3-vl")
    run.add_argument("paths", nargs="+", type=Path, metavar="FILE_OR_FOLDER", help="the inputs")
    text = "the folder for the results"
    run.add_argument("-o", "--output", required=True, type=Path, metavar="DIR", help=text)
    run.add_argument(
        "--dtype",
        choices=["float32", "float16", "bfloat16", "uint8"],
        default="float32",
        help="the type of the stored pixel values (default: float32); uint8 takes a quarter of "
        "the space, and load_result restores the exact float32 values from it",
    )
    run.add_argument("--overwrite", action="store_true", help="replace results that are outdated")
    _add_ray(run)

    show = command("show", "Count an image's tokens, and draw them on the image.", "qwen3-vl")
    show.add_argument("image", type=Path, metavar="IMAGE")
    text = "where to save the drawing (default: IMAGE.tokens.png, in the current folder)"
    show.add_argument("-o", "--output", type=Path, metavar="FILE", help=text)
    show.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")

    summary = "Save a fast processor, with the code that it needs, as a Hub repository."
    export = command("export", summary, "those of SOURCE")
    export.add_argument("source", nargs="?", metavar="SOURCE", help="a folder, Hub id or preset")
    export.add_argument("dest", nargs="?", metavar="DEST", help="a new or empty folder")
    text = "add the files to SOURCE's own folder, and not to DEST"
    export.add_argument("--in-place", action="store_true", help=text)
    export.add_argument("--push", metavar="REPO_ID", help="also upload it to this Hub repository")
    export.add_argument("--public", action="store_true", help="create the repository as public")
    text = "leave the compiled C++ extension out"
    export.add_argument("--source-only", action="store_true", help=text)
    export.add_argument(
        "--wheel",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="also include the compiled extension from this wheel, for another platform",
    )
    return parser


def _warn(message: object, *_: object, **__: object) -> None:
    print(printable(message), file=sys.stderr)


def _run_command(args: argparse.Namespace) -> int:
    if args.command == "exec":
        words = args.words[1:] if args.words[:1] == ["--"] else args.words
        if not words:
            raise ValueError("exec needs a command, as in: hf-fastpatch exec -- python train.py")
        return launch(words, args.compare_calls or DEFAULT_LIMIT * args.compare, args.strict)

    from ..engines.engine import forced
    from . import commands

    forced()  # a mistake in the environment then gives one error, and not one for each file
    with warnings.catch_warnings():
        warnings.showwarning = _warn
        return getattr(commands, args.command)(args)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return _run_command(args)
    except (ImportError, OSError, ValueError) as error:
        lines = filter(None, str(error).split("\n"))
        print("hf-fastpatch:", *map(printable, lines), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
