"""Draws the operands of `bench.ops`, and compares a sample of each result with its reference.

The cotangent of the checking call is zero outside the sample. So gradients, like values, depend only on the
edges into the sampled rows, and the cost of a check does not grow with the graph.

The sample has up to 256 rows, the largest hub among them, and fewer features or heads where those rows have
very many edges. The error is relative to the largest value of the row. In gradients and narrow sums it is
relative to that of an average row, if that is larger.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from bench import ops, reference
from bench.cases import Case
from bench.graphs import Sample, Size, spread
from bench.ops import OPS, Operand

_COTANGENT_SEED = 100
# An operand repeats after this many numbers. It is a prime, so that the rows of any width still differ.
_PERIOD = 1_000_003
# Elements in one of the reference's per-edge arrays. Beyond it, fewer features or heads are checked.
_ELEMENT_BUDGET = 1 << 21
# In a row of at least this many values, they never all cancel by chance.
_WIDE_ROW = 16
# Half types round to 8 or 11 bits, some intermediate results too.
_HALF_TOLERANCE = 4e-2


@functools.cache
def _numbers(dtype: str, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).uniform(-1, 1, _PERIOD).astype(jnp.dtype(dtype))


def values(shape: tuple[int, ...], dtype: str, seed: int) -> np.ndarray:
    return np.resize(_numbers(dtype, seed), shape)


def _rows(case: Case, sample: Sample, operand: Operand, rows: np.ndarray, seed: int) -> np.ndarray:
    """The checked columns of some rows of `values`, in float64."""
    offsets = np.arange(math.prod(operand.trailing)).reshape(operand.trailing)
    positions = np.add.outer(rows.astype(np.int64) * offsets.size, offsets[_columns(case, sample)])
    return _numbers(case.dtype, seed)[positions % _PERIOD].astype(np.float64)


def cotangent(case: Case, size: Size, sample: Sample | None) -> np.ndarray:
    """With a sample, it is zero outside that."""
    output = ops.results(case)[0]
    if sample is None:
        return values(output.shape(size), case.dtype, _COTANGENT_SEED)
    array, rows = np.zeros(output.shape(size), jnp.dtype(case.dtype)), _support(output, sample)
    columns = np.arange(array.shape[1])[_columns(case, sample)]
    array[np.ix_(rows, columns)] = _rows(case, sample, output, rows, _COTANGENT_SEED)
    return array


def watch(case: Case, size: Size, sample: Sample, outputs: Sequence[Any]) -> list[np.ndarray]:
    """The watched rows of each result, which can be an array of JAX, NumPy or PyTorch."""
    found = []
    for result, array in zip(ops.results(case), outputs, strict=True):
        if tuple(array.shape) != result.shape(size):
            raise ValueError(f"a result has shape {tuple(array.shape)}, not {result.shape(size)}")
        part = array[sample.watched[result.place].astype(np.int32)]
        part = np.asarray(part.detach().cpu() if hasattr(part, "detach") else part)
        found.append(part[:, _columns(case, sample)].astype(np.float64))
    return found


def _columns(case: Case, sample: Sample) -> np.ndarray | slice:
    """The positions on axis 1 that are checked."""
    if not OPS[case.op].by_column:
        return slice(None)
    count, *rest = ops.results(case)[0].trailing
    return spread(np.arange(count), max(_ELEMENT_BUDGET // (len(sample.edges) * math.prod(rest)), 1))


def expected(case: Case, sample: Sample) -> list[np.ndarray]:
    """The watched rows of each result in float64."""
    rows, read = reference.Rows(sample.degree), functools.partial(_rows, case, sample)

    def at_edges(operand: Operand, seed: int) -> np.ndarray:
        if operand.place == "source":
            sources, inverse = np.unique(sample.sources, return_inverse=True)
            return read(operand, sources, seed)[inverse]
        if operand.place == "destination":
            return rows.to_edges(read(operand, sample.rows, seed))
        return read(operand, sample.edges if operand.place == "edge" else sample.watched["shared"], seed)

    def watched(operand: Operand, per_edge: np.ndarray) -> np.ndarray:
        wanted = sample.watched[operand.place]
        if operand.place == "source":
            reads = np.isin(sample.sources, wanted)
            total = np.zeros((len(wanted), *per_edge.shape[1:]))
            np.add.at(total, np.searchsorted(wanted, sample.sources[reads]), per_edge[reads])
            return total
        if operand.place == "destination":
            return rows.sum(per_edge)
        return per_edge[np.searchsorted(sample.edges, wanted)] if operand.place == "edge" else per_edge

    inputs, output = ops.operands(case), ops.results(case)[0]
    out, pullback = OPS[case.op].reference(
        case, rows, *(at_edges(operand, seed) for seed, operand in enumerate(inputs))
    )
    found = [watched(output, out) if output.place == "edge" else out]
    if case.backward:
        found += map(watched, inputs, pullback(read(output, _support(output, sample), _COTANGENT_SEED)))
    return found


def _support(output: Operand, sample: Sample) -> np.ndarray:
    """The rows in which the checking cotangent is not zero."""
    return sample.edges if output.place == "edge" else sample.rows


def error(found: list[np.ndarray], wanted: list[np.ndarray]) -> float:
    """The largest difference, relative to the largest value of its row.

    In gradients and narrow sums a whole row can cancel by chance, so the scale is at least an average row's.
    """
    worst = 0.0
    for number, (got, want) in enumerate(zip(found, wanted, strict=True)):
        if got.shape != want.shape or not np.isfinite(got).all():
            return math.inf
        got, want = got.reshape(len(got), -1), want.reshape(len(want), -1)
        scale = np.abs(want).max(1, keepdims=True)
        # A gradient that cancels everywhere holds only rounding, and is measured against 1.
        average = scale.mean() if scale.mean() > 1e-12 else 1.0
        if number == 0 and (want.shape[1] >= _WIDE_ROW or (want > 0).all()):
            scale = np.where(scale > 0, scale, average)
        else:
            scale = np.maximum(scale, average)
        worst = max(worst, float((np.abs(got - want) / scale).max()))
    return worst


def tolerance(case: Case) -> float:
    return _HALF_TOLERANCE if case.dtype in ("bfloat16", "float16") else OPS[case.op].tolerance
