from typing import Any, TypeAlias

from numpy.typing import NDArray

# Parts, whether they lie side by side, and a blend table.
_Frame: TypeAlias = tuple[tuple[NDArray[Any], ...], bool, NDArray[Any] | None]
# An instruction set, the horizontal and the vertical axis, a divisor and a factor.
_Resize: TypeAlias = tuple[str, object, object, float, float]

def instruction_sets() -> tuple[str, ...]: ...
def compute_taps(
    inputs: int, outputs: int, first: float, length: float, radius: int, in_16_bits: bool, /
) -> tuple[bytearray, bytearray, bytearray, int]: ...
def make_axis(
    inputs: int,
    start: NDArray[Any],
    count: NDArray[Any],
    weights: NDArray[Any],
    precision: int,
    fused_from: NDArray[Any] | None,
    arrange_for: str | None,
    /,
) -> object: ...
def write_bands(
    frames: tuple[_Frame, ...],
    resize: _Resize,
    layout: tuple[int, int, int, bool],
    canvas_width: int,
    bands: tuple[int, int],
    element: str,
    values: NDArray[Any],
    out: NDArray[Any],
    streaming: bool,
    /,
) -> None: ...
def write_planes(
    frame: _Frame,
    resize: _Resize,
    canvas: tuple[int, int],
    rows: tuple[int, int],
    element: str,
    values: NDArray[Any],
    out: NDArray[Any],
    streaming: bool,
    /,
) -> None: ...
def write_rows(
    frame: _Frame, resize: _Resize, first_row: int, out: NDArray[Any], streaming: bool = False, /
) -> None: ...
def write_runs(
    isa: str, stored: NDArray[Any], run: int, values: NDArray[Any], out: NDArray[Any], /
) -> None: ...
