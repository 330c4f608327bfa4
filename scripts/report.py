"""Draw docs/speed.png, and rewrite the tables of speed in the manual, from docs/results.json."""

import json
import statistics
from collections.abc import Callable
from typing import Any

from matplotlib.figure import Figure
from pages import DOCS, fill_in, table

RUNS = json.loads((DOCS / "results.json").read_text())
WARM, DEFAULT, TWO = (
    RUNS[run]["workloads"] for run in ("warm, threads=1", "default, threads=1", "warm, threads=2")
)
WARM_JOBS, DEFAULT_JOBS = (RUNS[f"jobs, {kind}"]["workloads"] for kind in ("warm", "default"))
HEADLINE_JOBS = {
    "loader-photo": "A trainer's DataLoader, per large JPEG photo",
    "loader-vga": "The same, per 480x640 photo",
    "loader-smolvlm": "The same for SmolVLM, per 480x640 photo",
    "long-h264": "Sixteen frames from ten minutes of H.264",
}
HEADLINE_CALLS = {
    "photo-decoded": "One call, a photo that is already decoded",
    "photo-jpeg": "One call, a 1440x1920 JPEG",
    "screen-png": "One call, a 1080p PNG screenshot",
    "mp4": "One call, ten seconds of 720p video",
    "vga-jpeg": "One call, a 480x640 JPEG",
}
CHARTED = {
    "photo-decoded": "A decoded photo",
    "photo-jpeg": "A 1440x1920 JPEG",
    "screen-png": "A PNG screenshot",
    "mp4": "Ten seconds of video",
    "vga-jpeg": "A 480x640 JPEG",
}
COMPARISON = ["Upstream", "hf_fastpatch", "Speed-up", "Speed-up, warm allocator"]
STAGES = {
    "Reading and decoding the file": "#b8c4ce",
    "Resizing, normalising, cutting patches": "#d9730d",
    "Text and the rest": "#5b7f9d",
}


def group(name: str) -> list[str]:
    return [key for key, workload in WARM.items() if workload["group"] == name]


def speed_up(run: Any, name: str, label: str = "ours", over: str = "upstream") -> float:
    rows = run[name]["rows"]
    return rows[over]["ms"] / rows[label]["ms"]


def milliseconds(name: str, label: str, run: Any = WARM) -> str:
    taken = run[name]["rows"][label]["ms"]
    return f"{taken:.0f} ms" if taken >= 20 else f"{taken:.1f} ms"


def comparison(name: str, default: Any = DEFAULT, warm: Any = WARM) -> list[str]:
    times = (milliseconds(name, label, default) for label in ("upstream", "ours"))
    return [*times, *(f"{speed_up(run, name):.1f}x" for run in (default, warm))]


def headline() -> str:
    rows = [
        [title, *comparison(name, DEFAULT_JOBS, WARM_JOBS)] for name, title in HEADLINE_JOBS.items()
    ]
    rows += [[title, *comparison(name)] for name, title in HEADLINE_CALLS.items()]
    header = ["transformers", "hf_fastpatch", "Speed-up", "If the allocator keeps its memory"]
    return table(["Job or call", *header], rows)


def whole_jobs() -> str:
    rows = []
    for name, job in DEFAULT_JOBS.items():
        wall = job["rows"]["upstream"]["wall_ms"] / job["rows"]["ours"]["wall_ms"]
        rows.append([name, *comparison(name, DEFAULT_JOBS, WARM_JOBS), f"{wall:.1f}x"])
    return table(["Job", *COMPARISON, "Speed-up in wall time"], rows)


def whole_calls() -> str:
    return table(["Call", *COMPARISON], ([name, *comparison(name)] for name in group("calls")))


def processor_alone() -> str:
    columns: dict[str, Callable[[str], float]] = {
        "Speed-up": lambda name: speed_up(DEFAULT, name),
        "Speed-up, warm allocator": lambda name: speed_up(WARM, name),
        "Portable engine, warm": lambda name: speed_up(WARM, name, "ours, portable"),
        "Gain from a second thread": lambda name: speed_up(TWO, name, over="ours, one thread"),
    }
    if "ours, AVX2" in WARM["photo"]["rows"]:
        columns["Limited to AVX2, warm"] = lambda name: speed_up(WARM, name, "ours, AVX2")
    rows = []
    for title in ("images", "video", "pillow", "training"):
        for name in (names := group(title)):
            times = [milliseconds(name, label) for label in ("floor", "ours")]
            rows.append([name, *times, *(f"{ratio(name):.1f}x" for ratio in columns.values())])
        if len(names) >= 3:
            means = (statistics.geometric_mean(map(ratio, names)) for ratio in columns.values())
            rows.append([f"**{title}, geometric mean**", "", "", *(f"**{m:.1f}x**" for m in means)])
    return table(["Workload", "Floor", "hf_fastpatch", *columns], rows)


def other_models() -> str:
    titles = {
        "families": "Those that cut patches, one 1080p image",
        "planes": "Those that return whole pictures, four 1080p images",
        "planes-vga": "The same, one 480x640 image",
        "steps": "Some that are not fused, four 1080p images",
    }
    rows = []
    for key, title in titles.items():
        names = [name for name in group(key) if not name.endswith("Pil")]
        warm, default = ([speed_up(run, name) for name in names] for run in (WARM, DEFAULT))
        ratios = statistics.geometric_mean(default), statistics.geometric_mean(warm), min(warm)
        rows.append([title, str(len(names)), *(f"{ratio:.1f}x" for ratio in ratios)])
    return table(["Models", "Classes", *COMPARISON[2:], "Lowest, warm"], rows)


def memory() -> str:
    rows = [
        [name, f"{DEFAULT[name]['output_mb']:.0f} MB"]
        + [f"{DEFAULT[name]['rows'][label]['peak_mb']:.0f} MB" for label in ("ours", "upstream")]
        for name in ("photo", "phone", "ragged", "clip", "Sam2ImageProcessor")
    ]
    return table(["Workload", "Output", "Our peak", "Upstream's peak"], rows)


def other_ways() -> str:
    def cell(name: str, label: str) -> str:
        if (row := WARM[name]["rows"].get(label)) is None:
            return ""
        return f"{speed_up(WARM, name, label):.1f}x" + ("" if row["exact"] else ", other bytes")

    names = ["alpamayo-pil", "photo", "phone"]
    labels = [k for k in WARM["photo"]["rows"] if not k.startswith(("ours", "upstream", "floor"))]
    rows = [[k, *(cell(name, k) for name in names), ""] for k in labels]
    rows.append(["hf-processors-rs", "", "", "", cell("CLIPImageProcessor", "hf-processors-rs")])
    rows.append(["hf_fastpatch", *(cell(name, "ours") for name in (*names, "CLIPImageProcessor"))])
    return table(["Way", *names, "CLIP"], rows)


def draw() -> None:
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    for place, name in enumerate(CHARTED):
        rows = DEFAULT[name]["rows"]
        for offset, label in ((-0.19, "upstream"), (0.19, "ours")):
            row, left = rows[label], 0.0
            from_file = min(row["from_file"], row["ms"])
            parts = from_file - row["from_pixels"], row["from_pixels"], row["ms"] - from_file
            for (stage, colour), part in zip(STAGES.items(), parts, strict=True):
                width, first = 100 * part / rows["upstream"]["ms"], place == 0 and offset < 0
                legend = stage if first else None
                axes.barh(place + offset, width, 0.34, left, color=colour, label=legend)
                left += width
            who = "transformers" if label == "upstream" else "hf_fastpatch"
            caption = f"{who}, {milliseconds(name, label, DEFAULT)}"
            axes.text(left + 1, place + offset, caption, va="center")
    axes.set_yticks(range(len(CHARTED)), list(CHARTED.values()))
    axes.set_xticks(range(0, 101, 25))
    axes.set(
        xlim=(0, 135), xlabel="Share of transformers' time for apply_chat_template, in percent"
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False, columnspacing=1)
    figure.savefig(DOCS / "speed.png", dpi=110)


def main() -> None:
    for run in RUNS.values():
        for name, workload in run["workloads"].items():
            if not all(row["exact"] for k, row in workload["rows"].items() if k.startswith("ours")):
                raise SystemExit(f"our result for {name} differs from upstream's")
    machine = (
        "{cpu}, {cores} virtual cores, {isa}; Python {python}, torch {torch}, "
        "transformers {transformers}, Pillow {PIL}."
    ).format(**RUNS["warm, threads=1"]["machine"])
    tables = whole_jobs, whole_calls, processor_alone, other_models, memory, other_ways
    sections = {make.__name__.replace("_", " "): make() for make in tables}
    fill_in(DOCS / "performance.md", {"machine": machine, **sections})
    fill_in(DOCS.parent / "README.md", {"headline": headline()})
    draw()


if __name__ == "__main__":
    main()
