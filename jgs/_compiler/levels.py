"""Orders a kernel's work around its matrix products, which take a batch of edges together.

An operation's *level* counts the products that run one after the other before it. In `x * (tanh(r @ A) @ B)`,
loading `r` has level 0, the `tanh` level 1, and the product with `x` level 2.
"""

from typing import NamedTuple

from jgs._compiler.kernel import Kernel, results_of
from jgs._compiler.program import Value


class Levels(NamedTuple):
    operations: dict[int, int]  # The first level at which each can run.
    products: dict[Value, int]  # The level after which each of these results is made.


def levels_of(kernel: Kernel) -> Levels:
    """Few wide values should pass from level to level. So the ends' rows wait for the products that need
    neither end, such as a radial MLP's."""
    never = len(kernel.products)
    apart = _earliest(kernel, never).products.values()
    return _earliest(kernel, max((each + 1 for each in apart if each < never), default=0))


def _earliest(kernel: Kernel, at_ends: int) -> Levels:
    """The ends' rows are read from the level `at_ends` on."""
    levels, products = found = Levels({}, {})
    operands = {output.value: results_of([output]) for output in kernel.operands}

    def visit(results: list[int]) -> int:
        for number in kernel.operations.needed_by(results, levels):
            operation = kernel.operations[number]
            levels[number] = max((levels[each] for each in operation.operands), default=0)
            if operation.name == "load":
                value = operation.detail.value
                first = at_ends * (kernel.index(value) in ("row", "other"))
                levels[number] = max(levels[number], first, products.get(value, -1) + 1)
        return max((levels[each] for each in results), default=0)

    for product in kernel.products:
        products[product.result] = visit(operands[product.row])
    visit(kernel.order)
    return found
