"""The package's layout (the order of imports, and the names of classes), and how it is built."""

import ast
import runpy
import sys
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from types import SimpleNamespace
from unittest.mock import Mock, mock_open

import pytest
from support import ROOT

PACKAGES = ["report", "common", "plan", "sources", "engines", "bundle", "processors"]
PACKAGES += ["integrations", "attach", "lengths", "hub", "tools", "cli"]
TREES = {
    path.relative_to(ROOT): ast.parse(path.read_text("utf-8"))
    for path in sorted((ROOT / "hf_fastpatch").glob("*/**/*.py"))
}


def name_of(path):
    return ".".join(path.with_suffix("").parts).removesuffix(".__init__")


def imports(path):
    """Those within functions and those for the type checker count too."""
    for node in ast.walk(TREES[path]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = ".".join(path.parent.parts)
            module = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield name if (name := f"{module}.{alias.name}") in MODULES else module


MODULES = set(map(name_of, TREES))
GRAPH = {name_of(path): set(imports(path)) for path in TREES}


def rank(module):
    return PACKAGES.index(module.split(".")[1])


def test_packages_import_only_those_before_them():
    edges = [(module, other) for module in GRAPH for other in GRAPH[module] & MODULES]
    assert edges and not [edge for edge in edges if rank(edge[1]) > rank(edge[0])]


def test_the_lower_packages_do_not_import_transformers():
    users = [m for m in GRAPH if any(name.split(".")[0] == "transformers" for name in GRAPH[m])]
    assert min(map(rank, users)) >= PACKAGES.index("bundle")


def test_no_files_import_each_other_in_a_cycle():
    TopologicalSorter(GRAPH).prepare()  # raises an error that lists the cycle


def test_no_two_classes_share_a_name():
    nodes = (node for tree in TREES.values() for node in ast.walk(tree))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert not [name for name, count in names.items() if count > 1]


@pytest.fixture
def build(monkeypatch, tmp_path):
    """The command of setup.py that builds the core."""
    setuptools = pytest.importorskip("setuptools")
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(setuptools, "setup", setup := Mock())
    runpy.run_path("setup.py")
    extensions = setup.call_args.kwargs["ext_modules"]
    command = setup.call_args.kwargs["cmdclass"]["build_ext"](setuptools.Distribution())
    command.extensions, command.build_lib = extensions, str(tmp_path)
    return command


@pytest.mark.platforms
@pytest.mark.parametrize(
    ("compiler", "needed"),
    [
        ("msvc", {"/fp:precise"}),
        ("unix", {"-ffp-contract=off"}),
        ("mingw32", {"-ffp-contract=off", "-Wa,-muse-unaligned-vector-move"}),
    ],
)
def test_the_flags_suit_the_compiler(build, compiler, needed):
    build.compiler, build.build_extension = SimpleNamespace(compiler_type=compiler), Mock()
    build.build_extensions()
    (core,) = build.build_extension.call_args.args
    assert needed <= set(core.extra_compile_args)


@pytest.mark.platforms
def test_a_build_without_a_core_says_so_and_removes_an_earlier_one(build, tmp_path, monkeypatch):
    (package := tmp_path / "hf_fastpatch").mkdir()
    for name in ("_core.abi3.so", "_core.pyd", "_core.pyi"):
        (package / name).touch()
    with monkeypatch.context() as patch:
        patch.setattr("builtins.open", opened := mock_open())
        build._go_without(OSError("no compiler"))
    assert opened.call_args.args[0] == ("CONOUT$" if sys.platform == "win32" else "/dev/tty")
    assert "DID NOT COMPILE" in opened().write.call_args.args[0]
    assert [path.name for path in package.iterdir()] == ["_core.pyi"]
