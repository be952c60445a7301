"""`sample_neighbors` and `choose_max_nodes`: their arguments, and the loop over the hops."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jgs._graph import Graph, refuse_partitioned
from jgs._graph.build import in_range
from jgs._graph.indices import as_count, as_indices, narrow, warn_of_lost_ids
from jgs._sampling.blocks import add_rows, as_block
from jgs._sampling.drawing import IncomingEdges
from jgs._sharding import explicit
from jgs._structure import MAX_COUNT, serializable

# `choose_max_nodes` draws at least this many samples, and leaves this many standard deviations of room.
_FEWEST_TRIALS, _DEVIATIONS = 16, 3
# Matrix products on a GPU prefer sizes that are multiples of this.
_ROW_MULTIPLE = 8


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """The sampled neighbourhood of some seeds, as a pytree. Made by `jgs.sample_neighbors`.

    Attributes:
        nodes: int32 ids in the original graph, with -1 for padding. The seeds come first, as given. Each hop
            then adds the nodes that are new, followed by its padding.
        blocks: a bipartite `Graph` for each hop, the outermost first. Its sources and its destinations are
            both the first rows of `nodes`.
        edge_ids: for each block, the ids of its edges in the original graph, with -1 for padding.
        dropped: an int32 scalar, the number of edges that became padding because of `max_nodes`.
    """

    nodes: Array
    blocks: tuple[Graph, ...]
    edge_ids: tuple[Array, ...]
    dropped: Array


class _Hop(NamedTuple):
    destinations: int
    fanout: int
    room: int  # The number of rows that it adds.


def sample_neighbors(
    key: Array,
    graph: Graph,
    seeds: ArrayLike,
    fanouts: Sequence[int],
    *,
    max_nodes: Sequence[int] | None = None,
    exclude: ArrayLike | None = None,
) -> Sample:
    """Samples the neighbourhood of `seeds`, as GraphSAGE does. Works under `jit` and `vmap`.

    In each hop, every node so far draws a uniform subset of its incoming edges, or all of them if it has no
    more than the fanout. A model then runs from the outermost hop inwards::

        h = jgs.gather(x, sample.nodes)
        for layer, block in zip(layers, sample.blocks):
            h = layer((h, h[: block.num_destinations]), block)

    With fanouts of at least the largest in-degree, that gives the model's result on the whole graph, read at
    the seeds. A node draws anew in each hop, as in DGL. In PyG's `NeighborLoader`, it draws only in the hop
    after it was found. For outgoing edges, pass `graph.T`.

    Shapes depend only on the number of seeds, `fanouts`, the graph's sizes and `max_nodes`. If a hop finds
    more new nodes than `max_nodes` has room for, the last ones found are left out, and their edges become
    padding. Blocks are made in the order of their destinations, so a forward pass sorts none. The gradient of
    a block's sources sorts that block.

    Args:
        key: a JAX random key.
        graph: from `jgs.prepare`, with as many sources as destinations, and whole on each device.
        seeds: `[B]` node ids, which may repeat. One out of range is padding.
        fanouts: how many edges a node draws in each hop, starting next to the seeds.
        max_nodes: the most rows after each hop, seeds and padding included, in the order of `fanouts`.
            `choose_max_nodes` finds them. By default there is room for the worst case.
        exclude: ids of edges that are never drawn, in any order. One out of range is padding.

    >>> path = jgs.prepare(jnp.array([[1, 2, 3], [0, 1, 2]]), 4)
    >>> sample = jgs.sample_neighbors(jax.random.key(0), path, jnp.array([0]), [1, 1])
    >>> sample.nodes.tolist(), [ids.tolist() for ids in sample.edge_ids]
    ([0, 1, 2, -1], [[0, 1], [0]])
    """
    _check_key(key)
    _check_graph(graph)
    seeds = _as_ids(seeds, graph.num_sources, "seeds")
    excluded = None if exclude is None else _as_ids(exclude, graph.num_edges, "exclude")
    hops = _plan(graph, len(seeds), fanouts, max_nodes)
    return _sample(key, graph, seeds, excluded if excluded is not None and len(excluded) else None, hops)


def choose_max_nodes(
    key: Array, graph: Graph, batches: Iterable[ArrayLike], fanouts: Sequence[int]
) -> tuple[int, ...]:
    """Returns a `max_nodes` for `sample_neighbors` that drops few edges, from trial samples. Not for `jit`.

    Each hop gets room for three standard deviations above its mean number of new nodes, and for the most
    that any trial had.

    Args:
        key: a JAX random key.
        graph: as for `sample_neighbors`.
        batches: typical `seeds` of one length, such as an array `[20, B]`. Each is a trial. If there are
            fewer than 16, they are used several times, which shows less of how batches vary.
        fanouts: as for `sample_neighbors`.

    >>> star = jgs.prepare(jnp.array([[0] * 99, range(1, 100)]), 100)
    >>> jgs.choose_max_nodes(jax.random.key(0), star, jnp.arange(1, 61).reshape(4, 15), [10])
    (16,)
    """
    _check_key(key)
    _check_graph(graph)
    trials = [_as_ids(seeds, graph.num_sources, "Each of batches") for seeds in batches]
    lengths = sorted(set(map(len, trials)))
    if len(lengths) != 1:
        raise ValueError(f"batches must be one or more arrays of seeds of one length, got lengths {lengths}.")
    hops = _plan(graph, lengths[0], fanouts, None)
    keys = jax.random.split(key, max(len(trials), _FEWEST_TRIALS))
    found = [_count_new(own, graph, seeds, hops) for own, seeds in zip(keys, itertools.cycle(trials))]
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(found)):
        raise TypeError("choose_max_nodes reads its samples to choose a shape. Call it outside jit.")
    counts = np.array(jax.device_get(found))
    rooms = np.maximum(counts.max(0), counts.mean(0) + _DEVIATIONS * counts.std(0, ddof=1))
    rows = [lengths[0]]
    for room in rooms:
        rows.append(math.ceil((rows[-1] + room) / _ROW_MULTIPLE) * _ROW_MULTIPLE)
    return tuple(rows[1:])


def _check_key(key: Any) -> None:
    dtype = getattr(key, "dtype", object)
    is_typed = jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if not (key.ndim == 0 if is_typed else dtype == np.uint32 and key.ndim == 1):
        raise TypeError(f"key must be one JAX random key, such as jax.random.key(0), got {key!r}.")


def _check_graph(graph: Any) -> None:
    refuse_partitioned(graph, "graph")
    if not isinstance(graph, Graph) or graph._edges.ordering is None:
        raise TypeError(
            f"graph must be a Graph, got {type(graph).__name__}. Call jgs.prepare(edge_index, num_nodes) "
            "once, outside the training step."
        )
    edges = graph._single("graph")
    if graph.num_sources != graph.num_destinations:
        raise ValueError(f"Sampling needs as many sources as destinations, but graph is a {graph}.")
    if explicit.edge_axes(edges) or edges.split_over:
        raise ValueError(
            "The edges of graph are split between devices, but a node draws from all its edges. Give each "
            "device the whole graph, and split the seeds."
        )


def _as_ids(value: Any, count: int, name: str) -> Any:
    if str(getattr(value, "dtype", "")).endswith("bool"):
        raise TypeError(f"{name} is a boolean mask, but must hold ids. Pass numpy.flatnonzero(mask).")
    ids = as_indices(value, name)
    if ids.ndim != 1:
        raise ValueError(f"{name} must be a 1-D array of ids, got shape {ids.shape}.")
    ids = narrow(ids, name)
    warn_of_lost_ids((ids,), (count,), name)
    return ids


def _for_each_hop(values: Any, name: str) -> list[int]:
    if not isinstance(values, Iterable) or getattr(values, "ndim", 1) != 1:
        raise TypeError(f"{name} must be a sequence with an integer for each hop, got {values!r}.")
    counts = list(values)
    if name == "fanouts" and any(isinstance(count, (int, np.integer)) and count < 1 for count in counts):
        raise ValueError(
            f"fanouts must be at least 1, got {counts}. For all neighbours, pass the largest in-degree."
        )
    return [as_count(count, f"{name}[{hop}]") for hop, count in enumerate(counts)]


def _plan(graph: Graph, rows: int, fanouts: Any, max_nodes: Any) -> tuple[_Hop, ...]:
    """The sizes of each hop, starting with `rows` seeds."""
    fanouts = _for_each_hop(fanouts, "fanouts")
    bounds = [MAX_COUNT] * len(fanouts) if max_nodes is None else _for_each_hop(max_nodes, "max_nodes")
    if len(bounds) != len(fanouts):
        raise ValueError(f"max_nodes has {len(bounds)} entries, but fanouts has {len(fanouts)} hops.")
    hops = []
    for hop, (fanout, bound) in enumerate(zip(fanouts, bounds, strict=True)):
        if bound < rows:
            raise ValueError(
                f"max_nodes[{hop}] is {bound}, but there are {rows} rows before that hop. It counts all rows "
                "so far, the seeds included, and starts next to the seeds."
            )
        fanout = min(fanout, max(graph.num_edges, 1))
        if rows * (fanout + 1) > MAX_COUNT:
            raise ValueError(
                f"Hop {hop} would draw {fanout} edges for each of {rows} rows, which passes the limit of "
                "2**31 - 1. Lower fanouts or max_nodes, or pass fewer seeds."
            )
        hops.append(_Hop(rows, fanout, min(rows * fanout, graph.num_sources, bound - rows)))
        rows += hops[-1].room
    return tuple(hops)


@functools.partial(jax.jit, static_argnames="hops")
def _sample(key: Array, graph: Graph, seeds: Array, exclude: Array | None, hops: tuple[_Hop, ...]) -> Sample:
    # Without the barrier, XLA would work on closed-over arguments at compile time.
    key, seeds, exclude = jax.lax.optimization_barrier((key, seeds, exclude))
    incoming = IncomingEdges(graph, None if exclude is None else in_range(exclude, graph.num_edges))
    is_broken = jnp.any(graph.in_degree[:1] < 0) if graph._edges.promised else None
    # One call for all hops saves the launches that splitting the key takes.
    bounds = [0, *itertools.accumulate(hop.destinations * hop.fanout for hop in hops)]
    bits = jax.random.bits(key, (bounds[-1],), jnp.uint32)
    nodes, blocks, edge_ids, dropped = in_range(seeds, graph.num_sources), [], [], jnp.int32(0)
    for hop, (start, stop) in zip(hops, itertools.pairwise(bounds), strict=True):
        drawn, ids = incoming.draw(bits[start:stop].reshape(hop.destinations, hop.fanout), nodes)
        nodes, rows = add_rows(nodes, drawn, hop.room, graph.num_sources)
        blocks.append(as_block(rows, len(nodes), is_broken))
        edge_ids.append(jnp.where(rows >= 0, ids, -1).ravel())
        dropped += jnp.sum((drawn >= 0) & (rows < 0), dtype=jnp.int32)
    return Sample(nodes, tuple(blocks[::-1]), tuple(edge_ids[::-1]), dropped)


@functools.partial(jax.jit, static_argnames="hops")
def _count_new(key: Array, graph: Graph, seeds: Array, hops: tuple[_Hop, ...]) -> Array:
    """How many nodes each hop of a sample adds."""
    nodes = _sample(key, graph, seeds, None, hops).nodes
    return jnp.array([jnp.sum(nodes[hop.destinations :][: hop.room] >= 0) for hop in hops])
