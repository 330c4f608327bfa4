"""`hf-fastpatch run`: preprocesses each image or video into a safetensors file."""

import hashlib
import json
import os
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from ..common.caching import Cache
from ..common.equality import identical
from ..common.threads import parallel_map
from ..hub.checkpoints import Checkpoint, MediaProcessor, differing_settings
from ..processors.configs import settings_of
from ..processors.families import LOCAL_VALUES_KEY
from ..processors.fused.settings import layout_of
from ..report.switches import is_strict
from ..sources.search import FoundFile, with_ending
from . import Printer, describe_error, results, workers

Outcome = tuple[str, str]  # "written", "kept" or "failed", and any error message
_ADVICE = "pass --overwrite to replace it, or choose another output folder"
_IMAGES_PER_TASK = 16
_UNNORMALISED = {"do_rescale": False, "do_normalize": False}


def _values(processor: MediaProcessor, pixels: np.ndarray, **kwargs: object) -> torch.Tensor:
    """The processor's pixel values for one image, or for a video that repeats it."""
    if processor._family.is_video:
        pixels, kwargs = np.stack([pixels] * 4), {**kwargs, "do_sample_frames": False}
    result = processor([pixels], return_tensors="pt", input_data_format="channels_last", **kwargs)
    return (result := results.as_dict(result))[results.values_key(result)]


def _lookup_tables(processor: MediaProcessor) -> results.Tensors:
    """The two small tables that `--dtype uint8` stores beside the resized, unnormalised `values`.

    `levels[channels, values]` is the processor's usual output. This is checked on a sample image.
    """
    layout = layout_of(processor._family, processor, {})
    shape = (300, 500, 3) if layout.planar else (3 * layout.block, 5 * layout.block, 3)
    if layout.planar:
        channels = torch.arange(3).view(3, 1, 1)
    else:  # an image whose values are the numbers of their channels shows where each one goes
        channels = _values(processor, np.full(shape, (0, 1, 2), np.uint8), **_UNNORMALISED)
    while channels.numel() > layout.columns:
        channels = channels[0]
    mean, std = (tuple(np.ravel(v).tolist()) for v in (processor.image_mean, processor.image_std))
    ramp = torch.arange(256, dtype=torch.uint8).repeat(3, 1, 1)
    scaling = processor.do_rescale, processor.rescale_factor, processor.do_normalize, mean, std
    levels, channels = processor.rescale_and_normalize(ramp, *scaling)[:, 0], channels.int()

    noise = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    stored = _values(processor, noise, **_UNNORMALISED)
    # Some processors pad with zeros after normalising, and there may be no byte that maps to zero.
    pads = (
        getattr(processor, "pad_size", None) and processor.do_pad
        if layout.planar
        else stored.ndim == 3
    )
    if (
        stored.dtype != torch.uint8
        or (pads and levels[:, 0].any())
        or not identical(levels[channels, stored.int()], _values(processor, noise))
    ):
        raise ValueError(
            f"the values of {type(processor).__name__} cannot be had back exactly from uint8; "
            "choose another --dtype"
        )
    return {"levels": levels.contiguous(), "channels": channels}


def _refuse_name_clashes(files: list[FoundFile], ignore_case: bool) -> None:
    names = [str(f.relative).casefold() if ignore_case else str(f.relative) for f in files]
    uses = Counter(names)
    if clashing := [str(f.path) for f, name in zip(files, names, strict=True) if uses[name] > 1]:
        raise ValueError(
            f"files such as {', '.join(clashing[:4])} would share an output name; "
            "name their common parent folder instead, or give them output folders of their own"
        )


class ResultWriter:
    """Writes results into one folder, and keeps those that are already there and up to date.

    Unless `overwrite` is set, it refuses a folder that holds results of other settings.
    """

    def __init__(self, checkpoint: Checkpoint, output: Path, dtype: str, overwrite: bool) -> None:
        # The paths are absolute, because a worker on Ray has another current folder.
        self._base, self._output = Path.cwd(), output.absolute()
        self._checkpoint, self._dtype, self._overwrite = checkpoint, dtype, overwrite
        self._differences: Cache[tuple[str, ...]] = Cache(64)
        self._tables: Cache[results.Tensors] = Cache(2)
        self._metadata = {
            "format": results.UINT8_FORMAT if dtype == "uint8" else results.FORMAT,
            "made_by": results.made_by(),
            "strict": json.dumps(is_strict()),
        }
        self._tables_for(is_video=False)  # an unsuitable processor is refused before any file
        if not overwrite and (others := self.conflicting_results()):
            raise ValueError(
                f"{output} holds {len(others)} result(s) of other settings, such as {others[0]}. "
                "Choose another output folder, or pass --overwrite."
            )

    def _tables_for(self, is_video: bool) -> results.Tensors:
        compute = partial(_lookup_tables, self._checkpoint.processor_for(is_video))
        return self._tables.get(is_video, compute) if self._dtype == "uint8" else {}

    def _differing_settings(self, settings: str, is_video: bool) -> tuple[str, ...]:
        try:
            ours = settings_of(self._checkpoint.processor_for(is_video))
            return tuple(differing_settings(json.loads(settings), ours))
        except (OSError, ValueError):
            return ("the processor",)

    def _differences_from(self, header: results.ResultHeader) -> list[str]:
        """The names of the settings in which a stored result differs from this run."""
        names = ["dtype"] if header.dtype != self._dtype else []
        if header.metadata.get("strict") not in (None, self._metadata["strict"]):
            names.append("HF_FASTPATCH_STRICT")
        key = header.metadata["settings"], "video" in header.metadata
        return [*names, *self._differences.get(key, partial(self._differing_settings, *key))]

    def conflicting_results(self) -> list[str]:
        """A description of each result in the folder that was made with other settings."""
        return [
            f"{path}, which differs in {', '.join(names)}"
            for path, header in results.results_in(self._output)
            if (names := self._differences_from(header))
        ]

    def _compute(self, path: str, is_video: bool) -> tuple[results.Tensors, dict[str, str]]:
        processor, tables = self._checkpoint.processor_for(is_video), self._tables_for(is_video)
        kwargs: dict[str, Any] = {"return_metadata": True} if is_video else {}
        kwargs |= _UNNORMALISED if tables else {"output_dtype": self._dtype}
        result = results.as_dict(processor([path], return_tensors="pt", **kwargs))
        videos = result.pop("video_metadata", [])
        metadata = {"settings": processor.to_json_string(), "keys": json.dumps(list(result))}
        for video in videos:
            indices = [int(index) for index in video.frames_indices]
            metadata["video"] = json.dumps({"fps": video.fps, "frames_indices": indices})
        tensors = {key: torch.as_tensor(value).contiguous() for key, value in result.items()}
        if tables and tensors[results.values_key(tensors)].dtype != torch.uint8:
            raise ValueError("it does not decode to 8 bits; choose another --dtype")
        if tables and LOCAL_VALUES_KEY in tensors:
            raise ValueError("its tiles cannot be had back from uint8; choose another --dtype")
        return tensors | tables, metadata

    def _write_one(self, file: FoundFile, scratch: Path) -> str:
        path = file._replace(path=self._base / file.path).absolute()
        target = with_ending(self._output / file.relative, ".safetensors")
        digest = hashlib.sha256()
        with open(path, "rb") as source:
            while block := source.read(1 << 20):
                digest.update(block)
        origin = {**self._metadata, "source": digest.hexdigest()}
        earlier = results.read_header(target)
        has_same_origin = earlier and origin.items() <= earlier.metadata.items()
        if earlier and has_same_origin and not self._differences_from(earlier):
            return "kept"
        protected = os.path.lexists(target) and not self._overwrite
        if protected and not earlier:
            raise FileExistsError(f"{target} exists, and is not a whole result; {_ADVICE}")
        tensors, metadata = self._compute(path, file.is_video)
        if not protected:
            results.write(target, tensors, metadata | origin, scratch)
            return "written"
        # The metadata does not show that the result is current (that of release 0.1.0 never does),
        # but its values may.
        if results.holds(target, tensors):
            return "kept"
        raise FileExistsError(
            f"{target} has other values, from another file or other versions; {_ADVICE}"
        )

    def _write_chunk(self, scratch: Path, files: list[FoundFile]) -> list[Outcome]:
        outcomes = []
        for file in files:
            try:
                outcomes.append((self._write_one(file, scratch), ""))
            except Exception as error:  # one bad file must not stop the others
                outcomes.append(("failed", f"{file.path}: {describe_error(error)}"))
        return outcomes

    def write_all(
        self, files: list[FoundFile], ray_address: str | None, warn: Printer
    ) -> Counter[str]:
        """Process the files, on Ray unless `ray_address` is None, and count the outcomes."""
        images = [file for file in files if not file.is_video]
        # A video is large and is decoded on several threads, so each is a chunk of its own.
        videos = [[file] for file in files if file.is_video]
        with results.scratch_in(self._output) as scratch:
            _refuse_name_clashes(files, results.ignores_case(scratch))
            work = partial(self._write_chunk, scratch)
            with tqdm(total=len(files), unit="file", disable=None) as progress:

                def report(outcomes: list[Outcome]) -> list[Outcome]:
                    warn(*(error for _, error in outcomes if error))
                    progress.update(len(outcomes))
                    return outcomes

                if ray_address is None:
                    threads = torch.get_num_threads()
                    done = parallel_map(lambda file: report(work([file])), images, threads)
                    done += map(report, map(work, videos))
                else:
                    starts = range(0, len(images), _IMAGES_PER_TASK)
                    chunks = [images[start : start + _IMAGES_PER_TASK] for start in starts] + videos
                    on_ray = workers.on_ray(work, chunks, lambda chunk: [chunk], ray_address)
                    done = list(map(report, on_ray))
        return Counter(outcome for outcomes in done for outcome, _ in outcomes)
