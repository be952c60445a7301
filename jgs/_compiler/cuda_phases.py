"""Assigns each operation of a GPU kernel to one of the three phases that `cuda` describes.

In `out = (w * cos(r)) * x[source]` with a scalar `r`, phase 1 computes `cos(r)` and *stages* it, and phase 2
the products. The gradient of `r` is `-sin(r) * sum(g * w * x[source])`: phase 2 leaves that sum for each
warp, and phase 3 finishes it.
"""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np

from jgs._compiler.cuda_layout import WARP, Layout, Part, power_of_two
from jgs._compiler.kernel import Output, results_of
from jgs._compiler.levels import Levels
from jgs._compiler.operations import RULES
from jgs._compiler.printing import Printer, Write

# More shared memory for each warp would leave an SM fewer warps than its registers do.
_SHARED_PER_WARP, _SHARED_PER_BLOCK = 6 << 10, 40 << 10
# The same for a block with matrix products, which need most of it.
_SHARED_BESIDE_PRODUCTS = 24 << 10
# Reading a staged scalar takes about as long as this many instructions.
_STAGING_COST = 2
# More scalars of the row than this are loaded for each edge, so that they take no registers.
_MOST_HELD_SCALARS = 32
_ALIGNMENT, _STATIC_SHARED = 16, 48 << 10


class Level(NamedTuple):
    """What phase 2 does between two matrix products. It computes again what it needs of earlier levels."""

    numbers: list[int]  # The operations, in order.
    writes: list[Write]
    leaves_scalars: bool  # Whether `summed` and `passed` come from here.


@dataclasses.dataclass
class Phases:
    held: set[int]  # These are computed once for the run.
    staged: list[int]  # Phase 1 leaves these scalars in shared memory.
    middle: list[Level]  # Phase 2.
    summed: list[list[int]]  # It leaves these sums over channels, in bundles that share their shuffles.
    passed: list[int]  # It leaves these other scalars.
    late: list[int]  # Phase 3 computes these.
    chunk: int  # So many edges go through the phases together.
    bytes: int  # The most shared memory that this takes for a group, without `assembled`.
    assembled: dict[str, Output]  # These stored rows are put together in shared memory, and then copied.


def divide(printer: Printer, layout: Layout, part: Part, levels: Levels | None = None) -> Phases:
    operations = printer.operations
    needed = printer.ordered(write.number for write in part.writes)
    held = _held(printer, part, needed)
    vectors = [each for each in needed if operations[each].width > 1 or operations[each].name == "running"]
    collective = set(vectors) | printer.from_products  # One thread alone cannot compute these.
    for number in needed:
        if not collective.isdisjoint(operations[number].operands):
            collective.add(number)

    # A float32 sum over channels that no vector reads is only added up within each warp.
    written = [write.number for write in part.writes if not write.is_late]
    for_vectors = set(operations.needed_by(written + vectors, held))
    reductions = [
        each for each in needed if operations[each].name == "across" and each not in for_vectors | held
    ]
    sums = [
        each
        for each in reductions
        if operations[each].detail == "add" and operations[each].dtype == np.float32
    ]
    size = min(layout.threads, WARP)
    summed = [sums[first : first + size] for first in range(0, len(sums), size)]

    scalars = [write.number for write in part.writes if write.is_late]
    known = {*reductions} | (for_vectors & collective) | printer.from_products
    late = operations.needed_by(scalars, known | held)
    read = dict.fromkeys(scalars + [each for number in late for each in operations[number].operands])
    passed = [each for each in read if each in known and each not in sums]
    for_late = passed + [operations[each].operands[0] for each in sums]

    edge_bytes = 8 + 8 * len(passed) + 4 * sum(power_of_two(len(bundle)) for bundle in summed) * layout.warps
    room = (_SHARED_BESIDE_PRODUCTS if levels else _SHARED_PER_BLOCK) // layout.groups
    staged = _staged(printer, written + for_late, held, collective, room - edge_bytes)
    edge_bytes += sum(max(operations[each].dtype.itemsize, 4) for each in staged)
    fitting = max((room if levels else _SHARED_PER_WARP * layout.threads // WARP) // edge_bytes, 1)
    chunk = min(1 << fitting.bit_length() - 1, size)
    middle = _middle(printer, part, for_late, held | {*staged}, levels)
    most_bytes = chunk * (edge_bytes + _ALIGNMENT + 4 * layout.warps) + 2 * _ALIGNMENT * layout.warps
    assembled = {} if levels else _assembled(part, _STATIC_SHARED // layout.groups - most_bytes)
    return Phases(held, staged, middle, summed, passed, late, chunk, most_bytes, assembled)


def _assembled(part: Part, room: int) -> dict[str, Output]:
    """The rows with strided strips, as in `[channels, 3]`, which would touch a sector for each number."""
    found = {}
    for array, count in collections.Counter(write.array for write in part.writes if not write.is_sum).items():
        [output, *_] = (write.output for write in part.writes if write.array == array)
        size = output.value.aval.size * output.dtype.itemsize + _ALIGNMENT
        is_strided = any(len(elements) > 1 and elements.step != 1 for elements, _ in output.strips)
        if is_strided and count == len(output.strips) and size <= room:
            found[array], room = output, room - size
    return found


def _middle(
    printer: Printer, part: Part, for_late: list[int], known: set[int], levels: Levels | None
) -> list[Level]:
    """All sums are made at one level, since they tend to share their loads. So are an operand's strips."""

    def level_of(numbers: list[int]) -> int:
        return max((levels.operations[each] for each in numbers if levels), default=0)

    writes = [write for write in part.writes if not write.is_late]
    of_sums = level_of(for_late + [write.number for write in writes if write.is_sum])
    at = {write.array: of_sums if write.is_sum else level_of(results_of([write.output])) for write in writes}
    found = []
    for level in range(max([of_sums, *at.values()]) + 1):
        made_here = [write for write in writes if at[write.array] == level]
        results = [write.number for write in made_here] + for_late * (level == of_sums)
        found.append(Level(printer.ordered(results, known), made_here, level == of_sums))
    return found


def _held(printer: Printer, part: Part, needed: list[int]) -> set[int]:
    fixed = {each: printer.operations[each] for each in needed if each in printer.fixed}
    constants = {each for each, operation in fixed.items() if operation.name == "constant"}
    loads = {each: operation for each, operation in fixed.items() if operation.name == "load"}
    if not part.holds_rows:
        return constants
    if sum(operation.width == 1 for operation in loads.values()) <= _MOST_HELD_SCALARS:
        return set(fixed)
    return constants | {
        each for each, operation in loads.items() if operation.width > 1 and not operation.operands
    }


def _staged(
    printer: Printer, results: list[int], held: set[int], collective: set[int], room: int
) -> list[int]:
    """What phase 1 stages: the scalars that vectors read, or the loads behind them if those are far fewer."""
    operations = printer.operations
    needed = printer.ordered(results, held)
    early = [each for each in needed if each not in collective]
    read = {
        *results,
        *(each for number in needed if number in collective for each in operations[number].operands),
    }
    instructions = sum(RULES[operations[each].name].cost for each in early if operations[each].name in RULES)
    ways = [
        ([each for each in early if each in read], 0),
        ([each for each in early if operations[each].name == "load"], instructions),
    ]
    fitting = [way for way in ways if 8 * len(way[0]) <= room]
    return min(fitting, key=lambda way: _STAGING_COST * len(way[0]) + way[1], default=([], 0))[0]
