"""The layers with attention. Each is a few dense products around one fused attention call."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jgs import (
    Graph,
    dot_product_attention,
    gat_attention,
    gatv2_attention,
    propagate,
    segment_reduce,
    segment_softmax,
)
from jgs._graph.indices import as_count
from jgs._layers.arguments import check_fraction, check_positive, check_reduction, read_edge_attr
from jgs._layers.base import Inputs, LayerWithKernels, Widths, voided
from jgs._layers.evaluation import Dropout
from jgs._layers.parameters import Parameters, Shapes, add_bias, dense, dense_shapes
from jgs._layers.propagation import is_loop
from jgs._ops.arguments import as_constant
from jgs._sharding import explicit
from jgs._structure.reductions import identity


class _Scores(NamedTuple):
    """The scores before the softmax, as arguments of `propagate`. The fused kernels never store them."""

    of_edge: Callable[..., Array]
    source: Array
    destination: Array
    edge: Array | None


def _plus(x: Array, edge: Array | None) -> Array:
    return x if edge is None else x + edge


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class _Attention(LayerWithKernels):
    heads: int = 1
    concat: bool = True
    dropout: float = 0.0
    edge_dim: int | None = None

    @property
    def _all_heads(self) -> int:
        return self.heads * self.out_features

    @property
    def _output_width(self) -> int:
        return self._all_heads if self.concat else self.out_features

    def _check_options(self) -> None:
        super()._check_options()
        check_positive(self.heads, "heads")
        check_fraction(self.dropout, "dropout")
        if self.edge_dim is not None:
            as_count(self.edge_dim, "edge_dim")

    def _edge_shapes(self) -> Shapes:
        return {} if self.edge_dim is None else dense_shapes("edge", self.edge_dim, self._all_heads)

    def _read_edge_attr(self, edge_attr: Array | None, graph: Graph) -> Array | None:
        """`[E, edge_dim]`, with zeros for padding, whose NaNs would otherwise reach the kernel's gradient."""
        rows = read_edge_attr(edge_attr, self.edge_dim, graph)
        return None if rows is None else jnp.where(graph.receivers[:, None] >= 0, rows, 0)

    def _to_heads(self, parameters: Parameters, name: str, x: Array) -> Array:
        rows = dense(parameters, name, x)
        return rows.reshape(rows.shape[0], self.heads, self.out_features)

    def _from_heads(self, x: Array) -> Array:
        return x.reshape(x.shape[0], self._all_heads) if self.concat else x.mean(axis=1)

    def _edge_scale(self, dropout: Dropout, graph: Graph, dtype: jnp.dtype) -> Array | None:
        return None if dropout is None else dropout(jnp.ones((graph.num_edges, self.heads), dtype))

    def _weights(self, scores: _Scores, graph: Graph, edge_scale: Array | None) -> tuple[Array, Array]:
        """The `[2, E]` edges and their `[E, heads]` attention weights."""
        of_edge, source, destination, edge = scores
        logits = propagate(
            of_edge, graph, "none", source=source, destination=destination, edge=edge, backend=self.backend
        )
        weights = segment_softmax(logits, graph, backend=self.backend)
        edge_index = jnp.stack([graph.senders, graph.receivers])
        return edge_index, weights if edge_scale is None else weights * edge_scale


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class _AdditiveAttention(_Attention):
    """What GAT and GATv2 have in common."""

    negative_slope: float = 0.2
    add_self_loops: bool = True
    fill_value: float | str = "mean"
    residual: bool = False

    def _check_options(self) -> None:
        super()._check_options()
        as_constant(self.negative_slope, "negative_slope")
        (check_reduction if isinstance(self.fill_value, str) else as_constant)(self.fill_value, "fill_value")

    def _shapes(self, widths: Widths) -> Shapes:
        shapes = self._edge_shapes()
        if self.residual:
            shapes |= dense_shapes("skip", widths.destination, self._output_width)
        return shapes | ({"bias": (self._output_width,)} if self.use_bias else {})

    def _attend(self, inputs: Inputs, edge_scale: Array | None) -> tuple[Array, _Scores]:
        raise NotImplementedError

    def _forward(self, inputs: Inputs) -> Any:
        parameters, source, destination, graph, edge_attr, dropout, *_ = inputs
        edge_attr = self._read_edge_attr(edge_attr, graph)
        if self.add_self_loops:
            graph, edge_attr = self._with_loops(graph, edge_attr)
        edge_scale = self._edge_scale(dropout, graph, source.dtype)
        heads, scores = self._attend(inputs._replace(graph=graph, edge_data=edge_attr), edge_scale)
        out = self._from_heads(heads)
        if self.add_self_loops and graph.num_sources != graph.num_destinations:
            out = voided(out, inputs.graph)
        if self.residual and destination is not None:
            out += dense(parameters, "skip", destination)
        out = add_bias(out, parameters.get("bias"))
        return (out, self._weights(scores, graph, edge_scale)) if inputs.with_weights else out

    def _leaky(self, source: Array, destination: Array, edge: Array | None) -> Array:
        total = _plus(source + destination, edge)
        return jnp.where(total > 0, total, self.negative_slope * total)

    def _with_loops(self, graph: Graph, edge_attr: Array | None) -> tuple[Graph, Array | None]:
        """Replaces the graph's loops by one for each index that is both a source and a destination."""
        counts = graph.num_sources, graph.num_destinations
        loop, num_loops = is_loop(graph), jax.core.min_dim(*counts)
        if counts[0] == counts[1]:
            looped = graph.with_self_loops()
        else:
            nodes = jnp.arange(num_loops, dtype=jnp.int32)
            ends = (
                explicit.append_rows(graph._edges, jnp.where(loop, -1, end), nodes, -1)
                for end in (graph.senders, graph.receivers)
            )
            looped = self._relinked(graph, tuple(ends), *counts)
        if edge_attr is None:
            return looped, None
        new_attr = self._loop_attr(graph, edge_attr, loop, looped.in_degree[:num_loops, None] - 1)
        return looped, explicit.append_rows(graph._edges, jnp.where(loop[:, None], 0, edge_attr), new_attr, 0)

    def _loop_attr(self, graph: Graph, edge_attr: Array, loop: Array, other_edges: Array) -> Array:
        """The features of the new loops. `other_edges` counts each node's incoming edges, loops apart."""
        count, dtype = other_edges.shape[0], edge_attr.dtype
        if not isinstance(self.fill_value, str):
            return jnp.full((count, edge_attr.shape[1]), self.fill_value, dtype)
        reduce = "sum" if self.fill_value == "mean" else self.fill_value
        terms = jnp.where(loop[:, None], identity(reduce, dtype), edge_attr)
        reduced = segment_reduce(terms, graph, reduce=reduce, backend=self.backend)[:count]
        if self.fill_value == "mean":
            reduced /= jnp.maximum(other_edges, 1).astype(dtype)
        return jnp.where(other_edges == 0, 0, reduced)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class GAT(_AdditiveAttention):
    def _shapes(self, widths: Widths) -> Shapes:
        shapes = dense_shapes("source", widths.source, self._all_heads)
        if widths.paired:
            shapes |= dense_shapes("destination", widths.destination, self._all_heads)
        vectors = ["att_src", "att_dst"] if self.edge_dim is None else ["att_src", "att_dst", "att_edge"]
        return shapes | dict.fromkeys(vectors, (self.heads, self.out_features)) | super()._shapes(widths)

    def _attend(self, inputs: Inputs, edge_scale: Array | None) -> tuple[Array, _Scores]:
        parameters, source, destination, graph, edge_attr, *_ = inputs

        def score(rows: Array, name: str) -> Array:
            return jnp.sum(rows * parameters[name][None], axis=-1)

        values = self._to_heads(parameters, "source", source)
        if destination is None:
            score_dst = jnp.zeros((graph.num_destinations, self.heads), source.dtype)
        elif "destination/kernel" in parameters:
            score_dst = score(self._to_heads(parameters, "destination", destination), "att_dst")
        else:
            shared = values if destination is source else self._to_heads(parameters, "source", destination)
            score_dst = score(shared, "att_dst")
        if edge_attr is not None:
            # Multiplying the kernel by `att_edge` first gives [E, heads], and no [E, heads, width] array.
            kernel = parameters["edge/kernel"].reshape(edge_attr.shape[1], self.heads, self.out_features)
            edge_attr = edge_attr @ score(kernel, "att_edge")
        score_src = score(values, "att_src")
        heads = gat_attention(
            score_src,
            score_dst,
            values,
            graph,
            negative_slope=self.negative_slope,
            edge_features=edge_attr,
            edge_scale=edge_scale,
            backend=self.backend,
        )
        return heads, _Scores(self._leaky, score_src, score_dst, edge_attr)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class GATv2(_AdditiveAttention):
    share_weights: bool = False

    _needs_destinations: ClassVar[bool] = True

    def _shapes(self, widths: Widths) -> Shapes:
        shapes = dense_shapes("source", widths.source, self._all_heads, bias=self.use_bias)
        if not self.share_weights:
            shapes |= dense_shapes("destination", widths.destination, self._all_heads, bias=self.use_bias)
        elif widths.source != widths.destination:
            raise ValueError(
                f"share_weights=True needs one width, but sources have {widths.source} features and "
                f"destinations {widths.destination}."
            )
        return shapes | {"att": (self.heads, self.out_features)} | super()._shapes(widths)

    def _attend(self, inputs: Inputs, edge_scale: Array | None) -> tuple[Array, _Scores]:
        parameters, source, destination, graph, edge_attr, *_ = inputs
        assert destination is not None
        x_src = x_dst = self._to_heads(parameters, "source", source)
        if not self.share_weights or destination is not source:
            x_dst = self._to_heads(parameters, "source" if self.share_weights else "destination", destination)
        edge = None if edge_attr is None else self._to_heads(parameters, "edge", edge_attr)
        heads = gatv2_attention(
            x_src,
            x_dst,
            parameters["att"],
            graph,
            negative_slope=self.negative_slope,
            edge_features=edge,
            edge_scale=edge_scale,
            backend=self.backend,
        )

        def score(*rows: Array) -> Array:
            return (parameters["att"] * self._leaky(*rows)).sum(-1)

        return heads, _Scores(score, x_src, x_dst, edge)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Transformer(_Attention):
    beta: bool = False
    root_weight: bool = True

    _needs_destinations: ClassVar[bool] = True

    def _shapes(self, widths: Widths) -> Shapes:
        shapes = self._edge_shapes()
        for name, width in (("query", widths.destination), ("key", widths.source), ("value", widths.source)):
            shapes |= dense_shapes(name, width, self._all_heads, bias=self.use_bias)
        if self.root_weight:
            shapes |= dense_shapes("root", widths.destination, self._output_width, bias=self.use_bias)
            if self.beta:
                shapes |= dense_shapes("gate", 3 * self._output_width, 1)
        return shapes

    def _forward(self, inputs: Inputs) -> Any:
        parameters, source, destination, graph, edge_attr, dropout, *_ = inputs
        assert destination is not None
        edge_attr = self._read_edge_attr(edge_attr, graph)
        query = self._to_heads(parameters, "query", destination)
        key = self._to_heads(parameters, "key", source)
        edge = None if edge_attr is None else self._to_heads(parameters, "edge", edge_attr)
        heads = dot_product_attention(
            query,
            key,
            self._to_heads(parameters, "value", source),
            graph,
            edge_features=edge,
            edge_scale=self._edge_scale(dropout, graph, source.dtype),
            backend=self.backend,
        )
        out = self._from_heads(heads)
        if self.root_weight:
            out = self._with_root(parameters, out, destination)
        if not inputs.with_weights:
            return out
        # PyG returns this layer's weights before the dropout, and GAT's after it.
        return out, self._weights(_Scores(self._score, key, query, edge), graph, None)

    def _score(self, key: Array, query: Array, edge: Array | None) -> Array:
        return (query * _plus(key, edge)).sum(-1) * max(self.out_features, 1) ** -0.5

    def _with_root(self, parameters: Parameters, out: Array, destination: Array) -> Array:
        root = dense(parameters, "root", destination)
        if not self.beta:
            return out + root
        gate = jax.nn.sigmoid(dense(parameters, "gate", jnp.concatenate([out, root, out - root], axis=1)))
        return gate * root + (1 - gate) * out
