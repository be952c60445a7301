"""What the two printers share: the C++ of types, constants and operations, and the names of the arrays."""

import collections
import functools
import linecache
import math
import os
import re
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jgs._compiler.kernel import Kernel, Output
from jgs._compiler.operations import for_type, text_of
from jgs._compiler.program import Step, Value
from jgs._structure import reductions
from jgs._structure.dtypes import is_float, is_half

_LONGEST_COMMENT = 140


class Write(NamedTuple):
    """One strip of an output."""

    array: str
    output: Output
    elements: range
    number: int  # The operation that gives it.
    is_sum: bool
    width: int  # More than the elements, if the operation repeats them.
    is_running: bool  # Whether it is a sum that its operation keeps up to date by itself.
    is_operand: bool  # Whether it goes into a matrix product.

    @property
    def is_late(self) -> bool:
        """Whether it is a scalar that a GPU leaves to its third phase, where each edge has a thread."""
        return len(self.elements) == 1 and not self.is_running and not self.is_operand


def stored_type(dtype: np.dtype) -> str:
    return {"float32": "float", "float64": "double", "bool": "uint8"}.get(dtype.name, dtype.name)


def held_type(dtype: np.dtype) -> str:
    return "Flag" if dtype.kind == "b" else "float" if is_half(dtype) else stored_type(dtype)


def literal(value: Any) -> str:
    dtype = value.dtype
    if dtype.kind == "b":
        return str(int(value))
    if not is_float(dtype):
        number = int(value)
        return f"{dtype.name}({number if abs(number) < 2**31 else f'{number % 2**64:#x}ull'})"
    if not np.isfinite(value):
        return f"FromBits({value.view(f'u{dtype.itemsize}'):#x}{'u' if dtype.itemsize == 4 else 'ull'})"
    text = str(value) + "f" * (dtype.itemsize == 4)
    return f"({text})" if text.startswith("-") else text


def identity(name: str, dtype: np.dtype) -> str:
    """The value that changes no result of a reduction."""
    if name in ("max", "min") and dtype.kind != "b":
        return literal(reductions.identity(name, dtype)[()])
    if name in ("and", "min"):
        return literal(~dtype.type(0))
    return literal(dtype.type(name == "mul"))


def apply(name: str, dtype: np.dtype, *operands: str, result: np.dtype | None = None) -> str:
    """`dtype` is that of the first operand."""
    text = text_of(for_type(name, dtype), dtype)
    assert text is not None, f"{name} of {dtype}"
    return text.format(*operands, T=held_type(dtype), R=held_type(result or dtype))


def joining(name: str, dtype: np.dtype) -> str:
    """A function of two values, for a reduction."""
    kind = held_type(dtype)
    return f"[]({kind} x, {kind} y) -> {kind} {{ return {apply(name, dtype, 'x', 'y')}; }}"


def indented(lines: Iterable[str]) -> str:
    """Joins lines, indented by their braces."""
    found, depth = [], 0
    for line in lines:
        code = line.partition("//")[0].rstrip()
        depth -= code.startswith("}")
        found.append("  " * depth + line if line else "")
        depth += code.endswith("{")
    return "\n".join(found) + "\n"


class Printer:
    """The arrays are called after their places, such as `source0`, `sum0` and `stored0`."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.operations = kernel, kernel.operations
        counts = collections.Counter[str]()
        self.inputs: dict[Value, str] = {}
        for value, place in kernel.places.items():
            self.inputs[value] = f"{place}{counts[place]}"
            counts[place] += 1
        self.sums = {f"sum{index}": output for index, output in enumerate(kernel.sums)}
        self.stores = {f"stored{index}": output for index, output in enumerate(kernel.stores)}
        self.operands = {f"operand{index}": output for index, output in enumerate(kernel.operands)}
        self.writes = [
            Write(
                name,
                output,
                elements,
                number,
                name in self.sums,
                max(len(elements), made.width),
                made.name == "running",
                name in self.operands,
            )
            for name, output in (self.sums | self.stores | self.operands).items()
            for elements, number in output.strips
            for made in [self.operations[number]]
        ]
        self.order = kernel.order
        self.is_softmax = kernel.join == "softmax" and bool(kernel.sums)
        # The operations are numbered as they are used, so that equal kernels have equal source.
        self._ranks = {number: index for index, number in enumerate(self.order)}
        # These are the same for all edges of a row.
        self.fixed = set[int]()
        for number in self.order:
            operation = self.operations[number]
            is_fixed = operation.name != "running" and (
                operation.name != "load" or kernel.index(operation.detail.value) in ("row", "shared")
            )
            if is_fixed and self.fixed.issuperset(operation.operands):
                self.fixed.add(number)

    @functools.cached_property
    def repeats(self) -> dict[int, int]:
        """How many neighbouring channels of each operation are always equal; see `heads`."""
        found: dict[int, int] = {}
        for number in self.order:
            name, operands, _, width, detail = self.operations[number]
            vectors = [found[each] for each in operands if self.operations[each].width > 1]
            if name == "within":
                found[number] = detail[1]
            elif name == "load":
                found[number] = detail.repeat
            else:
                found[number] = math.gcd(*vectors) if width > 1 else 1
        return found

    @functools.cached_property
    def from_products(self) -> set[int]:
        """The loads that read the result of one of the kernel's own matrix products."""
        loads = (each for each in self.order if self.operations[each].name == "load")
        return {each for each in loads if self.kernel.index(self.operations[each].detail.value) == "product"}

    def ordered(self, results: Iterable[int], known: Container[int] = ()) -> list[int]:
        """The operations that compute `results` from the `known` ones, in the kernel's order."""
        return sorted(self.operations.needed_by(results, known), key=self._ranks.__getitem__)

    def name(self, number: int) -> str:
        known = self.operations.value_of(number)
        return f"v{self._ranks[number]}" if known is None else literal(known)

    def expression(self, number: int, refer: Callable[[int], str]) -> str:
        """That of an operation in `RULES`. `refer` names an operand's present channel."""
        operation = self.operations[number]
        given = self.operations[operation.operands[0]].dtype
        return apply(operation.name, given, *map(refer, operation.operands), result=operation.dtype)

    def update(self, number: int, state: str, refer: Callable[[int], str]) -> str:
        """The statement with which an edge changes the state of a running operation."""
        _, operands, dtype, _, (name, _) = self.operations[number]
        return f"{state} = {apply(name, dtype, state, *map(refer, operands))};"

    def accumulation(self, total: str, number: int, refer: Callable[[int], str], *, fuses: bool) -> str:
        """With `fuses`, a product goes into the sum unrounded, so its operands must be at hand."""
        operation = self.operations[number]
        if fuses and (operation.name, self.kernel.join) == ("mul", "add") and is_float(operation.dtype):
            return f"{total} = {apply('fmuladd', operation.dtype, *map(refer, operation.operands), total)};"
        return f"{total} = {apply(self.kernel.join, operation.dtype, total, refer(number))};"

    def reducer(self, output: Output) -> tuple[str, str]:
        """What a row's sum starts from, and the function that joins two."""
        dtype = output.value.aval.dtype
        return identity(self.kernel.join, dtype), joining(self.kernel.join, dtype)

    def address(self, number: int) -> str:
        """Where a load's first element is in its array, without the load's operand."""
        value, elements, *_ = self.operations[number].detail
        index = self.kernel.index(value)
        return offset(None if index == "shared" else index, value, elements.start)

    def commented(self, lines: Iterable[tuple[int, str]]) -> Iterator[str]:
        """Puts the user's source line before the operations that come from it."""
        last = None
        for number, line in lines:
            if (comment := _comment(self.operations.steps[number])) and comment != last:
                yield (last := comment)
            yield line


def offset(row: str | None, value: Value, start: int) -> str:
    terms = [f"{row} * {value.aval.size}"] * (row is not None) + [str(start)] * (start != 0 or row is None)
    return " + ".join(terms)


def _comment(step: Step | None) -> str | None:
    """The user's text stays a comment: it has no line break, and nothing at its end can continue it."""
    if step is None or not (found := re.fullmatch(r"(.*?):(\d+)(?::\d+)? \(.*", step.source, re.DOTALL)):
        return None
    text = f"{os.path.basename(found[1])}:{found[2]}: {linecache.getline(found[1], int(found[2])).strip()}"
    return "// " + re.sub(r"[^ -~]|\\|\?\?", " ", text)[:_LONGEST_COMMENT].rstrip()
