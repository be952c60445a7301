"""Prints what `tl.gather` becomes on sm_90 in each tile of the suite `arrays`. It needs Triton, but no GPU.

Run it as `python -m bench.gather_ptx`.

The `triton` back end gathers within a tile if the axis has 9 to 128 elements, at least a quarter as many are
taken, and the axes after it hold one element or more than 16. With Triton 3.6.0, on stacks of square float32
arrays, one thread has these instructions in the whole kernel:

=========  ====  =================  ========  =======================
array      axis  tile of a program  shuffles  shared loads and stores
=========  ====  =================  ========  =======================
32 x 32    0     32 x 32            8         25
32 x 32    1     32 x 32            8         22
64 x 64    0     64 x 32            32        46
64 x 64    1     32 x 64            32        34
128 x 128  0     128 x 32           128       92
128 x 128  1     32 x 128           128       0
=========  ====  =================  ========  =======================

The gather itself is always warp shuffles: 1, 2 and 4 for each element as the axis grows. Shared memory serves
to move a tile between the layout of wide loads and the one in which a warp holds the whole axis. Triton 3.9.0
gives the same shuffles, and up to 6 fewer shared accesses.
"""

import collections
import inspect
import re
from typing import Any
from unittest import mock

import jax
import numpy as np
import triton
from triton.backends.compiler import GPUTarget

from bench import report
from bench.suites import arrays
from pallas_kernels.routes import triton_call
from pallas_kernels.scatter import take_in_tile
from pallas_kernels.scatter.tiling import for_take_in_tile


def _compile(shape: tuple[int, ...]) -> tuple[dict[str, Any], str]:
    """The constants and the PTX of the kernel that `take` launches on float32 of this shape."""
    x, indices = (jax.ShapeDtypeStruct(shape, dtype) for dtype in (np.float32, np.int32))
    with mock.patch.object(triton_call, "call") as call:
        take_in_tile.take(x, indices, for_take_in_tile(shape[1], *shape[1:]))  # type: ignore[arg-type]
    (kernel, launch), constants = call.call_args.args, dict(call.call_args.kwargs)
    signature = dict(zip(kernel.arg_names, ("*fp32", "*i32", "*fp32"), strict=False))
    aligned = {(number,): [["tt.divisibility", 16]] for number in range(3)}
    source = triton.compiler.ASTSource(
        kernel, signature | dict.fromkeys(constants, "constexpr"), constants, aligned
    )
    built = triton.compile(
        source,
        GPUTarget("cuda", 90, 32),
        {"num_warps": launch.warps, "num_stages": 1, "enable_fp_fusion": True},
    )
    return constants, built.asm["ptx"]


def _instructions(ptx: str) -> collections.Counter[tuple[bool, str]]:
    """Counts shuffles and shared-memory accesses, by whether they come from the line of `tl.gather`."""
    lines, first = inspect.getsourcelines(take_in_tile.jgs_triton_take_in_tile.fn)
    gather_line = first + next(number for number, line in enumerate(lines) if "tl.gather(" in line)
    counts: collections.Counter[tuple[bool, str]] = collections.Counter()
    in_gather = False
    for line in ptx.splitlines():
        if location := re.match(r"\s*\.loc\s+\d+\s+(\d+)", line):
            in_gather = int(location[1]) == gather_line
        elif "shfl.sync" in line:
            counts[in_gather, "shuffle"] += 1
        elif re.search(r"\b(ld|st)(\.shared|matrix)", line):
            counts[in_gather, "shared"] += 1
    return counts


def table() -> str:
    rows = []
    for side in arrays.TILE_SIDES:
        for axis in (0, 1):
            constants, ptx = _compile(arrays.tiles(side, axis))
            outer, held, inner = (constants[name] for name in ("TILE_OUTER", "TILE_TAKEN", "TILE_INNER"))
            counts = _instructions(ptx)
            rows.append(
                [
                    f"{side} x {side}",
                    str(axis),
                    f"{outer * held} x {inner}" if axis == 0 else f"{outer} x {held}",
                    "warp shuffles" if counts[True, "shuffle"] else "shared memory",
                    str(counts[True, "shuffle"] + counts[False, "shuffle"]),
                    str(counts[True, "shared"] + counts[False, "shared"]),
                ]
            )
    head = ["array", "axis", "tile of a program", "`tl.gather` uses", "shuffles", "shared loads and stores"]
    return report.table(head, rows)


if __name__ == "__main__":
    print(f"Triton {triton.__version__}, sm_90, instructions of one thread\n\n{table()}")
