"""The array functions, such as `scatter_add`. They take the operands of `bench.arrays`, and no edges."""

from collections.abc import Callable

from jax import Array

import jgs
from bench.cases import Case
from bench.contenders.atomics import TRITON, triton_kernel
from bench.contenders.base import Contender


def _take(case: Case, x: Array, indices: Array, *, backend: str) -> Array:
    return jgs.take_along_axis(x, indices, 1, backend=backend)


def _take_by_loads(case: Case, x: Array, indices: Array) -> Array:
    from pallas_kernels.routes.triton import Triton
    from pallas_kernels.scatter.take import take

    return take(x, indices, route=Triton())


def _update(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda case, *arrays, backend: function(*arrays, backend=backend)


def _bincount(case: Case, counts: Array, indices: Array, *, backend: str) -> Array:
    return jgs.scatter_add(counts, indices, 1, backend=backend)


CONTENDERS = (
    Contender("jgs", "jgs", ("scatter_add",), _update(jgs.scatter_add)),
    Contender("jgs", "jgs", ("scatter",), _update(jgs.scatter)),
    Contender("jgs", "jgs", ("bincount",), _bincount),
    Contender("jgs", "jgs", ("take_along_axis",), _take),
    Contender(
        "serial",
        "kernels",
        ("scatter_add",),
        triton_kernel("serial_scatter_add"),
        applies=lambda case, platform: platform == "gpu" and case.dataset.startswith("10,000 "),
        needs=TRITON,
    ),
    Contender(
        "triton-loads",
        "kernels",
        ("take_along_axis",),
        _take_by_loads,
        applies=lambda case, platform: platform == "gpu" and "axis" in case.dataset,
        needs=TRITON,
    ),
)
