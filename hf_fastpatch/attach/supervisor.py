"""Runs the command of `exec` as a child process, when its exit might stop a container.

The kernel kills every process of a container when the first one ends, so a summary has to be
printed before that. Elsewhere the command replaces the launcher, and none of this is needed.
"""

import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

_SHELLS = ("ash", "bash", "busybox", "dash", "ksh", "sh", "zsh")


def status_of(pid: int, field: str) -> str:
    """One field of a process's status file in /proc."""
    text = "\n" + Path(f"/proc/{pid}/status").read_text(errors="replace")
    return text.partition(f"\n{field}:\t")[2].partition("\n")[0]


def is_shell(pid: int) -> bool:
    return Path(os.path.realpath(f"/proc/{pid}/exe")).name in _SHELLS


def is_needed() -> bool:
    """Whether this is process 1, or is separated from process 1 only by shells."""
    if os.getpid() == 1:
        return True
    with suppress(OSError):
        ancestor = os.getppid()
        while ancestor > 1 and is_shell(ancestor):
            ancestor = int(status_of(ancestor, "PPid"))
        # systemd outlives its services, and needs each to keep the process id that it gave.
        return ancestor == 1 and status_of(1, "Name") != "systemd"
    return False


def _fork(function: Callable[[], int]) -> int:
    """Run a function in a child, which exits with its result and skips the parent's cleanup."""
    if pid := os.fork():
        return pid
    try:
        os._exit(function())
    finally:
        os._exit(1)


class _GroupSignalDetector:
    """An idle process in our group. If a signal reaches it too, it was sent to the whole group.

    A terminal and some init programs signal the whole group, which includes the command. Such a
    signal must not be forwarded, because many servers skip their orderly shutdown when a signal
    comes twice. Linux does not tell the receiver whether a signal was sent to its group.
    """

    def __init__(self, command: int) -> None:
        self._socket, far_end = socket.socketpair()
        with far_end:
            self._pid = _fork(lambda: self._answer(far_end, command))

    def _answer(self, connection: socket.socket, command: int) -> int:
        self._socket.close()
        with suppress(OSError):
            while asked := connection.recv(1):
                if received := asked[0] in signal.sigpending():
                    signal.sigwait(asked)
                connection.send(bytes([received]))
        os.kill(command, signal.SIGKILL)  # the launcher was killed, and could not pass that on
        return 0

    def received(self, number: int) -> bool:
        with suppress(OSError):
            self._socket.send(bytes([number]), socket.MSG_NOSIGNAL)
            return self._socket.recv(1) == b"\1"
        return False

    def close(self) -> None:
        with suppress(OSError):
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
        self._socket.close()


def _reap(command: int) -> int | None:
    """The command's exit code, if it has ended. Process 1 also has to reap every orphan."""
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == command:
            return os.waitstatus_to_exitcode(status)
        if not pid:
            return None


def supervise(execute: Callable[[], int]) -> int:
    """Pass signals on to the command until it ends. A negative result is the fatal signal."""
    # The launcher stops along with the command, so that a shell notices Ctrl-Z.
    awaited = signal.valid_signals() - {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignoring it discards the exit code

    def start() -> int:
        signal.signal(signal.SIGCHLD, on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return execute()

    command = _fork(start)
    os.closerange(0, 2)  # so that a pipe's other end notices when the command closes its own
    detector = _GroupSignalDetector(command)
    while True:
        number = signal.sigwait(awaited)
        if number == signal.SIGCHLD:
            if (code := _reap(command)) is not None:
                detector.close()
                return code
        elif not (detector.received(number) and os.getpgid(command) == os.getpgrp()):
            with suppress(PermissionError):  # the command has changed its user
                os.kill(command, number)


def exit_by_signal(number: int) -> NoReturn:
    """Die of the command's signal. Process 1 cannot, so it exits with the status of a shell."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core file would replace the command's
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os.kill(os.getpid(), number)
    sys.exit(128 + number)
