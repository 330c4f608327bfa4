"""Output memory for DataLoader workers, which reaches the receiving process without a copy.

torch sends a tensor by copying it into fresh shared memory, which takes longer than making it.
Here a buffer is a file in memory that stays mapped. A lease opens the file anew and locks that
description. The lock travels with the descriptor, and Linux holds it for as long as any process
has it open or mapped, whichever process dies or forks. So a buffer that can be locked is idle.
"""

import mmap
import os
import sys
import threading
import uuid
import weakref
from contextlib import ExitStack
from multiprocessing import reduction
from typing import Any, BinaryIO, NamedTuple

import torch
from torch.multiprocessing import get_sharing_strategy
from torch.multiprocessing.reductions import (
    StorageWeakRef,
    fd_id,
    reduce_storage,
    shared_cache,
    storage_from_cache,
)

POOL_BYTES = 1 << 30
POOL_BUFFERS = 32
_MARK = "_hf_fastpatch_mark"  # an attribute of each of our storages


class _Mark(NamedTuple):
    token: bytes  # names one output in every process that it reaches
    descriptor: int | None  # its lease's, if it has a lease of its own


class Lease(NamedTuple):
    memory: mmap.mmap
    descriptor: int  # to be closed when this process has finished with the memory


class _Buffer:
    def __init__(self, size: int) -> None:
        assert sys.platform == "linux"
        self.size = size
        self._descriptor = os.memfd_create("hf_fastpatch")
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        os.ftruncate(self._descriptor, size)
        self.memory = mmap.mmap(self._descriptor, size)

    def lock(self, files: ExitStack) -> BinaryIO | None:
        """A new description of the file that holds its lock, or None if another does."""
        import fcntl

        file = files.enter_context(open(f"/proc/self/fd/{self._descriptor}", "r+b", 0))  # noqa: SIM115
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        return file


class _Pool:
    def __init__(self) -> None:
        # Off until an output is sent. A collator that concatenates ours gains nothing here.
        self.wanted = False
        self.buffers: list[_Buffer] = []
        self.guard = threading.Lock()

    def lease(self, size: int) -> Lease | None:
        with self.guard, ExitStack() as files:
            too_small = []
            for buffer in sorted(self.buffers, key=lambda buffer: buffer.size):
                if file := buffer.lock(files):
                    if buffer.size >= size:
                        return Lease(buffer.memory, os.dup(file.fileno()))
                    too_small.append(buffer)
            while too_small:
                self.buffers.remove(too_small.pop())
                if self._has_room(size):
                    break
            if not self._has_room(size):
                return None
            buffer = _Buffer(size)
            file = buffer.lock(files)
            if not file or buffer.lock(files):  # a sandbox may only pretend to lock
                return None
            self.buffers.append(buffer)
            return Lease(buffer.memory, os.dup(file.fileno()))

    def _has_room(self, size: int) -> bool:
        held = sum(buffer.size for buffer in self.buffers)
        return len(self.buffers) < POOL_BUFFERS and held + size <= POOL_BYTES


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Pool.__init__(_pool))


def lease(size: int) -> Lease | None:
    """Shared memory of at least this size, or None where private memory is to be used."""
    try:
        return _pool.lease(size) if _pool.wanted else None
    except OSError:  # no /proc, or no descriptors left
        return None


def watch(output: torch.Tensor, lease: Lease | None) -> None:
    """In a worker, have the output sent as its lease; without one, notice that it is sent."""
    if hasattr(os, "memfd_create") and torch.utils.data.get_worker_info():
        _mark(output.untyped_storage(), uuid.uuid4().bytes, lease.descriptor if lease else None)


def _mark(storage: torch.UntypedStorage, token: bytes, descriptor: int | None) -> None:
    setattr(storage, _MARK, _Mark(token, descriptor))
    reduction.ForkingPickler.register(torch.UntypedStorage, _send)


def _send(storage: torch.UntypedStorage) -> Any:
    if not hasattr(storage, _MARK) or get_sharing_strategy() != "file_descriptor":
        return reduce_storage(storage)
    token, descriptor = getattr(storage, _MARK)
    if descriptor is None or storage.is_shared():
        _pool.wanted |= torch.utils.data.get_worker_info() is not None
        descriptor, _ = storage._share_fd_cpu_()  # copies, unless it was received
    return _receive, (reduction.DupFd(descriptor), storage.nbytes(), token)


def _receive(handle: Any, size: int, token: bytes) -> torch.UntypedStorage:
    """Views of one output get one storage, and so one descriptor, however they arrive."""
    descriptor = handle.detach()
    try:
        # torch's own receiver goes by the file alone. It would answer a reused buffer with an
        # earlier batch, if that had since been moved to other memory and so had given up its lock.
        key = token, fd_id(descriptor)
        storage: torch.UntypedStorage | None = storage_from_cache(torch.UntypedStorage, key)
        if storage is None:
            storage = torch.UntypedStorage._new_shared_fd_cpu(descriptor, size)  # type: ignore[attr-defined]
            _mark(storage, token, None)
            shared_cache[key] = StorageWeakRef(storage)
        return storage
    finally:
        os.close(descriptor)
