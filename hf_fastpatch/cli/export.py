"""`hf-fastpatch export`."""

import argparse

from .. import __version__
from ..bundle.packing import PACKAGE, platforms_in
from ..hub.exporting import export
from .common import say


def main(args: argparse.Namespace) -> int:
    named = [name for name in (args.model, args.preset, args.source, args.dest) if name]
    if len(named) != (1 if args.in_place else 2):
        raise ValueError(
            "give exactly one of SOURCE, --model and --preset, and then DEST or --in-place"
        )
    dest = export(
        named[0],
        None if args.in_place else named[1],
        args.push,
        in_place=args.in_place,
        revision=args.revision,
        private=not args.public,
        min_pixels=args.min_pixels,
        max_pixels=args.max_pixels,
        source_only=args.source_only,
        wheels=args.wheel,
    )
    say(f"Exported to {dest}" + (f", and pushed to {args.push}" if args.push else ""))
    if platforms := platforms_in({PACKAGE: (dest / PACKAGE).read_bytes()}):
        say(
            f"It holds compiled code, for {', '.join(platforms)}. To compare that, build "
            f"hf_fastpatch {__version__} from its source with the same compiler, and export again: "
            f"{PACKAGE} comes out the same. --source-only leaves the compiled code out."
        )
    return 0
