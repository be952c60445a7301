"""Turns one pass of a message into instructions for the C++ interpreter, and calls that.

An instruction is six integers: its opcode, the register of its result, and four operands. Those of a load,
a store and an accumulation are an array, a start and a stride. An accumulation can add the product of its
register with a second one, which is its last operand. A boolean is the float 0 or 1.
"""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, ShapeDtypeStruct

from jgs._backends.cpu.calls import call
from jgs._compiler.batch import Batch
from jgs._compiler.stages import Pass
from jgs._compiler.vectors import Abilities, Operations
from jgs._structure.dtypes import is_half

# These two mirror csrc/problems.h.
_OPCODES = (
    *("constant", "load", "accumulate", "store", "sum"),
    *("neg", "abs", "exp", "expm1", "log", "log1p", "tanh", "logistic", "sqrt"),
    *("add", "sub", "mul", "div", "max", "min", "eq", "ne", "lt", "le"),
    *("multiply_add", "select_n"),
)
_PLACES = ("source", "destination", "edge", "shared")
_ON_BOOLEANS = {"and": "min", "or": "max", "convert_element_type": "max"}

ABILITIES = Abilities(
    operations=frozenset([*_OPCODES, *_ON_BOOLEANS]),
    types=frozenset(["float16", "bfloat16", "float32", "bool"]),
    most_sums=1 << 12,
    most_operations=1 << 14,
    narrowest=4,  # A scalar takes the interpreter as long as a short vector.
)


def run_pass(
    operations: Operations,
    own: Pass,
    batch: Batch,
    ends: tuple[Any, Array, Array | None],
    counts: tuple[int, int],
    totals: Sequence[Array],
) -> tuple[list[Array], list[Array]]:
    """Adds to the float32 `totals`, and returns them and what is stored for each edge.

    `ends` are as from `Edges.walk`.
    """
    inputs = [batch.in_memory(value) for value in own.inputs(operations)]
    code, sizes = _assemble(operations, own)
    arrays = [array if is_half(array.dtype) else array.astype(np.float32) for _, array in inputs]
    flat = [total.reshape(len(total), -1) for total in totals]
    stored = [ShapeDtypeStruct((len(ends[1]), value.aval.size), np.float32) for value in own.stores]
    results = call(
        "propagate",
        [*(ShapeDtypeStruct(total.shape, total.dtype) for total in flat), *stored],
        [
            code,
            np.array([_PLACES.index(place) for place, _ in inputs], np.int32),
            *ends,
            *arrays,
        ],
        dict(enumerate(flat)),
        num_sources=counts[0],
        num_destinations=counts[1],
        width=operations.width,
        num_sums=len(totals),
        sums_at_sources=own.end == "source",
        **sizes,
    )
    shaped = [
        result.reshape(-1, *value.shape)
        for result, value in zip(results, [*own.sums, *own.stores], strict=True)
    ]
    return shaped[: len(totals)], shaped[len(totals) :]


def _assemble(operations: Operations, own: Pass) -> tuple[np.ndarray, dict[str, int]]:
    """A register is used again once its last reader has run. An output is written as soon as it exists."""
    steps = _fuse_products(operations, own)
    inputs = own.inputs(operations)
    writes = collections.defaultdict(list)
    for index, parts in enumerate([*own.sums.values(), *own.stores.values()]):
        for part, number in parts:
            writes[number].append(
                ("accumulate" if index < len(own.sums) else "store", len(inputs) + index, *part)
            )

    readers = collections.Counter(each for _, operands in steps.values() for each in operands)
    last_reader = {operand: number for number, (_, operands) in steps.items() for operand in operands}
    constants = [number for number, (name, _) in steps.items() if name == "constant"]
    # A register is known by whether it holds vectors, and its number among those that do or do not.
    registers = {number: (False, place) for place, number in enumerate(constants)}
    made, free = {False: len(constants), True: 0}, {False: list[int](), True: list[int]()}
    lines: list[tuple] = [
        ("constant", registers[number], int(np.float32(operations.value_of(number)).view(np.int32)), 0, 0, -1)
        for number in constants
    ]
    for number, (name, operands) in steps.items():
        kind = operations[number].is_vector
        if name == "mul" and not readers[number] and [how for how, *_ in writes[number]] == ["accumulate"]:
            how, *where = writes[number][0]
            lines.append((how, registers[operands[0]], *where, registers[operands[1]]))
        elif name != "constant":
            if not free[kind]:
                free[kind].append(made[kind])
                made[kind] += 1
            registers[number] = kind, free[kind].pop()
            if name == "load":
                value, part = operations[number].detail
                lines.append((name, registers[number], inputs.index(value), *part, -1))
            else:
                lines.append(
                    (
                        _ON_BOOLEANS.get(name, name),
                        registers[number],
                        *(registers[each] for each in (operands * 4)[:4]),
                    )
                )
        if number in registers:
            # The interpreter computes a result in its array if the store comes right after it.
            lines += [(how, registers[number], *where, -1) for how, *where in reversed(writes[number])]
        for done in ({*operands, number} & registers.keys()) - {*constants}:
            if last_reader.get(done, number) == number:
                free[registers[done][0]].append(registers[done][1])

    def encode(field: str | int | tuple[bool, int]) -> int:
        if isinstance(field, tuple):
            return field[1] + field[0] * made[False]
        return _OPCODES.index(field) if isinstance(field, str) else field

    code = np.array([list(map(encode, line)) for line in lines], np.int32)
    return code, {"num_constants": len(constants), "num_scalars": made[False], "num_vectors": made[True]}


def _fuse_products(operations: Operations, own: Pass) -> dict[int, tuple[str, tuple[int, ...]]]:
    """The name and the operands of each operation, where a product that only one sum reads is part of it."""
    steps = {
        number: (operations[number].name, operations[number].operands)
        for number in operations.needed_by(own.results)
    }
    readers = collections.Counter(
        [*own.results, *(each for _, operands in steps.values() for each in operands)]
    )
    for number, (name, operands) in list(steps.items()):
        for product, other in (operands[::-1], operands) if name == "add" else ():
            if (
                steps[product][0] == "mul"
                and readers[product] == 1
                and operations[product].is_vector == operations[number].is_vector
            ):
                steps[number] = "multiply_add", (*steps.pop(product)[1], other)
                break
    return steps
