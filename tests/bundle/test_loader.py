"""Which code an export's loader picks, for each Python, library and other copy that it can meet."""

import ast
import os
import sys
import sysconfig
import tempfile
import warnings
import zipfile
from importlib import metadata
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import transformers
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import linux_only

from hf_fastpatch import __version__
from hf_fastpatch.bundle import loader as remote_code
from hf_fastpatch.bundle import packing as carrying
from hf_fastpatch.engines.native import core

pytestmark = linux_only
PLATFORM = remote_code.platform_name()
ENTRY_POINT = "hf_fastpatch.hub.remote_classes"


@pytest.fixture(scope="module")
def files():
    return carrying.code_files()


@pytest.fixture
def loader(files, tmp_path, monkeypatch):
    """A loader that has not run yet. It finds no package, and only records what it would import."""
    (tmp_path / carrying.PACKAGE).write_bytes(files[carrying.PACKAGE])
    module = ModuleType("fastpatch")
    module.__file__ = str(tmp_path / carrying.LOADER)
    exec(Path(remote_code.__file__).read_text(), vars(module))
    module.VERSION = __version__
    module.SHA256 = files[carrying.LOADER].decode().partition('SHA256 = "')[2][:64]
    module.imported, module.specs = [], {}
    module.importlib = SimpleNamespace(import_module=lambda n: module.imported.append(n) or n)
    module.find_spec = module.specs.get
    module.compileall = SimpleNamespace(compile_dir=lambda *args, **kwargs: None)
    module.sys = SimpleNamespace(**{**vars(sys), "path": []})
    monkeypatch.setattr(transformers.utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    return module


def load(loader):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return loader._load_package(), [str(warning.message) for warning in caught]


def assert_upstream_runs(loader, *words):
    package, (message,) = load(loader)
    assert package is None and not loader.imported and not loader.sys.path
    assert all(word in message for word in ("transformers' own code runs", *words)), message


def become(loader, minor=11, free_threaded=False, implementation="cpython", bits=64):
    loader.sys.version_info, loader.sys.maxsize = (3, minor, 2), 2 ** (bits - 1) - 1
    loader.sys.implementation = SimpleNamespace(name=implementation)
    loader.sysconfig = SimpleNamespace(get_config_var={"Py_GIL_DISABLED": free_threaded}.get)


def with_libraries(loader, **versions):
    actual = loader._version_of
    loader._version_of = lambda name: versions.get(name.replace("-", "_"), actual(name))


def with_copy(loader, folder, version, entry_point=ENTRY_POINT):
    """Another copy of the package lies in `folder`."""

    def import_module(name):
        loader.imported.append(name)
        if name == "hf_fastpatch":
            return SimpleNamespace(__version__=version)
        if not entry_point:
            raise ModuleNotFoundError("No module named 'hf_fastpatch.hub'")
        return entry_point

    origin = str(folder / "hf_fastpatch/__init__.py")
    loader.specs["hf_fastpatch"] = ModuleSpec("hf_fastpatch", None, origin=origin)
    loader.importlib.import_module = import_module


def requirements():
    return [Requirement(line) for line in carrying._requirements().decode().splitlines()]


def test_a_supported_environment_gets_the_core(loader):
    assert load(loader) == (ENTRY_POINT, [])
    (folder,) = loader.sys.path
    assert list(Path(folder).glob("hf_fastpatch/_core*.so"))


def test_the_loader_is_valid_python_3_9(files):
    assert ast.parse(files[carrying.LOADER], feature_version=(3, 9)).body


def test_the_requirements_are_the_packages_own():
    stated = {each.name: each.specifier for each in requirements()}
    assert stated.pop("python") == metadata.metadata("hf-fastpatch")["Requires-Python"]
    declared = map(Requirement, metadata.requires("hf-fastpatch"))
    assert stated == {r.name: r.specifier for r in declared if "extra" not in str(r.marker)}


def test_a_visitor_has_every_library_that_the_loader_insists_on():
    """The card names four libraries. Any other needs a marker, and the package runs without it."""
    named = ["transformers", "torch", "torchvision", "pillow"]
    implied = [Requirement(line) for name in named for line in metadata.requires(name) or ()]
    present = {"python", *named, *(canonicalize_name(r.name) for r in implied if not r.marker)}
    assert {canonicalize_name(r.name) for r in requirements() if not r.marker} <= present


def test_an_old_python(loader):
    become(loader, minor=9)
    assert_upstream_runs(loader, "python>=3.", "found 3.9.2")


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("torch", "2.1.0+cu121"),
        ("pillow", "9.5.0"),
        ("transformers", "6.0.0.dev0"),
        ("torchvision", None),
    ],
)
def test_an_unsupported_library(loader, name, version):
    with_libraries(loader, **{name: version})
    assert_upstream_runs(loader, f"needs {name}", f"(found {version or 'none'})")


def test_a_prerelease_and_a_missing_optional_library_are_fine(loader):
    optional = {each.name.replace("-", "_"): None for each in requirements() if each.marker}
    with_libraries(loader, torch="2.99.0a0+git1", **optional)
    assert load(loader) == (ENTRY_POINT, [])


def test_another_kind_of_python(loader):
    become(loader, minor=13, implementation="pypy")
    assert_upstream_runs(loader, "no build of it for pypy 3.13.2")


@pytest.mark.parametrize("python", [{"minor": 10}, {"minor": 12}, {"free_threaded": True}])
def test_another_python_gets_the_source_and_only_a_core_that_fits(loader, python):
    (own,) = carrying._own_core()
    become(loader, **python)
    with_libraries(loader, python="3.11.2")  # the range of versions has a test of its own
    assert load(loader) == (ENTRY_POINT, [])
    fits = {10: "cp310-cp310", 12: "cp311-abi3"}.get(python.get("minor"), "cp311-cp311t")
    cores = list(Path(*loader.sys.path).glob("hf_fastpatch/_core*.so"))
    assert len(cores) == own.startswith(f"cores/{fits}-")


@pytest.mark.parametrize(("minor", "free_threaded"), [(10, False), (14, True)])
def test_a_clone_with_another_pythons_core_exports_none(monkeypatch, minor, free_threaded):
    spec = ModuleSpec("hf_fastpatch._core", None, origin="hf_fastpatch/_core.abi3.so")
    monkeypatch.setattr(core, "find_spec", lambda _: spec)
    monkeypatch.setattr(core, "sys", SimpleNamespace(version_info=(3, minor)))
    monkeypatch.setattr(core, "sysconfig", SimpleNamespace(get_config_var=lambda _: free_threaded))
    with pytest.raises(ValueError, match="no compiled core"):
        carrying.code_files()


@pytest.mark.parametrize(
    ("python", "expected"),
    [
        ({"minor": 9}, None),
        ({"minor": 10}, "cp310-cp310"),
        ({"minor": 11}, "cp311-abi3"),
        ({"minor": 13}, "cp311-abi3"),
        ({"minor": 13, "free_threaded": True}, "cp313-cp313t"),
        ({"minor": 14, "free_threaded": True}, None),
        ({"implementation": "pypy"}, None),
        ({"bits": 32}, None),
    ],
)
def test_a_core_goes_only_to_a_python_that_it_was_built_for(loader, tmp_path, python, expected):
    with zipfile.ZipFile(tmp_path / "archive.zip", "w") as archive:
        archive.writestr("hf_fastpatch/__init__.py", "")
        archive.writestr("cores/cp39-abi3-darwin-arm64/_core.abi3.so", "another platform")
        for abi in ("cp310-cp310", "cp311-abi3", "cp313-cp313t"):
            archive.writestr(f"cores/{abi}-{PLATFORM}/_core.so", abi)
        become(loader, minor=12)
        loader._unpack(archive)  # another Python has used the same cache
        become(loader, **python)
        cores = [path.read_text() for path in loader._unpack(archive).rglob("*.so")]
    assert cores == ([expected] if expected else [])


def test_the_tag_of_each_core(tmp_path, monkeypatch):
    sources, name = carrying._sources(), "_core.cpython-313t-x86_64-linux-gnu.so"
    wheel = tmp_path / "hf_fastpatch-1-cp313-cp313t-manylinux_2_28_x86_64.whl"
    with zipfile.ZipFile(wheel, "w") as writer:
        for member, content in (sources | {f"hf_fastpatch/{name}": b"Core"}).items():
            writer.writestr(member, content)
    assert carrying._core_of_wheel(wheel, sources) == {
        f"cores/cp313-cp313t-linux-x86_64/{name}": b"Core"
    }
    renamed = wheel.rename(tmp_path / wheel.name.replace("cp313t", "abi3"))
    with pytest.raises(ValueError, match="for another Python"):
        carrying._core_of_wheel(renamed, sources)
    (own,) = carrying._own_core()
    assert ("-abi3-" in own) == own.endswith(".abi3.so")
    monkeypatch.setattr(carrying, "_installed_tags", list)  # no wheel vouches for other Pythons
    (own,), python = carrying._own_core(), f"cp{sysconfig.get_config_var('py_version_nodot')}"
    assert own.startswith(f"cores/{python}-{python}")


def test_an_installed_package_is_used_through_two_names(loader, tmp_path):
    """Published exports rely on these, and on the entry point's `attribute_of`."""
    with_copy(loader, tmp_path / "site-packages", "99.0")
    assert load(loader) == (ENTRY_POINT, [])
    assert loader.imported == ["hf_fastpatch", ENTRY_POINT] and not loader.sys.path


@pytest.mark.parametrize(("version", "entry_point"), [("0.2.0", None), ("0.3.0", ENTRY_POINT)])
def test_an_older_installed_package(loader, tmp_path, version, entry_point):
    loader.VERSION = "0.9.0"
    with_copy(loader, tmp_path / "site-packages", version, entry_point)
    package, (message,) = load(loader)
    assert package == entry_point and "No module" not in message
    assert f"0.9.0, but {version} is installed" in message and "upgrade" in message


@pytest.mark.parametrize("place", ["site-packages", "hf_fastpatch_carried/other"])
def test_each_export_is_checked_whatever_is_loaded_already(loader, tmp_path, place):
    with_copy(loader, tmp_path / place, __version__)
    loader.SHA256, loader.time = "0" * 64, SimpleNamespace(sleep=lambda seconds: None)
    assert_upstream_runs(loader, "SHA-256")


def test_another_exports_copy_is_not_used_on_an_unsupported_python(loader, tmp_path):
    with_copy(loader, tmp_path / "hf_fastpatch_carried/other", __version__)
    become(loader, minor=9)
    assert_upstream_runs(loader, "found 3.9.2")


@pytest.mark.parametrize("same_source", [True, False])
def test_a_core_is_added_only_to_its_own_source(loader, tmp_path, same_source):
    other, added = tmp_path / "hf_fastpatch_carried/other", []
    remote_code._write_files(remote_code.read_archive(tmp_path, loader.SHA256), other)
    if not same_source:
        (other / "hf_fastpatch/hub/presets.py").write_text("")
    with_copy(loader, other, __version__, entry_point := SimpleNamespace(add_core=added.append))
    package, messages = load(loader)
    assert package is entry_point and len(added) == same_source
    assert ["without a compiled core" in m for m in messages] == [True] * (not same_source)


def test_an_unwritable_cache_costs_one_private_folder(loader, tmp_path, monkeypatch):
    (tmp_path / "modules").write_text("Even root cannot make a folder in a file.")
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    assert load(loader) == load(loader) == (ENTRY_POINT, [])
    (private,) = temporary.iterdir()
    assert loader.sys.path == [str(*private.iterdir())] * 2

    loader.sys.path.clear()
    loader.imported.clear()
    private.chmod(0o777)
    assert_upstream_runs(loader, "not a private folder")
    private.chmod(0o700)
    private.symlink_to(private.rename(tmp_path / "elsewhere"))
    assert_upstream_runs(loader, "not a private folder")
    private.unlink()
    other = os.geteuid() + 1  # a user who finds that someone else has made their folder
    (tmp_path / "elsewhere").rename(temporary / f"hf_fastpatch_carried-{other}")
    monkeypatch.setattr(os, "geteuid", lambda: other)
    assert_upstream_runs(loader, "not a private folder")
