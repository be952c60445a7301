"""`Backend.propagate` on a CPU: the whole message, matrix products included, on one tile of edges at a time.

A tile's intermediate values stay in the cache, where those of all edges would go through main memory. The
edges are taken in the caller's order, so nothing is sorted.
"""

import os
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgs._dtypes import accumulator
from jgs._message.batch import Batch
from jgs._message.message import Message
from jgs._structure import Edges

# A tile's inputs and outputs take about this many bytes.
_TILE_BYTES = int(os.environ.get("TB", 2 << 20))
_FEWEST_EDGES, _MOST_EDGES = 64, 8192


def propagate(edges: Edges, message: Message, arrays: Sequence[Array]) -> list[Array]:
    assert edges.sources is not None
    program, ends = message.opened, {"source": edges.sources, "destination": edges.destinations}
    outputs = list(zip(program.outputs, message.outputs.values(), strict=True))
    size, num_edges = _tile_size(message, edges.num_edges), edges.num_edges

    def step(number: Array, totals: list[Array]) -> list[Array]:
        # The last tile ends with the last edge, so it may begin with edges that have been counted already.
        start = jnp.minimum(number * size, num_edges - size)
        ids = {end: lax.dynamic_slice_in_dim(array, start, size) for end, array in ends.items()}
        counts = (ids["destination"] >= 0) & (start + lax.iota(jnp.int32, size) >= number * size)
        pairs = zip(message.inputs.values(), arrays, strict=True)
        own = [
            lax.dynamic_slice_in_dim(array, start, size) if place == "edge" else array
            for place, array in pairs
        ]
        batch = Batch(message, own, ids["source"], ids["destination"], widens=True)
        updated = []
        for (value, place), total in zip(outputs, totals, strict=True):
            if place == "edge":
                total = lax.dynamic_update_slice_in_dim(
                    total, batch.per_edge(value).astype(total.dtype), start, 0
                )
            elif place == "shared":
                total += batch.total(value, jax.ops.segment_sum, counts)
            else:
                rows = total.at[jnp.where(counts, ids[place], -1)]
                total = rows.add(
                    batch.unmasked(value).astype(total.dtype), mode="drop", wrap_negative_indices=False
                )
            updated.append(total)
        return updated

    start = [
        lax.empty(shape, dtype) if place == "edge" else jnp.zeros(shape, accumulator(dtype))
        for (shape, dtype), (_, place) in zip(message.result_shapes(edges), outputs, strict=True)
    ]
    totals = lax.fori_loop(jnp.int32(0), jnp.int32(-(-num_edges // size)), step, start)
    return [total.astype(value.aval.dtype) for total, (value, _) in zip(totals, outputs, strict=True)]


def _tile_size(message: Message, num_edges: int) -> int:
    """It does not depend on the machine, so neither does the order of the sums."""
    program = message.opened
    pairs = zip(
        [*program.inputs, *program.outputs],
        [*message.inputs.values(), *message.outputs.values()],
        strict=True,
    )
    row_bytes = sum(4 * value.aval.size for value, place in pairs if place != "shared")
    fitting = 1 << (_TILE_BYTES // max(row_bytes, 1)).bit_length() >> 1
    return min(max(fitting, _FEWEST_EDGES), _MOST_EDGES, num_edges)
