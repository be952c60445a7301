"""The representation of a kernel: what one edge computes, as operations on scalars and vectors.

Every operation has its own width, which is 1 for a scalar. Its operands are scalars or vectors of that width,
and it works on each *channel* by itself. So `u[:, None] * v`, with `u` of 3 and `v` of 128, is three
products of width 128. Only a reduction joins channels.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jgs._compiler.message import Place
from jgs._compiler.operations import RULES, TO_BOOLEAN, for_type
from jgs._compiler.products import OuterSum, Product
from jgs._compiler.program import Step, Value
from jgs._structure.dtypes import is_float, is_half

_BOOL = np.dtype(bool)


class Operation(NamedTuple):
    """Operations are known by their position in a list. `name` is a key of `RULES`, or one of these.

    ========  ===================================================================  =====================
    name      what it is                                                           `detail`
    ========  ===================================================================  =====================
    constant  a scalar                                                             its bytes
    load      elements of an array's row; an operand, if any, is a further offset  a `Load`
    across    the reduction of a vector's channels                                 the joining operation
    within    the reduction of each head's channels, repeated in them (`heads`)    that, and the depth
    running   a state that passes from edge to edge, as it is before this edge     the rule, and the start
    ========  ===================================================================  =====================

    A "mul" has the detail True if an "add" may take it unrounded.
    """

    name: str
    operands: tuple[int, ...]
    dtype: np.dtype  # A half type is held as float32.
    width: int
    detail: Any = None


class Load(NamedTuple):
    value: Value
    elements: range  # In the flattened row.
    multiple: int = 0  # The operand is always a multiple of this.
    repeat: int = 1  # So many neighbouring channels get each element.


class Output(NamedTuple):
    value: Value
    dtype: np.dtype  # That of its array.
    # A *strip* is evenly spaced elements of the flattened row. Each comes with the operation that gives it.
    strips: list[tuple[range, int]]


@dataclasses.dataclass
class Kernel:
    """One walk over the edges, grouped by their node at `end`, which is then called the *row*."""

    operations: Builder
    end: Place
    places: dict[Value, Place]  # Where each array that it loads has its rows.
    sums: list[Output]  # These are added up for each row.
    stores: list[Output]  # These are kept for each edge.
    join: str = "add"  # As in `Message`. With "softmax", each sum is what a running operation leaves.
    order: list[int] = dataclasses.field(default_factory=list)  # In which to compute the operations.
    # A product's result is loaded like an array, but is not in `places`.
    products: list[Product] = dataclasses.field(default_factory=list)  # Each comes after those that it needs.
    outer_sums: list[OuterSum] = dataclasses.field(default_factory=list)
    operands: list[Output] = dataclasses.field(default_factory=list)  # The rows that those two multiply.

    @property
    def outputs(self) -> list[Output]:
        return self.sums + self.stores + self.operands

    @property
    def only_stores(self) -> bool:
        return not (self.sums or self.operands)

    def index(self, value: Value) -> str:
        """Which row an edge reads: "row", "other", "edge", "shared", or "product" for a product's result."""
        if (place := self.places.get(value)) is None:
            return "product"
        return "row" if place == self.end else place if place in ("edge", "shared") else "other"


def results_of(outputs: Iterable[Output]) -> list[int]:
    return [number for output in outputs for _, number in output.strips]


class Builder:
    """A growing list of operations. Equal ones are made once, and those on constants are folded."""

    def __init__(self) -> None:
        self._list: list[Operation] = []
        self._numbers: dict[Operation, int] = {}
        self.step: Step | None = None  # The step that is being unrolled.
        self.steps: list[Step | None] = []  # The step that made each operation.

    def __getitem__(self, number: int) -> Operation:
        return self._list[number]

    def __len__(self) -> int:
        return len(self._list)

    def _add(self, operation: Operation) -> int:
        number = self._numbers.setdefault(operation, len(self._list))
        if number == len(self._list):
            self._list.append(operation)
            self.steps.append(self.step)
        return number

    def constant(self, number: Any, dtype: np.dtype) -> int:
        held = np.asarray(number, dtype).astype(_held(dtype))
        return self._add(Operation("constant", (), held.dtype, 1, held.tobytes()))

    def value_of(self, number: int) -> Any:
        """That of a constant; None for any other operation."""
        operation = self._list[number]
        return np.frombuffer(operation.detail, operation.dtype)[0] if operation.name == "constant" else None

    def load(self, load: Load, *offset: int) -> int:
        width = max([len(load.elements) * load.repeat, *(self[each].width for each in offset)])
        return self._add(Operation("load", offset, _held(load.value.aval.dtype), width, load))

    def convert(self, x: int, dtype: np.dtype) -> int:
        given = self[x].dtype
        if is_half(dtype):
            return self(f"to_{dtype.name}", self.convert(x, _held(dtype)))
        if given == dtype:
            return x
        if dtype == _BOOL:
            return self("ne", x, self.constant(0, given))
        if is_float(given) and not is_float(dtype):
            return self("saturate", x, dtype=dtype)
        known = self.value_of(x)
        return self("cast", x, dtype=dtype) if known is None else self.constant(known.astype(dtype), dtype)

    def __call__(
        self, name: str, *operands: int, dtype: np.dtype | None = None, is_private: bool = False
    ) -> int:
        """Applies a rule. A product `is_private` if nothing but one sum will read it."""
        given = [self._list[each] for each in operands]
        name = for_type(name, given[0].dtype)
        dtype = dtype or (_BOOL if name in TO_BOOLEAN else given[-1].dtype)
        if any(each.name == "constant" for each in given):
            known = list(map(self.value_of, operands))
            if (fold := RULES[name].fold) and all(each is not None for each in known):
                with np.errstate(all="ignore"):
                    return self.constant(fold(*known), dtype)
            if name == "select" and known[0] is not None:
                return operands[1 + int(known[0])]
            if name == "div" and is_float(dtype) and known[1] in _POWERS_OF_TWO:
                return self("mul", operands[0], self.constant(1 / known[1], dtype))
            if name in _NEUTRAL and _NEUTRAL[name] in known:
                return operands[1 - known.index(_NEUTRAL[name])]
        if (joined := self._join_reductions(name, operands)) is not None:
            return joined
        width = max(each.width for each in given)
        if name == "add" and is_float(dtype):
            for product, other in (given[1], operands[0]), (given[0], operands[1]):
                if product.name == "mul" and product.detail and product.width == width:
                    return self("fmuladd", *product.operands, other)
        return self._add(Operation(name, operands, dtype, width, is_private or None))

    def across(self, name: str, x: int) -> int:
        name = for_type(name, self[x].dtype)
        return self._add(Operation("across", (x,), self[x].dtype, 1, name))

    def within(self, name: str, x: int, depth: int) -> int:
        return self._add(Operation("within", (x,), self[x].dtype, self[x].width, (name, depth)))

    def running(self, name: str, start: Any, *operands: int) -> int:
        """Each edge leaves `name(this, *operands)` to the next."""
        dtype, width = self[operands[0]].dtype, max(self[each].width for each in operands)
        return self._add(Operation("running", operands, dtype, width, (name, dtype.type(start))))

    def _join_reductions(self, name: str, operands: Sequence[int]) -> int | None:
        """A reduction costs a GPU five shuffles, so `2 * sum(a) + sum(b)` becomes `sum(2 * a + b)`."""
        if len(operands) != 2:
            return None
        one, other = sorted(operands, key=lambda each: self[each].name != "across")
        if self[one].name != "across":
            return None
        join, inner = self[one].detail, self[one].operands[0]
        if name == "mul" and join == "add" and (factor := self.value_of(other)) and np.isfinite(factor):
            return self.across(join, self("mul", inner, other, is_private=True))
        if name == join and self[other].name == "across" and self[other].detail == join:
            vector = self[other].operands[0]
            return (
                self.across(join, self(join, inner, vector))
                if self[vector].width == self[inner].width
                else None
            )
        return None

    def loaded_by(self, numbers: Iterable[int]) -> list[Value]:
        return [self[each].detail.value for each in numbers if self[each].name == "load"]

    def needed_by(self, results: Iterable[int], known: Container[int] = ()) -> list[int]:
        """The operations that compute `results` from the `known` ones, each after its operands."""
        seen, found = set[int](), []
        waiting = [(number, False) for number in reversed(list(results))]
        while waiting:
            number, is_ready = waiting.pop()
            if is_ready:
                found.append(number)
            elif number not in seen and number not in known:
                seen.add(number)
                waiting += [(number, True), *((each, False) for each in reversed(self[number].operands))]
        return found


_NEUTRAL = {"add": 0, "mul": 1}
_POWERS_OF_TWO = [2**exponent for exponent in range(16)]  # Their reciprocals are exact.


def _held(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if is_half(dtype) else np.dtype(dtype)
