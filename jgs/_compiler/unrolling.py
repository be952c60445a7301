"""Turns the steps of a message into a kernel's operations, working back from the elements that are wanted.

A *request* names evenly spaced elements of one value, and is answered by one operation. An elementwise step
passes it on to its operands. A step that only moves elements changes the request, and costs nothing. Take

    a, b = split(h * w, 2)      # h and w have 256 elements
    out = concatenate([a, 2 * b])

The request `out[0:256]` reaches the concatenation, where its elements come from two values. So it is *cut*,
and `out[0:128]` and `out[128:256]` are asked for instead. These become

    out[0:128] = h[0:128] * w[0:128]
    out[128:256] = 2 * (h[128:256] * w[128:256])

So every vector is as wide as the steps behind it allow, and elements that nothing reads are never computed.
"""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Collection, Container, Generator, Sequence
from typing import Any

import numpy as np

from jgs._compiler import moves
from jgs._compiler.kernel import Builder, Load
from jgs._compiler.operations import COMPOSED, REDUCTIONS
from jgs._compiler.products import count_batches
from jgs._compiler.program import Step, Value
from jgs._structure.dtypes import is_float

# Fewer elements than this are scalars, and more than that are several vectors.
NARROWEST, WIDEST = 8, 1024
# More operations than this, for one step or in all, would take many seconds to compile.
_MOST_FOR_A_STEP, _MOST_OPERATIONS = 6000, 12_000
# A step that is asked for more scalars than this has lost its vectors, and is faster in XLA.
_MOST_SCALARS = 600

# An element's *code* is `number * _SPAN + position`, where `number` stands for the value that has it.
_SPAN = 1 << 40
Request = tuple[Value, range, int]  # With how often each element is repeated; see `heads`.
# It yields the requests that it needs answered, so that a long message does not overflow Python's stack.
Work = Generator[Request, int, Any]


class TooLong(Exception):
    """Its argument is the step that is most to blame, or None."""


class _Cut(Exception):
    """Its argument lists the ranges of a request's channels that should be asked for instead."""


class Unroller:
    """Unrolls the steps that are `inside`. Any other value is one of the `constants`, or is loaded."""

    def __init__(
        self,
        inside: Container[Step],
        constants: dict[Value, np.ndarray],
        loaded: Collection[Value],
        private: Container[Value],
        depths: dict[Value, int],
        pinned: Container[Step],
    ) -> None:
        """`loaded` values are read from memory although their step is inside.

        `private` comes from `Analysis.private`, `depths` from `heads`, and `pinned` from `exactness`.
        """
        self._pinned = pinned
        self._depths, self._heads = depths, {(value.aval.size, depth) for value, depth in depths.items()}
        self.operations = Builder()
        self._inside, self._constants, self.loaded, self._private = inside, constants, loaded, private
        self._values: list[Value] = []
        self._codes: dict[Value, np.ndarray] = {}
        self._answers: dict[Request, int] = {}
        self._scalars = collections.Counter[Step | None]()
        self._lookup, self._operand_codes = functools.cache(moves.lookup), functools.cache(self._tabulate)
        self.strips = functools.cache(self._strips)

    def _strips(self, value: Value) -> list[tuple[range, int]]:
        """The flattened value in strips, each with the operation that gives it."""
        codes = self._codes_of(value)
        if (number := self._run(self._for_heads(value, codes))) is not None:
            return [(range(len(codes)), number)]
        return self._run(self._in_strips(len(codes), lambda strip: self._read(codes[strip])))

    def strips_beside(self, prefix: Value, value: Value) -> list[tuple[range, list[int]]]:
        """The same for two values at once. The shape of `prefix` begins that of `value`."""
        codes = self._codes_of(value)
        repeated = np.repeat(self._codes_of(prefix), len(codes) // prefix.aval.size)

        def both(strip: slice) -> Work:
            return [(yield from self._read(repeated[strip])), (yield from self._read(codes[strip]))]

        return self._run(self._in_strips(len(codes), both))

    def strips_in_memory(self, value: Value) -> list[tuple[range, int]]:
        """The same for a value that has been stored."""
        return [
            (strip, self.operations.load(Load(value, strip))) for strip in _narrowed(range(value.aval.size))
        ]

    def _run(self, work: Work) -> Any:
        stack: list[tuple[Request | None, Work]] = [(None, work)]
        answer: Any = None
        while True:
            request, work = stack[-1]
            self.operations.step = request and request[0].step
            try:
                wanted = work.throw(answer) if isinstance(answer, _Cut) else work.send(answer)
            except StopIteration as done:
                if (answer := done.value) is None or request is None:
                    return answer
                self._answers[request] = answer
                stack.pop()
                self._check_length(request, answer)
            except _Cut as cut:
                answer = cut
                stack.pop()
            else:
                if (answer := self._answers.get(wanted)) is None:
                    stack.append((wanted, self._compute(*wanted)))

    def _check_length(self, request: Request, answer: int) -> None:
        step = request[0].step if request[0].step in self._inside else None
        self._scalars[step] += (
            step is not None and len(request[1]) == 1 and self.operations[answer].name != "constant"
        )
        if self._scalars[step] > _MOST_SCALARS:
            raise TooLong(step)
        if len(self.operations) > _MOST_OPERATIONS:
            counts = collections.Counter(each for each in self.operations.steps if each in self._inside)
            raise TooLong(max(counts, key=counts.__getitem__, default=None))

    def _in_strips(self, length: int, read: Callable[[slice], Work]) -> Work:
        """Answers a request of any `length` with as few operations as its cuts allow."""
        found, waiting = [], _narrowed(range(length))[::-1]
        while waiting:
            strip = waiting.pop()
            try:
                found.append((strip, (yield from read(_as_slice(strip)))))
            except _Cut as cut:
                waiting += [
                    each for channels in cut.args[0] for each in _narrowed(strip[_as_slice(channels)])
                ][::-1]
            if len(found) > _MOST_FOR_A_STEP:
                raise TooLong(self.operations.step if self.operations.step in self._inside else None)
        return found

    def _for_heads(self, value: Value, codes: np.ndarray) -> Work:
        """The operation that repeats these elements, if the value has them for heads and there is one."""
        if value in self._depths and len(codes) == value.aval.size:
            with contextlib.suppress(_Cut):
                return (yield from self._read(np.repeat(codes, self._depths[value])))
        return None

    def _codes_of(self, value: Value) -> np.ndarray:
        """The flattened codes of the elements, as they are before any moves."""
        waiting = [value]
        while waiting:
            current = waiting[-1]
            step = current.step if self._is_move(current) else None
            moved = [] if step is None else [each for each in step.inputs if each not in self._codes]
            if current in self._codes:
                waiting.pop()
            elif moved:
                waiting += moved
            elif step is None:
                self._codes[current] = self._new_codes(current)
            else:
                results = self._move(step, [self._codes[each].reshape(each.shape) for each in step.inputs])
                for each, codes in zip(step.outputs, results, strict=True):
                    self._codes[each] = self._new_codes(each) if each in self.loaded else codes.ravel()
        return self._codes[value]

    def _new_codes(self, value: Value) -> np.ndarray:
        self._values.append(value)
        return np.arange(value.aval.size) + (len(self._values) - 1) * _SPAN

    def _is_move(self, value: Value) -> bool:
        step = value.step
        return (
            step is not None
            and step in self._inside
            and value not in self.loaded
            and moves.is_move(step, self._constants)
        )

    def _move(self, step: Step, codes: list[np.ndarray]) -> list[np.ndarray]:
        if step.name in moves.MOVES:
            return moves.move(step, codes)
        targets = self._lookup(step).targets(self._constants)
        if step.name in moves.READS:
            found = codes[0].ravel()[targets]
            if (targets < 0).any():
                filler = Value(step.outputs[0].aval.update(shape=()))
                self._constants[filler] = np.asarray(step.params["fill_value"], filler.aval.dtype)
                found[targets < 0] = self._new_codes(filler)
            return [found]
        result = codes[0].flatten()
        result[targets[targets >= 0]] = self._codes[moves.windows_of(step)][targets >= 0]
        return [result]

    def _read(self, codes: np.ndarray) -> Work:
        """The operation that gives these elements. If they are all the same one, it is a scalar."""
        number, position = divmod(int(codes[0]), _SPAN)
        elements, repeat = range(position, position + 1), 1
        if len(codes) > 1:
            if codes[-1] // _SPAN != number:
                raise _Cut(_cut(codes))
            repeat = max(int(np.argmax(codes != codes[0])), 1)
            distinct = codes[::repeat]
            if (len(distinct), repeat) not in self._heads or not np.array_equal(
                np.repeat(distinct, repeat), codes
            ):
                distinct, repeat = codes, 1
            try:
                elements = _as_range(distinct, position)
            except _Cut:
                raise _Cut(_cut(codes)) from None
        return (yield self._values[number], elements, repeat)

    def _compute(self, value: Value, elements: range, repeat: int) -> Work:
        make, step = self.operations, value.step
        strip: Any = _as_slice(elements) if repeat == 1 else np.repeat(elements, repeat)
        if value in self._constants:
            known = self._constants[value].flat[strip]
            if known.tobytes() == known[:1].tobytes() * len(known):
                return make.constant(known[0], value.aval.dtype)
        if step is None or step not in self._inside or value in self.loaded:
            return make.load(Load(value, elements, repeat=repeat))
        if step.name in moves.READS:
            return (yield from self._look_up(step, strip))
        if step.name == "scatter-add":
            return (yield from self._add_windows(step, strip))
        if step.name == "dot_general" or step.name in REDUCTIONS:
            return (yield from self._reduce(step, elements, repeat))
        operands = []
        for codes in self._operand_codes(step):
            operands.append((yield from self._read(codes[strip])))
        if step.name in COMPOSED:
            params = {name: each for name, each in step.params.items() if each is not None}
            return COMPOSED[step.name](make, *operands, dtype=value.aval.dtype, **params)
        return make(
            step.name,
            *operands,
            is_private=step.name == "mul" and value in self._private and step not in self._pinned,
        )

    def _tabulate(self, step: Step) -> list[np.ndarray]:
        """The codes of a step's operands, arranged by the elements of its result.

        An elementwise step gets `[result]` for each operand, and a reduction `[result, terms]`. A product
        gets `[batch * free axes, terms]` for each side.
        """
        shaped = [self._codes_of(each).reshape(each.shape) for each in step.inputs]
        if step.name == "dot_general":
            sides = zip(shaped, *step.params["dimension_numbers"], strict=True)
            return [_terms_last(*side) for side in sides]
        if step.name in REDUCTIONS:
            return [_terms_last(shaped[0], step.params["axes"], ())]
        return [np.broadcast_to(each, step.outputs[0].shape).ravel() for each in shaped]

    def _reduce(self, step: Step, elements: range, repeat: int) -> Work:
        """The vector runs over the results, with an operation for each term, or over one result's terms."""
        make, dtype, join = self.operations, step.outputs[0].aval.dtype, REDUCTIONS.get(step.name, "add")
        factors = self._factors(step, np.repeat(elements, repeat))
        count = factors[0].shape[1]
        is_zero = self._zeros(factors[0]) if step.name == "dot_general" else np.zeros(factors[0].shape, bool)
        if (mixed := np.flatnonzero(is_zero.any(0) & ~is_zero.all(0))).size:
            raise _Cut(_cut(is_zero[:, mixed[0]] * _SPAN))
        sizes = [each.aval.size for each in step.inputs]
        are_last = reduced_last_axis(step, sizes.index(max(sizes))) > 0  # The terms are neighbours in memory.
        over_terms = not is_zero.any() and _merit(count, are_last) > _merit(len(elements), not are_last)

        def term(index: Any) -> Work:
            found = []
            for codes in factors:
                found.append(make.convert((yield from self._read(codes[index])), dtype))
                if len(factors) > 1 and make.value_of(found[-1]) == 0:
                    return make.constant(0, dtype)
            return make("mul", *found, is_private=step not in self._pinned) if len(found) > 1 else found[0]

        if over_terms and count == repeat:
            with contextlib.suppress(_Cut):
                channels = np.arange(len(elements) * repeat)
                if make[number := (yield from term((channels, channels % repeat)))].width > 1:
                    return make.within(join, number, repeat)
        if over_terms and len(elements) > 1:
            raise _Cut([range(each * repeat, (each + 1) * repeat) for each in range(len(elements))])
        if is_float(dtype) and step.name in ("reduce_sum", "reduce_max", "reduce_min") and len(elements) == 1:
            number = yield from self._for_heads(step.inputs[0], factors[0][0])
            if number is not None and (width := make[number].width) > 1:
                return make.across(
                    join, make("mul", number, make.constant(count / width if join == "add" else 1, dtype))
                )

        terms = []
        if over_terms:
            for strip, number in (yield from self._in_strips(count, lambda strip: term((0, strip)))):
                if make[number].width > 1:
                    terms.append(make.across(join, number))
                elif join == "add":
                    terms.append(
                        make("mul", number, make.constant(np.int64(len(strip)).astype(dtype), dtype))
                    )
                else:
                    terms += [number] * len(strip)
        else:
            for index in np.flatnonzero(~is_zero[0]):
                terms.append((yield from term((slice(None), index))))
        return functools.reduce(functools.partial(make, join), terms) if terms else make.constant(0, dtype)

    def _factors(self, step: Step, results: np.ndarray) -> list[np.ndarray]:
        """`[results, terms]` codes for each operand of a reduction or a product. A constant comes first."""
        if step.name in REDUCTIONS:
            return [self._operand_codes(step)[0][results]]
        left, right = self._operand_codes(step)
        batch = count_batches(step)
        rows, columns = len(left) // batch, len(right) // batch
        factors = [left[results // columns], right[results // (rows * columns) * columns + results % columns]]
        ranks = [(each not in self._constants, each.aval.size) for each in step.inputs]
        return factors[::-1] if ranks[1] < ranks[0] else factors

    def _zeros(self, codes: np.ndarray) -> np.ndarray:
        """Which of these elements are zeros of one constant."""
        numbers, positions = np.divmod(codes, _SPAN)
        value = self._values[numbers.flat[0]]
        if value not in self._constants or (numbers != numbers.flat[0]).any():
            return np.zeros(codes.shape, bool)
        return self._constants[value].ravel()[positions] == 0

    def _look_up(self, step: Step, strip: slice) -> Work:
        """Loads from a table at indices that differ from edge to edge."""
        make, lookup = self.operations, self._lookup(step)
        elements, wide = _as_range(lookup.offsets[strip], int(lookup.offsets[strip][0])), np.dtype(np.int64)
        offset, inside = make.constant(0, wide), make.constant(True, np.dtype(bool))
        for start in lookup.starts:
            index = yield from self._read(self._codes_of(start.indices)[start.positions[strip]])
            last = make.constant(start.last, wide)
            offset = make(
                "add", offset, make("mul", make("clip", index, last), make.constant(start.stride, wide))
            )
            inside = make("and", inside, make("is_inside", index, last))
        found = make.load(
            Load(lookup.table, elements, math.gcd(*(start.stride for start in lookup.starts))), offset
        )
        if lookup.clips:
            return found
        return make(
            "select", inside, make.constant(step.params["fill_value"], lookup.table.aval.dtype), found
        )

    def _add_windows(self, step: Step, strip: slice) -> Work:
        """A scatter-add at constant indices: each element is the sum of the updates that name it."""
        targets = self._lookup(step).targets(self._constants)
        order = np.argsort(targets, kind="stable")
        wanted = np.arange(step.outputs[0].aval.size)[strip]
        first, stop = (np.searchsorted(targets[order], wanted, side) for side in ("left", "right"))
        if ((counts := stop - first) != counts[0]).any():
            raise _Cut(_cut(counts * _SPAN))
        total = yield from self._read(self._codes_of(step.inputs[0])[strip])
        for turn in range(counts[0]):
            update = yield from self._read(self._codes_of(step.inputs[2])[order[first + turn]])
            total = self.operations("add", total, update)
        return total


def _terms_last(codes: np.ndarray, axes: Sequence[int], batch: Sequence[int]) -> np.ndarray:
    free = [axis for axis in range(codes.ndim) if axis not in (*axes, *batch)]
    return codes.transpose(*batch, *free, *axes).reshape(-1, math.prod(codes.shape[axis] for axis in axes))


def reduced_last_axis(step: Step, side: int) -> int:
    """The length of an operand's last axis that is longer than 1, if the step reduces that axis. Else 0."""
    shape = step.inputs[side].shape
    axes = step.params["dimension_numbers"][0][side] if step.name == "dot_general" else step.params["axes"]
    last = max((axis for axis, size in enumerate(shape) if size > 1), default=0)
    return shape[last] if last in axes else 0


def _merit(width: int, is_contiguous: bool) -> int:
    """Neighbouring channels load faster, so they are worth four times as many that lie apart."""
    return 0 if width < NARROWEST else width * (4 if is_contiguous and width % 4 == 0 else 1)


def _as_slice(strip: range) -> slice:
    return slice(strip.start, None if strip.stop < 0 else strip.stop, strip.step)


def _as_range(codes: np.ndarray, first: int) -> range:
    """Evenly spaced codes as positions from `first` on. If they are all equal, that is one position."""
    step = int(codes[1] - codes[0]) if len(codes) > 1 else 0
    if len(codes) > 2 and (codes[1:] - codes[:-1] != step).any():
        raise _Cut(_cut(codes))
    return range(first, first + step * len(codes), step) if step else range(first, first + 1)


def _narrowed(strip: range) -> list[range]:
    """Divides a strip into scalars if it is too short for a vector, and into several vectors if too long."""
    size = 1 if len(strip) < NARROWEST else WIDEST if len(strip) > WIDEST else len(strip)
    return [strip[start : start + size] for start in range(0, len(strip), size)]


def _cut(codes: np.ndarray) -> list[range]:
    """Divides channels into strips whose codes are evenly spaced within one value.

    `[0, 0, 0, 1, 1, 1, 2, 2, 2, ...]` gives either runs of three or three strips with a stride, whichever
    makes the better vectors.
    """
    steps, count = np.diff(codes), len(codes)
    crosses = np.diff(codes // _SPAN) != 0
    # A run that starts at `i` ends with the first of these that is not before `i`.
    ends = np.flatnonzero(
        np.append(crosses, True) | np.concatenate([[False], steps[1:] != steps[:-1], [True]])
    )
    runs, start = [], 0
    while start < count:
        is_single = start == count - 1 or crosses[start]
        stop = start + 1 if is_single else int(ends[np.searchsorted(ends, start + 1)]) + 1
        runs.append(range(start, stop if stop - start >= NARROWEST else start + 1))
        start = runs[-1].stop
    merit = _merit(count // len(runs), True)
    for period in (each for each in range(2, count // NARROWEST + 1) if count % each == 0):
        if _merit(count // period, False) <= merit:
            break
        apart = np.diff(codes.reshape(-1, period), axis=0)
        is_even = (apart == apart[0]).all() and (abs(apart) < _SPAN // 2).all()
        # Several such blocks in a row, as from a concatenation, are cut again where their spacing changes.
        changes = np.count_nonzero((np.diff(apart, axis=0) != 0) | (abs(apart[1:]) > _SPAN // 2))
        if is_even or (not merit and count >= NARROWEST * (period + changes)):
            return [range(first, count, period) for first in range(period)]
    return runs
