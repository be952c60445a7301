"""Prints a kernel as C++ for a CPU.

The source has two functions, which the row scheduler calls (`include/cpu_entry.h`). `Walk` takes a row's
edges one by one, and `Finish` writes the row's sums. An edge's scalars are plain variables. Its vectors are
computed in loops over the channels, which the compiler vectorises. One loop holds all that it can, so that
values stay in registers. A reduction or a call to the C library begins a new one.
"""

import collections
from collections.abc import Callable, Iterator

from jgs._compiler.kernel import Kernel
from jgs._compiler.operations import RULES
from jgs._compiler.printing import Printer, Write, held_type, indented, joining, offset, stored_type

# The rows of the edge this far ahead are prefetched. Wide rows take long enough that a few edges will do.
_BYTES_AHEAD, _FEWEST_AHEAD, _MOST_AHEAD = 4096, 2, 16
# A vector instruction takes about as long as touching this many bytes for each of its channels.
_BYTES_PER_INSTRUCTION = 0.5
# GCC's time grows faster than a loop's length, so a longer kernel is divided into short loops.
_MOST_IN_ONE_LOOP, _OPERATIONS_PER_LOOP = 1800, 200


def source_of(kernel: Kernel) -> str:
    return indented(_CppPrinter(kernel).lines())


class _CppPrinter(Printer):
    def lines(self) -> Iterator[str]:
        yield f"// One pass of a message, with its edges grouped by {self.kernel.end}. jgs has printed it."
        yield '#include "cpu.h"'
        yield ""
        yield "struct alignas(8) Sums {"
        for name, output in self.sums.items():
            yield f"{stored_type(output.value.aval.dtype)} {name}[{output.value.aval.size}];"
        yield "};"
        yield ""
        yield from self._walk()
        yield ""
        yield "static void Finish(const Call& call, int64 row, const void* sums, int64 count, Ending how) {"
        for index, (name, output) in enumerate(self.sums.items(), len(self.inputs)):
            partial = f"((const Sums*)sums)->{name}"
            arguments = (
                f"call.arrays[{index}], row, {partial}, count, sizeof(Sums), how, {self.reducer(output)[1]}"
            )
            yield f"FinishRow<{output.value.aval.size}>({arguments});"
        yield "}"
        yield ""
        yield f'extern "C" const PrintedKernel jgs_entry = {{Walk, Finish, sizeof(Sums), {self._work()}}};'

    def _work(self) -> int:
        operations = [self.operations[number] for number in self.needed if number not in self.fixed]
        costs = (
            RULES[each.name].cost * _BYTES_PER_INSTRUCTION if each.name in RULES else 4 for each in operations
        )
        return 1 + int(sum(cost * max(each.width, 8) for cost, each in zip(costs, operations, strict=True)))

    def _walk(self) -> Iterator[str]:
        yield "static void Walk(const Call& call, int64 row, int64 begin, int64 end, void* partial) {"
        for index, (value, name) in enumerate(self.inputs.items()):
            kind = stored_type(value.aval.dtype)
            yield f"const {kind}* __restrict const {name} = (const {kind}*)call.arrays[{index}];"
        for index, (name, output) in enumerate(self.stores.items(), len(self.inputs) + len(self.sums)):
            kind = stored_type(output.dtype)
            yield f"{kind}* __restrict const {name} = ({kind}*)call.arrays[{index}];"
        yield "Sums& __restrict sums = *(Sums*)partial;"
        for name, output in self.sums.items():
            yield f"EACH({output.value.aval.size}) sums.{name}[c] = {self.reducer(output)[0]};"
        yield "if (begin >= end) return;"
        self._loops = self._assign_loops()
        self._kept = self._kept_in_arrays()
        yield from self._region([number for number in self.needed if number in self.fixed], [])
        yield "for (int64 position = begin; position < end; ++position) {"
        yield from self._prefetches()
        yield "const int64 other = uint32(call.others[position]);"
        yield "const int64 edge = call.edges ? uint32(call.edges[position]) : position;"
        yield "if (other >= call.num_others || edge >= call.num_edges) continue;"
        yield from self._region([number for number in self.needed if number not in self.fixed], self.writes)
        yield "}"
        yield "}"

    def _prefetches(self) -> Iterator[str]:
        read = {
            value: index for value in self.inputs if (index := self.kernel.index(value)) in ("other", "edge")
        }
        row_bytes = sum(value.aval.size * value.aval.dtype.itemsize for value in read)
        distance = min(max(_BYTES_AHEAD // max(row_bytes, 1), _FEWEST_AHEAD), _MOST_AHEAD)
        yield f"if (const int64 later = position + {distance}; later < call.num_edges) {{"
        for value, index in read.items():
            guard, ids = ("", "others") if index == "other" else ("if (call.edges) ", "edges")
            yield f"{guard}PrefetchRow<{value.aval.size}>({self.inputs[value]}, call.{ids}[later]);"
        yield "}"

    def _calls_library(self, number: int) -> bool:
        operation = self.operations[number]
        rule = RULES.get(operation.name)
        return (
            operation.width > 1
            and rule is not None
            and (not rule.is_vectorized or (rule.cost > 12 and operation.dtype.itemsize == 8))
        )

    def _assign_loops(self) -> dict[int, int]:
        """The scalars with a number come before the loops with that number. Odd loops call the C library."""
        loops: dict[int, int] = {}
        share = _OPERATIONS_PER_LOOP if len(self.needed) > _MOST_IN_ONE_LOOP else len(self.needed)
        for rank, number in enumerate(self.needed):
            operation = self.operations[number]
            earlier = [
                loops[each] for each in operation.operands if (each in self.fixed) == (number in self.fixed)
            ]
            loop = max(earlier, default=0) + (operation.name == "across")
            if operation.width > 1 and number not in self.fixed and not self._is_read_again(number):
                loop = max(loop, 2 * (rank // share))
            loops[number] = loop + (operation.width > 1 and loop % 2 != self._calls_library(number))
        return loops

    def _is_read_again(self, number: int) -> bool:
        return self.operations[number].name == "load" and not self.operations[number].operands

    def _write_loop(self, write: Write) -> int:
        loop = 0 if write.number in self.fixed else self._loops[write.number]
        return loop + loop % 2

    def _kept_in_arrays(self) -> set[int]:
        """The vectors that are read outside the loop that computes them. A plain load is just made again."""
        kept = {
            write.number
            for write in self.writes
            if write.number in self.fixed or self._loops[write.number] % 2
        }
        for number in self.needed:
            for each in self.operations[number].operands:
                if (each in self.fixed, self._loops[each]) != (number in self.fixed, self._loops[number]):
                    kept.add(each)
        return {each for each in kept if self.operations[each].width > 1 and not self._is_read_again(each)}

    def _region(self, numbers: list[int], writes: list[Write]) -> Iterator[str]:
        """The operations before the loop over the edges, or those in it."""
        groups = collections.defaultdict[tuple[int, int], tuple[list[int], list[Write]]](lambda: ([], []))
        for number in numbers:
            if self.operations[number].name != "constant" and not (
                self.operations[number].width > 1 and self._is_read_again(number)
            ):
                groups[self._loops[number], self.operations[number].width][0].append(number)
        for write in writes:
            groups[self._write_loop(write), len(write.elements)][1].append(write)
        for (_, width), (own, written) in sorted(groups.items()):
            if width == 1:
                yield from self.commented(line for number in own for line in self._scalar(number))
                yield from (self._write(write, self.name) for write in written)
            else:
                yield from self._loop(width, own, written)

    def _scalar(self, number: int) -> Iterator[tuple[int, str]]:
        operation = self.operations[number]
        if operation.name == "across":
            [vector] = operation.operands
            width, terms = self.operations[vector].width, f"{self.name(number)}_terms"
            given = (
                self._load(vector, self.name)
                if self._is_read_again(vector)
                else f"{self.name(vector)}_all[c]"
            )
            yield number, f"{held_type(operation.dtype)} {terms}[{width}];"
            yield number, f"EACH({width}) {terms}[c] = {given};"
            text = f"Across<{width}>({terms}, {joining(operation.detail, operation.dtype)})"
        else:
            text = self._compute(number, self.name)
        yield number, f"const {held_type(operation.dtype)} {self.name(number)} = {text};"

    def _loop(self, width: int, numbers: list[int], writes: list[Write]) -> Iterator[str]:
        operations, own = self.operations, set(numbers)
        outside = {
            each
            for each in self.needed
            if each not in own and not (operations[each].width > 1 and self._is_read_again(each))
        }
        results = [write.number for write in writes] + [each for each in numbers if each in self._kept]
        by_result = collections.defaultdict(list)
        for write in writes:
            by_result[write.number].append(write)

        def refer(number: int) -> str:
            return (
                f"{self.name(number)}_all[c]"
                if number in outside and operations[number].width > 1
                else self.name(number)
            )

        def body() -> Iterator[tuple[int, str]]:
            for number in self.ordered(results, outside):
                kind = held_type(operations[number].dtype)
                yield (number, f"const {kind} {self.name(number)} = {self._compute(number, refer)};")
                if number in self._kept:
                    yield number, f"{self.name(number)}_all[c] = {self.name(number)};"
                yield from (
                    (number, self._write(write, refer, fuses=True)) for write in by_result.pop(number, ())
                )
            yield from (
                (write.number, self._write(write, refer)) for rest in by_result.values() for write in rest
            )

        for number in (each for each in numbers if each in self._kept):
            yield f"alignas(64) {held_type(operations[number].dtype)} {self.name(number)}_all[{width}];"
        yield f"EACH({width}) {{"
        yield from self.commented(body())
        yield "}"

    def _compute(self, number: int, refer: Callable[[int], str]) -> str:
        return (
            self._load(number, refer)
            if self.operations[number].name == "load"
            else self.expression(number, refer)
        )

    def _load(self, number: int, refer: Callable[[int], str]) -> str:
        operation = self.operations[number]
        value, elements, *_ = operation.detail
        start = " + ".join([self.address(number), *map(refer, operation.operands)])
        return f"Widen({self.inputs[value]}[{start}{_channel(elements)}])"

    def _write(self, write: Write, refer: Callable[[int], str], *, fuses: bool = False) -> str:
        at = offset(None if write.is_sum else "edge", write.output.value, write.elements.start) + _channel(
            write.elements
        )
        if write.is_sum:
            return self.accumulation(f"sums.{write.array}[{at}]", write.number, refer, fuses=fuses)
        return f"Put({write.array}[{at}], {refer(write.number)});"


def _channel(elements: range) -> str:
    return "" if len(elements) == 1 else " + c" if elements.step == 1 else f" + c * {elements.step}"
