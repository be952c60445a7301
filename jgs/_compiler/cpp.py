"""Prints a kernel as C++ for a CPU.

The source has two functions, which the row scheduler calls (`include/cpu_entry.h`). `Walk` takes the
edges of a few rows, and `Finish` writes a row's sums. An edge's scalars are plain variables. Its vectors are
computed in loops over the channels (`cpp_loops`), which the compiler vectorises.

A *span* is a row's edges, or one piece of a long row's. Each span has its own partial sums.
"""

import math
from collections.abc import Iterator

from jgs._compiler.cpp_loops import Loop
from jgs._compiler.cpp_statements import LoopPrinter, at_channel, divided
from jgs._compiler.kernel import Kernel
from jgs._compiler.operations import RULES
from jgs._compiler.printing import held_type, indented, literal, stored_type
from jgs._compiler.products import count_terms, pitch
from jgs._compiler.program import Value

# The rows of the edge this far ahead are prefetched. Wide rows take long enough that a few edges will do.
_BYTES_AHEAD, _FEWEST_AHEAD, _MOST_AHEAD = 4096, 2, 16
# A vector instruction takes about as long as touching this many bytes for each of its channels.
_BYTES_PER_INSTRUCTION = 0.5
# So many edges go through a phase together. With matrix products, more of them share each pass over a matrix.
_BATCH, _PRODUCT_BATCH = 8, 32
_SUMS_AT_ONCE = 1 << 14  # A batch's spans have about this many elements of partial sums, or fewer.


def source_of(kernel: Kernel) -> str:
    return indented(_CppPrinter(kernel).lines())


class _CppPrinter(LoopPrinter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._running = [each for each in self.order if self.operations[each].name == "running"]
        self._batch = _PRODUCT_BATCH if self.operands else _BATCH
        fitting = _SUMS_AT_ONCE // max(sum(each.value.aval.size for each in kernel.sums), 1)
        self._spans = min(max(fitting, 4), self._batch) if self._loops.has_batches else 1
        self._multiplied = {name: output.value for name, output in self.operands.items()}
        self._multiplied |= {name: value for value, name in self._results.items()}
        # The types of the call's arrays, in its order.
        self._arrays = {name: value.aval.dtype for value, name in self.inputs.items()}
        self._arrays |= {f"matrix{index}": each.aval.dtype for index, each in enumerate(self._results)}
        self._first_sum = len(self._arrays)
        self._arrays |= {name: output.dtype for name, output in (self.sums | self.stores).items()}
        self._arrays |= {f"outer{index}": each.dtype for index, each in enumerate(kernel.outer_sums)}

    def lines(self) -> Iterator[str]:
        yield f"// One pass of a message, with its edges grouped by {self.kernel.end}. jgs has printed it."
        yield '#include "cpu.h"'
        yield from ['#include "multiply_cpu.h"'] * bool(self.operands)
        yield ""
        yield "struct alignas(8) Sums {"
        for name, output in self.sums.items():
            yield f"{stored_type(output.value.aval.dtype)} {name}[{output.value.aval.size}];"
        yield "};"
        yield ""
        yield "struct alignas(64) Buffers {"
        yield from self._buffers()
        yield "};"
        yield ""
        yield "static void Walk(const Call& call, const Span* spans, int count, const Room& room) {"
        yield from self._walk()
        yield "}"
        yield ""
        yield "static void Finish(const Call& call, int64 row, const void* first, int64 count, Ending how) {"
        yield "const Sums* const sums = (const Sums*)first;"
        yield from self._finish()
        yield "}"
        yield ""
        sizes = f"{self._spans}, sizeof(Sums), sizeof(Buffers), {self._work()}"
        yield f'extern "C" const PrintedKernel jgs_entry = {{Walk, Finish, {sizes}}};'

    def _finish(self) -> Iterator[str]:
        if self.is_softmax:
            top, _, *means = (output.value.aval for output in self.kernel.sums)
            options = ", ".join([stored_type(top.dtype), "Sums", *(str(each.size) for each in (top, *means))])
            yield f"FinishSoftmax<{options}>(call.arrays + {self._first_sum}, row, sums, count, how);"
            return
        for index, (name, output) in enumerate(self.sums.items(), self._first_sum):
            arguments = f"call.arrays[{index}], row, sums->{name}, count, sizeof(Sums), how"
            yield f"FinishRow<{output.value.aval.size}>({arguments}, {self.reducer(output)[1]});"

    def _work(self) -> int:
        operations = [self.operations[number] for number in self.order if number not in self.fixed]
        costs = (
            RULES[each.name].cost * _BYTES_PER_INSTRUCTION if each.name in RULES else 4 for each in operations
        )
        total = sum(cost * max(each.width, 8) for cost, each in zip(costs, operations, strict=True))
        return 1 + int(total + count_terms(self.kernel.products, self.kernel.outer_sums) / 8)

    def _buffers(self) -> Iterator[str]:
        """What a batch keeps for each of its edges, or for each of its spans."""
        for name, value in self._multiplied.items():
            yield f"alignas(64) {held_type(value.aval.dtype)} {name}[{self._batch}][{pitch(value)}];"
        for number in (each for each in self.order if each in self._loops.passed):
            yield self._array(number, f"batch[{self._spans if number in self.fixed else self._batch}]")
        for number in self._running if self._loops.has_batches else ():
            yield self._array(number, f"states[{self._spans}]")

    def _walk(self) -> Iterator[str]:
        for index, (name, dtype) in enumerate(self._arrays.items()):
            if name in self.sums:
                continue
            kind = "const " * (index < self._first_sum) + stored_type(dtype)
            yield f"{kind}* __restrict const {name} = ({kind}*)call.arrays[{index}];"
        yield from self._in_batches() if self._loops.has_batches else self._one_by_one()

    def _begin_span(self) -> Iterator[str]:
        for name, output in () if self.is_softmax else self.sums.items():
            yield f"EACH({output.value.aval.size}) sums.{name}[c] = {self.reducer(output)[0]};"
        for number in self._running:
            start = literal(self.operations[number].detail[1])
            yield f"EACH({self._length(number)}) {self.name(number)}_state[c] = {start};"

    def _end_span(self) -> Iterator[str]:
        for write in (each for each in self.writes if each.is_running):
            count, at = len(write.elements), f"{write.elements.start}{at_channel(write.elements)}"
            state = f"{self.name(write.number)}_state[{divided('c', count // self._length(write.number))}]"
            yield f"EACH({count}) sums.{write.array}[{at}] = {state};"

    def _one_by_one(self) -> Iterator[str]:
        yield _unpacked("spans[0]", "row begin end")
        yield "Sums& __restrict sums = *(Sums*)room.partials;"
        yield from (self._array(number, "state") for number in self._running)
        yield from self._begin_span()
        yield "if (begin < end) {"
        yield from self._run(self._loops.before)
        yield "for (int64 position = begin; position < end; ++position) {"
        yield from self._prefetches(0)
        yield "const Link link = ReadLink(call, position);"
        yield _unpacked("link", "other edge")
        yield "if (other < 0) continue;"
        yield from self._run(self._loops.phases[0])
        yield "}"
        yield "}"
        yield from self._end_span()

    def _in_batches(self) -> Iterator[str]:
        """A batch takes edges from several spans, so that short rows fill it too."""
        phases = self._loops.phases
        of_span = ["Sums& __restrict sums = ((Sums*)room.partials)[span];"]
        of_span += [
            f"auto& {name}_state = buffers.{name}_states[span];" for name in map(self.name, self._running)
        ]
        yield "Buffers& __restrict buffers = *(Buffers*)room.buffers;"
        yield "for (int span = 0; span < count; ++span) {"
        yield _unpacked("spans[span]", "row begin end")
        yield from of_span
        yield from self._begin_span()
        yield "if (begin >= end) continue;"
        yield from self._phase(self._loops.before)
        yield "}"
        yield f"for (Batch<{self._batch}> batch; batch.Next(call, spans, count);) {{"
        for index, phase in enumerate(phases):
            yield "for (int k = 0; k < batch.count; ++k) {"
            yield _unpacked("batch.at[k]", "span row position other edge")
            yield from of_span
            yield from self._prefetches(index)
            yield from self._phase(phase)
            yield "}"
            if index + 1 < len(phases):
                yield from self._products(range(phase[0].level, phases[index + 1][0].level))
        yield from self._outer_sums()
        yield "}"
        if self._running:
            yield "for (int span = 0; span < count; ++span) {"
            yield from of_span
            yield from self._end_span()
            yield "}"

    def _phase(self, loops: list[Loop]) -> Iterator[str]:
        passed = self._loops.passed
        for number in self._loops.read_by(loops):
            is_scalar = self.operations[number].width == 1
            yield (
                f"const auto {self.name(number)} = {self._passed(number)}[0];"
                if is_scalar
                else self._declare(number)
            )
        yield from self._run(loops)
        for number in (each for loop in loops for each in loop.numbers if each in passed):
            if self.operations[number].width == 1:
                yield f"{self._passed(number)}[0] = {self.name(number)};"

    def _operand(self, row: Value) -> str:
        return next(f"buffers.{name}" for name, output in self.operands.items() if output.value is row)

    def _products(self, levels: range) -> Iterator[str]:
        for index, product in enumerate(self.kernel.products):
            if self._loops.product_levels[product.result] in levels:
                sizes = f"{product.row.aval.size}, {product.result.aval.size}"
                arrays = (
                    f"{self._operand(product.row)}, matrix{index}, buffers.{self._results[product.result]}"
                )
                yield f"Product<{sizes}>({arrays}, batch.count);"

    def _outer_sums(self) -> Iterator[str]:
        for index, outer in enumerate(self.kernel.outer_sums):
            sizes = ", ".join(str(each.aval.size) for each in outer.rows)
            total = f"outer{index} + room.chunk * {math.prod(outer.shape)}"
            yield f"AddOuter<{sizes}>({', '.join(map(self._operand, outer.rows))}, {total}, batch.count);"

    def _prefetches(self, phase: int) -> Iterator[str]:
        """Short phases each fetch a share of a row, so that memory is busy during all of them.

        Between matrix products, each phase fetches the rows that it is the first to touch.
        """
        phases = self._loops.phases
        rows = [(name, value.aval, self.kernel.index(value)) for value, name in self.inputs.items()]
        rows = [each for each in rows if each[2] in ("other", "edge")]
        rows += [(name, output.value.aval, "edge") for name, output in self.stores.items()]
        share, fewest = f"{phase}, {len(phases)}", self._batch if len(phases) > 1 else _FEWEST_AHEAD
        if self.operands:
            new = self._touched(phases[phase]).difference(*map(self._touched, phases[:phase]))
            rows, share, fewest = [each for each in rows if each[0] in new], "0, 1", _FEWEST_AHEAD
        row_bytes = sum(row.size * row.dtype.itemsize for _, row, _ in rows)
        distance = min(max(_BYTES_AHEAD // max(row_bytes, 1), fewest), _MOST_AHEAD)
        yield f"if (const int64 later = position + {distance}; later < call.num_edges) {{"
        for name, row, index in rows:
            guard, ids = ("", "others") if index == "other" else ("if (call.edges) ", "edges")
            yield f"{guard}PrefetchRow<{row.size}, {share}>({name}, call.{ids}[later]);"
        yield "}"

    def _touched(self, loops: list[Loop]) -> set[str | None]:
        """The arrays that these loops load or write."""
        numbers = [*self._loops.operands_of(loops), *(each for loop in loops for each in loop.numbers)]
        loads = self.operations.loaded_by(numbers)
        return {*map(self.inputs.get, loads), *(write.array for loop in loops for write in loop.writes)}


def _unpacked(record: str, fields: str) -> str:
    """Clang cannot read a structured binding in a loop over channels."""
    return f"const int64 {', '.join(f'{name} = {record}.{name}' for name in fields.split())};"
