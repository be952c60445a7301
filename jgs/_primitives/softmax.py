"""The softmax over each destination's edges."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jgs._backends.protocol import Backend, FusesSoftmax
from jgs._primitives import folding
from jgs._primitives.base import Composite, Shapes
from jgs._primitives.sparse import reduce_edges, spread_to_edges
from jgs._structure import Edges


class _Operands(NamedTuple):
    edges: Edges
    scores: Any


def _powers(edges: Edges, scores: Array, top: Array, backend: str) -> Array:
    shift = spread_to_edges(edges, jnp.where(top == -jnp.inf, 0, top), backend=backend)
    return jnp.where(edges.exists[:, None], jnp.exp(scores - shift), 0)


def _divide(edges: Edges, powers: Array, total: Array, backend: str) -> Array:
    return powers * spread_to_edges(edges, 1 / jnp.where(total == 0, 1, total), backend=backend)


class _Softmax(Composite[_Operands]):
    def shapes(self, operands: _Operands, **params: Any) -> Shapes:
        return [(operands.scores.shape, operands.scores.dtype)]

    def compose(self, operands: _Operands, **params: Any) -> list[Array]:
        edges, scores = operands
        powers = _powers(edges, scores, reduce_edges(edges, scores, reduce="max", **params), **params)
        return [_divide(edges, powers, reduce_edges(edges, powers, **params), **params)]

    def run(self, kernels: Backend, operands: _Operands, **params: Any) -> Sequence[Array]:
        edges, scores = operands
        if not isinstance(kernels, FusesSoftmax) or edges.by_destination is None:
            return self.compose(operands, **params)
        top, total = kernels.softmax_totals(edges, scores)
        return [_divide(edges, _powers(edges, scores, top, **params), total, **params)]

    def batch(self, operands: _Operands, size: int, batched: _Operands, **params: Any) -> Sequence[Array]:
        edges, axis = folding.fold_edges(operands.edges, batched.edges, size)
        [out] = self.bind(
            _Operands(edges, folding.fold(operands.scores, batched.scores, size, axis)), **params
        )
        return [folding.unfold(out, size, axis, operands.scores.shape[axis - 2])]


_softmax = _Softmax("jgs_softmax")


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def softmax(edges: Edges, scores: Array, backend: str) -> Array:
    """Of `[E, H]` scores in an accumulator's type. Padding, and rows of only -inf, give 0."""
    run = _softmax.compose if edges.split_over else _softmax.bind
    return run(_Operands(edges, scores), backend=backend)[0]


@softmax.defjvp
def _softmax_jvp(
    backend: str, primals: tuple[Edges, Array], tangents: tuple[Edges, Array]
) -> tuple[Array, Array]:
    edges, scores = primals
    out = softmax(edges, scores, backend)
    moved = out * tangents[1]
    expected = spread_to_edges(edges, reduce_edges(edges, moved, backend=backend), backend=backend)
    return out, jnp.where(edges.exists[:, None], moved - out * expected, 0)
