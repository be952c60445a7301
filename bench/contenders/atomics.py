"""Atomic scatter and simpler kernels, against jgs's segment reduction."""

import dataclasses
import functools
import importlib
from collections.abc import Callable

from jax import Array

import jgs
from bench.cases import Case
from bench.contenders import ours, plain
from bench.contenders.base import Contender

TRITON = ("triton", "jax_triton")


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
        needs=TRITON if backend == "triton" else (),
    )
    return [
        on_sorted,
        dataclasses.replace(on_sorted, ops=("shuffled",), form="shuffled", compiled_as="sorted"),
    ]


def triton_kernel(name: str) -> Callable[..., Array]:
    """A function of `bench.contenders.kernels`, which is imported at the call since Triton is optional."""
    return lambda case, *arguments: getattr(importlib.import_module("bench.contenders.kernels"), name)(
        *arguments
    )


def _is_forward_sum(case: Case, platform: str) -> bool:
    return (platform, case.reduce, case.dtype, case.backward) == ("gpu", "sum", "float32", False)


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
            triton_kernel(name),
            applies=_is_forward_sum,
            needs=TRITON,
        )
        for name in ("csr_row", "csr_rows", "edge_chunks")
    ),
)
