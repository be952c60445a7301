"""`sample_neighbors` and `choose_max_nodes`: their arguments, and the loop over the hops."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jgs._graph import Graph
from jgs._graph.build import in_range
from jgs._graph.typed import Relation, naming
from jgs._sampling.arguments import Types, as_ids, block_sizes, check_graph, check_key, for_each_hop
from jgs._sampling.blocks import add_rows, as_block
from jgs._sampling.drawing import IncomingEdges
from jgs._structure import MAX_COUNT, serializable

Graphs = Mapping[Relation, Graph]
PerHop = Sequence[int] | Mapping[Any, Sequence[int]]

# `choose_max_nodes` draws at least this many samples, and leaves this many standard deviations of room.
_FEWEST_TRIALS, _DEVIATIONS = 16, 3
# Matrix products on a GPU prefer sizes that are multiples of this.
_ROW_MULTIPLE = 8


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """The sampled neighbourhood of some seeds, as a pytree. Made by `jgs.sample_neighbors`.

    If the graph has types, `nodes` is a dictionary with every node type, and each block and each entry of
    `edge_ids` is one with every relation. `jgs.loader.NeighborLoader` makes samples of NumPy arrays.

    Attributes:
        nodes: int32 ids in the original graph, with -1 for padding. The seeds come first, as given. Each hop
            then adds the nodes that are new, followed by its padding.
        blocks: a bipartite `Graph` for each hop, the outermost first. Its sources and its destinations are
            both the first rows of `nodes`.
        edge_ids: for each block, the ids of its edges in the original graph, with -1 for padding.
        dropped: an int32 scalar, the number of edges that became padding because of `max_nodes`.
    """

    nodes: Any
    blocks: tuple[Any, ...]
    edge_ids: tuple[Any, ...]
    dropped: Any


class _HopSizes(NamedTuple):
    fanouts: tuple[int, ...]  # For each relation, in sorted order.
    rooms: tuple[int, ...]  # The number of rows that it adds, for each node type in sorted order.


def sample_neighbors(
    key: Array,
    graph: Graph | Graphs,
    seeds: ArrayLike | Mapping[str, ArrayLike],
    fanouts: PerHop,
    *,
    max_nodes: PerHop | None = None,
    exclude: ArrayLike | Mapping[Relation, ArrayLike] | None = None,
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

    With a dictionary of graphs, a node draws from each of its relations separately. `seeds` and `max_nodes`
    are then dictionaries by node type, and `exclude` by relation; each may leave types out. `fanouts` is one
    list, or one for each relation, in which 0 leaves that relation of the hop without edges. `HeteroConv` and
    `HGTConv` run on such a block as `h = layer(h, block)`.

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
    check_key(key)
    types, graphs, counts = _read_graphs(graph)
    seeds = _read_seeds(types, counts, seeds, "seeds")

    def read_excluded(relation: Relation, ids: Any) -> Any:
        return None if ids is None else as_ids(ids, graphs[relation].num_edges, "exclude")

    excluded = {} if exclude is None else types.read(exclude, "exclude", types.relations, read_excluded)
    hops = _plan(types, graphs, counts, seeds, fanouts, max_nodes)
    return as_sample(types, *_sample(key, graphs, seeds, excluded, hops))


def as_sample(types: Types, nodes: Any, blocks: list[Any], edge_ids: list[Any], dropped: Any) -> Sample:
    """Takes dictionaries, and the hops in the order in which they were drawn."""
    given = types.as_given
    return Sample(given(nodes), tuple(map(given, blocks[::-1])), tuple(map(given, edge_ids[::-1])), dropped)


def choose_max_nodes(key: Array, graph: Graph | Graphs, batches: Iterable[Any], fanouts: PerHop) -> Any:
    """Returns a `max_nodes` for `sample_neighbors` that drops few edges, from trial samples. Not for `jit`.

    Each hop gets room for three standard deviations above its mean number of new nodes, and for the most
    that any trial had. The result is a tuple, or a dictionary of those if the graph has types.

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
    check_key(key)
    types, graphs, counts = _read_graphs(graph)
    trials = [_read_seeds(types, counts, seeds, "Each of batches") for seeds in batches]
    lengths = [{kind: len(ids) for kind, ids in seeds.items()} for seeds in trials]
    if len(distinct := list(dict.fromkeys(str(types.as_given(length)) for length in lengths))) != 1:
        raise ValueError(
            f"batches must be one or more arrays of seeds of one length, got lengths [{', '.join(distinct)}]."
        )
    hops = _plan(types, graphs, counts, trials[0], fanouts, None)
    keys = jax.random.split(key, max(len(trials), _FEWEST_TRIALS))
    found = [_count_new(key, graphs, seeds, hops) for key, seeds in zip(keys, itertools.cycle(trials))]
    if any(isinstance(leaf, jax.core.Tracer) for leaf in found):
        raise TypeError("choose_max_nodes reads its samples to choose a shape. Call it outside jit.")
    new = np.array(jax.device_get(found))
    rooms = np.maximum(new.max(0), new.mean(0) + _DEVIATIONS * new.std(0, ddof=1))

    def add(rows: int, room: float) -> int:
        return math.ceil((rows + room) / _ROW_MULTIPLE) * _ROW_MULTIPLE

    bounds = {
        kind: tuple(itertools.accumulate(by_hop, add, initial=rows))[1:]
        for (kind, rows), by_hop in zip(lengths[0].items(), rooms, strict=True)
    }
    return types.as_given(bounds)


def _read_graphs(given: Any) -> tuple[Types, dict[Relation, Graph], dict[str, int]]:
    """The types, the graph of each relation, and the number of nodes of each type."""
    types, counts = Types(given, "graph"), dict[str, int]()

    def read(relation: Relation, graph: Any) -> Graph:
        check_graph(graph)
        if relation[0] == relation[2] and graph.num_sources != graph.num_destinations:
            raise ValueError(f"Sampling needs as many sources as destinations, but graph is a {graph}.")
        for kind, count in zip(relation[::2], (graph.num_sources, graph.num_destinations), strict=True):
            if counts.setdefault(kind, count) != count:
                raise ValueError(f"graph has {count} nodes of {kind!r} here, and {counts[kind]} elsewhere.")
        return graph

    return types, types.read(given, "graph", types.relations, read), counts


def _read_seeds(types: Types, counts: dict[str, int], seeds: Any, name: str) -> dict[str, Any]:
    given = types.read(seeds, name, types.nodes, lambda kind, ids: as_ids(ids, counts[kind], name))
    return dict.fromkeys(types.nodes, np.empty(0, np.int32)) | given


def _plan(
    types: Types, graphs: Graphs, counts: dict[str, int], seeds: dict[str, Any], fanouts: Any, max_nodes: Any
) -> tuple[_HopSizes, ...]:
    """The sizes of each hop."""
    fanouts = types.hops(fanouts)

    def read_bounds(_: str, values: Any) -> list[int]:
        if len(bounds := for_each_hop(values, "max_nodes")) != len(fanouts):
            raise ValueError(f"max_nodes has {len(bounds)} entries, but fanouts has {len(fanouts)} hops.")
        return bounds

    bounds = {} if max_nodes is None else types.read(max_nodes, "max_nodes", types.nodes, read_bounds)
    hops, rows = [], {kind: len(ids) for kind, ids in seeds.items()}
    for hop, wanted in enumerate(fanouts):
        capped = {relation: min(wanted[relation], max(graphs[relation].num_edges, 1)) for relation in graphs}
        draws, rooms = dict.fromkeys(rows, 0), {}
        for (source, _, destination), fanout in capped.items():
            draws[source] += rows[destination] * fanout
        for kind, known in rows.items():
            with naming(kind if types.are_named else None):
                if (bound := bounds[kind][hop] if kind in bounds else MAX_COUNT) < known:
                    raise ValueError(
                        f"max_nodes[{hop}] is {bound}, but there are {known} rows before that hop. It counts "
                        "all rows so far, the seeds included, and starts next to the seeds."
                    )
                if known + draws[kind] > MAX_COUNT:
                    raise ValueError(
                        f"Hop {hop} would add {draws[kind]} edges to {known} rows, which passes the limit of "
                        "2**31 - 1. Lower fanouts or max_nodes, or pass fewer seeds."
                    )
            rooms[kind] = min(draws[kind], counts[kind], bound - known)
        hops.append(_HopSizes(tuple(capped.values()), tuple(rooms.values())))
        rows = {kind: rows[kind] + rooms[kind] for kind in rows}
    return tuple(hops)


@functools.partial(jax.jit, static_argnames="hops")
def _sample(
    key: Array,
    graphs: Graphs,
    seeds: dict[str, Array],
    exclude: dict[Relation, Array],
    hops: tuple[_HopSizes, ...],
) -> tuple[dict[str, Array], list[Any], list[Any], Array]:
    """The fields of a `Sample`. `jit` has sorted the dictionaries."""
    # Without the barrier, XLA would work on closed-over arguments at compile time.
    key, seeds, exclude = jax.lax.optimization_barrier((key, seeds, exclude))
    _, _, counts = _read_graphs(graphs)
    incoming = {relation: IncomingEdges(graph, exclude.get(relation)) for relation, graph in graphs.items()}
    nodes = {kind: in_range(ids, counts[kind]) for kind, ids in seeds.items()}
    sizes = [{kind: len(ids) for kind, ids in nodes.items()}]
    for hop in hops:
        sizes.append({kind: sizes[-1][kind] + room for kind, room in zip(nodes, hop.rooms, strict=True)})
    shapes = [
        (rows[relation[2]], fanout)
        for rows, hop in zip(sizes, hops, strict=False)
        for relation, fanout in zip(graphs, hop.fanouts, strict=True)
    ]
    # The random bits of all hops come from one call, since splitting the key would take more launches.
    bounds = [0, *itertools.accumulate(map(math.prod, shapes))]
    pieces = jnp.split(jax.random.bits(key, (bounds[-1],), jnp.uint32), bounds[1:-1])
    bits = map(jnp.reshape, pieces, shapes)

    blocks, edge_ids, dropped = [], [], jnp.int32(0)
    for number, hop in enumerate(hops):
        known, drawn, ids, rows = dict(nodes), {}, {}, dict[Relation, Array]()
        for relation in graphs:
            drawn[relation], ids[relation] = incoming[relation].draw(next(bits), known[relation[2]])
        for kind, room in zip(known, hop.rooms, strict=True):
            if outgoing := {relation: ends for relation, ends in drawn.items() if relation[0] == kind}:
                nodes[kind], found = add_rows(known[kind], outgoing, room, counts[kind])
                rows |= found
        sides = block_sizes(sizes, number, graphs)
        blocks.append({each: as_block(rows[each], sides[each][0], graphs[each]) for each in graphs})
        edge_ids.append({each: jnp.where(rows[each] >= 0, ids[each], -1).ravel() for each in graphs})
        dropped += sum(jnp.sum((drawn[each] >= 0) & (rows[each] < 0), dtype=jnp.int32) for each in graphs)
    return nodes, blocks, edge_ids, dropped


@functools.partial(jax.jit, static_argnames="hops")
def _count_new(key: Array, graphs: Graphs, seeds: dict[str, Array], hops: tuple[_HopSizes, ...]) -> Array:
    """`[types, hops]`: how many nodes each hop of a sample adds."""
    counts = []
    for index, (kind, nodes) in enumerate(_sample(key, graphs, seeds, {}, hops)[0].items()):
        bounds = itertools.accumulate((hop.rooms[index] for hop in hops), initial=len(seeds[kind]))
        counts.append([jnp.sum(nodes[start:stop] >= 0) for start, stop in itertools.pairwise(bounds)])
    return jnp.array(counts)
