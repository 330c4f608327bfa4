"""`hf-fastpatch exec`, run as its users run it."""

import multiprocessing
import os
import re
import signal
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

import pytest
from support import COLLECT_SELDOM, ROOT, linux_only, windows_only

EXEC = [sys.executable, "-m", "hf_fastpatch", "exec", "--"]
RESIZE = """
def resize(*_):
    import sys
    from PIL import Image
    Image.new("RGB", (400, 300)).resize((200, 100))
    assert "hf_fastpatch.engines.native.pillow_resize" in sys.modules and "torch" not in sys.modules
"""


@pytest.fixture
def launch(tmp_path):
    def launch(*command, launcher=EXEC, status=0, **variables):
        env = {**os.environ, "TMPDIR": str(tmp_path), **variables}
        command = [*launcher, *map(str, command)]
        done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=300)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return launch


def python(code):
    return sys.executable, "-c", COLLECT_SELDOM + textwrap.dedent(code)


def account(route, pictures, engine="native"):
    return (
        f"hf_fastpatch: {route} first ran on the {engine} engine\n"
        f"hf_fastpatch: {route}: {pictures} on the {engine} engine\n"
    )


def untimed(text):
    return re.sub(r" in \d+\.\d{3} s$", "", text, flags=re.MULTILINE)


def on_the_path(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def test_every_process_is_switched_on_and_one_says_so(launch, tmp_path):
    (script := tmp_path / "train.py").write_text(
        RESIZE
        + textwrap.dedent("""
        if __name__ == "__main__":
            import multiprocessing, subprocess, sys
            for method in multiprocessing.get_all_start_methods():
                with multiprocessing.get_context(method).Pool(2) as pool:
                    pool.map(resize, range(2))
            if len(sys.argv) == 1:
                subprocess.run([sys.executable, __file__, "again"], check=True)
        """)
    )
    pictures = f"{4 * len(multiprocessing.get_all_start_methods())} images"
    assert untimed(launch(sys.executable, script).stderr) == account("Image.resize", pictures)
    assert not list(tmp_path.glob("hf-fastpatch-*"))


def test_the_line_names_the_engine(launch):
    done = launch(*python(RESIZE + "resize()"), HF_FASTPATCH_ENGINE="portable")
    assert "Image.resize: 1 image left to upstream: the native engine cannot" in done.stderr
    assert "on the native engine" not in done.stderr


@pytest.mark.parametrize(
    "first", ["import qwen_vl_utils", "from hf_fastpatch import FastPatchImageProcessor"]
)
@pytest.mark.sweep(keep_one_in=2)
def test_processors_whatever_is_imported_first(launch, checkpoints, first):
    done = launch(
        *python(f"""
            {first}
            import sys, hf_fastpatch
            from PIL import Image
            from transformers import AutoProcessor, Qwen3VLVideoProcessor
            processor = AutoProcessor.from_pretrained({checkpoints["qwen3_vl"]!r})
            assert type(processor.video_processor) is Qwen3VLVideoProcessor
            print("loaded", file=sys.stderr)
            (record,) = hf_fastpatch.explain(processor.image_processor, Image.new("RGB", (99, 99)))
            assert record.engine == "native"
            processor.image_processor(Image.new("RGB", (99, 99)))
            print(type(processor.image_processor).__name__)
        """)
    )
    assert done.stderr.count("hf_fastpatch") == 2
    assert account(done.stdout.strip(), "1 image") in untimed(done.stderr.split("loaded")[-1])


def test_an_unrelated_process_loads_nothing_more(launch):
    command = python("import json, sys; print(sorted(sys.modules), sys.path)")
    done = launch(*command)
    assert (done.stdout, done.stderr) == (launch(*command, launcher=[]).stdout, "")


def test_nothing_is_said_or_loaded_until_there_is_work(launch):
    code = """
        import sys
        from PIL import Image
        Image.new("RGB", (40, 30)).resize((20, 10))
        assert hasattr(Image.Image.resize, "__wrapped__") and "numpy" not in sys.modules
    """
    assert launch(*python(code)).stderr == ""


def test_the_users_own_sitecustomize_runs_once(launch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, PIL.Image\nsys.runs = getattr(sys, 'runs', 0) + 1"
    )
    code = "resize(); import sys, sitecustomize; print(sys.runs, sitecustomize.__file__)"
    done = launch(*EXEC, *python(RESIZE + code), PYTHONPATH=on_the_path(tmp_path))
    assert done.stdout == f"1 {tmp_path / 'sitecustomize.py'}\n"
    assert untimed(done.stderr) == account("Image.resize", "1 image")


@linux_only
def test_a_python_without_the_package(launch, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    for library in ("PIL", "transformers"):
        (tmp_path / f"{library}.py").write_text("print(__name__)")
    # Keep our folder alone on the path, as the tests may find the package through the rest.
    script = f'cd {tmp_path} && PYTHONPATH="${{PYTHONPATH%%:*}}" bare/bin/python -c "import $0"'
    done = launch("sh", "-c", script, "PIL")
    assert (done.stdout, done.stderr) == ("PIL\n", "")
    done = launch("sh", "-c", script, "PIL, transformers")
    assert done.stdout == "PIL\ntransformers\n"
    assert done.stderr.endswith("bare/bin/python: No module named 'hf_fastpatch'\n")


@pytest.mark.platforms
def test_arguments_and_exit_status_pass_through(launch):
    command = [*python("import sys; print(sys.argv[1:]); sys.exit(7)"), "--help", "--", "a b", ""]
    for launcher in (EXEC, EXEC[:-1]):
        assert launch(*command, launcher=launcher, status=7).stdout == f"{command[3:]}\n"


@linux_only
def test_signals_pass_through(launch, tmp_path):
    command, env = [*EXEC, "sh", "-c", "echo $$; exec sleep 300"], {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | env) as process:
        pid = int(process.stdout.readline())
        process.terminate()
    assert (pid, process.returncode) == (process.pid, -signal.SIGTERM)
    ignored = ["grep", "SigIgn", "/proc/self/status"]
    assert launch(*ignored).stdout == launch(*ignored, launcher=[]).stdout


@linux_only
def test_a_command_that_cannot_run(launch, tmp_path):
    assert "cannot run no-such-tool: No such file" in launch("no-such-tool", status=127).stderr
    assert "Permission denied" in launch(tmp_path, status=126).stderr
    assert "exec needs a command" in launch(status=1).stderr
    assert not list(tmp_path.iterdir())


@linux_only
def test_a_script_without_a_first_line_that_names_its_interpreter(launch, tmp_path):
    # It has the name of a program further down the path, which must not run in its place.
    (script := tmp_path / "true").write_text('printf "%s," "$@"; exit 7')
    script.chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    for name in (script, script.name):
        assert launch(name, "a b", "$0", status=7, PATH=path).stdout == "a b,$0,"


@linux_only
@pytest.mark.parametrize("locale", [[], ["LC_CTYPE=C"], ["LC_CTYPE=C.UTF-8"]], ids=str)
def test_the_environment_gains_only_our_two_variables(launch, locale):
    bare = ["env", "-u", "LANG", "-u", "LC_ALL", "-u", "LC_CTYPE", *locale]
    ours, plain = (
        set(launch("env", "-0", launcher=launcher).stdout.split("\0"))
        for launcher in ([*bare, *EXEC], bare)
    )
    changed = {entry.partition("=")[0] for entry in ours ^ plain}
    assert changed == {"PYTHONPATH", "HF_FASTPATCH_LEDGER"}


@linux_only
@pytest.mark.parametrize("names", ["HUP INT TERM", "PIPE", "XFSZ"])
def test_signals_that_a_script_ignores_stay_ignored(launch, names):
    script = ["sh", "-c", f'trap "" {names}; "$@"; exit', "sh"]
    show = ["grep", "SigIgn", "/proc/self/status"]
    assert launch(*show, launcher=[*script, *EXEC]).stdout == launch(*show, launcher=script).stdout


@windows_only
@pytest.mark.platforms
def test_python_is_that_of_the_active_environment(launch, tmp_path):
    venv.create(tmp_path / "active")
    scripts = tmp_path / "active" / "Scripts"
    code = """
        import sys
        from hf_fastpatch.report.counting import note
        note("A", "native", None, 1, 0.5)
        print(sys.prefix)
    """
    done = launch(
        *["python", "-c", textwrap.dedent(code)],
        launcher=[scripts / "python.exe", *EXEC[1:]],
        PATH=f"{scripts}{os.pathsep}{os.environ['PATH']}",
        PYTHONPATH=str(ROOT),
    )
    assert Path(done.stdout.strip()).samefile(scripts.parent)
    assert untimed(done.stderr) == account("A", "1 image")
    assert not list(tmp_path.glob("hf-fastpatch-*"))


@windows_only
@pytest.mark.platforms
def test_a_batch_file_gets_its_arguments_as_text(launch, tmp_path):
    (folder := tmp_path / "tools (a & b)").mkdir()
    (script := tmp_path / "tool.py").write_text("import sys; print(sys.argv[1:]); sys.exit(7)")
    (folder / "tool.cmd").write_text(f'@"{sys.executable}" "{script}" %*\n')
    path = f"{folder}{os.pathsep}{os.environ['PATH']}"
    words = ["--size=3", "a b", "", "a&b", "a|b", "<a>", "(a)", "!OS!", "a^b", "C:\\a b\\"]
    for name in ("tool", "tool.CMD", folder / "tool"):
        assert launch(name, *words, status=7, PATH=path).stdout == f"{words}\n"
    for word in ("%OS%", 'a"b', "a\nb"):
        done = launch("tool", word, status=126, PATH=path)
        assert not done.stdout and "cmd.exe would not pass" in done.stderr
    assert "cannot run tool: No such file" in launch("tool", status=127).stderr


@windows_only
@pytest.mark.platforms
def test_the_status_of_a_crash_passes_through(launch):
    access_violation = 0xC0000005
    launch(*python(f"import os; os._exit({access_violation - 2**32})"), status=access_violation)
