"""Attention over a graph's edges, with three kinds of score."""

import functools

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jgs import _backends
from jgs._graph import EdgeIndex, read_edges
from jgs._ops import arguments
from jgs._primitives.attention import attend
from jgs._sharding import layouts
from jgs._structure import Edges
from jgs._structure.dtypes import accumulator
from jgs._structure.operands import AttentionInputs, Score


def gat_attention(
    score_src: ArrayLike,
    score_dst: ArrayLike,
    values: ArrayLike,
    edge_index: EdgeIndex,
    *,
    negative_slope: float = 0.2,
    edge_features: ArrayLike | None = None,
    edge_bias: ArrayLike | None = None,
    edge_scale: ArrayLike | None = None,
    sorted: bool = False,
    backend: str = "auto",
) -> Array:
    """GAT's attention, with the scores, the softmax and the weighted sum fused into one kernel.

    For each head, with the softmax over a destination's edges::

        score = leaky_relu(score_src[s] + score_dst[d] + edge_features[e]) + edge_bias[e]
        out[d] = sum(softmax(score) * edge_scale[e] * values[s])

    On the back ends `cpu`, `pallas` and `triton`, the value and the first reverse-mode gradient are fused.
    They store nothing for each edge unless you pass a per-edge array. `jvp` and higher derivatives are
    composed from the other kernels, and do store per-edge arrays.

    A masked edge has the weight 0, but is not padding: a NaN or an infinite value on it makes its destination
    NaN, even if all of that node's edges are masked. Unlike a plain mean, attention does not overflow where
    its result fits the type.

    Args:
        score_src: `[sources, H]`.
        score_dst: `[destinations, H]`.
        values: `[sources, H, D]`.
        edge_index: as for `gather_segment_reduce`.
        negative_slope: of the LeakyReLU.
        edge_features: `[E, H]`.
        edge_bias: `[E, H]`; -inf masks an edge.
        edge_scale: `[E, H]`, for dropout or cut-offs.
        sorted: promises that destinations never decrease, which saves the sort.
        backend: "auto", or one of `available_backends()`.

    Returns:
        `[destinations, H, D]`, with 0 for a node without edges.

    >>> scores, values = jnp.zeros((2, 1)), jnp.array([[[1.0]], [[3.0]]])
    >>> jgs.gat_attention(scores, scores, values, jnp.array([[0, 1], [0, 0]])).tolist()
    [[[2.0]], [[0.0]]]
    """
    return _checked_attention(
        Score("gat", arguments.as_constant(negative_slope, "negative_slope")),
        edge_index,
        sorted,
        backend,
        value=("values", values, "SHD"),
        key=("score_src", score_src, "SH"),
        query=("score_dst", score_dst, "NH"),
        features=("edge_features", edge_features, "EH"),
        bias=("edge_bias", edge_bias, "EH"),
        scale=("edge_scale", edge_scale, "EH"),
    )


def gatv2_attention(
    x_src: ArrayLike,
    x_dst: ArrayLike,
    att: ArrayLike,
    edge_index: EdgeIndex,
    *,
    negative_slope: float = 0.2,
    edge_features: ArrayLike | None = None,
    edge_bias: ArrayLike | None = None,
    edge_scale: ArrayLike | None = None,
    sorted: bool = False,
    backend: str = "auto",
) -> Array:
    """GATv2's attention, fused. For each head::

        score = att @ leaky_relu(x_src[s] + x_dst[d] + edge_features[e]) + edge_bias[e]
        out[d] = sum(softmax(score) * edge_scale[e] * x_src[s])

    `x_src` is `[sources, H, D]`, `x_dst` `[destinations, H, D]`, `att` `[H, D]` and `edge_features`
    `[E, H, D]`. The rest is as for `gat_attention`.

    Under `vmap` with a batched `att`, jgs loops over the batch if the graphs are batched too, if `x_src` is
    shared, or if `x_src` has more than two rows for each edge.

    >>> x = jnp.array([[[1.0]], [[3.0]]])
    >>> jgs.gatv2_attention(x, x, jnp.zeros((1, 1)), jnp.array([[0, 1], [0, 0]])).tolist()
    [[[2.0]], [[0.0]]]
    """
    return _checked_attention(
        Score("gatv2", arguments.as_constant(negative_slope, "negative_slope")),
        edge_index,
        sorted,
        backend,
        key=("x_src", x_src, "SHD"),
        query=("x_dst", x_dst, "NHD"),
        att=("att", att, "HD"),
        features=("edge_features", edge_features, "EHD"),
        bias=("edge_bias", edge_bias, "EH"),
        scale=("edge_scale", edge_scale, "EH"),
    )


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    edge_index: EdgeIndex,
    *,
    scale: float | None = None,
    edge_features: ArrayLike | None = None,
    edge_bias: ArrayLike | None = None,
    edge_scale: ArrayLike | None = None,
    sorted: bool = False,
    backend: str = "auto",
) -> Array:
    """A transformer's attention along a graph's edges, fused. For each head::

        score = scale * query[d] @ (key[s] + edge_features[e]) + edge_bias[e]
        out[d] = sum(softmax(score) * edge_scale[e] * (value[s] + edge_features[e]))

    `query` is `[destinations, H, D]`, `key` and `value` `[sources, H, D]`, and `edge_features` `[E, H, D]`.
    `scale` defaults to `D ** -0.5`, and may be traced. The rest is as for `gat_attention`.

    >>> x = jnp.array([[[1.0]], [[3.0]]])
    >>> jgs.dot_product_attention(0 * x, x, x, jnp.array([[0, 1], [0, 0]])).tolist()
    [[[2.0]], [[0.0]]]
    """
    query = arguments.as_data(query, "query")
    traced_scale = None
    if isinstance(scale, jax.core.Tracer) and scale.ndim == 0:
        traced_scale, scale = scale, 1.0
    constant = max(query.shape[-1], 1) ** -0.5 if scale is None else arguments.as_constant(scale, "scale")
    return _checked_attention(
        Score("dot", constant),
        edge_index,
        sorted,
        backend,
        traced_scale,
        key=("key", key, "SHD"),
        value=("value", value, "SHD"),
        query=("query", query, "NHD"),
        features=("edge_features", edge_features, "EHD"),
        bias=("edge_bias", edge_bias, "EH"),
        scale=("edge_scale", edge_scale, "EH"),
    )


_AXIS_NAMES = {"S": "sources", "N": "destinations", "E": "edges", "H": "heads", "D": "width"}


def _checked_attention(
    score: Score,
    edge_index: EdgeIndex,
    sorted: bool,
    backend: str,
    query_scale: Array | None = None,
    **roles: tuple[str, ArrayLike | None, str],
) -> Array:
    """Each role of `AttentionInputs` comes as its name for the user, its value and its axes."""
    _backends.check_name(backend)
    arrays = {
        role: arguments.as_data(value, name)
        for role, (name, value, axes) in roles.items()
        if value is not None or "E" not in axes
    }
    inputs = AttentionInputs(*(arrays.get(role) for role in AttentionInputs._fields))  # type: ignore[arg-type]
    counts = inputs.key.shape[0], inputs.query.shape[0]
    edges = read_edges(
        edge_index, *counts, sorted=sorted, backend=backend, needs_places=inputs.has_edge_operands
    )
    sizes = {"E": edges.num_edges}
    for role, array in arrays.items():
        name, _, axes = roles[role]
        expected = ", ".join(
            f"{_AXIS_NAMES[axis]}={sizes[axis]}" if axis in sizes else _AXIS_NAMES[axis] for axis in axes
        )
        pairs = zip(axes, array.shape, strict=False)
        if array.ndim != len(axes) or any(sizes.setdefault(axis, size) != size for axis, size in pairs):
            raise ValueError(f"{name} must have shape [{expected}], got {array.shape}.")
    dtype = arguments.floating(
        arguments.common_type(**{roles[role][0]: array for role, array in arrays.items()})
    )
    score = Score(score.kind, float(score.constant))
    if query_scale is None:
        return _attention(edges, inputs, score=score, dtype=dtype, backend=backend)
    # Like a constant, it neither changes the result's type nor adds a rounding to a half type.
    wide = accumulator(dtype)
    inputs = inputs._replace(query=inputs.query.astype(wide) * query_scale.astype(wide))
    return _attention(edges, inputs, score=score, dtype=wide, backend=backend).astype(dtype)


@functools.partial(arguments.on_edges, layout=layouts.attention)
def _attention(
    edges: Edges, inputs: AttentionInputs, *, score: Score, dtype: np.dtype, backend: str
) -> Array:
    if inputs.att is not None:
        inputs = inputs._replace(att=inputs.att[None])
    inputs = jax.tree.map(lambda array: array if array.ndim == 3 else array[..., None], inputs)
    edges, (key, value) = arguments.only_touched(edges, inputs[:2], dtype, backend)
    inputs = jax.tree.map(
        lambda array: arguments.as_operand(array, dtype), inputs._replace(key=key, value=value)
    )
    return attend(edges, inputs, score=score, backend=backend).astype(dtype)
