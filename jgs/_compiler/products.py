"""The matrix products that a kernel runs itself, on a batch of edges at a time.

Most messages make many weights from a few features. With `radial` of 32 and `W` of `[32, 384]`, take

    message:   (radial @ W) * h
    gradient:  outer(radial, cotangent * h), summed over all edges

XLA would write 384 numbers for each edge to memory, once for each line. A kernel instead puts a batch's
operands into buffers, and multiplies those. They stay in a CPU's cache (`include/multiply_cpu.h`), or in a
GPU's shared memory (`cuda_batches`).
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs._compiler.operations import is_kernel_type
from jgs._compiler.program import Step, Value
from jgs._structure.dtypes import accumulator, is_float, is_half

# A matrix with a side of at most this length is unrolled into a kernel's own operations.
LONGEST_SHORT_SIDE = 12
# A matrix is *wide* if both its sides are longer than this. Its product costs more to repeat than to store.
LONGEST_NARROW_SIDE = 64
# Each batch reads the whole matrix, from a CPU's cache or a GPU's shared memory. On an H200, XLA was faster
# with larger matrices, with wide ones, and without tensor cores from this shorter side on.
_MOST_CPU_BYTES, _MOST_GPU_BYTES, _LONGEST_EXACT_SIDE = 1 << 20, 1 << 16, 32
_LINE = 16  # The float32 elements of a cache line, and of the widest vector.


def pitch(value: Value) -> int:
    """How far apart a buffer's rows are: an odd number of lines, so that they spread over a cache's sets."""
    return (-(-value.aval.size // _LINE) | 1) * _LINE


class Product(NamedTuple):
    """`row @ matrix`, where all edges share the matrix."""

    step: Step
    side: int  # Which operand is the row.

    @property
    def row(self) -> Value:
        return self.step.inputs[self.side]

    @property
    def matrix(self) -> Value:
        return self.step.inputs[1 - self.side]

    @property
    def result(self) -> Value:
        return self.step.outputs[0]

    @property
    def is_wide(self) -> bool:
        return min(self.row.aval.size, self.result.aval.size) > LONGEST_NARROW_SIDE

    @property
    def matrix_key(self) -> tuple[Value, tuple[int, ...]]:
        """The matrix, and its axes that meet the row's, in the row's order."""
        contracted = self.step.params["dimension_numbers"][0]
        pairs = sorted(zip(contracted[self.side], contracted[1 - self.side], strict=True))
        return self.matrix, tuple(axis for _, axis in pairs)

    def padded(self, matrix: Array, rows: int, columns: int) -> Array:
        """The matrix with a row for each term, in the result's type."""
        _, terms = self.matrix_key
        flat = jnp.moveaxis(matrix, terms, range(len(terms))).reshape(self.row.aval.size, -1)
        return jnp.pad(
            flat.astype(self.result.aval.dtype), ((0, rows - len(flat)), (0, columns - flat.shape[1]))
        )


class OuterSum(NamedTuple):
    """The outer product of two rows, summed over all edges. The longer row runs along the vectors."""

    step: Step

    @property
    def rows(self) -> list[Value]:
        return sorted(self.step.inputs, key=lambda value: value.aval.size)

    @property
    def shape(self) -> tuple[int, int]:
        """That of one partial sum."""
        short, long = self.rows
        return -(-short.aval.size // 8) * 8, pitch(long)

    @property
    def dtype(self) -> np.dtype:
        return self.step.outputs[0].aval.dtype

    def total(self, partials: Array) -> Array:
        short, long = self.rows
        found = partials.sum(0)[: short.aval.size, : long.aval.size]
        return (found if short is self.step.inputs[0] else found.T).reshape(self.step.outputs[0].shape)


class Scope(NamedTuple):
    """The matrices whose products and gradients a platform's kernels take."""

    for_gpu: bool

    def has(self, step: Step, rows: int, columns: int) -> bool:
        dtype = accumulator(step.outputs[0].aval.dtype)
        size = rows * columns * dtype.itemsize
        if not self.for_gpu:
            return 0 < size <= _MOST_CPU_BYTES
        longest = _LONGEST_EXACT_SIDE if is_exact(step) else LONGEST_NARROW_SIDE
        return (
            dtype == np.float32
            and size <= _MOST_GPU_BYTES
            and LONGEST_SHORT_SIDE < min(rows, columns) <= longest
        )


def is_exact(step: Step) -> bool:
    """Whether a GPU must not round the operands to TF32, which holds the half types exactly."""
    precision = step.params["precision"]
    is_highest = isinstance(precision, tuple) and lax.Precision.HIGHEST in precision
    return is_highest and not all(is_half(each.aval.dtype) for each in step.inputs)


def count_batches(product: Step) -> int:
    """How many independent matrix products a `dot_general` holds."""
    return math.prod(product.inputs[0].shape[axis] for axis in product.params["dimension_numbers"][1][0])


def contracted_size(product: Step) -> int:
    """How many terms each element of a `dot_general` adds up."""
    return math.prod(product.inputs[0].shape[axis] for axis in product.params["dimension_numbers"][0][0])


def as_product(step: Step, varying: set[Value], scope: Scope) -> Product | None:
    """None unless the step multiplies one row of an edge by a matrix that fits."""
    sides = [side for side, value in enumerate(step.inputs) if value in varying]
    if step.name != "dot_general" or len(sides) != 1:
        return None
    product = Product(step, sides[0])
    is_one_row = contracted_size(step) == product.row.aval.size
    return product if is_one_row and _fits(step, scope, product.row, product.result) else None


def as_outer_sum(step: Step, scope: Scope) -> OuterSum | None:
    return OuterSum(step) if contracted_size(step) == 1 and _fits(step, scope, *step.inputs) else None


def count_terms(products: Iterable[Product], outer_sums: Iterable[OuterSum]) -> int:
    """The multiplications for one edge."""
    matrices = [*(each.matrix for each in products), *(each.step.outputs[0] for each in outer_sums)]
    return sum(each.aval.size for each in matrices)


def _fits(step: Step, scope: Scope, one: Value, other: Value) -> bool:
    dtype, precision = step.outputs[0].aval.dtype, step.params["precision"]
    types = [value.aval.dtype for value in step.inputs]
    return (
        count_batches(step) == 1
        and scope.has(step, one.aval.size, other.aval.size)
        and all(is_kernel_type(each) and is_float(each) and accumulator(each) == dtype for each in types)
        and not isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    )
