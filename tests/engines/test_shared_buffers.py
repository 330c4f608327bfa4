"""A DataLoader worker's outputs travel in reused shared memory, and none is ever overwritten.

Batch n is full of the number n. This file imports no transformers, so that workers spawn quickly.
"""

import io
import os
import platform
import signal
import sys
from multiprocessing import reduction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.multiprocessing as multiprocessing
from torch.utils.data import DataLoader, IterableDataset, default_collate

from hf_fastpatch.common.equality import identical
from hf_fastpatch.engines import shared_memory as shared
from hf_fastpatch.engines.outputs import allocate
from hf_fastpatch.sources import kept_memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
fork = multiprocessing.get_context("fork") if sys.platform == "linux" else None


def make(number, rows=256, dtype=torch.float32):
    return allocate((rows, 1024), dtype, torch.device("cpu")).fill_(number)


def batches(count=24, collate=make, **options):
    options = {"multiprocessing_context": "fork", "timeout": 200, **options}
    return DataLoader(range(count), None, num_workers=1, collate_fn=collate, **options)


def holds(values, number):
    return bool((values == number).all())


def buffer_of(values):
    """The pooled file that a tensor lies in, or None."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= values.data_ptr() < end and "memfd:hf_fastpatch" in line:
            return line.split()[4]
    return None


def assert_reused(buffers):
    pooled = [buffer for buffer in buffers if buffer]
    assert len(set(pooled)) < len(pooled)


def pool_size():
    buffers = shared.pool.buffers
    return len(buffers), sum(buffer.size for buffer in buffers), len(os.listdir("/proc/self/fd"))


@pytest.fixture
def file_system_strategy():
    multiprocessing.set_sharing_strategy("file_system")
    yield
    multiprocessing.set_sharing_strategy("file_descriptor")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_a_few_buffers_serve_an_epoch_of_any_sizes(dtype):
    sizes, seen = [1024 + 64 * (number % 3) for number in range(40)], []
    for number, batch in enumerate(batches(40, lambda n: make(n, sizes[n], dtype))):
        assert holds(batch, number) and batch.dtype == dtype
        assert batch.untyped_storage().nbytes() == sizes[number] * 1024 * dtype.itemsize
        seen.append(buffer_of(batch))
    assert all(seen[4:]) and len(set(seen)) < 20


@pytest.mark.parametrize(
    "keep",
    [
        lambda values: values[5:],
        lambda values: values.numpy()[3:],
        np.from_dlpack,
        lambda values: torch.empty(0).set_(values.untyped_storage()),
    ],
)
def test_views_kept_for_epochs_of_a_persistent_worker(keep):
    loader, kept, seen = batches(12, persistent_workers=True), [], []
    for _ in range(3):
        for number, batch in enumerate(loader):
            seen.append(buffer_of(batch))
            kept += [(keep(batch), number)] * (number % 5 == 4)
    assert_reused(seen)
    assert all(holds(values, number) for values, number in kept)


class Slices(IterableDataset):
    def __iter__(self):
        for number in range(8):
            yield from make(number).chunk(16)


def storages(tensors):
    return len({tensor.untyped_storage().data_ptr() for tensor in tensors})


def test_slices_sent_one_by_one_share_a_storage_and_a_descriptor():
    before = len(os.listdir("/proc/self/fd"))
    kept = list(DataLoader(Slices(), None, num_workers=1, multiprocessing_context="fork"))
    assert all(holds(values, index // 16) for index, values in enumerate(kept))
    assert buffer_of(kept[-1]) and storages(kept) == 8
    assert len(os.listdir("/proc/self/fd")) < before + 8 + 16
    torch.save(kept[-16:], file := io.BytesIO())
    assert file.tell() < 1.1 * sum(values.nbytes for values in kept[-16:])


def test_slices_passed_on_to_a_third_process_share_a_storage():
    inbox, verdict = fork.SimpleQueue(), fork.SimpleQueue()
    fork.Process(
        target=lambda: verdict.put(storages(list(iter(inbox.get, None)))), daemon=True
    ).start()
    for batch in batches(8):
        for values in batch.chunk(4):
            inbox.put(values)
    inbox.put(None)
    assert verdict.get() == 8


def test_outputs_that_the_worker_keeps():
    kept = []

    def collate(number):
        batch = make(number)
        kept.extend([(batch.numpy()[1:], number)] * (number % 5 == 4))
        assert all(holds(*pair) for pair in kept)
        return batch

    assert_reused([buffer_of(batch) for batch in batches(collate=collate)])


def test_a_thread_that_copies_batches_as_pinning_does(monkeypatch):
    seen = []

    def pin_memory(batch, *_):
        seen.append(buffer_of(batch))
        return batch.clone()

    # Real pinning needs an accelerator. Its thread and queues are torch's own here.
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    if torch.__version__.startswith("2.6."):  # which asks about CUDA alone
        cuda = {"is_available": True, "current_device": 0, "set_device": None}
        for name, answer in cuda.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    pinned = list(batches(pin_memory=True))
    assert_reused(seen)
    assert all(holds(batch, number) for number, batch in enumerate(pinned))


def test_batches_passed_on_to_a_third_process():
    inbox, verdict = fork.SimpleQueue(), fork.SimpleQueue()

    def third():
        kept = list(iter(inbox.get, None))
        verdict.put([holds(*pair) and bool(buffer_of(pair[0])) for pair in kept])

    process, seen = fork.Process(target=third, daemon=True), []
    process.start()
    for number, batch in enumerate(batches()):
        seen.append(buffer_of(batch))
        if number % 5 == 4:
            inbox.put((batch, number))
    inbox.put(None)
    assert verdict.get() == [True] * 4
    assert_reused(seen)


def test_a_fork_of_the_receiver():
    finished, seen = fork.Event(), []

    def child(batch):
        sys.exit(0 if finished.wait(200) and holds(batch, 6) else 1)

    for number, batch in enumerate(batches()):
        seen.append(buffer_of(batch))
        if number == 6:
            process = fork.Process(target=child, args=[batch], daemon=True)
            process.start()  # and this process lets go of the batch
    finished.set()
    process.join()
    assert process.exitcode == 0 and seen[6] and seen[6] not in seen[7:]
    assert_reused(seen)


def test_a_fork_of_the_worker_starts_with_no_pool():
    def collate(number):
        batch = make(number)
        if not (child := os.fork()):
            os._exit(len(shared.pool.buffers) + bool(buffer_of(make(-1))))
        assert os.waitpid(child, 0)[1] == 0
        return batch

    assert [buffer_of(batch) for batch in batches(6, collate)][-1]


def test_batches_outlive_a_killed_worker():
    def collate(number):
        return make(number), os.getpid()

    kept = []
    with pytest.raises((RuntimeError, OSError, EOFError)):
        for batch, worker in batches(collate=collate):
            kept.append(batch)
            if len(kept) == 8:
                os.kill(worker, signal.SIGKILL)
                os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)
    assert_reused([buffer_of(batch) for batch in batches(collate=lambda n: make(-n))])
    assert buffer_of(kept[7]) and all(holds(batch, number) for number, batch in enumerate(kept))


def test_a_spawned_worker_and_a_receiver_that_moves_batches(file_system_strategy):
    """The worker has the default strategy. Moving a batch frees its buffer while it is kept."""
    kept, seen = [], []
    for batch in batches(multiprocessing_context="spawn"):
        seen.append(buffer_of(batch))
        kept.append(batch.share_memory_())
    assert_reused(seen)
    assert all(holds(batch, number) for number, batch in enumerate(kept))


def test_the_file_system_strategy_is_left_to_torch(file_system_strategy):
    for number, (batch, (buffers, *_)) in enumerate(batches(6, lambda n: (make(n), pool_size()))):
        assert holds(batch, number) and buffers == 0


def test_outputs_that_the_worker_moves_to_shared_memory_itself():
    kept = list(batches(8, lambda number: make(number).share_memory_().add_(1)))
    assert all(holds(batch, number + 1) for number, batch in enumerate(kept))


@pytest.mark.parametrize(("limit", "value"), [("POOL_BUFFERS", 5), ("POOL_BYTES", 5 << 20)])
def test_a_consumer_that_keeps_everything(monkeypatch, limit, value):
    monkeypatch.setattr(shared, limit, value)
    kept, sizes = zip(*batches(40, lambda number: (make(number), pool_size())), strict=True)
    assert all(holds(batch, number) for number, batch in enumerate(kept))
    buffers, held, descriptors = zip(*sizes, strict=True)
    assert (max(buffers), max(held)) == (5, 5 << 20)
    assert max(descriptors) < descriptors[0] + 25


def test_larger_batches_replace_idle_buffers(monkeypatch):
    monkeypatch.setattr(shared, "POOL_BYTES", 12 << 20)
    seen = []
    for batch, (_, held, _) in batches(30, lambda n: (make(n, 256 + 10 * n), pool_size())):
        assert held <= 12 << 20
        seen.append(buffer_of(batch))
    assert any(seen[-5:])


def foreign(number):
    """A tensor that is not ours, from a worker that has called us."""
    make(0)
    return torch.full((512, 1024), float(number))


def joined(name, tensors, **kwargs):
    """The function is looked up last, because making the first tensor is what patches it."""
    return getattr(torch, name)(tensors, **kwargs)


moves_storages = pytest.mark.skipif(
    not hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="this torch cannot move a storage"
)
COLLATORS = {
    "cat": lambda number: joined("cat", [make(number), make(number, 300)]),
    "stack": lambda number: joined("stack", (make(number), make(number)), dim=1),
    "default": lambda number: default_collate([foreign(number)] * 2),
    "foreign": foreign,
    "numpy": lambda number: torch.from_numpy(foreign(number).numpy() + 0),
    "padded": lambda number: torch.nn.functional.pad(make(number), (0, 8), value=number),
}


@pytest.mark.parametrize("kind", COLLATORS)
def test_any_collators_result_travels_in_reused_memory(kind):
    if kind not in ("cat", "stack", "default") and moves_storages.args[0]:
        pytest.skip(moves_storages.kwargs["reason"])
    seen = []
    for number, (batch, sizes) in enumerate(
        batches(30, lambda n: (COLLATORS[kind](n), pool_size()))
    ):
        assert identical(batch, COLLATORS[kind](number)) and batch.is_shared()
        seen.append((buffer_of(batch), sizes[2]))
    buffers, descriptors = zip(*seen, strict=True)
    assert all(buffers) and len(set(buffers)) < 8
    assert max(descriptors[15:]) <= max(descriptors[:15]) + 6


@pytest.mark.parametrize("name", ["cat", "concat", "concatenate", "stack"])
def test_each_name_for_joining_writes_straight_into_a_shared_buffer(name):
    def collate(_):
        samples = [make(0), make(1)]  # the first of these patches the worker
        joined = getattr(torch, name)(samples, axis=1)
        return joined, shared._is_leased(joined.untyped_storage())

    ((actual, was_leased),), (expected, _) = batches(1, collate), collate(0)
    assert was_leased and identical(actual, expected) and actual.stride() == expected.stride()


def test_a_tensor_like_class_still_recognises_the_joining_function():
    class TensorLike:
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return [function is torch.stack, function in {torch.stack}, function == torch.cat]

    def collate(_):
        make(0)
        return torch.stack([TensorLike()]), torch.cat([TensorLike()])

    ((stacked, concatenated),) = batches(1, collate)
    assert stacked == [True, True, False] and concatenated == [False, False, True]


def test_joining_gives_torchs_strides_types_and_errors():
    def planes(dtype=torch.float32):
        return make(1, 768, dtype).view(2, 16, 32, 768).permute(0, 3, 1, 2)

    def collate(_):
        results = [torch.cat([planes()] * 2), torch.cat([planes(), planes().contiguous()], 1)]
        results += [torch.cat([planes(), planes(torch.bfloat16)]), torch.stack([planes()] * 2, -1)]
        results.append(torch.cat([planes().requires_grad_()] * 2).requires_grad)
        with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
            torch.cat([make(0), make(0).view(-1, 512)])
        return results

    (actual,), expected = batches(1, collate), collate(0)
    assert identical(actual, expected)
    assert [t.stride() for t in actual[:-1]] == [t.stride() for t in expected[:-1]]


@moves_storages
def test_views_of_a_foreign_storage_stay_aliases_within_and_across_batches():
    class Views(IterableDataset):
        def __iter__(self):
            whole = foreign(0)
            yield whole[:300], whole[200:].T
            yield whole[250:], None

    (top, turned), (bottom, _) = DataLoader(
        Views(), None, num_workers=1, multiprocessing_context="fork"
    )
    top[250, 3] = 7
    assert buffer_of(top) and turned[3, 50] == bottom[0, 3] == 7 and turned.stride() == (1, 1024)


def untouched():
    reducer = reduction.ForkingPickler._extra_reducers[torch.UntypedStorage]
    return torch.cat is torch._C._VariableFunctions.cat, reducer


def test_a_worker_that_never_calls_us_and_the_main_process_are_left_alone():
    list(batches(2, COLLATORS["cat"]))
    assert untouched()[0]
    for batch, (is_torchs, _) in batches(3, lambda n: (torch.ones(1 << 20), untouched())):
        assert is_torchs and not buffer_of(batch)


@pytest.mark.parametrize("method", [pytest.param("forkserver", marks=pytest.mark.slow), "spawn"])
def test_workers_that_are_not_forked(method):
    kept = list(batches(6, concatenated, multiprocessing_context=method))
    assert all(holds(batch, number) and buffer_of(batch) for number, batch in enumerate(kept))


def concatenated(number):
    return COLLATORS["cat"](number)


def test_large_batches_need_no_room_in_dev_shm(monkeypatch):
    def refuse_large(storage, share=torch.UntypedStorage._share_fd_cpu_):
        assert storage.nbytes() < 1 << 20, "no space left on device"
        return share(storage)

    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", refuse_large)
    assert all(holds(batch, n) for n, batch in enumerate(batches(8, concatenated, timeout=20)))


def c_library(**functions):
    return lambda _: SimpleNamespace(mallopt=lambda *_: 1, **functions)


def test_a_python_that_lacks_memfd_create(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    assert all(buffer_of(batch) for batch in batches(3, concatenated))


@pytest.mark.parametrize(
    "remove",
    [
        lambda patch: patch.setattr("ctypes.CDLL", c_library()),
        lambda patch: patch.setattr("ctypes.CDLL", c_library(memfd_create=lambda *_: -1)),
        lambda patch: patch.setattr("fcntl.flock", lambda *_: None),
    ],
    ids=["missing", "refused", "locks-do-nothing"],
)
def test_without_the_means_torch_copies(monkeypatch, remove):
    remove(monkeypatch)
    for number, batch in enumerate(list(batches(8))):
        assert holds(batch, number) and not buffer_of(batch)


def test_a_buffer_gives_back_what_a_much_smaller_batch_leaves_unused():
    def taken_by(size):
        torch.empty(0, dtype=torch.uint8).set_(pool.lease(size)).fill_(1)
        (buffer,) = pool.buffers
        assert os.fstat(buffer._descriptor).st_blocks * 512 == buffer.size
        return buffer.size

    pool = shared._Pool()
    assert [taken_by(size << 20) >> 20 for size in (40, 32, 8, 40)] == [40, 40, 12, 40]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_a_worker_that_keeps_its_heap_keeps_no_idle_buffers_besides():
    def collate(number):
        make(number)
        return len(kept_memory._idle)

    assert list(batches(3, collate)) == [0, 0, 0]
    assert collate(0) > 0
