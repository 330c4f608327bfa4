"""The containers that `scan` reads, without a model."""

import csv
import gzip
import io
import json
from pathlib import Path

import huggingface_hub
import pytest

from hf_fastpatch.lengths import readers
from hf_fastpatch.lengths.readers import JsonLine, ReadFailure, rows_in
from hf_fastpatch.lengths.shards import data_files_in, local_path

TURNS = [{"role": "user", "content": 'Où ça, "là" ;\n]}\\'}]
ROWS = [{"messages": TURNS, "images": [f"{index}.jpg"], "note": "[1]"} for index in range(3)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(rows_in(Path(name)))


def as_csv(delimiter=",", cell=json.dumps):
    cells = [[cell(row["messages"]), cell(row["images"]), row["note"]] for row in ROWS]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([list(ROWS[0]), *cells])
    return text.getvalue()


@pytest.mark.parametrize("buffer", [*range(1, 24), 1 << 20])
def test_an_array_is_split_wherever_its_buffer_ends(buffer, monkeypatch):
    monkeypatch.setattr(readers, "_BUFFER_BYTES", buffer)
    rows = [json.dumps(ROWS[0]), '{"a": NaN, "b": -Infinity}', f'{{"id": {2**64}}}', "-1.5e10"]
    rows += ['{"a": ' + "[" * 20_000 + '"]\\""' + "]" * 20_000 + "}", '"\\ud83d\\ude00"', "[]"]
    assert read("a.json", "[" + " ,\n".join(rows) + "]\n") == list(map(JsonLine, rows))


@pytest.mark.parametrize("end", ["", ",", ', {"a": "b', ', {"a" 1}, {}]', "] and more"])
def test_a_damaged_array_ends_with_a_failure(end):
    first, failure = read("a.json", '[{"a": 1}' + end)
    assert first == JsonLine('{"a": 1}') and "not valid JSON" in failure.cause


def test_gzip():
    lines = "\n".join(map(json.dumps, ROWS))
    for name, text in {"a.jsonl.gz": lines, "a.JSON.GZ": json.dumps(ROWS)}.items():
        assert [json.loads(row.text) for row in read(name, gzip.compress(text.encode()))] == ROWS
    assert read("a.csv.gz", gzip.compress(as_csv().encode())) == ROWS
    assert isinstance(read("b.jsonl.gz", gzip.compress(lines.encode())[:-9])[-1], ReadFailure)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("cell", [json.dumps, repr])
def test_csv_as_spreadsheets_and_pandas_save_it(encoding, delimiter, cell):
    text = f"\r\n{as_csv(delimiter, cell)}{delimiter * 2}\r\n"
    assert read("a.csv", text.encode(encoding)) == ROWS


def test_spaces_in_csv_are_text_unless_the_header_has_them_too():
    assert read("a.csv", "sep=;\nprompt;image\n Hi;a") == [{"prompt": " Hi", "image": "a"}]
    assert read("a.csv", 'image, prompt\na, "Hi, you"') == [{"prompt": "Hi, you", "image": "a"}]


def test_a_bad_csv_row_costs_no_other():
    long = "x" * 200_000
    *bad, good = read("a.csv", f"prompt,images\na,b,c\na\nà,\na,[b\n{long},".encode("cp1252"))
    for row, cause in zip(bad, ["3 cell", "1 cell", "UTF-8", "not valid JSON"], strict=True):
        assert cause in row.cause
    assert good == {"prompt": long, "images": None}
    assert "same name" in read("a.csv", "prompt,prompt\na,b")[0].cause
    assert isinstance(read("a.csv", 'prompt\n"a\nb\n')[0], ReadFailure)


def test_a_folder_leaves_out_labels_and_caches():
    datasets = pytest.importorskip("datasets")
    split = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(test=split.select([2]), train=split).save_to_disk("saved")
    datasets.load_from_disk("saved").map(lambda _: {"more": 1})
    assert list(Path("saved").glob("*/cache-*.arrow"))
    Path("saved/labels.csv").write_bytes(b"image,label\n0.jpg,caf\xe9\n")
    Path("saved/valid.csv").write_bytes(as_csv().encode())
    rows = [row for path in data_files_in(Path("saved")) for row in rows_in(path)]
    assert rows == ROWS[2:] + ROWS * 2


def test_only_a_name_that_is_no_path_goes_to_the_hub(monkeypatch):
    def download(name, repo_type):
        if (name, repo_type) != ("owner/set-1.5", "dataset"):
            raise OSError("not found")
        return "snapshot"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    Path("data").mkdir()
    assert local_path(Path("owner/set-1.5")) == Path("snapshot")
    for name in ("data", "data/typo", "typo", "typo/a.jsonl", "typo/a.jpg", "a/b/c", "../a", "/a"):
        assert local_path(Path(name)) == Path(name)
    with pytest.raises(FileNotFoundError, match="no such file or folder, and the Hub says: not"):
        local_path(Path("owner/typo"))
