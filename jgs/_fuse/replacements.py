"""What all replacements have in common, and those of a scatter or a gather that stands alone."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgs._compiler.program import Step, Value
from jgs._fuse.costs import Costs
from jgs._fuse.graphs import End, Sorting
from jgs._fuse.indexing import Access, NoMatch, Rows, is_filled_with
from jgs._fuse.spare_rows import without_spare_rows
from jgs._graph import Graph
from jgs._ops.segments import gather, segment_reduce
from jgs._structure import Edges
from jgs._structure.dtypes import is_float, is_half
from jgs._structure.reductions import Reduce, identity

# A gather or a scatter on its own still moves every message, so its rows must be wider to repay the sort.
_MIN_LONE_WIDTH = 16
# On a GPU, the atomics of narrower rows wait for each other where a node has this many edges on average.
# Such a list tends to be padded on one node, which took 1.5 ms for a million edges on an H200.
_CROWDED = 32
# An atomic that waits, or that is a loop as in a half type, takes as long as moving this many elements.
_SLOW_ATOMIC = 160


@dataclasses.dataclass(eq=False)
class Replacement:
    """`compute(edges, operands, backend=...)` gives the outputs, in place of `steps`."""

    kernel: str
    step: Step  # The one of `steps` that names it in a report.
    steps: list[Step]
    inputs: list[Value]  # They include the indices of `sorting`.
    outputs: list[Value]
    sorting: Sorting
    compute: functools.partial[Sequence[Array]]
    stored: list[Value]  # The values with a row for each edge that it still reads or writes.
    saved: int  # About how many elements for each edge no longer pass through XLA's gathers and scatters.
    moved: Sequence[Step] = ()  # The matrix products that it runs for each node.


class Target(NamedTuple):
    """Where a scatter writes."""

    access: Access
    shape: tuple[int, ...]
    reduce: Reduce
    subtracts: bool
    starts_empty: bool

    @staticmethod
    def of(scatter: Rows) -> Target:
        table = scatter.table
        starts_empty = is_filled_with(table, identity(scatter.reduce, table.aval.dtype))
        if not starts_empty and scatter.reduce != "sum":
            raise NoMatch("it starts from other values, which would share the gradient of a tie differently")
        if not starts_empty and scatter.num_edges < scatter.access.num_rows:
            raise NoMatch("it updates an array that has more rows than there are indices")
        subtracts = scatter.step.name == "scatter-sub"
        return Target(scatter.access, table.shape, scatter.reduce, subtracts, starts_empty)

    def finish(self, rows: Array, end: End, start: Array | None = None) -> Array:
        """The scatter's result, from a row for each node."""
        rows = without_spare_rows(rows, self.access) if end.outside == "spare" else rows
        axis = self.access.node_axis
        rows = jnp.moveaxis(rows.reshape(len(rows), *self.shape[:axis], *self.shape[axis + 1 :]), 0, axis)
        rows = -rows if self.subtracts else rows
        return rows if start is None else start + rows


def edges_first(array: Array, axes: Sequence[int]) -> Array:
    """`[E, ...]`, from an array that has its edges on these axes."""
    array = jnp.moveaxis(array, axes, range(len(axes)))
    return array.reshape(math.prod(array.shape[: len(axes)]), *array.shape[len(axes) :])


def edges_back(rows: Array, axes: Sequence[int], edge_shape: Sequence[int]) -> Array:
    return jnp.moveaxis(rows.reshape(*edge_shape, *rows.shape[1:]), range(len(axes)), axes)


def lone_scatter(scatter: Rows, chosen: str, costs: Costs) -> Replacement:
    saved = _saved_alone(scatter, chosen, costs)
    target, updates = Target.of(scatter), scatter.step.inputs[2]
    if scatter.access.mode == "promise_in_bounds" and target.reduce != "sum":
        raise NoMatch("with promise_in_bounds, the gradient of a max or a min would differ out of range")
    end = _end_of(scatter, "spare" if chosen == "xla" else "clip reads")
    is_float_sum = target.reduce == "sum" and is_float(updates.aval.dtype)
    return Replacement(
        "segment_reduce",
        scatter.step,
        [scatter.step],
        [scatter.ids, updates, *([] if target.starts_empty else [scatter.table])],
        scatter.step.outputs,
        Sorting(None, scatter.ids, None, end, is_sorted(scatter)),
        functools.partial(
            jgs_scatter, target=target, end=end, derived_by_xla=chosen == "cpu" and is_float_sum
        ),
        stored=[updates],
        saved=saved,
    )


@functools.partial(jax.jit, static_argnames=("target", "end", "derived_by_xla", "backend"))
def jgs_scatter(
    edges: Edges, operands: list[Array], *, target: Target, end: End, derived_by_xla: bool, backend: str
) -> list[Array]:
    """The gradient of a sum is a gather, which XLA can fuse with what follows if it is `derived_by_xla`."""
    _, updates, *start = operands
    data, empty = edges_first(updates, target.access.edge_axes), identity(target.reduce, updates.dtype).item()

    def reduce(data: Array, edges: Edges, backend: str = backend) -> Array:
        return segment_reduce(data, Graph(edges), reduce=target.reduce, empty_value=empty, backend=backend)

    summed = jax.custom_jvp(lambda data, edges: reduce(data, edges))
    summed.defjvp(lambda given, tangents: (summed(*given), reduce(tangents[0], given[1], "xla")))
    return [target.finish((summed if derived_by_xla else reduce)(data, edges), end, *start)]


def lone_gather(rows: Rows, chosen: str, costs: Costs) -> Replacement:
    """XLA still reads the rows, and can fuse that. The derivative is that of `jgs.gather`."""
    saved = _saved_alone(rows, chosen, costs)
    if not is_float(rows.table.aval.dtype):
        raise NoMatch("a gather on its own gains only in its gradient, and integers have none")
    if chosen == "xla":
        raise NoMatch("a gather on its own gains only in its gradient, and the back end is xla")
    step = rows.step
    return Replacement(
        "gather",
        step,
        [step],
        [*step.inputs, rows.ids],
        step.outputs,
        Sorting(None, rows.ids, None, _end_of(rows, "clip reads"), False),
        functools.partial(jgs_lookup, access=rows.access, params=_Parameters(tuple(step.params.items()))),
        stored=step.outputs,
        saved=saved,
    )


@dataclasses.dataclass(frozen=True)
class _Parameters:
    """A gather's parameters. They compare by their text, since a fill value of NaN differs from itself."""

    items: tuple[tuple[str, Any], ...]

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    def __hash__(self) -> int:
        return len(self.items)


@functools.partial(jax.jit, static_argnames=("access", "params", "backend"))
def jgs_lookup(
    edges: Edges, operands: list[Array], *, access: Access, params: _Parameters, backend: str
) -> list[Array]:
    @jax.custom_jvp
    def lookup(table: Array, indices: Array, edges: Edges) -> Array:
        return lax.gather_p.bind(table, indices, **dict(params.items))

    @lookup.defjvp
    def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        rows = gather(access.rows_of(tangents[0]), Graph(primals[2]), backend=backend)
        return lookup(*primals), edges_back(rows, access.edge_axes, primals[1].shape[:-1])

    return [lookup(operands[0], operands[1], edges)]


def _end_of(rows: Rows, if_promised: Literal["spare", "clip reads"]) -> End:
    outside: Any = {"clip": "clip", "fill": "drop", "promise_in_bounds": if_promised}[rows.access.mode]
    return End(rows.access.num_rows, rows.access.wraps, outside)


def is_sorted(scatter: Rows) -> bool:
    """Whether to trust `indices_are_sorted`. A false promise shows as NaN, which integers cannot hold."""
    is_flat = len(scatter.edge_shape) == 1
    return bool(scatter.step.params["indices_are_sorted"]) and is_flat and is_float(scatter.table.aval.dtype)


def _saved_alone(rows: Rows, chosen: str, costs: Costs) -> int:
    """`Replacement.saved`. Narrow rows seldom share their sort with a message, so must repay it alone."""
    is_slow = is_half(rows.table.aval.dtype) or rows.num_edges >= _CROWDED * rows.access.num_rows
    on_gpu = chosen not in ("cpu", "xla")
    saved = max(rows.width // 4, _SLOW_ATOMIC if is_slow and on_gpu else 0)
    if not on_gpu or not costs.repays_sort(rows.num_edges, saved) or (rows.width == 1 and not is_slow):
        check_width(rows, _MIN_LONE_WIDTH)
    if rows.step.params["unique_indices"] or rows.num_edges < rows.access.num_rows:
        raise NoMatch("on its own, with unique indices or fewer indices than rows, it does not repay a sort")
    return saved


def check_width(rows: Rows, least: int) -> None:
    if rows.width < least:
        raise NoMatch(f"rows of width {rows.width} do not repay a sort (the least is {least})")
