"""The layers for several types of nodes and edges: HeteroConv and HGT. A node type is called a `kind`."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jgs import Graph, dot_product_attention
from jgs._graph import read_edges
from jgs._graph.indices import as_count
from jgs._graph.typed import Relation, as_dictionary, as_relations, naming, node_types
from jgs._layers.arguments import as_matrix, check_positive
from jgs._layers.base import LayerWithKernels, OneType, built, cast_on_host, voided
from jgs._layers.evaluation import Operands, Settings, evaluate
from jgs._layers.parameters import Parameters, Shapes, add_bias, dense, dense_shapes
from jgs._structure.dtypes import accumulator

_COMBINE: dict[str, Callable[[list[Array]], Array]] = {
    "sum": lambda parts: functools.reduce(jnp.add, parts),
    "mean": lambda parts: functools.reduce(jnp.add, parts) / len(parts),
    "max": lambda parts: jnp.stack(parts).max(0),
    "min": lambda parts: jnp.stack(parts).min(0),
    "cat": lambda parts: jnp.concatenate(parts, -1),
}
# The thirds of the columns of HGT's kernel `kqv`.
_KEY, _QUERY, _VALUE = range(3)


def label(key: str | Relation) -> str:
    """What a type or a relation is called in a parameter tree."""
    return re.sub("[./]", "#", key if isinstance(key, str) else "__".join(key))


def _check_labels(keys: Iterable[Any]) -> None:
    seen: dict[str, Any] = {}
    for key in keys:
        if label(key) in seen:
            raise ValueError(f"{seen[label(key)]!r} and {key!r} are both called {label(key)}. Rename one.")
        seen[label(key)] = key


def read_features(x: Any, known: Iterable[str] | None = None) -> dict[str, Array]:
    given = as_dictionary(x, "x", None if known is None else list(known))
    return {kind: as_matrix(rows, f"x[{kind!r}]") for kind, rows in given.items()}


def _count_destinations(x: dict[str, Array], graphs: dict[Relation, Any]) -> dict[str, int]:
    """The rows of each type that receives a relation. In a sampled block, they are its first sources."""
    as_dictionary(x, "x", needed=node_types(graphs))
    counts, source_kinds = dict[str, int](), {relation[0] for relation in graphs}
    for relation, graph in graphs.items():
        kind, rows = relation[2], x[relation[2]].shape[0]
        count = graph.num_destinations if isinstance(graph, Graph) else rows
        expected = counts.setdefault(kind, jax.core.min_dim(count, rows) if kind in source_kinds else rows)
        if count != expected:
            raise ValueError(f"{relation} is a {graph}, but {kind!r} has {expected} destinations.")
    return counts


def check_layers(layers: Any, aggr: str) -> list[Relation]:
    relations = as_relations(as_dictionary(layers, "layers"), "layers")
    _check_labels(relations)
    if aggr not in _COMBINE:
        raise ValueError(f"Unknown aggr {aggr!r}. Use one of {', '.join(map(repr, _COMBINE))}.")
    for relation, layer in layers.items():
        if not callable(layer):
            raise TypeError(f"The layer for {relation} must be a module or a function, got {layer!r}.")
        loops = getattr(layer, "add_self_loops", False)
        if relation[0] != relation[2] and (getattr(layer, "normalize", False) if loops is None else loops):
            raise ValueError(
                f"The layer for {relation} adds self-loops, which would join two types of nodes. Build it "
                "with add_self_loops=False."
            )
    return relations


def convolve(
    layers: Mapping[Relation, Any], aggr: str, x: Any, graphs: Any, keywords: dict[str, Any]
) -> dict[str, Array]:
    """HeteroConv's formula."""
    x, graphs = as_dictionary(x, "x"), as_dictionary(graphs, "graphs", layers)
    x |= read_features({kind: x[kind] for kind in node_types(graphs) if kind in x})
    given = {name: value for name, value in keywords.items() if value is not None}
    keywords = {name: as_dictionary(value, name, layers) for name, value in given.items()}
    counts = _count_destinations(x, graphs)
    parts: dict[str, dict[Relation, Array]] = {kind: {} for kind in counts}
    for relation in filter(graphs.__contains__, layers if aggr == "cat" else sorted(layers)):
        source, _, kind = relation
        rows: Any = x[source], _first_rows(x[kind], counts[kind])
        if source == kind:
            rows = x[kind] if rows[1] is x[kind] else OneType(*rows)
        with naming(relation):
            options = {name: values[relation] for name, values in keywords.items() if relation in values}
            parts[kind][relation] = layers[relation](rows, graphs[relation], **options)
    for results in parts.values():
        shapes = {relation: jnp.shape(result) for relation, result in results.items()}
        if aggr != "cat" and len(set(shapes.values())) > 1:
            raise ValueError(f"aggr={aggr!r} needs results of one shape, but the layers return {shapes}.")
    return x | {kind: _COMBINE[aggr](list(results.values())) for kind, results in parts.items()}


def _first_rows(x: Array, count: int) -> Array:
    return x if x.shape[0] == count else x[:count]


@dataclasses.dataclass(eq=False, repr=False)
class HGT(LayerWithKernels):
    metadata: Any
    heads: int = 1

    _collections: ClassVar[tuple[str, ...]] = ("metadata",)
    _keeps_sparse: ClassVar[bool] = False

    def _check_options(self) -> None:
        super()._check_options()
        check_positive(self.heads, "heads")
        if self.out_features % self.heads:
            raise ValueError(f"heads={self.heads} must divide out_features={self.out_features}.")
        if len(self.metadata) != 2 or not all(isinstance(kind, str) for kind in self.metadata[0]):
            raise TypeError(f"metadata must be a pair (node types, edge types), got {self.metadata!r}.")
        kinds, relations = self.metadata[0], as_relations(self.metadata[1], "metadata")
        as_dictionary(dict.fromkeys(kinds), "metadata", needed=node_types(relations))
        _check_labels(kinds)
        _check_labels(relations)

    def _read_widths(self, given: Any) -> dict[str, int]:
        kinds = self.metadata[0]
        is_by_type = isinstance(given, tuple) and all(isinstance(item, tuple) for item in given)
        widths = dict(given) if is_by_type else dict.fromkeys(kinds, given)
        as_dictionary(widths, "in_features", kinds, kinds)
        return {kind: as_count(width, f"in_features of {kind!r}") for kind, width in widths.items()}

    def _shapes(self, widths: Any) -> Shapes:
        shapes: Shapes = {}
        out, head = self.out_features, self.out_features // self.heads
        for kind in sorted(widths):
            shapes |= dense_shapes(f"kqv_{label(kind)}", widths[kind], 3 * out, bias=self.use_bias)
            shapes |= dense_shapes(f"output_{label(kind)}", out, out, bias=self.use_bias)
            shapes[f"output_{label(kind)}/skip"] = ()
        for name in sorted(f"relation_{label(relation)}" for relation in self.metadata[1]):
            shapes |= dict.fromkeys((f"{name}/key", f"{name}/value"), (self.heads, head, head))
            shapes[f"{name}/prior"] = (self.heads,)
        return shapes

    def _initial_value(self, path: str, key: Array, shape: tuple[int, ...]) -> Any:
        if path.endswith(("/skip", "/prior")):
            return jnp.ones(shape, self.param_dtype)
        return super()._initial_value(path, key, shape)

    def _run_on_types(self, parameters: Parameters, x: dict[str, Array], graphs: Any) -> dict[str, Array]:
        graphs = as_dictionary(graphs, "graphs", self.metadata[1])
        counts, edges = _count_destinations(x, graphs), {}
        for relation, graph in graphs.items():
            with naming(relation):
                sizes = x[relation[0]].shape[0], counts[relation[2]]
                edges[relation] = read_edges(graph, *sizes, backend=self.backend, atomic=self._scatters)
        settings = self._settings([*x.values(), *parameters.values()])
        features = {kind: cast_on_host(rows, accumulator(settings.dtype)) for kind, rows in x.items()}
        return x | evaluate(settings, Operands(parameters, features, None, edges, None, None, None))

    def _apply(self, settings: Settings, operands: Operands, network: Any) -> dict[str, Array]:
        wide, out = accumulator(settings.dtype), {}
        parameters = {path: value.astype(wide) for path, value in operands.parameters.items()}
        x = {kind: self._cast(rows, wide) for kind, rows in operands.source.items()}
        incoming: dict[str, dict[Relation, Graph]] = {kind: {} for *_, kind in self.metadata[1] if kind in x}
        for relation, edges in sorted(operands.edges.items()):
            incoming[relation[2]][relation] = built(edges)
        # Each type has its own attention, so that one whose result is not used costs nothing.
        for kind, graphs in incoming.items():
            if graphs:
                messages = self._attend(parameters, x, kind, graphs)
            else:
                messages = jnp.zeros((x[kind].shape[0], self.out_features), wide)
            rows = dense(parameters, f"output_{label(kind)}", jax.nn.gelu(messages, approximate=False))
            if x[kind].shape[1] == self.out_features:
                gate = jax.nn.sigmoid(parameters[f"output_{label(kind)}/skip"])
                rows = gate * rows + (1 - gate) * _first_rows(x[kind], rows.shape[0])
            out[kind] = rows.astype(settings.dtype)
        return out

    def _attend(
        self, parameters: Parameters, x: dict[str, Array], kind: str, graphs: dict[Relation, Graph]
    ) -> Array:
        """One softmax over all relations into `kind`. Each relation has its own copy of its sources."""
        keys, values = [], []
        for relation in graphs:
            name, source = f"relation_{label(relation)}", relation[0]
            key = parameters[f"{name}/key"] * parameters[f"{name}/prior"][:, None, None]
            keys.append(self._project(parameters, source, x[source], _KEY, key))
            values.append(self._project(parameters, source, x[source], _VALUE, parameters[f"{name}/value"]))
        graph = self._joined(list(graphs.values()))
        query = self._project(parameters, kind, _first_rows(x[kind], graph.num_destinations), _QUERY, None)
        heads = dot_product_attention(
            query, jnp.concatenate(keys), jnp.concatenate(values), graph, backend=self.backend
        )
        if len(graphs) > 1 or self._scatters:
            heads = functools.reduce(voided, graphs.values(), heads)
        return heads.reshape(heads.shape[0], self.out_features)

    def _project(
        self, parameters: Parameters, kind: str, x: Array, third: int, per_head: Array | None
    ) -> Array:
        """`[N, H, D]`: keys, queries or values, times a relation's `[H, D, D]` matrices `per_head`."""
        width, name = self.out_features, f"kqv_{label(kind)}"
        columns = slice(third * width, (third + 1) * width)
        kernel, bias = parameters[f"{name}/kernel"][:, columns], parameters.get(f"{name}/bias")
        bias = None if bias is None else bias[columns]
        if per_head is None:
            rows = add_bias(x @ kernel, bias)
        else:
            # A product for each head would transpose the nodes' rows twice, so the matrix is block-diagonal.
            is_diagonal = jnp.eye(self.heads, dtype=bool)[:, None, :, None]
            matrix = jnp.where(is_diagonal, per_head[:, :, None], 0).reshape(width, width)
            rows = x @ (kernel @ matrix) if x.shape[1] <= 2 * width else (x @ kernel) @ matrix
            rows = add_bias(rows, None if bias is None else bias @ matrix)
        return rows.reshape(x.shape[0], self.heads, width // self.heads)

    def _joined(self, graphs: list[Graph]) -> Graph:
        """Joins graphs into the same destinations. Each one's sources are numbered after the last one's."""
        if len(graphs) == 1:
            return graphs[0]
        if len({graph._edges.split_over for graph in graphs}) > 1:
            raise ValueError(
                "The relations into one node type must be split between devices in the same way."
            )
        senders, count = [], 0
        for graph in graphs:
            senders.append(jnp.where(graph.senders >= 0, graph.senders + count, -1))
            count += graph.num_sources
        ends = jnp.concatenate(senders), jnp.concatenate([graph.receivers for graph in graphs])
        return self._relinked(graphs[0], ends, count, graphs[0].num_destinations)
