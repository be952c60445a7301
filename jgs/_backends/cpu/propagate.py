"""`Backend.propagate` on a CPU, where the C++ interpreter takes the place of the GPU's row kernels.

If XLA has steps to run for each edge, such as matrix products, the edges go through both in tiles. A tile's
intermediate values then stay in the cache, where those of all edges would go through main memory. Nothing is
sorted, but a `Graph`'s orderings are used where there are no tiles.
"""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs._backends.cpu import instructions
from jgs._dtypes import accumulator
from jgs._message.batch import Batch
from jgs._message.message import ENDS, Message
from jgs._message.stages import Pass, Stages, divide
from jgs._structure import Edges

# What a tile's edges pass between XLA and the interpreter takes about this many bytes. The size does not
# depend on the machine, so neither does the order of the sums.
_TILE_BYTES = 4 << 20
_FEWEST_EDGES, _MOST_EDGES = 64, 16384


def propagate(edges: Edges, message: Message, arrays: Sequence[Array]) -> list[Array]:
    all_ends, counts, num_edges = (
        (edges.sources, edges.destinations),
        (edges.num_sources, edges.num_destinations),
        edges.num_edges,
    )
    stages = divide(message, instructions.ABILITIES)
    outputs = list(zip(message.opened.outputs, message.outputs.values(), strict=True))
    size = num_edges
    if stages.traffic:
        fitting = 1 << (_TILE_BYTES // (4 * stages.traffic)).bit_length() >> 1
        size = min(max(fitting, _FEWEST_EDGES), _MOST_EDGES, num_edges)

    def step(number: Array, held: list[Array]) -> list[Array]:
        # The last tile ends with the last edge, so it may begin with edges that have been counted already.
        start = jnp.minimum(number * size, num_edges - size)
        counted_already = number * size - start
        sources, destinations = ends = [lax.dynamic_slice_in_dim(each, start, size) for each in all_ends]  # type: ignore[arg-type]
        pairs = zip(message.inputs.values(), arrays, strict=True)
        own_arrays = [
            lax.dynamic_slice_in_dim(array, start, size) if place == "edge" else array
            for place, array in pairs
        ]
        batch = Batch(message, own_arrays, sources, destinations, widens=True)
        totals, summed = dict(zip(dict.fromkeys(outputs), held, strict=True)), dict[Any, Array]()
        for own in stages.passes:
            keys = [(value, own.end) for value in own.sums]
            order = (
                _cheapest_order(edges, own, stages, batch)
                if size == num_edges
                else (sources, destinations, None)
            )
            before = [totals[key] for key in keys]
            sums, stored = instructions.run_pass(
                stages.operations, own, batch, order, counts, counted_already, before
            )
            summed |= dict(zip(keys, sums, strict=True))
            for value, array in zip(own.stores, stored, strict=True):
                batch.provide(value, array)

        is_new = lax.iota(jnp.int32, size) >= counted_already
        for (value, place), total in totals.items():
            if place == "edge":
                total = lax.dynamic_update_slice_in_dim(
                    total, batch.per_edge(value).astype(total.dtype), start, 0
                )
            elif place == "shared":
                total += batch.total(value, jax.ops.segment_sum, is_new & (destinations >= 0))
            elif (value, place) not in summed:
                rows = total.at[jnp.where(is_new, ends[ENDS.index(place)], -1)]
                total = rows.add(
                    batch.unmasked(value).astype(total.dtype), mode="drop", wrap_negative_indices=False
                )
            totals[value, place] = summed.get((value, place), total)
        return list(totals.values())

    shapes = dict(zip(outputs, message.result_shapes(edges), strict=True))
    held = [
        lax.empty(shape, dtype) if place == "edge" else jnp.zeros(shape, accumulator(dtype))
        for (_, place), (shape, dtype) in shapes.items()
    ]
    tiles = -(-num_edges // size)
    held = (
        step(jnp.asarray(0, np.int32), held)
        if tiles == 1
        else lax.fori_loop(np.int32(0), np.int32(tiles), step, held)
    )
    results = dict(zip(shapes, held, strict=True))
    return [results[key].astype(key[0].aval.dtype) for key in outputs]


def _cheapest_order(edges: Edges, own: Pass, stages: Stages, batch: Batch) -> tuple[Any, Any, Array | None]:
    """As `Edges.walk`, grouped by the end whose rows are the larger. Those then stay in the cache."""
    elements = collections.Counter[str]({own.end: 2 * sum(value.aval.size for value in own.sums)})
    for value in own.inputs(stages.operations):
        elements[batch.in_memory(value)[0]] += value.aval.size
    if elements["source"] <= elements["destination"]:
        return edges.walk()
    destinations, sources, places = edges.T.walk()
    return sources, destinations, places
