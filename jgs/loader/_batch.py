"""`Batch`: several graphs as one, with the masks of its padding."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jgs._graph import Graph
from jgs._graph.host import prepare_on_host
from jgs._structure import serializable

# Every batch has these attributes, so no field of a graph may have their names.
RESERVED = ("graph", "edge_index", "batch", "node_mask", "edge_mask", "graph_mask", "num_graphs", "num_nodes")


@functools.lru_cache
def _layout(sizes: tuple[Any, ...]) -> tuple[Any, tuple[int, ...]]:
    """The structure that every graph of these sizes has, and where its leaves lie when they are joined."""
    graphs = {key: prepare_on_host(np.full((2, edges), -1, np.int32), nodes) for key, nodes, edges in sizes}
    leaves, structure = jax.tree.flatten(graphs.get(None, graphs))
    return structure, (0, *itertools.accumulate(map(len, leaves)))


@serializable
@jax.tree_util.register_pytree_with_keys_class
class Batch:
    """The disjoint union of some graphs, as a pytree. Made by `collate` and `DataLoader`.

    It has the graphs' fields, such as `x` and `y`, as attributes, which may be assigned to. Padding is -1
    in indices and 0 in data.

    Padding comes last, and there is no dummy graph. `graph` and `num_graphs` cannot be assigned to, and
    assigning to `edge_index` does not change `graph`. If the graphs have types, whatever is on nodes or
    edges is a dictionary by type.

    Attributes:
        graph: the prepared `Graph`, for use wherever `edge_index` goes.
        edge_index: int32 `[2, E]`.
        batch: int32 `[N]`, each node's graph. It ascends, and is -1 for padding.
        node_mask: bool `[N]`, False for padding.
        edge_mask: bool `[E]`, False for padding.
        graph_mask: bool `[num_graphs]`, False for padding.
    """

    # A transfer to a GPU has a fixed cost for each array. So the Graph's arrays are concatenated into the one
    # leaf `_graph`, and `_layout` says how to cut that apart.
    _graph: Any
    _sizes: tuple[Any, ...]  # For each graph: its relation or None, its two node counts, and its edges.

    def __init__(self, graph: Graph | dict[Any, Graph], **fields: Any) -> None:
        graphs = graph.items() if isinstance(graph, dict) else [(None, graph)]
        sizes = tuple(
            (key, (part.num_sources, part.num_destinations), part.num_edges) for key, part in graphs
        )
        joined = np.concatenate(jax.tree.leaves(graph) or [np.empty(0, np.int32)])
        vars(self).update(fields, _graph=joined, _sizes=sizes)

    @property
    def graph(self) -> Any:
        structure, bounds = _layout(self._sizes)
        if self._graph.shape[-1] != bounds[-1]:
            raise ValueError(
                "The Batch was cut or concatenated, so its graph is no longer valid. Stack batches instead."
            )
        return structure.unflatten(self._graph[..., start:stop] for start, stop in itertools.pairwise(bounds))

    @property
    def num_graphs(self) -> int:
        """The number of graphs, padding included. It is a Python integer, also under `jit`."""
        return self.graph_mask.shape[-1]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        leaves, (names, sizes) = self.tree_flatten()
        return list(zip(map(jax.tree_util.GetAttrKey, names), leaves, strict=True)), (names, sizes)

    def tree_flatten(self) -> tuple[list[Any], Any]:
        names = tuple(sorted(vars(self).keys() - {"_sizes"}))
        return [vars(self)[name] for name in names], (names, self._sizes)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Iterable[Any]) -> Batch:
        (names, sizes), batch = static, object.__new__(cls)
        vars(batch).update(zip(names, leaves, strict=True), _sizes=sizes)
        return batch

    def __repr__(self) -> str:
        def describe(leaf: Any) -> str:
            return f"{leaf.dtype}{list(leaf.shape)}" if hasattr(leaf, "shape") else repr(leaf)

        public = (f"{name}={jax.tree.map(describe, v)}" for name, v in vars(self).items() if name[0] != "_")
        return f"Batch({', '.join(public)})"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"This Batch has no {name!r}. If the graphs have it, name it in node_fields, edge_fields, "
            f"graph_fields or index_fields of DataLoader or collate, as in node_fields=({name!r},)."
        )
