"""`hf-fastpatch exec`. `launch` starts the command, and each Python under it calls `switch_on`."""

import atexit
import errno
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from ..report import ledger, summary, watcher
from ..report.messages import tell
from . import supervisor


def _restore_locale(variables: dict[str, str]) -> None:
    """Undo the LC_CTYPE that Python sets in the C locale, using Linux's copy of the variables."""
    with suppress(OSError):
        original = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        variables.pop("LC_CTYPE", None)
        for name, _, value in (entry.partition("=") for entry in original):
            if name == "LC_CTYPE":
                variables[name] = value


def _signals_ignored_by_shell() -> int:
    """A bit mask of the signals that the parent ignores, if the parent is a shell.

    A shell's children inherit these. Other programs may reset a signal for their children.
    """
    with suppress(OSError, ValueError):
        if supervisor.is_shell(parent := os.getppid()):
            return int(supervisor.status_of(parent, "SigIgn"), 16)
    return 0


def _cannot_run(name: str, error: OSError) -> int:
    """Say why, and return a shell's exit code for the failure."""
    print(f"hf-fastpatch: cannot run {name}: {error.strerror}", file=sys.stderr)
    return 127 if isinstance(error, FileNotFoundError) else 126


def _quoted_for_batch_file(word: str) -> str:
    """Between quotes, cmd.exe takes every character as text, except for those refused here."""
    if re.search(r'["%\r\n]', word):
        message = f"it is a batch file, and cmd.exe would not pass {word!r} on as text"
        raise OSError(errno.EINVAL, message)
    if re.fullmatch(r"[\w.:/\\-]+", word):
        return word
    # To the program that the file starts, a single backslash would escape the closing quote.
    return '"' + re.sub(r"(\\+)$", r"\1\1", word) + '"'


def _command_line_on_windows(words: list[str]) -> str:
    """Find the program as cmd.exe does.

    Windows' own search knows only .exe files, and starts in the folder of the running program. In
    a virtual environment, that is the folder of the base Python.
    """
    # Before Python 3.12, `which` adds no suffix to a name that has a folder.
    suffixes = os.environ.get("PATHEXT", "").split(";") if os.path.dirname(words[0]) else []
    names = [words[0] + suffix for suffix in [*suffixes, ""]]
    if not (found := next(filter(None, map(shutil.which, names)), None)):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    words = [os.path.abspath(found), *words[1:]]
    if not words[0].lower().endswith((".bat", ".cmd")):
        return subprocess.list2cmdline(words)
    shell = os.path.join(os.environ["SYSTEMROOT"], "System32", "cmd.exe")
    # These options skip the user's start-up commands, keep `!` as text and strip the outer quotes.
    return f'"{shell}" /d /v:off /s /c "{" ".join(map(_quoted_for_batch_file, words))}"'


def _run_on_windows(words: list[str], variables: dict[str, str]) -> int:
    """Run the command as a child, since Windows has no way to replace a process."""
    for name in ("SIGINT", "SIGBREAK"):  # the command gets Ctrl-C and Ctrl-Break too
        signal.signal(getattr(signal, name), lambda *_: None)
    try:
        status = subprocess.call(_command_line_on_windows(words), env=variables)
    except OSError as error:
        return _cannot_run(words[0], error)
    # The status of a crash has its top bit set, and `sys.exit` needs a signed number.
    return status - 2**32 if status >= 2**31 else status


def _execute(words: list[str], variables: dict[str, str], ignored: int) -> int:
    """Replace this process with the command, or return a shell's exit code for the failure."""
    try:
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
        return _cannot_run(words[0], error)


def launch(words: list[str], compare: int = 0, strict: bool = False) -> int:
    """Run a command so that Python finds our `sitecustomize` first, and print a summary after it.

    Usually the command replaces this process, and a watcher process prints the summary. If this
    function returns, its result is the exit status. `compare` is the number of calls of each route
    to run both ways.
    """
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders))}
    _restore_locale(variables)
    if compare:
        variables["HF_FASTPATCH_COMPARE"] = str(compare)
    if strict:
        variables["HF_FASTPATCH_STRICT"] = "1"
    with ExitStack() as ending:
        if not os.path.isdir(variables.get(ledger.VARIABLE, "")):  # else an outer `exec` reports
            try:
                folder = summary.begin()
                ending.callback(summary.finish, folder, os.getpid())
                if sys.platform != "win32":
                    watcher.start(folder)
                variables[ledger.VARIABLE] = folder
            except OSError as error:
                ending.close()
                tell(f"there will be no summary: {error}")
        if compare:
            ledger.mark(summary.COMPARING, variables.get(ledger.VARIABLE))
        if sys.platform == "win32":
            return _run_on_windows(words, variables)
        execute = partial(_execute, words, variables, _signals_ignored_by_shell())
        if not supervisor.is_needed():
            return execute()
        code = supervisor.supervise(execute)
    if code < 0:
        supervisor.exit_by_signal(-code)
    return code


def _finish_before_the_prompt(folder: str) -> None:
    """Print the summary at exit, since the watcher's would come after the shell's next prompt."""
    for package in ("multiprocessing", "multiprocess"):
        process = sys.modules.get(f"{package}.process")
        if process and not all(child.daemon for child in process.active_children()):
            return  # these children are still working, and the summary has to include them
    with suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()
    summary.finish(folder, os.getpid())


def _mark_transformers(_: object) -> None:
    ledger.mark(summary.IMPORTED_TRANSFORMERS)


def switch_on() -> None:
    """Attach hf_fastpatch in a process that runs under `exec`."""
    from .import_hooks import when_imported
    from .switching import attach_in_place

    if folder := os.environ.get(ledger.VARIABLE):
        atexit.register(_finish_before_the_prompt, folder)
        when_imported("transformers", _mark_transformers)
    attach_in_place(pillow=True)
