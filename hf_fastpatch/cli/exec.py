"""`hf-fastpatch exec`."""

import argparse
import errno
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..attach import supervisor
from ..attach.launcher import environment


def _restore_locale(variables: dict[str, str]) -> None:
    """Python sets LC_CTYPE when it starts in the C locale. Linux keeps the original variables."""
    with suppress(OSError):
        original = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        variables.pop("LC_CTYPE", None)
        for name, _, value in (entry.partition("=") for entry in original):
            if name == "LC_CTYPE":
                variables[name] = value


def _ignored_by_calling_shell() -> int:
    """A bit mask of signals. Other parents may ignore a signal without handing that down."""
    with suppress(OSError, ValueError):
        if supervisor.is_shell(parent := os.getppid()):
            return int(supervisor.status_of(parent, "SigIgn"), 16)
    return 0


def _become(words: list[str], variables: dict[str, str], ignored: int) -> int:
    """Replace this process with the command, or return a shell's exit code for the failure."""
    try:
        if sys.platform == "win32":  # which has no way to replace a process
            signal.signal(signal.SIGINT, lambda *_: None)  # the command gets Ctrl-C too
            return subprocess.call(words, env=variables)
        # Python ignores these two when it starts, and keeps no record of how it found them.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            if not ignored & 1 << number - 1:
                signal.signal(number, signal.SIG_DFL)
        program = shutil.which(words[0]) or words[0]
        try:
            os.execvpe(program, words, variables)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            # The shell runs a script that lacks `#!`, and refuses a binary for another machine.
            os.execve("/bin/sh", ["sh", "-c", 'exec "$0" "$@"', program, *words[1:]], variables)
    except OSError as error:
        print(f"hf-fastpatch: cannot run {words[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126


def main(args: argparse.Namespace) -> int:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        raise ValueError("exec needs a command, as in: hf-fastpatch exec -- python train.py")
    with environment() as variables:
        _restore_locale(variables)
        become_command = partial(_become, words, variables, _ignored_by_calling_shell())
        if not supervisor.is_needed():
            return become_command()
        code = supervisor.supervise(become_command)
    if code < 0:
        supervisor.die_of(-code)
    return code
