"""A list of operations on scalars and on vectors of one width, which is what a kernel can run for an edge."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jgs._compiler.program import Value
from jgs._structure.dtypes import is_half


class Abilities(NamedTuple):
    """What a back end's kernels can run."""

    operations: frozenset[str]  # By their names in `Operation`.
    types: frozenset[str]
    most_sums: int  # The vectors and scalars that one pass can add up.
    most_operations: int  # Of one pass.
    narrowest: int  # The shortest axis that is worth a vector, in a message that has no long one.


class Slice(NamedTuple):
    """The elements `start + stride * feature` of a flattened row. With a stride of 0 it is one scalar."""

    start: int
    stride: int


@dataclasses.dataclass(frozen=True)
class Operation:
    """`name` is that of a JAX primitive, or one of these.

    ========  ==============================================  ===========================
    name      what it is                                      `detail`
    ========  ==============================================  ===========================
    array     a whole value that XLA has put into memory      the `Value`
    load      a part of such an array                         the `Value` and the `Slice`
    constant  a scalar                                        its bytes
    sum       the sum of a vector's features
    round_to  a float32, rounded to a half type and back      that type
    ========  ==============================================  ===========================
    """

    name: str
    operands: tuple[int, ...]
    detail: Any
    dtype: np.dtype
    is_vector: bool


class Operations:
    """Operations are known by their position in the list. Equal ones are made once."""

    def __init__(self, width: int, native: frozenset[str]) -> None:
        self.width, self._composed = width, COMPOSED.keys() - native
        self._list: list[Operation] = []
        self._numbers: dict[Operation, int] = {}

    def __getitem__(self, number: int) -> Operation:
        return self._list[number]

    def __len__(self) -> int:
        return len(self._list)

    def _number(self, operation: Operation) -> int:
        if operation not in self._numbers:
            self._numbers[operation] = len(self._list)
            self._list.append(operation)
        return self._numbers[operation]

    def array(self, value: Value) -> int:
        return self._number(Operation("array", (), value, widened(value.aval.dtype), False))

    def load(self, array: int, part: Slice) -> int:
        return self._number(
            Operation("load", (), (self[array].detail, part), self[array].dtype, part.stride != 0)
        )

    def constant(self, number: Any, dtype: np.dtype) -> int:
        return self._number(Operation("constant", (), np.asarray(number, dtype).tobytes(), dtype, False))

    def value_of(self, number: int) -> Any:
        """That of a constant; None for any other operation."""
        operation = self[number]
        return np.frombuffer(operation.detail, operation.dtype)[0] if operation.name == "constant" else None

    def apply(self, name: str, operands: tuple[int, ...], dtype: np.dtype, detail: Any = ()) -> int:
        if name in self._composed:
            return COMPOSED[name](_Writer(self, self[operands[0]].dtype), *operands, *detail)
        constants = [self.value_of(each) for each in operands]
        if name == "convert_element_type" and dtype.kind == "b" and self[operands[0]].dtype != dtype:
            return _Writer(self, self[operands[0]].dtype)("ne", operands[0], 0.0)
        if name == "convert_element_type" and self[operands[0]].dtype == dtype:
            return operands[0]
        if name in _FOLDS and all(constant is not None for constant in constants):
            with np.errstate(all="ignore"):
                return self.constant(_FOLDS[name](*constants), dtype)
        if name in _NEUTRAL and _NEUTRAL[name] in constants:
            return operands[1 - constants.index(_NEUTRAL[name])]
        # A sum over features costs a GPU five shuffles, so sums that are scaled and added become one.
        sums = [self[each].name == "sum" for each in operands]
        if (name == "add" and all(sums)) or (name == "mul" and any(sums) and constants != [None, None]):
            inner = tuple(
                self[each].operands[0] if is_sum else each
                for each, is_sum in zip(operands, sums, strict=True)
            )
            return self.sum(self.apply(name, inner, dtype, detail))
        is_vector = any(self[each].is_vector for each in operands)
        return self._number(Operation(name, operands, detail, dtype, is_vector))

    def sum(self, vector: int) -> int:
        dtype = self[vector].dtype
        if not self[vector].is_vector:
            return self.apply("mul", (vector, self.constant(self.width, dtype)), dtype)
        return self._number(Operation("sum", (vector,), None, dtype, False))

    def needed_by(self, results: Iterable[int]) -> list[int]:
        """The operations that `results` are computed from, themselves included, in order."""
        needed = set(results)
        for number in range(max(needed, default=-1), -1, -1):
            if number in needed:
                needed.update(self[number].operands)
        return sorted(needed)


class _Writer:
    """Applies operations in one type. A float among the operands is a constant, and an int an operation."""

    def __init__(self, operations: Operations, dtype: np.dtype) -> None:
        self._operations, self._dtype = operations, dtype

    def __call__(self, name: str, *operands: float) -> int:
        numbers = tuple(self.constant(each) if isinstance(each, float) else each for each in operands)
        return self._operations.apply(
            name, numbers, np.dtype(bool) if name in ("lt", "le", "eq", "ne") else self._dtype
        )

    def constant(self, number: float) -> int:
        return self._operations.constant(number, self._dtype)


def _power(do: _Writer, x: int, exponent: int) -> int:
    if exponent < 0:
        return do("div", 1.0, _power(do, x, -exponent))
    if exponent < 2:
        return x if exponent else do.constant(1)
    half = _power(do, x, exponent // 2)
    return do("mul", do("mul", half, half), x) if exponent % 2 else do("mul", half, half)


# These primitives are written with others, unless a back end has them.
COMPOSED: dict[str, Callable[..., int]] = {
    "add_any": lambda do, x, y: do("add", x, y),
    "square": lambda do, x: do("mul", x, x),
    "integer_pow": _power,
    "rsqrt": lambda do, x: do("div", 1.0, do("sqrt", x)),
    "logistic": lambda do, x: do("div", 1.0, do("add", 1.0, do("exp", do("neg", x)))),
    "sign": lambda do, x: do("select_n", do("lt", 0.0, x), do("select_n", do("lt", x, 0.0), x, -1.0), 1.0),
    "not": lambda do, x: do("eq", x, 0.0),
    "gt": lambda do, x, y: do("lt", y, x),
    "ge": lambda do, x, y: do("le", y, x),
}
_FOLDS: dict[str, Any] = {
    "mul": np.multiply,
    "add": np.add,
    "neg": np.negative,
    "convert_element_type": np.asarray,
}
_NEUTRAL = {"add": 0, "mul": 1}


def widened(dtype: np.dtype) -> np.dtype:
    """Half types are computed in float32."""
    return np.dtype(np.float32) if is_half(dtype) else dtype
