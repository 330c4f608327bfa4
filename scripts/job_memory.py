"""Watches the memory and the descriptors of a process and all its descendants, on Linux."""

import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_SECONDS_BETWEEN_SAMPLES = 0.1


class Sample(NamedTuple):
    processes: int
    private: int  # bytes. A page that a fork still shares counts once
    shared: int  # bytes of the open files in memory, whether or not they are mapped
    descriptors: int


def _family(pid: int) -> list[int]:
    children = []
    with suppress(FileNotFoundError, ProcessLookupError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            children += (thread / "children").read_text().split()
    return [pid, *(descendant for child in children for descendant in _family(int(child)))]


def sample(root: int) -> Sample:
    """Pages of libraries are left out, as their share depends on what else the machine runs."""
    family, private, descriptors, files = _family(root), 0, 0, {}
    for pid in family:
        # A process may end, or close a file, while we look.
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
            private += 1024 * int(rollup.partition("Pss_Anon:")[2].split()[0])
            for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                descriptors += 1
                with suppress(FileNotFoundError):
                    if str(descriptor.readlink()).startswith(("/memfd:", "/dev/shm/")):
                        status = descriptor.stat()
                        files[status.st_dev, status.st_ino] = 512 * status.st_blocks
    return Sample(len(family), private, sum(files.values()), descriptors)


def watch(process: subprocess.Popen[bytes]) -> list[Sample]:
    samples = []
    while process.poll() is None:
        samples.append(sample(process.pid))
        time.sleep(_SECONDS_BETWEEN_SAMPLES)
    return samples


def peak(samples: list[Sample]) -> Sample:
    return max(samples, key=lambda sample: sample.private + sample.shared)


def most_descriptors(samples: list[Sample]) -> tuple[int, int]:
    """In the first and in the second half of the time for which every worker was alive."""
    everyone = max(sample.processes for sample in samples)
    counts = [sample.descriptors for sample in samples if sample.processes == everyone]
    return max(counts[: len(counts) // 2]), max(counts[len(counts) // 2 :])
