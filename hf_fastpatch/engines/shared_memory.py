"""Reused shared memory, by which a DataLoader's worker sends its tensors to the main process.

torch sends a tensor by copying it into fresh shared memory, whose page faults take longer than our
processing. Here a buffer is a file in memory that stays mapped. A *lease* opens the file anew and
locks that description. The lock travels with the descriptor, and Linux holds it for as long as any
process has it open or mapped, whichever process dies or forks. So a buffer that can be locked is
idle, and a batch that anyone still holds is never overwritten.
"""

import ctypes
import mmap
import os
import sys
import threading
import uuid
import weakref
from contextlib import ExitStack
from multiprocessing import reduction
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from torch.multiprocessing import get_sharing_strategy
from torch.multiprocessing.reductions import (
    StorageWeakRef,
    fd_id,
    reduce_storage,
    shared_cache,
    storage_from_cache,
)

from ..sources.kept_memory import SMALLEST_POOLED

POOL_BYTES, POOL_BUFFERS = 2 << 30, 32
_SPARE_BYTES = 2 << 20  # that a leased buffer may keep unused, beyond a quarter of what is used
_CLOSE_ON_EXEC = 1  # Linux's MFD_CLOEXEC
_MARK = "_hf_fastpatch_mark"  # an attribute of each storage that we have leased or received


class _Mark(NamedTuple):
    token: bytes  # names one storage in every process that it reaches
    descriptor: int | None = None  # of its lease, in the process that holds that
    address: int = 0  # of the leased memory. `share_memory_` moves a storage away from that


def _new_memory_file() -> int:
    """Ask the C library, because conda's builds of Python lack `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None).memfd_create(b"hf_fastpatch", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError("cannot create a file in memory")
    return descriptor


class _Buffer:
    def __init__(self, size: int) -> None:
        assert sys.platform == "linux"
        # Only the pages that are written take memory, so it costs nothing to leave room to grow.
        self.size, self.capacity = size, 2 * size
        self._descriptor = _new_memory_file()
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        os.ftruncate(self._descriptor, self.capacity)
        self.memory = mmap.mmap(self._descriptor, self.capacity)

    def lock(self, files: ExitStack) -> BinaryIO | None:
        """A new description of the file that holds its lock, or None if another does."""
        import fcntl

        file = files.enter_context(open(f"/proc/self/fd/{self._descriptor}", "r+b", 0))  # noqa: SIM115
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        return file

    def lease(self, file: BinaryIO, size: int) -> torch.UntypedStorage:
        assert sys.platform == "linux"
        # Otherwise every buffer would end up as large as the largest batch.
        most = (size + size // 4 + _SPARE_BYTES) // mmap.PAGESIZE * mmap.PAGESIZE
        if self.size > most:
            self.memory.madvise(mmap.MADV_REMOVE, most)
        self.size = min(max(self.size, size), most)
        # Only the storage holds `owner`, and every tensor or array on it holds the storage.
        owner, descriptor = np.ndarray(size, np.uint8, self.memory), os.dup(file.fileno())
        weakref.finalize(owner, os.close, descriptor).atexit = False
        storage = torch.from_numpy(owner).untyped_storage()
        setattr(storage, _MARK, _Mark(uuid.uuid4().bytes, descriptor, storage.data_ptr()))
        return storage


class _Pool:
    def __init__(self) -> None:
        self.buffers: list[_Buffer] = []
        self.guard = threading.RLock()
        self.is_on = False  # until this process, as a worker, calls us
        # Our outputs stay in private memory until one is sent, as most are only concatenated.
        self.sends_outputs = False

    def lease(self, size: int) -> torch.UntypedStorage | None:
        with self.guard, ExitStack() as files:
            idle = []
            # The nearest size goes first, so that small tensors leave the large buffers free.
            for buffer in sorted(
                self.buffers, key=lambda buffer: (buffer.size < size, abs(buffer.size - size))
            ):
                if file := buffer.lock(files):
                    if size <= buffer.capacity and self._has_room(size - buffer.size, 0):
                        return buffer.lease(file, size)
                    idle.append(buffer)
            while idle:  # all of these are too small, so the new buffer replaces the largest
                self.buffers.remove(idle.pop(0))
                if self._has_room(size, 1):
                    break
            if not self._has_room(size, 1):
                return None
            buffer = _Buffer(size)
            file = buffer.lock(files)
            if not file or buffer.lock(files):  # a sandbox may only pretend to lock
                return None
            self.buffers.append(buffer)
            return buffer.lease(file, size)

    def _has_room(self, size: int, buffers: int) -> bool:
        held = sum(buffer.size for buffer in self.buffers)
        return len(self.buffers) + buffers <= POOL_BUFFERS and held + size <= POOL_BYTES


pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Pool.__init__(pool))


def lease(size: int) -> torch.UntypedStorage | None:
    """A storage in a shared buffer. None where the pool is not to be used, or cannot be."""
    if size < SMALLEST_POOLED or not pool.is_on or get_sharing_strategy() != "file_descriptor":
        return None
    try:
        return pool.lease(size)
    except (AttributeError, OSError):  # no `memfd_create`, no /proc, or no descriptors left
        return None


def mark_output(storage: torch.UntypedStorage) -> None:
    """Have a worker notice if it sends this private output of ours as it is."""
    setattr(storage, _MARK, _Mark(uuid.uuid4().bytes))


def is_marked(storage: torch.UntypedStorage) -> bool:
    return hasattr(storage, _MARK)


def _move_into_pool(storage: torch.UntypedStorage) -> None:
    """As torch does, move the storage itself, so that both processes see later writes."""
    if hasattr(storage, "_swap_data_ptr_") and (leased := lease(storage.nbytes())) is not None:
        leased.copy_(storage)
        storage._swap_data_ptr_(leased)
        setattr(storage, _MARK, getattr(leased, _MARK))


def _is_leased(storage: torch.UntypedStorage) -> bool:
    return is_marked(storage) and getattr(storage, _MARK).address == storage.data_ptr()


def send(storage: torch.UntypedStorage) -> tuple[Any, ...]:
    """The reducer by which multiprocessing pickles a storage, in place of torch's."""
    if storage.device.type != "cpu" or get_sharing_strategy() != "file_descriptor":
        return reduce_storage(storage)
    if pool.is_on and not (_is_leased(storage) or storage.is_shared()):
        pool.sends_outputs |= is_marked(storage)
        _move_into_pool(storage)
    if not (is_marked(storage) and storage.nbytes()):
        return reduce_storage(storage)
    token, descriptor, _ = getattr(storage, _MARK)
    if not _is_leased(storage):
        descriptor, _ = storage._share_fd_cpu_()  # copies, unless it was received
    return _receive, (reduction.DupFd(descriptor), storage.nbytes(), token)


def register_reducer() -> None:
    reduction.ForkingPickler.register(torch.UntypedStorage, send)


def _receive(handle: Any, size: int, token: bytes) -> torch.UntypedStorage:
    """Views of one storage get one storage, and so one descriptor, however they arrive."""
    descriptor = handle.detach()
    try:
        # torch's own receiver goes by the file alone. It would answer a reused buffer with an
        # earlier batch, if that had since been moved to other memory and so had given up its lock.
        key = token, fd_id(descriptor)
        storage: torch.UntypedStorage | None = storage_from_cache(torch.UntypedStorage, key)
        if storage is None:
            storage = torch.UntypedStorage._new_shared_fd_cpu(descriptor, size)  # type: ignore[attr-defined]
            setattr(storage, _MARK, _Mark(token))
            register_reducer()  # for a batch that this process passes on
            shared_cache[key] = StorageWeakRef(storage)
        return storage
    finally:
        os.close(descriptor)
