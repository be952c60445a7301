"""Puts a kernel's operations in an order that keeps few vectors in registers.

The gradient of a tensor product is several long sums, each with a term from every path:

    dx = a1 * u1 + a2 * u2 + a3 * u3
    dy = a3 * v3 + a1 * v1 + a2 * v2

Computing `dx` first would keep every `a` until `dy` needs it. So the sums at the kernel's end are taken
apart, and the next term is always one that reads the vector with the fewest terms still to come:

    dx = a1 * u1;  dy = a1 * v1;  dx += a2 * u2;  dy += a2 * v2;  dx += a3 * u3;  dy += a3 * v3

A `+` that the user wrote keeps its order, and so does any sum that a further step reads.
"""

import collections
import dataclasses
import functools
import operator
from typing import NamedTuple

from jgs._compiler.kernel import Builder, Kernel, results_of


class _Term(NamedTuple):
    result: int
    factors: tuple[int, ...]  # One operation, or two whose product is added unrounded.


def scheduled(kernel: Kernel) -> Kernel:
    totals, order = _schedule(kernel.operations, results_of(kernel.outputs), kernel.join == "add")
    sums, stores, operands = (
        [each._replace(strips=[(strip, totals[number]) for strip, number in each.strips]) for each in outputs]
        for outputs in (kernel.sums, kernel.stores, kernel.operands)
    )
    needed = set(kernel.operations.needed_by(totals.values()))
    return dataclasses.replace(
        kernel, sums=sums, stores=stores, operands=operands, order=[each for each in order if each in needed]
    )


def _schedule(make: Builder, results: list[int], regroups: bool) -> tuple[dict[int, int], list[int]]:
    """The operation that now gives each result, and all operations in the order in which to compute them."""
    needed = make.needed_by(results)
    readers = collections.Counter(each for number in needed for each in make[number].operands)
    readers.update([*set(results)] * (1 if regroups else 2))
    reduced = {each for each in results if make[each][::4] == ("across", "add") and readers[each] == 1}
    terms = [
        _Term(result, factors)
        for result in dict.fromkeys(results)
        for factors in _take_apart(make, make[result].operands[0] if result in reduced else result, readers)
    ]

    # Sets of terms are bit masks: those that need each operation, and those of each result.
    needing, of_result = collections.defaultdict[int, int](int), collections.defaultdict[int, int](int)
    for bit, term in enumerate(terms):
        of_result[term.result] |= 1 << bit
        for each in term.factors:
            needing[each] |= 1 << bit
    for number in reversed(needed):
        for each in make[number].operands:
            needing[each] |= needing[number]

    totals, order, alive = dict[int, int](), dict[int, None](), set[int]()
    waiting = functools.reduce(operator.or_, of_result.values(), 0)
    while waiting:
        alive = {mask & waiting for mask in alive} - {0}
        choices = min(alive, key=lambda mask: (mask.bit_count(), mask), default=waiting)
        bit = (choices & -choices).bit_length() - 1
        (result, factors), waiting = terms[bit], waiting ^ 1 << bit
        make.step = make.steps[factors[0] if len(factors) == 1 else result]
        if result in totals:
            totals[result] = make("fmuladd" if len(factors) == 2 else "add", *factors, totals[result])
        else:
            totals[result] = make("mul", *factors) if len(factors) == 2 else factors[0]
        if result in reduced and not of_result[result] & waiting:
            totals[result] = make.across("add", totals[result])
        new = make.needed_by([totals[result]], order)
        order.update(dict.fromkeys(new))
        alive.update([of_result[result], *(needing[each] for each in new if make[each].width > 1)])
    return totals, list(order)


def _take_apart(make: Builder, total: int, readers: collections.Counter[int]) -> list[tuple[int, ...]]:
    found, waiting = list[tuple[int, ...]](), [total]
    while waiting:
        number = waiting.pop()
        operation, step = make[number], make.steps[number]
        is_free = (
            readers[number] == 1 and operation.width == make[total].width and step and step.name != "add"
        )
        if is_free and operation.name == "add":
            waiting += operation.operands
        elif is_free and operation.name == "fmuladd":
            found.append(operation.operands[:2])
            waiting.append(operation.operands[2])
        else:
            found.append((number,))
    return found[::-1]
