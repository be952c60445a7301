"""Reads and checks the graphs that users pass, and joins each field of all of them into one array."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgs._graph.indices import as_count
from jgs._structure.tensors import from_torch
from jgs.loader._batch import RESERVED

# A field's name, and the path to one of its arrays if the field is a pytree, as in `("x", "['h'][0]")`.
Key = tuple[str, str]
# A graph's arrays. A field that is a pytree has one for each leaf.
Record = dict[Key, np.ndarray]
# The structure of each field that is a pytree, by the field's name.
Structures = dict[str, Any]

# A field's *axis* is what its rows count. It is one of these three, or else the field's own name, for an
# index field of any length, such as a mesh's faces.
NODES, EDGES, GRAPHS = "num_nodes", "num_edges", "num_graphs"
_DEFAULT_AXES = {"x": NODES, "pos": NODES, "edge_attr": EDGES, "edge_weight": EDGES, "y": GRAPHS}
_EDGE_INDEX = ("edge_index", "")
# Stands for a node type or a relation that a graph lacks.
ABSENT = object()


@dataclasses.dataclass(frozen=True)
class Fields:
    """Which fields to read, and how to batch them."""

    axes: dict[str, str]
    indices: frozenset[str]  # Those that hold node numbers.
    required: frozenset[str]  # Those that the caller named. The others are read if the graphs have them.

    @classmethod
    def named(
        cls, nodes: Iterable[str], edges: Iterable[str], graphs: Iterable[str], indices: Iterable[str]
    ) -> "Fields":
        axes: dict[str, str] = {}
        for axis, names in ((NODES, nodes), (EDGES, edges), (GRAPHS, graphs)):
            for name in _names(names):
                if axes.setdefault(name, axis) != axis:
                    raise ValueError(f"{name!r} is in two of node_fields, edge_fields and graph_fields.")
        shifted = [name for name in _names(indices) if name != "edge_index"]
        for name in (*axes, *shifted):
            if name in (*RESERVED, EDGES) or name.startswith("_"):
                raise ValueError(f"Batch keeps the name {name!r} for itself. Rename that field.")
        all_axes = {"edge_index": EDGES} | {name: name for name in shifted} | _DEFAULT_AXES | axes
        return cls(all_axes, frozenset({"edge_index", *shifted}), frozenset({"edge_index", *axes, *shifted}))

    def is_transposed(self, name: str) -> bool:
        """Whether the field's rows are along its last axis, as those of `edge_index` are."""
        return name == "edge_index" or self.axes[name] == name


def _names(names: Iterable[str]) -> Iterable[str]:
    return (names,) if isinstance(names, str) else names


def read(
    graphs: Iterable[Any], fields: Fields, sides: np.ndarray | None = None
) -> tuple[Record, Structures, dict[str, np.ndarray]]:
    """Returns each field's rows for all graphs, the structures, and each graph's number of rows on each axis.

    Indices are int32 and count within their graph. An edge that is padding has -1 at both ends.

    For a relation between node types, `sides` is `[2, graphs]`, the numbers of sources and destinations.
    """
    records, sizes, structures = {}, [], Structures()
    for position, graph in enumerate(graphs):
        if graph is ABSENT:
            sizes.append({NODES: 0, EDGES: 0, GRAPHS: 1})
            continue
        try:
            records[position], size = _read_one(graph, fields, structures)
        except (TypeError, ValueError) as error:
            error_type = TypeError if isinstance(error, TypeError) else ValueError
            raise error_type(f"Cannot batch graph {position}: {error}") from None
        sizes.append(size)
    axes = dict.fromkeys((NODES, EDGES, GRAPHS, *fields.axes.values()))
    counts = {axis: np.array([size.get(axis, 0) for size in sizes], np.int64) for axis in axes}
    keys = dict.fromkeys(key for record in records.values() for key in record)
    columns = {key: _join(key, records, fields) for key in keys}
    if _EDGE_INDEX in columns:
        _mark_padding(columns, fields)
    nodes = counts[NODES] if sides is None else sides
    for key in keys:
        if key[0] in fields.indices:
            columns[key] = _checked_indices(key, columns[key], counts[fields.axes[key[0]]], nodes)
    return columns, structures, counts


def _read_one(graph: Any, fields: Fields, structures: Structures) -> tuple[Record, dict[str, int]]:
    """A graph's arrays with their rows along the first axis, and the length of each axis.

    The first graph that has a pytree in a field adds its structure to `structures`.
    """
    get = _getter(graph)
    _refuse_batch(get)
    # Elsewhere, a list of arrays is the rows of one array.
    containers = (tuple, list) if _is_jraph(graph) else (tuple,)
    record: Record = {}
    size = {GRAPHS: 1}
    if (num_nodes := get("num_nodes")) is not None:
        size[NODES] = as_count(num_nodes, "num_nodes")
    for name, axis in fields.axes.items():
        if (value := get(name)) is None and name == "edge_index":
            value = ()
        if value is None:
            if name in fields.required:
                raise ValueError(f"this {type(graph).__name__} has no {name}.")
            continue
        # Node numbers are often written as `(senders, receivers)`, which is one array.
        for key, array in _leaves(name, value, () if name in fields.indices else containers, structures):
            if array.size and not _is_numeric(array.dtype):
                raise TypeError(f"{_label(key)} must be an array of numbers, got {array.dtype}.")
            if name in fields.indices and array.size and array.dtype.kind not in "iu":
                raise TypeError(f"{_label(key)} must hold integers, got {array.dtype}.")
            record[key] = rows = _as_rows(key, array, fields)
            if size.setdefault(axis, len(rows)) != len(rows):
                if size[axis] or rows.size:
                    there = f"there are {size[axis]} {axis.removeprefix('num_')}"
                    raise ValueError(f"{_label(key)} has {len(rows)} rows, but {there}.")
                record[key] = rows[:0]
    if NODES not in size and NODES in fields.axes.values():
        raise ValueError("it has neither x nor num_nodes, so its nodes cannot be counted.")
    return record, size


def _getter(graph: Any) -> Callable[[str], Any]:
    """A function from a field's name to its value, or to None."""
    if isinstance(graph, Mapping):
        return graph.get
    if _is_jraph(graph):
        return _from_jraph(graph).get
    return lambda name: getattr(graph, name, None)


def _is_jraph(graph: Any) -> bool:
    return isinstance(graph, tuple) and hasattr(graph, "n_node")


def _refuse_batch(get: Callable[[str], Any]) -> None:
    """The graphs of a `Batch`, ours or PyG's, would merge into one, and its padding would become real."""
    if (batch := get("batch")) is None or np.ndim(batch := from_torch(batch)) != 1:
        return
    if np.any(batch) or get("num_graphs") not in (None, 1):
        raise ValueError(
            "it is a batch already, as its field `batch` shows. Pass the graphs that it was made from, which "
            "PyG's to_data_list() returns. If that field means something else, rename it."
        )


def _from_jraph(graph: Any) -> dict[str, Any]:
    if np.size(graph.n_node) != 1:
        raise ValueError(f"this GraphsTuple holds {np.size(graph.n_node)} graphs. Use jraph.unbatch first.")
    if graph.senders is not None and graph.n_edge is not None and np.sum(graph.n_edge) != len(graph.senders):
        raise ValueError(f"n_edge is {np.sum(graph.n_edge)}, but there are {len(graph.senders)} senders.")
    return {
        "edge_index": () if graph.senders is None else (graph.senders, graph.receivers),
        "num_nodes": np.asarray(graph.n_node).item(),
        "x": graph.nodes,
        "edge_attr": graph.edges,
        "y": graph.globals,
    }


def _leaves(
    name: str, value: Any, containers: tuple[type, ...], structures: Structures
) -> list[tuple[Key, np.ndarray]]:
    """A field's arrays, in the order of its pytree's leaves."""
    if isinstance(value, np.ndarray) or hasattr(value, "detach") or name == "edge_index":
        return [((name, ""), np.asarray(from_torch(value)))]
    leaves, structure = jax.tree.flatten_with_path(_as_tree(value, containers))
    if leaves and leaves[0][0] and structures.setdefault(name, structure) != structure:
        raise ValueError(f"its {name} is {structure}, but that of earlier graphs is {structures[name]}.")
    return [((name, jax.tree_util.keystr(path)), leaf) for path, leaf in leaves]


def _as_tree(value: Any, containers: tuple[type, ...]) -> Any:
    """Returns a pytree of NumPy arrays. A sequence is one array, unless it is a container of arrays."""

    def is_leaf(node: Any) -> bool:
        if not isinstance(node, (tuple, list)):
            return isinstance(node, Mapping)
        has_dictionary = bool(node) and isinstance(node[0], Mapping)
        return not has_dictionary and not (isinstance(node, containers) and _holds_arrays(node))

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Mapping):
            return {key: _as_tree(inner, containers) for key, inner in leaf.items() if inner is not None}
        return np.asarray(from_torch(leaf))

    return jax.tree.map(convert, value, is_leaf=is_leaf)


def _holds_arrays(tree: Any) -> bool:
    return any(getattr(leaf, "ndim", 0) for leaf in jax.tree.leaves(tree))


@functools.cache
def _is_numeric(dtype: np.dtype) -> bool:
    return dtype.kind == "b" or jnp.issubdtype(dtype, np.number)


def _as_rows(key: Key, array: np.ndarray, fields: Fields) -> np.ndarray:
    if key == _EDGE_INDEX:
        if array.size and (array.ndim != 2 or len(array) != 2):
            raise ValueError(f"edge_index must have shape [2, E] (sources, destinations), got {array.shape}.")
        return array.reshape(2, array.size // 2).T
    if fields.axes[key[0]] == GRAPHS:
        return array if array.shape[:1] == (1,) else array[None]
    if fields.is_transposed(key[0]):
        rows = np.atleast_1d(array).T
        return rows if rows.size else rows[:0]
    if not array.ndim:
        raise ValueError(
            f"{_label(key)} is one number, but needs rows. Name it in graph_fields if it is meant."
        )
    return array


def _join(key: Key, records: dict[int, Record], fields: Fields) -> np.ndarray:
    """Concatenates one field. Empty arrays do not affect its shape or type, unless all are empty."""
    arrays = {position: record[key] for position, record in records.items() if key in record}
    if len(arrays) < len(records):
        lacking = next(position for position in records if position not in arrays)
        raise ValueError(
            f"Cannot batch graph {lacking}: it has no {_label(key)}, but graph {min(arrays)} has."
        )
    filled = {position: array for position, array in arrays.items() if len(array)}
    filled = filled or {0: max(arrays.values(), key=np.ndim)}
    first = min(filled)
    for position, array in filled.items():
        if array.shape[1:] != filled[first].shape[1:]:
            is_on_graphs = fields.axes[key[0]] == GRAPHS
            raise ValueError(
                f"Cannot batch graph {position}: its {_label(key)} has rows of shape {array.shape[1:]}, but "
                f"that of graph {first} has {filled[first].shape[1:]}."
                + (f" If it is on nodes, pass node_fields=({key[0]!r},)." if is_on_graphs else "")
            )
    dtype = np.int64 if key[0] in fields.indices else None
    return np.concatenate(list(filled.values()), dtype=dtype, casting="unsafe")


def _mark_padding(columns: Record, fields: Fields) -> None:
    """Gives each edge with an end of -1 the values that padding has."""
    sources, destinations = columns[_EDGE_INDEX].T
    [padding] = np.nonzero((sources == -1) | (destinations == -1))
    for (name, _), column in columns.items():
        if fields.axes[name] == EDGES:
            column[padding] = -1 if name in fields.indices else 0


def _checked_indices(key: Key, indices: np.ndarray, rows: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    outside = (indices < -1) | (nodes.repeat(rows, axis=-1) <= indices.T).T
    if outside.any():
        first = tuple(np.argwhere(outside)[0])
        position = np.searchsorted(rows.cumsum(), first[0], side="right")
        count = nodes[position] if nodes.ndim == 1 else nodes[first[1], position]
        raise ValueError(
            f"Cannot batch graph {position}: its {_label(key)} holds {indices[first]}, out of range for "
            f"{count} nodes. Number each graph's nodes from 0, and mark padding with -1."
        )
    return indices.astype(np.int32, order="C")


def _label(key: Key) -> str:
    return "".join(key)
