"""What is computed in place of each pattern, with the original's values for indices out of range.

The kernels take such an index as padding. So a gather that clamps gets clamped indices, and what a gather
that fills would have contributed is added afterwards. Equal indices always go through equal arithmetic here,
which lets XLA merge the sorts of several layers.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs._backends.xla import SEGMENT_OPS
from jgs._dtypes import is_float
from jgs._fuse.patterns import REDUCTIONS, Messages, Rows, is_filled_with
from jgs._ops.message_passing import edge_dot, gather_segment_reduce
from jgs._ops.segments import gather, segment_reduce
from jgs._program import Step, Value
from jgs._reductions import Reduce, identity

Read = Callable[[Value], Array]


@dataclasses.dataclass(frozen=True)
class Reduction:
    """A scatter, with the gather and the products before it if `messages` is given."""

    scatter: Rows
    messages: Messages | None

    @property
    def kernel(self) -> str:
        return "gather_segment_reduce" if self.messages else "segment_reduce"

    @property
    def reduce(self) -> Reduce:
        return REDUCTIONS[self.scatter.step.name]

    @property
    def starts_empty(self) -> bool:
        table = self.scatter.table
        return is_filled_with(table, identity(self.reduce, table.aval.dtype))

    @property
    def absorbed(self) -> tuple[Step, ...]:
        return self.messages.steps if self.messages else ()

    @property
    def inputs(self) -> list[Value]:
        table, indices, updates = self.scatter.step.inputs
        return [indices, *(self.messages.inputs if self.messages else [updates])] + [table] * (
            not self.starts_empty
        )

    def compute(self, read: Read, backend: str) -> Array:
        scatter, dtype = self.scatter, self.scatter.table.aval.dtype
        destinations = _ids(scatter, read)
        updates = scatter.step.inputs[2]
        options = {
            "num_segments": scatter.num_rows,
            "empty_value": identity(self.reduce, dtype).item(),
            # A false promise shows as NaN, which integers cannot hold.
            "sorted": scatter.step.params["indices_are_sorted"] and is_float(dtype),
            "backend": backend,
        }
        if self.messages is None:
            data = jnp.moveaxis(read(updates), scatter.edge_axis, 0)
            out = segment_reduce(data, destinations, reduce=self.reduce, **options)
        else:
            sources, weight = _ids(self.messages.gather, read), _weight(self.messages, read)
            x = _table(self.messages, read)
            out = gather_segment_reduce(
                x, (sources, destinations), self.reduce, edge_weight=weight, **options
            )
            if (fill := _fill(self.messages)) is not None:
                out = _add_filled(out, self.reduce, fill, weight, jnp.where(sources < 0, destinations, -1))
        row_shape = [size for axis, size in enumerate(updates.shape) if axis != scatter.edge_axis]
        out = jnp.moveaxis(out.reshape(len(out), *row_shape), 0, scatter.node_axis)
        return out if self.starts_empty else read(scatter.table) + out


@dataclasses.dataclass(frozen=True)
class Lookup:
    """A gather on its own. XLA still reads the rows, and can fuse that; the derivative is `jgs.gather`'s."""

    rows: Rows
    kernel: ClassVar[str] = "gather"
    absorbed: ClassVar[tuple[Step, ...]] = ()

    @property
    def inputs(self) -> list[Value]:
        return self.rows.step.inputs

    def compute(self, read: Read, backend: str) -> Array:
        equation, node_axis, edge_axis = self.rows.step.equation, self.rows.node_axis, self.rows.edge_axis

        @jax.custom_jvp
        def lookup(table: Array, indices: Array, ids: Array) -> Array:
            return equation.primitive.bind(table, indices, **equation.params)

        @lookup.defjvp
        def lookup_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
            tangent = gather(jnp.moveaxis(tangents[0], node_axis, 0), primals[2], backend=backend)
            return lookup(*primals), jnp.moveaxis(tangent, 0, edge_axis)

        return lookup(read(self.rows.table), read(self.rows.indices), _ids(self.rows, read))


@dataclasses.dataclass(frozen=True)
class Dot:
    """The product of two gathers, summed from `axis` on. The gradient of edge weights has this form."""

    left: Messages
    right: Messages
    product: Step
    axis: int
    kernel: ClassVar[str] = "edge_dot"

    @property
    def absorbed(self) -> tuple[Step, ...]:
        return (*self.left.steps, *self.right.steps, self.product)

    @property
    def inputs(self) -> list[Value]:
        return [*self.left.inputs, *self.right.inputs]

    def compute(self, read: Read, backend: str) -> Array:
        sides = self.left, self.right
        tables = [_table(side, read) for side in sides]
        tables = [table.reshape(*table.shape[: self.axis], -1) for table in tables]
        ids = [_ids(side.gather, read) for side in sides]
        out = edge_dot(tables[0], tables[1], tuple(ids), backend=backend)
        for own, other in ((0, 1), (1, 0)):
            fill, other_fill = _fill(sides[own]), _fill(sides[other])
            if fill is not None:
                # The other end's rows, each times a filled row, and last the product of two filled rows.
                totals = (lax.stop_gradient(tables[other]) * fill).sum(-1, dtype=out.dtype)
                if other_fill is not None:
                    both = jnp.full_like(tables[other][:1], other_fill) * fill
                    totals = jnp.concatenate([totals, both.sum(-1, dtype=out.dtype)])
                filled = (ids[own] < 0).reshape(-1, *[1] * (out.ndim - 1))
                out = jnp.where(filled, totals[ids[other]], out)
        return out


Replacement = Reduction | Lookup | Dot


def _ids(rows: Rows, read: Read) -> Array:
    """`[E]` int32, with -1 where the original skips."""
    ids = jnp.asarray(read(rows.indices)).reshape(-1)
    if ids.dtype.itemsize < 4:
        ids = ids.astype(jnp.int32)
    if rows.outside == "clamp":
        return jnp.clip(ids, 0, rows.num_rows - 1).astype(jnp.int32)
    return jnp.where((ids >= 0) & (ids < rows.num_rows), ids.astype(jnp.int32), -1)


def _table(messages: Messages, read: Read) -> Array:
    """The gathered array with its nodes first, and rows of the messages' type and shape."""
    rows = messages.gather
    table = jnp.moveaxis(read(rows.table), rows.node_axis, 0).astype(messages.dtype)
    row_shape = [size for axis, size in enumerate(messages.shape) if axis != rows.edge_axis]
    return table.reshape(rows.num_rows, *row_shape)


def _fill(messages: Messages) -> Array | np.ndarray | None:
    fill = messages.gather.fill
    if fill is None or fill.dtype == messages.dtype:
        return fill
    if is_float(messages.dtype):
        return fill.astype(messages.dtype)
    return lax.convert_element_type(fill, messages.dtype)  # NumPy turns NaN into another integer than XLA


def _weight(messages: Messages, read: Read) -> Array | None:
    """The product of all factors, with the edges first and the rank of the messages."""
    if not messages.factors:
        return None
    terms = []
    for factor in messages.factors:
        term = jnp.asarray(read(factor.value), messages.dtype).reshape(factor.shape)
        terms.append(1 / term if factor.divides else term)
    weight = jnp.moveaxis(functools.reduce(jnp.multiply, terms), messages.gather.edge_axis, 0)
    return jnp.broadcast_to(weight, (messages.gather.num_edges, *weight.shape[1:]))


def _add_filled(
    out: Array, reduce: Reduce, fill: Array | np.ndarray, weight: Array | None, destinations: Array
) -> Array:
    """Reduces `fill * weight` into `out`. `destinations` is -1 for all edges but those that read the fill."""
    known = isinstance(fill, np.ndarray)
    if known and reduce == "sum" and fill == 0 and weight is None:
        return out
    terms = jnp.full((len(destinations), *[1] * (out.ndim - 1)), fill, out.dtype)
    if weight is not None and not (known and fill != fill):  # no weight changes NaN
        terms = terms * lax.stop_gradient(weight)
    filled = SEGMENT_OPS[reduce](terms, destinations, len(out))
    if reduce == "sum":
        return out + filled
    # Not `maximum`, which would halve the gradient of a tie.
    wins = filled > out if reduce == "max" else filled < out
    return jnp.where(wins | (filled != filled), filled, out)
