"""Prints the function with which a group of threads walks one run, in the phases that `cuda` describes."""

import collections
import functools
import math
import re
from collections.abc import Collection, Iterator

from jgs._compiler.cuda_layout import Layout, Part, power_of_two
from jgs._compiler.cuda_phases import Level, Phases
from jgs._compiler.printing import Printer, Write, held_type, identity, joining, literal, offset, stored_type
from jgs._compiler.program import Value

_INDICES = "const int64 other = link.other, edge = link.edge;"
# For loads that are made before it is known whether the edge is padding.
SAFE_INDICES = "const int64 other = link.other < 0 ? 0 : link.other, edge = link.edge;"


class Walk:
    """Prints the struct of one `Part`: its shared memory, and the function that computes its outputs."""

    # What the function takes besides its run, and for how many edges it loops.
    _ARGUMENTS, _LENGTH = "", "run.count"

    def __init__(self, printer: Printer, layout: Layout, part: Part, phases: Phases) -> None:
        self._printer, self._layout, self._part, self._phases = printer, layout, part, phases
        self._operations, self._name = printer.operations, printer.name
        self._repeats = printer.repeats
        self._scalar_writes = [write for write in part.writes if write.is_late]

    def _streamed(self, numbers: list[int]) -> list[int]:
        """The plain loads of vectors that each edge makes from the device's memory."""
        loads = (each for each in numbers if self._operations[each][:2] == ("load", ()))
        vectors = (each for each in loads if self._operations[each].width > 1)
        return [
            each
            for each in vectors
            if each not in self._printer.fixed and each not in self._printer.from_products
        ]

    def lines(self) -> Iterator[str]:
        phases, chunk = self._phases, self._phases.chunk
        yield "struct Memory {"
        alignment = 16 if phases.staged else 8
        yield f"struct alignas({alignment}) {{ Link link;{self._fields(phases.staged)} }} staged[{chunk}];"
        if phases.passed:
            yield f"struct {{{self._fields(phases.passed)} }} passed[{chunk}];"
        if phases.summed:
            count = sum(power_of_two(len(bundle)) for bundle in phases.summed)
            yield f"float sums[{chunk}][Threads::kWarps][{count | 1}];"
        for name, output in phases.assembled.items():
            yield f"alignas(16) {stored_type(output.dtype)} {name}[{output.value.aval.size}];"
        yield "uint64 exchange[2][Threads::kWarps];"
        yield "};"
        yield ""
        yield f"JGS_INLINE void Walk(const Arguments& a, const Run& run, Memory& memory{self._ARGUMENTS}) {{"
        yield "const int thread = Threads::Thread();"
        yield "const int64 row = run.row;"
        yield "int turn = 0;"
        yield from self._compute(self._printer.ordered(phases.held))
        for write in (each for each in self._part.writes if each.is_sum and not each.is_running):
            start, _ = self._printer.reducer(write.output)
            yield self._start(
                _total(write), held_type(write.output.value.aval.dtype), write.width, write.number, start
            )
        middle = [each for level in phases.middle for each in level.numbers]
        for number in (each for each in middle if self._operations[each].name == "running"):
            _, _, dtype, width, (_, start) = self._operations[number]
            yield self._start(self._state(number), held_type(dtype), width, number, literal(start))
        yield f"for (int first = 0; first < {self._LENGTH}; first += {chunk}) {{"
        yield f"const int count = run.count - first < {chunk} ? run.count - first : {chunk};"
        yield "const Link link = ReadLink(a.graph, a.sizes, run.first + first, thread, count);"
        if middle or phases.staged or len(self._scalar_writes) < len(self._part.writes):
            yield from self._first_phase()
            yield "Threads::Synchronize();"
            yield from self._second_phase()
            yield "Threads::Synchronize();"
        if self._scalar_writes:
            yield from self._third_phase()
        yield "}"
        yield from self._finish()
        yield "}"

    def _start(self, name: str, kind: str, width: int, number: int, start: str) -> str:
        statement = f"{name}{'[c]' * (width > 1)} = Start<{kind}>(run, {start});"
        return f"{self._type(kind, width, number)} {name}; {self._each(width, number, statement)}"

    def _state(self, number: int) -> str:
        return f"{self._name(number)}_state"

    def _first_phase(self) -> Iterator[str]:
        yield f"if (thread < {self._phases.chunk}) memory.staged[thread].link = link;"
        if staged := self._phases.staged:
            yield "if (link.other >= 0) {"
            yield _INDICES
            yield from self._compute(self._printer.ordered(staged, self._phases.held))
            yield from (f"memory.staged[thread].{name} = {name};" for name in map(self._name, staged))
            yield "}"

    def _second_phase(self) -> Iterator[str]:
        [level], index = self._phases.middle, self._printer.kernel.index
        streamed = self._streamed(level.numbers)
        ahead = streamed if self._part.loads_ahead else []
        arrays = dict.fromkeys(self._operations[each].detail.value for each in streamed)
        prefetched = [each for each in arrays if self._part.prefetches and (ahead or index(each) == "edge")]
        if ahead:
            yield f"struct {{{self._fields(ahead)} }} next;"
            yield from self._for_later_edge(
                "load", [f"next.{self._name(each)} = {self._load(each)};" for each in ahead]
            )
            yield "load(0);"
        if prefetched:
            rows = {
                f"a.{self._printer.inputs[each]} + {offset(index(each), each, 0)}": each
                for each in prefetched
            }
            calls = [f"Threads::Prefetch<{each.aval.size}>({row});" for row, each in rows.items()]
            yield from self._for_later_edge("prefetch", calls)
            yield f"prefetch({bool(ahead):d});"
        if (together := min(self._part.together, self._phases.chunk)) > 1:
            yield f'_Pragma("unroll 1") for (int batch = 0; batch < count; batch += {together}) {{'
            yield f"struct {{{self._fields(streamed)} }} all[{together}];"
            yield f"UNROLLED(i, {together}) {{"
            yield "const Link link = memory.staged[batch + i].link;"
            yield SAFE_INDICES
            yield from (f"all[i].{self._name(each)} = {self._load(each)};" for each in streamed)
            yield "}"
            yield f"UNROLLED(i, {together}) {{"
            yield "const int k = batch + i;"
            yield "const auto& loaded = all[i];"
        else:
            yield '_Pragma("unroll 1") for (int k = 0; k < count; ++k) {'
        if prefetched:
            yield f"prefetch(k + {1 + bool(ahead)});"
        if ahead:
            yield "const auto loaded = next;"
            yield "load(k + 1);"
        yield from self._edge(level, streamed if together > 1 else ahead)
        yield from "}" * (1 + (together > 1))

    def _edge(self, level: Level, loaded: list[int], for_padding: str = "") -> Iterator[str]:
        """The body of a loop over the edges `k`."""
        phases = self._phases
        yield "const auto& staged = memory.staged[k];"
        yield "const int64 other = staged.link.other, edge = staged.link.edge;"
        yield f"if (other < 0) {{ {for_padding}continue; }}" if for_padding else "if (other < 0) continue;"
        if not self._part.holds_rows:
            yield "const int64 row = Opaque(run.row), again = Opaque(0);"
        yield from (f"const auto {name} = staged.{name};" for name in map(self._name, phases.staged))
        yield from self._compute(level.numbers, level.writes, loaded)
        for name, output in phases.assembled.items():
            yield f"Threads::Copy(a.{name} + edge * {output.value.aval.size}, memory.{name});"
        if not level.leaves_scalars:
            return
        for number, bundle in enumerate(phases.summed):
            terms = ", ".join(map(self._in_thread, bundle))
            to = f"memory.sums[k][thread / 32] + {number * len(phases.summed[0])}"
            yield f"Threads::SumEach<{power_of_two(len(bundle))}>({{{{{terms}}}}}, {to});"
        for name in map(self._name, phases.passed):
            yield f"if (thread == 0) memory.passed[k].{name} = {name};"

    def _for_later_edge(self, name: str, lines: list[str]) -> Iterator[str]:
        yield f"const auto {name} = [&](int k) {{"
        yield "if (k >= count) return;"
        yield "const Link link = memory.staged[k].link;"
        yield SAFE_INDICES
        yield from lines
        yield "};"

    def _third_phase(self) -> Iterator[str]:
        phases = self._phases
        yield "if (link.other >= 0) {"
        yield _INDICES
        yield from (
            f"const auto {name} = memory.passed[thread].{name};" for name in map(self._name, phases.passed)
        )
        for index, number in enumerate(each for bundle in phases.summed for each in bundle):
            terms = (f"memory.sums[thread][{warp}][{index}]" for warp in range(self._layout.warps))
            yield f"const float {self._name(number)} = {' + '.join(terms)};"
        yield from self._compute(phases.late, self._scalar_writes)
        yield "}"

    def _finish(self) -> Iterator[str]:
        """A whole row's sums go to the output, and a piece's to its slot."""
        sums = [write for write in self._part.writes if write.is_sum]
        for write in (each for each in sums if each.is_late):
            join = self._printer.reducer(write.output)[1]
            yield f"{_total(write)} = Threads::AcrossWarp({_total(write)}, {join});"
        if not sums:
            return
        for start, ending, row in (
            ("if (run.slot < 0) {", "", "row"),
            ("} else {", "_pieces", "int64(run.slot)"),
        ):
            yield start
            for write in sums:
                guard = "if (thread == 0) " * (len(write.elements) == 1)
                total = self._state(write.number) if write.is_running else _total(write)
                width = self._operations[write.number].width if write.is_running else write.width
                yield guard + self._store(write, write.array + ending, row, total, width)
        yield "}"

    def _compute(
        self, numbers: list[int], writes: Collection[Write] = (), loaded: Collection[int] = ()
    ) -> Iterator[str]:
        """Each write comes as soon as its value exists."""
        waiting = collections.defaultdict(list)
        positions = collections.defaultdict(lambda: -1, {each: index for index, each in enumerate(numbers)})
        for write in (each for each in writes if not each.is_running):
            waiting[max(self._awaited(write), key=positions.__getitem__)].append(write)

        def lines() -> Iterator[tuple[int, str]]:
            for number in (each for each in numbers if self._operations[each].name != "constant"):
                name = self._name(number)
                yield (
                    number,
                    f"const auto {name} = loaded.{name};" if number in loaded else self._define(number),
                )
                yield from ((number, self._write(write, fuses=True)) for write in waiting.pop(number, ()))
            for rest in waiting.values():
                yield from ((write.number, self._write(write, fuses=False)) for write in rest)

        return self._printer.commented(lines())

    def _awaited(self, write: Write) -> list[int]:
        return [write.number]

    def _define(self, number: int) -> str:
        operation, name = self._operations[number], self._name(number)
        kind, width = held_type(operation.dtype), operation.width
        refer = functools.partial(self._refer, number)
        if operation.name == "running":
            update = self._printer.update(number, self._state(number) + "[c]" * (width > 1), refer)
            return f"const auto {name} = {self._state(number)}; {self._each(width, number, update)}"
        if operation.name == "within":
            (join, depth), [vector] = operation.detail, operation.operands
            arguments = f"{self._whole(vector)}, {joining(join, operation.dtype)}"
            return f"const auto {name} = Width{width}::Within<{depth}>({arguments});"
        if operation.name == "across":
            join = joining(operation.detail, operation.dtype)
            text = f"Threads::Across({self._in_thread(number)}, {join}, memory.exchange, turn)"
        elif operation.name != "load":
            text = self._printer.expression(number, refer)
        elif width > 1 and all(self._operations[each].width == 1 for each in operation.operands):
            return f"const auto {name} = {self._load(number)};"
        else:
            elements = operation.detail.elements
            channel = f" + Width{len(elements)}::Channel(c) * {elements.step}" * (len(elements) > 1)
            text = f"Widen(Read({self._pointer(number)}{channel}))"
        if width == 1:
            return f"const {kind} {name} = {text};"
        return f"{self._type(kind, width, number)} {name}; " + self._each(
            width, number, f"{name}[c] = {text};"
        )

    def _in_thread(self, number: int) -> str:
        """The reduction of the channels that one thread holds."""
        _, [vector], dtype, _, join = self._operations[number]
        arguments = self._whole(vector), identity(join, dtype), joining(join, dtype)
        return f"Width{self._operations[vector].width}::InThread({', '.join(arguments)})"

    def _whole(self, number: int) -> str:
        """The vector with all of a thread's channels."""
        name, width = self._name(number), self._operations[number].width
        return f"Width{width}::Expand({name})" if self._repeats[number] > 1 else name

    def _pointer(self, number: int) -> str:
        operation = self._operations[number]
        array = operation.detail.value
        terms = self._source(number) + [self._refer(number, each) for each in operation.operands]
        is_repeated = self._printer.kernel.index(array) == "shared" and not self._part.holds_rows
        return " + ".join(terms + ["again"] * (is_repeated and operation.width > 1))

    def _source(self, number: int) -> list[str]:
        """The array that a load reads, and where."""
        return [
            f"a.{self._printer.inputs[self._operations[number].detail.value]}",
            self._printer.address(number),
        ]

    def _target(self, write: Write, array: str, row: str) -> str:
        if array in self._phases.assembled and not write.is_late:
            return f"memory.{array} + {write.elements.start}"
        return f"a.{array} + {offset(row, write.output.value, write.elements.start)}"

    def _load(self, number: int) -> str:
        operation = self._operations[number]
        value, elements, multiple, repeat = operation.detail
        if repeat > 1:
            options = f"{held_type(operation.dtype)}, {elements.step}, {repeat}"
            return f"Width{operation.width}::LoadRepeated<{options}>({self._pointer(number)})"
        options = f"{held_type(operation.dtype)}, {elements.step}, {self._at_once(value, elements, multiple)}"
        return f"Width{operation.width}::Load<{options}>({self._pointer(number)})"

    def _at_once(self, value: Value, elements: range, multiple: int = 0) -> int:
        """How many neighbouring channels are always one aligned access."""
        most = min(self._layout.pack(len(elements)), 16 // value.aval.dtype.itemsize)
        return math.gcd(most, elements.start, value.aval.size, multiple) if elements.step == 1 else 1

    def _write(self, write: Write, *, fuses: bool) -> str:
        width, name = write.width, self._name(write.number)
        if write.is_sum:
            total = _total(write) + "[c]" * (width > 1)
            refer = functools.partial(self._refer, write.number)
            return self._each(
                width, write.number, self._printer.accumulation(total, write.number, refer, fuses=fuses)
            )
        return self._store(write, write.array, "edge", name, self._operations[write.number].width)

    def _store(self, write: Write, array: str, row: str, text: str, width: int) -> str:
        """Stores the variable `text`, which has this `width`. A scalar is first spread over a wider strip."""
        if width < write.width:
            kind = self._type(held_type(self._operations[write.number].dtype), write.width, write.number)
            store = self._store(write, array, row, "whole", write.width)
            return (
                f"{{ {kind} whole; {self._each(write.width, write.number, f'whole[c] = {text};')} {store} }}"
            )
        elements, value = write.elements, write.output.value
        to = self._target(write, array, row)
        if len(elements) == 1:
            return "if (thread == 0) " * write.is_operand + f"Put(*({to}), {text});"
        if write.width > len(elements):
            depth = write.width // len(elements)
            return f"Width{write.width}::StoreRepeated<{depth}>({to}, {text});"
        options = f"{elements.step}, {self._at_once(value, elements)}"
        text = f"Width{len(elements)}::Expand({text})" if self._repeats[write.number] > 1 else text
        return f"Width{len(elements)}::Store<{options}>({to}, {text});"

    def _fields(self, numbers: list[int]) -> str:
        types = (
            self._type(held_type(self._operations[each].dtype), self._operations[each].width, each)
            for each in numbers
        )
        return "".join(f" {kind} {self._name(each)};" for kind, each in zip(types, numbers, strict=True))

    def _refer(self, reader: int, number: int) -> str:
        """The channel of an operand that goes with the reader's channel `c`."""
        width, is_spread = self._operations[number].width, self._repeats[reader] == 1 < self._repeats[number]
        return self._name(number) + (f"[c / {self._layout.pack(width)}]" if is_spread else "[c]") * (
            width > 1
        )

    def _type(self, kind: str, width: int, number: int) -> str:
        return f"Vector<{kind}, {self._layout.count(width, self._repeats[number])}>" if width > 1 else kind

    def _each(self, width: int, number: int, statement: str) -> str:
        """Repeats it for a thread's channels `c`. Loops of one turn would double NVRTC's time."""
        count = self._layout.count(width, self._repeats[number])
        return f"EACH({count}) {statement}" if width > 1 and count > 1 else re.sub(r"\bc\b", "0", statement)


def _total(write: Write) -> str:
    return f"{write.array}_{write.elements.start}"
