"""What the plan needs to know about a message's values and steps, whatever the back end."""

import collections
import math

import numpy as np

from jgs._compiler import exactness, moves
from jgs._compiler.message import Message, Place, places_of, varies
from jgs._compiler.operations import COMPOSED, REDUCTIONS, RULES, is_kernel_type, text_of
from jgs._compiler.parameters import unknown_parameters
from jgs._compiler.products import (
    LONGEST_SHORT_SIDE,
    Product,
    Scope,
    as_product,
    contracted_size,
    count_batches,
    is_exact,
)
from jgs._compiler.program import Program, Step, Value
from jgs._compiler.unrolling import NARROWEST
from jgs._compiler.widening import widened

MATRIX_PRODUCT = "a matrix product is faster in XLA"
# The most elements of a value that a kernel sums, and of a constant that is computed beforehand.
LARGEST_VALUE = 1 << 16
# Those of a value that is unrolled, such as the terms of a tensor product, which never exist all at once.
_LARGEST_UNROLLED = 1 << 18
# A product may become this many operations on vectors, and hold this many vectors of a shared operand.
_MOST_TERMS, _MOST_SHARED_VECTORS = 2048, 256
# A constant index may name this many single elements. More are a permutation, which XLA gathers faster.
_MOST_PICKED = 512
# A looked-up slice is *bulky* from this many elements on, if it is over this many times the widest row.
_BULKY, _BULKY_PER_ROW = 1024, 4
_IN_KERNELS = {*moves.MOVES, *moves.READS, *moves.WRITES, *RULES, *COMPOSED, *REDUCTIONS, "dot_general"}


class Analysis:
    """`program` is the message as it is computed, with half types widened."""

    def __init__(self, message: Message, scope: Scope | None = None) -> None:
        """Kernels may run the matrix products within the `scope`. Without one, XLA gets them all."""
        self.scope = scope
        self.program = program = widened(message)
        self.inputs: dict[Value, Place] = dict(zip(program.inputs, message.inputs.values(), strict=True))
        self.outputs: list[tuple[Value, Place]] = list(
            zip(program.outputs, message.outputs.values(), strict=True)
        )
        self.varying = {
            value for value, places in places_of(program, self.inputs.values()).items() if varies(places)
        }
        self.constants = constants_of(program)
        self.bulky, self.pinned = self._bulky(), exactness.pinned_steps(program)
        scores = exactness.score_steps(program, message.join)
        self.rounded_scores = {step for step in scores if step.name == "dot_general" and not is_exact(step)}
        self._kept = {value.unshaped() for value, place in self.outputs if place == "edge"}
        self.products: dict[Step, Product] = {
            step: product
            for step in program.steps
            if (product := self.as_product(step)) and self._is_matrix_product(step)
        }

    def as_product(self, step: Step) -> Product | None:
        """None unless a kernel can multiply a batch of edges for this step."""
        is_free = step not in self.pinned and self.bulky.isdisjoint((*step.inputs, *step.outputs))
        if not self.scope or not is_free or (self.scope.for_gpu and step in self.rounded_scores):
            return None
        return as_product(step, self.varying, self.scope)

    def place_of(self, value: Value) -> Place:
        """Where an array of the value has its rows."""
        return self.inputs.get(value) or ("edge" if value in self.varying else "shared")

    def is_lookup(self, step: Step) -> bool:
        """Whether it reads or writes a table at indices that are not constants."""
        is_indexed = step.name in (*moves.READS, *moves.WRITES)
        return is_indexed and not all(each in self.constants for each in moves.index_operands(step))

    def _bulky(self) -> set[Value]:
        """The values that must never be stored for all edges, such as the matrix in `x @ weights[kind]`."""
        rows = [
            value.aval.size for value, place in (*self.inputs.items(), *self.outputs) if place != "shared"
        ]
        least = max(_BULKY, _BULKY_PER_ROW * max(rows, default=0) + 1)
        sizes = [moves.windows_of(step).aval.size for step in self.program.steps if self.is_lookup(step)]
        smallest = min((size for size in sizes if size >= least), default=math.inf)
        return {value for value in self.varying if value.aval.size >= smallest}

    def private(self) -> set[Value]:
        """The values of which only one step reads each element. A sum may take such a product unrounded."""
        readers = collections.Counter(self.program.outputs * 2)
        for step in reversed(self.program.steps):
            passes_on = moves.is_move(step, self.constants)
            count = max(readers[each] for each in step.outputs) if passes_on else 1
            for value in step.inputs:
                readers[value] += count
        return {value for value, count in readers.items() if count == 1}

    def obstacle(self, step: Step) -> str | None:
        """Why no kernel can run the step; None if one can."""
        name, values = step.name, (*step.inputs, *step.outputs)
        if name not in _IN_KERNELS:
            return f"the kernels have no {name}"
        if unknown := unknown_parameters(step):
            return f"the kernels do not know its parameter {unknown[0]}"
        for value in values:
            if not is_kernel_type(value.aval.dtype):
                return f"the kernels do not compute in {value.aval.dtype}"
        if name in RULES and text_of(name, step.inputs[0].aval.dtype) is None:
            return f"the kernels have no {name} of {step.inputs[0].aval.dtype}"
        itemsizes = {value.aval.dtype.itemsize for value in values}
        if name == "bitcast_convert_type" and itemsizes not in ({4}, {8}):
            return "the kernels reinterpret only between types of 32 bits, or of 64"
        if step in self.products:
            return None
        if name == "dot_general" and self._is_matrix_product(step):
            return MATRIX_PRODUCT
        if self.ends_product(step):
            return "XLA adds to a matrix product as it writes it"
        if not self.bulky.isdisjoint(values):
            return "a matrix for each edge is computed in batches of edges"
        if self.is_lookup(step):
            table, values = values[0], values[1:]
            if name in moves.WRITES or (table in self.varying and table not in self.inputs):
                return "its index is not constant, and its table is computed for each edge"
        elif name in (*moves.READS, *moves.WRITES):
            windows = moves.windows_of(step).aval.size
            count = max((math.prod(each.shape[:-1]) for each in moves.index_operands(step)), default=1)
            if count > _MOST_PICKED and windows < count * NARROWEST:
                return "it picks too many single elements"
            if name == "scatter" and (update := step.params["update_jaxpr"]) and update.eqns:
                return "the kernels have no scatter with a function"
        if not all(0 < value.aval.size <= _LARGEST_UNROLLED for value in values):
            return "it has an empty array, or one too large for the registers"
        return None

    def ends_product(self, step: Step) -> bool:
        """Whether the step gives an output for each edge that comes straight from a matrix product.

        That is the product, or its sum with an array on edges, as in the gradient of a residual connection.
        """

        def is_product(value: Value) -> bool:
            step = value.made_by("dot_general")
            return step is not None and step not in self.products and self._is_matrix_product(step)

        if (result := step.outputs[0]) not in self._kept or not result.aval.size:
            return False
        terms = [each.unshaped() for each in step.inputs] if step.name in ("add", "add_any") else [result]
        is_whole = all(each.aval.size == result.aval.size for each in terms)
        are_stored = all(is_product(each) or self.inputs.get(each) == "edge" for each in terms)
        return is_whole and are_stored and any(map(is_product, terms))

    def _is_matrix_product(self, step: Step) -> bool:
        """Whether a `dot_general` is too large to unroll into multiplications of vectors."""
        batches, terms = count_batches(step), contracted_size(step)
        sides = [value.aval.size // max(batches * terms, 1) for value in step.inputs]
        vector, density = max(batches, terms, *sides, 1), 1.0
        for value, side in zip(step.inputs, sides, strict=True):
            if value in self.constants and value.aval.size <= LARGEST_VALUE:
                density = min(density, np.count_nonzero(self.constants[value]) / max(value.aval.size, 1))
            if value not in self.varying and density > 1 / 4:
                longest = max(batches, terms, side, 1)
                if (
                    min(terms, side) > LONGEST_SHORT_SIDE and batches < longest
                ) or value.aval.size > longest * _MOST_SHARED_VECTORS:
                    return True
        return batches * terms * math.prod(sides) * density > _MOST_TERMS * vector


def constants_of(program: Program) -> dict[Value, np.ndarray]:
    """The message's constants, and what NumPy can compute from them alone, such as a wrapped index."""
    values = [*program.outputs, *(value for step in program.steps for value in step.inputs)]
    found = {
        value: np.asarray(value.constant, value.aval.dtype)
        for value in values
        if value.constant is not None and is_kernel_type(value.aval.dtype)
    }
    for step in program.steps:
        is_small = step.name == "broadcast_in_dim" or all(
            each.aval.size <= LARGEST_VALUE for each in step.outputs
        )
        is_known = all(each in found for each in step.inputs) and not unknown_parameters(step)
        fits = all(
            is_kernel_type(each.aval.dtype) and each.aval.size for each in (*step.inputs, *step.outputs)
        )
        if is_known and is_small and fits:
            with np.errstate(all="ignore"):
                results = _fold(step, found)
            for value, result in zip(step.outputs, results, strict=False):
                found[value] = np.broadcast_to(
                    np.asarray(result, value.aval.dtype).reshape(value.shape), value.shape
                )
    return found


def _fold(step: Step, constants: dict[Value, np.ndarray]) -> list[np.ndarray]:
    """Empty if NumPy's result might not be XLA's."""
    name, operands = step.name, [constants[each] for each in step.inputs]
    if name in moves.MOVES:
        return moves.move(step, operands)
    if name == "iota":
        return [np.indices(step.params["shape"])[step.params["dimension"]]]
    if name == "select_n" and operands[0].dtype == bool and len(operands) == 3:
        return [np.where(operands[0], operands[2], operands[1])]
    if name == "convert_element_type" and (
        operands[0].dtype.kind in "iub" or step.params["new_dtype"].kind not in "iu"
    ):
        return [operands[0].astype(step.params["new_dtype"])]
    if name in moves.READS and ((targets := moves.lookup(step).targets(constants)) >= 0).all():
        return [operands[0].ravel()[targets]]
    if name in ("sqrt", "div") and operands[0].dtype.kind == "f":  # Normalising must not hide the zeros.
        return [np.sqrt(*operands) if name == "sqrt" else np.divide(*operands)]
    fold = RULES[name].fold if name in RULES else None
    return [fold(*operands)] if fold else []
