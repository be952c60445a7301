"""Sorts edges by row: with the C++ counting sort where it is there, else with XLA's sort."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs import _backends
from jgs._backends.protocol import Backend, FindsRowBounds, Sorts
from jgs._primitives import folding
from jgs._primitives.base import Shapes, TreePrimitive, is_degenerate
from jgs._structure import MAX_COUNT, Ordering


def order(rows: Array, columns: Array | None, num_rows: int) -> Ordering:
    """Groups edges by `rows`, stably. Padding is -1 in both arrays, and goes last."""
    start, stop, row, *column, edge = _order.bind(_Ends(rows, columns), num_rows=num_rows)
    return Ordering(start, stop, row, column[0] if column else None, edge)


def row_bounds(sorted_rows: Array, num_rows: int, *, plain: bool = False) -> tuple[Array, Array]:
    """Where each row starts and stops, among rows with padding on either side. `plain` means by XLA."""
    start, stop = _bounds.bind(_Ends(sorted_rows, None), num_rows=num_rows, plain=plain)
    return start, stop


def _xla_order(rows: Array, columns: Array | None, num_rows: int) -> Ordering:
    if rows.ndim > 1:
        return jax.vmap(lambda rows, columns: _xla_order(rows, columns, num_rows))(rows, columns)
    # A radix sort makes a pass for each byte of the keys.
    key_type = next(kind for kind in (np.uint8, np.uint16, np.int32) if num_rows <= np.iinfo(kind).max)
    keys = jnp.where(rows < 0, num_rows, rows).astype(key_type)
    keys, edge = lax.sort((keys, lax.iota(jnp.int32, len(rows))), num_keys=1, is_stable=True)
    if columns is not None and len(columns):
        columns = columns.at[edge].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return Ordering(*row_bounds(keys, num_rows), keys.astype(jnp.int32), columns, edge)


def _xla_bounds(sorted_rows: Array, num_rows: int) -> Array:
    if sorted_rows.ndim > 1:
        return jax.vmap(lambda rows: _xla_bounds(rows, num_rows))(sorted_rows)
    rows = jnp.arange(num_rows + 1, dtype=sorted_rows.dtype)
    return jnp.searchsorted(sorted_rows, rows, method="scan_unrolled").astype(jnp.int32)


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
        sort = kernels.order if isinstance(kernels, Sorts) else _xla_order
        return jax.tree.leaves(sort(operands.rows, operands.columns, params["num_rows"]))

    def batch(self, operands: _Ends, size: int, batched: _Ends, **params: Any) -> Sequence[Array]:
        return self.bind(folding.broadcast(operands, batched, size), **params)


class _Bounds(_Order):
    def shapes(self, operands: _Ends, **params: Any) -> Shapes:
        return super().shapes(operands, **params)[:2]

    def choose(self, platform: str, operands: _Ends, **params: Any) -> Backend:
        lists = math.prod(operands.rows.shape[:-1])
        if params["plain"] or max(lists * (params["num_rows"] + 2), operands.rows.size) > MAX_COUNT:
            return _backends.load("xla")
        # XLA makes a launch of nearly every step of a binary search.
        if platform == "cuda" and params["num_rows"] and operands.rows.size:
            candidates = map(_backends.load, ("pallas", "triton", "xla"))
            return next(kernels for kernels in candidates if not kernels.unavailable(platform))
        return super().choose(platform, operands, **params)

    def run(self, kernels: Backend, operands: _Ends, **params: Any) -> Sequence[Array]:
        rows, num_rows = operands.rows, params["num_rows"]
        if not isinstance(kernels, FindsRowBounds):
            bounds = _xla_bounds(rows, num_rows)
            return [bounds[..., :-1], bounds[..., 1:]]
        if rows.ndim == 1:
            return kernels.row_bounds(rows, num_rows)
        # A batch still ascends as one list, if each has its own numbers for its rows and its two paddings.
        *batch, num_edges = rows.shape
        lists, span = math.prod(batch), num_rows + 2
        number = lax.iota(jnp.int32, lists).reshape(*batch, 1)
        found = kernels.row_bounds((rows.astype(jnp.int32) + 1 + number * span).ravel(), lists * span)
        return [bound.reshape(*batch, span)[..., 1:-1] - number * num_edges for bound in found]


_order = _Order("jgs_order")
_bounds = _Bounds("jgs_row_bounds")
