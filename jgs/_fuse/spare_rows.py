"""The two rows, one at each end of a table, that stand for the indices below and above its range."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs import _backends
from jgs._backends.base import Backend
from jgs._fuse.graphs import End, wrapped
from jgs._fuse.indexing import Access
from jgs._primitives.base import Cotangents, Shapes, TreePrimitive


def any_outside(ids: Array, end: End) -> Array:
    ids = wrapped(ids, end.num_rows, end.wraps)
    return ((ids < 0) | (ids == end.num_rows)).any()


def with_spare_rows(table: Array, access: Access, are_read: Array) -> Array:
    """`[N + 2, *row_shape]`, for a gather. `are_read` says whether any index is out of range."""
    rows = access.rows_of(table)
    if access.mode == "fill":
        fill: Any = np.frombuffer(access.fill, rows.dtype)[0]
        if not np.isfinite(fill):  # NaN that no edge reads would still trip `debug_nans` and `checkify`.
            fill = jnp.where(are_read, fill, 0)
        return _pad(rows, 1, 1, fill)
    first, last = (_at_border(row, access, passes=True) for row in (rows[:1], rows[-1:]))
    return lax.concatenate([first, rows, last], 0)


def without_spare_rows(sums: Array, access: Access) -> Array:
    """`[N, ...]`, from a scatter's sums."""
    if access.mode == "fill":
        return sums[1:-1]
    first, last = (_at_border(row, access, passes=False) for row in (sums[:1], sums[-1:]))
    return sums[1:-1] + _pad(first, 0, access.num_rows - 1, 0) + _pad(last, access.num_rows - 1, 0, 0)


def _pad(rows: Array, before: int, after: int, fill: Any) -> Array:
    return lax.pad(rows, jnp.asarray(fill, rows.dtype), [(before, after, 0)] + [(0, 0, 0)] * (rows.ndim - 1))


def _at_border(row: Array, access: Access, *, passes: bool) -> Array:
    return row if access.mode == "clip" else _one_way.bind(row, passes=passes)[0]


class _OneWay(TreePrimitive[Array]):
    """The identity if it `passes`, and else 0. Each is taken to be the transpose of the other.

    That is untrue, but it is what JAX does with an index that breaks `promise_in_bounds`: a gather clips it,
    a scatter drops it, and each is the other's transpose.
    """

    def shapes(self, operands: Array, **params: Any) -> Shapes:
        return [(operands.shape, operands.dtype)]

    def choose(self, platform: str, operands: Array, **params: Any) -> Backend:
        return _backends.load("xla")

    def run(self, backend: Backend, operands: Array, /, **params: Any) -> Sequence[Array]:
        return [operands if params["passes"] else jnp.zeros_like(operands)]

    def batch(self, operands: Array, size: int, batched: Array, **params: Any) -> Sequence[Array]:
        return self.bind(operands, **params)

    def jvp(self, operands: Array, tangents: Array, **params: Any) -> tuple[Sequence[Array], Sequence[Any]]:
        return self.bind(operands, **params), self.bind(tangents, **params)

    def transpose(self, cotangents: Sequence[Array], operands: Array, **params: Any) -> Cotangents:
        return [(operands, self.bind(cotangents[0], passes=not params["passes"])[0])]


_one_way = _OneWay("jgs_one_way")
