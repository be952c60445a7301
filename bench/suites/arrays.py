"""The suite `arrays`, on a GPU: the array functions on `pallas` and `triton`, against `xla`."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jgs
from bench.base import Contender, Problem, Workload
from bench.cases import Case
from bench.comparisons import Comparison, backend_speed

TILE_SIDES = (32, 64, 128)
_TAKEN = 1 << 23  # elements; with their source and indices, twice an H100's L2 cache


def tiles(side: int, axis: int) -> tuple[int, int, int]:
    """A stack of square tiles as `[outer, side, inner]`, so that axis 1 is the tiles' `axis`."""
    return (_TAKEN // side**2, side, side) if axis == 0 else (_TAKEN // side, side, 1)


def _updates(op: str, count: int, rows: int, width: int) -> tuple[Case, Any]:
    case = Case(op, f"{count:,} into {rows:,}", width, dtype="int32" if op == "bincount" else "float32")
    return case, ((rows, width), (count,))


# Those of the array and of the indices.
SHAPES = dict(
    [
        _updates("scatter_add", 10_000, 1_000, 1),
        _updates("scatter_add", 1_000_000, 100_000, 1),
        _updates("scatter_add", 200_000, 20_000, 64),
        _updates("bincount", 1_000_000, 1_000, 1),
        _updates("scatter", 10_000, 1_000, 1),
        _updates("scatter", 200_000, 20_000, 64),
        *(
            (Case("take_along_axis", f"{side} x {side}, axis {axis}", side), (tiles(side, axis),) * 2)
            for side, axis in itertools.product(TILE_SIDES, (0, 1))
        ),
        (Case("take_along_axis", "long rows", 2048), (tiles(2048, 1),) * 2),
    ]
)


class Arrays(Problem):
    tolerance = 1e-5

    def draw(self) -> tuple[np.ndarray, ...]:
        """The array, the indices and any updates."""
        case, random, (shape, count) = self.case, np.random.default_rng(0), SHAPES[self.case]
        array = random.random(shape, np.float32).astype(case.dtype)
        indices = random.integers(shape[case.op == "take_along_axis"], size=count, dtype=np.int32)
        if case.op in ("take_along_axis", "bincount"):
            return array, indices
        return array, indices, random.random((*count, case.feature), np.float32)

    def expected(self) -> np.ndarray:
        array, indices, *updates = self.draw()
        out = array.astype(np.float64)
        if self.case.op == "take_along_axis":
            return np.take_along_axis(out, indices, 1)
        if self.case.op == "scatter":
            rows, from_the_end = np.unique(indices[::-1], return_index=True)
            out[rows] = updates[0][::-1][from_the_end]
        else:
            np.add.at(out, indices, updates[0] if updates else 1)
        return out

    def describe(self) -> dict[str, Any]:
        """The "graph" has a node for each element and an edge for each index."""
        array, indices, *_ = drawn = self.draw()
        graph = {"nodes": array.size, "edges": indices.size, "largest_in_degree": None, "synthetic": True}
        return {"graph": graph, "floor_bytes": array.nbytes + sum(each.nbytes for each in drawn)}


def _workload(problem: Arrays, backend: str) -> Workload:
    calls: dict[str, Any] = {
        "scatter_add": jgs.scatter_add,
        "scatter": jgs.scatter,
        "bincount": functools.partial(jgs.scatter_add, updates=1),
        "take_along_axis": functools.partial(jgs.take_along_axis, axis=1),
    }
    call = functools.partial(calls[problem.case.op], backend=backend)
    return Workload(call, lambda: jax.device_put(problem.draw()))


def comparisons(platform: str) -> Iterator[Comparison]:
    for backend in ("pallas", "triton") if platform == "gpu" else ():
        for _, cases in itertools.groupby(SHAPES, lambda case: case.op):
            yield backend_speed("arrays", tuple(cases), backend, "xla")


PROBLEMS = {case.op: Arrays for case in SHAPES}
CONTENDERS = (Contender("jgs", "jgs", tuple(PROBLEMS), _workload),)
