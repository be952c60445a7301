"""Launches the radix sort of `include/sort.h`.

XLA's sort takes every bit of a key's type. Rows have far fewer: 100,000 need two passes here, and four there.
"""

import numpy as np
from jax import Array, ShapeDtypeStruct

from jgs._backends.launch import Target, launch
from pallas_kernels.tiling import divide_up

_THREADS, _TILE = 512, 4096  # as in sort.h
_FEWEST_BITS, _MOST_BITS = 6, 9  # of a digit. A thread takes each, and fewer would only make more kernels.
MOST_EDGES = 2**31 - _TILE  # The last tile is counted whole.


def sort_by_row(target: Target, rows: Array, values: Array | None, num_rows: int) -> tuple[Array, Array]:
    """`Backend.sort_by_row` for one list of edges."""
    passes = max(divide_up(num_rows.bit_length(), _MOST_BITS), 1)
    bits, tiles = max(divide_up(num_rows.bit_length(), passes), _FEWEST_BITS), divide_up(len(rows), _TILE)
    lines, grids = (
        ["// Sorts edges by their row. jgs has printed it.", '#include "cuda.h"', '#include "sort.h"'],
        {},
    )
    for number in range(passes):
        for step, blocks in (("Count", tiles), ("Scan", 1 << bits), ("Move", tiles)):
            name = f"jgs_sort_{step.lower()}{number}"
            grids[name] = blocks, _THREADS
            lines.append(
                f"JGS_KERNEL({name}, {_THREADS}, 2) {{ Pass<{bits}, {number}, {passes}>::{step}(a); }}"
            )
    lines.append(f"JGS_EXPORT({', '.join(grids)})\n")
    lengths = [len(rows)] * 2 + [len(rows) * (passes > 1)] * 2 + [(tiles + 1) << bits]
    results = [ShapeDtypeStruct((length,), np.int32) for length in lengths]
    keys, found, *_ = launch(
        target, "\n".join(lines), grids, [rows, values], results, [len(rows), num_rows, tiles]
    )
    return keys, found
