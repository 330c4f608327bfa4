"""`scan --keep`, the summary's errors, and what release 0.3.0 left behind."""

import json
import os
import tarfile
from pathlib import Path

import huggingface_hub
import pytest
from support import picture

from hf_fastpatch.cli import commands, main
from hf_fastpatch.lengths import result_file
from hf_fastpatch.tools import scan as scanning

arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")


def row(words, **more):
    return {"messages": [{"role": "user", "content": words}], **more}


def write(name, *rows):
    Path(name).write_text("\n".join(r if isinstance(r, str) else json.dumps(r) for r in rows))


def read(name):
    if name.endswith(".parquet"):
        return parquet.read_table(name).to_pylist()
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


@pytest.fixture
def scan(checkpoints, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    write("data/a.jsonl", row("Hi"))
    options = "--model", checkpoints["qwen3_vl"], "-o", "out.parquet", "--workers", "1"
    return lambda *words: main(["scan", *words, *options])


@pytest.mark.parametrize("name", ["kept.jsonl", "kept.parquet"])
def test_the_rows_that_fit_are_kept_in_order(scan, name):
    good = [row("é" * (index % 9 + 1), id=index) for index in range(140)]
    good[69]["late"] = {"key": 1}
    deep = '{"messages": ' + "[" * 20_000 + "]" * 20_000 + "}"
    write("data/a.jsonl", deep, "{broken", row("long " * 99), *good[:70])
    Path("data/b.parquet").write_bytes(b"PAR1")
    stale = [each | {"num_tokens": 1} for each in [row("long " * 99, id=0), *good[70:139]]]
    parquet.write_table(arrow.Table.from_pylist(stale), "data/c.parquet")
    write("data/d.json", f"[{deep}, {json.dumps(good[139], indent=1)}]")
    assert scan("data", "--max-length", "90", "--keep", name) == 1
    result = read("out.parquet")
    assert "nested too deeply" in result[0]["error"] and result[0]["error"] == result[-2]["error"]
    lengths = [each["tokens"] for each in result if (each["tokens"] or 91) <= 90]
    absent = {"late": None} if name.endswith(".parquet") else {}
    wanted = [absent | each | {"num_tokens": n} for each, n in zip(good, lengths, strict=True)]
    assert read(name) == wanted
    assert scan("data", "--max-length", "1", "--keep", f"no-{name}") == 1 and not read(f"no-{name}")


def test_a_saved_dataset_keeps_its_images(scan, capsys):
    datasets = pytest.importorskip("datasets")
    saved = datasets.Dataset.from_list([row("<image>Hi", images=[picture(64, 96)])])
    saved.save_to_disk("saved")
    assert scan("saved", "--keep", "kept.jsonl") == 1 and ".parquet file" in capsys.readouterr().err
    assert sorted(os.listdir()) == ["data", "out.parquet", "saved"]
    assert scan("saved", "--keep", "kept.parquet") == 0
    (kept,) = datasets.Dataset.from_parquet("kept.parquet", cache_dir="cache")
    assert kept["images"][0].tobytes() == saved[0]["images"][0].tobytes()
    assert kept["num_tokens"] == read("out.parquet")[0]["tokens"]


def test_media_files_and_tars(scan):
    picture(64, 96).save("0.jpg")
    with tarfile.open("a.tar", "w") as archive:
        archive.add("0.jpg")
    assert scan("0.jpg", "a.tar", "--keep", "kept.parquet") == 0
    empty = {"image": None, "__key__": None, "jpg": None}
    empty["num_tokens"] = read("out.parquet")[0]["tokens"]
    packed = {"__key__": "0", "jpg": Path("0.jpg").read_bytes()}
    assert read("kept.parquet") == [empty | {"image": "0.jpg"}, empty | packed]


def test_mixed_types_need_json_lines(scan, capsys):
    write("data/a.jsonl", row("Hi", id=2**64), row("Hi", id="\ud83d"))
    assert scan("data", "--keep", "kept.parquet") == 1 and ".jsonl file" in capsys.readouterr().err
    assert scan("data", "--keep", "kept.jsonl") == 0 and not Path("kept.parquet").exists()
    assert [each["id"] for each in read("kept.jsonl")] == [2**64, "\ud83d"]


def test_no_input_or_other_file_is_replaced(scan, capsys):
    os.link("data/a.jsonl", "link.jsonl")
    write("other.jsonl", row("Mine"))
    refusals = {
        "data/a.jsonl --overwrite --keep data/a.jsonl": "is an input",
        "data --overwrite --keep link.jsonl": "is an input",
        "data --keep data/new.jsonl": "scanned folder",
        "data --keep out.parquet": "both name",
        "data --keep kept.csv": ".jsonl or .parquet",
        "data --keep other.jsonl": "--overwrite",
    }
    for words, cause in refusals.items():
        assert scan(*words.split()) == 1 and cause in capsys.readouterr().err
    assert read("data/a.jsonl") == [row("Hi")] and read("other.jsonl") == [row("Mine")]
    assert not Path("out.parquet").exists()


def test_nothing_is_kept_of_data_that_changed(scan, monkeypatch, capsys):
    def summary(*args):
        write("data/a.jsonl", row("Much longer"))
        return result_file.summary(*args)

    monkeypatch.setattr(commands, "summary", summary)
    assert scan("data", "--keep", "kept.jsonl") == 1 and "changed" in capsys.readouterr().err
    assert not Path("kept.jsonl").exists()


def test_a_dataset_on_the_hub(scan, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: "data")
    assert scan("owner/name", "--keep", "kept.jsonl") == 0
    assert read("kept.jsonl") == [row("Hi", num_tokens=read("out.parquet")[0]["tokens"])]


def test_errors_are_grouped_by_cause(scan, capsys):
    missing = (row("<image>", images=[name]) for name in ("a.jpg", "my cat.png", "b/7"))
    write("data/a.jsonl", "{cut", *missing, '{"a": }', row("Hi"))
    assert scan("data") == 1
    _layout, _rule, first, second, *rest = capsys.readouterr().out.splitlines()
    assert first.startswith("3 failed like data/a.jsonl, row 1: there is no file a.jpg")
    assert second.startswith("2 failed like data/a.jsonl, row 0: it is not valid JSON")
    assert "found only with --decode" in "".join(rest) and "failed like" not in "".join(rest)
    assert scan("data", "--decode", "--overwrite") == 1
    assert "--decode" not in capsys.readouterr().out


def test_a_scan_in_the_first_format_is_neither_reused_nor_resumed(scan, monkeypatch, capsys):
    with monkeypatch.context() as earlier:
        earlier.setattr(scanning, "FORMAT", "hf-fastpatch-lengths/1")
        assert scan("data") == 0
    assert scan("data", "--keep", "kept.jsonl") == 1 and "--overwrite" in capsys.readouterr().err
    assert not Path("kept.jsonl").exists()
    os.renames("out.parquet", ".out.parquet.partial/000000000.parquet")
    assert scan("data") == 0 and "Resuming" not in capsys.readouterr().err
    assert len(read("out.parquet")) == 1


@pytest.mark.parametrize("name", ["kept.jsonl", "kept.parquet"])
def test_a_value_that_cannot_be_read_costs_only_its_row(scan, name):
    prompts = arrow.array([b"first", b"\xff", b"long " * 99, b"last"]).view(arrow.string())
    parquet.write_table(arrow.table({"prompt": prompts}), "data/a.parquet")
    parquet.write_table(arrow.table({"prompt": ["next"] * 4}), "data/b.parquet")
    assert scan("data/a.parquet", "data/b.parquet", "--max-length", "90", "--keep", name) == 1
    assert [each["prompt"] for each in read(name)] == ["first", "last", *["next"] * 4]
