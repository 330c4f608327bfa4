"""Time the Triton engine against upstream's CUDA path, in turns, and check its bits."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from workloads import WORKLOADS

import hf_fastpatch
from hf_fastpatch.common.equality import identical

# A workload's name, and whether its input is on the device already.
CASES = [("alpamayo-tensor", True), ("ragged", True), ("clip", True), ("alpamayo-pil", False)]


def to_device(item: Any, device: torch.device) -> torch.Tensor:
    if isinstance(item, Image.Image):
        item = np.array(item).transpose(2, 0, 1).copy()
    return torch.as_tensor(item).to(device)


def seconds(call: Callable[[], Any], device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    call()
    wait()
    return time.perf_counter() - start


def peak_bytes(call: Callable[[], Any], device: torch.device) -> float:
    """Behind a busy stream, and with the blocks that are freed but still held for one."""
    if device.type != "cuda":
        return float("nan")
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["active_bytes.all.current"]
    torch.cuda._sleep(10**9)
    call()
    torch.cuda.synchronize()
    return torch.cuda.memory_stats()["active_bytes.all.peak"] - before


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written per second."""
    source, target = torch.ones((2, 1 << 29), dtype=torch.uint8, device=device)
    return (1 << 30) / min(seconds(lambda: target.copy_(source), device) for _ in range(5))


def measure(name: str, resident: bool, device: torch.device, turns: int, bandwidth: float) -> bool:
    workload = WORKLOADS[name]
    cls = getattr(hf_fastpatch, workload.processor)
    ours, upstream = workload.build(cls), workload.build(cls._upstream)
    options = {**workload.kwargs, "device": device, "return_tensors": "pt"}
    calls = {
        "upstream": partial(upstream, **options),
        "ours": partial(ours, **options),
        "ours, cpu_exact": partial(ours, cpu_exact=True, **options),
    }

    def inputs_of(turn: int) -> list[Any]:
        inputs = workload.inputs(turn)
        return [to_device(item, device) for item in inputs] if resident else inputs

    inputs = inputs_of(0)
    outputs = {label: call(inputs)[cls._family.values_key] for label, call in calls.items()}
    on_cpu = upstream(workload.inputs(), **workload.kwargs)[cls._family.values_key]
    exact = {
        "upstream": True,
        "ours": identical(outputs["ours"], outputs["upstream"]),
        "ours, cpu_exact": identical(outputs["ours, cpu_exact"], on_cpu),
    }
    peaks = {label: peak_bytes(partial(call, inputs), device) for label, call in calls.items()}
    moved = on_cpu.nbytes + sum(to_device(item, device).nbytes for item in inputs)
    record = hf_fastpatch.explain(ours, inputs, **options)[0]
    print(
        f"\n{name}, {'resident' if resident else 'host'} input, {record.engine} engine"
        f"{f' ({record.reason})' if record.reason else ''}; floor {moved / bandwidth * 1e3:.3f} ms"
    )

    times: dict[str, list[float]] = {label: [] for label in calls}
    for turn in range(turns):
        if workload.new_input_each_turn:
            inputs = inputs_of(turn + 1)
        for label, call in calls.items():
            times[label].append(seconds(partial(call, inputs), device))
    medians = {label: statistics.median(taken) for label, taken in times.items()}
    for label, median in medians.items():
        print(
            f"  {label:16} {median * 1e3:8.2f} ms {medians['upstream'] / median:6.2f}x  "
            f"peak {peaks[label] / on_cpu.nbytes:5.2f}x the output  exact: {exact[label]}"
        )
    return all(exact.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--turns", type=int, default=11)
    args = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    bandwidth = copy_bandwidth(args.device)
    name = torch.cuda.get_device_name() if args.device.type == "cuda" else args.device
    print(
        f"{name}, copying at {bandwidth / 1e9:.0f} GB/s; "
        f"torch {torch.__version__}, transformers {transformers.__version__}"
    )
    exact = [measure(*case, args.device, args.turns, bandwidth) for case in CASES]
    raise SystemExit(0 if all(exact) else "Some output differs from upstream's.")


if __name__ == "__main__":
    main()
