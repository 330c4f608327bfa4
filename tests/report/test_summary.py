"""What `exec` says of the processes under it, however they end."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest
from support import linux_only

from hf_fastpatch.report import watcher

EXEC = [sys.executable, "-m", "hf_fastpatch", "exec", "--"]
PRELUDE = """
import os, signal, subprocess, sys
from hf_fastpatch.report.counting import note
def work(pictures=1): note("A", "native", None, pictures, 0.5)
"""
FIRST = "A first ran on the native engine"


def python(code):
    return sys.executable, "-c", PRELUDE + textwrap.dedent(code)


@pytest.fixture
def said(tmp_path):
    def said(*command, status=0):
        env = {**os.environ, "TMPDIR": str(tmp_path)}
        done = subprocess.run(
            [*EXEC, *command], capture_output=True, text=True, env=env, timeout=120
        )
        assert done.returncode == status, done.stderr
        assert not list(tmp_path.glob("hf-fastpatch-*"))
        return [line.removeprefix("hf_fastpatch: ") for line in done.stderr.splitlines()]

    return said


def test_routes_engines_and_reasons(said):
    code = r"""
        work(1000), work(500)
        note("A", "portable", "no core", 1, 2)
        for number in range(1, 41):
            note("B\x1b", "upstream", f"{number}\t\ud800", number if number < 4 else number > 35, 1)
        note("B\x1b", "upstream", None, 9, 1)
    """
    assert said(*python(code)) == [
        FIRST,
        r"B\x1b first ran on upstream's code: 1\t\ud800",
        "A: 1,500 images on the native engine in 1.000 s",
        "A: 1 image on the portable engine in 2.000 s",
        r"B\x1b: 9 images left to upstream",
        r"B\x1b: 3 images left to upstream: 3\t\ud800",
        r"B\x1b: 2 images left to upstream: 2\t\ud800",
        r"B\x1b: 6 images left to upstream: other reasons",
    ]


def test_a_long_reason_is_cut(said):
    lines = said(*python("work(); note('A', 'upstream', 'x' * 9999, 1, 0)"))
    assert lines[-1] == "A: 1 image left to upstream: " + "x" * 989


@linux_only
@pytest.mark.parametrize("end", ["os._exit(0)", "os.kill(os.getpid(), 9)", "sys.exit()"])
def test_workers_count_however_they_end_and_hand_on_their_pages(said, end):
    code = f"""
        import PIL, glob
        work()
        for epoch in range(5):
            for worker in range(2):
                if os.fork() == 0:
                    for _ in range(1000):
                        work()
                    {end}
            os.wait(), os.wait()
        assert len(glob.glob(os.environ["HF_FASTPATCH_LEDGER"] + "/page-*")) in (2, 3)
    """
    assert said(*python(code)) == [FIRST, "A: 10,001 images on the native engine in 5000.500 s"]


@linux_only
def test_a_command_that_is_killed_with_its_group(said):
    code = "os.setpgid(0, 0); work(); os.killpg(0, signal.SIGKILL)"
    lines = said(*python(code), status=-signal.SIGKILL)
    assert lines == [FIRST, "A: 1 image on the native engine in 0.500 s"]


@linux_only
def test_nested_launchers_under_a_shell_print_once(said):
    lines = said("sh", "-c", '"$@"; "$@"', "sh", *EXEC, *python("import PIL; work()"))
    assert lines == [FIRST, "A: 2 images on the native engine in 1.000 s"]


@linux_only
def test_python_prints_before_it_ends(said):
    code = """
        import atexit
        atexit.register(print, "the end", file=sys.stderr)
        import PIL
        work()
    """
    assert said(*python(code)) == [FIRST, "A: 1 image on the native engine in 0.500 s", "the end"]


@linux_only
def test_a_child_that_python_waits_for_at_its_exit_counts(said):
    code = """
        import atexit, multiprocessing
        context = multiprocessing.get_context("fork")
        ending = context.Event()
        atexit.register(ending.set)
        import PIL
        context.Process(target=lambda: (ending.wait(), work())).start()
    """
    assert said(*python(code)) == [FIRST, "A: 1 image on the native engine in 0.500 s"]


@linux_only
def test_a_process_that_outlives_the_command(said):
    code = """
        import time
        if os.fork() == 0:
            while os.path.exists(os.environ["HF_FASTPATCH_LEDGER"]):
                time.sleep(0.01)
            work()
            print("alive", file=sys.stderr)
    """
    assert said(*python(code)) == ["alive"]


@linux_only
def test_the_command_has_no_child_of_ours(said):
    code = """
        try:
            os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            print("childless", file=sys.stderr)
    """
    assert said(*python(code)) == ["childless"]


def test_transformers_with_nothing_sped_up(said):
    assert said(*python("import transformers")) == [
        "transformers was imported, but nothing was sped up"
    ]


@linux_only
def test_a_zombie_has_ended_where_there_is_no_pidfd(monkeypatch):
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        assert watcher._is_running(process.pid)
        process.stdin.close()
        watcher._wait_for(process.pid)
        assert not watcher._is_running(process.pid)
