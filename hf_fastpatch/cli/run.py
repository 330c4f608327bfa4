"""`hf-fastpatch run`."""

import argparse
import hashlib
import json
import os
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from ..engines.threads import parallel_map
from ..hub.checkpoints import Checkpoint, differing_settings, settings_of
from ..integrations import workers
from ..report.switches import is_strict
from ..sources.search import Found, Search, with_ending
from ..tools import results, unnormalised
from .common import checkpoint_from, complain, made_by, say
from .terminal import describe

_WAY_OUT = "pass --overwrite to replace it, or choose another output folder"
_IMAGES_IN_A_TASK = 16


class _Run:
    def __init__(self, checkpoint: Checkpoint, args: argparse.Namespace) -> None:
        self._checkpoint, self._output = checkpoint, args.output.absolute()
        self._dtype, self._overwrite = args.dtype, args.overwrite
        self._known_differences: dict[tuple[str, bool], list[str]] = {}
        self._stamp = {
            "format": results.UINT8_FORMAT if self._dtype == "uint8" else results.FORMAT,
            "made_by": made_by(),
            "strict": json.dumps(is_strict()),
        }

    def _part(self, is_video: bool) -> Any:
        return self._checkpoint.video if is_video else self._checkpoint.image

    def _find_differences(self, settings: str, is_video: bool) -> list[str]:
        try:
            return differing_settings(json.loads(settings), settings_of(self._part(is_video)))
        except (OSError, ValueError):
            return ["the processor"]

    def _differences_from(self, header: results.Header) -> list[str]:
        names = ["dtype"] if header.dtype != self._dtype else []
        if header.metadata.get("strict") not in (None, self._stamp["strict"]):
            names.append("HF_FASTPATCH_STRICT")
        if (key := (header.metadata["settings"], header.is_video)) not in self._known_differences:
            self._known_differences[key] = self._find_differences(*key)
        return names + self._known_differences[key]

    def of_other_settings(self) -> list[str]:
        return [
            f"{path}, which differs in {', '.join(names)}"
            for path, header in results.earlier_results(self._output)
            if (names := self._differences_from(header))
        ]

    def _compute(self, file: Found) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        part = self._part(file.is_video)
        as_bytes = self._dtype == "uint8"
        kwargs: dict[str, Any] = {"return_metadata": True} if file.is_video else {}
        kwargs |= unnormalised.KEYWORDS if as_bytes else {"output_dtype": self._dtype}
        tables = unnormalised.tables(part) if as_bytes else {}
        result = unnormalised.as_mapping(part([file.absolute()], return_tensors="pt", **kwargs))
        videos = result.pop("video_metadata", [])
        metadata = {"settings": part.to_json_string(), "keys": json.dumps(list(result))}
        for video in videos:
            indices = [int(index) for index in video.frames_indices]
            metadata["video"] = json.dumps({"fps": video.fps, "frames_indices": indices})
        tensors = {key: torch.as_tensor(value).contiguous() for key, value in result.items()}
        if as_bytes and tensors[results.values_key(tensors)].dtype != torch.uint8:
            raise ValueError("it does not decode to 8 bits; choose another --dtype")
        return tensors | tables, metadata

    def process(self, file: Found, scratch: Path) -> str:
        target = with_ending(self._output / file.relative, ".safetensors")
        with open(file.absolute(), "rb") as source:
            stamp = {**self._stamp, "source": hashlib.file_digest(source, "sha256").hexdigest()}
        earlier = results.read_header(target)
        vouched_for = earlier and stamp.items() <= earlier.metadata.items()
        if earlier and vouched_for and not self._differences_from(earlier):
            return "kept"
        protected = os.path.lexists(target) and not self._overwrite
        if protected and not earlier:
            raise FileExistsError(f"{target} exists, and is not a whole result; {_WAY_OUT}")
        tensors, metadata = self._compute(file)
        if not protected:
            results.write(target, tensors, metadata | stamp, scratch)
            return "written"
        # Where the stamp cannot vouch for a result, as for one of release 0.1.0, its values can.
        if results.holds(target, tensors):
            return "kept"
        raise FileExistsError(
            f"{target} has other values, from another file or other versions; {_WAY_OUT}"
        )

    def attempt(self, scratch: Path, base: Path, files: list[Found]) -> list[tuple[str, str]]:
        """What became of each file, and any error. `base` is where the files were named."""
        outcomes = []
        for file in files:
            try:
                outcomes.append((self.process(file._replace(path=base / file.path), scratch), ""))
            except Exception as error:  # one file must not cost the rest
                outcomes.append(("failed", f"{file.path}: {describe(error)}"))
        return outcomes


def _alone(files: list[Found]) -> list[list[Found]]:
    return [files]


def _do_all(work: workers.Work, files: list[Found], address: str | None) -> Counter[str]:
    images = [file for file in files if not file.is_video]
    videos = [[file] for file in files if file.is_video]
    with tqdm(total=len(files), unit="file", disable=None) as progress:

        def shown(outcomes: list[tuple[str, str]]) -> list[str]:
            complain(*(error for _, error in outcomes if error))
            progress.update(len(outcomes))
            return [outcome for outcome, _ in outcomes]

        if address is None:
            threads = torch.get_num_threads()
            done = parallel_map(lambda file: shown(work([file])), images, threads)
            # A video is large and has threads of its own, so videos go one at a time.
            done += map(shown, map(work, videos))
        else:
            groups = [
                images[i : i + _IMAGES_IN_A_TASK] for i in range(0, len(images), _IMAGES_IN_A_TASK)
            ]
            done = list(map(shown, workers.on_ray(work, groups + videos, _alone, address)))
    return Counter(outcome for outcomes in done for outcome in outcomes)


def _refuse_clashes(files: list[Found], ignore_case: bool) -> None:
    names = [str(f.relative).casefold() if ignore_case else str(f.relative) for f in files]
    uses = Counter(names)
    if clashing := [str(f.path) for f, name in zip(files, names, strict=True) if uses[name] > 1]:
        raise ValueError(
            f"files such as {', '.join(clashing[:4])} would share an output name; "
            "name their common parent folder instead, or give them output folders of their own"
        )


def main(args: argparse.Namespace) -> int:
    files, checkpoint = (search := Search(args.output)).files(args.paths), checkpoint_from(args)
    run = _Run(checkpoint, args)
    if args.dtype == "uint8":
        unnormalised.tables(checkpoint.image)
    if not args.overwrite and (others := run.of_other_settings()):
        raise ValueError(
            f"{args.output} holds {len(others)} result(s) of other settings, such as {others[0]}. "
            "Choose another output folder, or pass --overwrite."
        )
    complain(*search.unreadable)

    with results.scratch_in(args.output) as scratch:
        _refuse_clashes(files, results.ignores_case(scratch))
        counts = _do_all(partial(run.attempt, scratch.absolute(), Path.cwd()), files, args.ray)

    summary = [f"Wrote {counts['written']} of {len(files)} to {args.output}"]
    rest = {"already there": counts["kept"], "failed": counts["failed"]}
    rest["folder(s) could not be read"] = len(search.unreadable)
    if args.overwrite:
        rest["result(s) of other settings remain"] = len(run.of_other_settings())
    summary += [f"{count} {what}" for what, count in rest.items() if count]
    say(*search.remarks(), "; ".join(summary))
    return int(bool(counts["failed"] or search.unreadable))
