"""Reads the arguments of the samplers, on the device and on the host."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jgs._graph import Graph, refuse_partitioned
from jgs._graph.indices import as_count, as_indices, narrow, warn_of_lost_ids
from jgs._graph.links import check_whole
from jgs._graph.typed import Relation, as_dictionary, as_relations, naming, node_types

# The fanout that takes all neighbours.
ALL = -1


class Types:
    """The node types and the relations of a graph, both sorted.

    The samplers work on dictionaries. To them, a plain graph has one nameless type and relation.
    """

    def __init__(self, graph: Any, name: str) -> None:
        self.are_named = isinstance(graph, Mapping)
        self.relations = sorted(as_relations(graph, name)) if self.are_named else [("", "", "")]
        self.nodes = node_types(self.relations)
        if not self.relations:
            raise ValueError(f"{name} is an empty dictionary, but needs at least one relation.")

    def read(
        self,
        value: Any,
        name: str,
        keys: list[Any],
        read: Callable[[Any, Any], Any],
        *,
        needs_all: bool = False,
    ) -> dict[Any, Any]:
        """Makes a dictionary of an argument, and checks each entry with `read(key, entry)`."""
        if not self.are_named:
            return {keys[0]: read(keys[0], value)}
        given, entries = as_dictionary(value, name, keys, keys if needs_all else ()), {}
        for key in filter(given.__contains__, keys):
            with naming(key):
                entries[key] = read(key, given[key])
        return entries

    def as_given(self, entries: dict[Any, Any]) -> Any:
        """A dictionary for a graph that came as one, and else its only entry."""
        return entries if self.are_named else next(iter(entries.values()))

    def hops(self, fanouts: Any, *, takes_all: bool = False) -> list[dict[Relation, int]]:
        """Each hop's fanout for each relation."""

        def read(_: Any, values: Any) -> list[int]:
            counts = for_each_hop(values, "fanouts", ALL)
            if (ALL in counts and not takes_all) or (0 in counts and not self.are_named):
                raise ValueError(
                    f"fanouts must be at least 1, got {counts}. For all neighbours, pass -1 to "
                    "jgs.loader.NeighborLoader."
                )
            return counts

        if self.are_named and not isinstance(fanouts, Mapping):
            fanouts = dict.fromkeys(self.relations, read(None, fanouts))
        lists = self.read(fanouts, "fanouts", self.relations, read, needs_all=True)
        shortest, longest = (pick(lists, key=lambda key: len(lists[key])) for pick in (min, max))
        if len(lists[shortest]) != len(lists[longest]):
            raise ValueError(f"fanouts has fewer hops for {shortest} than for {longest}. Skip a hop with 0.")
        return [dict(zip(lists, hop, strict=True)) for hop in zip(*lists.values(), strict=True)]


def block_sizes(rows: list[dict[str, int]], hop: int, relations: Iterable[Relation]) -> dict[Relation, Any]:
    """Each relation's numbers of sources and destinations in a hop. `rows[h]` counts the rows before hop `h`.

    Layers return a type that receives no relation unchanged, so it has all its rows in every block.
    """
    sources = rows[-1] | {kind: rows[hop + 1][kind] for _, _, kind in relations}
    return {relation: (sources[relation[0]], rows[hop][relation[2]]) for relation in relations}


def check_key(key: Any) -> None:
    dtype = getattr(key, "dtype", object)
    is_typed = jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if not (key.ndim == 0 if is_typed else dtype == np.uint32 and key.ndim == 1):
        raise TypeError(f"key must be one JAX random key, such as jax.random.key(0), got {key!r}.")


def check_graph(graph: Any) -> None:
    refuse_partitioned(graph, "graph")
    if not isinstance(graph, Graph) or graph._edges.ordering is None:
        raise TypeError(
            f"graph must be a Graph, got {type(graph).__name__}. Call jgs.prepare(edge_index, num_nodes) "
            "once, outside the training step."
        )
    check_whole(graph._single("graph"))


def as_ids(value: Any, count: int | None, name: str) -> Any:
    if str(getattr(value, "dtype", "")).endswith("bool"):
        raise TypeError(f"{name} is a boolean mask, but must hold ids. Pass numpy.flatnonzero(mask).")
    ids = as_indices(value, name)
    if ids.ndim != 1:
        raise ValueError(f"{name} must be a 1-D array of ids, got shape {ids.shape}.")
    ids = narrow(ids, name)
    if count is not None:
        warn_of_lost_ids((ids,), (count,), name)
    return ids


def for_each_hop(values: Any, name: str, special: int | None = None) -> list[int]:
    """A count for each hop, or the negative number `special`."""
    if not isinstance(values, Iterable) or isinstance(values, Mapping) or getattr(values, "ndim", 1) != 1:
        raise TypeError(f"{name} must be a sequence with an integer for each hop, got {values!r}.")
    return [
        int(count)
        if isinstance(count, (int, np.integer)) and count == special
        else as_count(count, f"{name}[{hop}]")
        for hop, count in enumerate(values)
    ]
