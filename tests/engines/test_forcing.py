"""A forced engine or instruction set that is missing or misspelt is an error."""

import os
import sys

import pytest
from support import Pil, Video3, noise, ours, picture, run_python

import hf_fastpatch
from hf_fastpatch.cli import main
from hf_fastpatch.engines import choice, engine
from hf_fastpatch.engines.native import core
from hf_fastpatch.tools import verify

FOREIGN = "avx2" if "neon" in core.INSTRUCTION_SETS else "neon"
# The engine, the instruction set, what the installation lacks, and what the error says.
MISTAKES = [
    ("nativ", "", None, "ENGINE=nativ is none of"),
    ("", "avx-2", None, "ISA=avx-2 is not available"),
    ("", FOREIGN, None, "choose from .*scalar"),
    ("portable", FOREIGN, None, "is not available"),
    ("triton", FOREIGN, None, "is not available"),
    ("native", "", "core", "ENGINE=native, but the core is missing"),
    ("", "scalar", "core", "ISA=scalar, but the core is missing"),
    ("portable", "scalar", "core", "the core is missing"),
    ("triton", "", "triton", "Triton is missing"),
    ("triton", "scalar", "triton", "Triton is missing"),
]
CALLS = {
    "forced": engine.forced,
    "images": lambda: ours()(picture()),
    "pillow": lambda: ours(Pil)(picture()),
    "videos": lambda: ours(Video3)(noise(4, 64, 64, 3), do_sample_frames=False),
    "explain": lambda: hf_fastpatch.explain(ours(), picture()),
    "vision_info": lambda: hf_fastpatch.process_vision_info(
        [{"role": "user", "content": [{"type": "image", "image": picture()}]}]
    ),
}


@pytest.fixture(autouse=True)
def forgetful():
    clears = engine._available.cache_clear, choice.choices.clear
    for clear in clears:
        clear()
    yield
    for clear in clears:
        clear()


@pytest.fixture(params=MISTAKES, ids=lambda mistake: "-".join(filter(None, mistake[:3])))
def message(request, monkeypatch):
    name, isa, lacks, message = request.param
    monkeypatch.setenv("HF_FASTPATCH_ENGINE", name)
    monkeypatch.setenv("HF_FASTPATCH_ISA", isa)
    if lacks == "core":
        monkeypatch.setattr(core, "MISSING", "the core is missing")
    if lacks == "triton":
        monkeypatch.setitem(sys.modules, "triton", None)
        monkeypatch.delitem(sys.modules, "hf_fastpatch.engines.triton.kernel", raising=False)
    return message


@pytest.mark.parametrize("call", CALLS)
def test_every_call_refuses(message, call):
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            CALLS[call]()


@pytest.mark.parametrize("command", ["verify", "verify .", "show a.png", "run . -o out"])
def test_every_command_gives_one_error(message, command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("a.png", "b.png"):
        picture().save(name)
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("hf-fastpatch: HF_FASTPATCH_")


@pytest.mark.parametrize("passes", [True, False])
@pytest.mark.parametrize(("variable", "value"), [("ENGINE", "native"), ("ISA", "scalar")])
@pytest.mark.filterwarnings("ignore:.*self-check")
def test_verify_fails_unless_what_was_forced_ran(monkeypatch, capsys, variable, value, passes):
    monkeypatch.setenv(f"HF_FASTPATCH_{variable}", value)
    monkeypatch.setattr(choice, "passes", lambda *_: passes)
    monkeypatch.setattr(verify, "_GENERATED", (2, 3, 90, 130))
    assert main(["verify"]) == int(not passes)
    assert (f"{value} was forced, but the portable" in capsys.readouterr().out) != passes


@pytest.mark.parametrize("name", ["", "native", "portable", "triton"])
def test_checking_what_is_forced_imports_no_torch(name):
    if name == "triton":
        pytest.importorskip("triton")
    code = f"""
        import sys
        from hf_fastpatch.engines.engine import forced

        assert forced() == ({name or None!r}, "scalar") and "torch" not in sys.modules
    """
    run_python(code, env={**os.environ, "HF_FASTPATCH_ENGINE": name, "HF_FASTPATCH_ISA": "scalar"})
