"""Each command passes its parsed arguments to a function in `tools/` or `hub/`, and prints.

Each returns the exit status. `exec` is not here, because this module imports torch.
"""

import glob
import sys
from argparse import Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any, TextIO

import torch
import transformers
from tqdm import tqdm

from .. import __version__
from ..bundle.packing import PACKAGE, platforms_in
from ..hub import exporting
from ..hub.checkpoints import Checkpoint
from ..lengths.keeping import check_target, keep_rows
from ..lengths.layouts import DatasetLayout
from ..lengths.result_file import summary
from ..lengths.rule import CountingRule
from ..lengths.shards import local_path
from ..report.messages import printable
from ..sources.search import FileSearch
from ..tools.run import ResultWriter
from ..tools.scan import scan_datasets
from ..tools.show import save_token_grid
from ..tools.verify import DELIBERATE, DIFFERENT, FAILED, NO_MEDIA, SAME, Verifier, find_inputs


def _say(*lines: object, file: TextIO | None = None) -> None:
    """Print above any progress bar. Escape control characters, and any that the encoding lacks."""
    encoding = getattr(file or sys.stdout, "encoding", None) or "utf-8"
    for line in lines:
        tqdm.write(printable(line).encode(encoding, "backslashreplace").decode(encoding), file=file)


def _complain(*lines: object) -> None:
    _say(*lines, file=sys.stderr)


def _expanded(paths: list[Path]) -> list[Path]:
    """Windows' shells leave `*` and `?` to the program. Brackets are ordinary characters there."""
    if sys.platform != "win32":
        return paths
    expanded: list[Path] = []
    for path in paths:
        matches = [] if path.exists() else glob.glob(str(path).replace("[", "[[]"))
        expanded += sorted(map(Path, matches)) or [path]
    return expanded


def _checkpoint(args: Namespace, default: str = "qwen3-vl", **options: Any) -> Checkpoint:
    return Checkpoint(
        args.model or args.preset or default,
        args.revision,
        min_pixels=args.min_pixels,
        max_pixels=args.max_pixels,
        **options,
    )


def _layout(args: Namespace, allows_leftovers: bool = False) -> DatasetLayout:
    if args.media_root and not args.media_root.is_dir():
        raise FileNotFoundError(f"--media-root {args.media_root} is not a folder")
    named = {
        "messages": args.messages_column,
        "image": args.images_column,
        "video": args.videos_column,
    }
    columns = {what: name for what, name in named.items() if name}
    return DatasetLayout(
        Path.cwd(), columns, args.media_root, args.fetch_urls, args.convert, allows_leftovers
    )


def verify(args: Namespace) -> int:
    search, layout = FileSearch(), _layout(args, allows_leftovers=True)
    files, shards = find_inputs(_expanded(args.paths), search, layout)
    _complain(*filter(None, map(layout.check, shards)))
    checkpoint = _checkpoint(
        args,
        "qwen3-vl" if args.paths else "alpamayo",
        library="pillow" if args.pillow else "torch",
        any_class=True,
        trust_remote_code=args.trust_remote_code,
    )
    inputs = "your files" if args.paths else "generated images"
    model = "the built-in preset" if checkpoint.kind == "preset" else "the model"
    _say(
        f"Checking that hf_fastpatch gives the same results as transformers on {inputs}, "
        f"for {model} {checkpoint.name}.",
        f"{type(checkpoint.image).__name__}, transformers {transformers.__version__}, "
        f"torch {torch.__version__}, {torch.get_num_threads()} thread(s)",
        *search.unreadable,
    )
    verifier = Verifier(checkpoint, _say)
    if not args.paths:
        return int(not verifier.check_generated_batch())
    counts = verifier.check_all(files, shards, layout, args.kwargs, args.limit)
    _say(*search.remarks(), *verifier.summary())
    if counts[NO_MEDIA] == counts.total():
        raise ValueError(
            f"no image or video was compared, because none was found in {counts.total()} "
            "sample(s). Name their column with --images-column or --videos-column."
        )
    if counts[DELIBERATE]:
        _say("Set HF_FASTPATCH_STRICT=1 to get upstream's result where it misreads a file.")
    others = [f"{count} {verdict}" for verdict, count in counts.items() if verdict != SAME]
    _say("; ".join([f"{counts[SAME]} of {counts.total()} identical", *others]))
    return int(bool(counts[DIFFERENT] or counts[FAILED] or search.unreadable))


def scan(args: Namespace) -> int:
    paths = list(map(local_path, _expanded(args.paths)))
    if args.keep:
        check_target(args.keep, paths, args.output, args.overwrite)
    rule = CountingRule(**{field.name: getattr(args, field.name) for field in fields(CountingRule)})
    search = scan_datasets(
        paths,
        args.output,
        args.model,
        _layout(args),
        revision=args.revision,
        min_pixels=args.min_pixels,
        max_pixels=args.max_pixels,
        rule=rule,
        trust_remote_code=args.trust_remote_code,
        template_kwargs=args.kwargs,
        decode=args.decode,
        processes=args.workers,
        ray_address=args.ray,
        overwrite=args.overwrite,
        warn=_complain,
        say=_say,
    )
    lines, failures = summary(args.output, args.max_length)
    _say(*search.remarks(), rule.description(), *lines)
    if args.keep:
        kept = keep_rows(paths, args.output, args.keep, args.max_length)
        _say(f"Kept {kept:,} samples in {args.keep}")
    return int(bool(failures or search.unreadable))


def run(args: Namespace) -> int:
    search = FileSearch(args.output)
    files = search.files(_expanded(args.paths))
    writer = ResultWriter(_checkpoint(args), args.output, args.dtype, args.overwrite)
    _complain(*search.unreadable)
    counts = writer.write_all(files, args.ray, _complain)
    remaining = writer.conflicting_results() if args.overwrite else []
    rest = {
        "already there": counts["kept"],
        "failed": counts["failed"],
        "folder(s) could not be read": len(search.unreadable),
        "result(s) of other settings remain": len(remaining),
    }
    others = [f"{count} {what}" for what, count in rest.items() if count]
    written = f"Wrote {counts['written']} of {len(files)} to {args.output}"
    _say(*search.remarks(), "; ".join([written, *others]))
    return int(bool(counts["failed"] or search.unreadable))


def show(args: Namespace) -> int:
    image, *others = _expanded([args.image])
    if others:
        raise ValueError(f"{args.image} matches {1 + len(others)} files; name one of them")
    records, output = save_token_grid(_checkpoint(args).image, image, args.output, args.overwrite)
    _say(*repr(records).splitlines())
    _say(f"{records[0].tokens} tokens; their grid and order are drawn in {output}")
    return 0


def export(args: Namespace) -> int:
    named = [name for name in (args.model, args.preset, args.source, args.dest) if name]
    if len(named) != (1 if args.in_place else 2):
        raise ValueError(
            "give exactly one of SOURCE, --model and --preset, and then DEST or --in-place"
        )
    dest = exporting.export(
        named[0],
        None if args.in_place else named[1],
        args.push,
        in_place=args.in_place,
        revision=args.revision,
        private=not args.public,
        min_pixels=args.min_pixels,
        max_pixels=args.max_pixels,
        source_only=args.source_only,
        wheels=_expanded(args.wheel),
    )
    _say(f"Exported to {dest}" + (f", and pushed to {args.push}" if args.push else ""))
    if platforms := platforms_in({PACKAGE: (dest / PACKAGE).read_bytes()}):
        _say(
            f"It holds compiled code, for {', '.join(platforms)}. To compare that, build "
            f"hf_fastpatch {__version__} from its source with the same compiler, and export again: "
            f"{PACKAGE} comes out the same. --source-only leaves the compiled code out."
        )
    return 0
