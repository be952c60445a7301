"""The C++ softmax, and attention: one pass forward, and one for each end of the edges backward."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jgs._backends.cpu.calls import call, cast, pad_last, row_operands
from jgs._backends.cpu.tables import touched_sources
from jgs._structure import Edges
from jgs._structure.dtypes import accumulator
from jgs._structure.operands import AttentionInputs, LogSumExp, Score

# These two mirror csrc/problems.h.
SCORES = ("gat", "gatv2", "dot")
WIDTH_MULTIPLE = 8


def softmax(edges: Edges, values: Array, tangent: Array | None) -> Array:
    """With `tangent`, this is the derivative of the softmax that gave `values`."""
    operands = [*row_operands(edges.ordering, reads_edges=True), edges.destinations, values, tangent]
    result = ShapeDtypeStruct(values.shape, values.dtype)
    return call("softmax", [result], operands, num_sources=edges.num_sources)[0]


def attend(edges: Edges, inputs: AttentionInputs, score: Score) -> tuple[Array, LogSumExp]:
    width = inputs.messages.shape[-1]
    edges, inputs = _by_destination(edges, inputs, score)
    like = ShapeDtypeStruct((edges.num_destinations, *inputs.messages.shape[1:]), inputs.key.dtype)
    per_head = like.update(shape=(*like.shape[:2], 1))
    out, largest, total = _attention_pass("attend", edges, inputs, score, [like, per_head, per_head])
    empty = total == 0
    return out[..., :width], LogSumExp(
        jnp.where(empty, jnp.inf, largest), jnp.where(empty, 0, jnp.log(total))
    )


def attend_backward(
    edges: Edges, inputs: AttentionInputs, out: Array, lse: LogSumExp, cotangent: Array, score: Score
) -> AttentionInputs:
    padded = _widen(inputs, score)
    wide = padded.key.dtype
    out, cotangent = (pad_last(array.astype(wide), WIDTH_MULTIPLE) for array in (out, cotangent))
    like = jax.tree.map(lambda array: ShapeDtypeStruct(array.shape, wide), padded)
    # The kernel never visits padding, nor any edge after a false `sorted=True`.
    ordering = edges.ordering
    assert ordering is not None
    unvisited = jnp.where(jnp.any(ordering.stop < ordering.start), jnp.nan, 0).astype(wide)
    per_edge = [like.features, like.bias, like.scale]
    query, att, expected, features, bias, scale = _attention_pass(
        "attend_to_destinations",
        *_by_destination(edges, inputs, score),
        score,
        [
            like.query,
            None if like.att is None else like.query,
            ShapeDtypeStruct(lse.top.shape, wide),
            *per_edge,
        ],
        [*lse, cotangent, out],
        {
            3 + place: jnp.full(each.shape, unvisited)
            for place, each in enumerate(per_edge)
            if each is not None
        },
    )
    key, value, _ = _attention_pass(
        "attend_to_sources", edges.T, padded, score, [like.key, like.value, None], [*lse, cotangent, expected]
    )
    gradients = AttentionInputs(key, value, query, att, features, bias, scale)
    return jax.tree.map(lambda gradient, given: gradient[..., : given.shape[-1]], gradients, inputs)


def _by_destination(edges: Edges, inputs: AttentionInputs, score: Score) -> tuple[Edges, AttentionInputs]:
    """The operands of a pass that has no result for the sources, and so must not convert all of them."""
    messages = inputs.messages
    if messages.dtype != accumulator(messages.dtype) or messages.shape[-1] % WIDTH_MULTIPLE:
        edges, (key, value) = touched_sources(edges, (inputs.key, inputs.value))
        assert key is not None
        inputs = inputs._replace(key=key, value=value)
    return edges, _widen(inputs, score)


def _widen(inputs: AttentionInputs, score: Score) -> AttentionInputs:
    """Converts to the accumulator's type and pads every width to whole vectors; zeros change no score."""
    deep = ("value",) if score.kind == "gat" else ("key", "value", "query", "att", "features")
    arrays = cast(accumulator(inputs.key.dtype), *inputs)
    return AttentionInputs._make(
        pad_last(array, WIDTH_MULTIPLE) if array is not None and name in deep else array
        for name, array in zip(inputs._fields, arrays, strict=True)
    )


def _attention_pass(
    name: str,
    edges: Edges,
    inputs: AttentionInputs,
    score: Score,
    results: Sequence[ShapeDtypeStruct | None],
    saved: Sequence[Array] = (),
    initial: Mapping[int, Array] | None = None,
) -> list[Any]:
    reads_edges = any(array is not None for array in (inputs.features, inputs.bias, inputs.scale))
    _, heads, width = inputs.messages.shape
    return call(
        name,
        results,
        [*row_operands(edges.ordering, reads_edges), *inputs, *saved],
        initial,
        num_sources=edges.num_sources,
        num_edges=edges.num_edges,
        heads=heads,
        width=width,
        score=SCORES.index(score.kind),
        constant=np.float64(score.constant),
    )
