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
        layout.add_argument(f"--{what}-column", metavar="NAME", help=f"the column of {what}")
    text = "your function from a row to a conversation, for any other layout"
    layout.add_argument("--convert", metavar="MODULE:FUNCTION", help=text)
    text = "where relative paths start (default: the data file's folder, then the current one)"
    layout.add_argument("--media-root", type=Path, metavar="DIR", help=text)
    layout.add_argument("--fetch-urls", action="store_true", help="download the URLs in rows")
    text = "for apply_chat_template"
    layout.add_argument("--kwargs", type=_json_object, default={}, metavar="JSON", help=text)


def _add_rule_options(command: argparse.ArgumentParser) -> None:
    rule = command.add_argument_group("sizes and frames")
    text = "size every row's media with that library first, as verl does"
    rule.add_argument("--qwen-vl-utils", action="store_true", help=text)
    rule.add_argument("--fps", type=_rate, metavar="RATE", help="frames per second of a video file")
    for name, text in {
        "num-frames": "frames of each video file, in place of a rate",
        "max-frames": "most frames of a video file",
        "video-min-pixels": "the video processor's fewest pixels",
        "video-max-pixels": "its most: per frame for Qwen2-VL, and per video for Qwen3-VL",
    }.items():
        rule.add_argument(f"--{name}", type=_positive, metavar="N", help=text)


def _add_trust(command: argparse.ArgumentParser) -> None:
    text = "run the processor code that the checkpoint holds"
    command.add_argument("--trust-remote-code", action="store_true", help=text)


def _add_ray(command: argparse.ArgumentParser) -> None:
    text = "run on Ray Data: at ADDRESS or RAY_ADDRESS, and otherwise on a new local cluster"
    command.add_argument("--ray", nargs="?", const="", metavar="ADDRESS", help=text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hf-fastpatch", description="Fast, bit-exact image and video preprocessing."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, default: str | None) -> argparse.ArgumentParser:
        """A command without a `default` needs a tokenizer, so it offers no presets."""
        sub = commands.add_parser(name, help=summary, description=summary)
        settings = sub.add_argument_group(
            f"settings (default: {default})" if default else "settings"
        )
        source = settings.add_mutually_exclusive_group(required=not default)
        source.add_argument("--model", metavar="ID_OR_DIR", help="a checkpoint to take them from")
        if default:
            source.add_argument("--preset", choices=list(PRESETS), help="published ones, offline")
        settings.add_argument("--revision", metavar="REV", help="a Hub id's branch, tag or commit")
        for bound, text in (("min", "fewest"), ("max", "most")):
            settings.add_argument(
                f"--{bound}-pixels", type=_positive, metavar="N", help=f"{text} pixels per image"
            )
        return sub

    summary = "Run a command with hf_fastpatch on in every Python process under it."
    execute = commands.add_parser(
        "exec", help=summary, description=summary, usage="%(prog)s [options] -- COMMAND ..."
    )
    text = "run the first calls both ways, give the command upstream's results, and report"
    execute.add_argument("--compare", action="store_true", help=text)
    text = "the calls of each kind that each process compares (default: 50); implies --compare"
    execute.add_argument("--compare-calls", type=_positive, metavar="N", help=text)
    text = "give upstream's pixels even for files that it misreads, such as transparent ones"
    execute.add_argument("--strict", action="store_true", help=text)
    execute.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND ...")

    verify = command(
        "verify",
        "Compare our bytes and speed with upstream's; exit 1 on an unintended difference.",
        "qwen3-vl; alpamayo for the generated batch",
    )
    verify.add_argument("paths", nargs="*", type=Path, metavar="FILE_OR_FOLDER")
    verify.add_argument("--pillow", action="store_true", help="use the Pillow-based processor")
    verify.add_argument(
        "--limit", type=_positive, metavar="N", help="check only the first N samples"
    )
    _add_trust(verify)
    _add_dataset_options(verify)

    scan = command("scan", "Count the tokens of each sample of a dataset, and find bad ones.", None)
    scan.add_argument("paths", nargs="+", type=Path, metavar="DATA", help="or a Hub dataset's id")
    scan.add_argument("-o", "--output", required=True, type=Path, metavar="FILE", help="in Parquet")
    scan.add_argument("--max-length", type=_positive, metavar="N", help="count the longer samples")
    text = "write the rows that have no error and fit --max-length, as .jsonl or .parquet"
    scan.add_argument("--keep", type=Path, metavar="FILE", help=text)
    scan.add_argument("--decode", action="store_true", help="also decode, to find truncated files")
    scan.add_argument("--workers", type=_positive, metavar="N", help="default: one for each core")
    scan.add_argument("--overwrite", action="store_true", help="replace an earlier result")
    _add_ray(scan)
    _add_dataset_options(scan)
    _add_rule_options(scan)
    _add_trust(scan)

    run = command("run", "Preprocess files into one safetensors file each.", "qwen3-vl")
    run.add_argument("paths", nargs="+", type=Path, metavar="FILE_OR_FOLDER")
    run.add_argument("-o", "--output", required=True, type=Path, metavar="DIR")
    run.add_argument(
        "--dtype",
        choices=["float32", "float16", "bfloat16", "uint8"],
        default="float32",
        help="uint8 is unnormalised, a quarter of the size, and gives the exact values back",
    )
    run.add_argument("--overwrite", action="store_true", help="replace results that are outdated")
    _add_ray(run)

    show = command("show", "Count an image's tokens and draw their grid and order.", "qwen3-vl")
    show.add_argument("image", type=Path, metavar="IMAGE")
    show.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: IMAGE.tokens.png")
    show.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")

    export = command("export", "Make a Hub repository that loads our processors.", "SOURCE's")
    export.add_argument("source", nargs="?", metavar="SOURCE", help="a folder, Hub id or preset")
    export.add_argument("dest", nargs="?", metavar="DEST", help="a new or empty folder")
    export.add_argument("--in-place", action="store_true", help="add to SOURCE's folder instead")
    export.add_argument("--push", metavar="REPO_ID", help="also upload it")
    export.add_argument("--public", action="store_true", help="create the repository as public")
    export.add_argument("--source-only", action="store_true", help="leave the compiled core out")
    export.add_argument(
        "--wheel",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="carry this wheel's core too",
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
