"""Launches the radix sort of `include/sort.h`.

XLA's sort takes every bit of a key's type. Rows have far fewer: 100,000 need two passes here, and four there.
"""

import numpy as np
from jax import Array, ShapeDtypeStruct

from jgs._backends.launch import Target, launch, source_of
from pallas_kernels.tiling import divide_up

_THREADS, _TILE = 512, 4096  # as in sort.h
# The bits of a digit. Each of its values needs a thread, and fewer bits would only add kernels to compile.
_FEWEST_BITS, _MOST_BITS = 6, 9
MOST_EDGES = 2**31 - _TILE  # The last tile is counted whole.


def sort_by_row(target: Target, rows: Array, values: Array | None, num_rows: int) -> tuple[Array, Array]:
    """`Backend.sort_by_row` for one list of edges."""
    passes = max(divide_up(num_rows.bit_length(), _MOST_BITS), 1)
    bits, tiles = max(divide_up(num_rows.bit_length(), passes), _FEWEST_BITS), divide_up(len(rows), _TILE)
    calls, grids = {}, {}
    for number in range(passes):
        for step, blocks in (("Count", tiles), ("Scan", 1 << bits), ("Move", tiles)):
            name = f"jgs_sort_{step.lower()}{number}"
            calls[name], grids[name] = f"Pass<{bits}, {number}, {passes}>::{step}", (blocks, _THREADS)
    source = source_of(target, "Sorts edges by their row", "sort.h", None, calls, f"{_THREADS}, 2")
    lengths = [len(rows)] * 2 + [len(rows) * (passes > 1)] * 2 + [(tiles + 1) << bits]
    results = [ShapeDtypeStruct((length,), np.int32) for length in lengths]
    keys, found, *_ = launch(target, source, grids, [rows, values], results, [len(rows), num_rows, tiles])
    return keys, found
