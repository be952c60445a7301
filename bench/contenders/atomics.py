"""Atomic scatter against segment reduction, and the array functions."""

import dataclasses
import functools
import importlib
from collections.abc import Callable

from jax import Array

import jgs
from bench.cases import Case
from bench.contenders import ours, plain
from bench.contenders.base import Contender

_TRITON = ("triton", "jax_triton")


def _like(contenders: tuple[Contender, ...], name: str, op: str, new_op: str) -> Contender:
    found = next(each for each in contenders if each.name == name and op in each.ops)
    return dataclasses.replace(found, ops=(new_op,))


def _gather_scatter(case: Case, edges: Array, x: Array, *, backend: str) -> Array:
    return jgs.gather_scatter(x, edges, case.reduce, backend=backend)


def _atomic(backend: str) -> list[Contender]:
    """One program serves both orders of the edges."""
    on_sorted = Contender(
        f"atomic-{backend}",
        "atomic",
        ("sorted",),
        functools.partial(_gather_scatter, backend=backend),
        "pairs",
        lambda case, platform: backend == "xla" or platform == "gpu",
        needs=_TRITON if backend == "triton" else (),
    )
    return [
        on_sorted,
        dataclasses.replace(on_sorted, ops=("shuffled",), form="shuffled", compiled_as="sorted"),
    ]


def _kernel(name: str) -> Callable[..., Array]:
    """Imported late, since Triton is optional."""
    return lambda case, *arguments: getattr(importlib.import_module("bench.contenders.kernels"), name)(
        *arguments
    )


def _is_forward_sum(case: Case, platform: str) -> bool:
    return (platform, case.reduce, case.dtype, case.backward) == ("gpu", "sum", "float32", False)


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
    Contender("jgs", "jgs", ("gather_scatter",), _gather_scatter, "shuffled", lacks=("cpu",)),
    _like(plain.CONTENDERS, "jax-scatter", "raw", "gather_scatter"),
    _like(ours.CONTENDERS, "jgs", "reduce", "sorted"),
    _like(ours.CONTENDERS, "jgs", "raw", "shuffled"),
    _like(plain.CONTENDERS, "jax-sorted", "reduce", "sorted"),
    *(contender for backend in ("xla", "pallas", "triton") for contender in _atomic(backend)),
    *(
        Contender(
            name.replace("_", "-"),
            "kernels",
            ("sorted",),
            _kernel(name),
            applies=_is_forward_sum,
            needs=_TRITON,
        )
        for name in ("csr_row", "csr_rows", "edge_chunks")
    ),
    # These take the arrays of `bench.arrays`, and no edges.
    Contender("jgs", "jgs", ("scatter_add",), _update(jgs.scatter_add)),
    Contender("jgs", "jgs", ("scatter",), _update(jgs.scatter)),
    Contender("jgs", "jgs", ("bincount",), _bincount),
    Contender("jgs", "jgs", ("take_along_axis",), _take),
    Contender(
        "serial",
        "kernels",
        ("scatter_add",),
        _kernel("serial_scatter_add"),
        applies=lambda case, platform: platform == "gpu" and case.dataset.startswith("10,000 "),
        needs=_TRITON,
    ),
    Contender(
        "triton-loads",
        "kernels",
        ("take_along_axis",),
        _take_by_loads,
        applies=lambda case, platform: platform == "gpu" and "axis" in case.dataset,
        needs=_TRITON,
    ),
)
