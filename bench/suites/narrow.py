"""Part of the suite `raw`: `segment_sum` of a few numbers by shuffled ids, as for degrees or forces."""

import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np

import jgs
from bench import checking
from bench.base import Contender, Workload
from bench.cases import REAL, Case
from bench.comparisons import Comparison, speed
from bench.operations import OnGraph


def _workload(segment_sum: Callable[..., jax.Array], problem: OnGraph, **backend: str) -> Workload:
    (nodes, edges), width = problem.size, problem.case.feature
    shape = (edges, width) if width > 1 else (edges,)
    return Workload(
        lambda data, ids: segment_sum(data, ids, nodes, **backend),
        lambda: (jax.device_put(checking.values(shape, "float32", 0)), problem.edges("shuffled")[1]),
        lambda: (jax.ShapeDtypeStruct(shape, np.float32), jax.ShapeDtypeStruct((edges,), np.int32)),
    )


def comparisons(platform: str) -> Iterator[Comparison]:
    cases = tuple(Case("unsorted_sum", name, width) for name in REAL for width in (1, 2, 3, 4))
    yield speed("raw", cases, "jax.ops", ("jax",), ", F = 1 to 4")


_plain = functools.partial(jax.ops.segment_sum, mode="promise_in_bounds")
PROBLEMS = {"unsorted_sum": OnGraph}
CONTENDERS = (
    Contender("jgs", "jgs", ("unsorted_sum",), functools.partial(_workload, jgs.segment_sum)),
    Contender("jax-scatter", "jax", ("unsorted_sum",), functools.partial(_workload, _plain)),
)
