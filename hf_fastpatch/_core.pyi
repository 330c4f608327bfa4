from typing import Any

from numpy.typing import NDArray

def instruction_sets() -> tuple[str, ...]: ...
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
    isa: str,
    frames: tuple[NDArray[Any], ...],
    first_row: int,
    horizontal: object | None,
    vertical: object | None,
    layout: tuple[int, int, int, int],
    bands: tuple[int, int],
    element: str,
    values: NDArray[Any],
    out: NDArray[Any],
    streaming: bool,
    /,
) -> None: ...
