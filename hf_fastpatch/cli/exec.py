"""`hf-fastpatch exec`."""

import argparse
import os
import signal
import subprocess
import sys

from ..integrations.launcher import environment


def main(args: argparse.Namespace) -> int:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        raise ValueError("exec needs a command, as in: hf-fastpatch exec -- python train.py")
    with environment() as variables:
        try:
            if sys.platform == "win32":  # which has no way to replace a process
                signal.signal(signal.SIGINT, lambda *_: None)  # the command gets Ctrl-C too
                return subprocess.call(words, env=variables)
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            os.execvpe(words[0], words, variables)
        except OSError as error:
            print(f"hf-fastpatch: cannot run {words[0]}: {error.strerror}", file=sys.stderr)
            return 127 if isinstance(error, FileNotFoundError) else 126  # as shells do
