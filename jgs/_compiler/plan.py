"""Divides a message between XLA and kernels.

XLA runs the steps that no kernel can, such as large matrix products. All the steps between two of those are
one *stage*, whose kernels store what XLA needs next. The mesh message

    update = layer_norm(silu(h + x[source]) @ W)

has two: one stores `silu(h + x[source])`, and the other loads the product and sums its norm. A step runs
either in XLA or in kernels, so a value is never rounded in two ways.

A kernel walks the edges by one end, and can only sum at that end. Sums at the other end take a second kernel,
which computes their terms again, loads them, or loads a few numbers from which they follow, such as
attention's weights. The plan takes whichever moves the fewest bytes.
"""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jgs._compiler import cuda_batches, heads, softmax, totals
from jgs._compiler.analysis import LARGEST_VALUE, MATRIX_PRODUCT, Analysis
from jgs._compiler.costs import INSTRUCTION_COST, cost
from jgs._compiler.kernel import Kernel, Output, results_of
from jgs._compiler.message import ENDS, Message, Place
from jgs._compiler.moves import is_move
from jgs._compiler.operations import is_kernel_type
from jgs._compiler.printing import Printer
from jgs._compiler.products import OuterSum, Product, Scope, as_outer_sum, contracted_size, count_terms
from jgs._compiler.program import Step, Value, ancestors, reads
from jgs._compiler.scheduling import scheduled
from jgs._compiler.unrolling import NARROWEST, TooLong, Unroller
from jgs._structure.dtypes import accumulator

_SECTOR = 32  # The fewest bytes that memory moves.
# More sums over channels than this are a matrix product in disguise, and take many seconds to compile.
_MOST_REDUCTIONS = 100
_MANY_SUMS = 32  # So many sums over channels are stored for a later stage, rather than computed again.
# After so many steps have turned out too long, XLA gets all the others too.
_MOST_ATTEMPTS = 6
_TOO_LONG = "it would take too many operations in a kernel"
_REPEATED = "several kernels would each compute this matrix product"
_TOO_LARGE = "this matrix product would leave its kernel too few registers or too little shared memory"
_SHORT_ROWS = "the nodes have too few edges to fill a kernel's batches for this matrix product"
# Makes an unroller that loads these further values.
_Unroll = Callable[[tuple[Value, ...]], Unroller]


class Setting(NamedTuple):
    """All that a plan knows of the machine and the graph."""

    for_gpu: bool  # A GPU may store a sum's terms for each edge where nothing else needs them stored.
    has_short_rows: bool = False  # As in `Edges`.
    in_tiles: bool = False  # A few edges at a time must not pass over all nodes to make a total.


@dataclasses.dataclass
class Plan:
    analysis: Analysis
    kernels: list[Kernel]  # In the order in which they run.
    left: dict[Step, str]  # The steps that XLA runs for each edge, with the reason.
    traffic: int  # The elements of each edge that pass through memory between the kernels and XLA's steps.

    @property
    def cost(self) -> float:
        """What one edge takes, in bytes that stream through memory."""
        moved = (value for step in self.left for value in (*step.inputs, *step.outputs))
        in_xla = sum(
            value.aval.size * value.aval.dtype.itemsize for value in moved if value in self.analysis.varying
        )
        return in_xla + sum(map(cost, self.kernels))


@functools.lru_cache(256)
def make_plan(message: Message, setting: Setting) -> Plan:
    """Kernels run the matrix `products` that fit them, unless leaving all to XLA costs less."""
    for_gpu = setting.for_gpu
    plan = _plan(message, Analysis(message, Scope(for_gpu)), setting)
    products = [each for kernel in plan.kernels for each in kernel.products]
    outer_sums = [each for kernel in plan.kernels for each in kernel.outer_sums]
    is_repeated = len(set(products)) < len(products)
    if not (products or outer_sums) or not (is_repeated or for_gpu):
        return plan
    other = _plan(message, Analysis(message), setting)
    # `other.cost` leaves out the rows that a matrix's gradient reads on a GPU, and the arithmetic on a CPU.
    read = sum(4 * row.aval.size for each in outer_sums for row in each.rows)
    more = read if for_gpu else count_terms(set(products), outer_sums) * INSTRUCTION_COST
    if for_gpu and setting.has_short_rows:
        reason = _SHORT_ROWS
    elif for_gpu and not all(cuda_batches.choose(Printer(each)) for each in plan.kernels if each.operands):
        reason = _TOO_LARGE
    elif plan.cost > other.cost + more:
        reason = _REPEATED if is_repeated else MATRIX_PRODUCT
    else:
        return plan
    return dataclasses.replace(
        other, left=other.left | {each.step: reason for each in products if each.step in other.left}
    )


def _plan(message: Message, analysis: Analysis, setting: Setting) -> Plan:
    """Tries all `heads` in one vector first. Then it gives XLA one step after another until the rest fits."""
    steps = [step for step in analysis.program.steps if step.outputs[0] in analysis.varying]

    def attempt(left: dict[Step, str], depths: dict[Value, int]) -> Plan:
        mixing = heads.projections(analysis, depths) if depths else []
        projections = {step: analysis.as_product(step) for step in mixing}
        left = {step: MATRIX_PRODUCT for step, product in projections.items() if not product} | left
        fitting = analysis.products | projections
        products = {step: product for step in steps if step not in left and (product := fitting.get(step))}
        planners = [_Planner(message, analysis, steps, left, products)]
        if first := planners[0].stage_for_ends():
            planners.append(_Planner(message, analysis, steps, left, products, first))
        plans = (planner.plan(setting, depths) for planner in planners)
        return min(plans, key=lambda plan: plan.cost)

    left = {step: reason for step in steps if (reason := analysis.obstacle(step))}
    if depths := heads.depths_of(steps, analysis.program.outputs if message.join == "softmax" else []):
        with contextlib.suppress(TooLong):
            plan = attempt(left, depths)
            if heads.stay_joined(plan.kernels):
                return plan
    for _ in range(_MOST_ATTEMPTS):
        try:
            return attempt(left, {})
        except TooLong as error:
            if error.args[0] is None or error.args[0] in analysis.pinned:
                break
            left[error.args[0]] = _TOO_LONG
    with contextlib.suppress(TooLong):  # XLA would round a pinned step otherwise than another pass's kernel.
        return attempt({step: _TOO_LONG for step in steps if step not in analysis.pinned} | left, {})
    return attempt(dict.fromkeys(steps, _TOO_LONG) | left, {})


def _is_many_channel_sums(step: Step) -> bool:
    """A sum of a few long vectors is not: it joins no channels, and is cheaper to repeat than to store."""
    result = step.outputs[0].aval
    terms = contracted_size(step) if step.name == "dot_general" else step.inputs[0].aval.size // result.size
    return result.size >= _MANY_SUMS and terms >= max(result.shape)


@dataclasses.dataclass
class _Stage:
    """What one stage's kernels give. A total is a sum over all edges, so it can pass through either end."""

    sums: dict[Place, list[Value]] = dataclasses.field(default_factory=lambda: {end: [] for end in ENDS})
    stores: list[Value] = dataclasses.field(default_factory=list)
    totals: list[Value] = dataclasses.field(default_factory=list)
    outer_sums: list[OuterSum] = dataclasses.field(default_factory=list)


class _Planner:
    def __init__(
        self,
        message: Message,
        analysis: Analysis,
        steps: list[Step],
        left: dict[Step, str],
        products: dict[Step, Product],
        first: int = 0,
    ) -> None:
        """XLA runs the steps in `left`. What is read at the ends waits for the stage `first`."""
        self._analysis, self._left, self._steps = analysis, left, steps
        self._inside, self._join = set(steps) - left.keys(), message.join
        self._products, self._unrolled = products, self._inside - products.keys()
        results = zip(analysis.outputs, message.opened.outputs, strict=True)
        self._types = {key: result.aval.dtype for key, result in results if analysis.outputs.count(key) == 1}
        # What kernels must store for XLA to have a value, and the first stage that can compute or load it.
        self._stored_for = collections.defaultdict[Value, list[Value]](list)
        self._at_ends = [value for value, place in analysis.inputs.items() if place in ENDS]
        self._stage = collections.Counter(dict.fromkeys(self._at_ends, first))
        for step in steps:
            is_inside = step in self._inside
            stage = max(
                self._stage[each] + bool(self._stored_for[each] and not is_inside) for each in step.inputs
            )
            for value in step.outputs:
                self._stage[value] = stage
                self._stored_for[value] = self._to_store(step, value) if is_inside else []

    def stage_for_ends(self) -> int:
        """The stage for which reading the ends should wait, or 0 if waiting would change nothing.

        In the gradient of `x[s] * mlp(r)`, the cotangent of `mlp(r)` could be computed at once, but that of
        `x` only after XLA has run the MLP. If both wait for it, the ends are read once rather than twice.
        """
        reached, met, earliest = set(self._at_ends), 0, math.inf
        for step in self._steps:
            if not reached.isdisjoint(step.inputs):
                reached.update(step.outputs)
                met = max([met, *(self._stage[each] for each in step.inputs if each not in reached)])
                earliest = min(earliest, self._stage[step.outputs[0]] if step in self._left else math.inf)
        return met if earliest <= met else 0

    def _to_store(self, step: Step, value: Value) -> list[Value]:
        """XLA fuses a move or a cast into the step that reads it, so the kernel stores what comes before."""
        before = [each for operand in step.inputs for each in self._stored_for[operand]]
        only_moves = is_move(step, self._analysis.constants)
        if not before and (only_moves or step.name == "convert_element_type"):
            return []
        keeps_all = only_moves and len(step.inputs) == 1 and value.aval.size >= step.inputs[0].aval.size
        return before if keeps_all else [value]

    def _from_sums(self, steps: list[Step], counts: Callable[[Step], bool] = lambda step: True) -> set[Value]:
        """The results of the sums that are far narrower than their terms, and what follows elementwise."""
        found = set[Value]()
        for step in (each for each in steps if each in self._unrolled):
            size, most = step.outputs[0].aval.size, max(each.aval.size for each in step.inputs)
            reduces = step.name in ("dot_general", "reduce_sum") and size <= most // NARROWEST
            if (reduces and counts(step)) or (size == most and not found.isdisjoint(step.inputs)):
                found.update(step.outputs)
        return found

    def _can_sum(self, value: Value) -> bool:
        together = self._analysis.program.outputs if self._join == "softmax" else [value]
        return all(
            is_kernel_type(each.aval.dtype) and each.aval.size <= LARGEST_VALUE for each in together
        ) and self._analysis.bulky.isdisjoint(together)

    def plan(self, setting: Setting, depths: dict[Value, int]) -> Plan:
        analysis, in_tiles = self._analysis, setting.in_tiles
        sums = [(value, place) for value, place in analysis.outputs if place in ENDS and self._can_sum(value)]
        kept = [value for value, place in analysis.outputs if place == "edge"]
        read = [value for value, place in analysis.outputs if place in ENDS and not self._can_sum(value)]
        shared = [value for value, place in analysis.outputs if place == "shared"]
        summed, looked_up, outers = totals.needs(analysis, shared)
        outer_sums = {step: outer for step in outers if (outer := self._as_outer_sum(step))}
        read += looked_up + [value for step in outers if step not in outer_sums for value in step.inputs]
        factors = [value for step in outer_sums for value in step.inputs]
        needed = ancestors(analysis.program, [*(value for value, _ in sums), *kept, *read, *summed, *factors])
        left = {step: self._left[step] for step in needed if step in self._left}
        operands = [each for step in left for value in step.inputs for each in self._stored_for[value]]

        # A stage whose results XLA does not wait for joins the next one.
        numbers = sorted({self._stage[each] for each in operands} | {max(self._stage.values(), default=0)})
        stages = {number: _Stage() for number in numbers}

        def stage_of(value: Value) -> _Stage:
            return stages[next(number for number in numbers if number >= self._stage[value])]

        stores = [*operands, *(each for value in read for each in self._stored_for[value])]
        many = self._from_sums(self._steps, _is_many_channel_sums)
        stores += [
            value
            for step in needed
            for value in step.inputs
            if value in many and stage_of(value) is not stage_of(step.outputs[0])
        ]
        for value in dict.fromkeys([*stores, *(value for value in kept if self._stored_for[value])]):
            stage_of(value).stores.append(value)
        for value, end in dict.fromkeys(sums):
            (stages[numbers[-1]] if self._join == "softmax" else stage_of(value)).sums[end].append(value)
        for value in dict.fromkeys(value for value in summed if self._stored_for[value]):
            stage = stage_of(value)
            (stage.stores if in_tiles else stage.totals).append(value)
            for end in ENDS:
                self._types.pop((value, end), None)
        for step, outer_sum in outer_sums.items():
            stage_of(max(step.inputs, key=self._stage.__getitem__)).outer_sums.append(outer_sum)

        kernels, private = list[Kernel](), analysis.private()

        def unroll(loaded: tuple[Value, ...]) -> Unroller:
            stored = {*loaded, *(output.value for kernel in kernels for output in kernel.stores)}
            return Unroller(self._unrolled, analysis.constants, stored, private, depths, analysis.pinned)

        for stage in stages.values():
            ways = self._ways(stage, functools.cache(unroll), sums, setting)
            kernels += map(scheduled, min(ways, key=lambda way: way[0])[1])

        moved = {value for step in left for value in (*step.inputs, *step.outputs)}
        moved.update(read, stores, summed if in_tiles else ())
        traffic = sum(value.aval.size for value in moved if value in analysis.varying - analysis.bulky)
        return Plan(analysis, kernels, left, traffic)

    def _as_outer_sum(self, step: Step) -> OuterSum | None:
        """None unless a kernel can add it up, and that spares storing one of its operands."""
        scope, spares = self._analysis.scope, any(self._stored_for[each] for each in step.inputs)
        return as_outer_sum(step, scope) if scope and spares else None

    def _ways(
        self, stage: _Stage, unroll: _Unroll, all_sums: list[tuple[Value, Place]], setting: Setting
    ) -> Iterator[tuple[float, list[Kernel]]]:
        """The cost and the kernels for each choice of the end that stores, and of what the other loads."""
        for main, other in (ENDS[::-1], ENDS):
            # A total passes through an array on the nodes. With few edges, that must not dwarf the sums.
            room = (
                4 * sum(value.aval.size for value, end in all_sums if end == main)
                if setting.has_short_rows
                else math.inf
            )
            on_nodes = [value for value in stage.totals if value.aval.size <= room and self._can_sum(value)]
            sums = list(dict.fromkeys(stage.sums[main] + on_nodes))
            stores = stage.stores + [
                value for value in stage.totals if value not in (*on_nodes, *stage.sums[other])
            ]
            # Storing a value for the other end only pays if it is narrower than the rows that it replaces.
            widest = max(
                (each.aval.size for each, at in self._analysis.inputs.items() if at == main), default=0
            )
            terms = [value for value in stage.sums[other] if self._stored_for[value]]
            behind = filter(None, map(self._products.get, ancestors(self._analysis.program, terms)))
            # If XLA ran such a product, as much would be stored in any case.
            if is_costly := any(each.is_wide or setting.for_gpu for each in behind):
                widest = sum(each.aval.size for each in terms) + 1
            elif not setting.for_gpu:
                terms = []
            choices: list[tuple[list[Value], list[Value]]] = [
                ([], []),
                (terms, []),
                ([], self._scores(stage.sums[other])),
            ]
            for index, (terms, scores) in enumerate(choices[: 3 if self._join == "add" else 1]):
                if index and not 0 < sum(each.aval.size for each in terms + scores) < widest:
                    continue
                stored = list(dict.fromkeys(stores + terms + scores))
                kernels = [
                    self._kernel(unroll(()), main, sums, stored, [], stage.outer_sums),
                    self._kernel(unroll(tuple(scores)), other, stage.sums[other], [], stored, []),
                ]
                kernels = [each for each in kernels if each.outputs]
                # These are read back in another order, from an array that no cache holds.
                scattered = sum(
                    max(each.aval.size * each.aval.dtype.itemsize, _SECTOR)
                    for each in stored
                    if each not in stores
                )
                yield scattered * (not (is_costly and setting.for_gpu)) + sum(map(cost, kernels)), kernels

    def _scores(self, sums: list[Value]) -> list[Value]:
        """The last narrow values on the way from a sum over channels to these sums."""
        program = self._analysis.program
        narrow = self._from_sums(ancestors(program, sums))
        read = [*sums, *reads(program, sums, narrow)]
        return list(
            dict.fromkeys(each for value in read if value in narrow for each in self._stored_for[value])
        )

    def _kernel(
        self,
        unroller: Unroller,
        end: Place,
        sums: list[Value],
        stores: list[Value],
        loaded: list[Value],
        outer_sums: list[OuterSum],
    ) -> Kernel:
        if sums and self._join == "softmax":
            summed = softmax.outputs(unroller, sums)
        else:
            summed = [
                Output(
                    value,
                    self._types.get((value, end), value.aval.dtype),
                    unroller.strips_in_memory(value) if value in loaded else self._strips(unroller, value),
                )
                for value in sums
            ]
        stored = [Output(value, value.aval.dtype, self._strips(unroller, value)) for value in stores]
        kernel = Kernel(unroller.operations, end, {}, summed, stored, self._join, outer_sums=outer_sums)
        self._add_products(kernel, unroller, {*loaded, *unroller.loaded})
        make, results = kernel.operations, {each.result for each in kernel.products}
        needed = make.needed_by(results_of(kernel.outputs))
        reducing = collections.Counter(make.steps[each] for each in needed if make[each].name == "across")
        if reducing.total() > _MOST_REDUCTIONS:
            [(step, _)] = reducing.most_common(1)
            raise TooLong(step if step in self._inside else None)
        for value in (each for each in make.loaded_by(needed) if each not in results):
            kernel.places[value] = "edge" if value in loaded else self._analysis.place_of(value)
        return kernel

    def _add_products(self, kernel: Kernel, unroller: Unroller, in_memory: set[Value]) -> None:
        """Adds the products whose results the kernel loads, and the rows that it has to multiply."""
        make, needed, loads = kernel.operations, set[int](), set[Value]()

        def include(rows: list[Value], outputs: list[Output]) -> None:
            for row in rows:
                if all(row is not each.value for each in kernel.operands):
                    kernel.operands.append(
                        Output(row, accumulator(row.aval.dtype), self._strips(unroller, row))
                    )
            new = make.needed_by(results_of(outputs + kernel.operands), needed)
            needed.update(new)
            loads.update(make.loaded_by(new))

        if self._products or kernel.outer_sums:
            include([row for each in kernel.outer_sums for row in each.rows], kernel.outputs)
        for product in reversed(self._products.values()):
            if product.result in loads and product.result not in in_memory:
                kernel.products.insert(0, product)
                include([product.row], [])

    def _strips(self, unroller: Unroller, value: Value) -> list[tuple[range, int]]:
        try:
            return unroller.strips(value)
        except TooLong as error:
            raise TooLong(error.args[0] or (value.step if value.step in self._inside else None)) from None
