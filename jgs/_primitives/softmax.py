"""The softmax over each destination's edges."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jgs._backends.protocol import Backend, FusesSoftmax, FusesSoftmaxTotals
from jgs._primitives import folding
from jgs._primitives.base import Composite, Cotangents, Shapes
from jgs._primitives.sparse import reduce_edges, spread_to_edges
from jgs._structure import Edges


class _Operands(NamedTuple):
    edges: Edges
    values: Any  # scores; with a tangent, their softmax
    tangent: Any = None


def _powers(edges: Edges, scores: Array, top: Array, backend: str) -> Array:
    shift = spread_to_edges(edges, jnp.where(top == -jnp.inf, 0, top), backend=backend)
    return jnp.where(edges.exists[:, None], jnp.exp(scores - shift), 0)


def _divide(edges: Edges, powers: Array, total: Array, backend: str) -> Array:
    return powers * spread_to_edges(edges, 1 / jnp.where(total == 0, 1, total), backend=backend)


class _Softmax(Composite[_Operands]):
    def shapes(self, operands: _Operands, **params: Any) -> Shapes:
        return [(operands.values.shape, operands.values.dtype)]

    def compose(self, operands: _Operands, **params: Any) -> list[Array]:
        edges, scores, _ = operands
        powers = _powers(edges, scores, reduce_edges(edges, scores, reduce="max", **params), **params)
        return [_divide(edges, powers, reduce_edges(edges, powers, **params), **params)]

    def run(self, kernels: Backend, operands: _Operands, **params: Any) -> Sequence[Array]:
        edges, scores, tangent = operands
        if edges.by_destination is not None and isinstance(kernels, FusesSoftmax):
            return [kernels.softmax(*operands)]
        if edges.by_destination is not None and isinstance(kernels, FusesSoftmaxTotals) and tangent is None:
            top, total = kernels.softmax_totals(edges, scores)
            return [_divide(edges, _powers(edges, scores, top, **params), total, **params)]
        return self.compose(operands, **params)

    def batch(self, operands: _Operands, size: int, batched: _Operands, **params: Any) -> Sequence[Array]:
        edges, axis = folding.fold_edges(operands.edges, batched.edges, size)
        [out] = self.bind(_Operands(edges, *folding.fold(operands[1:], batched[1:], size, axis)), **params)
        return [folding.unfold(out, size, axis, operands.values.shape[axis - 2])]

    def apply(self, operands: _Operands, backend: str) -> Array:
        """No kernel sees a whole row if its edges are split between devices."""
        return (self.compose if operands.edges.split_over else self.bind)(operands, backend=backend)[0]


class _Derivative(_Softmax):
    """Linear in the tangent, and its own transpose, since a softmax's Jacobian is symmetric."""

    def compose(self, operands: _Operands, **params: Any) -> list[Array]:
        edges, out, tangent = operands
        tangent = jnp.where(edges.exists[:, None], tangent, 0)
        expected = spread_to_edges(edges, reduce_edges(edges, out * tangent, **params), **params)
        return [out * (tangent - expected)]

    def transpose(self, cotangents: Sequence[Array], operands: _Operands, **params: Any) -> Cotangents:
        return [(operands.tangent, self.bind(operands._replace(tangent=cotangents[0]), **params)[0])]


_softmax = _Softmax("jgs_softmax")
_derivative = _Derivative("jgs_softmax_derivative")


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def softmax(edges: Edges, scores: Array, backend: str) -> Array:
    """Of `[E, H]` scores in an accumulator's type. Padding, and rows of only -inf, give 0."""
    return _softmax.apply(_Operands(edges, scores), backend)


@softmax.defjvp
def _softmax_jvp(
    backend: str, primals: tuple[Edges, Array], tangents: tuple[Edges, Array]
) -> tuple[Array, Array]:
    edges, scores = primals
    out = softmax(edges, scores, backend)
    return out, _derivative.apply(_Operands(edges, out, tangents[1]), backend)
