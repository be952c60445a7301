"""Finds the regions of a program that work edge by edge, between gathers and sums.

1. From each gather, follow the edge axis forwards. The steps that work edge by edge are *members*, and so are
   the sums into nodes at which they end. A gather and the mere *views* of it, such as reshapes, are not
   members: every region that needs them repeats them for free.
2. A path that leaves the members and comes back, as through the normalisation of a softmax, cannot lie within
   one message. So each step gets a *depth*, the number of such returns between it and the program's end.
   Connected members of equal depth form a region, and running the deepest first is a valid order.
3. Each region takes in the wide steps that feed it alone, such as a filter computed from the edges' lengths.

A message is computed again for each derivative, which for a large matrix product costs more than storing the
result. So such a product ends a region, with two exceptions. One is a product that widens its input, as a
filter's last layer does. The other is a whole MLP on a CPU, if it neither reads nor leaves a wide row for
each edge. That runs about as fast in a tenth of the memory, but with such rows it is 1.2 to 1.3 times slower.
"""

from __future__ import annotations

import collections
import dataclasses
import heapq
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jgs._compiler.program import Step, Value
from jgs._fuse.axes import Axes
from jgs._fuse.indexing import REDUCTIONS, NoMatch, Rows, read_rows, unfit
from jgs._fuse.one_edge import WIDE, Follower, Use, is_built_in
from jgs._fuse.replacements import Replacement, Target
from jgs._fuse.tables import has_table
from jgs._structure.dtypes import is_float

Item = Step | Replacement
# One end of the edges: its indices and its number of nodes. The row of a dense neighbour list has no indices.
Nodes = tuple[Value | None, int]

_VIEWS = {"reshape", "squeeze", "transpose", "slice", "split", "unstack", "broadcast_in_dim"}
_VIEWS |= {"convert_element_type"}


class _Layout(NamedTuple):
    edge_shape: tuple[int, ...]
    axes: Axes


@dataclasses.dataclass(eq=False)
class Region:
    edge_shape: tuple[int, ...]  # `[E]`, or `[N, K]` for a dense neighbour list.
    source: Nodes
    destination: Nodes
    steps: dict[Step, Axes]  # With the edge axes of their results.
    gathers: dict[Step, Rows]
    sums: dict[Step, Rows | None]  # A sum over the columns of a dense neighbour list is no scatter.
    summed: dict[Step, Use]  # What each of those adds up.
    stored: list[Use]  # The results for each edge that are read outside.


def nodes_of(rows: Rows) -> Nodes:
    return rows.ids, rows.access.num_rows


class Finder:
    """Finds the regions among a program's items. With `takes_mlps`, it finds only those with a whole MLP.

    `known` describes the gathers that `products` has added.
    """

    def __init__(
        self,
        items: list[Item],
        outputs: list[Value],
        known: dict[Step, Rows],
        follower: Follower,
        *,
        takes_mlps: bool,
    ) -> None:
        self.follower, self._takes_mlps = follower, takes_mlps
        self._items, self._outputs = items, set(outputs)
        self._position = {item: place for place, item in enumerate(items)}
        self._users: dict[Value, list[Item]] = collections.defaultdict(list)
        self._layouts: dict[Step, _Layout] = {}  # Of members and views. A sum has that of its operand.
        self._views: dict[Step, Step] = {}  # Each view's gather.
        self._gathers: dict[Step, Rows] = {}
        self._sums: dict[Step, Rows | None] = {}
        self._constants: set[Step] = set()
        sums = (_float_rows(each) for each in items if isinstance(each, Step) and each.name == "scatter-add")
        self._summed_shapes = {rows.edge_shape for rows in sums if rows and _is_wide(rows)}
        for item in items:
            for value in item.inputs:
                self._users[value].append(item)
            if isinstance(item, Step):
                self._label(item, known)

    def _label(self, step: Step, known: dict[Step, Rows]) -> None:
        """Records the step as a gather, a view, a sum or another member, if it is one."""
        if step.name == "gather" and not has_table(step):
            rows = known.get(step) or _float_rows(step)
            if rows and _is_wide(rows):
                self._gathers[step], self._views[step] = rows, step
                self._layouts[step] = _Layout(rows.edge_shape, rows.access.edge_axes)
            return
        if all(each.step in self._constants or is_built_in(each) for each in step.inputs):
            self._constants.add(step)
        for index, value in enumerate(step.inputs):
            given = self._layouts.get(value.step) if value.step and value.step not in self._sums else None
            if given and self._record_sum(step, index, given):
                self._layouts[step] = given
                return
            if given and (axes := self._result_axes(step, index, given)):
                self._layouts[step] = _Layout(given.edge_shape, axes)
                if step.name in _VIEWS and value.step in self._views:
                    self._views[step] = self._views[value.step]
                return
        # A sum that no gather leads to can still be a region with the steps that feed it.
        if REDUCTIONS.get(step.name) == "sum" and (rows := _float_rows(step)) and _is_wide(rows):
            self._sums[step], self._layouts[step] = rows, _Layout(rows.edge_shape, rows.access.edge_axes)

    def _record_sum(self, step: Step, index: int, given: _Layout) -> bool:
        """Returns whether the step sums its operand at `index`, which has this layout, into nodes."""
        if step.name == "reduce_sum" and len(given.axes) == 2:
            row, column = (axis in step.params["axes"] for axis in given.axes)
            if column and not row and is_float(step.outputs[0].aval.dtype):
                self._sums[step] = None
        elif REDUCTIONS.get(step.name) == "sum" and index == 2:
            rows = _float_rows(step)
            if rows and (rows.edge_shape, rows.access.edge_axes) == given:
                self._sums[step] = rows
        return step in self._sums

    def _result_axes(self, step: Step, index: int, given: _Layout) -> Axes | None:
        """Where the results have the edge axes of the operand at `index`, if the step can be a member."""
        if not step.outputs or unfit(step.outputs[0]):
            return None
        if not self._may_join(step, given.edge_shape):
            return None
        shape = step.outputs[0].shape
        choices = ([axis for axis, size in enumerate(shape) if size == own] for own in given.edge_shape)
        for axes in itertools.product(*choices):
            found = self.follower(step, axes)
            if found and found[index] == given.axes:
                return axes if self._takes_mlps or not self._is_matrix_product(step, axes) else None
        return None

    def _may_join(self, step: Step, edge_shape: tuple[int, ...]) -> bool:
        """Beside a mere lookup, as by species, a chain of tensor products would be one huge kernel."""
        return not has_table(step) or len(edge_shape) > 1 or edge_shape in self._summed_shapes

    def _is_matrix_product(self, step: Step, axes: Axes) -> bool:
        pairs = zip(step.inputs, self.follower(step, axes) or (), strict=False)
        return step.name == "dot_general" and any(
            {*own} == {None} and value.aval.size >= WIDE * WIDE and not self._is_constant(value)
            for value, own in pairs
        )

    def _is_constant(self, value: Value) -> bool:
        return value.step in self._constants or is_built_in(value)

    def _is_member(self, item: Item | None) -> bool:
        return item in self._layouts and item not in self._views

    def _uses(self, step: Step) -> list[Use]:
        """What a member reads for each edge."""
        axes = self._layouts[step].axes
        if step in self._sums:
            return [(step.inputs[-1], axes)]
        return list(zip(step.inputs, self.follower(step, axes) or (), strict=True))

    def _is_joined(self, value: Value, user: Step) -> bool:
        """Whether the value comes from a member or a view, and the member `user` reads it edge by edge."""
        maker = value.step
        if maker not in self._layouts or maker in self._sums:
            return False
        ways = [
            _Layout(self._layouts[user].edge_shape, axes) for own, axes in self._uses(user) if own is value
        ]
        return ways == [self._layouts[maker]] * user.inputs.count(value)

    def _depths(self) -> dict[Item, int]:
        depths: dict[Item, int] = {}
        least = 0
        for item in reversed(self._items):
            depth = least
            for value in item.outputs:
                for user in self._users[value]:
                    enters = isinstance(user, Step) and self._is_member(user)
                    is_inside = self._is_member(item) and enters and self._is_joined(value, user)  # type: ignore[arg-type]
                    depth = max(depth, depths[user] + (enters and not is_inside))
            depths[item] = depth
            if isinstance(item, Step) and (
                item.equation.effects or any(item.params.get("donated_invars", ()))
            ):
                least = depth  # Nothing that comes before such a step may run after it.
        return depths

    def schedule(self) -> list[Item | Region]:
        """The regions and all items, in an order in which they can run."""
        if not self._layouts:
            return list(self._items)
        depths = self._depths()
        # Components with the same depth and the same ends become one region.
        merged: dict[tuple, list[Step]] = collections.defaultdict(list)
        for members in self._components(depths):
            if region := self._region(members):
                merged[depths[members[0]], region.edge_shape, region.source, region.destination] += members
        placed: list[tuple[int, Item | Region]] = []
        for (depth, *_), members in merged.items():
            if region := self._region(sorted(members, key=self._position.__getitem__)):
                has_mlp = any(self._is_matrix_product(*pair) for pair in region.steps.items())
                self._add_feeders(region)
                if self._pays(region, has_mlp):
                    placed.append((depth, region))
        placed += [(depths[item], item) for item in self._items]
        return [each for _, each in sorted(placed, key=lambda pair: -pair[0])]

    def _pays(self, region: Region, has_mlp: bool) -> bool:
        """An MLP, and a region without gathers, must read and leave little for each edge."""
        if has_mlp != self._takes_mlps:
            return False
        if region.gathers and not has_mlp:
            return True
        inputs, _ = self.collect(region, [*region.summed.values(), *region.stored])
        given = [value for value, axes in inputs if None not in axes and value.step not in region.gathers]
        stored = sum(value.aval.size for value in (*given, *(value for value, _ in region.stored)))
        if region.gathers:
            return stored < max(map(_elements_moved, region.gathers))
        return bool(given) and 2 * stored <= sum(map(_elements_moved, region.sums))

    def _components(self, depths: dict[Item, int]) -> Iterator[list[Step]]:
        unseen = dict.fromkeys(filter(self._is_member, self._layouts))
        while unseen:
            found = [unseen.popitem()[0]]
            for step in found:
                makers = (value.step for value in step.inputs)
                for other in (*makers, *(user for value in step.outputs for user in self._users[value])):
                    if isinstance(other, Step) and other in unseen and depths[other] == depths[step]:
                        del unseen[other]
                        found.append(other)
            yield sorted(found, key=self._position.__getitem__)

    def _region(self, members: list[Step]) -> Region | None:
        """None if the members would store so much that XLA runs them as fast."""
        edge_shape = self._layouts[members[0]].edge_shape
        read = (
            self._views[value.step]
            for step in members
            for value in step.inputs
            if value.step in self._views and self._is_joined(value, step)
        )
        gathers = {step: self._gathers[step] for step in read}
        sums = {step: self._sums[step] for step in members if step in self._sums}
        source, destination, fitting = _choose_ends(sums | gathers, edge_shape)
        gathers = {step: rows for step, rows in gathers.items() if step in fitting}
        sums = {step: rows for step, rows in sums.items() if step in fitting}

        steps = {step: self._layouts[step].axes for step in members if step not in self._sums}
        inside = {*steps, *sums}
        stored = [
            (value, axes)
            for step, axes in steps.items()
            for value in step.outputs
            if value in self._outputs or not inside.issuperset(self._users[value])
        ]
        saved = sum(map(_elements_moved, (*gathers, *sums)))
        if source[0] is None or 2 * sum(value.aval.size for value, _ in stored) >= saved:
            return None
        summed = {step: self._uses(step)[0] for step in sums}
        return Region(edge_shape, source, destination, steps, gathers, sums, summed, stored)

    def _add_feeders(self, region: Region) -> None:
        """Adds the wide steps that nothing else reads, and whatever lies between those and the region."""
        feeders = self._exclusive_feeders(region)
        num_edges, kept = math.prod(region.edge_shape), {*region.steps, *region.sums}
        for step in feeders:
            is_read = any(user in kept for value in step.outputs for user in self._users[value])
            has_constant = step.name == "dot_general" and any(map(self._is_constant, step.inputs))
            if is_read and (has_constant or step.outputs[0].aval.size >= WIDE * num_edges):
                kept.add(step)
        for step, axes in reversed(feeders.items()):
            makers = (value.step for value in step.inputs)
            if step in kept or any(
                each in region.steps and each.name != "broadcast_in_dim" for each in makers
            ):
                region.steps[step] = axes

    def _exclusive_feeders(self, region: Region) -> dict[Step, Axes]:
        """The steps that work edge by edge and are read by the region alone, from the last to the first."""
        feeders: dict[Step, Axes] = {}
        wanted: dict[Step, set[Axes]] = {}
        pending: list[int] = []

        def want(uses: Iterable[Use]) -> None:
            for value, axes in uses:
                if value.step in self._position and value.step not in self._layouts:
                    if value.step not in wanted:
                        heapq.heappush(pending, -self._position[value.step])
                    wanted.setdefault(value.step, set()).add(axes)

        members = {*region.steps, *region.sums}
        for member in members:
            want(self._uses(member))
        while pending:
            step = self._items[-heapq.heappop(pending)]
            assert isinstance(step, Step)
            axes, *others = wanted[step]
            users = [user for value in step.outputs for user in self._users[value]]
            if (
                not others
                and None not in axes
                and self._outputs.isdisjoint(step.outputs)
                and all(user in feeders or user in members for user in users)
                and self._may_join(step, region.edge_shape)
                and (found := self.follower(step, axes))
                and is_float(step.outputs[0].aval.dtype)
                and (not self._is_matrix_product(step, axes) or _widens(step))
            ):
                feeders[step] = axes
                want(zip(step.inputs, found, strict=True))
        return feeders

    def on_rows(self, scatter: Step, rows: Nodes) -> Region | None:
        """A scatter by a table outside any region, with the steps that make its terms, as a message."""
        terms, (result,) = scatter.inputs[2], scatter.outputs

        def includes(step: Step, axes: Axes) -> bool:
            is_as_wide = step.outputs[0].aval.size == terms.aval.size and step.name in (
                "mul",
                "neg",
                "reshape",
            )
            return step is scatter or is_as_wide or (step.name == "gather" and has_table(step))

        if not is_float(result.aval.dtype) or not self.follower(scatter, (0,)):
            return None
        _, steps = self.follower.collect([(result, (0,))], includes)
        if len(steps) < 2 or terms.aval.size < WIDE * rows[1]:
            return None
        return Region(result.shape[:1], rows, rows, dict(steps), {}, {}, {}, [(result, (0,))])

    def collect(self, region: Region, outputs: list[Use]) -> tuple[list[Use], list[tuple[Step, Axes]]]:
        """The message's inputs and steps. It repeats views, broadcasts and the arithmetic on constants."""

        def includes(step: Step, axes: Axes) -> bool:
            if step in self._views:
                return self._views[step] in region.gathers and self._layouts[step].axes == axes
            if {*axes} == {None}:
                return step in self._constants
            return region.steps.get(step) == axes or step.name == "broadcast_in_dim"

        return self.follower.collect(outputs, includes)


def _choose_ends(
    accesses: dict[Step, Rows | None], edge_shape: tuple[int, ...]
) -> tuple[Nodes, Nodes, set[Step]]:
    """The source and the destination, and those of the gathers and sums that a message can do there.

    A region may use more than two index arrays. It then keeps the two that move the most data, but first
    drops one with few rows, which is likely that of a batch's graphs.
    """
    dense_rows: Nodes = None, edge_shape[0]
    ends = {step: nodes_of(rows) if rows else dense_rows for step, rows in accesses.items()}
    traffic = collections.Counter[Nodes]()
    for step, nodes in ends.items():
        traffic[nodes] += _elements_moved(step)
    most_rows = max((count for _, count in traffic), default=0)
    chosen = sorted(traffic, key=lambda nodes: (nodes[1] * WIDE > most_rows, traffic[nodes]))[-2:]
    if not chosen or (len(edge_shape) == 2 and len(chosen) == 1):
        chosen.append(dense_rows)
    wrapping = {ends[step] for step, rows in accesses.items() if rows and rows.access.wraps}

    def fits(step: Step, rows: Rows | None) -> bool:
        """Where others wrap a negative index, a message can still fill or drop it, but not clip it."""
        if rows is None or rows.access.wraps or ends[step] not in wrapping:
            return ends[step] in chosen
        return ends[step] in chosen and rows.access.mode == "fill" and not rows.access.has_spare_rows

    fitting = {step for step, rows in accesses.items() if fits(step, rows)}
    is_summed = {ends[step] for step in fitting if step.name != "gather"}
    chosen.sort(key=lambda nodes: (nodes == dense_rows, nodes in is_summed))
    return chosen[0], chosen[-1], fitting


def _elements_moved(step: Step) -> int:
    """What a gather writes, or a sum reads."""
    return (step.outputs[0] if step.name == "gather" else step.inputs[-1]).aval.size


def _is_wide(rows: Rows) -> bool:
    return rows.width >= WIDE and rows.num_edges >= rows.access.num_rows


def _widens(step: Step) -> bool:
    return step.outputs[0].aval.size >= 2 * max(value.aval.size for value in step.inputs)


def _float_rows(step: Step) -> Rows | None:
    """The gather or the scatter, if a message can take it over."""
    try:
        rows = read_rows(step)
        if step.name != "gather":
            Target.of(rows)
    except NoMatch:
        return None
    is_list = len(rows.edge_shape) in (1, 2) and 1 not in rows.edge_shape
    return rows if is_list and is_float(rows.table.aval.dtype) else None
