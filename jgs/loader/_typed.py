"""Splits graphs with several types of nodes and edges into *stores*, as PyG's `HeteroData` does.

A store has the fields of one node type, of one relation, or, under the key None, of the graph itself.
"""

from collections.abc import Mapping
from typing import Any

from jgs._graph.typed import as_relations
from jgs.loader._reading import EDGES, GRAPHS, NODES, Fields

_GLOBAL = "_global_store"


def has_types(graph: Any, fields: Fields) -> bool:
    if not isinstance(graph, Mapping):
        return hasattr(graph, "edge_items")
    if graph.keys() & {NODES, "edge_index", "x"}:
        return isinstance(graph.get("edge_index"), Mapping)
    return any(isinstance(value, Mapping) for name, value in graph.items() if name not in fields.axes)


def stores_of(graph: Any, position: int, fields: Fields) -> dict[Any, Any]:
    """Takes `HeteroData`, `{"paper": {"x": x}}` or `{"x": {"paper": x}}`."""
    given = graph if isinstance(graph, Mapping) else graph.to_dict()
    stores: dict[Any, Any] = {None: dict(given.get(_GLOBAL, {}))}
    for name, value in given.items():
        if not isinstance(value, Mapping) or ("edge_index" in given and fields.axes.get(name) == GRAPHS):
            stores[None][name] = value
        elif "edge_index" not in given:
            stores[name] = value
        elif name in fields.axes or name == NODES:
            for key, field in value.items():
                stores.setdefault(key, {})[name] = field
    as_relations((key for key in stores if not isinstance(key, str | None)), f"Graph {position}")
    return {key: store for key, store in stores.items() if store and key != _GLOBAL}


def axis_of(key: Any) -> str:
    return GRAPHS if key is None else NODES if isinstance(key, str) else EDGES


def fields_of(key: Any, fields: Fields) -> Fields:
    """The fields of one store. All are on the store's axis, whichever argument has named them."""
    indices = frozenset({"edge_index"} if axis_of(key) == EDGES else ())
    axes = {name: axis_of(key) for name in fields.axes if name != "edge_index" or indices}
    return Fields(axes, indices, required=indices)
