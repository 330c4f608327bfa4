"""Runs a function on chunks of items, on every core of this machine or on Ray.

The results come in order. Only a few chunks are in flight, so memory does not grow with the input.
"""

import atexit
import gc
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ..lengths.readers import import_optional

Work = Callable[[list[Any]], list[Any]]  # must be picklable, and return one result for each item
_CHUNKS_PER_WORKER = 3
# Python refuses a pool of more than 61 there, and some versions cannot wait for exactly 61.
_MOST_WORKERS_ON_WINDOWS = 60
_RAY_BLOCK_BYTES, _RAY_RETRIES = 1 << 20, 5
_work: list[Work] = []  # in a worker process, this holds the function that it runs


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _start_worker(work: Work) -> None:
    # A forked worker must not collect its parent's garbage. A video decoder's destructor, for one,
    # would wait for threads that only the parent has.
    gc.freeze()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    _work[:] = [work]


def _run_chunk(chunk: list[Any]) -> list[Any]:
    return _work[0](chunk)


def _pool(work: Work, workers: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(work,))


def _one_by_one(work: Work, items: list[Any], on_crash: Callable[[Any], Any]) -> list[Any]:
    """After a crash, retry the items singly, to find any item that kills its worker."""
    results: list[Any] = []
    while len(results) < len(items):
        with _pool(work, 1) as pool:
            try:
                for item in items[len(results) :]:
                    results += pool.submit(_run_chunk, [item]).result()
            except BrokenProcessPool:
                results.append(on_crash(items[len(results)]))
    return results


def on_this_machine(
    work: Work, chunks: Iterator[list[Any]], workers: int, on_crash: Callable[[Any], Any]
) -> Generator[list[Any], None, None]:
    """Yield each chunk's results. An item that kills its worker gets the result of `on_crash`."""
    if sys.platform == "win32":
        workers = min(workers, _MOST_WORKERS_ON_WINDOWS)
    while True:
        sent: deque[list[Any]] = deque()
        futures: deque[Future[list[Any]]] = deque()
        pool = _pool(work, workers)
        try:
            while True:
                for chunk in islice(chunks, _CHUNKS_PER_WORKER * workers - len(sent)):
                    sent.append(chunk)
                    futures.append(pool.submit(_run_chunk, chunk))
                if not sent:
                    return
                yield futures.popleft().result()
                sent.popleft()
        except BrokenProcessPool:
            yield _one_by_one(work, [item for chunk in sent for item in chunk], on_crash)
        finally:
            pool.shutdown(cancel_futures=True)


def _home_for_ray() -> Path:
    """A new folder with links to all that the user's home holds, and a description of the cluster.

    Even with usage statistics off, Ray asks the metadata addresses of three clouds where it runs,
    unless its home has that description. It has no other switch for this.
    """
    home = Path(tempfile.mkdtemp(prefix="hf-fastpatch-home-"))
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}", "utf-8")
    for entry in Path(os.path.expanduser("~")).glob("*"):
        with suppress(OSError):  # the name is taken, or this system does not allow links
            (home / entry.name).symlink_to(entry.absolute())
    return home


def _start_local_cluster(ray: ModuleType) -> None:
    home, variable = _home_for_ray(), "USERPROFILE" if os.name == "nt" else "HOME"
    before, os.environ[variable] = os.environ.get(variable), str(home)
    try:
        # Ray would ask Google's metadata address about any TPU that it found.
        ray.init(
            "local", include_dashboard=False, resources={"TPU": 0}, _node_ip_address="127.0.0.1"
        )
    finally:
        del os.environ[variable]
        if before is not None:
            os.environ[variable] = before
    # Ray reads the file in the background, so the folder must outlast it. These run in reverse.
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    atexit.register(ray.shutdown)


def _connect(address: str) -> ModuleType:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    if address == "local":
        # Without it, Ray listens on the machine's outward address in place of loopback.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    ray = import_optional("ray", "ray")
    if ray.is_initialized():
        return ray
    if address == "local":
        _start_local_cluster(ray)
    else:
        ray.init(address)
    return ray


@lru_cache(maxsize=1)
def _received(reference: object) -> Work:
    """In a Ray worker, fetch the function once, and adopt the environment of its sender."""
    import ray

    environment, work = ray.get(reference)
    os.environ.update(environment)
    torch.set_num_threads(1)
    return pickle.loads(work)


def on_ray(
    work: Work, shards: list[Any], chunks_of: Callable[[Any], Iterable[list[Any]]], address: str
) -> Generator[list[Any], None, None]:
    """Yield each chunk's results. Ray's nodes also run `chunks_of`, and retry any lost work."""
    if not shards:
        return
    ray = _connect(address)
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order, context.enable_progress_bars = True, False
    context.target_max_block_size = _RAY_BLOCK_BYTES  # so that one large file is shared out
    ours = {k: os.environ.get(k, "") for k in ("HF_FASTPATCH_STRICT", "HF_FASTPATCH_OFF")}
    reference = ray.put((ours, pickle.dumps(work)))

    def read(batch: dict[str, Any]) -> Iterator[dict[str, list[bytes]]]:
        for chunk in chunks_of(pickle.loads(batch["item"][0])):
            yield {"item": [pickle.dumps(chunk)]}

    def do(row: dict[str, bytes]) -> dict[str, bytes]:
        return {"item": pickle.dumps(_received(reference)(pickle.loads(row["item"])))}

    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # see pyproject.toml
    items = [{"item": pickle.dumps(shard)} for shard in shards]
    dataset = ray.data.from_items(items, override_num_blocks=min(len(items), 10_000))
    # Ray would fuse two stages with equal resources, and each file would then get only one core.
    dataset = dataset.map_batches(read, batch_size=1, num_cpus=0.5, max_retries=_RAY_RETRIES)
    try:
        for row in dataset.map(do, num_cpus=1, max_retries=_RAY_RETRIES).iter_rows():
            yield pickle.loads(row["item"])
    except ray.exceptions.RayError as error:
        raise OSError(f"Ray gave up, and the same command resumes: {error}") from error
