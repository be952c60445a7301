"""The softmax over each destination's edges."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jgs._backends.base import Backend
from jgs._primitives import folding
from jgs._primitives.base import Composite, Cotangents, Shapes
from jgs._primitives.sparse import Differentiable
from jgs._structure import Edges


class _Operands(NamedTuple):
    edges: Edges
    values: Any  # scores; with a tangent, their softmax
    tangent: Any = None


class _Softmax(Composite[_Operands]):
    def shapes(self, operands: _Operands, **params: Any) -> Shapes:
        return [(operands.values.shape, operands.values.dtype)]

    def compose(self, operands: _Operands, **params: Any) -> list[Array]:
        return list(self.run(Differentiable(params["backend"]), operands))

    def run(self, backend: Backend, operands: _Operands, /, **params: Any) -> Sequence[Array]:
        return [backend.softmax(operands.edges, operands.values)]

    def batch(self, operands: _Operands, size: int, batched: _Operands, **params: Any) -> Sequence[Array]:
        edges, axis = folding.fold_edges(operands.edges, batched.edges, size, shared=(True, False))
        [out] = self.bind(_Operands(edges, *folding.fold(operands[1:], batched[1:], size, axis)), **params)
        return [folding.unfold(out, size, axis, operands.values.shape[axis - 2])]

    def apply(self, operands: _Operands, backend: str) -> Array:
        """No kernel sees a whole row if its edges are split between devices."""
        return (self.compose if operands.edges.split_over else self.bind)(operands, backend=backend)[0]


class _Derivative(_Softmax):
    """Linear in the tangent, and its own transpose, since a softmax's Jacobian is symmetric."""

    def run(self, backend: Backend, operands: _Operands, /, **params: Any) -> Sequence[Array]:
        return [backend.softmax_derivative(*operands)]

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
