"""Prints the walk of a GPU kernel that runs matrix products, as `cuda_batches` has laid it out.

Only the second phase differs from `cuda_walk`. All groups loop as long as the block's longest run needs.
"""

from collections.abc import Iterator

from jgs._compiler import cuda_batches
from jgs._compiler.cuda_batches import Batches
from jgs._compiler.cuda_phases import Level
from jgs._compiler.cuda_walk import SAFE_INDICES, Walk
from jgs._compiler.kernel import results_of
from jgs._compiler.printing import Printer, Write
from jgs._compiler.program import Value

# A level's vectors are loaded before the products that it waits for, if they take at most these registers.
_MOST_LOADED_AHEAD = 64
_LONGEST_UNROLLED = 128  # operations, for all of a group's edges
_SPARE_BYTES = 1024  # for alignment


class BatchWalk(Walk):
    _ARGUMENTS, _LENGTH = ", Buffers& buffers, OuterSums& outer_sums, int longest", "longest"

    def __init__(self, printer: Printer, batches: Batches) -> None:
        super().__init__(printer, batches.layout, batches.part, batches.phases)
        self._batches, self._kernel = batches, printer.kernel
        keys = (each.matrix_key for each in cuda_batches.matrices_of(printer.kernel))
        self._matrices = {key: f"matrix{index}" for index, key in enumerate(keys)}

    def launch(self, name: str) -> Iterator[str]:
        layout = self._layout
        yield from (*self._types(), "", "struct Part0 {", *self.lines(), "};", "")
        yield f"struct Shared {{ Buffers buffers; Part0::Memory memory[{layout.groups}]; }};"
        yield f"JGS_LARGE_SHARED({name}, Shared)"
        yield f"JGS_KERNEL({name}, {layout.block}, {self._batches.blocks}) {{"
        yield "Buffers& buffers = large_shared->buffers;"
        yield f"Part0::Memory& memory = large_shared->memory[threadIdx.x / {layout.threads}];"
        yield "Batch::Clear(buffers.rows);"
        yield from (f"buffers.{each}.Load(a.{each});" for each in self._matrices.values())
        yield "__syncthreads();"
        yield "OuterSums outer_sums;"
        yield "const bool is_void = Batch::ForEachRun(a.graph, a.sizes, [&](const Run& run, int longest) {"
        yield "Part0::Walk(a, run, memory, buffers, outer_sums, longest);"
        yield "});"
        for index in range(len(self._kernel.outer_sums)):
            yield f"outer_sums.outer{index}.Store(a.outer{index}, is_void);"
        yield "}"

    def _types(self) -> Iterator[str]:
        batches, layout, fixed = self._batches, self._layout, self._batches.bytes(0)
        sizes = (batches.bytes(8) - fixed) // (8 * layout.groups), batches.matrix_bytes, fixed + _SPARE_BYTES
        is_exact = cuda_batches.is_exact(self._kernel)
        options = layout.threads, layout.groups, batches.per_group, is_exact, *sizes
        yield f"using Batch = Batches<{', '.join(f'{each:d}' for each in options)}>;"
        yield from ("struct Buffers {", "struct {")
        yield from (f"Batch::Buffer<{size}> {name};" for name, size in batches.sizes.items())
        yield "} rows;"
        for each in cuda_batches.matrices_of(self._kernel):
            yield f"Batch::Matrix<{cuda_batches.arranged_size(each)}> {self._matrices[each.matrix_key]};"
        if batches.has_splits:
            yield "Batch::Partials partials;"
        yield from ("};", "struct OuterSums {")
        for index, outer_sum in enumerate(self._kernel.outer_sums):
            shape = *(row.aval.size for row in outer_sum.rows), *cuda_batches.patch(outer_sum, batches.warps)
            yield f"Batch::OuterSum<{', '.join(map(str, shape))}> outer{index};"
        yield "};"

    def _second_phase(self) -> Iterator[str]:
        levels, chunk = self._phases.middle, self._phases.chunk
        ahead = [self._loaded_ahead(level) for level in levels]
        for index, loads in enumerate(ahead):
            if loads:
                yield f"struct {{{self._fields(loads)} }} ahead{index}[Batch::kEach];"
                yield f"const auto load{index} = [&](int batch) {{"
                yield "UNROLLED(i, Batch::kEach) {"
                yield f"const Link link = memory.staged[(batch + i) % {chunk}].link;"
                yield SAFE_INDICES
                yield from (f"ahead{index}[i].{self._name(each)} = {self._load(each)};" for each in loads)
                yield from ("}", "};")
        if ahead[0]:
            yield "load0(0);"
        yield f"const int most = longest - first < {chunk} ? longest - first : {chunk};"
        yield '_Pragma("unroll 1") for (int batch = 0; batch < most; batch += Batch::kEach) {'
        for index, level in enumerate(levels):
            yield from self._level(index, level, ahead[index])
            if index == 0 and ahead[0]:
                yield "load0(batch + Batch::kEach);"
            if index + 1 < len(levels) and ahead[index + 1]:
                yield f"load{index + 1}(batch);"
            if products := [*self._products(index)]:
                yield from ("__syncthreads();", *products, "__syncthreads();")
        yield "}"

    def _loaded_ahead(self, level: Level) -> list[int]:
        streamed = self._streamed(level.numbers)
        size = sum(self._layout.count(self._operations[each].width) for each in streamed)
        return streamed if size * self._batches.per_group <= _MOST_LOADED_AHEAD else []

    def _level(self, index: int, level: Level, ahead: list[int]) -> Iterator[str]:
        if not level.numbers and not level.writes:
            return
        unrolls = ahead or len(level.numbers) * self._batches.per_group < _LONGEST_UNROLLED
        yield (
            "UNROLLED(i, Batch::kEach) {"
            if unrolls
            else '_Pragma("unroll 1") for (int i = 0; i < Batch::kEach; ++i) {'
        )
        yield "const int k = batch + i;"
        if ahead:
            yield f"const auto& loaded = ahead{index}[i];"
        # Whatever padding leaves in a row would be added to a matrix's gradient.
        summed = {
            row for each in self._kernel.outer_sums for row in each.rows if self._level_of(row) == index
        }
        rows = (output.value for output in self._kernel.operands if output.value in summed)
        yield from self._edge(level, ahead, "".join(f"{self._operand(row)}.Clear(i); " for row in rows))
        yield "}"

    def _products(self, level: int) -> Iterator[str]:
        for index, each in enumerate(self._kernel.outer_sums):
            if max(map(self._level_of, each.rows)) == level:
                yield f"outer_sums.outer{index}.Add({', '.join(map(self._operand, each.rows))});"
        has_split, levels = False, self._batches.levels.products
        for product in (each for each in self._kernel.products if levels[each.result] == level):
            splits, matrix = self._batches.splits(product), self._matrices[product.matrix_key]
            if has_split and splits > 1:  # Both use `partials`.
                yield "__syncthreads();"
            has_split |= splits > 1
            row, result = self._operand(product.row), self._result(product.result)
            arguments = f"{row}, buffers.{matrix}.Or(a.{matrix}), {result}"
            yield f"Batch::Multiply<{splits}>({arguments}{', &buffers.partials' * (splits > 1)});"

    def _finish(self) -> Iterator[str]:
        yield "if (run.slot == kIdle) return;"
        yield from super()._finish()

    def _level_of(self, row: Value) -> int:
        outputs = (each for each in self._kernel.operands if each.value is row)
        return max(self._batches.levels.operations[each] for each in results_of(outputs))

    def _operand(self, row: Value) -> str:
        return f"buffers.rows.{self._batches.buffers['operand', row]}"

    def _result(self, value: Value) -> str:
        return f"buffers.rows.{self._batches.buffers['result', value]}"

    def _source(self, number: int) -> list[str]:
        value, elements, *_ = self._operations[number].detail
        if self._kernel.index(value) != "product":
            return super()._source(number)
        return [f"{self._result(value)}[i]", str(elements.start)]

    def _target(self, write: Write, array: str, row: str) -> str:
        if not write.is_operand:
            return super()._target(write, array, row)
        return f"{self._operand(write.output.value)}[i] + {write.elements.start}"

    def _awaited(self, write: Write) -> list[int]:
        """An operand that reuses a result's buffer also waits until those elements have been loaded."""
        buffer = self._operand(write.output.value) if write.is_operand else None
        loads = {each: self._operations[each].detail for each in self._printer.from_products}
        same = (
            each
            for each, load in loads.items()
            if (self._result(load.value), load.elements) == (buffer, write.elements)
        )
        return [write.number, *same]
