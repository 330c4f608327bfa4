"""Time `count_tokens`, `scan` and `load_result`.

python scripts/benchmark_lengths.py 100000 1000000    # the numbers of rows to scan
"""

import io
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow
import sample_files as files
import torch
from benchmark import WARM
from pyarrow import parquet
from transformers import AutoProcessor
from whole_calls import checkpoint_in

from hf_fastpatch import cli, count_tokens, load_result, swap_in

_ROWS_IN_A_GROUP, _SAMPLED_ROWS = 10_000, 5_000


def milliseconds(*calls: Callable[[], object], turns: int = 15) -> list[float]:
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(turns):
        for call, taken in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            taken.append(time.perf_counter() - start)
    return [1e3 * statistics.median(taken) for taken in times]


def chat(image: object, words: str = "Describe.") -> list[dict[str, Any]]:
    parts = [{"type": "image", "image": image}, {"type": "text", "text": words}]
    return [{"role": "user", "content": parts}]


def one_photo(folder: Path, model: str) -> None:
    photo = files.saved(files.photo(1440, 1920), folder / "photo.jpg")
    stock, fast = (
        AutoProcessor.from_pretrained(model),
        swap_in(AutoProcessor.from_pretrained(model)),
    )
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    whole, alone, many = milliseconds(
        lambda: stock.apply_chat_template(chat(photo), **options),
        lambda: count_tokens(stock, [chat(photo)]),
        lambda: count_tokens(stock, [chat(photo)] * 100),
    )
    print(f"upstream's call {whole:.1f} ms; count_tokens of one {alone:.2f} ms", end="; ")
    print(f"of a hundred {many / 100:.2f} ms each, {100 * whole / many:.0f}x")

    def loaded(path: Path) -> None:
        values = load_result(path).pixel_values
        values.view(-1)[::1024].sum()  # a file is mapped, and read only when it is used

    for dtype in ("uint8", "float32"):
        cli.main(["run", photo, "--model", model, "-o", str(folder / dtype), "--dtype", dtype])
        stored = partial(loaded, folder / dtype / "photo.jpg.safetensors")
        afresh, load = milliseconds(partial(fast.image_processor, photo), stored)
        print(f"{dtype}: load_result {load:.1f} ms; processing afresh {afresh:.1f} ms")


def write_dataset(path: Path, rows: int) -> None:
    """TRL's layout, with small photos of 200 sizes in the file."""
    photos = []
    for seed in range(200):
        files.photo(96 + seed % 20 * 4, 96 + seed // 20 * 8, seed).save(
            file := io.BytesIO(), "JPEG"
        )
        photos.append({"bytes": file.getvalue()})
    group = [
        {"messages": chat(None, "Describe. " * (i % 9)), "images": [photos[i % 200]]}
        for i in range(_ROWS_IN_A_GROUP)
    ]
    table = pyarrow.Table.from_pylist(group)
    with parquet.ParquetWriter(path, table.schema, use_dictionary=False) as writer:
        for _ in range(-(-rows // _ROWS_IN_A_GROUP)):
            writer.write_table(table)


def floor(path: Path, model: str) -> float:
    """Milliseconds of processor time for a row's reading and its `count_tokens`."""
    processor = swap_in(AutoProcessor.from_pretrained(model))
    for _ in range(2):  # the first turn meets each size
        start = time.process_time()
        rows = next(parquet.ParquetFile(path).iter_batches(_SAMPLED_ROWS)).to_pylist()
        for row in rows:
            row["messages"][0]["content"][0]["image"] = row["images"][0]
        count_tokens(processor, [row["messages"] for row in rows])
    return 1e3 * (time.process_time() - start) / _SAMPLED_ROWS


def _private_megabytes() -> float:
    """Of this process and its workers."""
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in ("self", *children))
    return sum(int(text.partition("Pss_Anon:")[2].split()[0]) for text in rollups) / 1e3


def scan(folder: Path, model: str, rows: int) -> None:
    write_dataset(path := folder / "rows.parquet", rows)
    least, peak, has_ended = floor(path, model), [0.0], threading.Event()

    def watch() -> None:
        while not has_ended.wait(2):
            with suppress(OSError, IndexError):  # a worker has just ended
                peak[0] = max(peak[0], _private_megabytes())

    threading.Thread(target=watch).start()
    before = os.times()
    cli.main(["scan", str(path), "--model", model, "-o", str(folder / f"{rows}.parquet")])
    after = os.times()
    has_ended.set()
    cost = 1e3 * (sum(after[:4]) - sum(before[:4])) / rows
    print(f"{rows:,} rows: {after.elapsed - before.elapsed:.0f} s, {peak[0]:.0f} MB", end="; ")
    print(f"a row takes {cost:.2f} ms of processor time, {cost / least:.2f} times its floor")


def main() -> None:
    if not WARM.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], {**os.environ, **WARM})
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        model = checkpoint_in(folder := Path(name), "qwen3_vl")
        one_photo(folder, model)
        for rows in sys.argv[1:]:
            scan(folder, model, int(rows))


if __name__ == "__main__":
    main()
