"""The cases of the array functions. They have no graph, so their operands are drawn on the host."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from bench import contenders, standalone
from bench.cases import Case
from bench.compiling import Compiler
from bench.contenders.base import Entry
from bench.programs import Program, Recipe
from bench.results import Record

TILE_SIDES = (32, 64, 128)
_TAKEN = 1 << 23  # elements; with their source and indices, twice an H100's L2 cache
_TOLERANCE = 1e-5  # of the largest value


class Problem(NamedTuple):
    array: tuple[int, ...]
    indices: tuple[int, ...]


def tile_problem(side: int, axis: int) -> Problem:
    """A stack of square tiles as `[outer, side, inner]`, so that axis 1 is the tiles' `axis`."""
    shape = (_TAKEN // side**2, side, side) if axis == 0 else (_TAKEN // side, side, 1)
    return Problem(shape, shape)


def _updates(op: str, count: int, places: int, width: int) -> tuple[Case, Problem]:
    case = Case(op, f"{count:,} into {places:,}", width, dtype="int32" if op == "bincount" else "float32")
    return case, Problem((places, width), (count,))


PROBLEMS = dict(
    [
        _updates("scatter_add", 10_000, 1_000, 1),
        _updates("scatter_add", 1_000_000, 100_000, 1),
        _updates("scatter_add", 200_000, 20_000, 64),
        _updates("bincount", 1_000_000, 1_000, 1),
        _updates("scatter", 10_000, 1_000, 1),
        _updates("scatter", 200_000, 20_000, 64),
        *(
            (Case("take_along_axis", f"{side} x {side}, axis {axis}", side), tile_problem(side, axis))
            for side in TILE_SIDES
            for axis in (0, 1)
        ),
        (Case("take_along_axis", "long rows", 2048), tile_problem(2048, 1)),
    ]
)


def _shapes(case: Case, problem: Problem) -> list[jax.ShapeDtypeStruct]:
    found = [jax.ShapeDtypeStruct(problem.array, case.dtype), jax.ShapeDtypeStruct(problem.indices, np.int32)]
    if case.op in ("scatter_add", "scatter"):
        found.append(jax.ShapeDtypeStruct((*problem.indices, case.feature), case.dtype))
    return found


def _recipe(entry: Entry, problem: Problem) -> Recipe:
    function = functools.partial(contenders.find(entry).function, entry.case, **entry.options)
    return function, tuple(_shapes(entry.case, problem))


def covers(case: Case) -> bool:
    return case in PROBLEMS


def program(entry: Entry) -> Program:
    return Program(_recipe, (entry, PROBLEMS[entry.case]))


def _draw(case: Case) -> list[np.ndarray]:
    rng, (array, indices, *updates) = np.random.default_rng(0), _shapes(case, PROBLEMS[case])
    length = array.shape[case.op == "take_along_axis"]
    values = [rng.random(each.shape, np.float32).astype(each.dtype) for each in (array, *updates)]
    return [values[0], rng.integers(length, size=indices.shape, dtype=np.int32), *values[1:]]


def _expected(op: str, array: np.ndarray, indices: np.ndarray, updates: Any = 1) -> np.ndarray:
    if op == "take_along_axis":
        return np.take_along_axis(array, indices, 1)
    out = array.astype(np.float64)
    if op == "scatter":
        places, from_the_end = np.unique(indices[::-1], return_index=True)
        out[places] = updates[::-1][from_the_end]
    else:
        np.add.at(out, indices, np.asarray(updates, np.float64))
    return out


def record(entries: Sequence[Entry], compiler: Compiler) -> Record:
    """Runs the contenders of one case. Its "graph" has a node for each place and an edge for each index."""
    case = entries[0].case
    arrays = _draw(case)
    operands, wanted = jax.block_until_ready(jax.device_put(arrays)), _expected(case.op, *arrays)

    def error_of(found: Any) -> float:
        return float(np.abs(np.asarray(found) - wanted).max() / np.abs(wanted).max())

    return {
        "case": vars(case),
        "graph": {
            "nodes": arrays[0].size,
            "edges": arrays[1].size,
            "largest_in_degree": None,
            "synthetic": True,
        },
        "floor_bytes": sum(array.nbytes for array in arrays) + wanted.size * arrays[0].itemsize,
        "gathered_bytes": None,
        "results": [
            standalone.run(entry, program(entry), compiler, lambda: operands, error_of, _TOLERANCE, "NumPy")
            for entry in entries
        ],
    }
