"""`Backend.propagate` on a CPU, where the C++ interpreter takes the place of the GPU's row kernels.

If XLA has steps to run for each edge, such as matrix products, the edges go through both in tiles. A tile is
a stretch of consecutive edges, so only one tile's intermediate values are in memory at a time. Nothing is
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
from jgs._compiler.batch import Batch
from jgs._compiler.message import ENDS, Message
from jgs._compiler.stages import Pass, Stages, divide
from jgs._structure import Edges
from jgs._structure.dtypes import accumulator

# What a tile's edges pass between XLA and the interpreter takes at most this many bytes. With a fifth of it,
# two cores were up to 15% slower, and sixteen mostly waited for their threads to wake. The size is the same
# on every machine, and so is the order of the sums.
_TILE_BYTES = 20 << 20
# Unless that is this many times the edges' own operands and results, tiles save little memory. Copying those
# in and out made a mesh model's message a fifth slower.
_TRAFFIC_PER_HELD = 4
_FEWEST_EDGES, _MOST_EDGES = 64, 1 << 16


def _edges_per_tile(message: Message, stages: Stages, num_edges: int) -> int:
    values = [*message.opened.inputs, *message.opened.outputs]
    places = [*message.inputs.values(), *message.outputs.values()]
    held = sum(value.aval.size for value, place in zip(values, places, strict=True) if place == "edge")
    if stages.traffic <= _TRAFFIC_PER_HELD * held:
        return num_edges
    return min(max(_TILE_BYTES // (4 * stages.traffic), _FEWEST_EDGES), _MOST_EDGES)


def propagate(edges: Edges, message: Message, arrays: Sequence[Array]) -> list[Array]:
    num_edges, counts = edges.num_edges, (edges.num_sources, edges.num_destinations)
    stages = divide(message, instructions.ABILITIES)
    outputs = list(zip(message.opened.outputs, message.outputs.values(), strict=True))
    shapes = dict(zip(outputs, message.result_shapes(edges), strict=True))
    tiles = -(-num_edges // _edges_per_tile(message, stages, num_edges))
    size = -(-num_edges // tiles)
    # The loop sees flat rows. XLA may lay out an array of more axes differently, and copy it for each tile.
    flat = [_flatten(array) for array in arrays]

    def step(number: Array, held: list[Array]) -> list[Array]:
        # The last tile ends with the last edge, so the first may overlap the second. It takes those edges for
        # padding, and its zeros for them are then overwritten.
        stop = num_edges - (tiles - 1 - number) * size
        start = jnp.maximum(stop - size, 0)
        is_own = lax.iota(jnp.int32, size) < stop - start
        sources, destinations = ends = [
            jnp.where(is_own, lax.dynamic_slice_in_dim(each, start, size), -1)  # type: ignore[arg-type]
            for each in (edges.sources, edges.destinations)
        ]
        own_arrays = [
            lax.dynamic_slice_in_dim(rows, start, size).reshape(size, *array.shape[1:])
            if place == "edge"
            else rows.reshape(array.shape)
            for place, array, rows in zip(message.inputs.values(), arrays, flat, strict=True)
        ]
        batch = Batch(message, own_arrays, sources, destinations, widens=True)
        totals = {key: total.reshape(shapes[key][0]) for key, total in zip(shapes, held, strict=True)}
        summed = dict[Any, Array]()
        for own in stages.passes:
            keys = [(value, own.end) for value in own.sums]
            order = (
                _cheapest_order(edges, own, stages, batch)
                if size == num_edges
                else (sources, destinations, None)
            )
            before = [totals[key] for key in keys]
            sums, stored = instructions.run_pass(stages.operations, own, batch, order, counts, before)
            summed |= dict(zip(keys, sums, strict=True))
            for value, array in zip(own.stores, stored, strict=True):
                batch.provide(value, array)

        for (value, place), total in totals.items():
            if place == "edge":
                total = lax.dynamic_update_slice_in_dim(
                    total, batch.per_edge(value).astype(total.dtype), start, 0
                )
            elif place == "shared":
                total += batch.total(value, jax.ops.segment_sum)
            elif (value, place) not in summed:
                rows = total.at[ends[ENDS.index(place)]]
                total = rows.add(
                    batch.unmasked(value).astype(total.dtype), mode="drop", wrap_negative_indices=False
                )
            totals[value, place] = summed.get((value, place), total)
        return [_flatten(total) for total in totals.values()]

    held = [
        _flatten(lax.empty(shape, dtype) if place == "edge" else jnp.zeros(shape, accumulator(dtype)))
        for (_, place), (shape, dtype) in shapes.items()
    ]
    held = (
        step(jnp.asarray(0, np.int32), held)
        if tiles == 1
        else lax.fori_loop(np.int32(0), np.int32(tiles), step, held)
    )
    results = dict(zip(shapes, held, strict=True))
    return [results[key].reshape(shapes[key][0]).astype(key[0].aval.dtype) for key in outputs]


def _flatten(array: Array) -> Array:
    return lax.collapse(array, 1) if array.ndim > 2 else array


def _cheapest_order(edges: Edges, own: Pass, stages: Stages, batch: Batch) -> tuple[Any, Any, Array | None]:
    """As `Edges.walk`, grouped by the end whose rows are the larger. Those then stay in the cache."""
    elements = collections.Counter[str]({own.end: 2 * sum(value.aval.size for value in own.sums)})
    for value in own.inputs(stages.operations):
        elements[batch.in_memory(value)[0]] += value.aval.size
    if elements["source"] <= elements["destination"]:
        return edges.walk()
    destinations, sources, places = edges.T.walk()
    return sources, destinations, places
