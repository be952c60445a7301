"""Both gradients of a weighted sum from one pass over the edges.

Each of them gathers the cotangent at every edge's destination. A transpose rule can share that only if one
primitive is linear in both tangents, so the product rule's two terms are bound together.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import Array

from jgs._backends.protocol import Backend, FusesWeightedGradients
from jgs._primitives import sparse
from jgs._primitives.base import Composite, Cotangents, Shapes, is_linear
from jgs._structure import Edges

# One pass holds whole heads, and a warp can load this much at once.
_WIDEST_HEAD_BYTES = 512
# It stores the weights' gradients out of order. Beyond an H100's L2 cache, that costs more than it saves.
_MOST_WEIGHT_BYTES = 32 << 20


def tangent(edges: Edges, x: Array, weight: Array, tangents: tuple[Array, Array], **params: Any) -> Array:
    """Of `sparse.aggregate(edges, x, weight, **params)`, which is a sum or a mean."""
    return _tangent.bind(_Operands(edges, x, weight, tangents), **params)[0]


class _Operands(NamedTuple):
    edges: Edges
    x: Any
    weight: Any
    linear: Any  # the two tangents, or the cotangent of a sum


class _Tangent(Composite[_Operands]):
    def shapes(self, operands: _Operands, **params: Any) -> Shapes:
        return [((operands.edges.num_destinations, *operands.x.shape[1:]), params["dtype"])]

    def compose(self, operands: _Operands, **params: Any) -> list[Any]:
        edges, x, weight, tangents = operands

        def product(x: Array, weight: Array, dtype: Any) -> Array:
            return sparse.aggregate(edges, x, weight, **params | {"dtype": dtype})

        return [sparse.product_rule(product, (x, weight), tangents, params["dtype"])]

    def transpose(self, cotangents: Sequence[Array], operands: _Operands, **params: Any) -> Cotangents:
        if not all(map(is_linear, operands.linear)):
            return super().transpose(cotangents, operands, **params)
        cotangent = sparse.cotangent_of_sum(operands.edges, cotangents[0], params["reduce"])
        gradients = _gradients.bind(operands._replace(linear=cotangent), backend=params["backend"])
        return list(zip(operands.linear, gradients, strict=True))


class _Gradients(Composite[_Operands]):
    def shapes(self, operands: _Operands, **params: Any) -> Shapes:
        return [(array.shape, array.dtype) for array in (operands.x, operands.weight)]

    def compose(self, operands: _Operands, **params: Any) -> list[Array]:
        edges, x, weight, cotangent = operands
        return [
            sparse.aggregate(edges.T, cotangent, weight, dtype=x.dtype, **params),
            sparse.edge_dot(edges, x, cotangent, dtype=weight.dtype, **params),
        ]

    def run(self, kernels: Backend, operands: _Operands, **params: Any) -> Sequence[Array]:
        narrow = operands.x.shape[2] * operands.linear.dtype.itemsize <= _WIDEST_HEAD_BYTES
        cached = operands.weight.size * operands.weight.dtype.itemsize <= _MOST_WEIGHT_BYTES
        if narrow and cached and isinstance(kernels, FusesWeightedGradients):
            return kernels.weighted_gradients(*operands)
        return self.compose(operands, **params)


_tangent = _Tangent("jgs_weighted_tangent")
_gradients = _Gradients("jgs_weighted_gradients")
