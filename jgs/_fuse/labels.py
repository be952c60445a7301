"""Finds the steps that work edge by edge, and the axes on which they have their edges.

The wide gathers and sums say what an edge is. From those the edge axis is followed forwards and backwards,
through every step that does not mix its entries. In

    w = silu(radial @ W)                   # a member, found backwards
    m = x[s] * w                           # a gather, and a member
    out = segment_sum(m, d)                # a sum
    dW = radial.T @ (g[d] * x[s])          # a total, which adds up all edges

no step's name or layout matters, so a derivative is labelled like any other program.
"""

import collections
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from jgs._compiler import moves
from jgs._compiler.program import Step, Value
from jgs._fuse.axes import SUMMED, Axes
from jgs._fuse.feature_indices import has_built_in_index
from jgs._fuse.indexing import REDUCTIONS, NoMatch, Rows, read_rows, unfit
from jgs._fuse.one_edge import WIDE, Follower, Use, is_built_in
from jgs._fuse.replacements import Replacement, Target
from jgs._structure.dtypes import is_float

Item = Step | Replacement

# A table of at most this many rows that nodes look up, as by their species, is no graph.
_MOST_KINDS = 128
# A short index that repeats weights is no graph either. Its "rows" would hold whole arrays on nodes, so a
# step is not on edges if a row has more than this many elements for each edge.
_LONGEST_ROW_PER_EDGE = 256


class Layout(NamedTuple):
    edge_shape: tuple[int, ...]  # `[E]`, or `[N, K]` for a dense neighbour list.
    axes: Axes  # Those of a step's results. A sum has those of its operand, and a total `SUMMED`.


class Labels:
    """`layouts` has every gather, member, sum and total."""

    def __init__(self, items: Iterable[Item], *, spreads: bool = True, reads_rules: bool = True) -> None:
        """Unless it `spreads`, it finds only the constants and the users. `reads_rules` is `Follower`'s."""
        self.follower = Follower(reads_rules=reads_rules)
        self.layouts: dict[Step, Layout] = {}
        self.gathers: dict[Step, Rows] = {}
        self.sums: dict[Step, Rows | None] = {}  # A sum over a dense neighbour list's columns is no scatter.
        self.totals: set[Step] = set()
        self.constants: set[Step] = set()  # They read nothing but constants that a kernel should know.
        self.users: dict[Value, list[Item]] = collections.defaultdict(list)
        self._steps, accesses = set[Step](), list[Rows]()
        for item in items:
            for value in dict.fromkeys(item.inputs):
                self.users[value].append(item)
            if isinstance(item, Step):
                self._steps.add(item)
                if all(map(self._is_constant, item.inputs)):
                    self.constants.add(item)
                accesses += filter(None, [_wide_rows(item) if spreads else None])
        nodes = {rows.access.num_rows for rows in accesses if rows.num_edges > rows.access.num_rows}
        accesses = [
            each for each in accesses if each.num_edges not in nodes or each.access.num_rows > _MOST_KINDS
        ]
        # Rows such as `[heads, depth]` are wide without any long axis.
        self._widths = {rows.width for rows in accesses if max(rows.access.row_shape) < WIDE}

        self._waiting = collections.deque[tuple[Value, Layout]]()
        seen = set[tuple[Value, Layout]]()
        # A step may be on the edges of two lists, such as a short one that repeats weights. The longer wins.
        accesses.sort(key=lambda rows: -rows.num_edges)
        for _, group in itertools.groupby(accesses, lambda rows: rows.num_edges):
            for rows in group:
                (self.gathers if rows.step.name == "gather" else self.sums)[rows.step] = rows
                self._label(rows.step, Layout(rows.edge_shape, rows.access.edge_axes))
            while self._waiting:
                if (found := self._waiting.popleft()) not in seen:
                    seen.add(found)
                    self._spread(*found)

    def is_sink(self, step: Step) -> bool:
        return step in self.sums or step in self.totals

    def uses(self, step: Step) -> list[Use]:
        """What the step reads for each edge, or shares between the edges."""
        axes = self.layouts[step].axes
        if step in self.gathers:
            return []
        if step in self.sums:
            return [(step.inputs[-1], axes)]
        return list(zip(step.inputs, self.follower(step, axes) or (), strict=True))

    def joined(self, step: Item) -> list[Value]:
        """The operands that the step reads edge by edge from a member or a gather, and in no other way."""
        if not isinstance(step, Step) or step not in self.layouts:
            return []
        uses, edge_shape = self.uses(step), self.layouts[step].edge_shape
        return [
            value
            for value, axes in dict.fromkeys(uses)
            if value.step
            and self.layouts.get(value.step) == (edge_shape, axes)
            and not self.is_sink(value.step)
            and uses.count((value, axes)) == step.inputs.count(value)
        ]

    @staticmethod
    def is_view(step: Step) -> bool:
        """Whether the step only moves or converts numbers, so that any region can repeat it for free."""
        if step.name == "convert_element_type":
            return step.outputs[0].aval.dtype.itemsize >= step.inputs[0].aval.dtype.itemsize
        return step.name in moves.MOVES or step.name == "gather"

    def wide_steps(self, in_order: Iterable[Item]) -> set[Step]:
        """The steps that read or write channels. The rest, such as an edge's geometry, are narrow.

        A tensor product multiplies its harmonics by constants first, and its gradient adds them up
        again. That is cheap in a kernel, and spares it many scalars, so it counts as wide too.
        """
        steps = [each for each in in_order if isinstance(each, Step) and each in self.layouts]
        found = {step for step in steps if any(self._has_channels(*use) for use in self._on_edges(step))}
        feeding = set[Step]()
        for step in reversed(steps):
            users = {user for value in step.outputs for user in self.users[value]}
            if (self.is_view(step) or self._multiplies_by_constant(step)) and not (
                users.isdisjoint(found) and users.isdisjoint(feeding)
            ):
                feeding.add(step)
        scaled = {step for step in feeding if self._multiplies_by_constant(step)}
        for step in steps:
            makers = {value.step for value in self.joined(step)}
            is_linear = self.is_view(step) or self._multiplies_by_constant(step) or step.name == "add_any"
            if step in feeding and not makers.isdisjoint(scaled):
                scaled.add(step)
            elif is_linear and not makers.isdisjoint(found):
                found.add(step)
        return found | scaled

    def _multiplies_by_constant(self, step: Step) -> bool:
        return step.name == "dot_general" and any(map(self._is_constant, step.inputs))

    def _is_constant(self, value: Value) -> bool:
        return value.step in self.constants or is_built_in(value)

    def _on_edges(self, step: Step) -> list[Use]:
        results = [] if self.is_sink(step) else [(value, self.layouts[step].axes) for value in step.outputs]
        return [use for use in (*self.uses(step), *results) if None not in use[1]]

    def _has_channels(self, value: Value, axes: Axes) -> bool:
        features = [size for axis, size in enumerate(value.shape) if axis not in axes]
        return max(features, default=1) >= WIDE or any(
            math.prod(features) % each == 0 for each in self._widths
        )

    def matrix_of(self, step: Step) -> Value | None:
        """The learned matrix that all edges share, if the step is a product with one."""
        for value, axes in self.uses(step) if step.name == "dot_general" else ():
            if {*axes} == {None} and value.aval.size >= WIDE * WIDE and not self._is_constant(value):
                return value
        return None

    def _label(self, step: Step, layout: Layout) -> None:
        self.layouts[step] = layout
        self._waiting += ((value, Layout(layout.edge_shape, axes)) for value, axes in self._on_edges(step))

    def _is_new(self, step: Step, given: Layout) -> bool:
        if step not in self._steps or step in self.layouts or not step.outputs or unfit(step.outputs[0]):
            return False
        sizes = (value.aval.size for value in (*step.inputs, *step.outputs) if not unfit(value))
        return max(sizes) <= _LONGEST_ROW_PER_EDGE * math.prod(given.edge_shape) ** 2

    def _spread(self, value: Value, given: Layout) -> None:
        if value.step and self._is_new(value.step, given) and self.follower(value.step, given.axes):
            self._label(value.step, given)
        for user in self.users[value]:
            if isinstance(user, Step) and self._is_new(user, given):
                self._follow(user, user.inputs.index(value), given)

    def _follow(self, step: Step, index: int, given: Layout) -> None:
        """Labels the step if it keeps or adds up the edges of its operand at `index`."""
        shape = step.outputs[0].shape
        choices = ([axis for axis, size in enumerate(shape) if size == length] for length in given.edge_shape)
        for axes in itertools.product(*choices):
            if (found := self.follower(step, axes)) and found[index] == given.axes:
                self._label(step, Layout(given.edge_shape, axes))
                return
        if not is_float(step.outputs[0].aval.dtype) or not self._has_channels(step.inputs[index], given.axes):
            return
        summed = step.params["axes"] if step.name == "reduce_sum" else ()
        if self.follower.adds_up(step, index, given.axes):
            self.totals.add(step)
            self._label(step, Layout(given.edge_shape, SUMMED))
        elif [axis in summed for axis in given.axes] == [False, True]:  # The K of an `[N, K]` neighbour list.
            self.sums[step] = None
            self._label(step, given)


def _wide_rows(step: Step) -> Rows | None:
    """The gather or the sum, if a message can take it over."""
    if has_built_in_index(step) or (step.name != "gather" and REDUCTIONS.get(step.name) != "sum"):
        return None
    try:
        rows = read_rows(step)
        if step.name != "gather":
            Target.of(rows)
    except NoMatch:
        return None
    is_list = len(rows.edge_shape) in (1, 2) and 1 not in rows.edge_shape
    is_wide = rows.width >= WIDE and rows.num_edges >= rows.access.num_rows
    return rows if is_list and is_wide and is_float(rows.table.aval.dtype) else None
