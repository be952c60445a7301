"""Atomic scatter and simpler kernels, against jgs's segment reduction."""

import functools
import importlib
from typing import Any

from jax import Array

import jgs
from bench.base import Contender
from bench.cases import Case
from bench.operations import Form, in_jax

_TRITON = ("triton", "jax_triton")


def _gather_scatter(case: Case, edges: Array, x: Array, *, backend: str) -> Array:
    return jgs.gather_scatter(x, edges, case.reduce, backend=backend)


def _atomic(backend: str, op: str, form: Form) -> Contender:
    return in_jax(
        f"atomic-{backend}",
        "atomic",
        (op,),
        functools.partial(_gather_scatter, backend=backend),
        form,
        applies=lambda case, platform: backend == "xla" or platform == "gpu",
        needs=_TRITON if backend == "triton" else (),
    )


def _is_forward_sum(case: Case, platform: str) -> bool:
    return (platform, case.reduce, case.dtype, case.backward) == ("gpu", "sum", "float32", False)


def _kernel(name: str) -> Contender:
    def call(case: Case, *arguments: Any) -> Array:
        kernels = importlib.import_module("bench.contenders.kernels")  # Triton is optional.
        return getattr(kernels, name.replace("-", "_"))(*arguments)

    return in_jax(name, "kernels", ("sorted",), call, "sorted", applies=_is_forward_sum, needs=_TRITON)


CONTENDERS = (
    in_jax("jgs", "jgs", ("gather_scatter",), _gather_scatter, "shuffled", lacks=("cpu",)),
    *(_atomic(backend, "sorted", "pairs") for backend in ("xla", "pallas", "triton")),
    *(_atomic(backend, "shuffled", "shuffled") for backend in ("xla", "pallas", "triton")),
    *map(_kernel, ("csr-row", "csr-rows", "edge-chunks")),
)
