"""Makes a `Batch` from any choice of graphs, in a number of NumPy calls that does not depend on how many."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jgs._graph.host import prepare_on_host
from jgs._graph.indices import as_count
from jgs._graph.typed import Relation, as_dictionary, naming, node_types
from jgs.loader._batch import Batch
from jgs.loader._reading import ABSENT, EDGES, GRAPHS, NODES, Fields, read
from jgs.loader._typed import axis_of, fields_of, has_types, stores_of


class Collection:
    """Checked graphs, with each field of all of them in one array."""

    def __init__(self, graphs: Iterable[Any], fields: Fields, sides: np.ndarray | None = None) -> None:
        self._fields = fields
        self._columns, self._structures, self.counts = read(graphs, fields, sides)
        self._starts = {axis: counts.cumsum() - counts for axis, counts in self.counts.items()}

    def batch(self, chosen: np.ndarray, sizes: Mapping[str, int]) -> Batch:
        """The graphs at the positions `chosen`, with each axis padded to its size, which must suffice."""
        fields = self.take(chosen, sizes)
        return Batch(prepare_on_host(fields["edge_index"], sizes[NODES]), **fields)

    def take(
        self, chosen: np.ndarray, sizes: Mapping[str, int], sides: np.ndarray | None = None
    ) -> dict[str, Any]:
        """The fields, and the masks of the axes in `sizes`. `sides` is as for `read`, at `chosen`."""
        counts = {axis: counts[chosen] for axis, counts in self.counts.items()}
        offsets = {axis: count.cumsum() - count for axis, count in counts.items()}
        rows = {}  # For each axis, this has the position in the collection of each row of the batch.
        for axis, count in counts.items():
            rows[axis] = (self._starts[axis][chosen] - offsets[axis]).repeat(count) + np.arange(count.sum())

        shifts = (offsets[NODES] if sides is None else (sides.cumsum(1) - sides).T).astype(np.int32)
        leaves: dict[str, list[np.ndarray]] = {}
        for (name, _), column in self._columns.items():
            axis, is_index = self._fields.axes[name], name in self._fields.indices
            padded = np.empty((sizes[axis], *column.shape[1:]), column.dtype)
            real, padding = padded[: len(rows[axis])], padded[len(rows[axis]) :]
            column.take(rows[axis], axis=0, out=real, mode="clip")  # The default mode copies twice.
            padding.fill(-1 if is_index else 0)
            if is_index and real.size:
                flat = real.reshape(-1)
                flat += shifts.repeat(counts[axis] * real[0].size // shifts[0].size, 0).ravel() * (flat >= 0)
            padded = np.ascontiguousarray(padded.T) if self._fields.is_transposed(name) else padded
            leaves.setdefault(name, []).append(padded)
        fields = {
            name: self._structures[name].unflatten(arrays) if name in self._structures else arrays[0]
            for name, arrays in leaves.items()
        }

        if NODES in sizes:
            batch = np.full(sizes[NODES], -1, np.int32)
            batch[: len(rows[NODES])] = np.arange(len(chosen), dtype=np.int32).repeat(counts[NODES])
            fields |= {"batch": batch, "node_mask": batch >= 0}
        if EDGES in sizes:
            fields["edge_mask"] = fields["edge_index"][0] >= 0
        if GRAPHS in sizes:
            fields["graph_mask"] = np.arange(sizes[GRAPHS]) < len(chosen)
        return fields


class TypedCollection:
    """A `Collection` for each store. Its axes are `GRAPHS`, and pairs such as `(NODES, "paper")`."""

    def __init__(self, graphs: Iterable[Any], fields: Fields) -> None:
        if shifted := fields.indices - {"edge_index"}:
            raise ValueError(f"Graphs with types take no index_fields. Make {min(shifted)!r} a relation.")
        by_graph = [stores_of(graph, position, fields) for position, graph in enumerate(graphs)]
        keys = {key for stores in by_graph for key in stores}
        relations = sorted(key for key in keys if axis_of(key) == EDGES)
        kinds = sorted({*node_types(relations), *(key for key in keys if axis_of(key) == NODES)})
        self._parts: dict[Any, Collection] = {}
        for key in (*kinds, *relations, None):
            parts = (stores.get(key, {} if key is None else ABSENT) for stores in by_graph)
            with naming(key):
                self._parts[key] = Collection(parts, fields_of(key, fields), self._sides(key, slice(None)))
        self.counts: dict[Any, np.ndarray] = {
            _axis(key): part.counts[axis_of(key)] for key, part in self._parts.items()
        }
        names = {key: {name for name, _ in part._columns} for key, part in self._parts.items()}
        on_graphs = names.pop(None)
        if both := on_graphs & set().union(*names.values()):
            raise ValueError(f"The graphs have {min(both)} both for a type and for themselves. Rename one.")
        if lacking := fields.required - on_graphs.union(["edge_index"], *names.values()):
            raise ValueError(f"No type of node or edge has the field {min(lacking)}.")

    def _sides(self, key: Any, chosen: Any) -> np.ndarray | None:
        """For a relation, `[2, graphs]`: each chosen graph's numbers of sources and of destinations."""
        if axis_of(key) != EDGES:
            return None
        return np.stack([self._parts[kind].counts[NODES][chosen] for kind in key[::2]])

    def batch(self, chosen: np.ndarray, sizes: Mapping[Any, int]) -> Batch:
        fields: dict[str, Any] = {"edge_index": {}, "edge_mask": {}}
        for key, part in self._parts.items():
            taken = part.take(chosen, {axis_of(key): sizes[_axis(key)]}, self._sides(key, chosen))
            for name, value in taken.items():
                fields[name] = value if key is None else fields.get(name, {}) | {key: value}
        graphs = {
            relation: prepare_on_host(ends, (sizes[NODES, relation[0]], sizes[NODES, relation[2]]))
            for relation, ends in fields["edge_index"].items()
        }
        return Batch(graphs, **fields)


def _axis(key: Any) -> Any:
    return GRAPHS if key is None else (axis_of(key), key)


def collect(graphs: Sequence[Any], fields: Fields) -> Collection | TypedCollection:
    """Reads each graph once. The first says whether they have types."""
    first = graphs[0] if len(graphs) else None
    is_typed = has_types(first, fields)

    def read_one(position: int) -> Any:
        graph = graphs[position] if position else first
        if has_types(graph, fields) != is_typed:
            raise TypeError(f"Cannot batch graph {position}: only one of it and graph 0 has types of nodes.")
        return graph

    return (TypedCollection if is_typed else Collection)(map(read_one, range(len(graphs))), fields)


def collate(
    graphs: Sequence[Any],
    *,
    num_nodes: int | Mapping[str, int] | None = None,
    num_edges: int | Mapping[Relation, int] | None = None,
    num_graphs: int | None = None,
    node_fields: Iterable[str] = (),
    edge_fields: Iterable[str] = (),
    graph_fields: Iterable[str] = (),
    index_fields: Iterable[str] | Mapping[str, int] = (),
) -> Batch:
    """Joins graphs into one `Batch` of NumPy arrays. It runs no JAX computation, so workers may call it.

    A graph is a mapping or an object with `x`, `pos` or `num_nodes`, and `edge_index` if it has edges: a
    dict, a `Dataset` or PyG's `Data`. A jraph `GraphsTuple` of one graph gives its `nodes`, `edges` and
    `globals` as `x`, `edge_attr` and `y`. A batch of several graphs, from any of these libraries, is refused.

    A field that is None is absent. One that is a dictionary, a tuple or another pytree of arrays is batched
    leaf by leaf. Nested numbers are one array, and so is a list of rows, except in a `GraphsTuple`.

    `x` and `pos` are on nodes, `edge_attr` and `edge_weight` on edges, and `y` on graphs. Other fields are
    left out unless they are named. Data keep their types, on which empty arrays have no effect. A graph
    without edges or nodes keeps its place. So does an edge with an end of -1, which becomes padding.

    A graph with several types is PyG's `HeteroData`, or a dictionary such as `{"paper": {"x": x}, relation:
    {"edge_index": ends}, "y": y}` or `{"x": {"paper": x}, "edge_index": {relation: ends}}`. A type or
    relation that a graph lacks is empty in it. `num_nodes`, `num_edges` and whatever the batch has on nodes
    or edges, `graph` included, are then dictionaries by type. There are no `index_fields`.

    Args:
        graphs: the graphs, in the order that the batch will have.
        num_nodes: the number of node rows to pad to. By default there is no padding, so nearly every batch
            has a new shape and compiles anew.
        num_edges: likewise for edges.
        num_graphs: likewise for graphs.
        node_fields: more fields that have a row for each node. Naming a default field moves it, so `("y",)`
            is for node labels.
        edge_fields: likewise for edges.
        graph_fields: fields that are stacked, after a leading axis of length 1 is dropped.
        index_fields: fields that hold node numbers, which are shifted by the nodes of earlier graphs; -1
            stays. One that is not on nodes, edges or graphs, such as a mesh's `face`, is joined along its
            last axis. A mapping such as `{"face": 600}` gives the length to pad that to.

    Raises:
        ValueError: the graphs do not fit the sizes, and the message names the size needed. Or a graph has a
            missing field, another feature width or an index out of range, and the message gives its position
            in `graphs`.

    >>> pair = {"edge_index": [[0], [1]], "num_nodes": 2}
    >>> collate([pair, pair], num_edges=3).edge_index.tolist()
    [[0, 2, -1], [1, 3, -1]]
    """
    collection = collect(graphs, Fields.named(node_fields, edge_fields, graph_fields, index_fields))
    if not len(graphs):
        raise ValueError("collate needs at least one graph, from which it learns the fields.")
    given: dict[Any, Any] = {NODES: num_nodes, EDGES: num_edges, GRAPHS: num_graphs}
    if isinstance(index_fields, Mapping):
        given |= index_fields
    for axis in (NODES, EDGES):
        if isinstance(collection, TypedCollection) and given[axis] is not None:
            known = [typed_axis[1] for typed_axis in collection.counts if typed_axis[0] == axis]
            given |= {(axis, key): size for key, size in as_dictionary(given[axis], axis, known).items()}
    sizes, too_small = {}, []
    for axis, counts in collection.counts.items():
        needed, size = int(counts.sum()), given.get(axis)
        name = axis if isinstance(axis, str) else f"{axis[0]}[{axis[1]!r}]"
        sizes[axis] = as_count(needed if size is None else size, name)
        if sizes[axis] < needed:
            too_small.append(f"{name} is {size}, but they need {needed}")
    if too_small:
        raise ValueError(f"The graphs do not fit: {'; '.join(too_small)}.")
    return collection.batch(np.arange(len(graphs)), sizes)
