"""Prints a kernel as CUDA C++.

A group of threads walks one run (`cuda_layout`), a *chunk* of up to 32 edges at a time, in three phases:

1. Each thread takes one edge. It reads the indices, computes the edge's scalars, and *stages* in shared
   memory those that the vectors need. So no scalar is computed by every thread.
2. All threads take each edge in turn, with their own channels of its vectors. The next edges' vectors are
   loaded meanwhile.
3. Each thread takes one edge again, and finishes its scalar outputs, such as those that follow from a sum
   over channels.

A second launch merges the pieces of long rows, for all outputs, and fills in the padding. The classes that
the source uses are in `include/cuda.h`.
"""

import collections
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from jgs._compiler import cuda_layout
from jgs._compiler.cuda_layout import WARP, Layout, Part
from jgs._compiler.kernel import Kernel
from jgs._compiler.operations import RULES
from jgs._compiler.plan import TUNE
from jgs._compiler.printing import Printer, Write, held_type, identity, indented, joining, offset, stored_type
from jgs._compiler.program import Value

NAMES = "jgs_propagate", "jgs_propagate_finish"
FINISH_THREADS = 512  # kFinishThreads in cuda.h
_BLOCK_THREADS = 128
# More shared memory for each warp would leave an SM fewer warps than its registers do.
_SHARED_PER_WARP, _SHARED_PER_BLOCK = 6 << 10, 40 << 10
# Reading a staged scalar takes about as long as this many instructions.
_STAGING_COST = 2


class Printed(NamedTuple):
    source: str
    block_threads: int
    runs_per_block: int
    parts: int  # Each has thread blocks of its own.
    group_registers: int  # Those of all threads of a group.
    merge_tiles: int  # The sums' columns are merged in this many tiles.


def print_kernel(kernel: Kernel) -> Printed:
    printer = Printer(kernel)
    layout, parts = cuda_layout.choose(printer)
    groups = max(TUNE.get("block", _BLOCK_THREADS) // layout.threads, 1) if layout.threads <= WARP else 1
    walks = [_Walk(printer, layout, part, groups) for part in parts]
    tiles = [_merge_tiles(output.value) for output in kernel.sums]

    def lines() -> Iterator[str]:
        yield f"// One pass of a message, with its edges grouped by {kernel.end}. jgs has printed it."
        yield '#include "cuda.h"'
        yield ""
        yield "struct Arguments {"
        yield "Graph graph;"
        yield from (
            f"const {stored_type(value.aval.dtype)}* {name};" for value, name in printer.inputs.items()
        )
        yield from (
            f"{stored_type(each.dtype)}* {name};" for name, each in (printer.sums | printer.stores).items()
        )
        yield from (
            f"{stored_type(each.value.aval.dtype)}* {name}_pieces;" for name, each in printer.sums.items()
        )
        yield "Sizes sizes;"
        yield "};"
        yield ""
        yield f"using Threads = Group<{layout.threads}>;"
        widths = {printer.operations[each].width for each in printer.needed} | {
            len(each.elements) for each in printer.writes
        }
        for width in sorted(widths - {1}):
            yield f"using Width{width} = Channels<{width}, {layout.threads}, {layout.pack(width)}>;"
        for index, walk in enumerate(walks):
            yield ""
            yield f"struct Part{index} {{"
            yield from walk.lines()
            yield "};"
        yield ""
        blocks = TUNE.get("maxreg") and 65536 // TUNE["maxreg"] // (groups * layout.threads)
        yield f"JGS_KERNEL({NAMES[0]}, {groups * layout.threads}, {blocks or 1}) {{"
        yield f"__shared__ union {{ {' '.join(f'Part{index}::Memory part{index};' for index in range(len(parts)))} }} memory[{groups}];"
        yield f"const int group = threadIdx.x / {layout.threads};"
        yield f"const Run run = ReadRun(a.graph, a.sizes, blockIdx.x / {len(parts)} * {groups}ll + group);"
        yield "if (run.row < 0) return;"
        for index in range(len(parts)):
            yield f"if (blockIdx.x % {len(parts)} == {index}) Part{index}::Walk(a, run, memory[group].part{index});"
        yield "}"
        yield ""
        yield f"JGS_KERNEL({NAMES[1]}, kFinishThreads) {{"
        yield "__shared__ Pack<float, 4> memory[kFinishThreads];"
        yield "if (blockIdx.x < a.sizes.merge_blocks) {"
        yield "const Merge merge(a.graph, a.sizes);"
        for index, (name, output) in enumerate(printer.sums.items()):
            yield f"merge.Output<{output.value.aval.size}>(a.{name}, a.{name}_pieces, {sum(tiles[:index])}, memory);"
        yield "} else {"
        yield "const Fill fill(a.graph, a.sizes);"
        yield from (
            f"fill.Output<{output.value.aval.size}>(a.{name});" for name, output in printer.stores.items()
        )
        yield "}"
        yield "}"
        yield ""
        yield f"JGS_EXPORT({', '.join(NAMES)})"

    registers = layout.threads * max(walk.registers for walk in walks)
    return Printed(indented(lines()), groups * layout.threads, groups, len(parts), registers, sum(tiles))


def _merge_tiles(value: Value) -> int:
    """As `Merge::Output` cuts a row."""
    pack = 4 if value.aval.size % 4 == 0 and value.aval.dtype.itemsize == 4 else 1
    return -(-value.aval.size // (WARP * pack))


class _Walk:
    """The function that walks a run for one part of the outputs."""

    def __init__(self, printer: Printer, layout: Layout, part: Part, groups: int) -> None:
        self._printer, self._layout, self._part = printer, layout, part
        self._operations = operations = printer.operations
        self._name = printer.name
        self._vector_writes = [write for write in part.writes if len(write.elements) > 1]
        self._scalar_writes = [write for write in part.writes if len(write.elements) == 1]
        needed = operations.needed_by(write.number for write in part.writes)
        is_vector = {number for number in needed if operations[number].width > 1}
        after_vectors = set(is_vector)  # These cannot be computed by one thread alone.
        for number in needed:
            if not after_vectors.isdisjoint(operations[number].operands):
                after_vectors.add(number)
        self._held = self._choose_held(needed, after_vectors)

        # Phase 2 computes the vectors and all that they need. Any other float32 sum is only added up per warp.
        vectors = [
            *(write.number for write in self._vector_writes),
            *(each for each in needed if each in is_vector),
        ]
        middle = set(operations.needed_by(vectors, self._held))
        reductions = [
            each for each in needed if operations[each].name == "across" and each not in middle | self._held
        ]
        self._summed = [
            each
            for each in reductions
            if operations[each].detail == "add" and operations[each].dtype == np.float32
        ]
        self._results = [write.number for write in self._vector_writes] + [
            each for each in reductions if each not in self._summed
        ]
        self._results += [operations[each].operands[0] for each in self._summed]
        self._late_known = self._held | {*reductions} | (middle & after_vectors)
        late = operations.needed_by((write.number for write in self._scalar_writes), self._late_known)
        read = [
            *(write.number for write in self._scalar_writes),
            *(each for number in late for each in operations[number].operands),
        ]
        self._passed = [
            each
            for each in dict.fromkeys(read)
            if each in self._late_known - self._held and each not in self._summed
        ]
        self._results += self._passed

        passed_bytes = 8 + 8 * len(self._passed) + 4 * self._padded_sums() * max(layout.threads // WARP, 1)
        self._staged = self._choose_staged(after_vectors, _SHARED_PER_BLOCK // groups - passed_bytes)
        edge_bytes = passed_bytes + sum(max(operations[each].dtype.itemsize, 4) for each in self._staged)
        room = _SHARED_PER_WARP * layout.threads // WARP
        self._chunk = max(
            min(1 << max(room // edge_bytes, 1).bit_length() - 1, layout.threads, TUNE.get("chunk", WARP)), 1
        )

        self._order = operations.ordered(self._results, self._held | set(self._staged))
        self._ahead = [
            each
            for each in self._order
            if each in is_vector
            and operations[each].name == "load"
            and not operations[each].operands
            and each not in printer.fixed
        ]
        self._copies = TUNE.get("copies", 0) if self._ahead else 0
        self._depth = self._choose_depth() if self._ahead and not self._copies else 0
        self.registers = min(part.registers + self._depth * part.streamed, 255)

    def _choose_depth(self) -> int:
        """For how many edges ahead the vectors are in registers."""
        if "depth" in TUNE:
            return TUNE["depth"]
        part = self._part
        return next(
            (
                depth
                for depth, most in ((4, 64), (2, 96), (1, 232))
                if part.registers + depth * part.streamed <= most
            ),
            0,
        )

    def _choose_held(self, needed: list[int], after_vectors: set[int]) -> set[int]:
        fixed = {each for each in needed if each in self._printer.fixed}
        constants = {each for each in fixed if self._operations[each].name == "constant"}
        scalars = [
            each
            for each in fixed - constants
            if self._operations[each].width == 1 and self._operations[each].name == "load"
        ]
        if not self._part.holds_rows:
            return constants
        return (
            fixed
            if len(scalars) <= 32
            else constants
            | {
                each
                for each in fixed
                if self._operations[each].name == "load"
                and self._operations[each].width > 1
                and not self._operations[each].operands
            }
        )

    def _choose_staged(self, after_vectors: set[int], room: int) -> list[int]:
        """The scalars that the vectors read, or the loads behind those if they are far fewer, or none."""
        operations = self._operations
        needed = operations.needed_by(self._results, self._held)
        early = [each for each in needed if each not in after_vectors]
        read = {
            *self._results,
            *(each for number in needed if number in after_vectors for each in operations[number].operands),
        }
        loads = [each for each in early if operations[each].name == "load"]
        instructions = sum(
            RULES[operations[each].name].cost for each in early if operations[each].name in RULES
        )
        ways = [([each for each in early if each in read], 0), (loads, instructions)]
        if "staging" in TUNE:
            return [*ways, ([], 0)][TUNE["staging"]][0]
        fitting = [way for way in ways if 8 * len(way[0]) <= room]
        return min(fitting, key=lambda way: _STAGING_COST * len(way[0]) + way[1], default=([], 0))[0]

    def _batches(self) -> list[tuple[int, int]]:
        """The sums over channels that share their shuffles, as a first one and a count that is a power of two."""
        size = min(self._layout.threads, WARP)
        return [
            (first, min(size, 1 << (len(self._summed) - first - 1).bit_length()))
            for first in range(0, len(self._summed), size)
        ]

    def _padded_sums(self) -> int:
        return sum(count for _, count in self._batches())

    def lines(self) -> Iterator[str]:
        operations, chunk = self._operations, self._chunk

        def fields(numbers: list[int]) -> str:
            return "".join(f" {held_type(operations[each].dtype)} {self._name(each)};" for each in numbers)

        yield "struct Memory {"
        yield f"struct alignas({16 if self._staged else 8}) {{ Link link;{fields(self._staged)} }} staged[{chunk}];"
        if self._passed:
            yield f"struct {{{fields(self._passed)} }} passed[{chunk}];"
        if self._summed:
            yield f"float sums[{chunk}][Threads::kWarps][{self._padded_sums() | 1}];"
        if self._copies:
            arrays = "".join(
                f" alignas(16) {stored_type(operations[each].detail.value.aval.dtype)} {self._name(each)}[{operations[each].width}];"
                for each in self._ahead
            )
            yield f"struct {{{arrays} }} copied[{self._copies}];"
        yield "uint64 exchange[2][Threads::kWarps];"
        yield "};"
        yield ""
        yield "JGS_INLINE void Walk(const Arguments& a, const Run& run, Memory& memory) {"
        yield "const int thread = Threads::Thread();"
        yield "const int64 row = run.row;"
        yield "int turn = 0;"
        yield from self._compute(
            operations.needed_by(each for each in self._printer.needed if each in self._held)
        )
        for write in self._part.writes:
            if write.is_sum:
                kind, width = held_type(write.output.value.aval.dtype), len(write.elements)
                yield f"{self._type(kind, width)} {_total(write)};"
                yield f"{self._each(width)}{_total(write)}{'[c]' * (width > 1)} = Start<{kind}>(run);"
        yield f"for (int first = 0; first < run.count; first += {chunk}) {{"
        yield f"const int count = run.count - first < {chunk} ? run.count - first : {chunk};"
        yield "const Link link = thread < count ? ReadLink(a.graph, a.sizes, run.first + first + thread) : Link{-1, 0};"
        if self._results:
            yield from self._stage()
            yield "Threads::Synchronize();"
            yield from self._vectors()
            yield "Threads::Synchronize();"
        if self._scalar_writes:
            yield from self._scalars()
        yield "}"
        yield from self._finish()
        yield "}"

    def _stage(self) -> Iterator[str]:
        yield "if (thread < count) memory.staged[thread].link = link;"
        if self._staged:
            yield "if (link.other >= 0) {"
            yield "const int64 other = link.other, edge = link.edge;"
            yield from self._compute(self._operations.needed_by(self._staged, self._held))
            yield from (
                f"memory.staged[thread].{self._name(each)} = {self._name(each)};" for each in self._staged
            )
            yield "}"

    def _vectors(self) -> Iterator[str]:
        operations, depth = self._operations, self._depth
        indices = "const int64 other = link.other < 0 ? 0 : link.other, edge = link.edge;"
        if depth:
            fields = "".join(
                f" {self._type(held_type(operations[each].dtype), operations[each].width)} {self._name(each)};"
                for each in self._ahead
            )
            yield f"struct Loaded {{{fields} }} ahead[{depth}];"
            yield "const auto fetch = [&](Loaded& loaded, const Link link) {"
            yield indices
            yield from (f"loaded.{self._name(each)} = {self._load(each)};" for each in self._ahead)
            yield "};"
            yield f"UNROLLED(i, {depth}) if (i < count) fetch(ahead[i], memory.staged[i].link);"
        if copies := self._copies:
            yield "const auto fetch = [&](int k) {"
            yield "if (k < count) {"
            yield "const Link link = memory.staged[k].link;"
            yield indices
            for each in self._ahead:
                value, elements, _ = operations[each].detail
                yield f"Width{len(elements)}::Copy<{self._at_once(value, elements)}>(memory.copied[k % {copies}].{self._name(each)}, a.{self._printer.inputs[value]} + {self._printer.address(each)});"
            yield "}"
            yield "CommitCopies();"
            yield "};"
            yield f"UNROLLED(i, {copies - 1}) fetch(i);"
        distance = TUNE.get("l2", 0)
        if distance:
            yield "const auto prefetch = [&](int k) {"
            yield "if (k >= count) return;"
            yield "const int64 edge = memory.staged[k].link.edge;"
            for value in dict.fromkeys(operations[each].detail.value for each in self._ahead):
                if self._printer.kernel.index(value) == "edge":
                    lines = -(-value.aval.size // 32)
                    yield f"UNROLLED(i, {-(-lines // self._layout.threads)}) if (thread + i * {self._layout.threads} < {lines}) PrefetchLine(a.{self._printer.inputs[value]} + edge * {value.aval.size} + (thread + i * {self._layout.threads}) * 32);"
            yield "};"
            yield f"UNROLLED(i, {distance}) prefetch(i);"
        yield f'_Pragma("unroll 1") for (int turns = 0; turns < count; turns += {max(depth, 1)}) UNROLLED(i, {max(depth, 1)}) {{'
        yield "const int k = turns + i;"
        yield "if (k >= count) break;"
        if distance:
            yield f"prefetch(k + {distance});"
        if depth:
            yield "const Loaded loaded = ahead[i];"
            yield f"if (k + {depth} < count) fetch(ahead[i], memory.staged[k + {depth}].link);"
        if copies:
            yield f"fetch(k + {copies - 1});"
            yield f"AwaitCopies<{copies - 1}>();"
        yield "const auto& staged = memory.staged[k];"
        yield "const int64 other = staged.link.other, edge = staged.link.edge;"
        yield "if (other < 0) continue;"
        if not self._part.holds_rows:
            yield "const int64 row = Opaque(run.row), again = Opaque(0);"
        yield from (f"const auto {self._name(each)} = staged.{self._name(each)};" for each in self._staged)
        yield from self._compute(
            self._order, self._vector_writes, loaded=self._ahead if depth or copies else ()
        )
        for first, count in self._batches():
            terms = [self._own(each) for each in self._summed[first : first + count]]
            yield f"Threads::SumEach<{count}>({{{{{', '.join(terms)}}}}}, memory.sums[k][thread / 32] + {first});"
        yield from (
            f"if (thread == 0) memory.passed[k].{self._name(each)} = {self._name(each)};"
            for each in self._passed
        )
        yield "}"

    def _scalars(self) -> Iterator[str]:
        yield "if (link.other >= 0) {"
        yield "const int64 other = link.other, edge = link.edge;"
        yield from (
            f"const auto {self._name(each)} = memory.passed[thread].{self._name(each)};"
            for each in self._passed
        )
        for index, number in enumerate(self._summed):
            terms = (
                f"memory.sums[thread][{warp}][{index}]"
                for warp in range(max(self._layout.threads // WARP, 1))
            )
            yield f"const float {self._name(number)} = {' + '.join(terms)};"
        order = self._operations.needed_by((write.number for write in self._scalar_writes), self._late_known)
        yield from self._compute(order, self._scalar_writes)
        yield "}"

    def _finish(self) -> Iterator[str]:
        """A whole row's sums go to the output, and a piece's to its slot."""
        sums = [write for write in self._part.writes if write.is_sum]
        for write in (each for each in sums if len(each.elements) == 1):
            yield f"{_total(write)} = Threads::AcrossWarp({_total(write)}, {joining('add', write.output.value.aval.dtype)});"
        if sums:
            yield "if (run.slot < 0) {"
            yield from (
                self._store(write, write.array, "row", _total(write), "thread == 0") for write in sums
            )
            yield "} else {"
            yield from (
                self._store(write, f"{write.array}_pieces", "int64(run.slot)", _total(write), "thread == 0")
                for write in sums
            )
            yield "}"

    def _compute(
        self, numbers: list[int], writes: Collection[Write] = (), loaded: Collection[int] = ()
    ) -> Iterator[str]:
        """Each write comes as soon as its value exists."""
        waiting = collections.defaultdict(list)
        for write in writes:
            waiting[write.number].append(write)

        def lines() -> Iterator[tuple[int, str]]:
            for number in numbers:
                if self._operations[number].name != "constant":
                    yield number, self._define(number, number in loaded)
                    yield from ((number, self._write(write, fuses=True)) for write in waiting.pop(number, ()))
            yield from (
                (write.number, self._write(write, fuses=False)) for rest in waiting.values() for write in rest
            )

        return self._printer.commented(lines())

    def _define(self, number: int, is_loaded: bool) -> str:
        operation, name = self._operations[number], self._name(number)
        kind, width = held_type(operation.dtype), operation.width
        if is_loaded and self._copies:
            return f"const auto {name} = Width{width}::Load<{kind}, 1, {self._layout.pack(width)}, kShared>(memory.copied[k % {self._copies}].{name});"
        if is_loaded:
            return f"const auto {name} = loaded.{name};"
        if operation.name == "across":
            join = joining(operation.detail, operation.dtype)
            return (
                f"const {kind} {name} = Threads::Across({self._own(number)}, {join}, memory.exchange, turn);"
            )
        is_plain_load = operation.name == "load" and all(
            self._operations[each].width == 1 for each in operation.operands
        )
        if width > 1 and is_plain_load:
            return f"const auto {name} = {self._load(number)};"
        text = (
            self._load_one(number)
            if operation.name == "load"
            else self._printer.expression(number, self._refer)
        )
        if width == 1:
            return f"const {kind} {name} = {text};"
        return f"{self._type(kind, width)} {name}; {self._each(width)}{name}[c] = {text};"

    def _own(self, number: int) -> str:
        """A thread's own share of a reduction."""
        operation = self._operations[number]
        [vector], join = operation.operands, joining(operation.detail, operation.dtype)
        return f"Width{self._operations[vector].width}::Own({self._name(vector)}, {identity(operation.detail, operation.dtype)}, {join})"

    def _pointer(self, number: int) -> str:
        operation = self._operations[number]
        terms = [
            f"a.{self._printer.inputs[operation.detail.value]}",
            self._printer.address(number),
            *map(self._refer, operation.operands),
        ]
        again = (
            self._printer.kernel.index(operation.detail.value) == "shared"
            and not self._part.holds_rows
            and operation.width > 1
        )
        return " + ".join(terms + ["again"] * again)

    def _load_one(self, number: int) -> str:
        elements = self._operations[number].detail.elements
        channel = f" + Width{len(elements)}::Channel(c) * {elements.step}" * (len(elements) > 1)
        return f"Widen(Read<kAgain>({self._pointer(number)}{channel}))"

    def _load(self, number: int) -> str:
        operation = self._operations[number]
        value, elements, multiple = operation.detail
        reuse = (
            "kOnce"
            if self._printer.kernel.index(value) == "edge" and elements.step == 1 and TUNE.get("once", 1)
            else "kAgain"
        )
        options = f"{held_type(operation.dtype)}, {elements.step}, {self._at_once(value, elements, multiple)}, {reuse}"
        return f"Width{operation.width}::Load<{options}>({self._pointer(number)})"

    def _at_once(self, value: Value, elements: range, multiple: int = 0) -> int:
        """How many neighbouring channels are always one aligned access."""
        most = (
            min(self._layout.pack(len(elements)), 16 // value.aval.dtype.itemsize)
            if elements.step == 1
            else 1
        )
        return math.gcd(most, elements.start, value.aval.size, multiple)

    def _write(self, write: Write, *, fuses: bool) -> str:
        width = len(write.elements)
        if write.is_sum:
            total = _total(write) + "[c]" * (width > 1)
            return self._each(width) + self._printer.accumulation(
                total, write.number, self._refer, fuses=fuses
            )
        if width > 1 and self._operations[write.number].width == 1:
            kind = self._type(held_type(self._operations[write.number].dtype), width)
            return f"{{ {kind} all; {self._each(width)}all[c] = {self._name(write.number)}; {self._store(write, write.array, 'edge', 'all')} }}"
        return self._store(write, write.array, "edge", self._name(write.number))

    def _store(self, write: Write, array: str, row: str, text: str, condition: str = "") -> str:
        elements, value = write.elements, write.output.value
        at = offset(row, value, elements.start)
        if len(elements) == 1:
            return f"if ({condition}) " * bool(condition) + f"Put(a.{array}[{at}], {text});"
        reuse = (
            "kOnce"
            if not array.endswith("pieces") and elements.step == 1 and TUNE.get("once_store", 1)
            else "kAgain"
        )
        return f"Width{len(elements)}::Store<{elements.step}, {self._at_once(value, elements)}, {reuse}>(a.{array} + {at}, {text});"

    def _refer(self, number: int) -> str:
        return self._name(number) + "[c]" * (self._operations[number].width > 1)

    def _type(self, kind: str, width: int) -> str:
        return f"Vector<{kind}, {self._layout.count(width)}>" if width > 1 else kind

    def _each(self, width: int) -> str:
        return f"EACH({self._layout.count(width)}) " * (width > 1)


def _total(write: Write) -> str:
    return f"{write.array}_{write.elements.start}"
