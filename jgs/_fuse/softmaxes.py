"""Finds the sums whose terms are weighted by a softmax over each node's edges.

    top = segment_max(score, d);  p = exp(score - top[d]);  total = segment_sum(p, d)
    out = segment_sum(p / total[d] * value, d)

The division may also come later, on edges or on nodes, and the shift is optional. Libraries guard `top` and
`total` against empty nodes, each in its own way. `_Reader` follows such steps with the range of numbers that
can occur, which shows that they change nothing where a node has an edge, and what they give elsewhere.
"""

import dataclasses
import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jgs._compiler import moves
from jgs._compiler.program import Step, Value, keeps_order, spliced
from jgs._fuse.indexing import NoMatch, Rows, is_filled_with, is_number, read_rows
from jgs._structure.dtypes import is_float

_VIEWS = {"reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "copy"}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
# Adding this to a total of at least 1 only changes its rounding.
_NEGLIGIBLE = 1e-6
_MOST_STEPS = 16  # Between the exponential and the sum, and in a guard.
_LARGEST = float(np.finfo(np.float32).max)


class Softmax(NamedTuple):
    """A sum that becomes a softmax of `score`. Its copy in `rows` adds up the unweighted values."""

    rows: Rows
    score: Value
    copies: list[Step]  # They compute those values.
    replaced: list[Step]  # The last gives the result, and the first is the exponential.
    is_nan: tuple[bool, bool]  # At a node without edges, and at one whose scores are all -inf.

    @property
    def steps(self) -> list[Step]:
        """What stands for the message among a program's steps."""
        return [
            *self.copies,
            dataclasses.replace(self.rows.step, inputs=[*self.rows.step.inputs, self.score]),
        ]


class _Range(NamedTuple):
    """The bounds of a value's elements."""

    low: float
    high: float
    root: Step | None = None  # The max or the sum that the value equals, to this `power`.
    power: int = 1
    heads: Any = None  # Which of the root's numbers each element of a row then is.


def _exactly(number: Any) -> _Range:
    return _Range(float(number), float(number))


class _Path(NamedTuple):
    """Steps that are linear in an exponential."""

    steps: list[Step]
    heads: np.ndarray
    divisor: Value | None = None


def find_softmax(last: Step) -> Softmax | None:
    """`last` is a sum, or the division of one."""
    scatter = last.inputs[0].made_by("scatter-add") if last.name == "div" else last
    rows = _by_rows(scatter) if scatter and scatter.name == "scatter-add" else None
    if rows is None or rows.access.mode != "fill" or not is_filled_with(rows.table, 0):
        return None
    for path in _paths(rows.step.inputs[2], rows, _MOST_STEPS):
        exp, steps = path.steps[0], [*path.steps, *dict.fromkeys([rows.step, last])]
        divisor = path.divisor
        if last is not rows.step:
            is_total = last.outputs[0].aval == rows.table.aval and _is_total(last.inputs[1], 1, path, rows)
            divisor = last.inputs[1] if is_total and divisor is None else None
        count = _heads(exp.outputs[0]).size
        if divisor and np.array_equal(path.heads.ravel(), np.repeat(range(count), rows.width // count)):
            score, shift = _unshifted(exp, rows)
            if (is_nan := _where_nan(rows, divisor, shift, divides_nodes=last is not rows.step)) is not None:
                *copies, copy = _unweighted(path, rows.step, last.outputs[0])
                return Softmax(dataclasses.replace(rows, step=copy), score, copies, steps, is_nan)
    return None


def _where_nan(
    rows: Rows, divisor: Value, shift: Value | None, *, divides_nodes: bool
) -> tuple[bool, bool] | None:
    """`Softmax.is_nan`, or None if the guards are not understood."""
    empty, masked = (_Reader(rows, edges, -np.inf, 0) for edges in (0, 1))
    found = empty(divisor), masked(divisor), masked(shift) if shift else _exactly(0)
    numbers = [each.low for each in found if each and each.low == each.high]
    if len(numbers) < len(found):
        return None
    return divides_nodes and numbers[0] in (0, np.inf), numbers[1] in (0, np.inf) or numbers[2] == -np.inf


def _by_rows(step: Step) -> Rows | None:
    """A gather or a scatter of whole rows, with the nodes and the edges on the first axis."""
    try:
        rows = read_rows(step)
    except NoMatch:
        return None
    is_whole = rows.width * rows.access.num_rows == rows.table.aval.size
    return rows if is_whole and (rows.access.node_axis, rows.access.edge_axes) == (0, (0,)) else None


def _heads(value: Value) -> np.ndarray:
    """Numbers the elements of one row, so that each head can be followed through reshapes and broadcasts."""
    return np.arange(value.aval.size // value.shape[0]).reshape(1, *value.shape[1:])


def _moved(step: Step, operand: Value, heads: np.ndarray) -> np.ndarray | None:
    """Takes one row of an operand through a step. None if the step mixes rows."""
    shape = (1, *step.outputs[0].shape[1:])
    if step.outputs[0].shape[:1] != operand.shape[:1] or not keeps_order(step):
        return None
    if step.name == "broadcast_in_dim":
        is_first = step.params["broadcast_dimensions"][0] == 0
        return moves.MOVES[step.name](heads, **step.params | {"shape": shape}) if is_first else None
    return heads.reshape(shape) if step.name in _VIEWS else np.broadcast_to(heads, shape)


def _paths(value: Value, rows: Rows, most: int) -> Iterator[_Path]:
    step = value.step
    if step is None or not most or not is_float(value.aval.dtype) or value.shape[:1] != rows.edge_shape:
        return
    if step.name == "exp":
        yield _Path([step], _heads(value))
    # Each operand in which the step is linear, with its factor or divisor.
    pairs: list[Any] = [(step.inputs[0], None)] if step.name in _VIEWS else []
    if step.name in ("mul", "div"):
        pairs = [step.inputs, step.inputs[::-1]] if step.name == "mul" else [step.inputs]
    elif step.name == "select_n" and len(step.inputs) == 3:
        pairs = [
            (operand, None)
            for operand, other in (step.inputs[1:], step.inputs[:0:-1])
            if is_filled_with(other, 0)
        ]
    for operand, factor in pairs:
        for path in _paths(operand, rows, most - 1):
            if (heads := _moved(step, operand, path.heads)) is not None:
                path = _Path([*path.steps, step], heads, path.divisor)
                power = -1 if step.name == "mul" else 1
                divides = factor and not path.divisor and _is_total(factor, power, path, rows)
                yield path._replace(divisor=factor) if divides else path


def _is_total(value: Value, power: int, path: _Path, rows: Rows) -> bool:
    """Whether the value is that power of the sum of the path's exponentials."""
    exp = path.steps[0]
    least = 1 if _unshifted(exp, rows)[1] else float(np.finfo(np.float32).tiny)
    return _is_reduction(
        _Reader(rows, 1, None, least)(value), "scatter-add", power, exp.outputs[0], path.heads
    )


def _unshifted(exp: Step, rows: Rows) -> tuple[Value, Value | None]:
    """The score, and each node's greatest one if that is subtracted from it."""
    if (step := exp.inputs[0].made_by("sub")) and step.inputs[0].shape == exp.outputs[0].shape:
        score, shift = step.inputs
        found = _Reader(rows, 1, None, 1)(shift)
        if _is_reduction(found, "scatter-max", 1, score, _heads(score)):
            return score, shift
    return exp.inputs[0], None


def _is_reduction(found: _Range | None, name: str, power: int, terms: Value, heads: np.ndarray) -> bool:
    """Whether `found` is the scatter `name` of these `terms`, to this `power` and laid out as `heads`."""
    if found is None or found.root is None or (found.root.name, found.power) != (name, power):
        return False
    is_aligned = found.heads.ndim == heads.ndim and (found.heads == heads).all()
    return bool(is_aligned) and _is_view_of(found.root.inputs[2], terms)


def _is_view_of(value: Value, other: Value) -> bool:
    while value is not other and (step := value.made_by("stop_gradient", *_VIEWS)):
        stops_sum = step.name == "stop_gradient" and other.made_by("exp")
        if stops_sum or not is_float(value.aval.dtype) or not keeps_order(step):
            return False
        if value.aval.size != (value := step.inputs[0]).aval.size:
            return False
    return value is other


def _unweighted(path: _Path, scatter: Step, result: Value) -> list[Step]:
    """Copies of the path's steps and of the sum, with ones for the exponential and its total."""
    exp, *steps = path.steps
    new, copies = dict[Value, Value](), list[Step]()
    for value in filter(None, [exp.outputs[0], path.divisor]):
        new[value] = Value(value.aval)
        copies += spliced(functools.partial(_ones, value.aval), (), [new[value]], exp)
    for step in (*steps, scatter):
        copy = dataclasses.replace(step, inputs=[new.get(each, each) for each in step.inputs])
        copy.outputs = [result if step is scatter else Value(step.outputs[0].aval, copy)]
        new[step.outputs[0]] = copy.outputs[0]
        copies.append(copy)
    return copies


def _ones(like: Any) -> list[Any]:
    return [jnp.ones(like.shape, like.dtype)]


@dataclasses.dataclass
class _Reader:
    """Finds the range of a value at one node of `rows`, or at its edges. None if a step is not understood."""

    rows: Rows
    edges: int  # The node has none, or at least one.
    top: float | None  # Its max, if that is not just any finite number.
    least: float  # Its total is at least this, or else 0.

    def __call__(self, value: Value, most: int = _MOST_STEPS) -> _Range | None:
        step = value.step
        if is_number(value.constant):
            return _exactly(value.constant)
        if step is None or not most:
            return None
        if step.name in ("gather", "scatter-add", "scatter-max"):
            return self._access(step, most)
        if step.name == "select_n":
            which = self(step.inputs[0], most - 1)
            operands = [step.inputs[1 + int(which.low)]] if which and which.low == which.high else []
        else:
            operands = step.inputs
        given: list[Any] = [self(each, most - 1) for each in operands]
        found = _apply(step, *given) if given and None not in given else None
        if found is None or found.root is None:
            return found
        operand = next(value for value, each in zip(operands, given, strict=True) if each.root)
        heads = _moved(step, operand, found.heads)
        return None if heads is None else found._replace(heads=heads)

    def _access(self, step: Step, most: int) -> _Range | None:
        rows, wraps = _by_rows(step), self.rows.access.wraps
        if rows is None or (rows.ids, rows.access.num_rows) != (self.rows.ids, self.rows.access.num_rows):
            return None
        if step.name == "gather":
            found = self(rows.table, most - 1) if rows.access.wraps or not wraps else None
            if found is None or found.root is None:
                return found
            return found._replace(heads=found.heads.reshape(1, *step.outputs[0].shape[1:]))
        start = -np.inf if step.name == "scatter-max" else 0
        if (rows.access.mode, rows.access.wraps) != ("fill", wraps) or not is_filled_with(rows.table, start):
            return None
        if is_filled_with(step.inputs[2], 1) and step.name == "scatter-add":
            return _Range(self.edges, self.edges and np.inf)
        if self.top is not None:
            return _exactly(start)
        bounds = (-_LARGEST, _LARGEST) if step.name == "scatter-max" else (self.least, _LARGEST)
        return _Range(*bounds, step, 1, _heads(rows.table))


def _apply(step: Step, x: _Range, *rest: _Range) -> _Range | None:
    """The range of a step's result from those of its operands. None if the step could change a root."""
    name = step.name
    if name in _VIEWS or name == "select_n":
        return x if is_float(step.outputs[0].aval.dtype) or step.inputs[-1].aval.dtype.kind in "biu" else None
    if name == "stop_gradient":  # A softmax does not change with its shift, but it does with its total.
        return x if x.root is None or x.root.name == "scatter-max" else None
    are_exact = all(each.low == each.high and each.root is None for each in (x, *rest))
    y = rest[0] if rest else x
    if name in _COMPARISONS:
        if step.inputs[0] is step.inputs[1]:
            x = y = _exactly(0)
        results = {_COMPARISONS[name](one, other) for one in x[:2] for other in y[:2]}
        is_open = (
            name in ("eq", "ne")
            and x.low <= y.high
            and y.low <= x.high
            and not x.low == x.high == y.low == y.high
        )
        return None if is_open or len(results) > 1 else _exactly(*results)
    if name == "is_finite":
        return _exactly(np.isfinite(x.low)) if np.isfinite(x.low) == np.isfinite(x.high) else None
    if name == "abs":
        return _Range(max(x.low, -x.high, 0), max(-x.low, x.high))
    if (name == "integer_pow" and step.params["y"] == -1) or (name == "div" and x[:3] == (1, 1, None)):
        with np.errstate(divide="ignore"):
            low, high = np.reciprocal(np.float64([y.high, y.low]))
        return y._replace(low=low, high=high, power=-y.power) if y.low >= 0 else None
    if are_exact and name in _OF_NUMBERS:
        return _exactly(_OF_NUMBERS[name](x.low, *(each.low for each in rest)))
    x, y = (y, x) if y.root else (x, y)
    changes_nothing = {"add": max(-y.low, y.high) <= _NEGLIGIBLE * max(x.low, 0), "max": y.high <= x.low}
    return x if y.root is None and changes_nothing.get(name) else None


_OF_NUMBERS: dict[str, Any] = {"add": operator.add, "max": max, "not": operator.not_, "and": min, "or": max}
