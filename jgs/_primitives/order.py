"""Sorts edges by row: with the C++ counting sort where it is there, else with XLA's sort."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs import _backends
from jgs._backends.protocol import Backend
from jgs._primitives import folding
from jgs._primitives.base import Shapes, TreePrimitive, is_degenerate
from jgs._structure import Ordering


def order(rows: Array, columns: Array | None, num_rows: int) -> Ordering:
    """Groups edges by `rows`, stably. Padding is -1 in both arrays, and goes last."""
    start, stop, row, *column, edge = _order.bind(_Ends(rows, columns), num_rows=num_rows)
    return Ordering(start, stop, row, column[0] if column else None, edge)


def row_bounds(sorted_rows: Array, num_rows: int) -> tuple[Array, Array]:
    """Where each row starts and stops."""
    rows = jnp.arange(num_rows + 1, dtype=sorted_rows.dtype)
    bounds = jnp.searchsorted(sorted_rows, rows, method="scan_unrolled").astype(jnp.int32)
    return bounds[:-1], bounds[1:]


def _xla_order(rows: Array, columns: Array | None, num_rows: int) -> Ordering:
    if rows.ndim > 1:
        return jax.vmap(lambda rows, columns: _xla_order(rows, columns, num_rows))(rows, columns)
    # A radix sort makes half the passes over 16-bit keys.
    key_type = np.uint16 if num_rows < np.iinfo(np.uint16).max else np.uint32
    keys = jnp.where(rows < 0, num_rows, rows).astype(key_type)
    keys, edge = lax.sort((keys, lax.iota(jnp.int32, len(rows))), num_keys=1, is_stable=True)
    if columns is not None and len(columns):
        columns = columns.at[edge].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return Ordering(*row_bounds(keys, num_rows), keys.astype(jnp.int32), columns, edge)


class _Ends(NamedTuple):
    rows: Any  # [..., E]
    columns: Any


class _Order(TreePrimitive[_Ends]):
    def shapes(self, operands: _Ends, **params: Any) -> Shapes:
        per_edge = (operands.rows.shape, np.dtype(np.int32))
        per_row = ((*operands.rows.shape[:-1], params["num_rows"]), np.dtype(np.int32))
        return [per_row] * 2 + [per_edge] * (2 if operands.columns is None else 3)

    def choose(self, platform: str, operands: _Ends, **params: Any) -> Backend:
        native = platform == "cpu" and not _backends.load("cpu").unavailable(platform)
        return _backends.load(
            "cpu" if native and params["num_rows"] and not is_degenerate(operands) else "xla"
        )

    def run(self, kernels: Backend, operands: _Ends, **params: Any) -> Sequence[Array]:
        return jax.tree.leaves(getattr(kernels, "order", _xla_order)(*operands, params["num_rows"]))

    def batch(self, operands: _Ends, size: int, batched: _Ends, **params: Any) -> Sequence[Array]:
        return self.bind(folding.broadcast(operands, batched, size), **params)


_order = _Order("jgs_order")
