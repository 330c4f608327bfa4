"""Count the instructions that the `cpu_exact` kernel runs for each output value. It needs no GPU.

This compiles the kernel for an H100, and weighs each loop by its turns in an average tile.
"""

import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from hf_fastpatch.engines.native.axes import integer_taps
from hf_fastpatch.engines.triton import kernel

RESIZES = [((1080, 1920), (320, 576)), ((720, 1280), (448, 832)), ((1080, 1920), (1088, 1920))]


def instructions_by_depth() -> tuple[list[int], int]:
    """The instructions outside any loop, in the outer and in the inner one; and the threads."""
    names = kernel.write_tiles.arg_names
    values = kernel.RESIZE_BYTES.value, "float32", 16, 2, 2, kernel.TILE_ROWS, kernel.TILE_COLUMNS
    types = ["*i64", "*i32", "*i32", "*i32"] + ["constexpr"] * len(values)
    signature, constants = zip(names, types, strict=True), zip(names[4:], values, strict=True)
    source = ASTSource(kernel.write_tiles, dict(signature), dict(constants))
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"enable_fp_fusion": False})
    with tempfile.TemporaryDirectory() as folder:
        (binary := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", binary]
        listing = subprocess.check_output(command, text=True)
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", listing)
    code = {int(address, 16): text for address, text in lines if "NOP" not in text}
    jumps = {address: re.search(r"BRA.*0x(\w+)", text) for address, text in code.items()}
    loops = [(int(j[1], 16), end) for end, j in jumps.items() if j and int(j[1], 16) < end]
    depths = [sum(start <= address <= end for start, end in loops) for address in code]
    return np.bincount(depths).tolist(), 32 * compiled.metadata.num_warps


def turns(inputs: int, outputs: int, tile: int, per_turn: int) -> float:
    """The average over an axis's tiles."""
    starts, _, weights, _ = integer_taps("torch", "bicubic", inputs, outputs)
    first = np.arange(0, outputs, tile)
    stops = np.minimum(starts[np.minimum(first + tile, outputs) - 1] + weights.shape[1], inputs)
    return float(np.ceil((stops - starts[first]) / per_turn).mean())


def main() -> None:
    (once, outer, inner), threads = instructions_by_depth()
    for size, resized in RESIZES:
        down = turns(size[0], resized[0], kernel.TILE_ROWS, kernel.SOURCE_ROWS.value)
        across = turns(size[1], resized[1], kernel.TILE_COLUMNS, kernel.SOURCE_COLUMNS.value)
        per_tile = threads * (once + down * (outer + across * inner))
        print(f"{size} to {resized}: {per_tile / kernel.TILE_ROWS / kernel.TILE_COLUMNS:.0f}")


if __name__ == "__main__":
    main()
