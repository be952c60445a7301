"""Prints a kernel as CUDA C++.

A group of threads walks one run (`cuda_layout`), a *chunk* of up to 32 edges at a time, in three phases:

1. Each thread takes one edge. It reads the indices, computes the edge's scalars, and *stages* in shared
   memory those that the vectors need. So no scalar is computed by every thread.
2. All threads take each edge in turn, with their own channels of its vectors.
3. Each thread takes one edge again, and finishes its scalar outputs, such as those that follow from a sum
   over channels.

A second launch merges the pieces of long rows, for all outputs, and fills in the padding. A kernel that only
stores fills it in with the first. The classes that the source uses are in `include/cuda.h`. A kernel with
matrix products follows `cuda_batches`.
"""

from collections.abc import Iterator
from typing import NamedTuple

from jgs._compiler import cuda_batches, cuda_layout, cuda_phases
from jgs._compiler.cuda_batch_walk import BatchWalk
from jgs._compiler.cuda_layout import WARP, Layout, Part
from jgs._compiler.cuda_walk import Walk
from jgs._compiler.kernel import Kernel
from jgs._compiler.printing import Printer, indented, stored_type
from jgs._compiler.program import Value

NAMES = "jgs_propagate", "jgs_propagate_finish"
FINISH_THREADS = 512  # kFinishThreads in cuda.h


class Printed(NamedTuple):
    source: str
    layout: Layout
    parts: int  # Each has thread blocks of its own.
    registers: int  # An estimate for one thread.
    merge_tiles: int  # The sums' columns are merged in this many tiles.


def print_kernel(kernel: Kernel) -> Printed:
    printer = Printer(kernel)
    batches = cuda_batches.choose(printer) if kernel.operands else None
    layout, parts = (batches.layout, [batches.part]) if batches else cuda_layout.choose(printer)
    widths = {printer.operations[each].width for each in printer.order}
    widths.update(each.width for each in printer.writes)

    def lines() -> Iterator[str]:
        yield f"// One pass of a message, with its edges grouped by {kernel.end}. jgs has printed it."
        yield '#include "cuda.h"'
        if batches:
            yield '#include "multiply_cuda.h"'
        yield ""
        yield from _arguments(printer)
        yield ""
        yield f"using Threads = Group<{layout.threads}{', false' * bool(batches)}>;"
        for width in sorted(widths - {1}):
            yield f"using Width{width} = Channels<{width}, {layout.threads}, {layout.pack(width)}>;"
        yield from (
            BatchWalk(printer, batches).launch(NAMES[0]) if batches else _first_launch(printer, layout, parts)
        )
        yield from () if kernel.only_stores else ("", *_second_launch(printer))
        yield from ("", f"JGS_EXPORT({NAMES[0] if kernel.only_stores else ', '.join(NAMES)})")

    tiles = sum(_merge_tiles(output.value) for output in kernel.sums)
    registers = max(part.registers for part in parts)
    return Printed(indented(lines()), layout, len(parts), registers, tiles)


def _arguments(printer: Printer) -> Iterator[str]:
    yield "struct Arguments {"
    yield "Graph graph;"
    for value, name in printer.inputs.items():
        yield f"const {stored_type(value.aval.dtype)}* {name};"
    yield from (
        f"const float* matrix{index};" for index in range(len(cuda_batches.matrices_of(printer.kernel)))
    )
    for name, output in (printer.sums | printer.stores).items():
        yield f"{stored_type(output.dtype)}* {name};"
    yield from (f"float* outer{index};" for index in range(len(printer.kernel.outer_sums)))
    for name, output in printer.sums.items():
        yield f"{stored_type(output.value.aval.dtype)}* {name}_pieces;"
    yield "Sizes sizes;"
    yield "};"


def _first_launch(printer: Printer, layout: Layout, parts: list[Part]) -> Iterator[str]:
    for index, part in enumerate(parts):
        walk = Walk(printer, layout, part, cuda_phases.divide(printer, layout, part))
        yield from ("", f"struct Part{index} {{", *walk.lines(), "};")
    yield ""
    count, blocks = len(parts), cuda_layout.fewest_blocks(layout, parts)
    members = " ".join(f"Part{index}::Memory part{index};" for index in range(count))
    yield f"JGS_KERNEL({NAMES[0]}, {layout.groups * layout.threads}, {blocks}) {{"
    yield f"__shared__ union {{ {members} }} memory[{layout.groups}];"
    if printer.kernel.only_stores:
        yield from _fill(printer, layout.groups * layout.threads)
    yield f"const int group = threadIdx.x / {layout.threads};"
    read = "ReadShare" if printer.kernel.only_stores else "ReadRun"
    yield f"const Run run = {read}(a.graph, a.sizes, blockIdx.x / {count} * {layout.groups}ll + group);"
    yield "if (run.row < 0) return;"
    for index in range(count):
        yield f"if (blockIdx.x % {count} == {index}) Part{index}::Walk(a, run, memory[group].part{index});"
    yield "}"


def _second_launch(printer: Printer) -> Iterator[str]:
    yield f"JGS_KERNEL({NAMES[1]}, kFinishThreads, 2) {{"
    yield f"__shared__ Pack<float, 4> memory[{'2 * ' * printer.is_softmax}kFinishThreads];"
    yield from _fill(printer, FINISH_THREADS)
    yield "const Merge merge(a.graph, a.sizes);"
    yield "if (!merge.cut) return;"
    tile = 0
    for name, output in printer.sums.items():
        size, arrays = output.value.aval.size, f"a.{name}, a.{name}_pieces"
        if not printer.is_softmax:
            reducer = ", ".join(printer.reducer(output))
            yield f"merge.Output(Sum<{size}>({arrays}, {reducer}), {tile}, memory);"
        elif name != "sum1":  # The total is merged with the top.
            options = f"{size}, {printer.kernel.sums[0].value.aval.size}, {name != 'sum0':d}"
            arrays += ", a.sum1, a.sum0_pieces, a.sum1_pieces"
            yield f"merge.Output(Mean<{options}>({arrays}), {tile}, memory);"
        tile += _merge_tiles(output.value)
    yield "}"


def _fill(printer: Printer, threads: int) -> Iterator[str]:
    yield "if (blockIdx.x >= a.sizes.first_fill_block) {"
    yield f"const Fill fill(a.graph, a.sizes, {threads});"
    for name, output in printer.stores.items():
        yield f"fill.Output<{output.value.aval.size}>(a.{name});"
    yield "return;"
    yield "}"


def _merge_tiles(value: Value) -> int:
    """The most into which `Merge::Output` usually cuts a row."""
    pack = 4 if value.aval.size % 4 == 0 and value.aval.dtype.itemsize == 4 else 1
    return -(-value.aval.size // (WARP * pack))
