"""The process that prints the summary if the launcher of `exec` is replaced or killed."""

import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from . import summary

_PROGRAM = (
    "import sys; sys.path.append(sys.argv[1]); "
    f"from {__name__} import watch; watch(sys.argv[2], int(sys.argv[3]))"
)


def _is_running(pid: int) -> bool:
    """A zombie has ended. Its parent may wait for us to close stderr before it reaps it."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # it has changed its user
        pass
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:1] != [b"Z"]
    return True


def _wait_for(pid: int) -> None:
    try:
        if sys.platform == "linux":
            select.select([os.pidfd_open(pid)], [], [])
        elif sys.platform == "darwin":
            end = select.kevent(pid, select.KQ_FILTER_PROC, fflags=select.KQ_NOTE_EXIT)
            select.kqueue().control([end], 1)
        else:
            raise OSError
    except ProcessLookupError:
        pass
    except (AttributeError, OSError):  # an old kernel, a sandbox, or a Python built without it
        while _is_running(pid):
            time.sleep(0.1)


def watch(folder: str, pid: int) -> None:
    _wait_for(pid)
    summary.finish(folder, pid)
    summary.remove(folder)  # the command may have been killed while it printed


def start(folder: str) -> None:
    """Watch this process from a grandchild, so that the command sees no unexpected child."""
    # A fork would share our command line, and so be killed with us by a tool such as pkill.
    home = str(Path(__file__).parents[2])
    command = [sys.executable, "-ISc", _PROGRAM, home, folder, str(os.getpid())]
    if (child := os.fork()) == 0:
        try:
            os.setsid()
            # A scheduler sends these to every process of a job.
            for name in ("SIGHUP", "SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"):
                signal.signal(getattr(signal, name), signal.SIG_IGN)
            null = subprocess.DEVNULL
            _running = subprocess.Popen(command, stdin=null, stdout=null, cwd="/")
            os._exit(0)
        finally:
            os._exit(1)
    with suppress(ChildProcessError):  # SIGCHLD is ignored
        if os.waitpid(child, 0)[1]:
            raise OSError("the watcher did not start")
