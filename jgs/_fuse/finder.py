"""Divides the steps that work edge by edge into regions.

It goes through the program, and puts every such step off until something else needs its result. By then, all
that does not wait for that result has run. So the region that provides it also takes every sum and total that
shares its work, and stores what `storing` chooses for the steps that cannot run yet. A layer's radial MLP
thus joins that layer's message, and a gradient's message computes again what the forward pass did not keep.

Narrow steps, such as those on an edge's geometry, stay in XLA unless they lie between wide ones.
"""

import heapq
from collections.abc import Callable, Container, Iterable

from jgs._compiler.products import Scope
from jgs._compiler.program import Step, Value
from jgs._fuse.indexing import Rows
from jgs._fuse.labels import Item, Labels
from jgs._fuse.regions import Nodes, Region, choose_ends, elements_moved
from jgs._fuse.storing import values_to_store


class Finder:
    """A value is *done* when XLA can read it, and a step is *ready* when a region could compute it.

    A `compared` value is computed once, since its last bit matters. `accepts` can refuse a region.
    `scope` has the matrix products that the kernels run.
    """

    def __init__(
        self,
        items: list[Item],
        outputs: Iterable[Value],
        labels: Labels,
        compared: Container[Value],
        accepts: Callable[[Region], bool],
        scope: Scope | None,
    ) -> None:
        self._items, self._outputs, self._labels = items, list(outputs), labels
        self._compared, self._accepts, self._scope = compared, accepts, scope
        self._position = {item: position for position, item in enumerate(items)}
        self._joined = {item: labels.joined(item) for item in items}
        self._wide = labels.wide_steps(items)
        self._leaving = {*self._outputs} | {
            value for item in items for value in item.inputs if value not in self._joined[item]
        }
        self._pending = {value for item in items for value in item.outputs}  # What is not done.
        self._ready, self._ran = set[Step](), set[Item]()
        self._seen, self._computed = set[Step](), set[Step]()  # What earlier regions could compute, and did.
        self._stored = set[Value]()  # What regions have written to memory.
        self._gathered = set[Value]()  # The results of gathers, and views of those.
        self._last_accesses: dict[tuple[int, ...], dict[Step, Rows | None]] = {}
        self._pairs: dict[frozenset[Nodes], tuple[Nodes, Nodes]] = {}
        self._order: list[Item | Region] = []

    def schedule(self) -> list[Item | Region]:
        """The regions and the items that XLA may have to run, in an order in which they can."""
        self._advance(self._items)
        for item in self._items:
            for value in item.inputs:
                if value not in self._joined[item]:
                    self._provide(value)
            if item not in self._ran and item not in self._labels.layouts:
                self._advance(self._run([item]))
        for value in self._outputs:
            self._provide(value)
        return self._order

    def _run(self, items: Iterable[Item]) -> list[Item]:
        """Leaves the items to XLA, and returns their users."""
        users = list[Item]()
        for item in items:
            # What a region has stored must not be made again, where it could round otherwise.
            if item not in self._ran and not (item.outputs and self._stored.issuperset(item.outputs)):
                self._ran.add(item)
                self._order.append(item)
                users += self._finish(item.outputs)
        return users

    def _finish(self, values: list[Value]) -> list[Item]:
        self._pending.difference_update(values)
        return [user for value in values for user in self._labels.users[value]]

    def _advance(self, items: Iterable[Item]) -> None:
        """Runs what needs no region, and notes what has become ready, from these items on."""
        labels, waiting = self._labels, sorted({self._position[item] for item in items})
        while waiting:
            item = self._items[heapq.heappop(waiting)]
            joined, missing = self._joined[item], self._pending.intersection(item.inputs)
            if item in self._ran or any(
                each not in joined or each.step not in self._ready for each in missing
            ):
                continue
            users = list[Item]()
            if not isinstance(item, Step) or item not in labels.layouts:
                users = [] if isinstance(item, Step) and item.equation.effects else self._run([item])
            else:
                reads_gather = item in labels.gathers or not self._gathered.isdisjoint(joined)
                if not missing and (labels.is_view(item) or not (reads_gather or item in self._wide)):
                    users = self._run([item])
                    self._gathered.update(item.outputs if reads_gather else ())
                elif item not in self._ready and not labels.is_sink(item):
                    users = [user for value in item.outputs for user in labels.users[value]]
                self._ready.add(item)
            for user in users:
                heapq.heappush(waiting, self._position[user])

    def _is_open(self, value: Value) -> bool:
        """Whether a region computes the value instead of loading it. It repeats gathers and wide views."""
        if value in self._stored or value.step is None:
            return False
        is_wide_view = value.step in self._wide and self._labels.is_view(value.step)
        return value in self._pending or value in self._gathered or is_wide_view

    def _behind(self, steps: Iterable[Step], follows: Callable[[Value], bool]) -> list[Step]:
        """These steps and their ancestors in order, going back through the operands that pass `follows`."""
        found = list(seen := dict.fromkeys(steps))
        for step in found:
            for value in filter(follows, self._joined[step]):
                if value.step and value.step not in seen:
                    seen[value.step] = None
                    found.append(value.step)
        return sorted(found, key=self._position.__getitem__)

    def _provide(self, value: Value) -> None:
        """Schedules regions and steps until the value is done."""
        while value in self._pending and value.step:
            steps = self._behind([value.step], self._pending.__contains__)
            wide = [step for step in steps if step in self._wide and step.name != "broadcast_in_dim"]
            if not wide:
                self._advance(self._run(steps))
                return
            read = {value, *(each for step in steps for each in step.inputs)} & self._pending
            self._flush(wide[-1], [each for each in wide[-1].outputs if each in read])

    def _around(self, step: Step) -> list[Step]:
        """The ready steps that share work with this one and are still of use, in order."""
        found = list(seen := {step: None})
        for member in found:
            makers = (value.step for value in self._joined[member] if self._is_open(value))
            shared = (each for each in member.outputs if each in self._pending or each in self._gathered)
            users = (
                user for each in shared for user in self._labels.users[each] if each in self._joined[user]
            )
            for other in (*makers, *users):
                if isinstance(other, Step) and other in self._ready and other not in seen:
                    seen[other] = None
                    found.append(other)
        useful, read = list[Step](), set[Value]()
        for member in sorted(found, key=self._position.__getitem__, reverse=True):
            if not read.isdisjoint(member.outputs) or any(map(self._is_awaited, member.outputs)):
                useful.append(member)
                read.update(filter(self._is_open, self._joined[member]))
        return useful[::-1]

    def _is_awaited(self, value: Value) -> bool:
        if value not in self._pending or value.step is None:
            return False
        is_result = value in self._leaving or self._labels.is_sink(value.step)
        return is_result or any(user not in self._ready for user in self._labels.users[value])

    def _flush(self, step: Step, wanted: list[Value]) -> None:
        """Makes one region, or leaves its steps to XLA. Either way its `wanted` results are then done."""
        around = self._around(step)
        wide = (each for each in around if each in self._wide and each.name != "broadcast_in_dim")
        steps = self._behind(wide, self._is_open)
        sinks = list(filter(self._labels.is_sink, steps))
        results = [value for each in steps if each not in sinks for value in each.outputs]
        leaving = [
            each for each in results if each in self._pending and (each in self._leaving or each in wanted)
        ]
        read_by_narrow = {value for each in {*around} - {*steps} for value in each.inputs} & self._pending
        later = {each for each in results if each in read_by_narrow or self._is_awaited(each)} - {*leaving}

        def needed_for(stored: list[Value]) -> list[Step]:
            return self._behind([*sinks, *(value.step for value in stored if value.step)], self._is_open)

        stored = leaving
        for _ in range(2 if later else 0):  # The second choice knows what the first has added to the region.
            stored = leaving + self._to_store(steps, set(needed_for(stored)), {*leaving}, later)
        self._seen.update(steps)
        region = self._region(needed_for(stored), stored, leaving)
        if region is None or not self._accepts(region):
            return self._advance(self._run(needed_for(leaving)))
        self._order.append(region)
        self._computed.update(region.steps)
        self._stored.update(value for value, _ in region.stored)
        self._ran.update(region.sums, region.totals)
        made = [value for value, _ in region.stored]
        made += [each.outputs[0] for each in sinks if each in self._ran]
        return self._advance(self._finish(made) + self._run(sinks))

    def _to_store(
        self, steps: list[Step], now: set[Step], leaving: set[Value], later: set[Value]
    ) -> list[Value]:
        """What the region should store for the `later` values, if it runs the steps `now` in any case."""
        # Earlier regions have provided for what follows from their steps alone.
        new = self._after(steps, ({*steps} - self._seen) | (now - self._computed))
        rounded = self._after(steps, {step for step in now if not self._labels.is_view(step)})
        once = {step for step in rounded if any(value in self._compared for value in step.outputs)}
        wanted = [value for step in steps if step in new for value in step.outputs if value in later]

        def is_open(value: Value) -> bool:
            return value not in leaving and self._is_open(value)

        chosen = values_to_store(self._labels, steps, is_open, now, once, wanted, self._scope)
        return [value for value in chosen if value in self._pending]

    def _after(self, steps: list[Step], found: set[Step]) -> set[Step]:
        """Adds the steps that follow from those found."""
        for step in steps:
            if any(value.step in found for value in self._joined[step]):
                found.add(step)
        return found

    def _region(self, steps: list[Step], stored: list[Value], leaving: list[Value]) -> Region | None:
        """None if XLA would move no more bytes than the region."""
        labels, edge_shape = self._labels, self._labels.layouts[steps[0]].edge_shape
        gathers = {step: labels.gathers[step] for step in steps if step in labels.gathers}
        sums = {step: labels.sums[step] for step in steps if step in labels.sums}
        # Without gathers or sums, the steps can run on any graph with these edges.
        accesses = sums | gathers or self._last_accesses.get(edge_shape, {})
        source, destination, fitting = choose_ends(accesses, edge_shape)
        self._last_accesses[edge_shape] = accesses
        # A gradient sums where the forward pass gathers. With the ends named alike, the two share their sort.
        source, destination = self._pairs.setdefault(frozenset((source, destination)), (source, destination))
        others = [
            step.inputs[-1] for step in sums if step not in fitting and step.inputs[-1] in self._pending
        ]
        members = [step for step in steps if step not in gathers and step not in sums]
        region = Region(
            edge_shape,
            source,
            destination,
            {step: labels.layouts[step].axes for step in members},
            [
                (value, labels.layouts[value.step].axes)
                for value in dict.fromkeys(stored + others)
                if value.step
            ],
            {step: rows for step, rows in gathers.items() if step in fitting},
            {step: rows for step, rows in sums.items() if step in fitting},
            [step for step in members if step in labels.totals],
            [
                step
                for step in members
                if labels.matrix_of(step) and self._gathered.issuperset(self._joined[step] or [None])
            ],
        )
        # XLA passes over an array for each gather, product and reduction, and twice for the atomics of a sum.
        passes = (step for step in members if step.name == "dot_general" or step.name.startswith("reduce_"))
        saved = sum(map(elements_moved, (*region.gathers, *region.sums, *region.sums)))
        saved += sum(value.aval.size for step in passes for value in self._joined[step])
        is_lone = all(map(labels.is_view, members)) and not (region.gathers and region.sums)
        written = sum(value.aval.size for value in leaving + others)
        return None if source[0] is None or is_lone or saved <= written else region
