"""The printed kernels around XLA's matrix products on edges, which spare it a copy of an array on edges."""

from typing import Any

import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jgs._backends.launch import Target, launch, source_of
from jgs._compiler.cuda_layout import WARP
from jgs._compiler.operations import is_kernel_type
from jgs._compiler.printing import stored_type
from jgs._structure.dtypes import accumulator, is_float, is_half

_CLEARED_EDGES = {"cpu": 16_384, "cuda": 512, "host": 512}  # for each task, or each thread block
# An H100 runs this many warps of the outer products' kernel at once, and half as many again with half a tile
# each. A CPU gets this many tasks whatever its number of cores, so that the order of the sum is fixed.
_GPU_TASKS, _CPU_TASKS, _FEWEST_ROWS = 132 * 8, 64, 256
_GPU_TILE, _GPU_THREADS, _CPU_TILE = 64, 128, 128  # as in outer_sum_cuda.h and outer_sum_cpu.h
# A larger matrix keeps the tensor cores busy rather than the memory, and XLA uses those better.
_LARGEST_GPU_SIDE = 256


def clear_padding(target: Target, destinations: Array, rows: Array) -> Array:
    """Sets the padding's rows to 0 in place, and touches no other."""
    num_edges, share = len(rows), _CLEARED_EDGES[target]
    name, call = (
        "jgs_propagate_clear",
        f"ClearPadding<{rows.size // num_edges * rows.dtype.itemsize}, {share}>",
    )
    source = source_of(
        target, "Zeroes the padding's rows", "padding.h", "PaddingArguments", {name: call}, share
    )
    grid = _divide_up(num_edges, share), 4 * share if target == "cpu" else share
    result = ShapeDtypeStruct(rows.shape, rows.dtype)
    return launch(target, source, {name: grid}, [destinations, rows], [result], [num_edges], {1: 0})[0]


def add_outer(target: Target, destinations: Array, left: Array, right: Array, precision: Any) -> Array | None:
    """`totals.Summing.add_outer`. A GPU multiplies in TF32, which holds the half types exactly."""
    (num_edges, per_edge, rows), columns = left.shape, right.shape[2]
    if not all(is_kernel_type(each.dtype) and is_float(each.dtype) and each.size for each in (left, right)):
        return None
    if target != "cpu":
        is_default = precision is None or (
            isinstance(precision, tuple) and lax.Precision.HIGHEST not in precision
        )
        fits = all(is_half(each.dtype) or (each.dtype == np.float32 and is_default) for each in (left, right))
        if not fits or min(rows, columns) > _LARGEST_GPU_SIDE:
            return None
    wide = np.promote_types(accumulator(left.dtype), accumulator(right.dtype))
    source = source_of(
        target,
        f"The gradient of a [{rows}, {columns}] matrix",
        f"outer_sum_{'cpu' if target == 'cpu' else 'cuda'}.h",
        f"OuterSumArguments<{', '.join(map(stored_type, (left.dtype, right.dtype, wide)))}>",
        {"jgs_propagate_outer_sum": f"OuterSum<{rows}, {columns}, {per_edge}>"},
        _GPU_THREADS,
    )
    tile, tasks = (_CPU_TILE, _CPU_TASKS) if target == "cpu" else (_GPU_TILE, _GPU_TASKS)
    tasks += tasks // 2 * (target != "cpu" and 2 * min(rows, columns) <= tile)
    tiles, count = _divide_up(rows, tile) * _divide_up(columns, tile), num_edges * per_edge
    per_chunk = (
        max(_divide_up(num_edges, max(tasks // tiles, 1)), _divide_up(_FEWEST_ROWS, per_edge)) * per_edge
    )
    chunks = _divide_up(count, per_chunk)
    if target == "cpu":
        grid = chunks * tiles, per_chunk * min(rows, tile) * min(columns, tile) // 8
    else:
        grid = _divide_up(chunks * tiles * WARP, _GPU_THREADS), _GPU_THREADS
    [partial] = launch(
        target,
        source,
        {"jgs_propagate_outer_sum": grid},
        [destinations, left.reshape(count, rows), right.reshape(count, columns)],
        [ShapeDtypeStruct((chunks, rows, columns), wide)],
        [count, per_chunk],
    )
    return partial.sum(0)


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)
