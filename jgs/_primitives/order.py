"""Sorts edges by destination, and finds the bounds of the rows in edges that are sorted.

The result is the same on every back end, so the sort always takes the platform's preferred one. Calls with
different back ends can then share it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jgs import _backends
from jgs._backends.base import Backend
from jgs._primitives import arrays
from jgs._primitives.base import Shapes, TreePrimitive, broadcast
from jgs._structure import Ordering


def order(rows: Array, sources: Array | None, num_rows: int, reads_edge: bool = True) -> Ordering:
    """See `Backend.order`."""
    start, stop, row, *source, edge = _order.bind(
        _Ends(rows, sources), num_rows=num_rows, reads_edge=reads_edge, backend="auto"
    )
    return Ordering(start, stop, row, source[0] if source else None, edge)


def row_bounds(sorted_rows: Array, num_rows: int, *, backend: str) -> tuple[Array, Array]:
    """See `Backend.row_bounds`. `backend` is "auto", or "xla" for a program that is to hold no kernel."""
    start, stop = _bounds.bind(_Ends(sorted_rows, None), num_rows=num_rows, backend=backend)
    return start, stop


def count_rows(rows: Array, num_rows: int) -> Array:
    """How many edges each row has, without a sort. Padding is -1."""
    # `checkify.index_checks` would take the padding in one of JAX's own scatters for a mistake.
    indices, zeros = jnp.where(rows < 0, num_rows, rows), jnp.zeros(num_rows, jnp.int32)
    return arrays.add(zeros, indices, jnp.ones_like(rows), axis=0, backend="xla")


class _Ends(NamedTuple):
    rows: Any  # `[..., E]`
    sources: Any


class _Order(TreePrimitive[_Ends]):
    def shapes(self, operands: _Ends, **params: Any) -> Shapes:
        per_edge = (operands.rows.shape, np.dtype(np.int32))
        per_row = ((*operands.rows.shape[:-1], params["num_rows"]), np.dtype(np.int32))
        return [per_row] * 2 + [per_edge] * (2 if operands.sources is None else 3)

    def choose(self, platform: str, operands: _Ends, **params: Any) -> Backend:
        name = params["backend"]
        return _backends.preferred(platform) if name == "auto" else _backends.load(name)

    def run(self, backend: Backend, operands: _Ends, /, **params: Any) -> Sequence[Array]:
        return jax.tree.leaves(backend.order(*operands, params["num_rows"], params["reads_edge"]))

    def run_empty(self, operands: _Ends, **params: Any) -> Sequence[Array]:
        return self.run(_backends.load("xla"), operands, **params)

    def batch(self, operands: _Ends, size: int, batched: _Ends, **params: Any) -> Sequence[Array]:
        return self.bind(broadcast(operands, batched, size), **params)


class _Bounds(_Order):
    def shapes(self, operands: _Ends, **params: Any) -> Shapes:
        return super().shapes(operands, **params)[:2]

    def run(self, backend: Backend, operands: _Ends, /, **params: Any) -> Sequence[Array]:
        return backend.row_bounds(operands.rows, params["num_rows"])


_order = _Order("jgs_order")
_bounds = _Bounds("jgs_row_bounds")
