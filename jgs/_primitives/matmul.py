"""Aggregation fused with a matrix product.

Only the plain forward pass is fused. The gradient in the kernel needs the aggregate in memory anyway, so
under a transform this is the two separate steps.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgs._backends.protocol import Backend, FusesMatmul
from jgs._primitives.base import Cotangents, Shapes, TreePrimitive, is_linear, jvp_through, vmap_through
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
    run = _two_steps if edges.split_over else _matmul.bind
    return run(operands, reduce=reduce, always=always, precision=precision, backend=backend)[0]


class _Operands(NamedTuple):
    edges: Edges
    x: Any
    weight: Any
    kernel: Any


def _two_steps(
    operands: _Operands, *, reduce: Reduce, always: bool, precision: Any, backend: str
) -> list[Array]:
    edges, x, weight, kernel = operands
    rows = aggregate(edges, x, weight, reduce=reduce, dtype=x.dtype, backend=backend)
    return [jnp.matmul(rows[:, 0], kernel, precision=precision)]


class _Matmul(TreePrimitive[_Operands]):
    def shapes(self, operands: _Operands, **params: Any) -> Shapes:
        return [((operands.edges.num_destinations, operands.kernel.shape[1]), operands.x.dtype)]

    def run(self, kernels: Backend, operands: _Operands, **params: Any) -> Sequence[Array]:
        edges, x, _, kernel = operands
        if isinstance(kernels, FusesMatmul) and (
            params["always"] or kernels.fusion_pays(edges, x, kernel, params["precision"])
        ):
            return [
                kernels.aggregate_matmul(*operands, reduce=params["reduce"], precision=params["precision"])
            ]
        return _two_steps(operands, **params)

    def jvp(
        self, operands: _Operands, tangents: _Operands, **params: Any
    ) -> tuple[Sequence[Array], Sequence[Any]]:
        return jvp_through(functools.partial(_two_steps, **params), operands, tangents)

    def transpose(self, cotangents: Sequence[Array], operands: _Operands, **params: Any) -> Cotangents:
        linear = {name: operand for name, operand in operands._asdict().items() if is_linear(operand)}
        like = {name: jnp.zeros(operand.aval.shape, operand.aval.dtype) for name, operand in linear.items()}
        transposed = jax.linear_transpose(
            lambda values: _two_steps(operands._replace(**values), **params), like
        )
        return [(linear[name], value) for name, value in transposed(list(cotangents))[0].items()]

    def batch(self, operands: _Operands, size: int, batched: _Operands, **params: Any) -> Sequence[Array]:
        return vmap_through(functools.partial(_two_steps, **params), operands, batched)


_matmul = _Matmul("jgs_aggregate_matmul")
