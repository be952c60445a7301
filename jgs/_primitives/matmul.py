"""Aggregation fused with a matrix product.

Only the plain forward pass is fused. The gradient in the matrix needs the aggregate in memory anyway, so
under a transform this is the two separate steps.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from jgs._backends.base import Backend
from jgs._primitives.base import Composite, Shapes
from jgs._primitives.sparse import Differentiable
from jgs._structure import Edges
from jgs._structure.reductions import Reduce

# The settings of `jax_default_matmul_precision` that let a product round its operands.
_REDUCED_PRECISIONS = None, "default", "high", "bfloat16", "tensorfloat32"


def aggregate_matmul(
    edges: Edges, x: Array, weight: Array | None, matrix: Array, *, reduce: Reduce, always: bool, backend: str
) -> Array:
    """See `Backend.aggregate_matmul`. Unless `always`, it is fused only where that pays."""
    reduced = jax.config.jax_default_matmul_precision in _REDUCED_PRECISIONS
    precision = lax.Precision.DEFAULT if reduced else lax.Precision.HIGHEST
    operands = _Operands(edges, x, weight, matrix)
    run = _matmul.compose if edges.split_over else _matmul.bind
    return run(operands, reduce=reduce, always=always, precision=precision, backend=backend)[0]


class _Operands(NamedTuple):
    edges: Edges
    x: Any
    weight: Any
    matrix: Any


class _Matmul(Composite[_Operands]):
    def shapes(self, operands: _Operands, **params: Any) -> Shapes:
        return [((operands.edges.num_destinations, operands.matrix.shape[1]), operands.x.dtype)]

    def compose(self, operands: _Operands, **params: Any) -> list[Array]:
        backend = Differentiable(params["backend"])
        return [backend.aggregate_matmul(*operands, reduce=params["reduce"], precision=params["precision"])]

    def run(self, backend: Backend, operands: _Operands, /, **params: Any) -> Sequence[Array]:
        edges, x, _, matrix = operands
        options = {name: params[name] for name in ("reduce", "precision")}
        if params["always"] or backend.fusion_pays(edges, x, matrix, params["precision"]):
            return [backend.aggregate_matmul(*operands, **options)]
        return [Backend.aggregate_matmul(backend, *operands, **options)]


_matmul = _Matmul("jgs_aggregate_matmul")
