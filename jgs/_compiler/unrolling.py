"""Rewrites a message as operations on scalars and on vectors of one width, so that all other axes disappear.

Every element of every value gets a *code*, which says from which operation it comes and which of that
operation's features it is. With vectors of 128, `v` of shape `[3, 128]` is three loads, and `u[:, None] * v`
is three products of a scalar and a vector. A step that only moves elements, such as a split or a
transposition, moves the codes and costs nothing. A step whose elements do not line up as whole vectors is
left to XLA, and its result is loaded like an input.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jgs._compiler.message import Message, places_of, varies
from jgs._compiler.program import Step, Value
from jgs._compiler.vectors import COMPOSED, Abilities, Operations, Slice, widened
from jgs._structure.dtypes import is_float, is_half

# A code is `operation * _FEATURES + feature`. For an array in memory, the feature is the offset in its row.
_FEATURES = 1 << 32
Codes = np.ndarray

# A step may become this many operations on scalars, or that many in all. More would take long to compile.
_MOST_SCALARS, _MOST_OPERATIONS = 256, 1024
# A product with a shared matrix of more vectors than this is faster on XLA's tensor cores.
_LARGEST_SHARED_MATRIX = 12
MATRIX_PRODUCT = "a matrix product is faster in XLA"


class _Unfit(Exception):
    """Carries the reason why a step is left to XLA."""


class Unrolled:
    """`left` gives the reason for each step that differs from edge to edge and is left to XLA."""

    def __init__(self, message: Message, width: int, abilities: Abilities) -> None:
        self.operations, self.width, self._abilities = (
            Operations(width, abilities.operations),
            width,
            abilities,
        )
        self.left: dict[Step, str] = {}
        self._depends = places_of(message.opened, message.inputs.values())
        self._codes: dict[Value, Codes] = {}
        for step in message.opened.steps:
            try:
                self._codes.update(zip(step.outputs, self._unroll(step), strict=True))
            except _Unfit as reason:
                if varies(self._depends[step.outputs[0]]):
                    self.left[step] = str(reason)

    def parts(self, value: Value) -> list[tuple[Slice, int]] | None:
        """Which operation gives which slice of the value's row. None if the slices are not whole vectors."""
        try:
            codes = self._codes_of(value)
            offsets = self.operations.array(value) * _FEATURES + np.arange(codes.size).reshape(codes.shape)
            groups = self._groups([codes, offsets])
            if not all(self._lines_up(offsets.flat[group][None]) for group in groups):
                return None  # The features of a vector are permuted, as by `roll`.
            return [
                (_slice_of(offsets.flat[group] % _FEATURES), self._read(codes.flat[group]))
                for group in groups
            ]
        except _Unfit:
            return None

    def parts_in_memory(self, value: Value) -> list[tuple[Slice, int]]:
        """The same slices as `parts`, each loaded from the value once that is stored."""
        array = self.operations.array(value)
        return [(part, self.operations.load(array, part)) for part, _ in self.parts(value) or ()]

    def _codes_of(self, value: Value) -> Codes:
        dtype = value.aval.dtype
        if dtype.name not in self._abilities.types:
            raise _Unfit(f"the kernels do not compute in {dtype}")
        if value in self._codes:
            return self._codes[value]
        if value.constant is not None:
            distinct, which = np.unique(np.asarray(value.constant, widened(dtype)), return_inverse=True)
            numbers = np.array(
                [self.operations.constant(each, distinct.dtype) for each in distinct], np.int64
            )
            codes = numbers[which] * _FEATURES
        else:
            codes = self.operations.array(value) * _FEATURES + np.arange(value.aval.size)
        return self._codes.setdefault(value, codes.reshape(value.shape))

    def _unroll(self, step: Step) -> Sequence[Codes]:
        name, params = step.name, step.params
        if name not in {*MOVES, *COMPOSED, *self._abilities.operations, *_REDUCTIONS, "dot_general"}:
            raise _Unfit(f"the kernels have no {name}")
        operands, dtype = [self._codes_of(value) for value in step.inputs], step.outputs[0].aval.dtype
        if dtype.name not in self._abilities.types or not all(
            value.aval.size for value in (*step.inputs, *step.outputs)
        ):
            raise _Unfit(f"the kernels do not compute in {dtype}, or on empty arrays")
        if any(each.step in self.left and not each.made_by("dot_general") for each in behind_tie(step)):
            raise _Unfit("it compares with a value that XLA has picked, so it must round as XLA does")
        if name in MOVES:
            moved = MOVES[name](*operands, **params)
            return [
                np.asarray(each) for each in (moved if step.equation.primitive.multiple_results else [moved])
            ]
        if name == "dot_general":
            return [self._product(step, *operands)]
        if name in _REDUCTIONS:
            return [self._reduce(_REDUCTIONS[name], operands[0], params["axes"], widened(dtype))]
        if name == "select_n" and (len(operands) != 3 or step.inputs[0].aval.dtype != bool):
            raise _Unfit("the kernels select between two values only")
        if name in ("and", "or", "not") and dtype.kind != "b":
            raise _Unfit("the kernels have no operations on bits")
        rounds = name == "convert_element_type" and is_half(dtype) and step.inputs[0].aval.dtype != dtype
        if rounds and "round_to" not in self._abilities.operations:
            raise _Unfit(f"the kernels do not round to {dtype}")
        codes = self._elementwise(
            name, operands, widened(dtype), (params["y"],) if name == "integer_pow" else ()
        )
        if rounds:
            codes = self._elementwise("round_to", [codes], widened(dtype), dtype)
        return [codes]

    def _elementwise(self, name: str, operands: Sequence[Codes], dtype: np.dtype, detail: Any = ()) -> Codes:
        return self._map(lambda *numbers: self.operations.apply(name, numbers, dtype, detail), operands)

    def _map(self, function: Callable[..., int], operands: Sequence[Codes]) -> Codes:
        operands = np.broadcast_arrays(*operands)
        result = np.empty(operands[0].shape, np.int64)
        for group in self._groups(operands):
            number = function(*(self._read(each.flat[group]) for each in operands))
            result.flat[group] = number * _FEATURES + self.operations[number].is_vector * np.arange(
                len(group)
            )
        return result

    def _groups(self, operands: Sequence[Codes]) -> list[np.ndarray]:
        """Divides the elements into vectors and single scalars, as lists of flat indices."""
        shape, width = operands[0].shape, self.width
        features = np.max([self._computed_features(each) for each in operands], axis=0)
        # The n-th element that is a vector's feature 0 goes with the n-th that is a feature 1, and so on.
        fixed, free = np.flatnonzero(features >= 0), np.flatnonzero(features < 0)
        if len(fixed) % width:
            raise _Unfit(f"it takes vectors of {width} apart")
        groups = list(fixed[np.argsort(features[fixed], kind="stable")].reshape(width, -1).T)
        choices: Iterator[np.ndarray] = iter([free])
        if not len(fixed):
            axes = (axis for axis in reversed(range(len(shape))) if shape[axis] % width == 0)
            choices = (np.moveaxis(free.reshape(shape), axis, -1) for axis in axes)
        for choice in choices if width > 1 and len(free) % width == 0 else ():
            vectors = choice.reshape(-1, width)
            if all(self._lines_up(each.ravel()[vectors]) for each in operands):
                groups, free = groups + list(vectors), free[:0]
                break
        if len(free) > _MOST_SCALARS or len(groups) > _MOST_OPERATIONS:
            raise _Unfit(f"its shape, {list(shape)}, is not a few vectors of {width}")
        return groups + list(free[:, None])

    def _computed_features(self, codes: Codes) -> np.ndarray:
        """For each element, which feature of a computed vector it is, or -1."""
        numbers, which = np.unique(codes.ravel() // _FEATURES, return_inverse=True)
        is_vector = np.array([self.operations[number].is_vector for number in numbers])[which]
        return np.where(is_vector, codes.ravel() % _FEATURES, -1)

    @staticmethod
    def _lines_up(vectors: Codes) -> bool:
        """Whether each row of codes comes from one operation, in equal steps."""
        steps = np.diff(vectors)
        return bool(
            (steps == steps[:, :1]).all()
            and (vectors[:, 0] // _FEATURES == vectors[:, -1] // _FEATURES).all()
        )

    def _read(self, codes: Codes) -> int:
        """The operation that gives one vector or one scalar."""
        number, part = int(codes[0] // _FEATURES), _slice_of(codes % _FEATURES)
        operation = self.operations[number]
        if not self._lines_up(codes[None]) or (operation.is_vector and part != (0, 1)):
            raise _Unfit(f"it takes vectors of {self.width} apart")
        return self.operations.load(number, part) if operation.name == "array" else number

    def _reduce(self, name: str, codes: Codes, axes: Sequence[int], dtype: np.dtype) -> Codes:
        kept = [axis for axis in range(codes.ndim) if axis not in axes]
        codes = codes.transpose(*axes, *kept)
        terms = codes.reshape(-1, *codes.shape[len(axes) :])
        features = self._computed_features(terms).reshape(len(terms), -1).max(1)
        is_wide = self.width > 1 and len(terms) % self.width == 0
        across_features = is_wide and (features.min() < features.max() or terms[0].size % self.width != 0)
        if terms[0].size > _MOST_SCALARS if across_features else len(terms) > _MOST_SCALARS:
            raise _Unfit(f"its shape, {list(codes.shape)}, is not a few vectors of {self.width}")
        if not across_features:
            return functools.reduce(lambda *pair: self._elementwise(name, pair, dtype), terms[..., None])[
                ..., 0
            ]
        if name != "add":
            raise _Unfit("the kernels only sum over features")
        result = np.empty(terms.shape[1:], np.int64)
        for index in np.ndindex(result.shape):
            own = codes[(..., *index)]
            parts = [(self._read(own.flat[group]), len(group)) for group in self._groups([own])]
            sums = [self.operations.sum(number) if size > 1 else number for number, size in parts]
            result[index] = (
                functools.reduce(lambda *pair: self.operations.apply("add", pair, dtype), sums) * _FEATURES
            )
        return result

    def _product(self, step: Step, left: Codes, right: Codes) -> Codes:
        """A contraction with a constant becomes its non-zero terms."""
        contracted, batch = step.params["dimension_numbers"]
        dtype = widened(step.outputs[0].aval.dtype)
        for value in step.inputs:
            is_matrix = self._depends[value] == {"shared"} and len(value.shape) > 1
            if is_matrix and value.aval.size > _LARGEST_SHARED_MATRIX * max(self.width, 8):
                raise _Unfit(MATRIX_PRODUCT)
        own = [
            [axis for axis in range(each.ndim) if axis not in (*contracted[side], *batch[side])]
            for side, each in enumerate((left, right))
        ]
        first, middle = len(batch[0]), len(batch[0]) + len(own[0])
        left = np.expand_dims(
            left.transpose(*batch[0], *own[0], *contracted[0]), tuple(range(middle, middle + len(own[1])))
        )
        right = np.expand_dims(
            right.transpose(*batch[1], *own[1], *contracted[1]), tuple(range(first, middle))
        )
        shape = np.broadcast_shapes(left.shape, right.shape)
        if math.prod(shape) > _MOST_OPERATIONS * self.width:
            raise _Unfit(MATRIX_PRODUCT)

        def multiply(*factors: int) -> int:
            if 0 in map(self.operations.value_of, factors):
                return self.operations.constant(0, dtype)
            converted = (self.operations.apply("convert_element_type", (each,), dtype) for each in factors)
            return self.operations.apply("mul", tuple(converted), dtype)

        return self._reduce(
            "add", self._map(multiply, [left, right]), range(middle + len(own[1]), len(shape)), dtype
        )


def _slice_of(offsets: np.ndarray) -> Slice:
    return Slice(int(offsets[0]), int(offsets[1] - offsets[0]) if len(offsets) > 1 else 0)


def _broadcast(codes: Codes, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> Codes:
    new_axes = tuple(axis for axis in range(len(shape)) if axis not in broadcast_dimensions)
    return np.broadcast_to(np.expand_dims(codes, new_axes), shape)


def _slice(codes: Codes, *, start_indices: Any, limit_indices: Any, strides: Any) -> Codes:
    return codes[tuple(map(slice, start_indices, limit_indices, strides or [1] * codes.ndim))]


def behind_tie(step: Step) -> set[Value]:
    """If the step tests two floats for equality, those and all values that they are merely picked from.

    The derivative of a maximum finds the winner in this way. It would find none if XLA computed one side and
    a kernel the other, since the two round differently.
    """
    if step.name not in ("eq", "ne") or not all(
        each.step and is_float(each.aval.dtype) for each in step.inputs
    ):
        return set()
    found, waiting = set(), list(step.inputs)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += value.step.inputs if value.step and only_picks(value.step) else []
    return found


def only_picks(step: Step) -> bool:
    """Whether each element of the result is an element of an operand."""
    return step.name in (*MOVES, "max", "min", "reduce_max", "reduce_min", "select_n")


def _pad(codes: Codes, filler: Codes, *, padding_config: Sequence[tuple[int, int, int]]) -> Codes:
    for axis, (before, after, between) in enumerate(padding_config):
        length = codes.shape[axis]
        which, rest = np.divmod(np.arange(-before, length + (length - 1) * between + after), between + 1)
        is_kept = np.expand_dims(
            (rest == 0) & (which >= 0) & (which < length), tuple(range(1, codes.ndim - axis))
        )
        codes = np.where(is_kept, codes.take(which, axis, mode="clip"), filler)
    return codes


_REDUCTIONS = {"reduce_sum": "add", "reduce_max": "max", "reduce_min": "min"}
# These steps only move elements.
MOVES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("copy", "stop_gradient", "pvary", "reshard", "name"), lambda codes, **_: codes),
    "reshape": lambda codes, new_sizes, dimensions, **_: (
        codes.transpose(dimensions) if dimensions else codes
    ).reshape(new_sizes),
    "squeeze": lambda codes, dimensions: codes.squeeze(tuple(dimensions)),
    "transpose": lambda codes, permutation: codes.transpose(permutation),
    "rev": lambda codes, dimensions: np.flip(codes, tuple(dimensions)),
    "tile": lambda codes, reps: np.tile(codes, reps),
    "concatenate": lambda *codes, dimension: np.concatenate(codes, dimension),
    "stack": lambda *codes, axis: np.stack(codes, axis),
    "split": lambda codes, sizes, axis: np.split(codes, np.cumsum(sizes)[:-1], axis),
    "unstack": lambda codes, axis: list(np.moveaxis(codes, axis, 0)),
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "pad": _pad,
}
