"""Aggregation fused with a matrix product.

Only the plain forward pass is fused. The gradient in the kernel needs the aggregate in memory anyway, so
under a transform this is the two separate steps.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgs._backends.protocol import Backend, FusesMatmul
from jgs._primitives.base import Composite, Shapes
from jgs._primitives.sparse import aggregate
from jgs._structure import Edges, Reduce


def aggregate_matmul(
    edges: Edges, x: Array, weight: Array | None, kernel: Array, *, reduce: Reduce, always: bool, backend: str
) -> Array:
    """See `FusesMatmul`. Unless `always`, it is fused only where the back end finds that faster."""
    reduced = jax.config.jax_default_matmul_precision in (
        None,
        "default",
        "high",
        "bfloat16",
        "tensorfloat32",
    )
    precision = lax.Precision.DEFAULT if reduced else lax.Precision.HIGHEST
    operands = _Operands(edges, x, weight, kernel)
    run = _matmul.compose if edges.split_over else _matmul.bind
    return run(operands, reduce=reduce, always=always, precision=precision, backend=backend)[0]


class _Operands(NamedTuple):
    edges: Edges
    x: Any
    weight: Any
    kernel: Any


class _Matmul(Composite[_Operands]):
    def shapes(self, operands: _Operands, **params: Any) -> Shapes:
        return [((operands.edges.num_destinations, operands.kernel.shape[1]), operands.x.dtype)]

    def compose(self, operands: _Operands, **params: Any) -> list[Array]:
        edges, x, weight, kernel = operands
        rows = aggregate(edges, x, weight, reduce=params["reduce"], dtype=x.dtype, backend=params["backend"])
        return [jnp.matmul(rows[:, 0], kernel, precision=params["precision"])]

    def run(self, kernels: Backend, operands: _Operands, **params: Any) -> Sequence[Array]:
        edges, x, _, kernel = operands
        precision = params["precision"]
        if isinstance(kernels, FusesMatmul) and (
            params["always"] or kernels.fusion_pays(edges, x, kernel, precision)
        ):
            return [kernels.aggregate_matmul(*operands, reduce=params["reduce"], precision=precision)]
        return self.compose(operands, **params)


_matmul = _Matmul("jgs_aggregate_matmul")
