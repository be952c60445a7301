"""Prints a kernel as C++ for a CPU.

The source has two functions, which the row scheduler calls (`include/cpu_entry.h`). `Walk` takes a row's
edges one by one, and `Finish` writes the row's sums. An edge's scalars are plain variables. Its vectors are
computed in loops over the channels, which the compiler vectorises. One loop holds all that it can, so that
values stay in registers. A reduction or a call to the C library begins a new one. A vector that repeats a
number for each of its `heads` is held as those numbers, and has shorter loops of its own.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterator

from jgs._compiler.kernel import Kernel
from jgs._compiler.operations import RULES
from jgs._compiler.printing import Printer, Write, held_type, indented, joining, literal, offset, stored_type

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
        yield from self._finish()
        yield "}"
        yield ""
        yield f'extern "C" const PrintedKernel jgs_entry = {{Walk, Finish, sizeof(Sums), {self._work()}}};'

    def _finish(self) -> Iterator[str]:
        if self.is_softmax:
            top, _, *means = (output.value.aval for output in self.kernel.sums)
            options = ", ".join([stored_type(top.dtype), "Sums", *(str(each.size) for each in (top, *means))])
            yield f"FinishSoftmax<{options}>(call.arrays + {len(self.inputs)}, row, (const Sums*)sums, count, how);"
            return
        for index, (name, output) in enumerate(self.sums.items(), len(self.inputs)):
            partial = f"((const Sums*)sums)->{name}"
            arguments = (
                f"call.arrays[{index}], row, {partial}, count, sizeof(Sums), how, {self.reducer(output)[1]}"
            )
            yield f"FinishRow<{output.value.aval.size}>({arguments});"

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
        for name, output in () if self.is_softmax else self.sums.items():
            yield f"EACH({output.value.aval.size}) sums.{name}[c] = {self.reducer(output)[0]};"
        for number in (each for each in self.needed if self.operations[each].name == "running"):
            _, _, dtype, width, (_, start) = self.operations[number]
            state, count = f"{self.name(number)}_state", width // self._repeats[number]
            yield f"alignas(64) {held_type(dtype)} {state}[{count}]; EACH({count}) {state}[c] = {literal(start)};"
        yield "if (begin < end) {"
        self._loops = self._assign_loops()
        self._kept = self._kept_in_arrays()
        yield from self._region([number for number in self.needed if number in self.fixed], [])
        yield "for (int64 position = begin; position < end; ++position) {"
        yield from self._prefetches()
        yield "const int64 other = uint32(call.others[position]);"
        yield "const int64 edge = call.edges ? uint32(call.edges[position]) : position;"
        yield "if (other >= call.num_others || edge >= call.num_edges) continue;"
        writes = [write for write in self.writes if not write.is_running]
        yield from self._region([number for number in self.needed if number not in self.fixed], writes)
        yield "}"
        yield "}"
        for write in (each for each in self.writes if each.is_running):
            held = self.operations[write.number].width // self._repeats[write.number]
            at, state = (
                f"{write.elements.start} + c * {write.elements.step}",
                f"{self.name(write.number)}_state",
            )
            yield f"EACH({len(write.elements)}) sums.{write.array}[{at}] = {state}[c / {len(write.elements) // held}];"
        yield "}"

    @functools.cached_property
    def _repeats(self) -> dict[int, int]:
        """How many neighbouring channels of each operation are always equal."""
        found: dict[int, int] = {}
        for number in self.needed:
            name, operands, _, width, detail = self.operations[number]
            vectors = [found[each] for each in operands if self.operations[each].width > 1]
            if name == "within":
                found[number] = detail[1]
            elif name == "load":
                found[number] = detail.repeat
            else:
                found[number] = math.gcd(*vectors) if width > 1 else 1
        return found

    def _home(self, number: int) -> tuple[bool, int, int]:
        """Operations of one width that agree in this share a loop."""
        return number in self.fixed, self._loops[number], self._repeats[number]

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
            loop = max(earlier, default=0) + (operation.name in ("across", "within"))
            if operation.width > 1 and number not in self.fixed and not self._is_read_again(number):
                loop = max(loop, 2 * (rank // share))
            loops[number] = loop + (operation.width > 1 and loop % 2 != self._calls_library(number))
        return loops

    def _is_read_again(self, number: int) -> bool:
        return self.operations[number].name == "load" and not self.operations[number].operands

    def _write_loop(self, write: Write) -> tuple[int, int, int]:
        """Its number, its length, and the channels for which each turn stands."""
        loop = 0 if write.number in self.fixed else self._loops[write.number]
        return loop + loop % 2, len(write.elements), write.width // len(write.elements)

    def _kept_in_arrays(self) -> set[int]:
        """The vectors that are read outside the loop that computes them. A plain load is just made again."""
        kept = {
            write.number
            for write in self.writes
            if not write.is_running and self._home(write.number) != (False, *self._write_loop(write)[::2])
        }
        for number in self.needed:
            kept.update(
                each for each in self.operations[number].operands if self._home(each) != self._home(number)
            )
        return {each for each in kept if self.operations[each].width > 1 and not self._is_read_again(each)}

    def _region(self, numbers: list[int], writes: list[Write]) -> Iterator[str]:
        """The operations before the loop over the edges, or those in it."""
        groups = collections.defaultdict[tuple[int, int, int], tuple[list[int], list[Write]]](
            lambda: ([], [])
        )
        for number in numbers:
            (name, _, _, width, _), repeat = self.operations[number], self._repeats[number]
            if name != "constant" and not (width > 1 and self._is_read_again(number)):
                shape = (1, 1) if name == "within" else (width // repeat, repeat)
                groups[self._loops[number], *shape][0].append(number)
        for write in writes:
            groups[self._write_loop(write)][1].append(write)
        for (_, length, repeat), (own, written) in sorted(groups.items()):
            if length == 1:
                yield from self.commented(line for number in own for line in self._scalar(number))
                yield from (self._write(write, self.name) for write in written)
            else:
                yield from self._loop(length, repeat, own, written)

    def _scalar(self, number: int) -> Iterator[tuple[int, str]]:
        operation = self.operations[number]
        kind, name = held_type(operation.dtype), self.name(number)
        if operation.name not in ("across", "within"):
            yield number, self._define(number, self.name, "0")
            return
        [vector] = operation.operands
        width, channel = (
            self.operations[vector].width,
            "c" + f" / {self._repeats[vector]}" * (self._repeats[vector] > 1),
        )
        given = (
            self._load(vector, self.name, channel)
            if self._is_read_again(vector)
            else f"{self.name(vector)}_all[{channel}]"
        )
        yield number, f"alignas(64) {kind} {name}_terms[{width}];"
        yield number, f"EACH({width}) {name}_terms[c] = {given};"
        if operation.name == "across":
            yield (
                number,
                f"const {kind} {name} = Across<{width}>({name}_terms, {joining(operation.detail, operation.dtype)});",
            )
        else:
            join, depth = operation.detail
            yield number, f"alignas(64) {kind} {name}_all[{width // depth}];"
            yield (
                number,
                f"Within<{width // depth}, {depth}>({name}_terms, {name}_all, {joining(join, operation.dtype)});",
            )

    def _loop(self, length: int, repeat: int, numbers: list[int], writes: list[Write]) -> Iterator[str]:
        operations, own = self.operations, set(numbers)
        outside = {
            each
            for each in self.needed
            if each not in own and not (operations[each].width > 1 and self._is_read_again(each))
        }
        results = [write.number for write in writes] + [
            each for each in numbers if each in self._kept or operations[each].name == "running"
        ]
        by_result = collections.defaultdict(list)
        for write in writes:
            by_result[write.number].append(write)

        depths = set[int]()  # A number that stands for so many turns is read once for them all.

        def channel(number: int) -> str:
            if (depth := self._repeats[number] // repeat) <= 1:
                return "c"
            depths.add(depth)
            return f"first / {depth}"

        def refer(number: int) -> str:
            is_kept = number in outside and operations[number].width > 1
            return f"{self.name(number)}_all[{channel(number)}]" if is_kept else self.name(number)

        def body() -> Iterator[tuple[int, str]]:
            for number in self.ordered(results, outside):
                yield number, self._define(number, refer, channel(number))
                if number in self._kept:
                    yield number, f"{self.name(number)}_all[c] = {self.name(number)};"
                yield from (
                    (number, self._write(write, refer, fuses=True)) for write in by_result.pop(number, ())
                )
            yield from (
                (write.number, self._write(write, refer)) for rest in by_result.values() for write in rest
            )

        for number in (each for each in numbers if each in self._kept):
            yield f"alignas(64) {held_type(operations[number].dtype)} {self.name(number)}_all[{length}];"
        lines, depth = list(self.commented(body())), math.gcd(*depths)
        yield f"EACH_HEAD({length}, {depth}) EACH_OF_HEAD({depth}) {{" if depth else f"EACH({length}) {{"
        yield from lines
        yield "}"

    def _define(self, number: int, refer: Callable[[int], str], channel: str) -> str:
        operation, name = self.operations[number], self.name(number)
        start = f"const {held_type(operation.dtype)} {name} ="
        if operation.name == "running":
            state = f"{name}_state[{channel}]"
            return f"{start} {state}; {self.update(number, state, refer)}"
        return f"{start} {self._load(number, refer, channel) if operation.name == 'load' else self.expression(number, refer)};"

    def _load(self, number: int, refer: Callable[[int], str], channel: str) -> str:
        operation = self.operations[number]
        value, elements, *_ = operation.detail
        start = " + ".join([self.address(number), *map(refer, operation.operands)])
        return f"Widen({self.inputs[value]}[{start}{_channel(elements, channel)}])"

    def _write(self, write: Write, refer: Callable[[int], str], *, fuses: bool = False) -> str:
        at = offset(None if write.is_sum else "edge", write.output.value, write.elements.start) + _channel(
            write.elements
        )
        if write.is_sum:
            return self.accumulation(f"sums.{write.array}[{at}]", write.number, refer, fuses=fuses)
        return f"Put({write.array}[{at}], {refer(write.number)});"


def _channel(elements: range, channel: str = "c") -> str:
    return "" if len(elements) == 1 else f" + {channel}" + f" * {elements.step}" * (elements.step != 1)
