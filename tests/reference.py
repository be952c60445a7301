"""Float64 NumPy references for every operation. They share no code with jgs, and use no JAX.

Each takes an `EdgeList` and named arrays, and returns the result and its pullback: a function from the
result's cotangent to a dict of gradients. All of them also take complex arrays and branch on real parts only,
so `derivative` gives exact forward derivatives of results and of gradients.
"""

import math
from typing import NamedTuple

import numpy as np


class EdgeList(NamedTuple):
    senders: np.ndarray
    receivers: np.ndarray
    num_sources: int
    num_destinations: int

    @property
    def index(self):
        return np.stack([self.senders, self.receivers]).astype(np.int32)

    @property
    def counts(self):
        return self.num_sources, self.num_destinations

    @property
    def exists(self):
        has_source = (self.senders >= 0) & (self.senders < self.num_sources)
        return has_source & (self.receivers >= 0) & (self.receivers < self.num_destinations)

    @property
    def in_degree(self):
        return np.bincount(self.receivers[self.exists], minlength=self.num_destinations)

    @property
    def T(self):
        return EdgeList(self.receivers, self.senders, self.num_destinations, self.num_sources)

    def as_segment_ids(self):
        """The same destinations, where no source can make an edge padding."""
        return self._replace(senders=np.zeros_like(self.senders), num_sources=1)

    def with_self_loops(self):
        nodes = np.arange(self.num_sources, dtype=np.int32)
        kept = self.exists & (self.senders != self.receivers)
        return EdgeList(*(np.append(np.where(kept, end, -1), nodes) for end in self[:2]), *self.counts)


def derivative(function, arrays, tangents):
    """Of `function(arrays)`, an array or a dict of them, along `tangents`, by a complex step."""
    step = 1e-200  # its square underflows to 0, so it breaks no tie
    moved = function({name: array + 1j * step * tangents.get(name, 0) for name, array in arrays.items()})
    if isinstance(moved, dict):
        return {name: array.imag / step for name, array in moved.items()}
    return moved.imag / step


def _to_rows(edges, per_edge, combine=np.add, start=0):
    """Combines each destination's existing edges. On flat arrays, where NumPy is quickest."""
    out = np.full((edges.num_destinations, *per_edge.shape[1:]), start, per_edge.dtype)
    width, exists = math.prod(per_edge.shape[1:]), edges.exists
    places = edges.receivers[exists, None].astype(int) * width + np.arange(width)
    with np.errstate(invalid="ignore"):
        combine.at(out.reshape(-1), places.ravel(), per_edge[exists].ravel())
    return out


def _largest(edges, per_edge):
    return _to_rows(edges, per_edge.real, np.maximum, -np.inf)


def _existing(edges, per_edge):
    """`per_edge`, with zeros for padding."""
    return np.where(_align(edges.exists, per_edge.ndim), per_edge, 0)


def _align(array, rank):
    return array.reshape(array.shape + (1,) * (rank - array.ndim))


def _sum_to(array, shape):
    """Undoes the broadcast of an array of `shape` that was aligned on the leading axes."""
    axes = tuple(axis for axis in range(array.ndim) if axis >= len(shape) or shape[axis] == 1)
    return array.sum(axes, keepdims=True).reshape(shape)


def _to_edges(edges, rows):
    with_zero_row = np.concatenate([rows, np.zeros((1, *rows.shape[1:]), rows.dtype)])
    return with_zero_row.take(np.where(edges.exists, edges.receivers, -1), axis=0)


def gather(edges, x):
    return _to_edges(edges, x), lambda cotangent: {"x": _to_rows(edges, cotangent)}


def segment_reduce(edges, data, reduce="sum", empty_value=0):
    degree = _align(edges.in_degree, data.ndim)
    counted, count = np.ones(data.shape, bool), np.maximum(degree, 1) if reduce == "mean" else 1
    if reduce in ("max", "min"):
        signed = data.real if reduce == "max" else -data.real
        top = _largest(edges, signed)
        counted = signed == _to_edges(edges, top)
        count = np.maximum(_to_rows(edges, counted.astype(float)), 1)
    out = _to_rows(edges, np.where(counted, data, 0)) / count
    if reduce in ("max", "min"):
        out = np.where(degree == 0, empty_value, np.where(np.isnan(top), np.nan, out))
    return out, lambda cotangent: {"data": np.where(counted, _to_edges(edges, cotangent / count), 0)}


def gather_segment_reduce(edges, x, edge_weight=None, reduce="sum", empty_value=0):
    gathered = _to_edges(edges.T, x)
    weight = 1 if edge_weight is None else _align(_existing(edges, edge_weight), x.ndim)
    out, to_messages = segment_reduce(edges, gathered * weight, reduce, empty_value)

    def pullback(cotangent):
        messages = to_messages(cotangent)["data"]
        gradients = {"x": _to_rows(edges.T, messages * weight)}
        if edge_weight is not None:
            gradients["edge_weight"] = _sum_to(messages * gathered, edge_weight.shape)
        return gradients

    return out, pullback


def gather_segment_matmul(edges, x, kernel, edge_weight=None, reduce="sum"):
    rows, to_inputs = gather_segment_reduce(edges, x, edge_weight, reduce)

    def pullback(cotangent):
        leading = list(range(rows.ndim - 1))
        return to_inputs(cotangent @ kernel.T) | {"kernel": np.tensordot(rows, cotangent, (leading, leading))}

    return rows @ kernel, pullback


def edge_dot(edges, a, b):
    left, right = _to_edges(edges.T, a), _to_edges(edges, b)
    return (left * right).sum(-1), lambda cotangent: {
        "a": _to_rows(edges.T, cotangent[..., None] * right),
        "b": _to_rows(edges, cotangent[..., None] * left),
    }


def segment_softmax(edges, data):
    top = _largest(edges, data)
    with np.errstate(invalid="ignore"):
        shifted = _existing(edges, data) - _to_edges(edges, np.where(top == -np.inf, 0, top))
        powers = _existing(edges, np.exp(shifted))
        total = _to_edges(edges, _to_rows(edges, powers))
        out = powers / np.where(total == 0, 1, total)

    def pullback(cotangent):
        moved = out * _existing(edges, cotangent)
        return {"data": moved - out * _to_edges(edges, _to_rows(edges, moved))}

    return out, pullback


def _attention(edges, scores, messages, edge_bias, edge_scale):
    """The result, and a pullback to the scores, the messages, and a dict for the given per-edge inputs."""
    shares, to_scores = segment_softmax(edges, scores if edge_bias is None else scores + edge_bias)
    scale = 1 if edge_scale is None else _existing(edges, edge_scale)

    def pullback(cotangent):
        at_edge = _to_edges(edges, cotangent)
        agreement = (at_edge * messages).sum(-1)
        of_scores = to_scores(agreement * scale)["data"]
        optional = _if_given(edge_bias, edge_bias=of_scores)
        optional |= _if_given(edge_scale, edge_scale=agreement * shares)
        return of_scores, at_edge * (shares * scale)[..., None], optional

    return _to_rows(edges, (shares * scale)[..., None] * messages), pullback


def _if_given(array, **gradient):
    return {} if array is None else gradient


def _leaky_relu(edges, at_source, at_destination, edge_features, negative_slope):
    """Its value and its slope at each edge."""
    mixed = _to_edges(edges.T, at_source) + _to_edges(edges, at_destination)
    if edge_features is not None:
        mixed = mixed + _existing(edges, edge_features)
    slope = np.where(mixed.real > 0, 1, negative_slope)
    return mixed * slope, slope


def gat_attention(
    edges,
    score_src,
    score_dst,
    values,
    edge_features=None,
    edge_bias=None,
    edge_scale=None,
    negative_slope=0.2,
):
    scores, slope = _leaky_relu(edges, score_src, score_dst, edge_features, negative_slope)
    out, to_edges = _attention(edges, scores, _to_edges(edges.T, values), edge_bias, edge_scale)

    def pullback(cotangent):
        of_scores, of_messages, optional = to_edges(cotangent)
        return {
            "score_src": _to_rows(edges.T, of_scores * slope),
            "score_dst": _to_rows(edges, of_scores * slope),
            "values": _to_rows(edges.T, of_messages),
            **_if_given(edge_features, edge_features=of_scores * slope),
            **optional,
        }

    return out, pullback


def gatv2_attention(
    edges, x_src, x_dst, att, edge_features=None, edge_bias=None, edge_scale=None, negative_slope=0.2
):
    hidden, slope = _leaky_relu(edges, x_src, x_dst, edge_features, negative_slope)
    out, to_edges = _attention(
        edges, (hidden * att).sum(-1), _to_edges(edges.T, x_src), edge_bias, edge_scale
    )

    def pullback(cotangent):
        of_scores, of_messages, optional = to_edges(cotangent)
        of_mixed = of_scores[..., None] * att * slope
        return {
            "x_src": _to_rows(edges.T, of_mixed + of_messages),
            "x_dst": _to_rows(edges, of_mixed),
            "att": (of_scores[..., None] * hidden).sum(0),
            **_if_given(edge_features, edge_features=of_mixed),
            **optional,
        }

    return out, pullback


def dot_product_attention(
    edges, query, key, value, edge_features=None, edge_bias=None, edge_scale=None, scale=None
):
    scale = 1 / np.sqrt(max(query.shape[-1], 1)) if scale is None else scale
    shift = 0 if edge_features is None else _existing(edges, edge_features)
    queries, keys = _to_edges(edges, query), _to_edges(edges.T, key) + shift
    scores = scale * (queries * keys).sum(-1)
    out, to_edges = _attention(edges, scores, _to_edges(edges.T, value) + shift, edge_bias, edge_scale)

    def pullback(cotangent):
        of_scores, of_messages, optional = to_edges(cotangent)
        of_keys = scale * of_scores[..., None] * queries
        return {
            "query": _to_rows(edges, scale * of_scores[..., None] * keys),
            "key": _to_rows(edges.T, of_keys),
            "value": _to_rows(edges.T, of_messages),
            **_if_given(edge_features, edge_features=of_keys + of_messages),
            **optional,
        }

    return out, pullback
