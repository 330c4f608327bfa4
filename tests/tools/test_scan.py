"""`scan`, and `verify` on datasets."""

import io
import json
import multiprocessing
import os
import sys
import tarfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import pytest
from support import ROOT, linux_only, picture, windows_only, write_mp4
from transformers import AutoProcessor

from hf_fastpatch.cli import main
from hf_fastpatch.engines.native.engine import NativeEngine
from hf_fastpatch.lengths import result_file as lengths_file
from hf_fastpatch.tools import scan as scanning
from hf_fastpatch.tools import workers

arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
SIZES = [(300, 400), (500, 300), (280, 900)]
QUESTIONS = ["What is this?", "Où ça ?", "Describe it, please."]


def text(words):
    return {"type": "text", "text": words}


def turns(question, image):
    return [
        {"role": "user", "content": [image, text(question)]},
        {"role": "assistant", "content": [text("A picture.")]},
    ]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data/images").mkdir(parents=True)
    for index, size in enumerate(SIZES):
        picture(*size).save(f"data/images/{index}.jpg")


@pytest.fixture
def model(checkpoints):
    return checkpoints["qwen3_vl"]


@pytest.fixture
def real(model):
    processor = AutoProcessor.from_pretrained(model)

    def lengths(conversation):
        (ids,) = processor.apply_chat_template(conversation, tokenize=True, return_dict=True)[
            "input_ids"
        ]
        return len(ids), sum(i in (processor.image_token_id, processor.video_token_id) for i in ids)

    return lengths


@pytest.fixture
def expected(real):
    images = ({"type": "image", "image": f"data/images/{index}.jpg"} for index in range(3))
    return [real(turns(*pair)) for pair in zip(QUESTIONS, images, strict=True)]


@pytest.fixture
def scan(model):
    def run(*words, status=0, output="out.parquet"):
        assert main(["scan", *words, "--model", model, "-o", output]) == status
        return parquet.read_table(output).to_pylist() if os.path.exists(output) else None

    return run


def counts(rows):
    return [(row["tokens"], row["vision_tokens"]) for row in rows]


def jpeg(index):
    return Path(f"data/images/{index}.jpg").read_bytes()


def sharegpt(question, name):
    said = [("human", f"<image>{question}"), ("gpt", "A picture.")]
    return {"conversations": [{"from": who, "value": what} for who, what in said], "image": name}


LAYOUTS = {
    "parts": lambda q, name: {"messages": turns(q, {"type": "image", "image": name})},
    "openai": lambda q, name: {
        "messages": turns(q, {"type": "image_url", "image_url": {"url": name}})
    },
    "slots": lambda q, name: {"messages": turns(q, {"type": "image"}), "images": [name]},
    "completion": lambda q, name: {
        "prompt": [{"role": "user", "content": q}],
        "completion": [{"role": "assistant", "content": "A picture."}],
        "images": [name],
    },
    "sharegpt": sharegpt,
    "marks": lambda q, name: {
        "messages": [
            {"role": "user", "content": f"<image>{q}"},
            {"role": "assistant", "content": "A picture."},
        ],
        "images": [name],
    },
}


def rows_of(layout, name="images/{}.jpg"):
    return [LAYOUTS[layout](q, name.format(index)) for index, q in enumerate(QUESTIONS)]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write_lines(rows, name="data/a.jsonl"):
    Path(name).write_text(lines(rows), "utf-8")
    return name


def write_tar(name, files):
    with tarfile.open(name, "w:gz" if name.endswith("gz") else "w") as archive:
        for member, content in files.items():
            (info := tarfile.TarInfo(member)).size = len(content)
            archive.addfile(info, io.BytesIO(content))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_in_each_format(scan, expected, layout):
    rows = rows_of(layout)
    write_lines(rows)
    Path("data/b.json").write_text(json.dumps(rows, indent=1))
    table = arrow.Table.from_pylist(rows)
    parquet.write_table(table, "data/c.parquet", row_group_size=2)
    files = {}
    for index, row in enumerate(rows_of(layout, "{}.jpg")):
        files |= {f"in/{index}.jpg": jpeg(index), f"in/{index}.json": json.dumps(row).encode()}
    write_tar("data/d.tar", files)
    write_tar("data/e.tar.gz", files)
    Path("data/dataset_info.json").write_text("{}")
    result = scan("data")
    names = ["a.jsonl", "b.json", "c.parquet", "d.tar", "e.tar.gz"]
    assert [(r["file"], r["row"]) for r in result] == [
        (f"data/{n}", i) for n in names for i in range(3)
    ]
    assert counts(result) == expected * 5 and {row["error"] for row in result} == {None}


def test_parquet_as_datasets_writes_it(scan, expected):
    datasets = pytest.importorskip("datasets")
    rows = [row | {"images": [jpeg(index)]} for index, row in enumerate(rows_of("slots"))]
    images = datasets.Sequence(datasets.Image())
    datasets.Dataset.from_list(rows).cast_column("images", images).to_parquet("data/a.parquet")
    if hasattr(datasets, "Json"):
        features = datasets.Features(messages=datasets.Sequence(datasets.Json()), images=images)
        datasets.Dataset.from_list(rows, features=features).to_parquet("data/b.parquet")
    assert counts(scan("data")) == expected * (1 + hasattr(datasets, "Json"))


def test_media_alone(scan, real, capsys):
    movie = write_mp4("data/images/3.mp4")
    sources = [*(("image", f"data/images/{index}.jpg") for index in range(3)), ("video", movie)]
    wanted = [real([{"role": "user", "content": [{"type": k, k: path}]}]) for k, path in sources]
    Path("data/images/0.json").write_text('{"caption": "beside its picture"}')
    result = scan("data")
    assert counts(result) == wanted and [row["file"] for row in result] == [p for _, p in sources]
    write_lines([{"image": "images/0.jpg", "id": "first"}, {"video": "images/3.mp4"}])
    assert counts(scan("data/a.jsonl", "--overwrite")) == wanted[::3]
    assert "Layout: media alone; columns not used: id" in capsys.readouterr().out
    write_lines([{"image": "images/0.jpg", "frage": "Why?"}])
    assert scan("data/a.jsonl", status=1, output="other.parquet") is None
    assert "--convert" in capsys.readouterr().err


SAVED = {
    "bom": lambda clean: clean.encode("utf-8-sig"),
    "utf-16": lambda clean: clean.encode("utf-16"),
    "crlf": lambda clean: clean.replace("\n", "\r\n").encode(),
    "blank lines": lambda clean: ("\n" + clean.replace("\n", "\n \n")).encode(),
    "capitals": lambda clean: clean.replace('"human"', '"Human "').encode(),
    "no last newline": lambda clean: clean.strip().encode(),
    "windows paths": lambda clean: clean.replace("images/", ".\\\\images\\\\").encode(),
}


def test_files_as_users_save_them(scan, expected):
    rows = rows_of("sharegpt")
    forms = {"jsonl": lines(rows), "json": json.dumps(rows, indent=2, ensure_ascii=False)}
    forms["lines.json"] = lines(rows)
    for how, saved in SAVED.items():
        for suffix, clean in forms.items():
            Path(f"data/{how}.{suffix}").write_bytes(saved(clean))
    assert counts(scan("data")) == expected * len(SAVED) * len(forms)


def test_accents_that_another_system_composed(scan, expected):
    os.rename("data/images/0.jpg", "data/images/\u00e9.jpg")
    assert counts(scan(write_lines([sharegpt(QUESTIONS[0], "images/e\u0301.jpg")]))) == expected[:1]


def test_a_bad_sample_costs_no_other(scan, expected, served, capsys):
    good, url = rows_of("sharegpt")[0], served(Path("data/images/0.jpg").absolute())
    Path("data/cut.jpg").write_bytes(jpeg(0)[:2000])
    bad = {
        "not valid JSON": b'{"conversations": [',
        "not UTF-8": lines(rows_of("sharegpt")[1:2]).strip().encode("cp1252"),
        "not a row": b"7",
        "no conversation": {"id": 4},
        "is from 'bot'": {"conversations": [{"from": "bot", "value": "Hello."}]},
        "there is no file nowhere.jpg": sharegpt("?", "nowhere.jpg"),
        "Windows drive": sharegpt("?", "C:\\data\\0.jpg"),
        "1 image(s), and places for 2": sharegpt("<image>", "images/0.jpg"),
        "--fetch-urls": sharegpt("?", url),
        "is a URL": {"messages": turns("?", {"type": "audio", "audio": f" {url.upper()}"})},
        "no known image format": sharegpt("?", "a.jsonl"),
    }
    rows = [row for each in bad.values() for row in (good, each)] + [sharegpt("?", "cut.jpg")]
    encoded = (row if isinstance(row, bytes) else json.dumps(row).encode() for row in rows)
    Path("data/a.jsonl").write_bytes(b"\n".join(encoded))
    *result, cut = scan("data", status=1)
    assert counts(result) == [expected[0], (None, None)] * len(bad) and cut["error"] is None
    for cause, row in zip(bad, result[1::2], strict=True):
        assert cause in row["error"]
    assert "23 samples in out.parquet; 11 failed" in capsys.readouterr().out
    again = scan("data", "--decode", "--fetch-urls", "--overwrite", status=1)
    assert "truncated" in again[-1]["error"] and again[17]["vision_tokens"] == expected[0][1]


def test_a_damaged_file_costs_no_other(scan, expected):
    rows = rows_of("sharegpt")
    Path("data/a.json").write_text(json.dumps(rows)[:-20])
    Path("data/b.parquet").write_bytes(b"PAR1")
    write_tar("data/c.tar", {"0.jpg": jpeg(0), "1.jpg": jpeg(1), "2.jpg": jpeg(2)})
    Path("data/c.tar").write_bytes(Path("data/c.tar").read_bytes()[: -len(jpeg(2))])
    write_lines(rows, "data/d.jsonl")
    result = scan("data", status=1)
    failed = [row["file"] for row in result if "cannot be read from here on" in str(row["error"])]
    assert failed == ["data/a.json", "data/b.parquet", "data/c.tar"]
    assert counts(result[:2] + result[-3:]) == expected[:2] + expected


def test_other_columns_and_an_unknown_layout(scan, expected, capsys):
    rows = [{"chat": r["messages"], "pics": r["images"]} for r in rows_of("slots", "{}.jpg")]
    assert scan(write_lines(rows), status=1) is None
    assert "its columns are chat, pics" in capsys.readouterr().err
    options = "--messages-column", "chat", "--images-column", "pics", "--media-root", "data/images"
    assert counts(scan("data/a.jsonl", *options)) == expected


def test_the_longer_side_of_a_pair_counts(scan, expected, capsys):
    rows = [
        {"prompt": question, "chosen": "A picture.", "rejected": "No.", "image": f"images/{i}.jpg"}
        for i, question in enumerate(QUESTIONS)
    ]
    rows[1] |= {"chosen": "No.", "rejected": "A picture."}
    rows[2]["score"] = 1
    assert counts(scan(write_lines(rows))) == expected
    assert "Layout: preference pairs; columns not used: score" in capsys.readouterr().out


def test_what_the_template_drops_is_an_error(scan):
    template = "{% for m in messages if m.role == 'user' %}{{ m.content[0].text }}{% endfor %}"
    rows = [{"prompt": "Why?"}, {"prompt": "Why?", "completion": "So."}]
    kwargs = json.dumps({"chat_template": template})
    whole, short = scan(write_lines(rows), "--kwargs", kwargs, status=1)
    assert whole["tokens"] and "leaves out the text of turn 2 (assistant)" in short["error"]


def test_a_function_converts_any_other_layout(scan, expected, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", [*sys.path])
    code = "def convert(row): return [{'user': row['frage'], 'assistant': 'A picture.'}]"
    Path("own_layout.py").write_text(code)
    rows = [{"frage": q, "image": f"images/{i}.jpg"} for i, q in enumerate(QUESTIONS)]
    words = write_lines([*rows, {"id": 1}]), "--convert", "own_layout:convert"
    *good, bad = scan(*words, status=1)
    assert counts(good) == expected and "frage" in bad["error"]
    Path("own_layout.py").write_text(code.replace("A picture.", "Another picture."))
    scan(*words, status=1)
    assert "--overwrite" in capsys.readouterr().err
    assert scan(words[0], "--convert", "own_layout:none", status=1, output="b.parquet") is None
    assert "cannot be imported" in capsys.readouterr().err


def test_frame_lists_beside_video_files(scan, real):
    movie, frames = write_mp4("data/movie.mp4"), ["data/images/0.jpg"] * 8
    videos = [[frames], [movie], [frames, movie], [movie, frames]]
    rows = [{"prompt": "<video>" * len(each), "videos": each} for each in videos]
    a, b, both, swapped = (row["vision_tokens"] for row in scan(write_lines(rows)))
    assert a > 0 and both == swapped == a + b
    assert b == real([{"role": "user", "content": [{"type": "video", "video": movie}]}])[1]
    for option in ("--num-frames", "--max-frames"):
        result = scan("data/a.jsonl", option, "4", "--overwrite", status=1)
        assert [row["vision_tokens"] for row in result[::2]] == [a, None]
        assert "would also drop listed ones" in result[2]["error"]


def test_the_summary_and_the_stamp(scan, expected, capsys):
    lengths = sorted(length for length, _ in expected)
    scan(write_lines(rows_of("parts")), "--max-length", str(lengths[1]))
    printed = capsys.readouterr().out
    assert f"Shortest {lengths[0]}; 50% up to {lengths[1]}; 90% up to {lengths[2]}" in printed
    assert f"1 over {lengths[1]} tokens" in printed and printed.count(" 1 ####") == 3
    stamp = lengths_file.metadata_in(Path("out.parquet"))
    assert stamp["format"] == "hf-fastpatch-lengths/2"
    assert json.loads(stamp["settings"])["processors"][0]["patch_size"] == 16
    smaller = scan("data/a.jsonl", "--max-pixels", "70000", "--overwrite")
    assert max(row["vision_tokens"] for row in smaller) <= 70000 / 32**2


@pytest.mark.parametrize(("release", "version"), [("0.3.0", 1), ("0.4.0", 2)])
def test_the_stored_result_of_each_format(release, version):
    path = ROOT / "tests/stored" / release / "lengths.parquet"
    assert lengths_file.metadata_in(path)["format"] == f"hf-fastpatch-lengths/{version}"
    lines, failures = lengths_file.summary(path, 100)
    assert failures == 1 and "2 samples" in lines[-1] and "1 over 100 tokens" in lines[-1]


def test_without_the_extra_nothing_is_begun(scan, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert scan(write_lines(rows_of("parts")), status=1) is None
    assert ".[data]" in capsys.readouterr().err and not list(Path().glob(".*"))


def test_no_file_is_replaced_unasked(scan, model, capsys):
    first = scan(write_lines(rows_of("parts")), output="data/out.parquet")
    assert scan("data", output="data/out.parquet") == first
    write_lines(rows_of("parts")[:2])
    assert scan("data", status=1, output="data/out.parquet") == first
    assert "--overwrite" in capsys.readouterr().err
    assert main(["scan", "data", "--model", model, "-o", "data/a.jsonl", "--overwrite"]) == 1
    assert Path("data/a.jsonl").read_text("utf-8") == lines(rows_of("parts")[:2])


@pytest.mark.parametrize("source", ["data", "many"])
def test_it_resumes(scan, source, monkeypatch, capsys):
    for name in "ab":
        write_lines(rows_of("marks") * 50, f"data/{name}.jsonl")
    Path("many").mkdir()
    for index in range(300):
        os.link(f"data/images/{index % 3}.jpg", f"many/{index}.jpg")
    whole, add, seen = scan(source, output="whole.parquet"), lengths_file.Journal.add, []

    def interrupted(journal, rows):
        seen.extend(rows)
        add(journal, rows)
        if len(seen) in (64, 214, 256):
            raise KeyboardInterrupt

    monkeypatch.setattr(lengths_file.Journal, "add", interrupted)
    assert scan(source, status=130) is scan(source, status=130) is None
    assert scan(source) == whole and len(seen) == 300
    assert "Resuming after 64 samples" in capsys.readouterr().err
    assert not list(Path().glob(".*"))


def test_it_resumes_in_a_file_that_is_named_twice(scan, monkeypatch):
    words = "data", write_lines([{"prompt": "Hi"}] * 70)
    add, seen = lengths_file.Journal.add, []

    def interrupted(journal, rows):
        seen.extend(rows)
        add(journal, rows)
        if len(seen) == 70 + 64:
            raise KeyboardInterrupt

    monkeypatch.setattr(lengths_file.Journal, "add", interrupted)
    scan(*words, status=130)
    assert [row["row"] for row in scan(*words)] == [*range(70)] * 2


@linux_only
def test_a_sample_that_crashes_its_process(scan, expected, monkeypatch):
    ids_of = scanning.ids_of

    def crashing(processor, messages, *args):
        return os._exit(1) if "ça" in str(messages) else ids_of(processor, messages, *args)

    monkeypatch.setattr(scanning, "ids_of", crashing)
    forking = partial(ProcessPoolExecutor, mp_context=multiprocessing.get_context("fork"))
    monkeypatch.setattr(workers, "ProcessPoolExecutor", forking)
    result = scan(write_lines(rows_of("parts")), status=1)
    assert counts(result) == [expected[0], (None, None), expected[2]]
    assert "crashed" in result[1]["error"]


def test_verify_takes_datasets(model, capsys, monkeypatch):
    rows = [row | {"images": [{"bytes": jpeg(i)}]} for i, row in enumerate(rows_of("slots"))]
    parquet.write_table(arrow.Table.from_pylist(rows), "a.parquet")
    paths = "a.parquet", write_lines(rows_of("sharegpt"))
    assert main(["verify", *paths, "--model", model, "--limit", "5"]) == 0
    assert "5 of 5 identical" in (printed := capsys.readouterr().out) and "template" not in printed
    assert main(["verify", "a.parquet"]) == 0
    assert "only pictures and videos are compared" in capsys.readouterr().out
    write = NativeEngine.write  # the row that is spoilt lies beyond those of any probe
    monkeypatch.setattr(
        NativeEngine, "write", lambda s, p, out: (write(s, p, out), out[200:201].add_(1))
    )
    assert main(["verify", "a.parquet", "--limit", "1"]) == 1
    assert "a.parquet, row 0: DIFFERENT" in capsys.readouterr().out


def test_verify_counts_only_samples_whose_images_it_compared(model, capsys):
    rows = [{"prompt": "What is this?", "photo": {"bytes": jpeg(0)}}, {"prompt": "Hello."}]
    parquet.write_table(arrow.Table.from_pylist(rows), "a.parquet")
    command = ["verify", "a.parquet", "--model", model]
    assert main(command) == 1
    said = capsys.readouterr()
    assert "identical" not in said.out and "no image or video was compared" in said.err
    assert main([*command, "--images-column", "photo"]) == 0
    assert "1 of 2 identical; 1 without an image or video" in capsys.readouterr().out

    assert main(["verify", write_lines([{"messages": turns("Why?", {"type": "image"})}])]) == 1
    assert "0 of 1 identical; 1 FAILED" in capsys.readouterr().out


def test_verify_reads_the_dataset_beside_a_loose_image(capsys):
    rows = [{"prompt": "What is this?", "image": {"bytes": b"broken"}}]
    parquet.write_table(arrow.Table.from_pylist(rows), "data/a.parquet")
    parquet.write_table(arrow.Table.from_pylist([{"score": 1}]), "data/other.parquet")
    assert main(["verify", "data"]) == 1
    assert "3 of 4 identical; 1 FAILED" in capsys.readouterr().out


def test_verify_passes_keywords_to_the_template(model, capsys):
    kwargs = json.dumps({"chat_template": "{{ raise_exception('it arrived') }}"})
    data = write_lines(rows_of("parts"))
    assert main(["verify", data, "--model", model, "--limit", "1", "--kwargs", kwargs]) == 1
    assert "it arrived" in capsys.readouterr().out


@windows_only
@pytest.mark.platforms
def test_windows_with_a_wildcard_many_workers_and_redirected_output(scan, expected):
    Path("data/图.json").write_text(json.dumps([sharegpt(QUESTIONS[0], "images/0.jpg")]))
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252")) as output:
        rows = scan("data/*.json", "--workers", "100", output="图.parquet")
    assert counts(rows) == expected[:1] and rows[0]["file"] == "data\\图.json"
    output.seek(0)
    assert "1 samples in \\u56fe.parquet" in output.read()
