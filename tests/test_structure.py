"""Each room of the package imports only those before it."""

import ast
from importlib.util import resolve_name

import pytest
from support import ROOT

ROOMS = [
    "",
    "report",
    "plan",
    "sources",
    "engines",
    "resize",
    "processors",
    "integrations",
    "hub",
    "cli",
]
MODULES = [
    path.relative_to(ROOT)
    for path in sorted((ROOT / "hf_fastpatch").rglob("*.py"))
    if path.parent.name != "hf_fastpatch" or not path.name.startswith("__")
]


def room(parts):
    return ROOMS.index(parts[1]) if len(parts) > 1 and parts[1] in ROOMS else 0


def imports(path):
    for node in ast.walk(ast.parse((ROOT / path).read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name(
                "." * node.level + (node.module or ""), ".".join(path.parent.parts)
            )
            yield from ([*module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("path", MODULES, ids=str)
def test_imports_go_one_way(path):
    for parts in imports(path):
        # A processor's own methods save it, so publishing is the one thing that they reach for.
        if parts[0] == "hf_fastpatch" and parts[1:3] != ["hub", "publishing"]:
            assert room(parts) <= room(path.parts), parts
        if parts[0] == "transformers":
            assert room(path.parts) >= ROOMS.index("processors"), parts
