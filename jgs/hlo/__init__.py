"""Shows what XLA makes of a function: its scatters, sorts, kernels and large intermediate arrays."""

from __future__ import annotations

from collections.abc import Callable as _Callable
from typing import Any as _Any

from jgs.hlo import _analyse, _compile
from jgs.hlo._report import AllGather, Intermediate, Report, Scatter, Sort

__all__ = ["AllGather", "Intermediate", "Report", "Scatter", "Sort", "inspect"]


def inspect(fn: _Callable[..., _Any], *args: _Any, platform: str | None = None) -> Report:
    """Compiles `fn(*args)`, without running it, and reports on the program.

    On a machine without a GPU, `platform="cuda"` compiles for one H100, if JAX's CUDA plugin is installed and
    `JAX_PLATFORMS=cpu` is set. XLA then cannot time its choices, and may use its own sort where it would use
    CUB's. Where nothing can compile for the platform, the report is on the lowered program, in which no
    gather is fused and each layer still has its own sort. `Report.compiled` says which it is.

    Args:
        fn: a function under `jax.jit` or `nnx.jit`, which keeps its options, or a plain one, whose arguments
            other than arrays are then static. Bind keyword arguments with `functools.partial`.
        *args: its arguments. Arrays may be given as `jax.ShapeDtypeStruct`s.
        platform: "cpu", "cuda", "rocm" or "tpu"; by default where the call would run.

    >>> x, ids = jax.ShapeDtypeStruct((100, 8), "float32"), jax.ShapeDtypeStruct((100,), "int32")
    >>> report = jgs.hlo.inspect(jax.ops.segment_sum, x, ids, 10)
    >>> [scatter.shape for scatter in report.scatters]
    [(10, 8)]
    """
    return _analyse.report_on(_compile.build(fn, args, platform))
