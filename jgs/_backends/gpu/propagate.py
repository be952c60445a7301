"""The launches of `Backend.propagate` on a GPU: a printed kernel, and the gradient of a shared matrix."""

from typing import Any

import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jgs._backends.gpu.launch import launch
from jgs._compiler import cuda
from jgs._compiler.batch import Batch
from jgs._compiler.kernel import Kernel
from jgs._compiler.plan import TUNE
from jgs._compiler.printing import stored_type
from jgs._structure import Edges, Schedule
from jgs._structure.dtypes import is_half
from pallas_kernels.tiling import WARP, divide_up

# An H100 has about half this many registers, so each group that it runs at once gets twice the edges of the
# longest row that is walked whole.
_REGISTERS_PER_WHOLE_ROW = 1 << 24
# The merge spreads the columns over at most this many thread blocks, most of which find nothing to do.
_MOST_MERGE_SLICES = 8
# An H100 runs this many warps of the outer products' kernel at once, and none gets fewer rows than that.
_OUTER_WARPS, _FEWEST_OUTER_ROWS = 132 * 8, 256
_OUTER_TILE, _OUTER_THREADS = 64, 128  # as in outer_sum.h
# A larger matrix keeps the tensor cores busy rather than the memory, and XLA uses those better.
_LARGEST_OUTER_SIDE = 256


def run_kernel(kernel: Kernel, batch: Batch, edges: Edges, schedule: Schedule, *, on_host: bool) -> None:
    """`schedule` is that of the end that the kernel walks."""
    printed, own = cuda.print_kernel(kernel), edges.T if kernel.end == "source" else edges
    assert own.ordering is not None
    start, stop, *_ = own.ordering.windows or own.ordering
    reads_edges = kernel.stores or "edge" in kernel.places.values()
    destinations = edges.ordering and edges.ordering.windows and edges.ordering.windows[2]
    graph = [
        *vars(schedule).values(),
        *(start, stop, own.ordering.source, own.ordering.edge if reads_edges else None),
        (destinations or edges.destinations) if kernel.stores else None,
        edges.in_degree if kernel.stores and edges.promised else None,
    ]
    slots, cuts = (
        0 if each is None or not kernel.sums else len(each) for each in (schedule.slot_row, schedule.pieces)
    )
    results = [
        *(ShapeDtypeStruct((own.num_destinations, each.value.aval.size), each.dtype) for each in kernel.sums),
        *(ShapeDtypeStruct((edges.num_edges, each.value.aval.size), each.dtype) for each in kernel.stores),
        *(ShapeDtypeStruct((slots, each.value.aval.size), each.value.aval.dtype) for each in kernel.sums),
    ]
    slices = max(min(printed.merge_tiles, TUNE.get("slices", _MOST_MERGE_SLICES)), 1)
    merge_blocks = divide_up(cuts, WARP) * slices
    fill_blocks = divide_up(edges.num_edges, cuda.FINISH_THREADS) if kernel.stores else 0
    grids = [
        (divide_up(len(schedule.first), printed.runs_per_block) * printed.parts, printed.block_threads),
        (merge_blocks + fill_blocks, cuda.FINISH_THREADS),
    ]
    longest_whole = (
        int(edges.num_edges * printed.group_registers * printed.parts * TUNE.get("join", 1))
        // _REGISTERS_PER_WHOLE_ROW
    )
    sizes = (
        len(schedule.first),
        cuts,
        own.num_sources,
        edges.num_edges,
        longest_whole * bool(kernel.sums),
        merge_blocks,
        slices,
    )
    found = launch(
        printed.source,
        dict(zip(cuda.NAMES, grids, strict=True)),
        graph + batch.operands_of(kernel),
        results,
        sizes,
        on_host=on_host,
    )
    batch.take_results(kernel, found[: len(kernel.sums)], found[len(kernel.sums) :][: len(kernel.stores)])


def add_outer(
    destinations: Array, left: Array, right: Array, precision: Any, *, on_host: bool
) -> Array | None:
    """`totals.Summing.add_outer`. The kernel multiplies in TF32, which holds the half types exactly."""
    (num_edges, per_edge, rows), columns = left.shape, right.shape[2]
    is_default = precision is None or (
        isinstance(precision, tuple) and lax.Precision.HIGHEST not in precision
    )
    fits = all(is_half(each.dtype) or (each.dtype == np.float32 and is_default) for each in (left, right))
    if not fits or min(rows, columns) > _LARGEST_OUTER_SIDE or not TUNE.get("outer", 1):
        return None
    source = f"""// The gradient of a [{rows}, {columns}] matrix. jgs has printed it.
#include "outer_sum.h"

using Arguments = OuterSumArguments<{stored_type(left.dtype)}, {stored_type(right.dtype)}>;
JGS_KERNEL(jgs_propagate_outer_sum, kOuterSumThreads) {{ OuterSum<{rows}, {columns}, {per_edge}>(a); }}
JGS_EXPORT(jgs_propagate_outer_sum)
"""
    tiles, count = divide_up(rows, _OUTER_TILE) * divide_up(columns, _OUTER_TILE), num_edges * per_edge
    per_chunk = max(
        divide_up(count, 16 * max(TUNE.get("outer_warps", _OUTER_WARPS) // tiles, 1)) * 16, _FEWEST_OUTER_ROWS
    )
    chunks = divide_up(count, per_chunk)
    [partial] = launch(
        source,
        {"jgs_propagate_outer_sum": (divide_up(chunks * tiles * WARP, _OUTER_THREADS), _OUTER_THREADS)},
        [destinations, left.reshape(count, rows), right.reshape(count, columns)],
        [ShapeDtypeStruct((chunks, rows, columns), np.float32)],
        [count, per_chunk],
        on_host=on_host,
    )
    return partial.sum(0)
