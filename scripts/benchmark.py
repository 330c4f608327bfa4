"""Time whole public calls against upstream's, in turns, and print or store the medians.

python scripts/benchmark.py images
python scripts/benchmark.py --everything --other-python .venv-4.57/bin/python --json results.json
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
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import PIL
import torch
import transformers
from contenders import RESIZERS, Contender, contenders, floor, upstream_of
from workloads import WORKLOADS

from hf_fastpatch.engines import buffers
from hf_fastpatch.engines.native import axes, core, float_axes


def seconds(call: Contender, inputs: Any) -> float:
    start = time.perf_counter()
    call(inputs)
    return time.perf_counter() - start


def _resident(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition(field)[2].split()[0]) * 1024


def inspect(call: Contender, inputs: Any) -> dict[str, Any]:
    """The output's digest, and on Linux the call's peak memory, starting with nothing pooled."""
    call(inputs)
    peak = None
    if sys.platform == "linux":
        gc.collect()
        buffers._idle.clear()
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
    return hashlib.sha1(np.ascontiguousarray(values.numpy()).data).hexdigest()


def serve() -> None:
    """Answer another process's requests, because two versions of transformers cannot share one."""
    print(json.dumps(transformers.__version__), flush=True)
    loaded = None
    for line in sys.stdin:
        action, name, turn = json.loads(line)
        if loaded != (name, turn):
            loaded, call, inputs = (name, turn), upstream_of(name), WORKLOADS[name].inputs(turn)
        print(json.dumps({"time": seconds, "inspect": inspect}[action](call, inputs)), flush=True)


class OtherVersion:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        assert process.stdin and process.stdout
        self.requests, self.answers = process.stdin, process.stdout
        self.label = f"upstream {json.loads(self.answers.readline())}"

    def ask(self, *request: Any) -> Any:
        print(json.dumps(request), file=self.requests, flush=True)
        return json.loads(self.answers.readline())


def measure(name: str, args: argparse.Namespace, other: OtherVersion | None) -> dict[str, Any]:
    workload = WORKLOADS[name]
    inputs = workload.inputs()
    calls = contenders(name, inputs, args.everything)
    rows = {label: inspect(call, inputs) for label, call in calls.items()}
    if other:
        rows[other.label] = other.ask("inspect", name, 0)
    for label in rows.keys() & RESIZERS:
        rows[label]["digest"] = digest(calls["upstream"](rows[label].pop("pictures")))
    expected, output_bytes = rows["upstream"]["digest"], rows["upstream"]["bytes"]
    calls["floor"] = floor(inputs, output_bytes)

    times: dict[str, list[float]] = {label: [] for label in [*rows, "floor"]}
    order = np.random.default_rng(0)
    for turn in range(args.turns * (5 if output_bytes < 30e6 else 1)):
        seed = turn + 1 if workload.new_input_each_turn else 0
        if seed:
            inputs = workload.inputs(seed)
        # Shuffled, so that no contender always finds the caches as another left them.
        for label in order.permutation(list(times)).tolist():
            if seed:
                # The contenders must not share the turn's taps.
                axes.integer_axis.cache_clear()
                float_axes.float_axis.cache_clear()
            if other and label == other.label:
                times[label].append(other.ask("time", name, seed))
            else:
                times[label].append(seconds(calls[label], inputs))

    results = {label: {"ms": round(statistics.median(t) * 1e3, 2)} for label, t in times.items()}
    for label, row in rows.items():
        results[label] |= {"peak_mb": row["peak_mb"], "exact": row["digest"] == expected}
    return {"group": workload.group, "output_mb": round(output_bytes / 1e6, 1), "rows": results}


def scaling(turns: int) -> dict[str, float]:
    """Milliseconds for 16 Alpamayo frames and for ten times as many, both into fresh memory."""
    workload = WORKLOADS["alpamayo-tensor"]
    frames = [frame for turn in range(10) for frame in workload.inputs(turn)]
    call = contenders("alpamayo-tensor", frames, everything=False)["ours"]
    times: dict[int, list[float]] = {16: [], 160: []}
    for _ in range(turns):
        for count, taken in times.items():
            buffers._idle.clear()
            taken.append(seconds(call, frames[:count]))
    return {str(count): round(statistics.median(t) * 1e3, 1) for count, t in times.items()}


@contextmanager
def child(*command: str) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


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


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="workloads or groups (default: all)")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument(
        "--turns", type=int, default=11, help="five times as many for small outputs"
    )
    parser.add_argument("--busy", action="store_true", help="keep another process spinning")
    parser.add_argument("--everything", action="store_true", help="add other engines and libraries")
    parser.add_argument("--other-python", help="one with another version of transformers")
    parser.add_argument("--json", type=Path, help="store this run, beside those of other kinds")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    transformers.logging.set_verbosity_error()
    if args.serve:
        return serve()
    names = [n for n, w in WORKLOADS.items() if not args.names or {n, w.group} & {*args.names}]
    if not names:
        parser.error(f"the workloads are {', '.join(WORKLOADS)}")

    run: dict[str, Any] = {"machine": machine(), "workloads": {}}
    print(run["machine"])
    with ExitStack() as stack:
        other = None
        if args.other_python:
            command = args.other_python, __file__, "--serve", f"--threads={args.threads}"
            other = OtherVersion(stack.enter_context(child(*command)))
        if args.busy:
            stack.enter_context(child(sys.executable, "-c", "while True: pass"))
        for name in names:
            rows = run["workloads"].setdefault(name, measure(name, args, other))["rows"]
            for label, row in rows.items():
                speed_up = rows["upstream"]["ms"] / row["ms"]
                rest = f"{row['peak_mb']} MB, exact: {row['exact']}" if "exact" in row else ""
                print(
                    f"{name:16} {label:29} {row['ms']:8.2f} ms {speed_up:6.2f}x  {rest}", flush=True
                )
    for group in dict.fromkeys(WORKLOADS[name].group for name in names):
        members = [w["rows"] for w in run["workloads"].values() if w["group"] == group]
        mean = statistics.geometric_mean(r["upstream"]["ms"] / r["ours"]["ms"] for r in members)
        print(f"{group}: {mean:.1f}x in geometric mean")
    if args.everything:
        run["scaling_ms"] = scaling(args.turns)
        print("Milliseconds by number of frames:", run["scaling_ms"])
    if args.json:
        runs = json.loads(args.json.read_text()) if args.json.exists() else {}
        runs[f"threads={args.threads}" + (", busy" if args.busy else "")] = run
        args.json.write_text(json.dumps(runs, indent=1) + "\n")


if __name__ == "__main__":
    main()
