"""What the steps share: when they run, how they are probed, and their way to the kernel."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...common.probes import probe
from ...common.threads import parallel_map
from ...engines.choice import Choice, choose
from ...engines.engine import forced
from ...engines.native.axes import byte_resize, in_pass_order
from ...engines.native.core import core, instruction_set
from ...engines.native.engine import NativeEngine
from ...plan.pictures import Pixels, Size, size_of
from ...plan.plans import CPU, PLANES, Clip, Frame, Geometry, Plan
from ...scope import Result, current_scope
from ...sources.views import view_of
from ..fused.reference import LibraryOps

_ROWS_AT_ONCE = 128  # they stay in cache until they are packed


def steps_are_on() -> bool:
    return not torch.compiler.is_compiling() and current_scope().steps is not None


def probe_step(key: tuple[object, ...], run: Callable[[], Result]) -> Result | None:
    """What `run` found when this kind of input was first met. None leaves the step to upstream."""
    if instruction_set(wanted := forced()) is None:
        return None
    try:
        return probe((key, wanted), run)
    except TypeError:  # the key holds an argument that we do not know
        return None


def counted(step: str, result: Result) -> Result:
    if (steps := current_scope().steps) is not None:
        steps.append(step)
    return result


def _frame(picture: Pixels) -> Frame:
    return Frame("picture", size_of(picture), lambda: picture)


def _plan(ops: LibraryOps, pictures: Sequence[Pixels], size: Size) -> Plan:
    clip = Clip([_frame(picture) for picture in pictures], Geometry(size, size))
    return Plan([clip], PLANES, ops, torch.float32 if ops.table else torch.uint8, CPU)


@dataclass(frozen=True)
class Writer:
    ops: LibraryOps
    engine: NativeEngine

    def planes(self, pictures: Sequence[Pixels], out: NDArray[Any]) -> None:
        """`out` is (picture, 3, row, column), and has the size that is wanted."""
        plan = _plan(self.ops, pictures, (out.shape[2], out.shape[3]))
        self.engine.write(plan, torch.from_numpy(out.reshape(-1, 3)))

    def pixels(self, pictures: Sequence[Pixels], out: NDArray[np.uint8]) -> None:
        """`out` is (picture, row, column, 3), and has the size that is wanted."""
        size, ops, isa = (out.shape[1], out.shape[2]), self.ops, self.engine.isa

        def write(index: int) -> None:
            picture = in_pass_order(isa, self.engine.variant, ops.filter, pictures[index], size)
            resize = byte_resize(isa, ops.library, ops.filter, size_of(picture), size)
            view, wide = view_of(picture), np.empty((_ROWS_AT_ONCE, size[1], 4), np.uint8)
            for top in range(0, size[0], _ROWS_AT_ONCE):
                block = wide[: size[0] - top].transpose(2, 0, 1)
                core.write_rows(view, resize, top, block)
                pack([block], out[index, top:])

        parallel_map(write, range(len(pictures)), torch.get_num_threads())


def writer_for(ops: LibraryOps, resizes: bool = False) -> Writer | None:
    """None unless the kernel itself does all of the work, and has passed its self-check."""
    plan = _plan(ops, [np.zeros((3, 4, 4), np.uint8)], (2, 2) if resizes else (4, 4))
    choice: Choice = choose(plan)
    if isinstance(choice.engine, NativeEngine) and not choice.engine.variant.torch_resizes:
        return Writer(ops, choice.engine)
    return None


def pack(blocks: Iterable[NDArray[np.uint8]], out: NDArray[np.uint8]) -> None:
    """Runs of rows, each (4, rows, width), into the contiguous (row, column, 3) array `out`."""
    top = 0
    for block in blocks:
        pixels = block.transpose(1, 2, 0)
        height, width, _ = pixels.shape
        rows = out[top : top + height]
        # Whole words go three bytes apart, so each covers the spare byte of the one before. That
        # is ten times as quick as copying bytes. A row's last word would reach beyond it.
        words = np.ndarray((height, width - 1), np.uint32, rows.data, 0, (3 * width, 3))
        words[:] = pixels[:, :-1].view(np.uint32)[..., 0]
        rows[:, -1] = pixels[:, -1, :3]
        top += height
