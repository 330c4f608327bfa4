"""Runs training and serving tools under `hf-fastpatch exec --compare`, and prints its tables.

    python scripts/real_tools/compare.py [--loaders] FOLDER [TOOL ...]

It needs the `test` extra. Each tool is installed from PyPI into an environment of its own in
FOLDER, which borrows torch and hf_fastpatch from this one. The tools then run offline, on the CPU,
with tiny checkpoints.

`--compare` gives a program upstream's results, so it cannot show what a tool does with ours. Most
tools therefore also run with and without hf_fastpatch. The script exits with 1 if any call, input,
position id, loss, reply or choice differs.

With `--loaders`, it prints the CPU time of each trainer's whole DataLoader with and without `exec`,
and exits with 1 if a batch differs.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
import venv
from collections import defaultdict
from importlib import metadata
from pathlib import Path
from typing import Any

import av
import numpy as np
import skimage.data
from PIL import Image
from tools import LOADERS, TOOLS, Run, Tool

import hf_fastpatch

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
COUNTS = {"photo": 12, "video": 6}
OPTIONS = {"exec": ["exec", "--"], "compare": ["exec", "--compare", "--"]}  # by route
QUIET = {
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "OTEL_SDK_DISABLED": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "UNSLOTH_ZOO_DISABLE_GPU_INIT": "1",
    "USE_HF": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # else it opens a socket to find its own address
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    "WANDB_MODE": "disabled",
}


def make_samples(folder: Path) -> list[Path]:
    """1440x1920 JPEGs and 8 seconds of 720p H.264: a photograph, enlarged and given grain."""
    pixels = np.asarray(Image.fromarray(skimage.data.astronaut()).resize((1920, 1920)))
    grain = np.random.default_rng(0).normal(0, 5, (1920, 1920, 1))
    scene = Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8))
    photos = [folder / f"{index}.jpg" for index in range(COUNTS["photo"])]
    for index, path in enumerate(photos):
        scene.crop((40 * index, 0, 40 * index + 1440, 1920)).save(path, quality=85)
    if not (video := folder / "zoom.mp4").exists():
        with av.open(partial := folder / "partial.mp4", "w") as container:
            stream = container.add_stream("libx264", 30, {"preset": "fast"}, width=1280, height=720)
            sound = container.add_stream("aac", 16000)  # `transformers serve` insists on one
            silence = av.AudioFrame.from_ndarray(
                np.zeros((1, 8 * 16000), np.float32), "fltp", "mono"
            )
            silence.sample_rate = 16000
            container.mux([*sound.encode(silence), *sound.encode()])
            for step in range(240):
                frame = scene.resize((1280, 720), box=(step, step, 1920 - step, 1080 - step / 8))
                container.mux(stream.encode(av.VideoFrame.from_image(frame)))
            container.mux(stream.encode())
        partial.rename(video)
    return photos + [video] * COUNTS["video"]


def install(folder: Path, tool: Tool) -> Path:
    """Returns the environment's folder of programs. It borrows the gigabytes of torch from ours."""
    paths = sysconfig.get_paths("venv", {"base": folder, "platbase": folder})
    if not folder.exists():
        venv.create(folder, symlinks=True, with_pip=True)
    borrowed = {"hf_fastpatch": Path(hf_fastpatch.__file__).parent}
    for package in metadata.distributions():
        if re.fullmatch(r"torch(vision|codec)?|triton|(nvidia|cuda)[-_].*", package.name):
            tops = {file.parts[0] for file in package.files or []} - {"..", "__pycache__"}
            borrowed |= {top: Path(str(package.locate_file(top))) for top in tops}
    shutil.rmtree(links := folder / "borrowed", ignore_errors=True)
    links.mkdir()
    for name, target in borrowed.items():
        (links / name).symlink_to(target)
    Path(paths["purelib"], "borrowed.pth").write_text(str(links))
    ours = [need for need in metadata.requires("hf-fastpatch") or [] if "extra ==" not in need]
    pip = [f"{paths['scripts']}/python", "-m", "pip", "install", "-q", "--no-compile"]
    pip.append("--no-warn-conflicts")  # a tool that is installed alone lacks much
    subprocess.run(
        [*pip, f"torch=={metadata.version('torch')}", *ours, *tool.requirements], check=True
    )
    if tool.alone:
        subprocess.run([*pip, "--no-deps", tool.alone], check=True)
    return Path(paths["scripts"])


def summary(output: Path, awaited: str) -> list[str]:
    """Our messages in a run's output. After a signal, they come once the command has ended."""
    deadline = time.monotonic() + 10
    while not re.search(awaited, text := output.read_text()):
        if time.monotonic() > deadline:
            raise RuntimeError(f"the summary lacks {awaited!r}; see {output}")
        time.sleep(0.1)
    return re.findall(r"hf_fastpatch: (.*)", text)


def check_engine(output: Path, samples: int) -> None:
    """By `exec`'s account, the native engine ran the processor on every sample, and none other."""
    pattern = r"(\S+): ([\d,]+) images? on the native engine in .*"
    images = 0
    for line in summary(output, pattern):
        if counted := re.fullmatch(pattern, line):
            images += int(counted[2].replace(",", "")) if "Processor" in counted[1] else 0
        elif not line.endswith("first ran on the native engine"):
            raise RuntimeError(f"unexpected message {line!r}; see {output}")
    if images < samples:
        raise RuntimeError(f"the native engine processed {images} images; see {output}")


def new_run(
    tool: str, programs: Path, checkpoint: Path, samples: list[Path], folder: Path, route: str
) -> Run:
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "probe").mkdir(parents=True)
    (folder / "probe.jsonl").touch()
    variables = os.environ | QUIET | {"PROBE_TOOL": tool, "PROBE_LOG": str(folder / "probe.jsonl")}
    caches = "HF_HOME", "MODELSCOPE_CACHE", "VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT"
    variables |= dict.fromkeys(caches, str(folder / "cache"))
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # else every run compiles the tool anew
    for name, first in (("PATH", programs), ("PYTHONPATH", folder / "probe")):
        variables[name] = os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))
    launcher = [sys.executable, "-m", "hf_fastpatch", *OPTIONS[route]] if route in OPTIONS else []

    def start(*command: object) -> "subprocess.Popen[bytes]":
        with (folder / "output.txt").open("w") as output:
            words = [*launcher, *map(str, command)]
            return subprocess.Popen(words, cwd=folder, env=variables, stdout=output, stderr=output)

    return Run(checkpoint, samples, folder, route, start)


def observe(
    tool: str, programs: Path, checkpoint: Path, samples: list[Path], folder: Path, route: str
) -> dict[str, Any]:
    """What one run fed its model, and what came of it."""
    run = new_run(tool, programs, checkpoint, samples, folder, route)
    if route != "compare":
        shutil.copy(HERE / "probe.py", folder / "probe" / "sitecustomize.py")
    seen: dict[str, Any] = defaultdict(list, TOOLS[tool].run(run))
    for topic, value in map(json.loads, (folder / "probe.jsonl").read_text().splitlines()):
        seen[topic].append(value)
    if route == "exec" and TOOLS[tool].feeds_a_model:  # the other tools' scripts check `stats()`
        check_engine(folder / "output.txt", len(samples))
    if route != "compare" and TOOLS[tool].feeds_a_model and len(seen["inputs"]) != len(samples):
        raise RuntimeError(f"{tool} used {len(seen['inputs'])} of {len(samples)} samples")
    return seen


def check(tool: str, programs: Path, checkpoint: Path, samples: list[Path], folder: Path) -> bool:
    """Prints the tool's table and the verdicts on its whole runs. Returns whether all agree."""

    def run(route: str) -> dict[str, Any]:
        return observe(tool, programs, checkpoint, samples, folder / route, route)

    run("compare")
    lines = summary(folder / "compare" / "output.txt", "For each 1,000 images")
    print(f"{tool}, under --compare:", *lines, sep="\n  ", flush=True)
    agree = not any("DIFFERENT" in line or "on purpose" in line for line in lines)
    plain = run("plain") if TOOLS[tool].routes else {}
    for route in TOOLS[tool].routes:
        fast = run(route)
        for topic in sorted(plain.keys() | fast.keys()):
            same = plain[topic] == fast[topic]
            print(f"{tool}, {route}: {topic} {'identical' if same else 'DIFFERENT'}", flush=True)
            agree &= same
    return agree


def time_loader(
    name: str, programs: Path, checkpoint: Path, samples: list[Path], folder: Path
) -> bool:
    """Prints the loader's CPU time for a photo. Returns whether `exec` leaves its batches equal."""
    tool, prepare = LOADERS[name]
    photos = 4 * [sample for sample in samples if sample.suffix == ".jpg"]

    def measure(route: str) -> dict[str, Any]:
        run = new_run(tool, programs, checkpoint, photos, folder / f"loader-{route}", route)
        run.complete("python", HERE / "loader_time.py", name, *prepare(run))
        return json.loads((run.folder / "loader.json").read_text())

    plain, fast = measure("plain"), measure("exec")
    check_engine(folder / "loader-exec" / "output.txt", len(photos))
    same = plain["batches"] == fast["batches"]
    before, after = 1000 * plain["seconds"], 1000 * fast["seconds"]
    times = f"{before:.1f} ms, and {after:.1f} ms under exec ({before / after:.1f}x)"
    print(f"{name}: {times}; batches {'identical' if same else 'DIFFERENT'}", flush=True)
    return same


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for environments, inputs and logs")
    parser.add_argument("tools", nargs="*", metavar="tool", help=f"of {', '.join(TOOLS)}")
    parser.add_argument("--loaders", action="store_true", help=f"time {', '.join(LOADERS)}")
    args = parser.parse_args()
    known, action = (LOADERS, time_loader) if args.loaders else (TOOLS, check)
    if unknown := set(args.tools) - set(known):
        parser.error(f"no such tool: {', '.join(unknown)}")
    sys.path.append(str(ROOT / "tests" / "support"))
    import tiny_models  # type: ignore[import-not-found]

    work = args.folder.resolve()
    (inputs := work / "inputs").mkdir(parents=True, exist_ok=True)
    samples, failed = make_samples(inputs), False
    for name in args.tools or known:
        tool = LOADERS[name][0] if args.loaders else name
        (checkpoint := inputs / TOOLS[tool].model).mkdir(exist_ok=True)
        tiny_models.build(checkpoint, TOOLS[tool].model)
        programs = install(work / "environments" / tool, TOOLS[tool])
        failed |= not action(name, programs, checkpoint, samples, work / "runs" / name)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
