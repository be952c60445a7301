"""Attention over a graph's edges, with three kinds of score. Each is a message under a softmax."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jgs import _backends
from jgs._compiler import modules
from jgs._graph import EdgeIndex, read_edges
from jgs._ops import arguments
from jgs._ops.one_device import PLACES, on_one_device
from jgs._primitives import tables
from jgs._primitives.sparse import Differentiable
from jgs._sharding import layouts
from jgs._sharding.combine import twinned, untwinned
from jgs._sharding.mesh import Axes
from jgs._structure import Edges
from jgs._structure.dtypes import accumulator

Rows = dict[str, Array]


# The messages. They get one edge's rows by the names of the arguments, and give a score and a value.


def _gat(slope: float, rows: Rows) -> tuple[Array, Array]:
    mixed = _with_features(rows, "score_src") + rows["score_dst"]
    return jnp.where(mixed > 0, mixed, slope * mixed), rows["values"]


def _gatv2(slope: float, rows: Rows) -> tuple[Array, Array]:
    mixed = _with_features(rows, "x_src") + rows["x_dst"]
    return (rows["att"] * jnp.where(mixed > 0, mixed, slope * mixed)).sum(-1), rows["x_src"]


def _dot(scale: float, rows: Rows) -> tuple[Array, Array]:
    return (rows["query"] * _with_features(rows, "key")).sum(-1) * scale, _with_features(rows, "value")


def _with_features(rows: Rows, name: str) -> Array:
    return rows[name] + rows["edge_features"] if "edge_features" in rows else rows[name]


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

    This is a message of `propagate`. Its derivatives store at most a few numbers for each edge and head.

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
        _gat,
        arguments.as_constant(negative_slope, "negative_slope"),
        edge_index,
        sorted,
        backend,
        values=(values, "SHD"),
        score_src=(score_src, "SH"),
        score_dst=(score_dst, "NH"),
        edge_features=(edge_features, "EH"),
        edge_bias=(edge_bias, "EH"),
        edge_scale=(edge_scale, "EH"),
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

    >>> x = jnp.array([[[1.0]], [[3.0]]])
    >>> jgs.gatv2_attention(x, x, jnp.zeros((1, 1)), jnp.array([[0, 1], [0, 0]])).tolist()
    [[[2.0]], [[0.0]]]
    """
    return _checked_attention(
        _gatv2,
        arguments.as_constant(negative_slope, "negative_slope"),
        edge_index,
        sorted,
        backend,
        x_src=(x_src, "SHD"),
        x_dst=(x_dst, "NHD"),
        att=(att, "HD"),
        edge_features=(edge_features, "EHD"),
        edge_bias=(edge_bias, "EH"),
        edge_scale=(edge_scale, "EH"),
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
        _dot,
        constant,
        edge_index,
        sorted,
        backend,
        traced_scale,
        key=(key, "SHD"),
        value=(value, "SHD"),
        query=(query, "NHD"),
        edge_features=(edge_features, "EHD"),
        edge_bias=(edge_bias, "EH"),
        edge_scale=(edge_scale, "EH"),
    )


_PLACES = {"S": "source", "N": "destination", "E": "edge", "H": "shared"}
_AXIS_NAMES = {"S": "sources", "N": "destinations", "E": "edges", "H": "heads", "D": "width"}


def _checked_attention(
    message: Callable[[float, Rows], tuple[Array, Array]],
    constant: float,
    edge_index: EdgeIndex,
    sorted: bool,
    backend: str,
    query_scale: Array | None = None,
    **given: tuple[ArrayLike | None, str],
) -> Array:
    """Each argument comes with the letters of its axes."""
    _backends.check_name(backend)
    operands: dict[str, Rows] = {place: {} for place in _PLACES.values()}
    for name, (value, axes) in given.items():
        if value is not None or "E" not in axes:
            operands[_PLACES[axes[0]]][name] = arguments.as_data(value, name)
    counts = (next(iter(operands[place].values())).shape[0] for place in PLACES[:2])
    edges = read_edges(edge_index, next(counts), next(counts), sorted=sorted, backend=backend)
    sizes, arrays = {"E": edges.num_edges}, _joined(*operands.values())
    for name, (_, axes) in given.items():
        expected = ", ".join(
            f"{_AXIS_NAMES[axis]}={sizes[axis]}" if axis in sizes else _AXIS_NAMES[axis] for axis in axes
        )
        if (array := arrays.get(name)) is not None and (
            array.ndim != len(axes)
            or any(sizes.setdefault(axis, size) != size for axis, size in zip(axes, array.shape, strict=True))
        ):
            raise ValueError(f"{name} must have shape [{expected}], got {array.shape}.")
    dtype = wide = arguments.floating(arguments.common_type(**arrays))
    if query_scale is not None:
        # Like a constant, it neither changes the result's type nor adds a rounding to a half type.
        wide = accumulator(dtype)
        operands["destination"]["query"] = arrays["query"].astype(wide) * query_scale.astype(wide)
    out = _attention(edges, operands, message=message, constant=float(constant), dtype=wide, backend=backend)
    return out.astype(dtype)


def _joined(*parts: dict[str, Any]) -> dict[str, Any]:
    return {name: array for part in parts for name, array in part.items()}


@functools.partial(arguments.on_edges, layout=layouts.attention)
def _attention(
    edges: Edges,
    operands: dict[str, Rows],
    *,
    message: Callable[[float, Rows], tuple[Array, Array]],
    constant: float,
    dtype: np.dtype,
    backend: str,
    width_over: Axes = (),
) -> Array:
    """`width_over` has the mesh axes over which the heads' channels are split."""
    wide = accumulator(dtype)
    edges, sources = tables.before_conversion(Differentiable(backend), edges, operands["source"], wide)
    twins = jax.tree.map(lambda array: twinned(array, wide), operands | {"source": sources})

    def read(*parts: Any) -> Rows:
        return {name: untwinned(rows, wide) for name, rows in _joined(*parts, twins["shared"]).items()}

    def whole(*parts: Rows) -> tuple[Array, Array]:
        score, value = message(constant, rows := read(*parts))
        score = rows.get("score", score)
        score = score + rows["edge_bias"] if "edge_bias" in rows else score
        return score, value * rows["edge_scale"][:, None] if "edge_scale" in rows else value

    def run(function: Callable[..., Any], reduce: str, **more: Any) -> Array:
        arrays = twins["source"], twins["destination"], twins["edge"] | more
        with modules.without_modules():
            return on_one_device(function, reduce, edges, arrays, empty_value=0, backend=backend)

    if not width_over or message is _gat:
        return run(whole, "softmax").astype(dtype)
    score = run(lambda *parts: message(constant, read(*parts))[0], "none")
    return run(whole, "softmax", score=(lax.psum(score, width_over),)).astype(dtype)
