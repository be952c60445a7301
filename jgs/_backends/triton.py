"""The Triton kernels, launched through jax-triton on NVIDIA GPUs.

They are imported late, so that a machine without Triton gets a reason and a fallback.
"""

import functools
import importlib
import os
from types import ModuleType

import jax
import numpy as np
from jax import Array

from jgs._backends import atomic, xla
from jgs._backends.gpu import set_up_spmm
from jgs._backends.requirements import outdated_gpu, release
from jgs._dtypes import accumulator, identity
from jgs._structure import Edges, Reduce, Winners
from pallas_kernels import messages, plan

# From which release of jax-triton on, which package must be at least which version.
_OLDEST = (
    ("0", "jax-triton", "0.3.1"),
    ("0", "Triton", "3.6"),
    ("0.4", "Triton", "3.7"),
    ("0.4", "JAX", "0.11"),
)
_CACHE_VARIABLE = "TRITON_CACHE_DIR"
_REMEDY = (
    "A combination that works is JAX 0.11.2 with its CUDA plugin, jax-triton 0.3.1 and Triton 3.6.0: "
    "pip install 'jax[cuda13]==0.11.2' jax-triton==0.3.1 triton==3.6.0. Or use backend='auto'."
)


def unavailable(platform: str) -> str | None:
    if platform != "cuda":
        return "it needs an NVIDIA GPU. Use backend='auto'."
    if reason := outdated_gpu():
        return reason
    problem = _installation_problem()
    return problem and f"{problem} {_REMEDY}"


@functools.cache
def _installation_problem() -> str | None:
    versions = {"JAX": jax.__version__}
    for package, module in (("Triton", "triton"), ("jax-triton", "jax_triton")):
        try:
            versions[package] = _import(module).__version__
        except Exception as error:  # a release for another JAX or Python can fail in any way
            return f"{package} cannot be imported ({type(error).__name__}: {error})."
    for since, package, oldest in _OLDEST:
        applies = release(versions["jax-triton"]) >= release(since)
        if applies and release(versions[package]) < release(oldest):
            who = "jgs" if since == "0" else f"jax-triton {versions['jax-triton']}"
            return f"{who} needs {package} {oldest} or later, not {versions[package]}."
    if not hasattr(importlib.import_module("jaxlib.gpu_triton"), "TritonKernel"):
        return "jax-triton needs JAX's CUDA plugin, which is not installed."
    return None


def _import(name: str) -> ModuleType:
    """jax-triton 0.3 empties `TRITON_CACHE_DIR` when it is imported, which breaks `torch.compile`."""
    before = os.environ.get(_CACHE_VARIABLE)
    try:
        return importlib.import_module(name)
    finally:
        os.environ.pop(_CACHE_VARIABLE, None)
        if before is not None:
            os.environ[_CACHE_VARIABLE] = before


def aggregate(
    edges: Edges,
    x: Array | None,
    weight: Array | None,
    winners: Winners | None,
    *,
    reduce: Reduce,
    empty_value: float,
    count_ties: bool,
    dtype: np.dtype,
) -> tuple[Array, Array | None]:
    from pallas_kernels.triton.atomic import scatter
    from pallas_kernels.triton.spmm import spmm

    if edges.by_destination is None:
        return atomic.aggregate(
            scatter,
            edges,
            x,
            weight,
            winners,
            reduce=reduce,
            empty_value=empty_value,
            count_ties=count_ties,
            dtype=dtype,
        )
    call = set_up_spmm(edges, x, weight, winners, count_ties=count_ties)
    results = spmm(
        call.runs,
        call.x,
        call.weight,
        call.winners,
        edges.in_degree,
        reduce=reduce,
        identity=identity(reduce, accumulator(dtype)),
        empty_value=empty_value,
        count_ties=count_ties,
        flipped=bool(winners and winners.flipped),
        dtype=dtype,
        plan=call.plan,
    )
    out, *ties = (result.reshape(len(result), *call.row_shape) for result in results)
    return out, ties[0] if ties else None


def edge_dot(edges: Edges, a: Array | None, b: Array, winners: Winners | None, *, dtype: np.dtype) -> Array:
    from pallas_kernels.triton.sddmm import sddmm

    if a is None:  # XLA fuses a plain gather into its consumer, which no kernel can beat
        return xla.edge_dot(edges, a, b, winners, dtype=dtype)
    columns, rows, places = edges.walk()
    assert columns is not None
    return sddmm(
        columns,
        rows,
        places,
        a,
        b,
        messages.Winners(winners.x, winners.weight, winners.best) if winners else messages.Winners(),
        flipped=bool(winners and winners.flipped),
        dtype=dtype,
        tiling=plan.for_edges(a.shape[1], a.shape[2], a.dtype.itemsize),
    )


def add_rows(operand: Array, rows: Array, updates: Array) -> Array:
    from pallas_kernels.triton.atomic import scatter

    return atomic.add_rows(scatter, operand, rows, updates)


def take(x: Array, indices: Array) -> Array:
    from pallas_kernels.triton.arrays import take

    return take(x, indices)


def row_bounds(sorted_rows: Array, num_rows: int) -> list[Array]:
    from pallas_kernels.triton.bounds import row_bounds

    return row_bounds(sorted_rows, num_rows)
