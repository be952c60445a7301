"""Shows what XLA makes of a function: its scatters, sorts, kernels and large intermediate arrays."""

from collections.abc import Callable as _Callable
from typing import Any as _Any

from jgs.hlo import _analyse, _compile
from jgs.hlo._report import AllGather, Intermediate, Report, Scatter, Sort

__all__ = ["AllGather", "Intermediate", "Report", "Scatter", "Sort", "inspect"]


def inspect(fn: _Callable[..., _Any], *args: _Any, platform: str | None = None) -> Report:
    """Compiles `fn(*args)`, without running it, and reports on the program.

    Args:
        fn: a jitted function, or a plain one, whose arguments other than arrays are then static.
        *args: its arguments. Arrays may be given as `jax.ShapeDtypeStruct`s.
        platform: "cpu", "cuda", "rocm" or "tpu"; by default where the call would run. On a machine without
            a GPU, "cuda" compiles for an H100 if JAX's CUDA plugin is installed. Where nothing can compile
            for the platform, the report is on the lowered program. `Report.compiled` says which.

    >>> x, ids = jax.ShapeDtypeStruct((100, 8), "float32"), jax.ShapeDtypeStruct((100,), "int32")
    >>> report = jgs.hlo.inspect(jax.ops.segment_sum, x, ids, 10)
    >>> [scatter.shape for scatter in report.scatters]
    [(10, 8)]
    """
    return _analyse.report_on(_compile.build(fn, args, platform))
