"""The two messages that have tuned kernels: rows times weights, and the dot product of an edge's ends.

On a CPU those kernels are several times as fast as the interpreter of other messages.
"""

import functools
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs._compiler.program import Step, Value, keeps_order
from jgs._fuse.graphs import End, Sorting
from jgs._fuse.indexing import Access, NoMatch, Rows, behind_broadcasts, read_rows, unfit
from jgs._fuse.one_edge import WIDE
from jgs._fuse.replacements import Replacement, Target, check_width, edges_first, end_of, is_sorted, start_of
from jgs._fuse.spare_rows import any_outside, with_spare_rows
from jgs._graph import Graph
from jgs._ops.message_passing import edge_dot, gather_segment_reduce
from jgs._ops.propagate import propagate
from jgs._structure import Edges, is_tall
from jgs._structure.dtypes import is_float, is_half
from jgs._structure.reductions import identity

# With one number for each node, as in degree normalisation, a scatter is less work than sorting the edges.
_LEAST_WIDTH = 2
_MOST_FACTORS = 4


class _Table(NamedTuple):
    """Gathered rows, once they are reshaped to `shape` and widened to `dtype`."""

    access: Access
    end: End
    shape: tuple[int, ...]
    dtype: np.dtype

    def read(self, table: Array, ids: Array) -> Array:
        access = self.access
        if self.end.outside == "spare":
            rows = with_spare_rows(table, access, any_outside(ids, self.end))
        else:
            rows = access.rows_of(table)
        row_shape = (size for axis, size in enumerate(self.shape) if axis not in access.edge_axes)
        return rows.reshape(len(rows), *row_shape).astype(self.dtype)


class _Factor(NamedTuple):
    shape: tuple[int, ...]  # In which it lines up with the messages.
    divides: bool


class _Weighted(NamedTuple):
    table: _Table
    factors: tuple[_Factor, ...]
    target: Target
    destination: End
    regroups: bool  # Whether a chain of factors becomes one weight, when their sizes at run time allow that.


def _behind_reshapes(value: Value, axes: Sequence[int], steps: list[Step], *, widens: bool = False) -> Value:
    """Adds the steps that it passes to `steps`. With `widens`, they include conversions to a wider float."""
    while step := value.made_by("reshape", "squeeze", "convert_element_type"):
        before, after = step.inputs[0].aval, value.aval
        if step.name == "convert_element_type":
            is_wider = (
                is_float(before.dtype)
                and is_float(after.dtype)
                and after.dtype.itemsize > before.dtype.itemsize
            )
            passes = not unfit(value) and (before.dtype == after.dtype or (widens and is_wider))
        else:
            passes = (
                axes[-1] < len(axes)
                and keeps_order(step)
                and before.shape[: len(axes)] == after.shape[: len(axes)]
            )
        if not passes:
            break
        value = step.inputs[0]
        steps.append(step)
    return value


def _gather_behind(value: Value, axes: tuple[int, ...], steps: list[Step]) -> Rows | None:
    passed: list[Step] = []
    step = _behind_reshapes(value, axes, passed, widens=True).made_by("gather")
    try:
        rows = read_rows(step) if step else None
    except NoMatch:
        return None
    if rows is None or rows.access.edge_axes != axes or is_tall(rows.access.num_rows, rows.num_edges):
        return None
    steps += [*passed, rows.step]
    return rows


def _table(rows: Rows, like: Value, *, by_orderings: bool = False) -> _Table:
    access = rows.access
    outside: Any = "clip" if access.mode == "clip" else "spare"
    outside = "clip reads" if by_orderings and access.mode == "promise_in_bounds" else outside
    return _Table(access, End(access.num_rows, access.wraps, outside), like.shape, like.aval.dtype)


def weighted_reduction(
    scatter: Rows, learned: Container[Value], compared: Container[Value], chosen: str, *, takes_wide: bool
) -> Replacement | None:
    """For a scatter of `x[s]` and its factors.

    `learned` has the values that can have a gradient, `compared` those that are compared, and
    `chosen` is the back end. Without `takes_wide`, a weight with an entry for each feature is left for a
    region, which need not compute or expand it in memory.
    """
    target, steps, axes = Target.of(scatter), [scatter.step], scatter.access.edge_axes
    is_sum = target.reduce == "sum"
    if not axes or (scatter.access.mode == "promise_in_bounds" and not is_sum):
        return None
    messages = _behind_reshapes(scatter.step.inputs[2], axes, steps)
    if (found := _read_factors(messages, axes, steps, _MOST_FACTORS)) is None:
        return None
    check_width(scatter, _LEAST_WIDTH)
    (rows, weights, factors), dtype = found, messages.aval.dtype
    is_chain = _is_chain(factors)
    # JAX's derivative of a max finds the winners by equality, so their product must be computed only once.
    # The kernels do not round a half product.
    if not is_sum and factors and (is_chain or is_half(dtype) or scatter.step.inputs[2] in compared):
        return None
    if is_chain and (is_half(dtype) or not is_float(dtype)):
        return None
    wide = [value for value in weights if value.aval.size >= WIDE * scatter.num_edges]
    are_given_whole = all(value.step is None and value.aval.size == messages.aval.size for value in wide)
    if wide and is_sum and not takes_wide and (is_chain or not are_given_whole):
        return None

    # A kernel may find a weight's gradient in the pass that writes, which lacks the clipped edges. And a CPU
    # sums narrow rows faster without any ordering.
    has_gradient = any(value in learned for value in weights)
    by_orderings = chosen != "xla" and scatter.width >= WIDE and not is_chain and not has_gradient
    table, destination = _table(rows, messages, by_orderings=by_orderings), end_of(scatter, "spare")
    how = _Weighted(table, tuple(factors), target, destination, regroups=chosen == "cpu")
    return Replacement(
        "propagate" if is_chain and not how.regroups else "gather_segment_reduce",
        scatter.step,
        steps,
        [scatter.ids, rows.ids, rows.table, *weights, *start_of(scatter, target)],
        scatter.step.outputs,
        Sorting(rows.ids, scatter.ids, table.end, destination, is_sorted(scatter)),
        functools.partial(jgs_weighted, how=how),
        stored=wide,
        saved=scatter.width,
    )


def _is_chain(factors: Sequence[_Factor]) -> bool:
    """Whether the factors are more than the one product that the tuned kernels compute."""
    return len(factors) > 1 or any(factor.divides for factor in factors)


def _read_factors(
    value: Value, axes: tuple[int, ...], steps: list[Step], most: int
) -> tuple[Rows, list[Value], list[_Factor]] | None:
    """The gather behind a chain of at most `most` products, and the weights with their uses, in order."""
    if rows := _gather_behind(value, axes, steps):
        return rows, [], []
    step = value.made_by("mul", "div")
    if step is None or not most or any(each.aval.dtype != value.aval.dtype for each in step.inputs):
        return None
    for inner, other in [step.inputs] if step.name == "div" else [step.inputs, step.inputs[::-1]]:
        if inner.shape == value.shape and (found := _read_factors(inner, axes, steps, most - 1)):
            weight, shape = behind_broadcasts(other, len(value.shape))
            steps.append(step)
            rows, weights, factors = found
            return rows, [*weights, weight], [*factors, _Factor(shape, step.name == "div")]
    return None


@functools.partial(jax.jit, static_argnames=("how", "backend"))
def jgs_weighted(edges: Edges, operands: list[Array], *, how: _Weighted, backend: str) -> list[Array]:
    (table, factors, target, destination, regroups), (_, source_ids, array, *rest) = how, operands
    x, axes, weights = table.read(array, source_ids), table.access.edge_axes, []
    for factor in factors:
        whole = [table.shape[axis] if axis in axes else size for axis, size in enumerate(factor.shape)]
        weight = rest.pop(0).astype(x.dtype).reshape(factor.shape)
        weights.append(edges_first(jnp.broadcast_to(weight, whole), axes))
    empty = identity(target.reduce, x.dtype).item()

    def tuned(weight: Array | None = None) -> Array:
        options: dict[str, Any] = {"edge_weight": weight, "empty_value": empty, "backend": backend}
        return gather_segment_reduce(x, Graph(edges), target.reduce, **options)

    def in_order() -> Array:
        def message(row: Array, _: None, own: list[Array]) -> Array:
            return _apply(row, own, factors)

        return propagate(message, Graph(edges), source=x, edge=weights, backend=backend)

    if not _is_chain(factors):
        rows = tuned(*weights)
    elif regroups:
        is_safe = _can_regroup(edges, x, weights, factors)
        # Under `vmap` both branches run, and the one that is not taken must give no NaN to a gradient.
        safe = [jnp.where(edges.without_padding(jnp.full(each.shape, is_safe)), each, 1) for each in weights]
        rows = lax.cond(is_safe, lambda: tuned(_apply(1, safe, factors)), in_order)
    else:
        rows = in_order()
    return [target.finish(rows, destination, *rest)]


def _apply(product: Any, weights: Sequence[Array], factors: Sequence[_Factor]) -> Array:
    for weight, factor in zip(weights, factors, strict=True):
        product = product / weight if factor.divides else product * weight
    return product


def _can_regroup(edges: Edges, x: Array, weights: Sequence[Array], factors: Sequence[_Factor]) -> Array:
    """Whether `x * a / b` may become `x * (a / b)`, because no order of these products can overflow."""
    limit = float(jnp.finfo(x.dtype).max) ** (1 / (len(weights) + 1))
    is_safe = abs(x).max() < limit
    for weight, factor in zip(weights, factors, strict=True):
        is_moderate = (abs(weight) > 1 / limit) & (abs(weight) < limit)
        is_moderate |= (weight == 0) & (not factor.divides)
        is_safe &= ~edges.without_padding(~is_moderate).any()
    return is_safe


def dot_product(step: Step) -> Replacement | None:
    """For `(a[i] * b[j]).sum(-1)`, which is also the gradient of edge weights."""
    [terms], axes = step.inputs, sorted(step.params["axes"])
    product, steps = terms.made_by("mul"), [step]
    if product is None or not axes or axes[0] == 0 or axes != list(range(axes[0], len(terms.shape))):
        return None
    left, right = (
        _gather_behind(each, (0,), steps)
        if (each.shape, each.aval.dtype) == (terms.shape, terms.aval.dtype)
        else None
        for each in product.inputs
    )
    if not (
        left
        and right
        and all(rows.width >= WIDE and rows.num_edges >= rows.access.num_rows for rows in (left, right))
    ):
        return None
    tables = _table(left, terms), _table(right, terms)
    return Replacement(
        "edge_dot",
        step,
        [*steps, product],
        [left.table, left.ids, right.table, right.ids],
        step.outputs,
        Sorting(left.ids, right.ids, tables[0].end, tables[1].end, False),
        functools.partial(jgs_dot, how=(*tables, axes[0])),
        stored=[],
        saved=left.width,
    )


@functools.partial(jax.jit, static_argnames=("how", "backend"))
def jgs_dot(edges: Edges, operands: list[Array], *, how: Any, backend: str) -> list[Array]:
    left, right, axis = how
    a, b = (
        rows.reshape(*rows.shape[:axis], -1) for rows in (left.read(*operands[:2]), right.read(*operands[2:]))
    )
    return [edge_dot(a, b, Graph(edges), backend=backend)]
