"""Time whole jobs, or weigh their memory, with and without `hf-fastpatch exec`.

python scripts/benchmark_jobs.py loader long-h264
python scripts/benchmark_jobs.py --allocator warm --json results.json
python scripts/benchmark_jobs.py --memory
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import job_memory
import torch
import transformers
from pages import table
from whole_jobs import GROUPS, MEMORY_JOBS, Measured

JOBS = {name: job for group in GROUPS.values() for name, job in group.items()}
SIDES = {"upstream": [], "ours": [sys.executable, "-m", "hf_fastpatch", "exec", "--"]}


def run_here(args: argparse.Namespace) -> None:
    """One side's process. It does not import hf_fastpatch: `exec` is the only difference."""
    torch.set_num_threads(1)
    if args.memory:
        results: list[Any] = [MEMORY_JOBS[name].drain(args.folder) for name in args.names]
    else:
        results = [JOBS[name].time(args.folder) for name in args.names]
    args.results.write_text(json.dumps(results))


def run_side(
    side: str, names: list[str], args: argparse.Namespace
) -> tuple[list[Any], list[job_memory.Sample]]:
    from benchmark import WARM

    environment = os.environ | (WARM if args.allocator == "warm" else {})
    with tempfile.NamedTemporaryFile() as results:
        command = [*SIDES[side], sys.executable, __file__, *names, *["--memory"] * args.memory]
        command += ["--folder", str(args.folder), "--results", results.name]
        with subprocess.Popen(command, env=environment, stdout=sys.stderr) as process:
            samples = job_memory.watch(process) if args.memory else []
        if process.returncode:
            raise SystemExit(f"{', '.join(names)} failed on the side of {side}")
        return json.load(results), samples


def require_equal(name: str, digests: list[str]) -> None:
    if len(set(digests)) != 1:
        raise SystemExit(f"our result for {name} differs from upstream's")


def timed(args: argparse.Namespace) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each job's name, and its result in the form that `benchmark.py` gives to a workload's."""
    for title, group in GROUPS.items():
        if not (names := [name for name in group if name in args.names]):
            continue
        runs = [run_side(side, names, args)[0] for _ in range(args.turns) for side in SIDES]
        for name, *results in zip(names, *runs, strict=True):
            measured = [Measured(*result) for result in results]
            require_equal(name, [run.digest for run in measured])
            rows = {
                side: {
                    "ms": round(1e3 * min(run.cpu for run in measured[index::2]), 2),
                    "wall_ms": round(1e3 * min(run.wall for run in measured[index::2]), 2),
                    "exact": True,
                }
                for index, side in enumerate(SIDES)
            }
            yield name, {"group": title, "rows": rows}


def time_cells(rows: dict[str, Any]) -> Iterator[str]:
    for clock in ("ms", "wall_ms"):
        theirs, ours = (rows[side][clock] for side in SIDES)
        yield from (f"{theirs:.1f} ms", f"{ours:.1f} ms", f"{theirs / ours:.1f}x")


def memory_rows(args: argparse.Namespace) -> Iterator[list[str]]:
    for name in args.names:
        digests, samples = zip(*(run_side(side, [name], args) for side in SIDES), strict=True)
        require_equal(name, [digest for (digest,) in digests])
        peaks = [job_memory.peak(its) for its in samples]
        theirs, ours = (peak.private + peak.shared for peak in peaks)
        yield [
            name,
            f"{MEMORY_JOBS[name].batches:,}",
            *(f"{(p.private + p.shared) / 1e6:,.0f} MB ({p.shared / 1e6:,.0f})" for p in peaks),
            f"{ours / theirs:.2f}",
            *("{}, then {}".format(*job_memory.most_descriptors(its)) for its in samples),
        ]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="jobs or groups (default: all)")
    parser.add_argument("--memory", action="store_true", help="measure peak memory (Linux only)")
    parser.add_argument("--allocator", choices=["default", "warm"], default="default")
    parser.add_argument("--json", type=Path, help="store the times, beside those of other runs")
    parser.add_argument("--turns", type=int, default=2, help="runs of each side; the best counts")
    parser.add_argument("--folder", type=Path, default=Path("build/jobs"), help="keeps the inputs")
    parser.add_argument("--results", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    groups: dict[str, Any] = {"memory": MEMORY_JOBS} if args.memory else GROUPS
    known = [*groups, *(name for group in groups.values() for name in group)]
    if set(args.names) - set(known):
        parser.error(f"the groups and jobs are {', '.join(known)}")
    asked = set(args.names or groups)
    args.names = [
        name for title, group in groups.items() for name in group if {title, name} & asked
    ]
    args.folder = args.folder.resolve()
    return args


def main() -> None:
    args = arguments()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    if args.results:
        return run_here(args)

    from benchmark import store
    from whole_calls import checkpoint_in

    args.folder.mkdir(parents=True, exist_ok=True)
    checkpoint_in(args.folder, "qwen3_vl")
    for name in args.names:
        (JOBS | MEMORY_JOBS)[name].prepare(args.folder)
    if args.memory:
        header = ["Job", "Batches", "Upstream's peak (shared)", "Our peak (shared)", "Ratio"]
        print(table([*header, "Upstream's descriptors", "Our descriptors"], memory_rows(args)))
    else:
        header = ["Job", "Upstream, CPU", "Ours, CPU", "Speed-up, CPU"]
        header += ["Upstream, wall", "Ours, wall", "Speed-up, wall"]
        jobs = dict(timed(args))
        print(table(header, ([name, *time_cells(job["rows"])] for name, job in jobs.items())))
        if args.json:
            store(args.json, f"jobs, {args.allocator}", jobs)


if __name__ == "__main__":
    main()
