"""Time whole public calls against upstream's, in turns, and print or store the medians.

python scripts/benchmark.py images calls
python scripts/benchmark.py --allocator default --json results.json
"""

import argparse
import ctypes
import gc
import hashlib
import json
import os
import platform
import re
import statistics
import sys
import tempfile
import time
import warnings
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import PIL
import torch
import transformers
from contenders import RESIZERS, Contender, contenders, floor
from whole_calls import WHOLE_CALLS, measure_whole_call
from workloads import WORKLOADS

from hf_fastpatch import enable
from hf_fastpatch.engines.native import axes, core, float_axes
from hf_fastpatch.processors.fused.settings import settings_cache
from hf_fastpatch.sources import kept_memory

# With these, glibc keeps its memory, so that upstream pays for no page faults, as under tcmalloc.
WARM = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(16 << 30),
    "MALLOC_TOP_PAD_": str(256 << 20),
}


def seconds(call: Contender, inputs: Any) -> float:
    start = time.perf_counter()
    call(inputs)
    return time.perf_counter() - start


def _resident(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition(field)[2].split()[0]) * 1024


def inspect(call: Contender, inputs: Any) -> dict[str, Any]:
    """The output's digest and, with Linux's default allocator, the call's peak memory."""
    call(inputs)
    peak = None
    if sys.platform == "linux" and not WARM.items() <= os.environ.items():
        gc.collect()
        kept_memory._idle.clear()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = _resident("VmRSS:")
        result = call(inputs)
        peak = round((_resident("VmHWM:") - before) / 1e6, 1)
    else:
        result = call(inputs)
    if isinstance(result, list):  # resized pictures, patchified here so that they compare
        return {"peak_mb": peak, "pictures": result}
    return {"peak_mb": peak, "digest": digest(result), "bytes": result.nbytes}


def digest(values: torch.Tensor) -> str:
    return hashlib.sha1(values.contiguous().view(torch.uint8).numpy().data).hexdigest()


def measure(name: str, args: argparse.Namespace) -> dict[str, Any]:
    workload = WORKLOADS[name]
    inputs = workload.inputs()
    calls = contenders(name, inputs, args.everything)

    def switched(label: str) -> AbstractContextManager[object]:
        return enable() if workload.group == "steps" and label != "upstream" else nullcontext()

    rows = {}
    for label, call in calls.items():
        with switched(label):
            rows[label] = inspect(call, inputs)
    for label in rows.keys() & RESIZERS:
        rows[label]["digest"] = digest(calls["upstream"](rows[label].pop("pictures")))
    expected, output_bytes = rows["upstream"]["digest"], rows["upstream"]["bytes"]
    calls["floor"] = floor(inputs, output_bytes)

    times: dict[str, list[float]] = {label: [] for label in [*rows, "floor"]}
    order = np.random.default_rng(0)
    for turn in range(args.turns * (3 if output_bytes < 30e6 else 1)):
        seed = turn + 1 if workload.new_input_each_turn else 0
        if seed:
            inputs = workload.inputs(seed)
        # Shuffled, so that no contender always finds the caches as another left them.
        for label in order.permutation(list(times)).tolist():
            if seed:
                # The contenders must not share the turn's taps and sizes.
                for settings in settings_cache._values.values():
                    settings.derived.clear()
                axes.integer_axis.cache_clear()
                float_axes.float_axis.cache_clear()
            with switched(label):
                times[label].append(seconds(calls[label], inputs))

    results = {label: {"ms": round(statistics.median(t) * 1e3, 2)} for label, t in times.items()}
    for label, row in rows.items():
        results[label] |= {"peak_mb": row["peak_mb"], "exact": row["digest"] == expected}
    return {"group": workload.group, "output_mb": round(output_bytes / 1e6, 1), "rows": results}


def machine() -> dict[str, Any]:
    cpu_info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    model = re.search(r"model name\s*: (.*)", cpu_info)
    return {
        "cpu": model[1] if model else platform.processor(),
        "cores": os.cpu_count(),
        "isa": os.environ.get("HF_FASTPATCH_ISA") or core.INSTRUCTION_SETS[0],
        "python": platform.python_version(),
        **{module.__name__: module.__version__ for module in (torch, transformers, PIL)},
    }


def store(path: Path, kind: str, workloads: dict[str, Any]) -> None:
    """Add the workloads' results to the file's run of this kind."""
    runs = json.loads(path.read_text()) if path.exists() else {}
    run = runs.setdefault(kind, {"workloads": {}})
    run["machine"] = machine()
    run["workloads"] |= workloads
    path.write_text(json.dumps(runs, indent=1) + "\n")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="workloads or groups (default: all)")
    parser.add_argument("--allocator", choices=["warm", "default"], default="warm")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--turns", type=int, default=11, help="more are taken of quick workloads")
    parser.add_argument("--everything", action="store_true", help="add other engines and libraries")
    parser.add_argument("--json", type=Path, help="store this run, beside those of other kinds")
    args = parser.parse_args()
    groups = {name: w.group for name, w in WORKLOADS.items()} | dict.fromkeys(WHOLE_CALLS, "calls")
    args.names = [n for n, group in groups.items() if not args.names or {n, group} & {*args.names}]
    if not args.names:
        parser.error(f"the workloads are {', '.join(groups)}")
    return args


def main() -> None:
    args = arguments()
    if args.allocator == "warm" and not WARM.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], {**os.environ, **WARM})
    torch.set_num_threads(args.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    print(machine())

    measured, speed_ups = {}, dict[str, list[float]]()
    with tempfile.TemporaryDirectory() as folder:
        for name in args.names:
            if name in WHOLE_CALLS:
                measured[name] = measure_whole_call(name, Path(folder), args.turns)
            else:
                measured[name] = measure(name, args)
            rows = measured[name]["rows"]
            for label, row in rows.items():
                speed_up = rows["upstream"]["ms"] / row["ms"]
                rest = ", ".join(f"{key}: {value}" for key, value in row.items() if key != "ms")
                print(
                    f"{name:28} {label:17} {row['ms']:8.2f} ms {speed_up:6.2f}x  {rest}", flush=True
                )
                if label.startswith("ours"):
                    speed_ups.setdefault(f"{measured[name]['group']}, {label}", []).append(speed_up)
    for group, ratios in speed_ups.items():
        print(f"{group}: {statistics.geometric_mean(ratios):.1f}x in geometric mean")
    if args.json:
        store(args.json, f"{args.allocator}, threads={args.threads}", measured)


if __name__ == "__main__":
    main()
