"""Reads from a dry run's trace how an image becomes tiles, and makes the pictures that they cut.

A *version* of an image is that image after some resizing and padding. A *tile* is a window into a
version, and fills one place in the output. A class that cuts no tiles has one for each image.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ...engines.choice import Choice
from ...engines.running import run
from ...plan.pictures import Picture, Size
from ...plan.plans import CPU, PLANES, Clip, Frame, Geometry, Plan, ReferenceOps, Window
from ...sources.kept_memory import kept_array
from ..call import Unsupported
from .placeholders import INPUT, LAST_MARK, NORMALISED, Operation, mark_of_result


class Version(NamedTuple):
    """`source` is resized, and then set on a canvas of one colour."""

    source: "Version | None"  # None for the image itself
    resized: Size
    canvas: Size
    corner: tuple[int, int] = 0, 0
    colour: tuple[int, ...] = (0,)


class Tile(NamedTuple):
    version: Version
    window: Window | None = None  # None for all of it

    @property
    def size(self) -> Size:
        return self.window[2:] if self.window else self.version.canvas


@dataclass
class Tiling:
    """What upstream does to an image of one size."""

    tiles: dict[str, list[Tile]]  # under each key of the pixel values, in their order there
    has_other_outputs: bool = False
    resample: Any = None  # None if it is not resized
    rescales_first: bool = False  # and so resizes floats

    @cached_property
    def all_tiles(self) -> list[Tile]:
        return [tile for tiles in self.tiles.values() for tile in tiles]

    @cached_property
    def versions(self) -> list[Version]:
        return list(dict.fromkeys(tile.version for tile in self.all_tiles))

    @cached_property
    def is_direct(self) -> bool:
        """Whether one pass of the kernel makes the output from the image, with no copy between."""
        (version, _), *others = self.all_tiles
        return not others and not version.source and version.resized == version.canvas


def _applied(operation: Operation, tile: Tile, size: Size) -> Tile:
    """What an operation makes of a tile of an image of `size`."""
    (name, _, before, after, detail, colour), (version, window) = operation, tile
    is_padded = version.resized != version.canvas
    if before != tile.size or (window and name != "crop") or (name == "pad" and is_padded):
        raise Unsupported("it changes a picture after it has cut or padded it")
    if name == "crop":
        top, left = (window or (0, 0))[:2]
        return Tile(version, Window(top + detail[0], left + detail[1], *after))
    if name == "pad":
        return Tile(version._replace(canvas=after, corner=detail, colour=colour))
    if detail is None or min(after) < 1:
        raise Unsupported("its resize has no filter or no size")
    return Tile(Version(None if version == Version(None, size, size) else version, after, after))


def _cut(whole: Tile, size: Size) -> list[Tile]:
    """A picture's tiles of `size`, in reading order."""
    (height, width), (tile_height, tile_width) = whole.size, size
    if whole.size == size:
        return [whole]
    if whole.window or height % tile_height or width % tile_width:
        raise Unsupported("its tiles do not fill a picture")
    rows, columns = range(0, height, tile_height), range(0, width, tile_width)
    return [Tile(whole.version, Window(top, left, *size)) for top in rows for left in columns]


def _follow(
    trace: Sequence[Operation], size: Size, library: str
) -> tuple[Tiling, dict[int, Tile], dict[int, Size]]:
    """A tiling with no tiles yet, each mark's picture, and the size in which it was normalised."""
    tiling, pictures = Tiling({}), {INPUT: Tile(Version(None, size, size))}
    pieces, finished = dict[int, Size](), set[int]()
    for position, operation in enumerate(trace):
        name, source, mark = operation.name, operation.source % NORMALISED, mark_of_result(position)
        if source not in pictures or source == LAST_MARK:
            raise Unsupported("it makes pictures in a way that cannot be followed")
        is_finished = operation.source > NORMALISED or source in finished
        pictures[mark] = pictures[source]
        if name == "rescale" and library == "torch":  # apart from normalising
            if is_finished or tiling.resample is not None:
                raise Unsupported("it rescales in a way of its own")
            tiling.rescales_first = True
        elif name in ("rescale", "normalize"):
            is_finished, pieces[source] = True, operation.before
        elif name != "resize" or operation.before != operation.after:
            if name == "resize" and (
                is_finished or tiling.resample not in (None, operation.detail)
            ):
                raise Unsupported("it resizes after normalising, or with two filters")
            pictures[mark] = _applied(operation, pictures[source], size)
        if name == "resize" and tiling.resample is None:
            tiling.resample = operation.detail
        if is_finished:
            finished.add(mark)
    return tiling, pictures, pieces


def read_trace(
    trace: Sequence[Operation],
    size: Size,
    places: dict[str, list[tuple[int | None, Size | None]]],
    library: str,
) -> Tiling:
    """The tiling of an image of `size`.

    `places` has the mark and the size of each place that the image fills. Without a mark, a place
    holds the latest picture. Without a size, it is as large as the pieces that were normalised.
    """
    tiling, pictures, pieces = _follow(trace, size, library)
    for key, filled in places.items():
        marks = [
            mark % NORMALISED if mark else mark_of_result(len(trace) - 1) for mark, _ in filled
        ]
        in_turn: dict[int, Iterator[Tile]] = {}
        for mark, (_, room) in dict(zip(marks, filled, strict=True)).items():
            if mark not in pictures or mark == LAST_MARK:
                raise Unsupported("it makes pictures in a way that cannot be followed")
            whole = pictures[mark].size
            height, width = map(min, whole, pieces.get(mark, whole), room or whole)
            # An image that needs no resize may be its own thumbnail, and so be used twice.
            if marks.count(mark) % len(tiles := _cut(pictures[mark], (height, width))):
                raise Unsupported("it leaves tiles out")
            in_turn[mark] = cycle(tiles)
        tiling.tiles[key] = [next(in_turn[mark]) for mark in marks]
    return tiling


def _resized(
    source: Picture, size: Size, version: Version, ops: ReferenceOps, choice: Choice
) -> NDArray[np.uint8]:
    """The pixels of a version, as three planes, from those of its source, which has `size`."""
    (height, width), (top, left) = version.resized, version.corner
    # The engines can leave black margins on the right and below. Any other margin needs a copy.
    is_black = version.corner == (0, 0) and not any(version.colour)
    geometry = Geometry(version.resized, version.canvas if is_black else version.resized)
    clip = Clip([Frame("picture", size, lambda: source)], geometry)
    plan = Plan([clip], PLANES, ops, torch.uint8, CPU, is_read_next=True)
    pixels = kept_array((3, *geometry.canvas))
    run(plan, choice, torch.from_numpy(pixels.reshape(plan.shape)))
    if geometry.canvas == version.canvas:
        return pixels
    canvas, colour = kept_array((3, *version.canvas)), np.reshape(version.colour, (-1, 1, 1))
    bottom, right = top + height, left + width
    for margin in (canvas[:, :top], canvas[:, bottom:], canvas[..., :left], canvas[..., right:]):
        margin[...] = colour.astype(np.uint8)
    canvas[:, top:bottom, left:right] = pixels
    return canvas


class TileMaker:
    """The versions of one image. `make` computes each once, and the tiles then cut them."""

    def __init__(self, image: Frame, wanted: Sequence[Version], ops: ReferenceOps) -> None:
        self._image, self._wanted, self._ops = image, wanted, ops
        self._made: dict[Version, NDArray[np.uint8]] = {}

    def _pixels_of(self, version: Version, image: Picture, choice: Choice) -> NDArray[np.uint8]:
        if version not in self._made:
            pixels, size = image, self._image.size
            if version.source:
                pixels, size = self._pixels_of(version.source, image, choice), version.source.canvas
            self._made[version] = _resized(pixels, size, version, self._ops, choice)
        return self._made[version]

    def make(self, choice: Choice) -> None:
        image = self._image.load()
        self._made = {version: self._pixels_of(version, image, choice) for version in self._wanted}

    def resizes(self) -> Iterator[Clip]:
        """Each resize that `make` will do, as an engine would be given it."""
        for wanted in self._wanted:
            version: Version | None = wanted
            while version:
                size = version.source.canvas if version.source else self._image.size
                frame = Frame(self._image.name, size, self._image.load)
                yield Clip([frame], Geometry(version.resized, version.resized))
                version = version.source

    def frame_of(self, tile: Tile) -> Frame:
        top, left, height, width = tile.window or (0, 0, *tile.size)

        def load() -> Picture:
            return self._made[tile.version][:, top : top + height, left : left + width]

        return Frame(self._image.name, (height, width), load)
