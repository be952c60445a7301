"""Lays out a GPU kernel that runs matrix products.

Tensor cores want many edges at once, and a group has only the few of its run. So the groups of a thread block
go in step, and each adds a few edges to the block's *batch*. For `x[source] * (radial @ W)`:

    each group    copies `radial` of its edges into a buffer in shared memory
    all warps     multiply that buffer by `W`, into a second one
    each group    takes its edges in turn, and reads their rows of that buffer as it would an array's

That repeats for each of the kernel's `levels`. A matrix's gradient stays in the registers while a block takes
one set of runs after another. XLA adds up the blocks' sums, so the bits are the same on every run.
"""

import collections
import dataclasses
import math

import jax.numpy as jnp
from jax import Array, lax

from jgs._compiler import cuda_layout, cuda_phases, products
from jgs._compiler.cuda_layout import Layout, Part
from jgs._compiler.cuda_phases import Phases
from jgs._compiler.kernel import Kernel, results_of
from jgs._compiler.levels import Levels, levels_of
from jgs._compiler.printing import Printer
from jgs._compiler.products import OuterSum, Product
from jgs._compiler.program import Value

_LONG, _SHORT = 16, 8  # One tensor-core instruction multiplies [_LONG, _SHORT] by [_SHORT, _SHORT].
# A program must run on any card from Ampere on, but the layout is made for an H100's shared memory.
_LEAST_SHARED, _MOST_SHARED = 98 << 10, 226 << 10
# On an H200, PaiNN's message took a tenth longer with 384 or 512 threads, and with batches of 48 or 64.
_THREADS, _BATCH, _SMALLEST_BATCH = 256, 32, 16
# Bounds on `Batches.registers`, which leaves out those for multiplying: to run at all, and two blocks an SM.
_MOST_REGISTERS, _MOST_FOR_TWO_BLOCKS = 240, 96
_FEWEST_STEPS = 4  # A warp's share of a tile's terms is at least this many times `_SHORT`.


@dataclasses.dataclass
class Batches:
    kernel: Kernel
    layout: Layout
    part: Part
    phases: Phases
    levels: Levels
    buffers: dict[tuple[str, Value], str]  # Of each "operand" and "result". Two may have the same.
    per_group: int  # A group adds so many edges to a batch, or fewer on a card with little shared memory.

    @property
    def warps(self) -> int:
        return self.layout.groups * self.layout.warps

    @property
    def registers(self) -> int:
        return self.part.registers + sum(
            4 * math.prod(patch(each, self.warps)) for each in self.kernel.outer_sums
        )

    @property
    def blocks(self) -> int:
        """Those that must fit an SM. With two, one multiplies while the other waits for memory."""
        is_small = 2 * (self.matrix_bytes + self.bytes(self.per_group)) <= _MOST_SHARED
        return 1 + (is_small and self.registers <= _MOST_FOR_TWO_BLOCKS)

    @property
    def sizes(self) -> dict[str, int]:
        return {name: value.aval.size for (_, value), name in self.buffers.items()}

    def splits(self, product: Product) -> int:
        """How many warps share the terms of one tile."""
        tiles, steps = _tiles(product.result, _LONG), _tiles(product.row, _SHORT)
        return max(min(self.warps // tiles, steps // _FEWEST_STEPS), 1)

    @property
    def has_splits(self) -> bool:
        return any(self.splits(each) > 1 for each in self.kernel.products)

    @property
    def matrix_bytes(self) -> int:
        return 4 * sum(map(arranged_size, matrices_of(self.kernel)))

    def bytes(self, per_group: int) -> int:
        """The shared memory without the matrices."""
        rows = sum(-(-size // _LONG) * _LONG + _SHORT for size in self.sizes.values())
        edges = -(-per_group * self.layout.groups // _SHORT) * _SHORT
        return (
            4 * edges * (rows + self.has_splits * self.warps * _LONG) + self.layout.groups * self.phases.bytes
        )


def choose(printer: Printer) -> Batches | None:
    """None if the kernel needs too many registers, or too much shared memory."""
    kernel, levels = printer.kernel, levels_of(printer.kernel)
    for layout, part in cuda_layout.for_products(printer, _THREADS):
        phases = cuda_phases.divide(printer, layout, part, levels)
        buffers = _buffers(printer, levels, phases)
        for edges in (_BATCH, _SMALLEST_BATCH):
            found = Batches(
                kernel, layout, part, phases, levels, buffers, min(edges // layout.groups, phases.chunk)
            )
            fits = (
                found.bytes(1) <= _LEAST_SHARED
                and found.bytes(found.per_group) + found.matrix_bytes <= _MOST_SHARED
            )
            if fits and found.registers <= _MOST_REGISTERS:
                return found
    return None


def is_exact(kernel: Kernel) -> bool:
    """Whether it multiplies in float32 rather than TF32."""
    steps = [each.step for each in kernel.products] + [each.step for each in kernel.outer_sums]
    return any(map(products.is_exact, steps))


def matrices_of(kernel: Kernel) -> list[Product]:
    """One product for each matrix. A tangent multiplies by the same one as its primal."""
    return list({each.matrix_key: each for each in kernel.products}.values())


def patch(outer_sum: OuterSum, warps: int) -> tuple[int, int]:
    """The tiles of a matrix's gradient that one warp holds, along the long row and the short one."""
    down, across = _tiles(outer_sum.rows[1], _LONG), _tiles(outer_sum.rows[0], _SHORT)
    ways = ((-(-down // count), -(-across // (warps // count))) for count in range(1, warps + 1))
    return min(ways, key=lambda way: (way[0] * way[1], 2 * way[0] + way[1]))


def partial_shape(outer_sum: OuterSum) -> tuple[int, int]:
    """That of one block's sum."""
    short, long = outer_sum.rows
    return _tiles(short, _SHORT) * _SHORT, _tiles(long, _LONG) * _LONG


def arranged_size(product: Product) -> int:
    return _tiles(product.row, _SHORT) * _SHORT * _tiles(product.result, _LONG) * _LONG


def arranged(product: Product, matrix: Array, is_exact: bool) -> Array:
    """The matrix by tiles, with the four elements that each thread needs of a tile side by side."""
    steps, tiles = _tiles(product.row, _SHORT), _tiles(product.result, _LONG)
    whole = product.padded(matrix, steps * _SHORT, tiles * _LONG)
    whole = whole if is_exact else lax.reduce_precision(whole, 8, 10)
    return jnp.transpose(whole.reshape(steps, 4, 2, tiles, 8, 2), (3, 0, 4, 1, 2, 5)).ravel()


def _tiles(value: Value, side: int) -> int:
    return -(-value.aval.size // side)


def _buffers(printer: Printer, levels: Levels, phases: Phases) -> dict[tuple[str, Value], str]:
    """Names the buffer in shared memory of each operand and each result of the kernel's products.

    An operand reuses a result's if each thread writes just the elements that it has read. The cotangent of
    `radial @ W` can overwrite that product, for example.
    """
    kernel, operations = printer.kernel, printer.operations
    reads = collections.defaultdict[Value, set[tuple[int, range, int]]](set)
    for level, (numbers, *_) in enumerate(phases.middle):
        for load in (operations[each].detail for each in numbers if operations[each].name == "load"):
            reads[load.value].add((level, load.elements, load.repeat))
    found = {("result", each.result): f"product{index}" for index, each in enumerate(kernel.products)}
    free = {each.result: found["result", each.result] for each in kernel.products}
    for name, output in printer.operands.items():
        level = max(levels.operations[each] for each in results_of([output]))
        strips = {
            (level, strip, 1) for strip, number in output.strips if operations[number].width == len(strip) > 1
        }
        size = output.value.aval.size
        is_plain = len(strips) == len(output.strips) and size % _LONG == 0
        same = [each for each in free if is_plain and each.aval.size == size and reads[each] <= strips]
        found["operand", output.value] = free.pop(same[0]) if same else name
    return found
