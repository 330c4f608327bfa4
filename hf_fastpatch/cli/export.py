"""`hf-fastpatch export`."""

import argparse

from ..integrations.hub import export


def main(args: argparse.Namespace) -> int:
    sources = [source for source in (args.source, args.model, args.preset) if source]
    if len(sources) != 1:
        raise ValueError("give exactly one of SOURCE, --model and --preset, and then DEST")
    dest = export(
        sources[0],
        args.dest,
        args.push,
        private=not args.public,
        min_pixels=args.min_pixels,
        max_pixels=args.max_pixels,
    )
    print(f"Exported to {dest}" + (f", and pushed to {args.push}" if args.push else ""))
    return 0
