"""Prints a kernel as C++ for a CPU.

The source has two functions, which the row scheduler calls (`include/cpu_entry.h`). `Walk` takes a row's
edges, and `Finish` writes the row's sums. An edge's scalars are plain variables. Its vectors are computed in
loops over the channels (`cpp_loops`), which the compiler vectorises.
"""

import collections
import math
from collections.abc import Callable, Iterable, Iterator

from jgs._compiler.cpp_loops import Loop, Loops
from jgs._compiler.kernel import Kernel
from jgs._compiler.operations import RULES
from jgs._compiler.printing import Printer, Write, held_type, indented, joining, literal, offset, stored_type

# The rows of the edge this far ahead are prefetched. Wide rows take long enough that a few edges will do.
_BYTES_AHEAD, _FEWEST_AHEAD, _MOST_AHEAD = 4096, 2, 16
# A vector instruction takes about as long as touching this many bytes for each of its channels.
_BYTES_PER_INSTRUCTION = 0.5
# So many edges go through a stage together.
_BATCH = 8


def source_of(kernel: Kernel) -> str:
    return indented(_CppPrinter(kernel).lines())


class _CppPrinter(Printer):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._loops = Loops(self)

    def lines(self) -> Iterator[str]:
        yield f"// One pass of a message, with its edges grouped by {self.kernel.end}. jgs has printed it."
        yield '#include "cpu.h"'
        yield ""
        yield "struct alignas(8) Sums {"
        for name, output in self.sums.items():
            yield f"{stored_type(output.value.aval.dtype)} {name}[{output.value.aval.size}];"
        yield "};"
        yield ""
        yield "static void Walk(const Call& call, int64 row, int64 begin, int64 end, void* partial) {"
        yield from self._walk()
        yield "}"
        yield ""
        yield "static void Finish(const Call& call, int64 row, const void* own, int64 count, Ending how) {"
        yield "const Sums* const sums = (const Sums*)own;"
        yield from self._finish()
        yield "}"
        yield ""
        yield f'extern "C" const PrintedKernel jgs_entry = {{Walk, Finish, sizeof(Sums), {self._work()}}};'

    def _finish(self) -> Iterator[str]:
        if self.is_softmax:
            top, _, *means = (output.value.aval for output in self.kernel.sums)
            options = ", ".join([stored_type(top.dtype), "Sums", *(str(each.size) for each in (top, *means))])
            yield f"FinishSoftmax<{options}>(call.arrays + {len(self.inputs)}, row, sums, count, how);"
            return
        for index, (name, output) in enumerate(self.sums.items(), len(self.inputs)):
            arguments = f"call.arrays[{index}], row, sums->{name}, count, sizeof(Sums), how"
            yield f"FinishRow<{output.value.aval.size}>({arguments}, {self.reducer(output)[1]});"

    def _work(self) -> int:
        operations = [self.operations[number] for number in self.needed if number not in self.fixed]
        costs = (
            RULES[each.name].cost * _BYTES_PER_INSTRUCTION if each.name in RULES else 4 for each in operations
        )
        return 1 + int(sum(cost * max(each.width, 8) for cost, each in zip(costs, operations, strict=True)))

    def _walk(self) -> Iterator[str]:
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
            yield self._array(number, "state")
            start = literal(self.operations[number].detail[1])
            yield f"EACH({self._length(number)}) {self.name(number)}_state[c] = {start};"
        yield "if (begin < end) {"
        yield from self._run(self._loops.before)
        yield from self._in_stages() if len(self._loops.stages) > 1 else self._one_by_one()
        yield "}"
        for write in (each for each in self.writes if each.is_running):
            count, at = len(write.elements), f"{write.elements.start}{_channel(write.elements)}"
            state = f"{self.name(write.number)}_state[{_divided('c', count // self._length(write.number))}]"
            yield f"EACH({count}) sums.{write.array}[{at}] = {state};"

    def _one_by_one(self) -> Iterator[str]:
        yield "for (int64 position = begin; position < end; ++position) {"
        yield from self._prefetches(0)
        yield "const auto [other, edge] = ReadLink(call, position);"
        yield "if (other < 0) continue;"
        yield from self._run(self._loops.stages[0])
        yield "}"

    def _in_stages(self) -> Iterator[str]:
        loops = self._loops
        yield "for (int64 next = begin; next < end;) {"
        yield f"const Batch<{_BATCH}> batch(call, next, end);"
        for number in (each for each in self.needed if each in loops.passed):
            yield self._array(number, f"batch[{_BATCH}]")
        for index, stage in enumerate(loops.stages):
            yield "for (int k = 0; k < batch.count; ++k) {"
            yield "const auto [position, other, edge] = batch.at[k];"
            yield from self._prefetches(index)
            for number in (each for each in loops.read_by(stage) if each in loops.passed):
                name, is_scalar = self.name(number), self.operations[number].width == 1
                yield f"const auto {name} = {name}_batch[k][0];" if is_scalar else self._declare(number)
            yield from self._run(stage)
            for number in (each for loop in stage for each in loop.numbers if each in loops.passed):
                if self.operations[number].width == 1:
                    yield f"{self.name(number)}_batch[k][0] = {self.name(number)};"
            yield "}"
        yield "}"

    def _prefetches(self, stage: int) -> Iterator[str]:
        """Each stage fetches its share of a row, so that memory is busy during all of them."""
        rows = [(name, value.aval, self.kernel.index(value)) for value, name in self.inputs.items()]
        rows = [each for each in rows if each[2] in ("other", "edge")]
        rows += [(name, output.value.aval, "edge") for name, output in self.stores.items()]
        row_bytes, stages = sum(row.size * row.dtype.itemsize for _, row, _ in rows), len(self._loops.stages)
        distance = min(
            max(_BYTES_AHEAD // max(row_bytes, 1), _FEWEST_AHEAD, _BATCH * (stages > 1)), _MOST_AHEAD
        )
        yield f"if (const int64 later = position + {distance}; later < call.num_edges) {{"
        for name, row, index in rows:
            guard, ids = ("", "others") if index == "other" else ("if (call.edges) ", "edges")
            yield f"{guard}PrefetchRow<{row.size}, {stage}, {stages}>({name}, call.{ids}[later]);"
        yield "}"

    def _length(self, number: int) -> int:
        return self.operations[number].width // self.repeats[number]

    def _array(self, number: int, suffix: str) -> str:
        kind = held_type(self.operations[number].dtype)
        return f"alignas(64) {kind} {self.name(number)}_{suffix}[{self._length(number)}];"

    def _declare(self, number: int) -> str:
        """The array in which a vector outlives its loop."""
        name = self.name(number)
        return (
            f"auto& {name}_all = {name}_batch[k];"
            if number in self._loops.passed
            else self._array(number, "all")
        )

    def _run(self, loops: Iterable[Loop]) -> Iterator[str]:
        for loop in loops:
            if loop.length == 0:
                yield from self.commented(
                    (each, line) for each in loop.numbers for line in self._reduce(each)
                )
            elif loop.length == 1:
                yield from self.commented((each, self._define(each, self.name, "0")) for each in loop.numbers)
                yield from (self._write(write, self.name) for write in loop.writes)
            else:
                yield from self._loop(loop)

    def _reduce(self, number: int) -> Iterator[str]:
        operation, name = self.operations[number], self.name(number)
        [vector], kind = operation.operands, held_type(operation.dtype)
        width, channel = self.operations[vector].width, _divided("c", self.repeats[vector])
        terms = f"{self.name(vector)}_all"
        if operation.name == "across" or self._loops.is_read_again(vector) or self.repeats[vector] > 1:
            given = (
                self._load(vector, self.name, channel)
                if self._loops.is_read_again(vector)
                else f"{terms}[{channel}]"
            )
            terms = f"{name}_terms"
            yield f"alignas(64) {kind} {terms}[{width}];"
            yield f"EACH({width}) {terms}[c] = {given};"
        if operation.name == "across":
            function = joining(operation.detail, operation.dtype)
            yield f"const {kind} {name} = Across<{width}>({terms}, {function});"
        else:
            join, depth = operation.detail
            yield self._declare(number)
            yield f"Within<{width // depth}, {depth}>({terms}, {name}_all, {joining(join, operation.dtype)});"

    def _loop(self, loop: Loop) -> Iterator[str]:
        operations, kept, outside = self.operations, self._loops.kept, {*self._loops.read_by([loop])}
        results = [write.number for write in loop.writes]
        results += [each for each in loop.numbers if each in kept or operations[each].name == "running"]
        by_result = collections.defaultdict(list)
        for write in loop.writes:
            by_result[write.number].append(write)
        depths = set[int]()  # A number that stands for so many turns is read once for them all.

        def channel(number: int) -> str:
            if (depth := self.repeats[number] // loop.repeat) <= 1:
                return "c"
            depths.add(depth)
            return f"first / {depth}"

        def refer(number: int) -> str:
            is_kept = number in outside and operations[number].width > 1
            return f"{self.name(number)}_all[{channel(number)}]" if is_kept else self.name(number)

        def body() -> Iterator[tuple[int, str]]:
            for number in (
                each for each in self.ordered(results, outside) if operations[each].name != "constant"
            ):
                yield number, self._define(number, refer, channel(number))
                if number in kept:
                    yield number, f"{self.name(number)}_all[c] = {self.name(number)};"
                yield from (
                    (number, self._write(write, refer, fuses=True)) for write in by_result.pop(number, ())
                )
            yield from (
                (write.number, self._write(write, refer)) for rest in by_result.values() for write in rest
            )

        yield from (self._declare(number) for number in loop.numbers if number in kept)
        lines, depth = list(self.commented(body())), math.gcd(*depths)
        yield (
            f"EACH_HEAD({loop.length}, {depth}) EACH_OF_HEAD({depth}) {{"
            if depth
            else f"EACH({loop.length}) {{"
        )
        yield from lines
        yield "}"

    def _define(self, number: int, refer: Callable[[int], str], channel: str) -> str:
        operation, name = self.operations[number], self.name(number)
        start = f"const {held_type(operation.dtype)} {name} ="
        if operation.name == "running":
            state = f"{name}_state[{channel}]"
            return f"{start} {state}; {self.update(number, state, refer)}"
        text = (
            self._load(number, refer, channel) if operation.name == "load" else self.expression(number, refer)
        )
        return f"{start} {text};"

    def _load(self, number: int, refer: Callable[[int], str], channel: str) -> str:
        operation = self.operations[number]
        value, elements, *_ = operation.detail
        start = " + ".join([self.address(number), *map(refer, operation.operands)])
        return f"Widen({self.inputs[value]}[{start}{_channel(elements, channel)}])"

    def _write(self, write: Write, refer: Callable[[int], str], *, fuses: bool = False) -> str:
        start = offset(None if write.is_sum else "edge", write.output.value, write.elements.start)
        at = start + _channel(write.elements)
        if write.is_sum:
            return self.accumulation(f"sums.{write.array}[{at}]", write.number, refer, fuses=fuses)
        return f"Put({write.array}[{at}], {refer(write.number)});"


def _channel(elements: range, channel: str = "c") -> str:
    return "" if len(elements) == 1 else f" + {channel}" + f" * {elements.step}" * (elements.step != 1)


def _divided(channel: str, by: int) -> str:
    return channel if by == 1 else f"{channel} / {by}"
