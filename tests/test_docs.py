"""The manual's examples run as printed, and its links lead somewhere."""

import doctest
import inspect
import json
import re
import shlex
import shutil

import pytest
import torch
from support import ROOT, picture, write_mp4
from write_tables import TABLES

import hf_fastpatch
from hf_fastpatch import cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STAND_INS = {"Qwen2.5-VL-3B-Instruct": "qwen2_5_vl", "Qwen3-VL-2B-Instruct": "qwen3_vl"}
MADE_BY = {
    "kept.jsonl": "scan train.jsonl --model my-model -o lengths.parquet --keep kept.jsonl",
    "tensors/": "run photos -o tensors --dtype uint8",
}


def found(pattern):
    return [
        pytest.param(text, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, text in enumerate(re.findall(pattern, page.read_text("utf-8"), re.M | re.S))
    ]


@pytest.fixture
def readers_folder(checkpoints, tmp_path, monkeypatch):
    """A folder named like a Hub id is loaded in its place."""
    monkeypatch.chdir(tmp_path)
    for folder in ("Qwen", "photos"):
        (tmp_path / folder).mkdir()
    for name, kind in STAND_INS.items():
        (tmp_path / "Qwen" / name).symlink_to(checkpoints[kind])
    shutil.copytree(checkpoints["qwen3_vl"], "my-model")
    for name in ("photo.jpg", "photos/one.png"):
        picture(120, 160).save(name)
    row = {"messages": [{"role": "user", "content": "<image>What is it?"}], "images": ["photo.jpg"]}
    (tmp_path / "train.jsonl").write_text(f"{json.dumps(row)}\n" * 3)


def make_the_files_of(code):
    if "clip.mp4" in code:
        write_mp4("clip.mp4")
    for made, command in MADE_BY.items():
        if made in code:
            assert cli.main(command.split()) == 0


@pytest.mark.parametrize("code", found(r"^```python\n(.*?)^```"))
def test_python_examples(readers_folder, code):
    if '"cuda"' in code and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    make_the_files_of(code)
    exec(code, {})


@pytest.mark.parametrize("name", hf_fastpatch.__all__)
def test_docstrings(readers_folder, name):
    """A class needs no `Returns`. Each example imports what it uses, as a reader would."""
    public = getattr(hf_fastpatch, name)
    text = inspect.cleandoc(public.__doc__ or "")
    needed = {"Example"} if inspect.isclass(public) else {"Returns", "Example"}
    if inspect.signature(public).parameters:
        needed.add("Args")
    assert needed <= set(re.findall(r"^(\w+):$", text, re.M))
    make_the_files_of(text)
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed


@pytest.mark.parametrize("arguments", found(r"^hf-fastpatch (?!exec |[^\n]*--push)([^\n]*)"))
def test_commands(readers_folder, arguments):
    assert cli.main(shlex.split(arguments)) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]


@pytest.mark.parametrize("name", TABLES)
def test_the_generated_tables_are_current(name):
    page, table = TABLES[name]
    assert f"<!-- {name} -->\n{table()}\n<!--" in (ROOT / "docs" / page).read_text("utf-8")


def test_no_text_installs_the_package_by_its_name():
    """A project of that name on PyPI would not be ours."""
    folders = ("docs", "hf_fastpatch", "model_cards", "scripts")
    texts = [path for folder in folders for path in (ROOT / folder).rglob("*.*")]
    for path in [*ROOT.glob("*.*"), *texts]:
        if path.suffix in (".md", ".py", ".sh", ".toml"):
            text = path.read_text("utf-8")
            assert not re.search(r"pip install +[\"']?hf.fastpatch|hf-fastpatch\[", text), path
