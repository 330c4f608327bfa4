"""`hf-fastpatch exec` in a container, which here is a new namespace of process ids."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap

import pytest

EXEC = [sys.executable, "-m", "hf_fastpatch", "exec", "--"]
CONTAINER = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
if not shutil.which("unshare") or subprocess.run([*CONTAINER, "true"]).returncode:
    pytest.skip("cannot make a namespace of process ids", allow_module_level=True)

SHELL = ["sh", "-c", '"$@"; exit $?', "sh"]
# Like a real init, this one gives its child a process group, and exits as soon as the child has.
INIT = [
    sys.executable,
    "-Sc",
    "import os, sys; child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, setpgroup=0)\n"
    "os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) % 256)",
]
ABOVE = {"first": [], "under an init": INIT, "under an init and a script": [*INIT, *SHELL]}
WORK = "from hf_fastpatch.report.counting import note; note('A', 'native', None, 1, 0.5)"
SUMMARY = "hf_fastpatch: A: 1 image on the native engine in 0.500 s\n"


def python(code):
    return sys.executable, "-c", "import os, signal, sys, time\n" + textwrap.dedent(code)


@pytest.fixture
def contained(tmp_path):
    def contained(*command, status=0, **kwargs):
        env = {**os.environ, "TMPDIR": str(tmp_path)}
        done = subprocess.run(
            [*CONTAINER, *command], capture_output=True, text=True, env=env, timeout=60, **kwargs
        )
        assert done.returncode == status, done.stderr
        assert not list(tmp_path.iterdir())
        return done

    return contained


@pytest.mark.parametrize("above", ABOVE.values(), ids=ABOVE)
def test_summary_streams_and_exit_status(contained, above):
    command = ["sh", "-c", '"$@"; cat; exit 7', "sh", *python(WORK)]
    done = contained(*above, *EXEC, *command, status=7, input="piped")
    assert done.stdout == "piped" and done.stderr.endswith(SUMMARY)


def test_the_command_has_no_child_of_ours_and_orphans_are_reaped(contained):
    code = """
        try:
            os.wait()
        except ChildProcessError:
            orphan = os.popen("true & echo $!").read().strip()
            while os.path.exists(f"/proc/{orphan}"):
                time.sleep(0.01)
            print("done")
    """
    assert contained(*EXEC, *python(code)).stdout == "done\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("above", [[], INIT], ids=["first", "under an init"])
def test_a_fatal_signal_is_reported(contained, above, number):
    command = python(f"{WORK}; os.kill(os.getpid(), {number})")
    status = -number % 256 if above else 128 + number
    assert contained(*above, *EXEC, *command, status=status).stderr.endswith(SUMMARY)


# Two copies of a signal merge unless the first is taken in between, so the launcher is stopped
# until then. The real-time signal is passed on last, so by its arrival any second copy has come.
STOP = "os.system('kill -STOP %d; until grep -q stopped /proc/%d/status; do :; done' % (up, up))"
COUNT_SIGNALS = """
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.{0}, signal.SIGRTMAX])
    up = os.getppid()
    {1}
    signal.sigwait([signal.{0}])
    os.kill(up, signal.SIGCONT)
    os.kill(up, signal.SIGRTMAX)
    signal.sigwait([signal.SIGRTMAX])
    print("twice" if signal.sigpending() else "once")
"""


@pytest.mark.parametrize(
    ("above", "send"),
    [
        ([], "os.kill(1, signal.SIGTERM)"),
        (INIT, f"{STOP}; os.killpg(0, signal.SIGTERM)"),
        (INIT, "os.setsid(); os.killpg(up, signal.SIGTERM)"),
    ],
    ids=["to the launcher", "to the group", "to a group that the command has left"],
)
def test_a_signal_arrives_once(contained, above, send):
    command = python(COUNT_SIGNALS.format("SIGTERM", send))
    assert contained(*above, *EXEC, *command).stdout == "once\n"


def test_the_command_has_the_terminal_and_gets_ctrl_c_once(contained):
    keyboard, terminal = os.openpty()
    read = f"os.write({keyboard}, b'typed\\n'); print(input())"
    send = f"{read}; {STOP}; os.write({keyboard}, b'\\3')"
    command = [*SHELL, "setsid", "--ctty", *EXEC, *python(COUNT_SIGNALS.format("SIGINT", send))]
    try:
        assert contained(*command, stdin=terminal, pass_fds=[keyboard]).stdout == "typed\nonce\n"
    finally:
        os.close(keyboard), os.close(terminal)


def test_killing_the_launcher_kills_the_command(contained):
    # The pipe keeps the container alive until the command and the summary's printer have ended.
    command = python(f"{WORK}; os.kill(os.getppid(), 9); time.sleep(300)")
    assert SUMMARY in contained("sh", "-c", '"$@" 2>&1 | cat', "sh", *EXEC, *command).stdout


def test_ignored_and_blocked_signals_stay(contained):
    before = python("""
        for number in signal.SIGPIPE, signal.SIGXFSZ:
            signal.signal(number, signal.SIG_DFL)
        for number in signal.SIGHUP, signal.SIGINT, signal.SIGCHLD:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        os.execvp(sys.argv[1], sys.argv[1:])
    """)
    show = ["grep", "-E", "Sig(Ign|Blk)", "/proc/self/status"]
    assert contained(*before, *EXEC, *show).stdout == contained(*before, *show).stdout


def test_a_command_that_cannot_run(contained):
    assert "cannot run no-such-tool" in contained(*EXEC, "no-such-tool", status=127).stderr


def test_a_program_that_is_no_shell_gets_the_commands_own_process_id(contained):
    start = python("""
        import subprocess
        process = subprocess.Popen(sys.argv[1:], stderr=subprocess.PIPE)
        process.communicate()
        print(process.pid)
    """)
    own, given = contained(*INIT, *start, *EXEC, "sh", "-c", "echo $$").stdout.split()
    assert given == own
