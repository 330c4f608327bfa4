"""The package that an export carries, in an environment that has everything but the package."""

import base64
import io
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import ROOT, linux_only, stand_in_hub
from transformers import AutoImageProcessor

from hf_fastpatch import cli, explain, export
from hf_fastpatch.bundle import loader as remote_code
from hf_fastpatch.bundle import packing as carrying
from hf_fastpatch.engines.native.core import core_file

pytestmark = linux_only
(OWN_CORE,) = carrying._own_core()
HERE = OWN_CORE.split("/")[1]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Its one path file leads to our libraries, but not to their path files or to kornia-rs."""
    folder = tmp_path_factory.mktemp("visitor")
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(word in entry.name for word in ("hf_fastpatch", "deflate", "kornia", ".pth")):
            (site / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


@pytest.fixture
def visit(python, tmp_path):
    shutil.copy(Path(__file__).with_name("visitor.py"), tmp_path)

    def visit(*arguments, **variables):
        env = os.environ | {"HF_HOME": str(tmp_path / "home"), **variables}
        command = [python, "visitor.py", *map(str, arguments)]
        done = subprocess.run(
            command, capture_output=True, text=True, env=env, cwd=tmp_path, timeout=300
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.splitlines()

    return visit


@pytest.mark.slow
def test_from_a_hub_id_then_offline_then_saved_and_moved(visit, checkpoints, tmp_path):
    folder = export(checkpoints["qwen3_vl"], tmp_path / "export")
    with stand_in_hub.serve() as hub:
        hub.repos["me/fast"] = {path.name: path.read_bytes() for path in folder.iterdir()}
        online = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
        assert visit("me/fast", "whole", **online, HF_HUB_DISABLE_TELEMETRY="1") == ["native"]
    (unpacked,) = (tmp_path / "home").rglob("hf_fastpatch/hub/remote_classes.py")
    unpacked.write_text("1 / 0")  # which the next load mends
    assert visit("me/fast", "whole", "save") == ["native"]
    assert visit((tmp_path / "saved").rename(tmp_path / "a new-name.v2"), "whole", "spawn") == [
        "native"
    ]


def test_several_processes_unpack_at_once(tmp_path):
    folder = export("qwen3-vl", tmp_path / "export")
    digest = (folder / "fastpatch.py").read_text().partition('SHA256 = "')[2][:64]

    def unpack(_):
        remote_code._write_files(remote_code.read_archive(folder, digest), tmp_path / "cache")
        return (tmp_path / "cache/hf_fastpatch" / core_file().name).read_bytes()

    with ThreadPoolExecutor(8) as executor:
        cores = set(executor.map(unpack, range(8)))
    assert cores == {core_file().read_bytes()}
    assert {path.suffix for path in (tmp_path / "cache").rglob("*.*")} == {
        ".py",
        ".pyc",
        ".so",
        ".txt",
    }


def test_the_stored_export_of_the_third_form(visit, tmp_path):
    """It was made with --source-only, which is also what a platform without a core gets."""
    (folder := tmp_path / "stored").mkdir()
    for path in (ROOT / "tests/stored/0.3.0/export").iterdir():
        shutil.copy(path, folder / path.name.removesuffix(".txt"))
    engine, warning = visit(folder)
    assert engine == "portable" and "C++ core is missing" in warning
    loaded = AutoImageProcessor.from_pretrained(folder, trust_remote_code=True)
    assert explain(loaded)[0].engine == "native"


@pytest.mark.slow
def test_a_compiled_export_after_one_without_a_core(visit, tmp_path):
    """The first has run by the time that the second is loaded. A worker gets the core too."""
    first = export("qwen3-vl", tmp_path / "first", source_only=True)
    second = export("qwen3-vl", tmp_path / "second")
    assert visit(second, f"after={first}", "spawn") == ["native", "portable"]


def test_a_changed_package_is_never_run(visit, tmp_path):
    folder = export("qwen3-vl", tmp_path / "export")
    package = (folder / carrying.PACKAGE).read_text().replace("AAAA", "AAAB", 1)
    (folder / carrying.PACKAGE).write_text(f"raise SystemExit(9)\n{package}")
    engine, warning = visit(folder)
    assert engine == "upstream" and "SHA-256" in warning
    assert not list((tmp_path / "home").rglob("hf_fastpatch_carried"))


def members(files):
    folder = zipfile.ZipFile(
        io.BytesIO(base64.b64decode(files[carrying.PACKAGE].partition(b"ARCHIVE =")[2]))
    )
    return {name: folder.read(name) for name in folder.namelist()}


def test_it_is_the_same_each_time_and_holds_nothing_of_this_machine():
    files = carrying.code_files()
    assert files == carrying.code_files() and carrying.platforms_in(files) == [HERE]
    for content in (*members(files).values(), files[carrying.LOADER]):
        assert not any(
            os.fsencode(path) in content for path in (ROOT, sys.prefix, f"{Path.home()}/")
        )
    with pytest.raises(ValueError, match="holds the path"):
        carrying._refuse_local_paths({"core": os.fsencode(ROOT / "csrc")})
    source_only = members(carrying.code_files(source_only=True))
    assert [name for name in source_only if not name.endswith(".py")] == [remote_code.REQUIREMENTS]


def test_the_command_and_the_card_say_what_is_compiled(tmp_path, capsys):
    wheel = tmp_path / "hf_fastpatch-1-cp311-abi3-manylinux_2_24_aarch64.manylinux_2_28_aarch64.whl"
    with zipfile.ZipFile(wheel, "w") as writer:
        for name, content in (carrying._sources() | {"hf_fastpatch/_core.abi3.so": b"Arm"}).items():
            writer.writestr(name, content)
    assert cli.main(["export", "qwen3-vl", str(tmp_path / "a"), "--wheel", str(wheel)]) == 0
    for text in (capsys.readouterr().out, (tmp_path / "a/README.md").read_text()):
        assert "holds compiled code" in text and HERE in text and "cp311-abi3-linux-arm64" in text
    assert cli.main(["export", "qwen3-vl", str(tmp_path / "b"), "--source-only"]) == 0
    assert "holds no compiled code" in (tmp_path / "b/README.md").read_text()
    with zipfile.ZipFile(wheel, "a") as writer:
        writer.writestr("hf_fastpatch/later.py", "")
    with pytest.raises(ValueError, match="same commit"):
        export("qwen3-vl", tmp_path / "c", wheels=[wheel])
