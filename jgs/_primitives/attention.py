"""Fused attention as three primitives: its value, its tangent, and the tangent's transpose.

The value and the transpose are the fused kernels. The tangent, and any derivative of the other two, is
composed from the sparse primitives. The saved result and log-sum-exp are only a short cut for the fused
backward kernel: nothing is differentiated in them.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgs._backends.base import Backend
from jgs._primitives import folding, tables
from jgs._primitives.base import Composite, Cotangents, Shapes, TreePrimitive, is_linear, map_members
from jgs._primitives.softmax import softmax
from jgs._primitives.sparse import Differentiable
from jgs._structure import Edges, is_tall
from jgs._structure.dtypes import accumulator
from jgs._structure.operands import AttentionInputs, LogSumExp, Score


def attend(edges: Edges, inputs: AttentionInputs, *, score: Score, backend: str) -> Array:
    """`[destinations, H, D]` in the accumulator's type. See `AttentionInputs`."""
    if backend == "xla" or edges.ordering is None or edges.split_over or score.width_over:
        return _composed(edges, inputs, score=score, backend=backend)
    return _attend.bind(_Operands(edges, inputs), score=score, backend=backend)[0]


class _WithSoftmax(Differentiable):
    """The softmax is a primitive too, with a kernel and a derivative of its own."""

    def softmax(self, edges: Edges, scores: Array) -> Array:
        return softmax(edges, scores, self.name)


def _composed(edges: Edges, inputs: AttentionInputs, *, score: Score, backend: str) -> Array:
    """Attention from the other primitives. `att` may also have a row for each destination."""
    wide = accumulator(inputs.key.dtype)
    edges, (key, value) = tables.before_conversion(Differentiable(backend), edges, inputs[:2], wide)
    # An input can be read twice, and the two parts of its gradient must be added before they are rounded.
    inputs = jax.tree.map(lambda array: array.astype(wide), inputs._replace(key=key, value=value))
    return _WithSoftmax(backend).attend(edges, inputs, score)[0]


class _Operands(NamedTuple):
    edges: Edges
    inputs: AttentionInputs
    saved: Any = None  # the result and the log-sum-exp
    linear: Any = None  # the inputs' tangents, or the result's cotangent


def _result_shape(operands: _Operands) -> tuple[int, ...]:
    return (operands.edges.num_destinations, *operands.inputs.messages.shape[-2:])


def _as_problem(operands: _Operands) -> folding.Problem:
    """Sorts the operands of a fused kernel by where they live. That leaves out `att`."""
    edges, inputs, saved, cotangent = operands
    return folding.Problem(edges, inputs[:2], (inputs.query, saved, cotangent), inputs[4:])


class _Fused(TreePrimitive[_Operands]):
    """What the two fused kernels share: the batching rule."""

    writes_sources: bool  # whether the first results are the gradients of the key and the value

    def batch(self, operands: _Operands, size: int, batched: _Operands, **params: Any) -> Sequence[Array]:
        is_union = folding.any_batched(batched.edges) and folding.all_batched(batched.inputs[:2])
        copies_sources = batched.inputs.att or (self.writes_sources and not is_union)
        if copies_sources and is_tall(operands.edges.num_sources, operands.edges.num_edges):
            return map_members(functools.partial(self._on_touched_rows, **params), operands, batched)
        (edges, on_sources, (query, saved, linear), on_edges), axis = folding.merge(
            Differentiable(params["backend"]),
            _as_problem(operands),
            _as_problem(batched),
            size,
            results=(self.writes_sources, True),
        )
        if axis == 0 and batched.inputs.att:
            # One launch has one `att`, so graphs that each bring their own take turns.
            return map_members(functools.partial(self.bind, **params), operands, batched, lax.map)
        att = (
            folding.fold(operands.inputs.att, batched.inputs.att, size, axis) if axis else operands.inputs.att
        )
        key, value = on_sources
        inputs = AttentionInputs(key, value, query, att, *on_edges)
        one = jax.tree.map(
            lambda leaf, has: jax.ShapeDtypeStruct(leaf.shape[has:], leaf.dtype), operands, batched
        )
        results = self.bind(_Operands(edges, inputs, saved, linear), **params)
        return [
            folding.unfold(result, size, axis, shape[axis])
            for result, (shape, _) in zip(results, self.shapes(one), strict=True)
        ]

    def _on_touched_rows(self, operands: _Operands, **params: Any) -> list[Array]:
        """The same results from a key and a value for each edge. Gradients that nothing reads are free."""
        backend, inputs = Differentiable(params["backend"]), operands.inputs
        edges, (key, value) = tables.touched_rows(backend, operands.edges, inputs[:2])
        results = self.bind(
            operands._replace(edges=edges, inputs=inputs._replace(key=key, value=value)), **params
        )
        count = len(jax.tree.leaves(inputs[:2])) if self.writes_sources else 0
        return [backend.reduce_edges(operands.edges.T, rows) for rows in results[:count]] + list(
            results[count:]
        )


class _Attend(_Fused):
    writes_sources = False

    def shapes(self, operands: _Operands, **params: Any) -> Shapes:
        shape, wide = _result_shape(operands), accumulator(operands.inputs.key.dtype)
        return [(shape, wide)] + [((*shape[:2], 1), wide)] * 2

    def run(self, backend: Backend, operands: _Operands, /, **params: Any) -> Sequence[Array]:
        return jax.tree.leaves(backend.attend(operands.edges, operands.inputs, params["score"]))

    def jvp(
        self, operands: _Operands, tangents: _Operands, **params: Any
    ) -> tuple[Sequence[Array], Sequence[Any]]:
        results = self.bind(operands, **params)
        moved = operands._replace(saved=lax.stop_gradient(results), linear=tangents.inputs)
        return results, [*_tangent.bind(moved, **params), None, None]


class _Tangent(Composite[_Operands]):
    def shapes(self, operands: _Operands, **params: Any) -> Shapes:
        return [(_result_shape(operands), accumulator(operands.inputs.key.dtype))]

    def compose(self, operands: _Operands, **params: Any) -> list[Array]:
        edges, inputs, _, tangents = operands
        moving = {name: tangent for name, tangent in tangents._asdict().items() if tangent is not None}

        def attend(values: dict[str, Array]) -> Array:
            return _composed(edges, inputs._replace(**values), **params)

        return [jax.jvp(attend, ({name: getattr(inputs, name) for name in moving},), (moving,))[1]]

    def transpose(self, cotangents: Sequence[Array], operands: _Operands, **params: Any) -> Cotangents:
        flat = _backward.bind(operands._replace(linear=cotangents[0]), **params)
        gradients = jax.tree.unflatten(jax.tree.structure(operands.inputs), flat)
        if gradients.att is not None:
            gradients = gradients._replace(att=gradients.att.sum(0, keepdims=True))
        pairs = zip(operands.linear, gradients, strict=True)
        return [
            (tangent, gradient.astype(tangent.aval.dtype))
            for tangent, gradient in pairs
            if is_linear(tangent)
        ]


class _Backward(_Fused, Composite[_Operands]):
    writes_sources = True

    def shapes(self, operands: _Operands, **params: Any) -> Shapes:
        inputs = operands.inputs
        like = inputs if inputs.att is None else inputs._replace(att=inputs.query)
        return [(array.shape, accumulator(array.dtype)) for array in like if array is not None]

    def compose(self, operands: _Operands, **params: Any) -> list[Array]:
        edges, inputs, _, cotangent = operands
        inputs = jax.tree.map(lambda array: array.astype(cotangent.dtype), inputs)
        if inputs.att is not None:
            inputs = inputs._replace(att=jnp.zeros_like(inputs.query) + inputs.att)
        return jax.tree.leaves(jax.vjp(functools.partial(_composed, edges, **params), inputs)[1](cotangent))

    def run(self, backend: Backend, operands: _Operands, /, **params: Any) -> Sequence[Array]:
        edges, inputs, (out, *lse), cotangent = operands
        return jax.tree.leaves(
            backend.attend_backward(edges, inputs, out, LogSumExp(*lse), cotangent, params["score"])
        )


_attend = _Attend("jgs_attend")
_tangent = _Tangent("jgs_attend_tangent")
_backward = _Backward("jgs_attend_backward")
