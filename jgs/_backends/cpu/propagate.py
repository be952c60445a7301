"""`Backend.propagate` on a CPU, where printed C++ runs on the row scheduler.

If XLA has steps to run for each edge, such as a sort or a very large matrix product, the edges go through
both in tiles. A tile is a stretch of consecutive edges, so only one tile's intermediate values are in memory
at a time.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jgs._backends import library, products
from jgs._backends.cpu.calls import call, row_operands
from jgs._compiler import build, cpp, softmax, totals
from jgs._compiler.batch import Batch
from jgs._compiler.kernel import Kernel
from jgs._compiler.message import ENDS, Message, Place
from jgs._compiler.plan import Plan
from jgs._compiler.products import count_terms, pitch
from jgs._compiler.program import Value
from jgs._structure import Edges
from jgs._structure.dtypes import accumulator
from jgs._structure.reductions import identity

# What a tile's edges pass between XLA and the kernels takes at most this many bytes. With a fifth of it, two
# cores were up to 15% slower, and sixteen mostly waited for their threads to wake. The size is the same on
# every machine, and so is the order of the sums.
_TILE_BYTES = 20 << 20
# Unless that is this many times the edges' own operands and results, tiles save little memory. Copying those
# in and out made a mesh model's message a fifth slower.
_TRAFFIC_PER_HELD = 4
_FEWEST_EDGES, _MOST_EDGES = 64, 1 << 16
# A kernel adds up a matrix's gradient in chunks of edges, whose number does not depend on that of the cores.
# Each chunk has a copy of it, so large matrices get the lower number.
_EDGES_PER_CHUNK, _MOST_CHUNKS, _MOST_LARGE_CHUNKS, _LARGE_ELEMENTS = 1024, 64, 16, 1 << 16

_SUMMING = totals.Summing(jax.ops.segment_sum, functools.partial(products.add_outer, "cpu"))


def count_tiles(message: Message, plan: Plan, num_edges: int) -> int:
    placed = (*plan.analysis.inputs.items(), *plan.analysis.outputs)
    if message.join == "softmax" and not any(kernel.sums for kernel in plan.kernels):
        return 1
    if plan.traffic <= _TRAFFIC_PER_HELD * sum(value.aval.size for value, place in placed if place == "edge"):
        return 1
    return -(-num_edges // min(max(_TILE_BYTES // (4 * plan.traffic), _FEWEST_EDGES), _MOST_EDGES))


def run_kernel(kernel: Kernel, batch: Batch, edges: Edges) -> None:
    """On all edges. A kernel that sums nothing is not worth a sort."""
    walked = edges.T if kernel.end == "source" else edges
    reads_edge = bool(kernel.stores) or "edge" in kernel.places.values()
    if kernel.sums or walked.ascends:
        _call(kernel, batch, walked.destinations, row_operands(walked.ordering, reads_edge), walked, None)
    else:
        _call(kernel, batch, walked.destinations, [walked.sources], walked, [])


def _call(
    kernel: Kernel, batch: Batch, row_end: Array, rows: list[Any], sizes: Edges, before: list[Array] | None
) -> None:
    """`row_end` has each edge's node at the end that the kernel walks, and `rows` is from `row_operands`.

    Unless `before` is None, the kernel adds to those sums. `rows` then holds only each edge's other end.
    """
    sums = [
        ShapeDtypeStruct((sizes.num_destinations, each.value.aval.size), each.value.aval.dtype)
        for each in kernel.sums
    ]
    stores = [ShapeDtypeStruct((len(row_end), each.value.aval.size), each.dtype) for each in kernel.stores]
    most = _MOST_LARGE_CHUNKS if count_terms([], kernel.outer_sums) > _LARGE_ELEMENTS else _MOST_CHUNKS
    chunks = min(-(-len(row_end) // _EDGES_PER_CHUNK), most) if kernel.outer_sums else 0
    outer_sums = [ShapeDtypeStruct((chunks, *each.shape), each.dtype) for each in kernel.outer_sums]
    inputs = batch.operands_of(kernel) + [
        each.padded(batch[each.matrix], each.row.aval.size, pitch(each.result)) for each in kernel.products
    ]
    results = call(
        "propagate",
        sums + stores + outer_sums,
        [row_end, *rows, *inputs],
        before or (),
        **build.start(cpp.source_of(kernel), build.HOST, library.instruction_set())._asdict(),
        num_nodes=sizes.num_destinations,
        num_others=sizes.num_sources,
        num_inputs=len(inputs),
        num_sums=len(sums),
        num_stored=len(stores),
        num_chunks=chunks,
        adds=before is not None,
    )
    batch.take_results(kernel, results)


def in_tiles(edges: Edges, message: Message, plan: Plan, arrays: Sequence[Array], tiles: int) -> list[Array]:
    analysis, num_edges = plan.analysis, edges.num_edges
    size = -(-num_edges // tiles)
    shapes = dict(zip(analysis.outputs, message.result_shapes(edges), strict=True))
    summed = {(each.value, kernel.end) for kernel in plan.kernels for each in kernel.sums}
    # The loop sees flat rows. XLA may lay out an array of more axes differently, and copy it for each tile.
    flat = [lax.collapse(array, 1) if array.ndim > 2 else array for array in arrays]

    def step(number: Array, held: list[Array]) -> list[Array]:
        # The last tile ends with the last edge, so the first may overlap the second. It takes those edges for
        # padding, and its zeros for them are then overwritten.
        stop = num_edges - (tiles - 1 - number) * size
        start = jnp.maximum(stop - size, 0)
        is_new = lax.iota(jnp.int32, size) < stop - start
        ends = {
            end: jnp.where(is_new, lax.dynamic_slice_in_dim(each, start, size), -1)  # type: ignore[arg-type]
            for end, each in zip(ENDS, (edges.sources, edges.destinations), strict=True)
        }
        tile_arrays = [
            lax.dynamic_slice_in_dim(rows, start, size).reshape(size, *array.shape[1:])
            if place == "edge"
            else rows.reshape(array.shape)
            for place, array, rows in zip(message.inputs.values(), arrays, flat, strict=True)
        ]
        batch = Batch(analysis, tile_arrays, ends["source"], ends["destination"])
        found = dict(zip(shapes, held, strict=True))
        for kernel in plan.kernels:
            walked, other = (edges.T, ENDS[1]) if kernel.end == "source" else (edges, ENDS[0])
            before = [found[each.value, kernel.end] for each in kernel.sums]
            _call(kernel, batch, ends[kernel.end], [ends[other]], walked, before)
        sums, batch.sums = batch.sums, {}  # These hold earlier tiles too, so no total may start from them.
        for (value, place), total in found.items():
            if (value, place) in sums:
                total = sums[value, place]
            elif place == "edge":
                total = lax.dynamic_update_slice_in_dim(
                    total, batch.per_edge(value).reshape(size, -1), start, 0
                )
            elif place == "shared":
                total += totals.total(batch, value, _SUMMING).reshape(total.shape)
            else:
                terms = batch.unmasked(value).astype(total.dtype).reshape(size, -1)
                total = getattr(total.at[ends[place]], message.join)(
                    terms, mode="drop", wrap_negative_indices=False
                )
            found[value, place] = total
        return [each.reshape(before.shape) for each, before in zip(found.values(), held, strict=True)]

    def initial(value: Value, place: Place) -> Array:
        shape = (shapes[value, place][0][0], value.aval.size) if place != "shared" else value.shape
        if place == "edge":
            return lax.empty(shape, value.aval.dtype)
        dtype = value.aval.dtype if (value, place) in summed else accumulator(value.aval.dtype)
        if message.join == "softmax":
            return jnp.full(shape, softmax.first_top(dtype) if value is analysis.outputs[0][0] else 0, dtype)
        return jnp.full(shape, identity(message.join, dtype))

    held = lax.fori_loop(np.int32(0), np.int32(tiles), step, [initial(*key) for key in shapes])
    results = dict(zip(shapes, held, strict=True))
    pairs = zip(analysis.outputs, message.result_shapes(edges), strict=True)
    return [results[key].reshape(shape).astype(dtype) for key, (shape, dtype) in pairs]
