"""Assigns each operation of a CPU kernel to a loop over channels, and each loop to a phase.

One loop holds all that it can, so that values stay in registers. A reduction or a call to the C library
begins a new one. A vector that repeats a number for each of its `heads` is held as those numbers, and has
shorter loops of its own. So `exp((q * k).sum(-1))[:, None] * v`, with 8 heads of 16, becomes

    128 turns: q * k;  the sums within heads  |  8 turns: exp  |  128 turns: the product with v

Each of these waits for the one before. So a short kernel is cut into *phases*, as the bars show, and takes a
few edges through one phase before it begins the next. The processor then overlaps those edges.

A phase also ends where a matrix product takes those edges together (`levels`).
"""

import collections
import dataclasses

from jgs._compiler.kernel import results_of
from jgs._compiler.levels import levels_of
from jgs._compiler.operations import RULES
from jgs._compiler.printing import Printer, Write

REDUCING = ("across", "within")
# GCC's time grows faster than a loop's length, so a longer kernel is divided into short loops.
_MOST_IN_ONE_LOOP, _OPERATIONS_PER_LOOP = 1800, 200
# A longer kernel has enough independent work within one edge. Wider rows would leave the first-level cache.
_LONGEST_IN_PHASES, _WIDEST_IN_PHASES = 160, 512
_RANKS_PER_LEVEL = 1 << 20


@dataclasses.dataclass
class Loop:
    level: int
    length: int  # Scalars have 1, and reductions 0.
    repeat: int  # The channels for which each turn stands.
    numbers: list[int] = dataclasses.field(default_factory=list)
    writes: list[Write] = dataclasses.field(default_factory=list)


class Loops:
    def __init__(self, printer: Printer) -> None:
        self._printer, self._operations = printer, printer.operations
        earliest, self.product_levels = levels_of(printer.kernel)
        self._ranks, has_phases = self._assign_ranks(self._assign_levels(earliest)), self._has_phases()
        if has_phases:
            self._put_off_narrow_work()
        made = [
            number
            for number in printer.order
            if self._operations[number].name != "constant" and not self.is_read_again(number)
        ]
        self.before = self._gather([each for each in made if each in printer.fixed], [])  # Once for a row.
        loops = self._gather(
            [each for each in made if each not in printer.fixed],
            [write for write in printer.writes if not write.is_running],
        )
        self.phases: list[list[Loop]] = [[]]
        for loop in loops:
            if self.phases[-1] and ((has_phases and loop.length) or loop.level > self.phases[-1][0].level):
                self.phases.append([])
            self.phases[-1].append(loop)
        # The vectors that are read outside the loop that computes them.
        read = (each for loop in self.before + loops for each in self.read_by([loop]))
        self.kept = {each for each in read if self._operations[each].width > 1}
        self.has_batches = len(self.phases) > 1 or bool(printer.operands)
        # What a batch's phases get from earlier ones, or from the loops before them.
        self.passed = {each for phase in self.phases if self.has_batches for each in self.read_by(phase)}

    def is_read_again(self, number: int) -> bool:
        """A vector's plain load is just made in each loop that needs it."""
        operation = self._operations[number]
        return operation.name == "load" and not operation.operands and operation.width > 1

    def operands_of(self, loops: list[Loop]) -> list[int]:
        found = [
            each for loop in loops for number in loop.numbers for each in self._operations[number].operands
        ]
        return list(dict.fromkeys(found + [write.number for loop in loops for write in loop.writes]))

    def read_by(self, loops: list[Loop]) -> list[int]:
        """The values that these loops get from others."""
        inside = {number for loop in loops for number in loop.numbers}
        return [
            each
            for each in self.operands_of(loops)
            if each not in inside
            and not self.is_read_again(each)
            and self._operations[each].name != "constant"
        ]

    def _has_phases(self) -> bool:
        operations = [
            self._operations[each] for each in self._printer.order if each not in self._printer.fixed
        ]
        waits = any(each.name in ("within", "running") for each in operations) or any(
            self._operations[operand].name == "across" for each in operations for operand in each.operands
        )
        return (
            waits
            and len(operations) <= _LONGEST_IN_PHASES
            and max(each.width for each in operations) <= _WIDEST_IN_PHASES
        )

    def _calls_library(self, number: int) -> bool:
        operation = self._operations[number]
        rule = RULES.get(operation.name)
        return (
            operation.width > 1
            and rule is not None
            and (not rule.is_vectorized or (rule.cost > 12 and operation.dtype.itemsize == 8))
        )

    def _assign_levels(self, earliest: dict[int, int]) -> dict[int, int]:
        """What is not written waits for its first reader."""
        never = len(self._printer.kernel.products)
        levels = {write.number: earliest[write.number] for write in self._printer.writes}
        for number in reversed(self._printer.order):
            for each in self._operations[number].operands:
                levels[each] = min(levels.get(each, never), levels[number])
        return {number: level * (number not in self._printer.fixed) for number, level in levels.items()}

    def _assign_ranks(self, levels: dict[int, int]) -> dict[int, int]:
        """Loops run by rising rank, and the shorter first. Those of an odd rank call the C library."""
        ranks: dict[int, int] = {}
        order, fixed = self._printer.order, self._printer.fixed
        share = _OPERATIONS_PER_LOOP if len(order) > _MOST_IN_ONE_LOOP else len(order)
        for position, number in enumerate(order):
            operation, first = self._operations[number], levels[number] * _RANKS_PER_LEVEL
            earlier = [ranks[each] for each in operation.operands if (each in fixed) == (number in fixed)]
            rank = max([first, *earlier]) + (operation.name in REDUCING)
            if operation.width > 1 and number not in fixed and not self.is_read_again(number):
                rank = max(rank, first + 2 * (position // share))
            ranks[number] = rank + (operation.width > 1 and rank % 2 != self._calls_library(number))
        return ranks

    def _put_off_narrow_work(self) -> None:
        """What is computed for each head joins the loop that reads it, and so needs no phase of its own."""
        repeats, readers = self._printer.repeats, collections.defaultdict[int, list[int]](list)
        held = self._printer.fixed | set(results_of(self._printer.kernel.operands))
        for number in reversed(self._printer.order):
            is_free = repeats[number] > 1 and number not in held and self._ranks[number] % 2 == 0
            reduces = any(self._operations[each].name in REDUCING for each in (number, *readers[number]))
            if is_free and readers[number] and not reduces:
                self._ranks[number] = min(self._ranks[each] for each in readers[number]) // 2 * 2
            for each in self._operations[number].operands:
                readers[each].append(number)

    def _gather(self, numbers: list[int], writes: list[Write]) -> list[Loop]:
        found = collections.defaultdict[tuple[int, int, int], tuple[list[int], list[Write]]](lambda: ([], []))
        for number in numbers:
            operation, repeat = self._operations[number], self._printer.repeats[number]
            shape = (0, 1) if operation.name in REDUCING else (operation.width // repeat, repeat)
            found[self._ranks[number], *shape][0].append(number)
        for write in writes:
            rank = 0 if write.number in self._printer.fixed else self._ranks[write.number]
            found[rank + rank % 2, len(write.elements), write.width // len(write.elements)][1].append(write)
        return [
            Loop(rank // _RANKS_PER_LEVEL, length, repeat, *contents)
            for (rank, length, repeat), contents in sorted(found.items())
        ]
