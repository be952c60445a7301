"""Prints the `cpp_loops` of one edge as C++ statements. `cpp` puts the walk over the edges around them."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator

from jgs._compiler.cpp_loops import Loop, Loops
from jgs._compiler.kernel import Kernel
from jgs._compiler.printing import Printer, Write, held_type, joining, offset


class LoopPrinter(Printer):
    """The statements read the edge as `row`, `other` and `edge`, and in a batch also as `span` and `k`."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._loops = Loops(self)
        self._results = {each.result: f"product{index}" for index, each in enumerate(kernel.products)}

    def _passed(self, number: int) -> str:
        return f"buffers.{self.name(number)}_batch[{'span' if number in self.fixed else 'k'}]"

    def _length(self, number: int) -> int:
        return self.operations[number].width // self.repeats[number]

    def _array(self, number: int, suffix: str) -> str:
        kind = held_type(self.operations[number].dtype)
        return f"alignas(64) {kind} {self.name(number)}_{suffix}[{self._length(number)}];"

    def _declare(self, number: int) -> str:
        """The array in which a vector outlives its loop."""
        return (
            f"auto& {self.name(number)}_all = {self._passed(number)};"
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
        width, channel = self.operations[vector].width, divided("c", self.repeats[vector])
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
        if value in self._results:
            return f"buffers.{self._results[value]}[k][{elements.start}{at_channel(elements, channel)}]"
        start = " + ".join([self.address(number), *map(refer, operation.operands)])
        return f"Widen({self.inputs[value]}[{start}{at_channel(elements, channel)}])"

    def _write(self, write: Write, refer: Callable[[int], str], *, fuses: bool = False) -> str:
        start = offset(
            "edge" if write.array in self.stores else None, write.output.value, write.elements.start
        )
        at = start + at_channel(write.elements)
        if write.array in self.operands:
            return f"buffers.{write.array}[k][{at}] = {refer(write.number)};"
        if write.is_sum:
            return self.accumulation(f"sums.{write.array}[{at}]", write.number, refer, fuses=fuses)
        return f"Put({write.array}[{at}], {refer(write.number)});"


def at_channel(elements: range, channel: str = "c") -> str:
    return "" if len(elements) == 1 else f" + {channel}" + f" * {elements.step}" * (elements.step != 1)


def divided(channel: str, by: int) -> str:
    return channel if by == 1 else f"{channel} / {by}"
